"""What an author controls, and what a reader is told: labels, order, metrics, stages, and what is left out."""

import json
from pathlib import Path

import pandas as pd
import pytest
from recorded import record
from toys import generate_dataset, run_cli

import offline_udrl as udrl
from offline_udrl.experiment.api import format_failures
from offline_udrl.experiment.workers import Failure
from offline_udrl.report import figures


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(udrl.Results, "_render_figures", lambda *_: ([], {}))


def update_records(pattern, **fields):
    for path in Path("out/runs").glob(pattern):
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_labels_and_order_apply_to_tables_and_not_to_identifiers(no_figures):
    for dataset, offset in (("one", 0), ("two", 10)):
        record(dataset, "bc", [offset + 1])
        record(dataset, "udrl", [offset + 2])
        record(dataset, "udrl", [offset + 3], updates=500)
    labels = '{"udrl": "Ours", "udrl (updates=500)": "=Long, <b> & ${x}", "two": "Zwei"}'
    run_cli(
        "report", "out=out", f"report.labels={labels}", "report.methods=[udrl*500*,bc,udrl]", "report.datasets=[two,*]"
    )
    table = pd.read_csv("out/table.csv")
    assert list(table)[3:] == ["'=Long, <b> & ${x}", "BC", "Ours (updates 100)"]
    assert table.iloc[:2, [0, 3, 4, 5]].to_numpy().tolist() == [["Zwei", 13, 11, 12], ["one", 3, 1, 2]]
    assert pd.read_csv("out/summary.csv").iloc[0, :2].tolist() == ["two", "udrl (updates=500)"]
    assert "<b> &" not in Path("out/report.html").read_text() and "UDRL" not in Path("out/settings.tex").read_text()
    assert r"\& \$\{x\}" in Path("out/table.tex").read_text()
    for labels, message in (({"udlr": "x"}, "matches no method"), ({"udrl*": "x"}, "calls both")):
        with pytest.raises(udrl.UserError, match=message):
            udrl.load_results("out", udrl.Style(labels=labels))


@pytest.mark.usefixtures("empty_figure_files")
def test_metrics_are_written_and_plotted_only_if_a_run_has_some(monkeypatch):
    record("d", "bc", [1, 2])
    record("d", "iql", [1, 2])
    assert udrl.load_results("out").write().metrics.empty and not list(Path("out").glob("metrics.*"))
    for seed in (0, 1):
        metrics = [[50, "critic/loss", 8], [50, "=q", 1 + 2 * seed], [100, "=q", 5], [150, "=q", float("inf")]]
        update_records(f"*/iql-*/seed-{seed}/run.json", metrics=metrics)
    results = udrl.load_results("out").write()
    lines = Path("out/metrics.csv").read_text().splitlines()
    assert lines[:3] == ["dataset,method,seed,update,name,value", "d,iql,0,50,critic/loss,8", "d,iql,0,50,'=q,1"]
    assert len(results.metrics) == 8 and Path("out/metrics.png").exists()
    axes = figures.plot_metrics(results._results, udrl.Style()).axes
    assert [axis.get_title() for axis in axes] == ["d\ncritic/loss", "d\n=q"]
    assert axes[1].lines[0].get_xydata().tolist() == [[50, 2], [100, 5]]
    monkeypatch.setattr(figures, "MAX_METRIC_PANELS", 1)
    assert figures.plot_metrics(results._results, udrl.Style()).get_suptitle() == "The first 1 of 2 panels"


def test_caption_states_stages_and_a_command_that_the_method_chooses():
    record("d", "staged", [1], curve=lambda command: command)
    update_records("*/staged-*/*/run.json", stage_updates={"critic": 20_000})
    update_records("*/staged-*/*/eval-0.json", command_rule="method")
    caption = str(udrl.load_results("out"))
    assert "staged: 100 updates of batch 8, after 20,000 updates of its stage critic." in caption
    assert "staged chooses its own command from the data" in caption
    assert "Every method" not in caption and "best 1%" not in caption
    record("d", "udrl", [1], curve=lambda command: command)
    caption = str(udrl.load_results("out"))
    assert "Budgets differ. UDRL: 100 updates of batch 8." in caption and "best 1%" in caption


def test_second_terminal_table_fits_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    record("a-dataset-with-a-very-long-name-" * 2, "udrl", [80], curve=lambda c: c + 3 if c <= 100 else 20)
    udrl.load_results("out").show()
    lines = capsys.readouterr().out.splitlines()
    second_table = lines[next(index for index, line in enumerate(lines) if "Misses" in line) :]
    assert max(map(len, second_table)) <= 80 and any(line.split()[-2:] == ["3%", "25%"] for line in second_table)


def test_report_says_why_iqm_figures_are_left_out(no_figures, capsys):
    record("one", "bc", [1])
    record("two", "rwr", [1])
    run_cli("report", "out=out")
    assert "each lacks one" in capsys.readouterr().err and "each lacks one" in Path("out/report.html").read_text()
    record("two", "bc", [1])
    run_cli("report", "out=out")
    assert "leave out RWR (it lacks a dataset)" in capsys.readouterr().err


def test_identical_failures_are_listed_once():
    failures = [Failure(f"bc on d, seed {seed}", "wrong shape") for seed in range(30)] + [Failure("rwr", "other")]
    message = format_failures(failures, "")
    assert message.count("wrong shape") == 1 and "31 jobs" in message and "26 more" in message
    assert "rwr: other" in message


def test_long_settings_table_is_split_into_floats(no_figures):
    for index in range(3):
        record("d", f"m{index}", [1])
        update_records(f"*/m{index}-*/config.json", method={"name": f"m{index}"} | {f"k{n}": index for n in range(20)})
    udrl.load_results("out").write()
    latex = Path("out/settings.tex").read_text()
    assert latex.count(r"\begin{table}") == 2 and latex.count("k19 &") == 3 and latex.count("batch size & 8") == 1


def test_inspection_is_a_dict_that_displays_as_a_table():
    findings = udrl.inspect(generate_dataset(name="<toy>"))
    assert json.loads(json.dumps(findings))["episodes"] == 100 and "100 episodes, 1,000 steps" in str(findings)
    assert findings._repr_html_().startswith("<table>") and "&lt;toy&gt;" in findings._repr_html_()
