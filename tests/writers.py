"""Random episodes, and each format that they can be written in."""

import json
import pickle
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from toys import write_hdf5

import offline_udrl as udrl

BOX = spaces.Box(-9, 9, (3,))


def follow_advice(source, choice=0, load=udrl.load_dataset, **options):
    """Load `source`, expect a refusal, and load it again with the setting at position `choice` in the message."""
    with pytest.raises(udrl.UserError) as refusal:
        load(source, **options)
    name, value = re.findall(r"dataset\.(\w+)=(\{.*?\}|[\w-]+)", str(refusal.value))[choice]
    return load(source, **options | {name: yaml.safe_load(value.replace(":", ": "))})


def random_episodes(lengths, discrete=False, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": rng.normal(size=(n + 1, 3)).astype(np.float32),
            "actions": rng.integers(3, size=n) if discrete else rng.normal(size=(n, 3)).astype(np.float32),
            "rewards": rng.normal(size=n),
            "terminations": (np.arange(n) == n - 1) & (terminal := rng.random() < 0.5),
            "truncations": (np.arange(n) == n - 1) & (not terminal),
        }
        for n in lengths
    ]


def play_episodes(env_id, count, policy=lambda space: space.sample(), **options):
    """Episodes of random actions, from a naive loop."""
    env, episodes = gym.make(env_id, **options), []
    env.action_space.seed(0)
    for seed in range(count):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            observation, *outcome, _ = env.step(action := policy(env.action_space))
            observations.append(observation)
            steps.append((action, *outcome))
        names = ("actions", "rewards", "terminations", "truncations")
        episodes.append(
            {
                "observations": np.array(observations),
                **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)),
            }
        )
    return episodes


def flat(episodes):
    joined = {key: np.concatenate([item[key][: len(item["rewards"])] for item in episodes]) for key in episodes[0]}
    return joined | {"next_observations": np.concatenate([item["observations"][1:] for item in episodes])}


def minari(path, episodes, storage="hdf5", observation_space=BOX, action_space=None, **metadata):
    Path(path).mkdir()
    action_space = action_space or (spaces.Discrete(3) if episodes[0]["actions"].ndim == 1 else BOX)
    store = MinariStorage.new(Path(path, "data").resolve(), observation_space, action_space, data_format=storage)
    store.update_episodes([EpisodeBuffer(**item, infos={}) for item in episodes])
    file = Path(path, "data", "metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | metadata))
    return path


def d4rl(path, episodes):
    columns = flat(episodes)
    return write_hdf5(path, terminals=columns.pop("terminations"), timeouts=columns.pop("truncations"), **columns)


def npz(path, episodes):
    c = flat(episodes)
    obs = np.asfortranarray(c["observations"], np.float64)
    np.savez_compressed(
        f"{path}.npz",
        obs=obs,
        action=c["actions"],
        reward=c["rewards"][:, None],
        done=c["terminations"] | c["truncations"],
        truncated=c["truncations"],
        next_obs=c["next_observations"],
    )
    return f"{path}.npz"


def pickled(path, episodes, protocol=4):
    Path(path).write_bytes(pickle.dumps([flat([item]) for item in episodes], protocol))
    return path


def d3rlpy_1(path, episodes):
    c = flat(episodes)
    ends = (c["terminations"] | c["truncations"]).astype(np.float32)
    columns = {key: c[key] for key in ("observations", "actions", "rewards")}
    return write_hdf5(
        path,
        **columns,
        terminals=c["terminations"],
        episode_terminals=ends,
        discrete_action=c["actions"].ndim == 1,
        version="1.0",
    )


def d3rlpy_2(path, episodes):
    columns = {
        "columns": ["observations", "actions", "rewards", "terminated"],
        "num_episodes": len(episodes),
        "version": "2.1",
    }
    for i, item in enumerate(episodes):
        n = len(item["rewards"])
        columns |= {f"{key}_{i}": item[key][:n].reshape(n, -1) for key in ("observations", "actions", "rewards")}
        columns[f"terminated_{i}"] = item["terminations"][-1]
    return write_hdf5(path, **columns)
