"""Legends, levels, styles and labels of the figures."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from recorded import record

import offline_udrl as udrl
from offline_udrl.report import figures
from offline_udrl.report.labels import build_labels
from offline_udrl.report.style import use_paper_style


def record_variants(count):
    """Records of UDRL at `count` budgets, of a method of the user's, and of BC."""
    for updates in range(1, count + 1):
        record("d", "udrl", [updates, updates + 2], curve=lambda command: command / 2, updates=updates)
    record("d", "Ours", [70, 72], curve=lambda command: command)
    record("d", "bc", [40, 44])
    return udrl.load_results("out")._results


@pytest.mark.parametrize("count", [1, 50])
def test_legend_has_at_most_three_rows_and_does_not_overlap_the_axes(count):
    with use_paper_style():
        figure = figures.plot_command_curves(record_variants(count), udrl.Style())
        figure.draw_without_rendering()
    (legend,), axis = figure.legends, figure.axes[0]
    box = legend.get_window_extent()
    assert len({round(text.get_window_extent().y1 / 5) for text in legend.get_texts()}) <= 3
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1 and box.y1 <= axis.get_tightbbox().y0
    assert axis.bbox.height > 0.55 * figure.bbox.height
    (level,) = (line for line in axis.lines if list(line.get_ydata()) == [42, 42])
    assert level.get_marker() == "None" and "BC" in [text.get_text() for text in axis.texts]


def test_style_sheet_sizes_and_colours_are_applied():
    Path("venue.mplstyle").write_text("font.size: 11\nfigure.figsize: 5, 2\n")
    style = udrl.Style(mplstyle="venue.mplstyle", height=3, colors={"udrl": "navy"})
    with use_paper_style(style):
        figure = figures.plot_command_curves(record_variants(1), style)
    assert figure.get_size_inches().tolist() == [5, 3] and figure.axes[0].xaxis.label.get_size() == 11
    assert to_hex(figure.legends[0].get_lines()[0].get_color()) == "#000080"
    for invalid_style, message in (
        ({"mplstyle": "absent"}, "neither a file"),
        ({"colors": {"bc": "blu"}}, "not a colour"),
    ):
        with pytest.raises(udrl.UserError, match=message):
            udrl.load_results("out", udrl.Style(**invalid_style)).write()


def test_report_against_plots_score_by_swept_setting():
    record_variants(3)
    udrl.load_results("out", udrl.Style(against="train.updates")).write()
    swept = pd.read_csv("out/sweep.csv").groupby(["method", "value"])["score"].mean()
    assert swept["udrl"].to_dict() == {1: 2, 2: 3, 3: 4} and Path("out/sweep.pdf").exists()
    udrl.load_results("out").write()
    assert Path("out/sweep.pdf").exists()
    Path("out/table.tex").unlink()
    with pytest.raises(udrl.UserError, match=r"Did you mean train\.updates"):
        udrl.load_results("out", udrl.Style(against="train.update")).write()
    assert Path("out/table.tex").exists()


def get_legend_colours(figure):
    (legend,) = figure.legends
    handles = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): to_hex(handle.get_color()) for text, handle in handles if hasattr(handle, "get_color")}


def test_method_colour_does_not_depend_on_the_other_methods():
    colours = []
    for names in (["alpha", "beta", "gamma"], ["gamma"]):
        shutil.rmtree("out", ignore_errors=True)
        for name in names:
            record("d", name, [1, 2])
        colours.append(get_legend_colours(udrl.load_results("out").plot_learning_curves()))
    assert colours[0]["gamma"] == colours[1]["gamma"] and len({*colours[0].values()}) == len(colours[0])


def test_panels_leave_level_names_to_the_legend():
    for dataset in "abc":
        record(dataset, "udrl", [5, 7], curve=lambda command: command / 2)
        record(dataset, "filtered_bc", [40, 44])
    figure = udrl.load_results("out").plot_command_curves()
    texts = {text.get_text() for text in figure.legends[0].get_texts()}
    assert texts >= {"Filtered BC", "UDRL", "Returns in data", "± 1 s.d. of seeds"}
    assert sum(axis.bbox.width for axis in figure.axes) > 0.75 * figure.bbox.width


def test_plot_method_returns_a_figure_that_displays_and_embeds_its_fonts():
    record_variants(2)
    figure = (results := udrl.load_results("out")).plot_sweep("train.updates")
    assert isinstance(figure, Figure) and figure._repr_png_().startswith(b"\x89PNG")
    figure.savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/Type3" not in pdf.getvalue() and [path.name for path in Path("out").iterdir()] == ["runs"]
    for plot, message in (
        (results.plot_intervals, "two or more datasets"),
        (results.plot_profiles, "two or more datasets"),
        (results.plot_heat_map, "eval.horizons"),
        (results.plot_score_curves, "eval.checkpoints"),
        (results.plot_metrics, "returns a dict"),
        (results.plot_sweep, "no setting is named"),
    ):
        with pytest.raises(udrl.UserError, match=message):
            plot()


def test_build_labels_uses_enough_digits_and_formats_titles():
    rates = (0.1 * 0.6000000000000001, 10**-2.5)
    labels = build_labels([("rwr", {"learning_rate": rate, "horizon": False}) for rate in rates])
    assert [label.text for label in labels] == ["rwr (learning_rate=0.06)", "rwr (learning_rate=0.00316)"]
    labels = build_labels([("bc", {"x": 1.0001}), ("bc", {"x": 1.0002})])
    assert [label.text for label in labels] == ["bc (x=1.0001)", "bc (x=1.0002)"]
    settings = {"learning_rate": 0.06, "horizon": False, "hidden": [64, 64], "note": "a, b=(c)"}
    (label,) = build_labels([("udrl", settings)], list(settings))
    assert str(label.method_title) == "UDRL (learning rate 0.06, no horizon, hidden 64×64, note a,b=(c))"
