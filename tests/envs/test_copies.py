"""Copies of a MuJoCo environment that share a model, or a whole simulator, behave as if each had been made alone."""

import gymnasium as gym
import numpy as np
import pytest

from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import Episode, SimulatorPool

MUJOCO = [
    name
    for name, spec in gym.registry.items()
    if str(spec.entry_point).startswith(("gymnasium.envs.mujoco.", "offline_udrl."))
]


class RandomActor:
    memory = 0

    def __init__(self, shape):
        self.shape = shape

    def act_all(self, observations, command, memory, rngs):
        return [rng.uniform(-0.4, 0.4, self.shape).astype(np.float32) for rng in rngs]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in MUJOCO if name != "Pusher-v4"])  # that one needs MuJoCo 2
def test_interleaved_episodes_match_independent_environments(name):
    with SimulatorPool.of(Environment.named(name, time_limit=12)) as simulators:
        simulators.width = 3
        episodes = [Episode(seed) for seed in range(5)]
        list(simulators.roll_out(RandomActor(simulators.make().action_space.shape), episodes, record=True))
        assert len({id(env.unwrapped.model) for env in simulators.envs}) == 1
    for episode in episodes:
        with gym.make(name, max_episode_steps=12) as reference_env:
            first, _ = reference_env.reset(seed=episode.seed)
            observations, rewards, terminated, truncated, _ = zip(
                *map(reference_env.step, episode.actions), strict=True
            )
        assert np.array_equal([first, *observations], episode.observations)
        assert list(rewards) == episode.rewards
        assert np.flatnonzero(np.logical_or(terminated, truncated)).tolist() == [episode.length - 1]


@pytest.mark.parametrize(("name", "count"), [("HalfCheetah-v5", 1), ("D4RLHopper-v0", 1), ("Ant-v5", 2)])
def test_copies_share_a_simulator_unless_step_reads_hidden_state(name, count):
    with SimulatorPool.of(Environment.named(name)) as simulators:
        copies = [simulators.make(), simulators.make()]
    assert len({id(env.unwrapped.data) for env in copies}) == count
