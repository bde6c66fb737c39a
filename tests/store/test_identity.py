"""What is part of a run's identity, and how several stores report as one."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch
from toys import (
    IN_PROCESS,
    SMALL_EVAL,
    SMALL_TRAIN,
    generate_dataset,
    get_modification_times,
    has_same_weights,
    run_cli,
    run_methods,
)

import offline_udrl as udrl

pytestmark = pytest.mark.usefixtures("empty_figure_files")

POLICIES = "out/runs/*/*/*/policy.pt"


def test_renaming_a_method_or_dataset_does_not_retrain():
    _, before = run_methods(udrl.BC(), data=generate_dataset(name="first"))
    trained = get_modification_times(POLICIES)
    _, after = run_methods(udrl.BC(name="Ours"), data=generate_dataset(name="second"))
    assert get_modification_times(POLICIES) == trained
    assert after.summary[["dataset", "method"]].to_numpy().tolist() == [["second", "Ours"]]
    assert after.episodes["achieved_return"].equals(before.episodes["achieved_return"])


def test_two_names_in_one_request_are_two_columns():
    run_methods(udrl.BC(name="a")), run_methods(udrl.BC(name="b"))
    assert run_methods(udrl.BC(name="a"), udrl.BC(name="b"))[1].summary["method"].tolist() == ["a", "b"]


def test_renamed_winner_keeps_its_search():
    options = {"seeds": 1, "train": SMALL_TRAIN, "evaluation": SMALL_EVAL, "compute": IN_PROCESS, "out": "out"}
    udrl.tune(generate_dataset(), udrl.BC(), tuning=udrl.Tune(trials=1, seeds=1), **options)
    assert "Ours was tuned on toy" in str(run_methods(udrl.BC(name="Ours"), seeds=1)[1])


def test_option_inside_a_field_is_part_of_the_identity():
    @dataclass(frozen=True, kw_only=True)
    class Smoothed(udrl.BC):
        criterion: torch.nn.Module

        def loss(self, networks, batch):
            return self.criterion(networks.policy(batch["states"], batch["commands"]), batch["actions"][:, 0])

    for smoothing, policy_count in ((0.0, 1), (0.9, 2), (0.0, 2)):
        run_methods(Smoothed(criterion=torch.nn.CrossEntropyLoss(label_smoothing=smoothing)), seeds=1)
        assert len(get_modification_times(POLICIES)) == policy_count


def test_tune_survives_a_method_that_appends_to_a_list():
    history = []

    class Logging(udrl.BC):
        def loss(self, networks, batch):
            history.append(loss := super().loss(networks, batch).detach().item())
            return super().loss(networks, batch) + 0 * loss

    options = {"seeds": 1, "train": SMALL_TRAIN, "evaluation": SMALL_EVAL, "compute": IN_PROCESS}
    results = udrl.tune(generate_dataset(), Logging(), tuning=udrl.Tune(trials=2, seeds=1), **options)
    assert history and results.trials["score"].notna().all() and results.summary["method"].tolist() == ["logging"]


def test_policy_by_name_is_the_newest_version():
    def define_method(power):
        class Weighted(udrl.BC):
            def episode_weights(self, returns):
                return returns**power

        return Weighted()

    _, results = [run_methods(define_method(power), seeds=1) for power in (1, 5)][-1]
    assert has_same_weights(results.policy("weighted").policy, results.policy("weighted (code=v2)").policy)
    assert not has_same_weights(results.policy("weighted").policy, results.policy("weighted (code=v1)").policy)


@pytest.mark.parametrize("is_packed", [False, True])
def test_included_directories_report_like_a_single_directory(is_packed):
    _, expected = run_methods(udrl.BC(), udrl.UDRL(), seeds=3, out="together")
    run_methods(udrl.BC(), udrl.UDRL(), seeds=[0, 1], out="mine")
    _, other_results = run_methods(
        udrl.BC(), udrl.UDRL(), seeds=[1, 2], data=generate_dataset(name="their name"), out="theirs"
    )
    if is_packed:
        Path("packed").mkdir()
        other_results.pack().rename("packed/records.tar.xz")
    run_cli("report", "out=merged", f"report.include=[mine,{'packed' if is_packed else 'theirs'}]")
    assert Path("merged/table.md").read_text() == str(expected)
    style = udrl.Style(include=["theirs"])
    pd.testing.assert_frame_equal(udrl.load_results("mine", style).episodes, expected.episodes)
