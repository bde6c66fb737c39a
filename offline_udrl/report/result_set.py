"""The records of one or more stores, as labelled cells and data frames."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from offline_udrl.core.settings import Style
from offline_udrl.report.cell_results import CellResult, SeedResult, merge_cells, read_cell_results, select_latest
from offline_udrl.report.dataset_rows import DatasetRow, build_dataset_rows, build_other_env_rows, list_env_settings
from offline_udrl.report.labels import (
    Label,
    build_labels,
    check_distinct_titles,
    check_replacements,
    rank_labels,
    rename_label,
)
from offline_udrl.report.names import assign_colours, get_sort_index
from offline_udrl.store.records import DatasetRecord, SearchRecord
from offline_udrl.store.store import Store, Variant

KEY = ["dataset", "method", "seed"]
_EPISODE_KEY = ["role", "commanded_return", "commanded_horizon", "episode"]
_EPISODE_COLUMNS = [*_EPISODE_KEY, "achieved_return", "length", "success", "reset_seed"]
UNFINISHED = ("failed", "missing", "stale")
CellKey = tuple[str, str]  # the texts of a dataset's label and of a method's


@dataclass(frozen=True)
class ResultSet:
    """All that a report shows. The dicts and the frames identify a dataset or a method by the text of its label.

    Attributes:
        datasets: In the order of the table's rows.
        methods: In the order of the table's columns.
        cells: By dataset and method, in that order.
        colours: By a method's name. They do not depend on which methods are shown.
        hidden_counts: By a method's display name, how many of its variants `report.methods` hides, if it shows any.
        superseded_count: The runs that are left out because later code has run the same settings.
    """

    datasets: dict[str, DatasetRow]
    methods: dict[str, Label]
    cells: dict[CellKey, CellResult]
    colours: dict[str, str]
    hidden_counts: dict[str, int]
    superseded_count: int

    def get_method_title(self, method: str) -> str:
        return str(self.methods[method].method_title)

    def get_dataset_title(self, dataset: str) -> str:
        return str(self.datasets[dataset].label.dataset_title)

    def get_dataset_name(self, name: str) -> str:
        """Return what a reader sees of all the rows of the dataset `name`."""
        return next((row.label.display_name for row in self.datasets.values() if row.label.name == name), None) or name

    def list_searches(self) -> list[tuple[str, SearchRecord]]:
        """Return each search behind a column, once, with that column's method."""
        searches = {
            (method, repr([cell.search.datasets, cell.search.trials])): cell.search
            for (_, method), cell in self.cells.items()
            if cell.search
        }
        return [(method, search) for (method, _), search in searches.items()]

    def is_used_in_tuning(self, dataset: str) -> bool:
        """Return whether a search used `dataset` to choose the settings of a method that is shown."""
        return any(cell.search.used for cell in self.cells.values() if cell.dataset == dataset and cell.search)

    def _list_seeds(self) -> list[tuple[tuple[str, str, int], CellResult, SeedResult]]:
        return [((*key, seed.run.seed), cell, seed) for key, cell in self.cells.items() for seed in cell.seeds]

    def _list_trainings(self) -> list[tuple[tuple[str, str, int], SeedResult]]:
        """As `_list_seeds`, but a run that several environments scored is listed once, in its dataset's own row."""
        seeds = self._list_seeds()
        own_rows_first = sorted(seeds, key=lambda item: item[1].evaluation.changes_environment)
        datasets = {seed.run: cell.dataset for _, cell, seed in reversed(own_rows_first)}
        return [(key, seed) for key, cell, seed in seeds if datasets[seed.run] == cell.dataset]

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each seed that was requested."""
        rows = [
            (*key, *(column(cell, seed) for column in _RUN_COLUMNS.values())) for key, cell, seed in self._list_seeds()
        ]
        return pd.DataFrame(rows, columns=[*KEY, *_RUN_COLUMNS])

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """A row for each evaluation episode, of every role."""
        columns: dict[str, list[Any]] = {name: [] for name in (*KEY, *_EPISODE_COLUMNS)}
        for key, _, seed in self._list_seeds():
            for evaluation in seed.evaluations:
                for name, value in zip(KEY, key, strict=True):
                    columns[name] += [value] * len(evaluation.episodes.role)
                for name in _EPISODE_COLUMNS:
                    columns[name] += getattr(evaluation.episodes, name)
        types = dict.fromkeys(["commanded_return", "achieved_return"], float)
        frame = pd.DataFrame(columns).astype(types | {"commanded_horizon": "Int64", "success": "boolean"})
        return frame.drop_duplicates([*KEY, *_EPISODE_KEY], ignore_index=True)

    @cached_property
    def losses(self) -> pd.DataFrame:
        """A row for each point of a run's loss curve."""
        rows = [(*key, *point, np.nan)[:6] for key, seed in self._list_trainings() for point in seed.record.curve]
        return pd.DataFrame(rows, columns=[*KEY, "update", "train_loss", "held_out_loss"])

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each point of each named metric that a run's loss returned."""
        rows = [(*key, *point) for key, seed in self._list_trainings() for point in seed.record.metrics]
        return pd.DataFrame(rows, columns=[*KEY, "update", "name", "value"])

    @cached_property
    def learning(self) -> pd.DataFrame:
        """A row for each iteration of an online run."""
        rows = [
            dict(zip(KEY, key, strict=True)) | row for key, seed in self._list_trainings() for row in seed.record.log
        ]
        return pd.DataFrame(rows)

    @cached_property
    def score_curves(self) -> pd.DataFrame:
        """A row for each seed and each checkpoint, the last included, at which every seed was scored."""
        rows = []
        for key, cell, seed in self._list_seeds():
            if means := {update: np.mean(returns) for record in seed.evaluations for update, returns in record.curve}:
                episodes = seed.evaluations[0].episodes
                headline_returns = np.compress(np.equal(episodes.role, "headline"), episodes.achieved_return)
                means[cell.config.train["updates"]] = headline_returns.mean()
                rows += [(*key, *point) for point in sorted(means.items())]
        frame = pd.DataFrame(rows, columns=[*KEY, "update", "mean_return"])
        seed_counts = [frame.groupby([*KEY[:2], *more])["seed"].transform("nunique") for more in ([], ["update"])]
        return frame[seed_counts[0] == seed_counts[1]].reset_index(drop=True)


def _from_evaluation(get_value: Any) -> Any:
    return lambda cell, seed: get_value(seed.evaluations[0]) if seed.evaluations else None


_RUN_COLUMNS: dict[str, Any] = {
    "status": lambda cell, seed: seed.status,
    "reason": lambda cell, seed: seed.reason,
    "learning": lambda cell, seed: cell.config.learning,
    "updates": lambda cell, seed: None if cell.config.online else cell.config.train["updates"],
    "batch_size": lambda cell, seed: cell.config.train["batch_size"],
    "steps": lambda cell, seed: (seed.record.log[-1] if seed.record.log else cell.config.online or {}).get("steps"),
    "hidden": lambda cell, seed: "×".join(map(str, cell.config.train.get("hidden", ()))) or None,
    "episodes": _from_evaluation(lambda record: record.settings.episodes),
    "greedy": _from_evaluation(lambda record: None if record.sampled is None else not record.sampled),
    "simulator": _from_evaluation(lambda record: record.simulator),
    "precision": lambda cell, seed: seed.record.precision,
    "device": lambda cell, seed: seed.record.device,
    "commit": lambda cell, seed: seed.record.commit,
    "package_commit": lambda cell, seed: seed.record.package_commit,
    "train_seconds": lambda cell, seed: seed.record.seconds,
    "effective_sample_size": lambda cell, seed: seed.record.effective_sample_size,
    "folder": lambda cell, seed: str(seed.run.directory),
    "command_rule": _from_evaluation(lambda record: record.command_rule),
}


def read_result_set(stores: Sequence[Store], style: Style = Style()) -> ResultSet:
    """Read `stores` as one, keeping the datasets, the methods and the versions of the code that `style` selects."""
    datasets, variants = _read_datasets(stores)
    all_cells = [cell for dataset, variant in variants for cell in read_cell_results(variant, dataset)]
    datasets = _add_other_env_rows(datasets, all_cells)
    colours = assign_colours([variant.config for _, variant in variants])
    _number_searches(all_cells := merge_cells(all_cells))
    cells = all_cells if style.superseded else select_latest(all_cells)
    superseded_count = sum(cell.scored_count for cell in all_cells) - sum(cell.scored_count for cell in cells)
    # Settings that were requested, abandoned before any result and then replaced do not show as missing.
    started = {(cell.dataset, cell.name) for cell in cells if cell.is_started}
    cells = [cell for cell in cells if cell.is_started or (cell.dataset, cell.name) not in started]
    _number_versions(cells, by_environment=style.superseded)
    for cell in cells:
        if cell.is_stale and not style.superseded:
            cell.seeds = list(map(_mark_stale, cell.seeds))

    replacements, dataset_labels = style.labels or {}, [row.label for row in datasets.values()]
    dataset_ranks = rank_labels("datasets", style.datasets, dataset_labels)
    datasets = {
        text: dataclasses.replace(datasets[text], label=rename_label(datasets[text].label, replacements))
        for text in sorted(filter(dataset_ranks.__contains__, datasets), key=dataset_ranks.__getitem__)
    }
    labels = _label_cells(selected_cells := [cell for cell in cells if cell.dataset in datasets])
    if replacements:
        check_replacements(replacements, [*dataset_labels, *labels, *_label_cells(cells)])
    labelled = list(zip(selected_cells, labels, strict=True))
    ranks = rank_labels("methods", style.methods, labels)
    shown = [(cell, label) for cell, label in labelled if label.text in ranks]
    shown.sort(key=lambda pair: (ranks[pair[1].text], _get_column_order(pair)))
    methods = {label.text: rename_label(label, replacements) for _, label in shown}
    check_distinct_titles(list(methods.values()), lambda label: label.method_title)
    check_distinct_titles([row.label for row in datasets.values()], lambda label: label.dataset_title)
    # A variant that was picked from several keeps its settings in its label, and the caption counts the others.
    picked_names = {cell.name for cell, label in labelled if bool(cell.search) != (label.text in methods)}
    display_names = {label.name: label.method_name for label in methods.values() if label.name in picked_names}
    hidden_names = {label.text: label.name for label in labels if label.text not in methods}.values()
    shown.sort(key=lambda pair: list(datasets).index(pair[0].dataset))
    return ResultSet(
        datasets=datasets,
        methods=methods,
        cells={(cell.dataset, label.text): cell for cell, label in shown},
        colours=colours,
        hidden_counts=Counter(display_names[name] for name in sorted(hidden_names) if name in display_names),
        superseded_count=superseded_count,
    )


def _read_datasets(stores: Sequence[Store]) -> tuple[dict[str, DatasetRow], list[tuple[str, Variant]]]:
    """Return the rows by the text of their label, and each variant with that text.

    A dataset that an earlier store has under another name joins that row.
    """
    records: dict[tuple[str, str], DatasetRecord] = {}
    keyed_variants = []
    for store in stores:
        earlier_keys = {identity: (name, identity) for name, identity in records}
        for variant in sorted(store.list_variants(), key=lambda variant: variant.dataset.created):
            key = variant.dataset.name, variant.dataset.identity
            key = key if key in records else earlier_keys.get(key[1], key)
            records.setdefault(key, variant.dataset)
            keyed_variants.append((key, variant))
    rows = dict(zip(records, build_dataset_rows(list(records.values())), strict=True))
    datasets = {row.label.text: row for row in rows.values()}
    for name in stores[0].read_unavailable():
        datasets.setdefault(name, DatasetRow(Label(name)))
    return datasets, [(rows[key].label.text, variant) for key, variant in keyed_variants]


def _add_other_env_rows(datasets: dict[str, DatasetRow], cells: list[CellResult]) -> dict[str, DatasetRow]:
    """Move each cell that was scored in another environment to a row of its own, which follows its dataset's."""
    groups: dict[str, dict[str, list[CellResult]]] = {text: defaultdict(list) for text in datasets}
    for cell in cells:
        groups[cell.dataset][repr(list_env_settings(cell.evaluation))].append(cell)
    rows = {}
    for text, row in datasets.items():
        other_groups = [group for group in groups[text].values() if group[0].evaluation.changes_environment]
        if not other_groups or len(other_groups) < len(groups[text]):
            rows[text] = row
        if other_groups:
            other_groups.sort(key=_get_env_order)
            scorings = [(group[0].evaluation, next((c.env for c in group if c.env), None)) for group in other_groups]
            for group, other_row in zip(other_groups, build_other_env_rows(row, scorings), strict=True):
                rows[other_row.label.text] = other_row
                for cell in group:
                    cell.dataset = other_row.label.text
    return rows


def _get_env_order(cells: list[CellResult]) -> tuple[Any, ...]:
    evaluation = cells[0].evaluation
    kwargs = evaluation.env_kwargs or {}
    numbers = [value for value in kwargs.values() if isinstance(value, int | float)]
    return evaluation.env or "", list(kwargs), numbers, repr(kwargs)


def _mark_stale(seed: SeedResult) -> SeedResult:
    if seed.status != "done":
        return seed
    return dataclasses.replace(seed, status="stale", reason="the environment's code has changed since", evaluations=())


def _number_searches(cells: list[CellResult]) -> None:
    """Where a method was tuned on a dataset more than once, give each winner a column of its own."""
    numbers: dict[tuple[str, str], dict[float, int]] = defaultdict(dict)
    for cell in sorted((cell for cell in cells if cell.search), key=lambda cell: cell.settings["search"]):
        by_time = numbers[cell.dataset, cell.name]
        cell.settings["search"] = by_time.setdefault(cell.settings["search"], len(by_time) + 1)


def _number_versions(cells: list[CellResult], *, by_environment: bool) -> None:
    """Replace the hashes of a method's code with v1, v2 and so on, in the order in which each was first run."""
    versions: dict[str, dict[Any, str]] = defaultdict(dict)
    env_indices: dict[str, dict[Any, int]] = defaultdict(dict)
    for cell in sorted(cells, key=lambda cell: (cell.recency.created, cell.recency)):
        version: tuple[Any, ...] = (cell.settings.get("code"), cell.config.training_code, cell.code.suite)
        if by_environment:
            env_index = env_indices[cell.dataset].setdefault(cell.code.env, len(env_indices[cell.dataset]))
            version += (env_index, cell.config.external_scores)
        cell.settings["code"] = versions[cell.name].setdefault(version, f"v{len(versions[cell.name]) + 1}")


def _label_cells(cells: list[CellResult]) -> list[Label]:
    """Show a precision that was left to the hardware as it turned out, unless that would merge or split columns."""
    requested = build_labels([(cell.name, cell.settings) for cell in cells])
    actual = build_labels([(cell.name, cell.settings | _get_actual_precision(cell, cells)) for cell in cells])
    pairs = {(first.text, second.text) for first, second in zip(requested, actual, strict=True)}
    return actual if all(len(set(texts)) == len(pairs) for texts in zip(*pairs, strict=True)) else requested


def _get_actual_precision(cell: CellResult, cells: list[CellResult]) -> dict[str, str]:
    """Return the setting `precision` as it turned out. A cell with no finished run goes by similar cells."""
    if not any(seed.record.precision for seed in cell.seeds):
        cells = [other for other in cells if other.settings.get("precision") == cell.settings.get("precision")]
    else:
        cells = [cell]
    precisions = sorted({seed.record.precision for other in cells for seed in other.seeds if seed.record.precision})
    return {"precision": "+".join(precisions)} if precisions else {}


def _get_column_order(pair: tuple[CellResult, Label]) -> tuple[Any, ...]:
    cell, label = pair
    numbers = [float(value) for value in cell.settings.values() if isinstance(value, int | float)]
    return get_sort_index(cell.name), cell.name, bool(cell.search), numbers, label.text
