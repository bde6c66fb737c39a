"""Small environments and datasets whose right answers are known, and a way to call the command line."""

import functools
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from omegaconf import OmegaConf

import offline_udrl as udrl
from offline_udrl.cli.main import CONF, main
from offline_udrl.cli.targets import create_method, has_setting
from offline_udrl.core.settings import parse_seeds
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.evaluation.sweep import score
from offline_udrl.experiment.jobs import Job
from offline_udrl.experiment.schedule import run_jobs
from offline_udrl.policies.agent import Agent
from offline_udrl.sources.load import prepare
from offline_udrl.store.store import Store
from offline_udrl.training.loop import Trainer

IN_PROCESS = udrl.Compute(workers=1)
SMALL_TRAIN = udrl.Train(updates=40, hidden=(16,), batch_size=32)
SMALL_EVAL = udrl.Eval(episodes=2, tune_episodes=1)


class Cue(gym.Env):
    """Ten steps. Each shows -1 or 1, and pays 1 for an action of the same sign."""

    def __init__(self, discrete=True):
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Discrete(2, start=-1) if discrete else spaces.Box(-3, 2, (1,))

    def show(self):
        self.cue = self.np_random.choice([-1.0, 1.0])
        return np.array([self.cue], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float((np.ravel(action)[0] > -0.5) == (self.cue > 0))
        return self.show(), reward, False, False, {}


class Walk(gym.Env):
    """A goal environment on a line. It pays 1 for each step towards the goal."""

    def __init__(self, discrete=True):
        line = spaces.Box(-20, 20, (1,))
        self.observation_space = spaces.Dict({"observation": line, "achieved_goal": line, "desired_goal": line})
        self.action_space = spaces.Discrete(2, start=-1) if discrete else spaces.Box(-3, 2, (1,))

    def show(self):
        at = np.array([self.at], np.float32)
        return {"observation": at, "achieved_goal": at, "desired_goal": np.array([self.goal], np.float32)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = self.np_random.choice([-1.0, 1.0])
        self.goal = 6 * self.at
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        move = 1 if np.ravel(action)[0] > -0.5 else -1
        self.at += move
        return self.show(), float(move * self.goal > 0), self.at == self.goal, False, {"success": self.at == self.goal}


class Flash(gym.Env):
    """Ten steps. A bar moves left or right, and naming its last move pays 1. A single frame cannot show that.

    With `beside`, a number next to the picture says whether the opposite answer is wanted.
    """

    def __init__(self, beside=False):
        self.beside, picture = beside, spaces.Box(0, 255, (36, 40, 3), np.uint8)
        self.observation_space = spaces.Dict(picture=picture, flip=spaces.Box(0, 1, (1,))) if beside else picture
        self.action_space = spaces.Discrete(2)

    def show(self, right):
        self.at, flip = (self.at + 2 * right - 1) % 4, self.beside and self.np_random.integers(2)
        self.wanted, picture = int(right ^ flip), np.full((36, 40, 3), 30, np.uint8)
        picture[:20, 10 * self.at : 10 * self.at + 10, 0] = 250
        return {"picture": picture, "flip": np.array([flip], np.float32)} if self.beside else picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return self.show(1), {}

    def step(self, action):
        reward = float(action == self.wanted)
        return self.show(self.np_random.integers(2)), reward, False, False, {}


def generate_image_episodes(episodes=100, beside=False, skill=(0, 1)):
    env, rng, logged_episodes = Flash(beside), np.random.default_rng(0), []
    for seed in range(episodes):
        chance, frames, actions, rewards = rng.uniform(*skill), [env.reset(seed=seed)[0]], [], []
        for _ in range(10):
            actions.append(env.wanted ^ (rng.random() > chance))
            observation, reward, *_ = env.step(actions[-1])
            frames.append(observation), rewards.append(reward)
        frames = {key: np.array([item[key] for item in frames]) for key in frames[0]} if beside else np.array(frames)
        columns = {"actions": np.array(actions), "rewards": np.array(rewards), "timeouts": np.arange(10) == 9}
        logged_episodes.append(columns | {"observations": frames})
    return logged_episodes


for name, entry_point, limit in (("Cue-v0", Cue, 10), ("Walk-v0", Walk, 5), ("Flash-v0", "toys:Flash", 10)):
    if name not in gym.registry:
        gym.register(name, entry_point, max_episode_steps=limit)


def generate_episodes(env_id="Cue-v0", *, discrete=True, episodes=100, skill=(0, 1)):
    """Episodes from a naive loop, each of which acts rightly with its own probability."""
    env, rng, logged_episodes = gym.make(env_id, discrete=discrete), np.random.default_rng(0), []
    for seed in range(episodes):
        chance, steps, ended = rng.uniform(*skill), [], False
        observations = [env.reset(seed=seed)[0]]
        while not ended:
            cue = observations[-1]["desired_goal"] if env_id == "Walk-v0" else observations[-1]
            up = (cue[0] > 0) == (rng.random() < chance)
            action = int(up) - 1 if discrete else np.array([-0.5 + (2 * up - 1) * rng.uniform(1, 2)], np.float32)
            observation, reward, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            steps.append((action, reward, terminated, truncated))
            ended = terminated or truncated
        columns = dict(
            zip(("actions", "rewards", "terminals", "timeouts"), map(np.array, zip(*steps, strict=True)), strict=True)
        )
        if env_id == "Walk-v0":
            observations = {key: np.array([item[key] for item in observations]) for key in observations[0]}
        logged_episodes.append(columns | {"observations": observations})
    return logged_episodes


@functools.cache
def generate_dataset(env_id="Cue-v0", *, discrete=True, name="toy", **options):
    """A checked dataset of `logged` episodes. Tests share it, so none may write to its arrays."""
    return prepare(
        udrl.load_dataset(
            generate_episodes(env_id, discrete=discrete, **options),
            env=env_id,
            env_kwargs={"discrete": discrete},
            name=name,
        )
    )


def write_hdf5(path="data.hdf5", **columns):
    with h5py.File(path, "w") as file:
        for key, values in columns.items():
            file[key] = values
    return str(path)


def write_dataset_file(path="toy.hdf5", **options):
    """The words that name a small file of Cue episodes on the command line."""
    episodes = [episode | {"observations": episode["observations"][:-1]} for episode in generate_episodes(**options)]
    write_hdf5(path, **{key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]})
    return [f"dataset.source={path}", "dataset.env=toys:Cue-v0"]


SMALL_OVERRIDES = ["train.updates=40", "train.hidden=[16]", "eval.episodes=2", "seeds=2"]


def train_method(method, data, seeds=(0,), **train):
    trainer = Trainer(
        method,
        data,
        udrl.Train(**{"updates": 60, "hidden": (32, 32), "batch_size": 64, "precision": "fp32"} | train),
        seeds,
    )
    list(trainer.run())
    return trainer


def has_same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(a[key].equal(b[key]) for key in a)


def run_cli(*words):
    main(list(map(str, words)))


def get_cli_error(*words):
    """The message with which a command exits."""
    with pytest.raises(SystemExit) as stop:
        run_cli(*words)
    assert str(stop.value).startswith("error: ")
    return str(stop.value)


def create_agent(trainer, **options):
    return Agent(trainer.copy_policy(), ReturnStatistics.of(trainer.data), **options)


def evaluate_returns(agent, data, **settings):
    return np.array(score(agent, data.info.env, udrl.Eval(tune_episodes=0, **settings), 0).achieved_return)


def make_dataset_with_returns(returns, lengths):
    return udrl.load_dataset(
        [
            {
                "observations": np.zeros((n, 1)),
                "actions": np.zeros(n, int),
                "rewards": np.full(n, r / n),
                "terminated": True,
            }
            for r, n in zip(returns, lengths, strict=True)
        ]
    )


parametrize_action_type = pytest.mark.parametrize("discrete", [True, False], ids=["discrete", "continuous"])


def run_methods(*methods, data=None, seeds=2, train=SMALL_TRAIN, evaluation=SMALL_EVAL, out="out", compute=IN_PROCESS):
    """As `compare`, without drawing the figures."""
    jobs = [
        Job(
            data=data or generate_dataset(), method=method, train=train, evaluation=evaluation, seeds=parse_seeds(seeds)
        )
        for method in methods
    ]
    return run_jobs(jobs, Store(Path(out)), compute), udrl.load_results(out)


def get_modification_times(pattern="out/runs/*/*/seed-*/*.json"):
    return {path: path.stat().st_mtime_ns for path in Path().glob(pattern)}


SMALL_NETWORKS = {"width": 16, "layers": 2, "context": 3, "samples": 2}


def load_method(name):
    """The method of conf/method/NAME.yaml, with small networks."""
    config = OmegaConf.to_container(OmegaConf.load(CONF / "method" / f"{name}.yaml"))
    small_settings = {key: value for key, value in SMALL_NETWORKS.items() if has_setting(config, key)}
    return create_method(config | small_settings | {"name": name})


parametrize_method = pytest.mark.parametrize("name", sorted(path.stem for path in (CONF / "method").glob("*.yaml")))
