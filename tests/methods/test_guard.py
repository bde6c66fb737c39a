"""Guarded UDRL follows a command through advantages. The credit for each step is checked against naive loops."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import generate_dataset, generate_episodes, train_method

import offline_udrl as udrl
from offline_udrl.data import reward_redistribution
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.policies.agent import Agent
from offline_udrl.sources.load import prepare

TRAIN_SETTINGS = {"updates": 500, "learning_rate": 1e-2, "batch_size": 128}


def measure_returns(data, method, commands, **train):
    agent = Agent(train_method(method, data, **TRAIN_SETTINGS | train).copy_policy(), ReturnStatistics.of(data))
    episodes = [Episode(seed, agent.command(command)) for command in commands for seed in range(5)]
    with SimulatorPool.of(data.info.env) as simulators:
        list(simulators.roll_out(agent, episodes))
    return np.reshape([episode.achieved_return for episode in episodes], (-1, 5)).mean(1)


@given(
    st.lists(st.tuples(st.integers(2, 8), st.booleans()), min_size=1, max_size=5),
    st.integers(1, 9),
    st.sampled_from([0.5, 0.99, 1]),
)
def test_n_step_returns_match_a_naive_loop(shapes, steps, discount):
    rng, episodes, expected = np.random.default_rng(0), [], []
    for length, terminal in shapes:
        rewards, ends = rng.normal(size=length), np.arange(length) == length - 1
        columns = {"observations": rng.normal(size=(length + 1, 1)), "actions": rng.normal(size=(length, 1))}
        episodes.append(columns | {"rewards": rewards, "terminals": ends & terminal, "timeouts": ends & (not terminal)})
        for start in range(length):
            window = rewards[start : start + steps]
            over = start + len(window) == length and (terminal or length == 8)
            discounted_sum = sum(discount**index * reward for index, reward in enumerate(window))
            expected.append([len(expected) + len(window) - 1, discounted_sum, 0 if over else discount ** len(window)])
    data = udrl.load_dataset(episodes, ends="flags", time_limit=8)
    actual = reward_redistribution.compute_n_step_returns(data, np.arange(len(data)), steps, discount)
    assert np.column_stack(actual) == pytest.approx(np.array(expected), abs=1e-6)


def test_delayed_reward_is_redistributed_and_sparse_reward_is_not():
    rng = np.random.default_rng(0)
    states, actions = rng.normal(3, 1, (60, 20, 2)), rng.uniform(-1, 1, (60, 20, 1))
    rewards = 1 + 2 * states[..., 0] - actions[..., 0] ** 2

    def make_dataset(rewards):
        columns = zip(states, actions, rewards, strict=True)
        return udrl.load_dataset(
            [{"observations": s, "actions": a, "rewards": r} for s, a, r in columns], time_limit=20
        )

    assert reward_redistribution.compute_discounted_returns(
        make_dataset(rewards).with_delayed_reward(), 1e-9
    ) == pytest.approx(rewards.ravel(), abs=0.01)
    lucky = (rng.random((60, 1)) < 0.3) * (np.arange(20) == 19)
    assert (
        reward_redistribution.fit_reward_model(make_dataset(rewards)) is None
        and reward_redistribution.fit_reward_model(make_dataset(lucky * 1.0)) is None
    )


@pytest.mark.parametrize("discrete", [True, False])
def test_guarded_udrl_exceeds_best_episode_and_is_monotonic(discrete):
    data = generate_dataset(episodes=300, skill=(0.3, 0.4), discrete=discrete)
    actual = measure_returns(data, udrl.GuardedUDRL(), [2, 5, 7, 10, 50, 1e30, None])
    assert data.returns.max() < 10 and actual == pytest.approx([2, 5, 7, 10, 10, 10, 10], abs=0.6)


class Push(gym.Env):
    """Pays the action, and shows nothing of what has been earned."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), False, False, {}


gym.register("Push-v0", Push, max_episode_steps=20)


def test_guarded_udrl_tracks_commands_with_delayed_reward():
    actions = np.random.default_rng(0).uniform(-1, 1, (200, 20, 1))
    episodes = [{"observations": np.zeros((21, 1)), "actions": rows, "rewards": rows[:, 0]} for rows in actions]
    data = prepare(udrl.load_dataset(episodes, env="Push-v0", delayed_reward=True))
    assert measure_returns(data, udrl.GuardedUDRL(), [-6, 0, 6, 15]) == pytest.approx([-6, 0, 6, 15], abs=1)


def test_guarded_udrl_prefers_the_best_expected_return():
    rng = np.random.default_rng(0)
    gambles = rng.integers(2, size=3000)
    rewards = np.where(gambles, 3 * (rng.random(3000) < 0.05), 1.0)
    episodes = [
        {"observations": np.zeros((1, 1)), "actions": np.array([a]), "rewards": np.array([r]), "terminals": [True]}
        for a, r in zip(gambles, rewards, strict=True)
    ]
    data = udrl.load_dataset(episodes, ends="flags")
    agents = [
        Agent(train_method(method, data, **TRAIN_SETTINGS).copy_policy(), ReturnStatistics.of(data))
        for method in (udrl.UDRL(), udrl.GuardedUDRL())
    ]
    assert [agent.act(np.zeros(1)) for agent in agents] == [1, 0]


def test_guarded_udrl_value_estimates_the_behaviour_policy():
    data = prepare(udrl.load_dataset(generate_episodes(episodes=300), env="Cue-v0"))
    guard = train_method(udrl.GuardedUDRL(discount=0.9), data, **TRAIN_SETTINGS).copy_policy().networks.policy
    values = guard.value(torch.tensor([[1, 1], [2 * (1 - 0.9**3) / (1 - 0.9**10) - 1, -1]]))[:, 0] * guard.unit
    assert values.tolist() == pytest.approx([data.rewards.mean() * (1 - 0.9**left) / 0.1 for left in (10, 3)], abs=0.2)
