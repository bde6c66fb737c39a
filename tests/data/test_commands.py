"""Relabelling, the rollout rule, and how commands are chosen."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import generate_dataset

import offline_udrl as udrl
from offline_udrl.data import commands
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.envs.environment import DelayedReward
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.online.buffer import build_dataset

REWARDS = st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=8), min_size=1, max_size=6)


def make_dataset(rewards):
    return udrl.load_dataset(
        [
            {"observations": np.arange(len(r) + 1.0)[:, None], "actions": np.zeros(len(r), int), "rewards": r}
            for r in rewards
        ]
    )


def test_return_to_go_includes_the_current_reward():
    tuples = udrl.relabel(make_dataset([[1, 2, 3, 4, 5]]))
    assert tuples.return_to_go.tolist() == [15, 14, 12, 9, 5]
    assert tuples.horizon.tolist() == [5, 4, 3, 2, 1]


@given(REWARDS)
def test_relabel_matches_a_naive_loop(rewards):
    tuples = udrl.relabel(make_dataset(rewards))
    assert tuples.return_to_go == pytest.approx([sum(r[t:]) for r in rewards for t in range(len(r))], abs=1e-9)
    assert tuples.horizon.tolist() == [len(r) - t for r in rewards for t in range(len(r))]
    assert tuples.state[:, 0].tolist() == [t for r in rewards for t in range(len(r))]


@given(REWARDS, st.integers(0, 100))
def test_arbitrary_segment_stays_in_its_episode_and_sums_its_rewards(rewards, seed):
    tuples = udrl.relabel(make_dataset(rewards), segments="arbitrary", seed=seed)
    for row, (r, t) in enumerate((sequence, t) for sequence in rewards for t in range(len(sequence))):
        assert 1 <= tuples.horizon[row] <= len(r) - t
        assert tuples.return_to_go[row] == pytest.approx(sum(r[t : t + tuples.horizon[row]]), abs=1e-9)


def test_goal_is_the_final_observation_of_the_segment():
    labels = commands.label_in_hindsight(
        make_dataset([[0, 0, 0], [0, 0]]), np.array([0, 1, 3]), np.array([1, 3, 5]), goals=True
    )
    assert labels[:, commands.GOAL].ravel().tolist() == [1, 3, 2]


def test_return_to_go_is_precise_over_a_million_steps():
    rewards = np.random.default_rng(0).uniform(0, 12, (1000, 1000)).astype(np.float32)
    rows = np.zeros((10**6, 1), np.float32)
    columns = {
        "observations": rows,
        "actions": rows,
        "rewards": rewards.ravel(),
        "timeouts": np.arange(10**6) % 1000 == 999,
    }
    exact = rewards.astype(np.float64)[:, ::-1].cumsum(axis=1)[:, ::-1]
    assert np.abs(udrl.relabel(udrl.load_dataset(columns)).return_to_go - exact.ravel()).max() < 1e-8


class Spy:
    memory = 0

    def __init__(self):
        self.commands = []

    def act_all(self, observations, command, memory, rngs):
        self.commands.append(command[0].copy())
        return [np.array([np.sin(len(self.commands))], np.float32)]


def test_rollout_commands_match_hindsight_labels():
    simulators = SimulatorPool(lambda: gym.make("Pendulum-v1", max_episode_steps=30))
    (first,) = simulators.roll_out(Spy(), [Episode(3)], record=True)
    info = udrl.load_dataset(
        [{"observations": first.observations, "actions": first.actions, "rewards": first.rewards}]
    ).info
    labels = commands.label_in_hindsight(build_dataset([first], info), np.arange(30))
    list(simulators.roll_out(spy := Spy(), [Episode(3, labels[0])]))
    assert np.array(spy.commands)[:, :3] == pytest.approx(labels[:, :3], abs=1e-9)
    assert np.array(spy.commands)[:, commands.RATE] == pytest.approx(first.achieved_return / 30)


def test_advance_clamps_horizon_at_one():
    command = commands.make(np.array([5.0]), np.array([1]), np.array([9]))
    commands.advance(command, np.array([7.0]))
    assert command[0, :3].tolist() == [-2, 1, 8]


def test_command_sweep_extends_one_range_past_the_data():
    profile = ReturnStatistics(-np.arange(1.0, 201.0), np.arange(1, 201))
    assert profile.headline == -1.5
    assert profile.beyond == [-1 + 199 / 4, 198]
    assert min(profile.sweep) < -200 and max(profile.sweep) == 198
    assert (profile.horizon(-100), profile.horizon(1e9)) == (100, 2)


def test_equal_returns_still_give_a_sweep():
    assert len(set(ReturnStatistics(np.zeros(5), np.ones(5)).sweep)) > 3


def test_tuples_convert_to_data_frame_and_data_loader():
    tuples = udrl.relabel(make_dataset([[1, 2], [3]]))
    assert tuples.to_frame()[["episode", "step", "return_to_go", "horizon"]].to_numpy().tolist() == [
        [0, 0, 3, 2],
        [0, 1, 2, 1],
        [1, 0, 3, 1],
    ]
    state, return_to_go, horizon, action = next(iter(torch.utils.data.DataLoader(tuples, batch_size=3)))
    assert (state.shape, return_to_go.tolist(), horizon.tolist(), action.shape) == ((3, 1), [3, 2, 3], [2, 1, 1], (3,))


def test_delayed_reward_applies_to_data_and_environment():
    dense = generate_dataset(episodes=5)
    delayed = dense.with_delayed_reward()
    with delayed.info.env.make() as env:
        assert isinstance(env, DelayedReward)
        env.reset(seed=0)
        paid = [env.step(int(action))[1] for action in delayed.actions[:10, 0]]
    assert paid == delayed.rewards[:10].tolist() == [0] * 9 + [dense.returns[0]]
    assert delayed.info.hash != dense.info.hash
