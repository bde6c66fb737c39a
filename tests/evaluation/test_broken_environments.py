"""What an environment does wrong makes a failed run, never a score."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import WrapperSpec
from toys import IN_PROCESS, SMALL_EVAL, SMALL_TRAIN, Cue, generate_episodes

import offline_udrl as udrl

pytestmark = pytest.mark.usefixtures("empty_figure_files")


class Faulty(Cue):
    """It goes wrong at step `at` of about half of its episodes."""

    def __init__(self, fault, at=4):
        super().__init__()
        self.fault, self.at = fault, at

    def reset(self, *, seed=None, options=None):
        self.steps, self.doomed = 0, (seed or 0) % 2
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        if self.doomed and self.steps == self.at:
            if self.fault == "exit":
                sys.exit(0)
            target, value = self.fault.split()
            return (
                (observation, float(value), *rest)
                if target == "reward"
                else (observation + float(value), reward, *rest)
            )
        return observation, reward, *rest


class Endless(Cue):
    max_steps = 30  # it says so, and does nothing about it

    def step(self, action):
        self.taken = getattr(self, "taken", 0) + 1
        assert self.taken < 10_000
        return super().step(action)


class HiddenTruncation(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:2], False, False, {}


def register(name, entry_point, wrapper=None, arguments=None, **options):
    if name not in gym.registry:
        wrappers = (
            (WrapperSpec(wrapper.__name__, f"{wrapper.__module__}:{wrapper.__name__}", arguments or {}),)
            if wrapper
            else ()
        )
        gym.register(name, entry_point, additional_wrappers=wrappers, **options)
    return name


def compare(data, episodes=8):
    settings = {
        "seeds": 1,
        "train": SMALL_TRAIN,
        "evaluation": udrl.Eval(episodes=episodes),
        "compute": IN_PROCESS,
        "out": "out",
    }
    return udrl.compare(data, udrl.BC(), **settings)


@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("reward nan", 4, "a reward that is NaN or infinite, at step 4"),
        ("reward -inf", 10, "a reward that is NaN or infinite"),
        ("observation nan", 4, "an observation that is NaN or infinite, at step 4"),
        ("observation inf", 10, "an observation that is NaN or infinite"),
        ("exit", 4, r"test_broken_environments.py, line \d+, in step.*sys.exit"),
    ],
)
def test_environment_fault_in_some_episodes_fails_the_run(fault, at, message):
    env = register("Faulty-v0", Faulty, max_episode_steps=10)
    with pytest.raises(udrl.UserError, match=message):
        compare(udrl.load_dataset(generate_episodes(), env=env, env_kwargs={"fault": fault, "at": at}))
    results = udrl.load_results("out")
    assert results.runs["status"].tolist() == ["failed"] and results.episodes.empty


def test_time_limit_applies_if_a_wrapper_hides_truncation():
    env = register("Deaf-v0", Endless, HiddenTruncation, max_episode_steps=10)
    assert set(compare(udrl.load_dataset(generate_episodes(), env=env)).episodes["length"]) == {10}


def test_environment_that_ignores_max_steps_is_rejected():
    episodes = [
        {key: column[:count] for key, column in episode.items()} | {"terminals": True}
        for count, episode in enumerate(generate_episodes(episodes=6), 2)
    ]
    with pytest.raises(udrl.UserError, match=r"did not end.*dataset\.time_limit"):
        compare(udrl.load_dataset(episodes, env=register("Endless-v0", Endless)))


@pytest.mark.parametrize("from_minari", [False, True])
def test_registered_wrapper_applies_to_a_mujoco_environment(from_minari):
    hopper = "gymnasium.envs.mujoco.hopper_v5:HopperEnv"
    env = register(
        "Clipped-v0", hopper, gym.wrappers.ClipReward, {"min_reward": 0, "max_reward": 0.1}, max_episode_steps=5
    )
    data = udrl.load_dataset(
        udrl.collect(udrl.Collect(env=env, policy="random", episodes=3)), env=None if from_minari else env
    )
    assert data.rewards == pytest.approx(0.1)
    assert compare(data, SMALL_EVAL.episodes).episodes["achieved_return"].tolist() == pytest.approx([0.5] * 2)
    assert np.all(data.lengths == 5)
