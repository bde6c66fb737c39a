"""One look for every figure, which a user's style sheet and sizes can change, and how figures are saved."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.style
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Style
from offline_udrl.report.formats import escape_latex

COLUMN_WIDTH, PAGE_WIDTH = 3.4, 7.0  # inches, in a two-column paper

_DEFAULT_RC_PARAMS = {
    "font.size": 8,
    **dict.fromkeys(["axes.labelsize", "axes.titlesize", "figure.labelsize"], "medium"),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], "small"),
    "font.family": "DejaVu Sans",
    "pdf.fonttype": 42,  # TrueType, embedded: many venues refuse the default Type 3
    "text.parse_math": False,  # a dollar sign in a dataset's name is a dollar sign
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "figure.figsize": (0, 0),  # the width, and the height of a row of panels. 0 leaves it to the figure
}
_LEGEND_SPACING: dict[str, Any] = {"columnspacing": 1.0, "handlelength": 1.6, "handletextpad": 0.5}


class ReportFigure(Figure):
    """A figure that embeds its fonts as the report's files do, and shows in a notebook that has not loaded pyplot."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._saving_params: dict[Any, Any] = {"pdf.fonttype": mpl.rcParams["pdf.fonttype"]}

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with mpl.rc_context(self._saving_params):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", dpi=150)
        return png.getvalue()


def check_style(style: Style) -> None:
    """Raise `UserError` for a wrong colour or style sheet, so that the mistake shows before any training."""
    for name, colour in (style.colors or {}).items():
        if not is_color_like(colour):
            raise UserError(f"report.colors gives {name} {colour!r}, which is not a colour. Write a name or '#rrggbb'.")
    _read_style_sheet(style.mplstyle)


def _read_style_sheet(name: str | None) -> dict[Any, Any]:
    if name is None:
        return {}
    if (path := Path(name).expanduser()).is_file():
        try:
            return dict(mpl.rc_params_from_file(path, fail_on_error=True, use_default_template=False))
        except (ValueError, KeyError) as error:
            raise UserError(f"report.mplstyle={name} is not a style sheet in UTF-8: {error}") from error
    if name not in matplotlib.style.library:
        raise UserError(f"report.mplstyle={name} is neither a file nor one of Matplotlib's styles. Check the path.")
    return dict(matplotlib.style.library[name])


@contextmanager
def use_paper_style(style: Style = Style()) -> Iterator[None]:
    """Set Matplotlib's parameters inside the block to ours, overridden by the style sheet and sizes of `style`."""
    check_style(style)
    settings = sns.axes_style("ticks") | sns.plotting_context("paper") | _DEFAULT_RC_PARAMS
    settings |= _read_style_sheet(style.mplstyle)
    width, height = settings["figure.figsize"]
    settings["figure.figsize"] = (style.width or width, style.height or height)
    settings.pop("backend", None)
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        try:
            yield
        except RuntimeError as error:
            if not mpl.rcParams["text.usetex"]:
                raise
            cause = next((line for line in str(error).splitlines() if line.startswith("!")), str(error)[:200])
            raise UserError(f"the style sheet sets text.usetex, and LaTeX failed: {cause}") from error


def escape_text(text: str) -> str:
    """Return `text` so that Matplotlib draws it literally, even under a style sheet that hands all text to LaTeX."""
    return "\n".join(map(escape_latex, text.splitlines())) if mpl.rcParams["text.usetex"] else text


def create_figure(width: float, height: float, rows: int = 1) -> Figure:
    """Return a figure of `width` by `height` inches, unless the user set a size for each of its `rows`."""
    user_size = mpl.rcParams["figure.figsize"]
    return ReportFigure(figsize=(user_size[0] or width, user_size[1] * rows or height), layout="constrained")


def create_panels(titles: Sequence[str], *, x: str = "", y: str | Sequence[str] = "") -> tuple[Figure, list[Axes]]:
    """One panel at column width, or up to three abreast at page width. `y` may differ between the panels."""
    width = mpl.rcParams["figure.figsize"][0] or (COLUMN_WIDTH if len(titles) == 1 else PAGE_WIDTH)
    columns = min(2 if len(titles) == 4 else 3, len(titles), max(1, int(width / 1.7)))
    rows = math.ceil(len(titles) / columns)
    figure = create_figure(width, 2.8 if len(titles) == 1 else 1.9 * rows + 0.6, rows)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    labels = [y] * len(titles) if isinstance(y, str) else y
    line_length = int(110 * width / columns / mpl.rcParams["font.size"])
    for index, (axis, title, label) in enumerate(zip(axes, titles, labels, strict=True)):
        title_lines = [textwrap.fill(line, line_length, break_on_hyphens=False) for line in title.splitlines()]
        axis.set_title(escape_text("\n".join(title_lines)))
        axis.set_xlabel(escape_text(x) if index >= len(titles) - columns else "")
        axis.set_ylabel("" if index % columns and label == labels[index - 1] else escape_text(label))
        axis.locator_params(nbins=5 if columns < 3 else 4)
    return figure, axes


def add_legend(figure: Figure, *choices: dict[str, Any]) -> None:
    """Under the panels, in up to three rows. The first of `choices` that fits is used, or else the last is cut."""
    for handles in choices:
        if not handles or _try_legend(figure, handles):
            return
    names = list(choices[-1])
    for count in range(min(len(names) - 1, 16), -1, -1):
        shown = {
            textwrap.shorten(name, 40, placeholder="...") or name[:37]: choices[-1][name] for name in names[:count]
        }
        if _try_legend(figure, shown | {f"and {len(names) - count} more": Patch(visible=False)}):
            return


def _try_legend(figure: Figure, handles: dict[str, Any]) -> bool:
    """Add a legend of `handles`, by their texts, if it fits the width of `figure`, and return whether it does."""
    texts = list(map(escape_text, handles))
    for row_count, size in (
        ((1, None), (2, None), (2, "x-small"), (3, None), (3, "x-small")) if len(handles) <= 24 else ()
    ):
        options = _LEGEND_SPACING | {"ncols": math.ceil(len(handles) / row_count), "fontsize": size}
        legend = figure.legend(list(handles.values()), texts, loc="outside lower center", **options)
        if legend.get_window_extent().width <= figure.bbox.width:
            return True
        legend.remove()
    return False


def render_figure(figure: Figure, stem: str) -> dict[str, bytes]:
    """Return the contents of `stem`.png and `stem`.pdf, by file name."""
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=300 if figure.get_figwidth() < PAGE_WIDTH else 170)
    figure.set_layout_engine("none")  # it is laid out already
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {f"{stem}.png": png.getvalue(), f"{stem}.pdf": pdf.getvalue()}
