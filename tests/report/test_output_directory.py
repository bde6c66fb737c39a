"""An output directory may hold the user's files and a packed archive. Neither is ever lost."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from toys import (
    IN_PROCESS,
    SMALL_EVAL,
    SMALL_OVERRIDES,
    SMALL_TRAIN,
    generate_dataset,
    get_cli_error,
    run_cli,
    run_methods,
    write_dataset_file,
)

import offline_udrl as udrl


def compare(method, **options):
    return udrl.compare(
        generate_dataset(),
        method,
        seeds=1,
        train=SMALL_TRAIN,
        evaluation=SMALL_EVAL,
        compute=IN_PROCESS,
        out="out",
        **options,
    )


def write_files(*names):
    Path("out").mkdir(exist_ok=True)
    for name in names:
        Path("out", name).write_text("my,own\n1,2\n")


def are_intact(*names):
    return all(Path("out", name).exists() and Path("out", name).read_text() == "my,own\n1,2\n" for name in names)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("episodes.csv", ["run"]),
        ("command_curves.pdf", ["run"]),
        ("trials.csv", ["tune", "tune.trials=1"]),
        ("grid.csv", ["run", "eval.horizons=auto"]),
        ("sweep.pdf", ["run", "method.learning_rate=0.1,0.01", "report.against=method.learning_rate"]),
    ],
)
def test_file_collision_is_rejected_before_training(name, arguments):
    write_files(name)
    assert name in get_cli_error(
        *arguments, *write_dataset_file(), *SMALL_OVERRIDES, "method=udrl", "compute.workers=1", "out=out"
    )
    assert are_intact(name) and not list(Path("out").rglob("*.pt"))


@pytest.mark.parametrize(("name", "verb"), [("dataset.png", "inspect"), ("iterations.csv", "tabular")])
def test_inspect_and_tabular_do_not_overwrite_user_files(name, verb):
    write_files(name)
    assert name in get_cli_error(verb, *(write_dataset_file() if verb == "inspect" else ()), "out=out") and are_intact(
        name
    )


@pytest.mark.usefixtures("empty_figure_files")
def test_report_deletes_only_unedited_generated_files():
    write_files(*(names := ["trials.csv", "sweep.pdf", "sweep.csv", "metrics.csv"]))
    compare([udrl.BC(), udrl.UDRL()])
    assert are_intact(*names) and Path("out/commands.md").exists()
    write_files("commands.tex")
    run_cli("report", "out=out", "report.methods=[bc]")  # BC has no table of commands
    assert are_intact(*names, "commands.tex") and not Path("out/commands.md").exists()

    Path("out/table.tex").write_text(edited := Path("out/table.tex").read_text() + "% my edit")
    assert "table.tex" in get_cli_error("report", "out=out") and Path("out/table.tex").read_text() == edited


def test_report_with_no_manifest_is_replaced_and_backed_up():
    compare(udrl.BC())
    for path in Path("out").glob(".*"):
        path.unlink()
    Path("out/table.tex").write_text(edited := Path("out/table.tex").read_text() + "% my edit")
    write_files("trials.csv")
    assert "RWR" in compare(udrl.RWR()).latex and "RWR" in Path("out/table.tex").read_text()
    assert [path.read_text() for path in Path("out").glob("*/table.tex")] == [edited] and are_intact("trials.csv")


@pytest.mark.parametrize("has_archive_first", [True, False])
@pytest.mark.usefixtures("empty_figure_files")
def test_new_runs_are_merged_with_packed_records(has_archive_first):
    _, packed = run_methods(udrl.BC(), udrl.UDRL(), out="first")
    Path("out").mkdir()
    if has_archive_first:
        shutil.copy(packed.pack(), "out")
    compare(udrl.RWR())
    shutil.copy(packed.pack(), "out")
    udrl.load_results("out").pack()
    shutil.rmtree("out/runs")
    episodes = udrl.load_results("out").episodes
    assert episodes["method"].unique().tolist() == ["bc", "rwr", "udrl"]
    pd.testing.assert_frame_equal(episodes[episodes["method"] != "rwr"].reset_index(drop=True), packed.episodes)


def test_archive_does_not_add_scores_to_a_retrained_policy():
    _, results = run_methods(udrl.BC(), seeds=1, evaluation=udrl.Eval(episodes=3))
    run_methods(udrl.BC(), seeds=1, out="other")
    (path,) = Path("other").glob("runs/*/*/seed-0/run.json")
    path.write_text(path.read_text().replace('"policy":"', '"policy":"another'))
    shutil.copy(results.pack(), "other")
    assert len(udrl.load_results("other").episodes) == SMALL_EVAL.episodes


def test_compare_rejects_a_file_as_output_directory():
    Path("out").touch()
    with pytest.raises(udrl.UserError, match="out=out is a file"):
        compare(udrl.BC())
