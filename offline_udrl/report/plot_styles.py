"""What the figures share: each method's line style, curves with bands, labelled levels, and the legend."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy.optimize import isotonic_regression

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.settings import Style
from offline_udrl.report import names, statistics
from offline_udrl.report.labels import Label
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.style import add_legend, escape_text

DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (2, 2)))
GUIDE: dict[str, Any] = {"color": "#666666", "linewidth": 0.7}
_MAX_LEVEL_LABELS = 8
_BAND_NAMES = {"std": "± 1 s.d. of seeds", "ci": "95% interval"}


class LineStyles:
    """Draws each method in its colour. A method's variants go from light to dark, and differ in their dashes.

    Attributes:
        options: Matplotlib's keyword arguments, by the text of a method's label.
    """

    def __init__(self, results: ResultSet, style: Style, methods: dict[str, Label] | None = None) -> None:
        self._methods, self._error = methods or results.methods, style.error
        self._handles: dict[str, Line2D] = {}
        self._has_band = False
        method_names = [label.name for label in self._methods.values()]
        external_names = {cell.name for cell in results.cells.values() if cell.config.learning == "elsewhere"}
        user_names = [name for name in method_names if results.colours[name] in names.USER_COLOURS]
        user_names.sort(key=external_names.__contains__)
        colours = results.colours | (style.colors or {})
        valid_names = {*results.methods, *results.colours}
        for name in filter(names.is_user_method, (style.colors or {}).keys() - valid_names):
            raise UserError(f"report.colors has {name}, which is no method. {suggest_names(name, results.methods)}")
        variant_counts, indices = Counter(method_names), Counter[str]()
        self.options: dict[str, dict[str, Any]] = {}
        for method, label in self._methods.items():
            name, colour = label.name, np.array(to_rgb(colours[label.name]))
            # Tuned variants are shaded apart from the others, so that tuning changes no method's colour.
            shaded = [
                text for text, other in self._methods.items() if (other.name, other.is_tuned) == (name, label.is_tuned)
            ]
            lightening = 0.55 * (1 - (shaded.index(method) + 1) / len(shaded))
            shade = tuple(colour + lightening * (1 - colour))
            self.options[method] = {
                "color": shade if method == name else colours.get(method, shade),
                "linestyle": DASHES[(variant_counts[name] - 1 - indices[name]) % len(DASHES)],
                "linewidth": mpl.rcParams["lines.linewidth"] * (1.4 if name in user_names[:1] else 1),
                "zorder": 4 if name in user_names[:1] else 3,
            }
            indices[name] += 1

    def _get_title(self, method: str) -> str:
        return str(self._methods[method].method_title)

    def draw_curve(self, axis: Axes, method: str, frame: pd.DataFrame, x: str, y: str, **overrides: Any) -> None:
        """As `draw_band`, in the style of `method`."""
        self._has_band |= bool(frame[x].duplicated().any())
        self._handles[method] = draw_band(axis, frame, x, y, self._error, **self.options[method] | overrides)

    def draw_point(self, axis: Axes, method: str, commanded_return: float, scores: np.ndarray) -> None:
        """Draw the mean of `scores` with an error bar. If `commanded_return` is NaN, it goes at the right edge."""
        error = np.nan_to_num(statistics.compute_error(scores, self._error))
        options: dict[str, Any] = self.options[method] | {"linestyle": "", "marker": "o", "markersize": 4}
        if np.isnan(commanded_return):
            commanded_return, options = 0.98, options | {"marker": ">", "transform": axis.get_yaxis_transform()}
        self._handles.setdefault(method, axis.errorbar(commanded_return, scores.mean(), error, **options).lines[0])

    def draw_levels(self, axis: Axes, scores: dict[str, np.ndarray]) -> None:
        """Draw a horizontal line for each method. The axis limits must be set already.

        In a figure of one panel, each name is at the right of its line. Beside several, that would take a third of the
        width. So the names are in the legend, and each line ends in a marker, which shows where lines coincide.
        """
        means, subplot = {method: float(values.mean()) for method, values in scores.items()}, axis.get_subplotspec()
        for method, mean in means.items():
            options: dict[str, Any] = self.options[method] | {"zorder": 2}
            error = np.nan_to_num(statistics.compute_error(scores[method], self._error))
            if len(scores) <= _MAX_LEVEL_LABELS:
                axis.axhspan(mean - error, mean + error, color=options["color"], alpha=0.1, linewidth=0)
                self._has_band |= len(scores[method]) > 1
            axis.axhline(mean, **options | {"linewidth": 0.7 * options["linewidth"]})
        if subplot and subplot.get_geometry()[:2] != (1, 1):
            for index, (method, mean) in enumerate(means.items()):
                options = self.options[method] | {"marker": "<", "markersize": 3.5, "markeredgewidth": 0}
                position = 1.025 + index * min(0.03, 0.12 / len(means))
                axis.plot(position, mean, transform=axis.get_yaxis_transform(), clip_on=False, **options)
                self._handles.setdefault(method, Line2D([], [], **options | {"linewidth": 0.7 * options["linewidth"]}))
            return
        titles = {method: self._get_title(method) for method in means}
        if len(means) > _MAX_LEVEL_LABELS or any(len(title) > 24 for title in titles.values()):
            # Only the best variant of each method is named here, and the legend has the rest.
            self._handles |= {method: Line2D([], [], **self.options[method]) for method in means}
            best = {self._methods[method].name: method for method in sorted(means, key=means.__getitem__)}
            titles = {method: self._methods[method].method_name[:24] for method in best.values()}
            titles = dict(itertools.islice(titles.items(), _MAX_LEVEL_LABELS))
        _write_level_labels(axis, [(means[method], titles[method], self.options[method]["color"]) for method in titles])

    def draw_legend(self, figure: Figure, guides: dict[str, Any] | None = None) -> None:
        """List what was drawn, and `guides`. Where there is no room for every variant, each method gets one entry."""
        handles = {method: self._handles[method] for method in self._methods if method in self._handles}
        variants = defaultdict(list)
        for method in handles:
            variants[self._methods[method].method_name].append(method)
        grouped = {}
        for name, methods in variants.items():
            title = self._get_title(methods[0]) if len(methods) == 1 else f"{name} ({len(methods)} variants)"
            grouped[title] = handles[methods[-1]]
        separate = {self._get_title(method): handle for method, handle in handles.items()}
        guides = (guides or {}) | (create_band_entry(_BAND_NAMES[self._error]) if self._has_band else {})
        add_legend(figure, separate | guides, grouped | guides)


def create_band_entry(name: str) -> dict[str, Any]:
    """Return the legend's entry for the bands, which is a line inside a band."""
    return {name: (Patch(color="black", alpha=0.15, linewidth=0), Line2D([], [], color="black", linewidth=0.7))}


def draw_band(axis: Axes, frame: pd.DataFrame, x: str, y: str, error: str = "std", **options: Any) -> Line2D:
    """Draw the mean of `frame`, which has a row for each seed and `x`, in a band of the type `error`."""
    grouped = frame.groupby(x)[y]
    mean = grouped.mean()
    width = (grouped.std() if error == "std" else grouped.agg(statistics.compute_error, error)).fillna(0)
    axis.fill_between(mean.index, mean - width, mean + width, color=options["color"], alpha=0.18, linewidth=0)
    return axis.plot(mean.index, mean, **options)[0]


def _write_level_labels(axis: Axes, levels: Iterable[tuple[float, str, Any]]) -> None:
    """Write each (height, text, colour) to the right of the panel, moved up or down just enough not to overlap."""
    if not (ordered := sorted(levels, key=lambda level: level[0])):
        return
    figure, (low, high), subplot = axis.get_figure(root=True), axis.get_ylim(), axis.get_subplotspec()
    assert figure and subplot
    inches = max(0.6, figure.get_figheight() / subplot.get_geometry()[0] - 0.9)
    gaps = np.arange(len(ordered)) * min(mpl.rcParams["font.size"] / 72 / inches * 0.9, 1 / len(ordered))
    heights = isotonic_regression([(value - low) / (high - low) for value, *_ in ordered] - gaps).x
    for height, (_, text, colour) in zip(heights.clip(0, 1 - gaps[-1]) + gaps, ordered, strict=True):
        axis.text(
            1.015, height, escape_text(text), color=colour, va="center", fontsize="x-small", transform=axis.transAxes
        )
