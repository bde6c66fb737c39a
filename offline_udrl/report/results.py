"""An output directory's results: as data frames, and written out as tables, figures and one HTML page."""

import base64
import dataclasses
import logging
import os
import tempfile
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import jinja2
import pandas as pd

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Style
from offline_udrl.report import figures, formats, outputs
from offline_udrl.report.aggregate import aggregate_scores
from offline_udrl.report.commands_table import build_brief_commands_table, build_commands_table
from offline_udrl.report.comparisons import build_comparisons_table, compare_methods
from offline_udrl.report.file_names import FEATURES, list_report_files
from offline_udrl.report.plots import ResultPlots
from offline_udrl.report.result_set import UNFINISHED, read_result_set
from offline_udrl.report.searches import build_trials_frame, build_winners_table
from offline_udrl.report.settings_table import build_settings_table
from offline_udrl.report.style import render_figure, use_paper_style
from offline_udrl.report.summary import summarize_results
from offline_udrl.report.sweep_plot import SettingSweep, plot_sweep
from offline_udrl.report.tables import Table, build_scores_table
from offline_udrl.store import archive

if TYPE_CHECKING:
    from offline_udrl.policies.agent import Agent

log = logging.getLogger(__name__)


class Results(ResultPlots):
    """The results of an output directory. Each frame is the one behind the CSV file of the same name.

    Attributes:
        out: The output directory.
        summary: A row for each dataset and method.
        runs: A row for each seed.
        comparisons: A row for each pair of methods on each dataset.
        score_curves: A row for each seed and scored checkpoint.
        trials: A row for each seed of each tuning trial.
        metrics: A row for each seed, update and name of the metrics that a method's loss returned.
        learning: A row for each iteration of an online run.
    """

    def __init__(self, out: Path, style: Style) -> None:
        self.out, self.style = out, style
        self._unpacked = tempfile.TemporaryDirectory()
        roots = [out, *(Path(path).expanduser() for path in style.include)]
        roots = roots[1:] if style.include and not archive.has_records(out) else roots
        stores = [archive.open_store(root, Path(self._unpacked.name, str(index))) for index, root in enumerate(roots)]
        self._store, self._results = stores[0], read_result_set(stores, style)
        self._summary = summarize_results(self._results)
        self._scores = build_scores_table(self._results, self._summary, style)
        self._commands = build_commands_table(self._results, self._summary, style)
        self._aggregate, self._aggregate_note = aggregate_scores(self._results, self._summary.scores[style.command])
        self.summary, self.runs, self.learning = self._summary.frame, self._results.runs, self._results.learning
        self.metrics = self._results.metrics
        self.comparisons = compare_methods(self._results, self._summary, style)
        self.trials, curves = build_trials_frame(self._results), self._results.score_curves
        pairs = curves[["dataset", "mean_return"]].to_numpy()
        self.score_curves = curves.assign(
            normalised_score=[self._results.datasets[dataset].normalize(value) for dataset, value in pairs]
        )

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """A row for each episode of the headline and of the sweep."""
        return self._select_roles("headline", "sweep")

    def _select_roles(self, *roles: str) -> pd.DataFrame:
        episodes = self._results.episodes
        return episodes[episodes["role"].isin(roles)].reset_index(drop=True)

    @property
    def latex(self) -> str:
        """The table of scores as LaTeX."""
        return self._format_latex(self._scores, "scores")

    def _format_latex(self, table: Table, prefix: str) -> str:
        """The table's LaTeX label names the data, so that a paper can hold several tables."""
        first, *others = self._results.datasets
        return formats.format_latex(table, f"{prefix}-{files.make_slug(first)}" + f"-and-{len(others)}" * bool(others))

    def __str__(self) -> str:
        return formats.format_markdown(self._scores)

    _repr_markdown_ = __str__

    def show(self) -> None:
        """Print the tables to standard output."""
        formats.print_table(self._scores)
        for table in (build_brief_commands_table(self._results, self._summary), build_winners_table(self._results)):
            if table:
                formats.print_table(table, max_width=80)

    def policy(self, method: str, seed: int = 0, dataset: str | None = None) -> "Agent":
        """Open a stored policy.

        Args:
            method: Its label in `summary`. If the method's code has several versions, the name alone gives the newest.
            seed: Its training seed.
            dataset: Its dataset's label in `summary`, if there are several.

        Returns:
            An agent with `reset` and `act`.
        """
        newest_runs = {}
        for (dataset_text, method_text), cell in sorted(self._results.cells.items(), key=lambda item: item[1].recency):
            label = self._results.methods[method_text]
            settings = tuple(setting for setting in label.settings if setting.key != "code")
            unversioned_text = dataclasses.replace(label, settings=settings).text
            if method in (label.text, unversioned_text) and dataset in (None, dataset_text):
                newest_runs[dataset_text] = [result.run for result in cell.seeds if result.run.seed == seed]
        if len(runs := list({run for group in newest_runs.values() for run in group})) != 1:
            raise UserError(
                f"{len(runs)} runs match {method!r} with seed {seed}. The methods are {list(self._results.methods)} "
                f"and the datasets {list(self._results.datasets)}."
            )

        from offline_udrl.training.checkpoints import load_policy  # nothing else in a report needs torch

        return load_policy(runs[0].policy_path)

    def pack(self) -> Path:
        """Write the records of `out`, without weights, into one file. A directory that has only that still reports.

        Returns:
            The path of `records.tar.xz`.
        """
        return archive.pack_records(archive.open_store(self.out, Path(self._unpacked.name, "packed")), self.out)

    def write(self) -> Self:
        """Write every table and figure into `out`, and return these results."""
        sweep, sweep_error = None, None
        try:
            sweep = self._build_sweep()
        except UserError as error:  # the rest of the report is written first
            sweep_error = error if self.style.against else None
        frames = self._list_frames(sweep)
        contents: dict[str, str | bytes] = {f"{name}.csv": formats.format_frame_csv(frames[name]) for name in frames}
        contents["table.csv"] = formats.format_table_csv(self._scores)

        tables = []
        differences = build_comparisons_table(self._results, self._summary, self.style, self.comparisons)
        for stem, heading, table in (
            ("table", "Scores", self._scores),
            ("comparisons", "Differences", differences),
            ("commands", "Commands", self._commands),
            ("settings", "Settings", build_settings_table(self._results)),
        ):
            if table:
                tables.append((heading, table, latex := self._format_latex(table, heading.lower())))
                contents |= {f"{stem}.tex": latex, f"{stem}.md": formats.format_markdown(table)}

        embedded_figures, figure_files = self._render_figures(sweep)
        template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
        contents["report.html"] = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
            tables=tables,
            figures=embedded_figures,
            unfinished=self._group_unfinished_runs(),
            aggregate_note=self._aggregate_note,
            format_cell=formats.format_cell,
        )
        outputs.write_outputs(self.out, contents | figure_files, list_report_files(*FEATURES))
        if self._aggregate_note and len(self._results.datasets) > 1:
            log.info("%s", self._aggregate_note)
        if sweep_error:
            raise UserError(
                f"{sweep_error} The rest of the report is in {self.out}, and `udrl report` can add this figure."
            )
        return self

    def _group_unfinished_runs(self) -> dict[str, list[str]]:
        """Return the descriptions of the runs that have no score, by the reason."""
        results, descriptions = self._results, defaultdict(list)
        unfinished = self.runs[self.runs["status"].isin(UNFINISHED)]
        reasons = unfinished["reason"].where(unfinished["status"] != "missing", "missing")
        for (reason, dataset, method), runs in unfinished.groupby([reasons, "dataset", "method"], sort=False):
            subject = f"{results.get_method_title(str(method))} on {results.get_dataset_title(str(dataset))}"
            seeds = f"seed{'s' * (len(runs) > 1)} {', '.join(map(str, runs['seed']))}"
            descriptions[str(reason)].append(f"{subject}, {seeds}")
        return descriptions

    def _list_frames(self, sweep: SettingSweep | None) -> dict[str, pd.DataFrame]:
        """Return the frames to write as CSV, by the stem of their file."""
        relative_paths = [Path(os.path.relpath(path, self._store.root)).as_posix() for path in self.runs["folder"]]
        optional = {
            "tuning": self._select_roles("tune"),
            "grid": self._select_roles("grid"),
            "losses": self._results.losses,
            "metrics": self.metrics,
            "learning": self.learning,
            "comparisons": self.comparisons,
            "score_curves": self.score_curves,
            "trials": self.trials,
        }
        if sweep:
            optional["sweep"] = sweep.frame
        if self._aggregate:
            optional |= {"iqm": self._aggregate.compute_iqm(), "improvement": self._aggregate.compute_improvements()}
        frames = {"episodes": self.episodes, "summary": self.summary, "runs": self.runs.assign(folder=relative_paths)}
        return frames | {name: frame for name, frame in optional.items() if len(frame)}

    def _render_figures(self, sweep: SettingSweep | None) -> tuple[list[tuple[str, str, int, str]], dict[str, bytes]]:
        """Return each figure's heading, caption, width and PNG for the HTML page, and the figures' files by name."""
        results, aggregate, style = self._results, self._aggregate, self.style
        bands = f"Bands: {'one standard deviation' if style.error == 'std' else '95% t-intervals'} over training seeds."
        resampled = "95% intervals from resampling seeds within each dataset."
        levels = f"Methods with no command are levels, and the grey histogram is of the data's returns. {bands}"
        losses = f"Each method's own loss or, online, its return. {bands}"
        embedded, contents = [], dict[str, bytes]()
        with use_paper_style(style):
            intervals = aggregate and figures.plot_intervals(results, style, aggregate)
            profiles = aggregate and figures.plot_profiles(results, style, aggregate)
            for stem, heading, caption, figure in (
                ("command_curves", "Command curves", levels, figures.plot_command_curves(results, style)),
                ("score_curves", "Score during training", bands, figures.plot_score_curves(results, style)),
                ("sweep", "Score against a setting", bands, sweep and plot_sweep(results, style, sweep)),
                (
                    "heat_map",
                    "Return and horizon",
                    "Mean over seeds and episodes.",
                    figures.plot_heat_maps(results, style),
                ),
                ("intervals", "Across datasets", resampled, intervals),
                ("profiles", "Performance profiles", resampled, profiles),
                ("learning_curves", "Learning curves", losses, figures.plot_learning_curves(results, style)),
                ("metrics", "Metrics", bands, figures.plot_metrics(results, style)),
            ):
                if figure:
                    contents |= render_figure(figure, stem)
                    png = base64.b64encode(contents[f"{stem}.png"]).decode()
                    embedded.append((heading, caption, round(150 * figure.get_figwidth()), png))
        return embedded, contents


class IncompleteError(UserError):
    """Some jobs failed. `results` has the others, if they could be reported."""

    def __init__(self, message: str, results: Results | None = None) -> None:
        super().__init__(message)
        self.results = results


def load_results(out: str | Path, style: Style = Style()) -> Results:
    """Read an output directory's records. `load_results(out).write()` is `udrl report`.

    Args:
        out: An output directory.
        style: What the tables and figures show. Its `include` names further output directories to report with `out`.
    """
    return Results(Path(out).expanduser(), style)
