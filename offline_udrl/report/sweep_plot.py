"""Score against one swept setting: `report.against`."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.settings import Style, Train
from offline_udrl.report.labels import (
    ABLATIONS,
    ENV_KEY,
    ENV_KWARGS_PREFIX,
    Label,
    build_labels,
    format_key,
    format_value,
    rename_label,
)
from offline_udrl.report.plot_styles import LineStyles
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.style import create_panels, escape_text
from offline_udrl.report.summary import Summary

_NO_ABLATION = {"fraction": 1.0, "drop_best": 0.0, "mix": "nothing"}
_SHARED_SETTINGS = ("learning_rate", "batch_size")  # these are settings of a method and of training
_AXIS_LABELS = {"dataset.fraction": "Share of the episodes", "dataset.drop_best": "Share of the best episodes dropped"}


@dataclass(frozen=True)
class SettingSweep:
    """`frame` has a row for each seed and value of `setting`. The labels leave that setting out."""

    setting: str
    frame: pd.DataFrame
    datasets: dict[str, Label]
    methods: dict[str, Label]


def build_sweep(results: ResultSet, summary: Summary, style: Style, setting: str) -> SettingSweep:
    """Arrange the scores by the value of `setting`, or raise `UserError` if the runs do not differ in it."""
    section, _, key = setting.partition(".")
    key, scores = setting if section in ("eval", "online") else key, summary.scores[style.command]
    cell_keys = sorted(scores, key=lambda cell_key: results.cells[cell_key].recency.created)  # the order of the sweep
    cells = [results.cells[cell_key] for cell_key in cell_keys]
    rows = [results.datasets[cell.dataset] for cell in cells]
    dataset_settings, method_settings = [dict(row.settings) for row in rows], [dict(cell.settings) for cell in cells]
    swept = _list_swept_settings(dataset_settings, method_settings)
    if setting not in {*swept, *(f"method.{name}" for name in _SHARED_SETTINGS if f"train.{name}" in swept)}:
        advice = suggest_names(setting, swept) if swept else "Sweep it with commas, as in dataset.fraction=0.1,1."
        raise UserError(f"report.against={setting} is no setting that these runs differ in. {advice}")

    values = []
    for cell, of_dataset, of_method in zip(cells, dataset_settings, method_settings, strict=True):
        if section == "dataset" or setting.startswith(ENV_KEY):
            value = of_dataset.pop(key, _NO_ABLATION.get(key))
        elif key in of_method:
            value = "none" if (value := of_method.pop(key)) is None else value
        else:
            value = None  # the method lacks the setting
        value = cell.config.train["updates"] if key == "updates" else value
        values.append(value if type(value) in (int, float, type(None)) else format_value(value))
    always_shown = [*ABLATIONS, *(name for row in rows for name in row.env_settings)]
    panels = build_labels(
        [(row.label.name, item) for row, item in zip(rows, dataset_settings, strict=True)], always_shown
    )
    lines = build_labels([(cell.name, item) for cell, item in zip(cells, method_settings, strict=True)])
    points = [
        (panel.text, line.text, seed, value, score, row.get_units(style), setting)
        for cell_key, row, panel, line, value in zip(cell_keys, rows, panels, lines, values, strict=True)
        for seed, score in row.to_units(scores[cell_key], style).items()
    ]
    frame = pd.DataFrame(points, columns=["dataset", "method", "seed", "value", "score", "scale", "setting"])
    renamed = ({label.text: rename_label(label, style.labels or {}) for label in labels} for labels in (panels, lines))
    return SettingSweep(setting, frame, *renamed)


def _list_swept_settings(dataset_settings: list[dict[str, Any]], method_settings: list[dict[str, Any]]) -> set[str]:
    """Return the full names of the settings that have several values."""
    values = defaultdict(set)
    train_names = {field.name for field in dataclasses.fields(Train)}
    for settings in dataset_settings:
        for key, value in (_NO_ABLATION | settings).items():
            values[key if "." in key else f"dataset.{key}"].add(repr(value))
    for settings in method_settings:
        for key in settings.keys() - {"class", "code", "learning", "tuned", "search"}:
            full_name = key if "." in key else f"{'train' if key in train_names else 'method'}.{key}"
            values[full_name].add(repr(settings[key]))
    return {name for name, distinct in values.items() if len(distinct) > 1} - {"dataset.data"}


def _describe_axis(setting: str) -> str:
    if setting.startswith(ENV_KWARGS_PREFIX):
        return f"The environment's {setting.removeprefix(ENV_KWARGS_PREFIX)}"
    return _AXIS_LABELS.get(setting, format_key(setting.partition(".")[2]).capitalize())


def plot_sweep(results: ResultSet, style: Style, sweep: SettingSweep) -> Figure:
    """Draw a panel for each dataset. A method that was not swept, or lacks the setting, is a horizontal line."""
    panels = {str(dataset): panel for dataset, panel in sweep.frame.groupby("dataset", sort=False)}
    figure, axes = create_panels(
        [str(sweep.datasets[dataset].dataset_title) for dataset in panels],
        x=_describe_axis(sweep.setting),
        y=[panel["scale"].iloc[0].capitalize() for panel in panels.values()],
    )
    lines = LineStyles(results, style, sweep.methods)
    for axis, panel in zip(axes, panels.values(), strict=True):
        is_swept = panel.groupby("method")["value"].transform("nunique") > 1
        values: list[Any] = list(panel.loc[is_swept if is_swept.any() else slice(None), "value"].dropna().unique())
        is_numeric = not any(isinstance(value, str) for value in values) and np.isfinite(values).all()
        values = sorted(values) if is_numeric else values
        positions = dict(zip(values, values if is_numeric else range(len(values)), strict=True))
        for method, rows in panel[is_swept].groupby("method", sort=False):
            rows = rows.assign(x=rows["value"].map(positions))
            lines.draw_curve(axis, str(method), rows, "x", "score", marker="o", markersize=2.5)
        if is_numeric and values and values[0] > 0 and values[-1] >= 10 * values[0]:
            axis.set_xscale("log")
            axis.xaxis.set_major_formatter("{x:g}")
        if len(values) <= 7 or not is_numeric:
            ticks = [
                escape_text(format_value(value if isinstance(value, str) else float(value))) for value in positions
            ]
            axis.set_xticks(list(positions.values()), ticks)
            axis.xaxis.set_minor_locator(NullLocator())
        axis.update_datalim([(axis.get_xlim()[1], score) for score in panel["score"]], updatex=False)
        axis.autoscale_view(scalex=False)
        unswept = panel[~is_swept].groupby("method", sort=False)
        lines.draw_levels(axis, {str(method): rows["score"].to_numpy() for method, rows in unswept})
    lines.draw_legend(figure)
    return figure
