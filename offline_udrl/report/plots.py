"""The figures of a report as methods of `Results`."""

import csv
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Style
from offline_udrl.report import figures, outputs
from offline_udrl.report.aggregate import Aggregate
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.style import use_paper_style
from offline_udrl.report.summary import Summary
from offline_udrl.report.sweep_plot import SettingSweep, build_sweep, plot_sweep


class ResultPlots:
    """The base class of `Results` that draws. Each call returns a new figure, and writes no file.

    A method raises `UserError` if the records hold nothing for its figure.
    """

    out: Path
    style: Style
    _results: ResultSet
    _summary: Summary
    _aggregate: Aggregate | None
    _aggregate_note: str | None  # why there is no aggregate, or what it leaves out

    def plot_command_curves(self) -> Figure:
        """Plot the achieved against the commanded return.

        Returns:
            The figure of `command_curves.pdf`, with a panel for each dataset.
        """
        return self._draw(figures.plot_command_curves, "no run has been scored.")

    def plot_learning_curves(self) -> Figure:
        """Plot the training and held-out loss against updates or, for an online run, the return against steps.

        Returns:
            The figure of `learning_curves.pdf`, with a panel for each dataset.
        """
        return self._draw(figures.plot_learning_curves, "no run has recorded a loss.")

    def plot_metrics(self) -> Figure:
        """Plot the named metrics that the methods' losses returned, against updates.

        Returns:
            The figure of `metrics.pdf`, with a panel for each dataset and metric.
        """
        return self._draw(figures.plot_metrics, "no run has metrics. A method records them if `loss` returns a dict.")

    def plot_score_curves(self) -> Figure:
        """Plot the score against updates.

        Returns:
            The figure of `score_curves.pdf`, with a panel for each dataset.
        """
        return self._draw(figures.plot_score_curves, "no checkpoint was scored. Run with eval.checkpoints=5.")

    def plot_heat_map(self) -> Figure:
        """Plot the achieved return by commanded return and horizon.

        Returns:
            The figure of `heat_map.pdf`, with a panel for each dataset and method.
        """
        return self._draw(figures.plot_heat_maps, "no grid of horizons was scored. Evaluate with eval.horizons=auto.")

    def plot_sweep(self, against: str | None = None) -> Figure:
        """Plot the score against a swept setting.

        Args:
            against: The setting, such as "dataset.fraction". The default is that of the report.

        Returns:
            The figure of `sweep.pdf`, with a panel for each dataset.
        """
        sweep = self._build_sweep(against)
        reason = 'no setting is named. Name a swept one, as in plot_sweep("dataset.fraction").'
        return self._draw(lambda results, style: plot_sweep(results, style, sweep) if sweep else None, reason)

    def plot_intervals(self) -> Figure:
        """Plot each method's interquartile mean over the datasets, and the probability that the best improves on it.

        Returns:
            The figure of `intervals.pdf`.
        """
        return self._draw_aggregate(figures.plot_intervals)

    def plot_profiles(self) -> Figure:
        """Plot each method's performance profile over the datasets.

        Returns:
            The figure of `profiles.pdf`.
        """
        return self._draw_aggregate(figures.plot_profiles)

    def _draw_aggregate(self, plot: Callable[[ResultSet, Style, Aggregate], Figure]) -> Figure:
        aggregate, reason = self._aggregate, self._aggregate_note
        return self._draw(lambda results, style: plot(results, style, aggregate) if aggregate else None, reason)

    def _draw(self, plot: Callable[[ResultSet, Style], Figure | None], absence_reason: str | None) -> Figure:
        with use_paper_style(self.style):
            if (figure := plot(self._results, self.style)) is None:
                raise UserError(f"there is nothing to plot: {absence_reason}")
            figure.draw_without_rendering()  # ticks are created at the first draw, with the parameters of that time
        return figure

    def _build_sweep(self, setting: str | None = None) -> SettingSweep | None:
        """With no `setting` or `report.against`, the setting is that of the figure that an earlier report drew."""
        setting = setting or self.style.against
        if setting is None and (previous := outputs.read_output(self.out, "sweep.csv")):
            setting = next(csv.DictReader(previous.decode().splitlines()), {}).get("setting")
        return build_sweep(self._results, self._summary, self.style, setting) if setting else None
