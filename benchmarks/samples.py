"""Generate the datasets that the measurements use. Each function returns the path that it wrote."""

from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import offline_udrl as udrl
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Dataset, Ending


def write_flat_file(
    path: Path, steps: int, length: int = 1000, observation_dim: int = 11, action_dim: int = 3, seed: int = 0
) -> str:
    """Write random numbers in D4RL's layout, Hopper's shape by default."""
    rng = np.random.default_rng(seed)
    states = rng.standard_normal((steps // length, length + 1, observation_dim), np.float32)
    with h5py.File(path, "w") as file:
        file["observations"], file["next_observations"] = (
            states[:, :-1].reshape(steps, -1),
            states[:, 1:].reshape(steps, -1),
        )
        file["actions"], file["rewards"] = (
            rng.random((steps, action_dim), np.float32) * 2 - 1,
            rng.random(steps, np.float32),
        )
        file["terminals"], file["timeouts"] = np.zeros(steps, bool), np.arange(steps) % length == length - 1
    return str(path)


def write_flat_copy(data: Dataset, path: Path) -> str:
    """Write `data` in D4RL's layout."""
    last, terminal = np.isin(np.arange(len(data)), data.stops - 1), data.endings[data.episode_of] == Ending.TERMINAL
    with h5py.File(path, "w") as file:
        file["observations"], file["actions"] = data.observations.astype(np.float32), data.actions
        file["rewards"] = data.rewards.astype(np.float32)
        file["terminals"], file["timeouts"] = last & terminal, last & ~terminal
    return str(path)


def write_minari_dataset(path: Path, steps: int, episode_count: int) -> str:
    """Write random numbers through Minari's own writer."""
    rng, length = np.random.default_rng(0), steps // episode_count
    flags = {"terminations": np.arange(length) == length - 1, "truncations": np.zeros(length, bool)}
    episodes = (
        {
            "observations": rng.random((length + 1, 11)),
            "actions": rng.random((length, 3), np.float32),
            "rewards": rng.random(length),
        }
        | flags
        for _ in range(episode_count)
    )
    env = gym.make("Hopper-v5")
    path.mkdir()
    storage = MinariStorage.new(path / "data", env_spec=env.spec, jpeg_encoding=False)
    storage.update_episodes(EpisodeBuffer(id=index, infos={}, **episode) for index, episode in enumerate(episodes))
    storage.update_metadata({"dataset_id": "sample-v0", "minari_version": minari.__version__})
    return str(path)


def write_d3rlpy_arrays(data: Dataset, path: Path) -> str:
    profile = ReturnStatistics.of(data)
    np.savez(
        path,
        observations=data.observations,
        actions=data.actions,
        rewards=data.rewards.astype(np.float32),
        lengths=data.lengths,
        terminal=data.endings == Ending.TERMINAL,
        low=data.info.actions.low,
        high=data.info.actions.high,
        headline=profile.headline,
        span=profile.span,
        return_deviation=udrl.relabel(data).return_to_go.std(),
    )
    return str(path)


def write_table(path: Path, steps: int) -> str:
    """Write a table of four observation columns and one action, where the overhead of loading is largest."""
    import pyarrow.csv
    import pyarrow.parquet

    rng, rows = np.random.default_rng(0), np.arange(steps)
    columns = {f"obs_{index}": rng.normal(size=steps).round(4) for index in range(4)}
    columns |= {"episode_id": rows // 100, "action": rng.integers(2, size=steps), "reward": np.ones(steps)}
    write = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
    write(pyarrow.table(columns | {"done": rows % 100 == 99}), path)
    return str(path)


def write_frames_file(path: Path, steps: int) -> str:
    """Write grey 84 x 84 frames of noise, so that no two are equal, in episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["actions"], file["rewards"] = rng.integers(6, size=steps), rng.random(steps)
        file["terminals"], file["timeouts"] = np.arange(steps) % 1000 == 999, np.zeros(steps, bool)
        frames = file.create_dataset("observations", (steps, 84, 84), np.uint8)
        for start in range(0, steps, 1000):
            frames[start : start + 1000] = rng.bit_generator.random_raw((1000, 882)).view(np.uint8).reshape(-1, 84, 84)
    return str(path)
