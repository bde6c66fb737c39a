"""Scoring during training, and seeds that are listed."""

import dataclasses

import pytest
from toys import (
    SMALL_EVAL,
    SMALL_TRAIN,
    create_agent,
    evaluate_returns,
    generate_dataset,
    has_same_weights,
    run_methods,
)

import offline_udrl as udrl
from offline_udrl.training.loop import Trainer

FOUR_CHECKPOINTS = dataclasses.replace(SMALL_EVAL, checkpoints=4)


def test_checkpoints_do_not_change_results_and_end_at_the_headline():
    (_, baseline), (_, checkpointed) = (
        run_methods(udrl.UDRL(), out="plain"),
        run_methods(udrl.UDRL(), evaluation=FOUR_CHECKPOINTS),
    )
    assert checkpointed.episodes.equals(baseline.episodes) and baseline.score_curves.empty
    assert has_same_weights(checkpointed.policy("udrl", 1).policy, baseline.policy("udrl", 1).policy)
    curve = checkpointed.score_curves.groupby("update")["mean_return"].mean()
    assert curve.index.tolist() == [10, 20, 30, 40] and curve[40] == baseline.summary["mean_return"][0]

    # Asked for later, they join the same column.
    _, later = run_methods(udrl.UDRL(), evaluation=FOUR_CHECKPOINTS, out="plain")
    assert later.score_curves.equals(checkpointed.score_curves) and later.episodes.equals(baseline.episodes)


def test_score_curve_has_only_updates_scored_for_every_seed():
    run_methods(udrl.BC(), evaluation=dataclasses.replace(SMALL_EVAL, checkpoints=2), seeds=1)
    _, results = run_methods(udrl.BC(), evaluation=dataclasses.replace(SMALL_EVAL, checkpoints=3))
    assert results.score_curves["update"].tolist() == [13, 26, 40] * 2


def test_score_curve_point_equals_score_of_the_snapshot():
    trainer = Trainer(udrl.BC(), data := generate_dataset(), dataclasses.replace(SMALL_TRAIN, updates=200), [0])
    assert next(trainer.run()) == 50
    _, results = run_methods(
        udrl.BC(), evaluation=FOUR_CHECKPOINTS, seeds=1, train=dataclasses.replace(SMALL_TRAIN, updates=200)
    )
    assert has_same_weights(udrl.load_policy(f"{results.runs['folder'][0]}/update-50.pt").policy, trainer.copy_policy())
    assert results.score_curves["mean_return"][0] == evaluate_returns(create_agent(trainer), data, episodes=2).mean()


def test_evaluate_rejects_checkpoints_without_snapshots():
    run_methods(udrl.BC(), seeds=1)
    with pytest.raises(udrl.UserError, match="kept no policies"):
        udrl.evaluate("out", checkpoints=3)


def test_seed_list_trains_exactly_those_seeds():
    _, listed = run_methods(udrl.BC(), seeds=[3, 1], out="listed")
    assert listed.runs[["seed", "status"]].values.tolist() == [[1, "done"], [3, "done"]]
    assert has_same_weights(listed.policy("bc", 3).policy, run_methods(udrl.BC(), seeds=4)[1].policy("bc", 3).policy)
