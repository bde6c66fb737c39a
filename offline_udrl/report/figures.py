"""The figures of a report. Each returns None where the records hold nothing for it."""

import functools
import logging
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from offline_udrl.core.settings import Style
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Dataset, Ending
from offline_udrl.report import statistics
from offline_udrl.report.aggregate import Aggregate
from offline_udrl.report.outputs import write_outputs
from offline_udrl.report.plot_styles import GUIDE, LineStyles, create_band_entry, draw_band
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.style import (
    PAGE_WIDTH,
    add_legend,
    create_figure,
    create_panels,
    escape_text,
    render_figure,
    use_paper_style,
)

log = logging.getLogger(__name__)

_DATA_GREY = "#D9D9D9"
_GUIDE_TEXT: dict[str, Any] = {"rotation": 90, "fontsize": "x-small", "color": GUIDE["color"]}
_HELD_OUT_DOTS: dict[str, Any] = {"linestyle": "", "marker": ".", "markersize": 2.5}
_ONLINE_CURVES = {"Collected": {"color": "#777777"}, "Commanded": {"color": "black", "linestyle": ":"}}
MAX_HEAT_MAPS, MAX_METRIC_PANELS = 18, 36


def plot_command_curves(results: ResultSet, style: Style) -> Figure | None:
    """Plot the achieved against the commanded return, in a panel for each dataset."""
    episodes = results.episodes[results.episodes["role"].isin(["headline", "sweep"])]
    keys = ["dataset", "method", "role", "commanded_return", "seed"]
    means = episodes.groupby(keys, dropna=False, sort=False)["achieved_return"].mean().reset_index()
    if means.empty:
        return None
    panels = {str(name): panel for name, panel in means.groupby("dataset", sort=False)}
    titles = list(map(results.get_dataset_title, panels))
    figure, axes = create_panels(titles, x="Commanded return", y="Achieved return")
    lines, guides = LineStyles(results, style), dict[str, Any]()
    scored_runs = results.runs.dropna(subset="command_rule")
    rules = dict(iter(scored_runs.groupby(["dataset", "method"])["command_rule"]))
    for axis, (name, panel) in zip(axes, panels.items(), strict=True):
        levels = {}
        for method, rows in ((str(method), rows) for method, rows in panel.groupby("method", sort=False)):
            sweep, dots = rows[rows["role"] == "sweep"], {"marker": "o", "markersize": 2}
            if (rules[name, method] == "none").all():
                levels[method] = rows["achieved_return"].to_numpy()
            elif sweep.empty:
                lines.draw_point(axis, method, *_summarize_headline(episodes, name, method))
            else:  # each seed of an online run has commands of its own
                online = results.cells[name, method].config.learning == "online"
                for _, part in sweep.groupby("seed") if online else [(None, sweep)]:
                    lines.draw_curve(axis, method, part, "commanded_return", "achieved_return", **dots)
        guides |= _draw_data_guides(axis, results.datasets[name].profile, panel, is_only_panel=len(axes) == 1)
        lines.draw_levels(axis, levels)
    lines.draw_legend(figure, guides)
    return figure


def _summarize_headline(episodes: pd.DataFrame, dataset: str, method: str) -> tuple[float, np.ndarray]:
    """Return the mean commanded return, or NaN for a method that asks for the maximum, and each seed's mean return."""
    rows = episodes[(episodes["dataset"] == dataset) & (episodes["method"] == method)]
    return rows["commanded_return"].mean(), rows.groupby("seed")["achieved_return"].mean().to_numpy()


def _draw_data_guides(
    axis: Axes, data: ReturnStatistics | None, panel: pd.DataFrame, *, is_only_panel: bool
) -> dict[str, Any]:
    """Draw the diagonal, the data's returns and its best episodes, and return their entries in the legend.

    An online run with no data is framed by its results.
    """
    profile = data or ReturnStatistics(panel["achieved_return"].to_numpy(), np.ones(len(panel)))
    worst, best = profile.returns.min(), profile.returns.max()
    guide_returns = {"best in data": best}
    if profile.withheld is not None:
        guide_returns = {"best seen": best, "best withheld": profile.withheld}
    bottom, top = axis.get_ylim() if axis.lines else (worst, best)
    low = min(bottom, worst, panel["achieved_return"].min())
    high = max(top, max(*guide_returns.values(), *panel["achieved_return"]) + 0.08 * profile.span)
    axis.axline((best, best), slope=1, linestyle="--", **GUIDE)
    entries: dict[str, Any] = {"Achieved = commanded": Line2D([], [], linestyle="--", **GUIDE)}
    if data:
        under = axis.inset_axes((0, 0, 1, 0.16), sharex=axis, zorder=0)
        sns.histplot(x=profile.returns, bins=25, ax=under, color=_DATA_GREY, alpha=1, element="step", linewidth=0)
        under.set_axis_off()
        entries["Returns in data"] = Patch(color=_DATA_GREY, linewidth=0)
        for (text, value), side in zip(guide_returns.items(), ("right", "left")[-len(guide_returns) :], strict=True):
            axis.axvline(value, linestyle=":", **GUIDE)
            if is_only_panel or len(guide_returns) > 1:
                offset, transform = (2 if side == "left" else -1, 0), axis.get_xaxis_transform()
                axis.annotate(text, (value, 0.03), offset, transform, "offset points", ha=side, **_GUIDE_TEXT)
            else:
                entries[text.capitalize()] = Line2D([], [], linestyle=":", **GUIDE)
            if len(guide_returns) > 1:  # whether a curve passes these heights is the experiment's question
                axis.axhline(value, linestyle=":", **GUIDE)
    x_values = [*panel["commanded_return"].dropna(), worst, *guide_returns.values()]
    axis.set_xlim(min(x_values) - 0.05 * profile.span, max(x_values) + 0.05 * profile.span)
    axis.set_ylim(low - 0.12 * (high - low), high)
    return entries


def plot_score_curves(results: ResultSet, style: Style) -> Figure | None:
    """Plot the score of each checkpoint against its update count, in a panel for each dataset."""
    panels = {str(name): panel for name, panel in results.score_curves.groupby("dataset", sort=False)}
    if not panels:
        return None
    units = [results.datasets[name].get_units(style).capitalize() for name in panels]
    figure, axes = create_panels(list(map(results.get_dataset_title, panels)), x="Updates", y=units)
    lines = LineStyles(results, style)
    for axis, (name, panel) in zip(axes, panels.items(), strict=True):
        for method, rows in panel.groupby("method", sort=False):
            scored = rows.assign(score=results.datasets[name].to_units(rows["mean_return"], style))
            lines.draw_curve(axis, str(method), scored, "update", "score", marker="o", markersize=2)
        axis.set_xlim(left=0)
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    lines.draw_legend(figure)
    return figure


def plot_heat_maps(results: ResultSet, style: Style) -> Figure | None:
    """Plot the achieved return by commanded return and horizon, for up to `MAX_HEAT_MAPS` cells."""
    grid = results.episodes[results.episodes["role"] == "grid"]
    all_panels = list(grid.groupby(["dataset", "method"], sort=False))
    if not (panels := all_panels[:MAX_HEAT_MAPS]):
        return None
    titles = [
        f"{results.get_dataset_title(str(dataset))}\n{results.get_method_title(str(method))}"
        for (dataset, method), _ in panels
    ]
    figure, axes = create_panels(titles)
    for axis, (_, panel) in zip(axes, panels, strict=True):
        table = panel.pivot_table("achieved_return", "commanded_horizon", "commanded_return").iloc[::-1]
        table.columns = pd.Index([f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}" for value in table.columns])
        sns.heatmap(table, ax=axis, cmap="viridis", cbar_kws={"label": "Achieved return"})
        axis.set(xlabel="Commanded return", ylabel="Commanded horizon")
        axis.tick_params(axis="y", rotation=0)
    _note_omitted_panels(figure, "heat_map", len(panels), len(all_panels))
    return figure


def _note_omitted_panels(figure: Figure, stem: str, shown_count: int, panel_count: int) -> None:
    """Say in the figure and in the log that it lacks some panels, if it does."""
    if shown_count < panel_count:
        figure.suptitle(f"The first {shown_count} of {panel_count} panels")
        advice = "Select the others with report.datasets and report.methods."
        log.warning("%s shows the first %d of %d panels. %s", stem, shown_count, panel_count, advice)


def plot_metrics(results: ResultSet, style: Style) -> Figure | None:
    """Plot each named metric against updates, in a panel for each dataset and name, up to `MAX_METRIC_PANELS`."""
    all_panels = list(results.metrics.groupby(["dataset", "name"], sort=False))
    if not (panels := all_panels[:MAX_METRIC_PANELS]):
        return None
    titles = [f"{results.get_dataset_title(str(dataset))}\n{name}" for (dataset, name), _ in panels]
    figure, axes = create_panels(titles, x="Updates")
    lines = LineStyles(results, style)
    for axis, (_, panel) in zip(axes, panels, strict=True):
        for method, rows in panel[np.isfinite(panel["value"])].groupby("method", sort=False):
            marker = "o" if rows["update"].nunique() == 1 else ""
            lines.draw_curve(axis, str(method), rows, "update", "value", marker=marker, markersize=2)
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    lines.draw_legend(figure)
    _note_omitted_panels(figure, "metrics", len(panels), len(all_panels))
    return figure


def plot_learning_curves(results: ResultSet, style: Style) -> Figure | None:
    """The loss against updates or, for an online run, the return against steps."""
    losses = dict(iter(results.losses.groupby("dataset", sort=False)))
    returns = dict(iter(results.learning.groupby("dataset", sort=False))) if len(results.learning) else {}
    if not (losses or returns):
        return None
    titles = [results.get_dataset_title(str(name)) for name in [*losses, *returns]]
    figure, axes = create_panels(titles, x="Updates", y="Loss")
    lines, guides = LineStyles(results, style), dict[str, Any]()
    for axis, panel in zip(axes, losses.values(), strict=False):
        for method, rows in panel.groupby("method", sort=False):
            lines.draw_curve(axis, str(method), rows, "update", "train_loss")
            held_out = rows.groupby("update")["held_out_loss"].mean()
            axis.plot(held_out.index, held_out, color=lines.options[str(method)]["color"], **_HELD_OUT_DOTS)
        if panel["train_loss"].min() > 0 and panel["train_loss"].max() > 30 * panel["train_loss"].min():
            axis.set_yscale("log")
            axis.yaxis.set_major_formatter("{x:g}")
        guides["Held out"] = Line2D([], [], color="black", **_HELD_OUT_DOTS)
    for axis, panel in zip(axes[len(losses) :], returns.values(), strict=True):
        axis.set(xlabel="Environment steps", ylabel="Return")
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        for method, rows in panel.groupby("method", sort=False):
            lines.draw_curve(axis, str(method), _interpolate_seeds(rows, "evaluation_return"), "x", "y")
            for name, options in _ONLINE_CURVES.items():
                if rows[column := f"{name.lower()}_return"].notna().any():
                    curves = _interpolate_seeds(rows, column)
                    guides[name] = draw_band(axis, curves, "x", "y", style.error, linewidth=0.8, **options)
    lines.draw_legend(figure, guides)
    return figure


def _interpolate_seeds(learning: pd.DataFrame, column: str) -> pd.DataFrame:
    """Seeds end their iterations at different steps, so each is read off at the same ones."""
    grid, by_seed = np.linspace(0, learning["steps"].max(), 101), learning.dropna(subset=column).groupby("seed")
    return pd.concat(
        [pd.DataFrame({"x": grid, "y": np.interp(grid, rows["steps"], rows[column])}) for _, rows in by_seed]
    )


def plot_intervals(results: ResultSet, style: Style, aggregate: Aggregate) -> Figure:
    """Each method's IQM, and the chance that the best by IQM improves on it."""
    frame = aggregate.compute_iqm()
    leader = str(frame.loc[frame["iqm"].idxmax(), "method"])
    figure = create_figure(PAGE_WIDTH, 0.9 + 0.24 * len(frame))
    options = LineStyles(results, style).options
    left, right = figure.subplots(1, 2, sharey=True)
    left.use_sticky_edges = False
    for position, row in enumerate(frame.to_dict("records")):
        method = row["method"]
        points = [(left, (row["iqm"], row["low"], row["high"]))]
        if method != leader:
            points.append((right, aggregate.estimate_improvement(leader, method)))
        for axis, (value, low, high) in points:
            axis.barh(position, high - low, 0.6, low, color=options[method]["color"], alpha=0.8, linewidth=0)
            axis.vlines(value, position - 0.3, position + 0.3, color="black", linewidth=1)
    left.set_yticks(range(len(frame)), [escape_text(results.get_method_title(method)) for method in frame["method"]])
    left.invert_yaxis()
    left.set_xlabel(escape_text(f"IQM over {len(aggregate.datasets)} datasets (95% interval),\n{aggregate.scale}"))
    right.axvline(0.5, color="black", linewidth=0.7, linestyle=":")
    question = f"Probability that {results.get_method_title(leader)} is better"
    right.set(xlim=(-0.02, 1.02), xlabel=escape_text(textwrap.fill(question, 36)))
    return figure


def plot_profiles(results: ResultSet, style: Style, aggregate: Aggregate) -> Figure:
    """Plot the fraction of each method's runs that score above a threshold, against that threshold."""
    pooled = np.concatenate([values for scores in aggregate.scores.values() for values in scores])
    thresholds = np.linspace(min(pooled.min(), 0), pooled.max() + 1, 101)
    title = f"{len(aggregate.datasets)} datasets"
    figure, (axis,) = create_panels([title], x=f"Threshold, {aggregate.scale}", y="Share of runs above it")
    lines = LineStyles(results, style)
    has_band = False
    compute_profile = functools.partial(statistics.compute_profile, thresholds=thresholds)
    for method, scores in aggregate.scores.items():
        fraction, low, high = statistics.bootstrap(compute_profile, scores)
        axis.fill_between(thresholds, low, high, color=lines.options[method]["color"], alpha=0.18, linewidth=0)
        lines.draw_curve(axis, method, pd.DataFrame({"x": thresholds, "y": fraction}), "x", "y")
        has_band |= bool((low < high).any())
    lines.draw_legend(figure, create_band_entry("95% interval") if has_band else {})
    return figure


def plot_distributions(data: Dataset, stem: Path) -> None:
    """The returns and lengths of a dataset's episodes, for `udrl inspect`."""
    endings = np.array([ending.name.lower() for ending in Ending])[data.endings].tolist()
    palette = {"terminal": "#0072B2", "timeout": "#E69F00", "cut": "#777777"}
    with use_paper_style():
        figure, axes = create_panels([data.info.name] * 2, y="Episodes")
        for axis, label, values in zip(axes, ("Return", "Length"), (data.returns, data.lengths), strict=True):
            sns.histplot(
                x=values, hue=endings, palette=palette, multiple="stack", bins=40, ax=axis, legend=False, alpha=1
            )
            axis.set(xlabel=label, ylabel="Episodes")
        add_legend(figure, {ending: Patch(color=shade) for ending, shade in palette.items() if ending in endings})
        write_outputs(stem.parent, render_figure(figure, stem.name))
