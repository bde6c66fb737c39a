"""The content of the table of scores, whatever it is then written as."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Style
from offline_udrl.report import statistics
from offline_udrl.report.captions import build_caption, build_footnotes
from offline_udrl.report.dataset_rows import DatasetRow
from offline_udrl.report.labels import Title, format_value, label_ablation
from offline_udrl.report.result_set import UNFINISHED, ResultSet
from offline_udrl.report.summary import Summary

MISSING_CELL = "–"
Scale = Callable[[DatasetRow, Any], Any]  # converts a dataset's returns


@dataclass
class Cell:
    text: str | Title
    error: str = ""
    remark: str = ""
    bold: bool = False


@dataclass
class Table:
    header: Sequence[str | Title]
    blocks: list[list[list[Cell]]]  # groups of rows, with a rule between them
    caption: str
    notes: list[str] = field(default_factory=list)
    text_columns: int = 1

    @property
    def rows(self) -> list[list[Cell]]:
        return [row for block in self.blocks for row in block]

    def transpose_if_wide(self) -> "Table":
        """Return the table transposed, if it has over twice as many columns as rows."""
        if self.text_columns > 1 or len(self.rows) >= len(self.header) / 2:
            return self
        (_, *header), *columns = ([Cell(name), *cells] for name, *cells in zip(self.header, *self.rows, strict=True))
        return Table(["", *(cell.text for cell in header)], [columns], self.caption, self.notes)


class AveragingGroup(NamedTuple):
    """Datasets may be averaged if they have one ablation and one `eval.env`, and all or none were used in tuning."""

    ablation: tuple[tuple[str, Any], ...]  # each setting's key and value, with those that replace the environment
    is_used_in_tuning: bool | None  # None if that does not tell any datasets apart


def group_datasets(results: ResultSet, datasets: Iterable[str]) -> dict[AveragingGroup, list[str]]:
    """Return `datasets` by the group that each may be averaged in."""
    is_used = {dataset: results.is_used_in_tuning(dataset) for dataset in datasets}
    groups = defaultdict(list)
    for dataset in is_used:
        row = results.datasets[dataset]
        ablation = tuple(row.record.ablation.items()) if row.record else ()
        ablation += tuple((key, format_value(value, 17)) for key, value in row.env_settings.items())
        groups[AveragingGroup(ablation, is_used[dataset] if len(set(is_used.values())) > 1 else None)].append(dataset)
    return groups


def build_scores_table(results: ResultSet, summary: Summary, style: Style) -> Table:
    """Return a row for each dataset and a column for each method. Normalised and raw scores have separate blocks."""
    if style.command == "tuned" and (untuned := summary.scores["data"].keys() - summary.scores["tuned"].keys()):
        dataset, method = min(untuned)
        raise UserError(f"{method} on {dataset} has no tuning rollouts. Run `udrl evaluate eval.tune_episodes=2`.")
    datasets, builder = results.datasets, _RowBuilder(results, summary, style)
    is_normalising = style.normalise and any(row.reference for row in datasets.values())
    normalised = [name for name, row in datasets.items() if is_normalising and (row.reference or not row.record)]
    raw = [name for name in datasets if name not in normalised]

    blocks: list[list[list[Cell]]] = []
    for names, scale, unit in ((normalised, DatasetRow.normalize, ""), (raw, _keep_raw, "raw" * is_normalising)):
        follows_single_row = False
        for group, members in group_datasets(results, names).items():
            titles = {name: _add_unit(datasets[name].label.dataset_title, unit) for name in members}
            rows = [builder.build_row(title, [name], scale) for name, title in titles.items()]
            if len(members) == 1 and follows_single_row and not results.list_searches():  # these need no rule between
                blocks[-1] += rows
            else:
                blocks.append(rows)
            follows_single_row = len(members) == 1
            averaged = [name for name in members if _is_averaged(datasets[name])]
            average_scale, average_unit = scale, "normalised" if names is normalised and raw else unit
            if names is raw and len({datasets[name].task for name in averaged}) > 1:
                average_scale, average_unit = DatasetRow.to_range_percent, "% of data range"
            if len(averaged) > 1:
                usage = {None: "", True: ", used in tuning", False: ", not used in tuning"}[group.is_used_in_tuning]
                title = _add_unit(label_ablation(f"Average{usage}", dict(group.ablation)).dataset_title, average_unit)
                blocks.append([builder.build_row(title, averaged, average_scale)])

    header: list[str | Title] = ["Dataset", "Data mean", "Data best"]
    header += [label.method_title for label in results.methods.values()]
    header += [Title(method, ["published"]) for method in builder.published_methods]
    measure = "Normalised score" + ", or return where marked raw," * bool(raw) if normalised else "Return"
    notes = build_footnotes(results, normalised, style)
    if builder.published_methods:
        notes.append(
            f"Published columns are from the {'; '.join(builder.published['source'].unique())}. They were measured "
            "under mujoco-py on 10 episodes, after 1,000,000 updates of batch 256. DT had 100,000 updates of batch "
            "4,096 and 100 episodes, at a return that was set by hand for each task. Their CQL has three hidden "
            "layers and a weight of 10, their BC does not decay its learning rate, and some of their IQL settings "
            "differ between datasets. They are never in bold."
        )
    return Table(header, [block for block in blocks if block], build_caption(results, summary, style, measure), notes)


def _is_averaged(dataset: DatasetRow) -> bool:
    """Return whether `dataset` counts in an average. One that could not be loaded does, and makes it missing."""
    return bool(dataset.has_env and dataset.profile) or not dataset.record


def _add_unit(title: Title, unit: str) -> Title:
    return Title(str(title), [unit]) if unit else title


def _keep_raw(dataset: DatasetRow, returns: Any) -> Any:
    return returns


def _find_leaders(scores: dict[str, np.ndarray]) -> list[str]:
    """Return the best method, and those that a test cannot tell from it. With one seed there is no test or leader."""
    best = max(scores, key=lambda method: scores[method].mean(), default="")
    if len(scores) < 2 or len(scores[best]) < 2:
        return []
    tests = statistics.compare_pairs(scores)
    tied_pairs = [pair for pair in tests if best in pair and tests[pair].p_value >= statistics.SIGNIFICANCE_LEVEL]
    return [method for method in scores if method == best or any(method in pair for pair in tied_pairs)]


class _RowBuilder:
    """Builds rows of scores, each of one dataset or the average of several. An average that lacks one is missing."""

    def __init__(self, results: ResultSet, summary: Summary, style: Style) -> None:
        self._results, self._style, self._scores = results, style, summary.scores[style.command]
        published = pd.read_csv(Path(__file__).with_name("published.csv"))
        d4rl_names = [row.record.d4rl for row in results.datasets.values() if row.record]
        self.published = published[published["dataset"].isin(d4rl_names if style.published and style.normalise else [])]
        self.published_methods = list(self.published["method"].unique())

    def build_row(self, title: Title, names: list[str], scale: Scale) -> list[Cell]:
        """Return the row of the datasets `names`, whose returns `scale` converts."""
        datasets, methods = [self._results.datasets[name] for name in names], self._results.methods
        if not all(row.record for row in datasets):
            missing = [Cell(MISSING_CELL) for _ in range(1 + len(methods) + len(self.published_methods))]
            return [Cell(title), Cell("unavailable" if len(names) == 1 else MISSING_CELL), *missing]
        returns = [scale(row, row.profile.returns) for row in datasets if row.profile]
        keys = [key for key in self._scores if key[0] in names]
        scores = {key: scale(self._results.datasets[key[0]], self._scores[key]) for key in keys}
        decimals = count_decimals(np.concatenate([[], *returns]), np.concatenate([[], *scores.values()]))
        data_cells = [
            Cell(format_number(sum(map(statistic, returns)) / len(names), decimals) if returns else MISSING_CELL)
            for statistic in (np.mean, np.max)
        ]
        by_seed = {  # a row for each seed and a column for each dataset
            method: pd.concat([scores[name, method] for name in names], axis=1)
            for method in methods
            if all((name, method) in scores for name in names)
        }
        cells = {method: self._build_cell(names, method, by_seed.get(method), decimals) for method in methods}
        seed_means = {method: frame.dropna().mean(axis=1).to_numpy() for method, frame in by_seed.items()}
        for method in _find_leaders({method: values for method, values in seed_means.items() if len(values)}):
            cells[method].bold = True
        published_cells = [self._build_published_cell(datasets, method) for method in self.published_methods]
        return [Cell(title), *data_cells, *cells.values(), *published_cells]

    def _build_cell(self, names: list[str], method: str, by_seed: pd.DataFrame | None, decimals: int) -> Cell:
        results = [self._results.cells[name, method] for name in names if (name, method) in self._results.cells]
        seeds = results[0].seeds if results and len(names) == 1 else []
        if by_seed is None:
            statuses = {seed.status for seed in seeds}
            return Cell(next((status for status in (*UNFINISHED, "trained") if status in statuses), MISSING_CELL))
        error = statistics.compute_error(by_seed.dropna().mean(axis=1).to_numpy(), self._style.error)
        remarks = [f"{len(by_seed)} of {len(seeds)}"] if len(by_seed) < len(seeds) else []
        seconds = [pd.Series([seed.record.seconds for seed in cell.seeds], dtype=float).mean() for cell in results]
        if self._style.timings and not np.isnan(seconds).any():
            remarks.append(f"{np.mean(seconds):.0f} s")
        mean = by_seed.mean().mean()
        return Cell(format_number(mean, decimals), format_number(error, decimals, ""), ", ".join(remarks))

    def _build_published_cell(self, datasets: list[DatasetRow], method: str) -> Cell:
        rows = self.published[self.published["method"] == method]
        rows = rows[rows["dataset"].isin([row.record.d4rl for row in datasets if row.record])]
        if len(rows) != len(datasets):
            return Cell(MISSING_CELL)
        error = format_number(rows["std"].mean(), 1) if len(rows) == 1 else ""
        return Cell(format_number(rows["score"].mean(), 1), error)


def count_decimals(data_returns: Any, scores: Any) -> int:
    """Return enough decimals for three digits of `data_returns` and two of their range, or else of `scores`."""
    values = np.asarray(data_returns if np.any(data_returns) else scores, float)
    if not values.any():
        return 1
    magnitude = np.abs(values).max()
    span = np.ptp(values) if np.ptp(values) > 1e-9 * magnitude else magnitude
    minimum = 0 if magnitude >= 1000 else 1 if magnitude >= 10 else 3
    return max(minimum, 2 - math.floor(math.log10(magnitude)), 1 - math.floor(math.log10(span)))


def format_number(value: float, decimals: int, missing_text: str = MISSING_CELL, unit: str = "") -> str:
    """Format `value` with `decimals` and `unit`, or return `missing_text` for NaN."""
    return missing_text if pd.isna(value) else f"{value:z.{decimals}f}{unit}"
