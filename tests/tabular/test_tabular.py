"""Exact eUDRL against closed forms and against enumerating every trajectory."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import get_cli_error, run_cli

from offline_udrl import tabular

SEGMENTS = st.sampled_from(["all", "trailing"])


def make_random_case(seed, horizon=3):
    """Three states, two of which share a goal; some transitions are impossible."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(3), (3, 2)) * (rng.random((3, 2, 3)) < 0.7) + np.eye(3)[:, None] * 0.1
    commands = rng.dirichlet(np.ones(horizon * 2), 3).T.reshape(horizon, 2, 3)
    mdp = tabular.extend(
        transitions / transitions.sum(-1, keepdims=True),
        rng.dirichlet(np.ones(3)),
        horizon,
        goal_of=[0, 1, 1],
        commands=commands,
    )
    return mdp, rng.dirichlet([3, 3], mdp.initial.shape)


def enumerate_trajectories(mdp, policy):
    for h, goal, start in np.ndindex(mdp.initial.shape):
        for steps in itertools.product(range(2), range(3), repeat=h + 1):
            actions, states, probability = steps[::2], (start, *steps[1::2]), mdp.initial[h, goal, start]
            for t, action in enumerate(actions):
                probability *= (
                    policy[h - t, goal, states[t], action] * mdp.transitions[states[t], action, states[t + 1]]
                )
            yield probability, goal, states, actions


@given(st.floats(0.501, 1), st.booleans())
def test_counterexample_matches_its_closed_form(alpha, optimal):
    mdp = tabular.counterexample(alpha)
    _, *later = tabular.iterate(mdp, tabular.eudrl_step, 3, tabular.optimal_policy(mdp) if optimal else None)
    for row in later:
        assert row["objective"] == pytest.approx(alpha**2 + (1 - alpha) ** 2, abs=1e-9)
        assert row["rmsve"] == pytest.approx((1 - alpha) * (2 * alpha - 1), abs=1e-9)
        assert row["policy_distance"] == pytest.approx(1 - alpha, abs=1e-9)


def test_objective_falls_from_the_optimum_at_any_sample_count():
    run_cli("tabular", "mdp=counterexample", "mdp.alpha=0.6", "tabular.start=optimal", "out=out")
    assert pd.read_csv("out/iterations.csv")["objective"][:3].tolist() == pytest.approx([0.6, 0.52, 0.52], abs=1e-9)
    mdp = tabular.counterexample(0.6)
    for episodes in (10**4, 10**6):
        policy = tabular.sampled_step(mdp, tabular.optimal_policy(mdp), episodes, np.random.default_rng(0))
        assert tabular.measure(mdp, policy)["objective"] == pytest.approx(0.52, abs=0.5 / episodes**0.5)


@given(st.integers(0, 1000), SEGMENTS)
def test_recursion_matches_enumeration_and_its_factored_form(seed, segments):
    mdp, policy = make_random_case(seed)
    counts, objective = np.zeros(mdp.shape), 0
    for probability, goal, states, actions in enumerate_trajectories(mdp, policy):
        objective += probability * (mdp.goal_of[states[-1]] == goal)
        for start, stop in itertools.combinations(range(len(states)), 2):
            if segments == "all" or stop == len(actions):
                counts[stop - start - 1, mdp.goal_of[states[stop]], states[start], actions[start]] += probability
    visited = counts.sum(-1) > 0
    expected = counts[visited] / counts[visited].sum(-1, keepdims=True)
    assert tabular.measure(mdp, policy)["objective"] == pytest.approx(objective)
    assert tabular.segment_distribution(mdp, policy, segments) == pytest.approx(counts / counts.sum())
    assert tabular.eudrl_step(mdp, policy, segments)[visited] == pytest.approx(expected)
    product = np.multiply(*tabular.factors(mdp, policy, segments))[visited]
    assert product / product.sum(-1, keepdims=True) == pytest.approx(expected)


@pytest.mark.parametrize("segments", ["all", "trailing"])
def test_sampled_step_converges_to_exact_step(segments):
    mdp, policy = make_random_case(1)
    exact, weights = tabular.eudrl_step(mdp, policy, segments), tabular.segment_distribution(mdp, policy, segments)
    few, many = (
        (weights * abs(tabular.sampled_step(mdp, policy, n, np.random.default_rng(0), segments) - exact)).sum()
        for n in (10**3, 10**5)
    )
    assert many < few / 4 and many < 0.006


def test_optimal_policy_is_the_best_deterministic_policy():
    mdp, _ = make_random_case(2, horizon=2)
    every = np.eye(2)[np.array(list(itertools.product(range(2), repeat=12))).reshape(-1, 2, 2, 3)]
    best = max((mdp.initial * (policy * tabular.action_values(mdp, policy)).sum(-1)).sum() for policy in every)
    assert tabular.measure(mdp, tabular.optimal_policy(mdp)) == pytest.approx(
        {"objective": best, "optimal_objective": best, "rmsve": 0, "policy_distance": 0}
    )


def test_reward_weighted_recursion_is_unbiased():
    *_, last = tabular.iterate(tabular.counterexample(0.6), tabular.reward_weighted_step, 60)
    assert last["objective"] == pytest.approx(0.6, abs=1e-9)


def test_lemma_witnesses_exist_only_where_the_lemma_holds():
    assert tabular.lemma_witnesses(tabular.counterexample(0.6)) == [(0, (0, 1), pytest.approx(1 / 3))]
    assert not tabular.lemma_witnesses(tabular.counterexample(1)) and not tabular.lemma_witnesses(
        tabular.counterexample(0.5)
    )


def test_eudrl_is_optimal_only_on_deterministic_frozenlake():
    firm, slippery = (
        tabular.from_gymnasium(gym.make("FrozenLake-v1", is_slippery=is_slippery), 6) for is_slippery in (False, True)
    )
    for mdp, low, high in ((firm, 0.999, 1.001), (slippery, 0.3, 0.8)):
        *_, last = tabular.iterate(mdp, functools.partial(tabular.eudrl_step, segments="all"), 10)
        assert low < last["objective"] / last["optimal_objective"] < high


def test_neural_recursion_matches_exact_step_on_an_npz_mdp():
    np.savez("mdp.npz", transitions=tabular.counterexample(0.8).transitions, start=[1, 0])
    run_cli("tabular", "mdp.source=mdp.npz", "tabular.recursion=neural", "tabular.iterations=1", "out=out")
    assert pd.read_csv("out/iterations.csv")["objective"][1] == pytest.approx(0.68, abs=0.02)
    np.savez("mdp.npz", transitions=np.ones((2, 2, 2)), start=[1, 0])
    assert "sum to 1" in get_cli_error("tabular", "mdp.source=mdp.npz")
