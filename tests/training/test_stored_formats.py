"""What each release stored still opens, reports the same scores and acts the same. See stored/make_sample.py."""

import dataclasses
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stored.make_sample import get_actions
from toys import IN_PROCESS, SMALL_TRAIN, run_cli

import offline_udrl as udrl
from offline_udrl.store.store import Store


@pytest.fixture(
    autouse=True, params=sorted((Path(__file__).parents[1] / "stored").glob("*.tar.xz")), ids=lambda path: path.name
)
def sample(request, isolated_directories):
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="data")
    return int(request.param.name.removeprefix("format-").removesuffix(".tar.xz"))


def test_stored_policies_reproduce_their_actions(sample):
    expected = json.loads(Path("expected.json").read_text())
    assert len(expected["actions"]) == {1: 34, 2: 48, 3: 48}[sample]
    for section, greedy in (("actions", True), ("sampled", False)):
        for run_directory, actions in expected[section].items():
            assert np.array(get_actions(run_directory, greedy)) == pytest.approx(np.array(actions), abs=2e-5), (
                run_directory
            )


@pytest.mark.usefixtures("empty_figure_files")
def test_stored_records_reproduce_their_scores(sample):
    stored = pd.read_csv("offline/summary.csv")
    run_cli("report", "out=offline")
    current = pd.read_csv("offline/summary.csv")
    columns = ["dataset", "method", "n_seeds", "mean_return", "tuned_return", "retention_25", "data_mean"]
    pd.testing.assert_frame_equal(current[columns], stored[columns], check_dtype=False)
    pendulum = stored["dataset"].str.contains("pendulum")
    assert current["tracking_error_quantiles"][pendulum].tolist() == pytest.approx(
        stored["tracking_error" if sample == 1 else "tracking_error_quantiles"][pendulum].tolist(), nan_ok=True
    )


@pytest.mark.usefixtures("empty_figure_files")
def test_rescoring_stored_policies_reproduces_their_episodes():
    stored = udrl.load_results("offline").episodes
    current = udrl.evaluate("offline", compute=IN_PROCESS).episodes
    stored, current = (frame[frame["role"] == "headline"].reset_index(drop=True) for frame in (stored, current))
    # Releases 0.1 and 0.2 stored a failure for each continuous goal, where success is now unknown.
    pd.testing.assert_frame_equal(current.drop(columns="success"), stored.drop(columns="success"), rtol=1e-4)


def test_stored_online_run_is_reported(sample):
    directory = next(Path("online").iterdir()) if sample == 1 else Path("online")
    expected = pd.read_csv(directory / "summary.csv")
    for out in {Path("online"), directory}:
        results = udrl.load_results(out).write()
        assert results.summary["mean_return"][0] == pytest.approx(expected["mean_return"].mean())
        if sample == 1:
            assert results.learning.groupby("seed")["steps"].max().tolist() == expected["steps"].tolist()


@pytest.mark.parametrize("out", ["search", "packed"])
def test_stored_search_and_archive_are_reported(sample, out):
    if sample == 1:
        pytest.skip("format 1 has no searches or archives")
    expected = {name: pd.read_csv(f"{out}/{name}.csv") for name in ("summary", "trials")}
    udrl.load_results(out).write()
    for name, frame in expected.items():
        pd.testing.assert_frame_equal(pd.read_csv(f"{out}/{name}.csv"), frame)


def test_migrated_records_have_every_training_setting():
    variants = [variant for variant in Store(Path("offline")).list_variants() if variant.config.learning == "offline"]
    expected = {field.name for field in dataclasses.fields(udrl.Train)}
    assert {frozenset(variant.config.train) for variant in variants} == {frozenset(expected)}


@pytest.mark.usefixtures("empty_figure_files")
def test_new_run_joins_the_rows_and_columns_of_a_packed_search(sample):
    if sample == 1:
        pytest.skip("format 1 has no searches or archives")
    expected = udrl.load_results("packed").summary
    path = udrl.collect(udrl.Collect(env="Pendulum-v1", episodes=12, time_limit=25, noise=(0, 1)))
    summary = udrl.compare(path, udrl.BC(), seeds=1, train=SMALL_TRAIN, compute=IN_PROCESS, out="packed").summary
    assert summary["method"].tolist() == ["bc", *expected["method"]]
    assert summary["mean_return"].tolist()[1:] == expected["mean_return"].tolist()
