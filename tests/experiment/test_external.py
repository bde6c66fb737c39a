"""Policies that were trained elsewhere stand in the same table, on the same start states."""

import numpy as np
import pytest
import torch
from toys import IN_PROCESS, SMALL_EVAL, generate_dataset, run_methods

import offline_udrl as udrl
from offline_udrl.sources.load import prepare

pytestmark = pytest.mark.usefixtures("empty_figure_files")


def choose_correct_action(observation):
    return int(observation[0] > 0) - 1


def score(policies, data=None, name="Theirs", **options):
    return udrl.score(
        policies, data or generate_dataset(), name=name, **{"evaluation": SMALL_EVAL, "out": "out"} | options
    )


def test_stored_policy_as_a_function_gets_identical_episodes():
    data = prepare(udrl.load_dataset(udrl.collect(udrl.Collect(env="Pendulum-v1", episodes=5, time_limit=15))))
    builtin_results = run_methods(udrl.UDRL(), data=data)[1]

    def wrap_agent(agent):
        def act(observation, desired_return, horizon):
            agent.reset(desired_return, horizon)
            return agent.act(observation)

        return act

    results = score([wrap_agent(builtin_results.policy("udrl", seed)) for seed in (0, 1)], data)
    first, second = (
        frame.drop(columns="method").to_numpy().tolist() for _, frame in results.episodes.groupby("method")
    )
    assert first == second and len(first) > 50
    assert results.summary["tracking_error"].nunique() == 1


def test_caption_states_only_the_declared_budget():
    run_methods(udrl.BC())
    score([choose_correct_action, choose_correct_action], name="TD3+BC (d3rlpy)", updates=5000, batch_size=100)
    caption = str(score(choose_correct_action))
    assert "TD3+BC (d3rlpy) was trained elsewhere, for 5,000 updates of batch 100" in caption
    assert "Theirs was trained elsewhere, with no stated budget" in caption
    assert "Every other method trains for 40 updates" in caption and "last checkpoint" not in caption
    assert udrl.evaluate("out", commands=[1], compute=IN_PROCESS).summary["n_seeds"].tolist() == [2, 2, 1]


def test_rescoring_a_name_supersedes_its_earlier_scores():
    score([choose_correct_action, choose_correct_action])
    summary = score(lambda observation: -1 - choose_correct_action(observation)).summary
    assert summary[["method", "n_seeds", "mean_return"]].to_numpy().tolist() == [["Theirs", 1, 0]]
    assert udrl.load_results("out", udrl.Style(superseded=True)).summary["mean_return"].tolist() == [10, 0]
    assert score([choose_correct_action, choose_correct_action]).summary["mean_return"].tolist() == [10]


def test_score_supports_stateful_stochastic_policies():
    class Stateful(torch.nn.Module):
        def reset(self):
            self.rewards = []

        def forward(self, observation, reward):
            self.rewards.append(reward)
            return torch.randint(-1, 1, ())

    assert score(policy := Stateful()).episodes.equals(episodes := score(Stateful(), out="again").episodes)
    assert len(policy.rewards) == 10 and sum(policy.rewards) in episodes["achieved_return"].iloc[-1] - np.array([0, 1])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda observation: 7, "gave 7, but the environment takes discrete"),
        (lambda observation: (np.zeros(1), None), "the environment takes"),
        (lambda observation: np.nan, "gave nan"),
        (lambda observation: observation[5], r"test_external\.py, line \d+.*IndexError"),
    ],
)
def test_failing_policy_leaves_a_missing_seed(policy, message):
    with pytest.raises(udrl.UserError, match=message):
        score([choose_correct_action, policy])
    assert "10.0 (1 of 2)" in str(udrl.load_results("out"))


def test_score_rejects_an_unknown_policy_parameter():
    with pytest.raises(udrl.UserError, match="parameter target"):
        score(lambda observation, target: 0)


def test_score_defaults_to_the_seeds_of_stored_runs():
    run_methods(udrl.BC(), seeds=[10, 11])
    episodes = udrl.score(
        [lambda observation: 0] * 2, generate_dataset(), name="Up", evaluation=SMALL_EVAL, out="out"
    ).episodes
    starts = episodes.groupby("method")["reset_seed"].agg(list)
    assert starts["Up"] == starts["bc"] and set(episodes["seed"]) == {10, 11}


def test_score_rejects_a_repeated_seed():
    with pytest.raises(udrl.UserError, match="a different seed for each"):
        score([choose_correct_action, choose_correct_action], seeds=[0, 0, 1])
