"""Tables from records whose numbers are known."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recorded import RETURNS, record
from scipy import stats
from toys import IN_PROCESS, SMALL_EVAL, SMALL_TRAIN, generate_episodes, get_cli_error, run_methods

import offline_udrl as udrl
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.report import formats

SPECIAL_NAME = "a_b & 50% #1 <x>"


def read_table_rows(**style):
    return [line for line in str(udrl.load_results("out", udrl.Style(**style))).splitlines() if line.startswith("|")][
        2:
    ]


def test_error_bar_is_over_seeds_and_absent_for_a_single_seed():
    record("d", "bc", [10, 20, 30])
    record("d", "rwr", [5])
    assert read_table_rows() == ["| d | 50.0 | 100.0 | **20.0 ± 10.0** | 5.0 |"]
    assert "20.0 ± 24.8" in read_table_rows(error="ci")[0]
    record("d", "udrl", [90])
    assert "**" not in read_table_rows()[0]


def test_command_metrics_match_their_definitions():
    record(
        "d",
        "udrl",
        [80, 80],
        curve=lambda c: c + 3 if c <= 100 else 40 if c < 130 else 20,
        tuning=lambda c: -abs(c - 70),
    )
    row = udrl.load_results("out").summary.iloc[0]
    assert row[["tracking_error", "slope", "retention_25", "retention_100", "beyond_best"]].tolist() == pytest.approx(
        [0.03, 1, 0.5, 0.25, -0.2]
    )
    assert row[["tuned_command", "tuned_return", "oracle_command", "oracle_return"]].tolist() == [70, 73, 100, 103]
    assert row["tuning_rollouts"] == 2 * 2 * len(ReturnStatistics(RETURNS, RETURNS).sweep)
    for rule, number, text in (
        ("data", "80.0", "fixed from the data"),
        ("tuned", "73.0", "tuned on"),
        ("oracle", "103.0", "Oracle"),
    ):
        table = str(udrl.load_results("out", udrl.Style(command=rule)))
        assert f"| {number} ±" in table and text in table and "n = 2" in table


def test_tracking_error_covers_the_gap_between_two_modes():
    returns = np.r_[np.linspace(0, 5, 60), np.linspace(95, 100, 41)]
    record("d", "udrl", [100], curve=lambda c: 0 if 10 < c < 90 else c, returns=returns)
    row = udrl.load_results("out").summary.iloc[0]
    assert (
        row["tracking_error"] == pytest.approx(np.arange(1, 8).sum() / 8 / 9) and row["tracking_error_quantiles"] < 1e-9
    )


def test_tracking_error_of_a_format_1_sweep_is_interpolated():
    commands = [-15, 0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 99.5, 125, 200]
    record("d", "udrl", [100], curve=lambda c: c / 2, commands=commands)
    assert udrl.load_results("out").summary["tracking_error"][0] == pytest.approx(0.25, abs=1e-3)


def test_tracking_commands_are_the_distinct_returns_if_few():
    record("d", "udrl", [1], curve=lambda c: 0.8 * (c > 0.5), returns=np.r_[np.zeros(97), np.ones(4)])
    assert udrl.load_results("out").summary["tracking_error"][0] == pytest.approx(0.1)


@pytest.mark.parametrize("returns", [np.zeros(101), np.full(101, 0.3) + np.arange(101) % 2 * 1e-16])
def test_equal_returns_have_no_tracking_error(returns):
    record("d", "udrl", [500], curve=lambda c: 500, returns=returns)
    results = udrl.load_results("out")
    assert results.summary[["tracking_error", "slope", "beyond_best"]].isna().all(axis=None)
    assert "nothing to rank" in str(results) and "| 500.0" in str(results)


@pytest.mark.parametrize(("offset", "unit"), [(0, 2e-6), (2e8, 1e-2)])
@pytest.mark.usefixtures("empty_figure_files")
def test_table_distinguishes_returns_at_any_scale(offset, unit):
    for method, score in (("bc", 86), ("rwr", 99.5)):
        record("d", method, [offset + unit * score], returns=offset + unit * RETURNS, apart=0)
    results = udrl.load_results("out").write()
    assert [float(cell.strip(" *")) for cell in read_table_rows()[0].split("|")[4:6]] == pytest.approx(
        [offset + unit * 86, offset + unit * 99.5], rel=0, abs=5 * unit
    )
    assert pd.read_csv("out/summary.csv")["mean_return"].tolist() == pytest.approx(
        results.summary["mean_return"].tolist(), rel=0, abs=unit / 100
    )


def test_oracle_return_is_at_least_the_headline_return():
    record("d", "udrl", [90, 90], curve=lambda c: 50, commands=[10, 20])
    assert udrl.load_results("out").summary["oracle_return"][0] == 90 and "90.0" in read_table_rows(command="oracle")[0]


def test_stored_nan_return_fails_its_seed():
    record("d", "bc", [1, np.nan, 3])
    assert udrl.load_results("out").runs["status"].tolist() == ["done", "failed", "done"]


@pytest.mark.usefixtures("empty_figure_files")
def test_caption_lists_environment_arguments_wrappers_and_time_limit():
    episodes = [
        {key: column[:6] for key, column in episode.items()} | {"timeouts": True}
        for episode in generate_episodes(discrete=False)
    ]
    data = udrl.load_dataset(episodes, env="Cue-v0", env_kwargs={"discrete": False}, delayed_reward=True, time_limit=6)
    results = udrl.compare(data, udrl.BC(), seeds=1, train=SMALL_TRAIN, evaluation=SMALL_EVAL, compute=IN_PROCESS)
    for text in ("discrete=False", "DelayedReward", "limit of 6 steps"):
        assert text in str(results) and text in results.latex


@pytest.mark.usefixtures("empty_figure_files")
def test_bold_cells_and_comparisons_match_welch_test():
    scores = {"bc": [50, 52, 54], "rwr": [70, 80, 90], "udrl": [85, 90, 95]}
    for method, headlines in scores.items():
        record("d", method, headlines, reference=(0, 200))
    assert read_table_rows(normalise=False) == ["| d | 50.0 | 100.0 | 52.0 ± 2.0 | **80.0 ± 10.0** | **90.0 ± 5.0** |"]
    udrl.load_results("out").write()
    frame = pd.read_csv("out/comparisons.csv").set_index(["method", "other"])
    scipy_result = stats.ttest_ind(np.divide(scores["udrl"], 2), np.divide(scores["bc"], 2), equal_var=False)
    expected = [
        19,
        *scipy_result.confidence_interval(),
        3 * scipy_result.pvalue,
    ]  # it is the smallest of three p-values
    assert frame.loc[("udrl", "bc"), ["difference", "low", "high", "p_value"]].tolist() == pytest.approx(expected)
    text = Path("out/comparisons.md").read_text()
    assert "UDRL scores 19.0 more than BC, which is significant" in text and "RWR, which is not significant" in text


@pytest.mark.usefixtures("empty_figure_files")
def test_commands_table_uses_units_and_error_bars_of_scores_table():
    record("d", "udrl", [80, 100], curve=lambda command: 60, reference=(0, 200))
    udrl.load_results("out").write()
    assert "| d | UDRL | 45.0 ± 7.1 |" in Path("out/commands.md").read_text()


def test_raw_and_normalised_scores_are_never_averaged_together():
    for name, reference, score in (("a", (0, 200), 20), ("b", (0, 50), 20), ("c", None, 1000), ("d", None, 3000)):
        record(name, "bc", [score], reference=reference)
    record("a", "rwr", [0], reference=(0, 200))
    averages = [row for row in read_table_rows() if "Average" in row]
    assert averages == [
        "| Average (normalised) | 62.5 | 125.0 | 25.0 | – |",
        "| Average (raw) | 50.0 | 100.0 | 2000.0 | – |",
    ]


def test_ablations_with_the_same_rounded_title_are_not_averaged_together():
    for fraction in (0.5, 0.5001):
        data = udrl.load_dataset(generate_episodes(episodes=10), env="Cue-v0", fraction=fraction)
        _, results = run_methods(udrl.BC(), data=data, seeds=1)
    assert results.summary["dataset"].nunique() == 2 and "Average" not in str(results)


def test_published_scores_are_shown_only_for_d4rl_files():
    record("hopper-medium-v2", "bc", [1], reference=(0, 100))
    assert "published" not in str(udrl.load_results("out"))
    record("hopper-medium-v2", "bc", [1], reference=(0, 100), d4rl="hopper-medium-v2")
    table = str(udrl.load_results("out"))
    assert all(text in table for text in ("BC (published)", "| 53.5 ± 1.8 |", "CORL", "mujoco-py", "Sim 1"))


def test_table_reports_differing_budgets_and_timings():
    record("d", "bc", [1])
    record("d", "iql", [1], updates=500)
    table = str(udrl.load_results("out", udrl.Style(timings=True)))
    assert "Budgets differ" in table and "IQL: 500 updates" in table and "(7 s)" in table


def test_report_needs_no_torch_and_escapes_names():
    for name in (SPECIAL_NAME, "=SUM(1) $x^{ [é] \\input{a} ~ 数据 |"):
        record(name, "bc", [-1, -2])
        record(name, "udrl", [5, 6], curve=lambda command: command)
    script = "import sys; from offline_udrl.cli.main import main; main(['report', 'out=out'])"
    script += "; assert 'torch' not in sys.modules"
    assert (
        SPECIAL_NAME
        in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )
    page = Path("out/report.html").read_text()
    assert "a_b &amp; 50% #1 &lt;x&gt;" in page and "<x>" not in page and page.count("data:image/png") == 4
    assert "<x>" not in Path("out/table.md").read_text()
    assert sorted(name[:2] for name in pd.read_csv("out/summary.csv")["dataset"].unique()) == ["'=", "a_"]
    assert b"/FontFile2" in (pdf := Path("out/command_curves.pdf").read_bytes()) and b"/Type3" not in pdf

    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex is not installed")
    for packages in ("booktabs", "booktabs,graphicx"):
        Path("paper.tex").write_text(
            rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}\input{{out/table}}\input{{out/commands}}\end{{document}}"
        )
        subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], check=True)
        assert (
            "b & 50% #1 <x>"
            in subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], capture_output=True, text=True).stdout
        )


def test_report_filters_methods_and_datasets():
    for name, offset in (("one", 0), ("two", 100)):
        record(name, "bc", [offset + 1])
        record(name, "rwr", [offset + 2])
        record(name, "rwr", [offset + 3], updates=500)
    summary = udrl.load_results("out", udrl.Style(methods=["bc", "rwr*500*"], datasets=["two"])).summary
    assert summary[["dataset", "method", "mean_return"]].to_numpy().tolist() == [
        ["two", "bc", 101],
        ["two", "rwr (updates=500)", 103],
    ]
    assert "1 other variant of RWR ran and is not shown" in str(
        udrl.load_results("out", udrl.Style(methods=["rwr*500*"]))
    )
    assert "not shown" not in str(udrl.load_results("out", udrl.Style(methods=["rwr"])))
    assert len(udrl.load_results("out", udrl.Style(methods=["rwr"])).summary) == 4
    with pytest.raises(udrl.UserError, match="Did you mean two"):
        udrl.load_results("out", udrl.Style(datasets=["twoo"]))


def test_latex_table_of_many_variants_is_stacked_or_transposed():
    for updates in range(1, 6):
        record("d", "bc", [10 * updates], updates=updates)
        if updates == 2:
            assert r"\shortstack[r]{BC\\{\scriptsize (updates 2)}}" in udrl.load_results("out").latex
    assert r"BC (updates 3) & 30.0 \\" in udrl.load_results("out").latex


@given(st.text())
def test_escape_latex_balances_braces(text):
    escaped = formats.escape_latex(text).replace(r"\{", "").replace(r"\}", "")
    assert escaped.count("{") == escaped.count("}") and "%" not in escaped.replace(r"\%", "") and "\n" not in escaped


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("results/ours/*/records.tar.xz")), ids=lambda path: path.parent.name
)
def test_committed_records_reproduce_committed_table(path):
    assert str(udrl.load_results(path.parent)) == path.with_name("table.md").read_text()


def test_packed_records_give_the_same_report_and_damage_is_detected():
    _, results = run_methods(udrl.BC(), udrl.UDRL())
    shutil.rmtree(next(Path("out").glob("runs/*/bc-*/seed-1"))), Path(results.runs["folder"].iloc[1]).mkdir()
    results = udrl.load_results("out")
    Path("copy").mkdir()
    shutil.copy(results.pack(), "copy")
    copy = udrl.load_results("copy")
    assert copy.latex == results.latex and copy.episodes.equals(results.episodes)
    assert copy.runs["status"].tolist() == results.runs["status"].tolist() != ["done"] * 4
    Path("copy/records.tar.xz").write_bytes(Path("out/records.tar.xz").read_bytes()[:500])
    assert "is damaged" in get_cli_error("report", "out=copy")
