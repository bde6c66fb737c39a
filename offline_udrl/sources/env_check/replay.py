"""The part of the environment check that sets the state from what the file stores: seeds, or `qpos` and `qvel`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Dataset
from offline_udrl.data.spaces import select_leaf
from offline_udrl.sources.readers.minari import read_resets

MAX_OPEN_LOOP_STEPS = 50  # after more, rounding alone would make a chaotic system diverge from its log
TOLERANCE = 1e-3


def replay_episodes(data: Dataset, episode_count: int) -> dict[str, Any]:
    """Repeat the first episodes of `data`, which must have the rows of its file.

    Returns:
        The mean absolute error of the next observations, in deviations of their columns, and of the rewards.
    """
    if data.info.env is None:
        raise UserError("a replay needs an environment. Set dataset.env.")
    has_seeds, episode_count, steps = data.info.format.startswith("Minari"), min(episode_count, len(data.lengths)), []
    with data.info.env.make() as env:
        for row in (_reset_to_seeds if has_seeds else _set_stored_states)(data, env, episode_count):
            observation, reward, *_ = env.step(data.info.actions.unbatch(np.array(data.actions[[row]]))[0])
            steps.append((row, observation, float(reward)))
    if not steps:
        raise UserError(f"{data.info.name} cannot be replayed: it stores neither seeds nor infos/qpos and infos/qvel.")
    rows, observations, rewards = zip(*steps, strict=True)
    spec, std, logged = data.info.layout, data.spread.deviation, data.next_observations(np.array(rows))
    errors = list(
        (np.abs(spec.flatten(observations) - logged[:, : spec.width]) / np.where(std > 0, std, np.inf)).mean(axis=0)
    )
    for image, frames, indices in zip(spec.images, data.frames, logged[:, spec.width :].T, strict=True):
        replayed, stored = (
            image.live(select_leaf(observations, image.key)).astype(np.float32),
            frames[indices.astype(int)],
        )
        errors.append(np.abs(replayed - stored).mean() / (stored.std(axis=0).mean() or 1))
    observation_error, reward_error = float(np.mean(errors)), float(np.abs(data.rewards[list(rows)] - rewards).mean())
    return {
        "from": "seeds" if has_seeds else "simulator states",
        "steps": len(rows),
        "observation_error": observation_error,
        "reward_error": reward_error,
        "matches": observation_error < TOLERANCE and reward_error < TOLERANCE * float(np.abs(data.rewards).mean() or 1),
    }


def _reset_to_seeds(data: Dataset, env: gym.Env[Any, Any], episode_count: int) -> Iterator[int]:
    """Yield each row to replay, with `env` in that row's state."""
    resets = read_resets(Path(data.info.path or ""), episode_count)
    for start, length, reset in zip(data.starts, data.lengths, resets, strict=False):
        if reset["seed"] is not None:
            env.reset(**reset)
            yield from range(start, start + min(length - 1, MAX_OPEN_LOOP_STEPS))


def _set_stored_states(data: Dataset, env: gym.Env[Any, Any], episode_count: int) -> Iterator[int]:
    """Yield each row to replay, with `env` in that row's state."""
    if not ((path := Path(data.info.path or "")).is_file() and h5py.is_hdf5(path)):
        return
    with h5py.File(path) as file:
        if "infos/qpos" not in file or "infos/qvel" not in file or len(file["infos/qpos"]) != len(data):
            return
        positions, velocities = (file[name][: data.stops[episode_count - 1]] for name in ("infos/qpos", "infos/qvel"))
    simulator: Any = env.unwrapped
    if not hasattr(simulator, "set_state") or positions.shape[1] != simulator.model.nq:
        raise UserError(f"the stored states have {positions.shape[1]} positions, which {simulator} cannot be set to.")
    for row in np.setdiff1d(np.arange(len(positions)), data.stops - 1).tolist():
        env.reset(seed=0)
        simulator.set_state(positions[row], velocities[row])
        yield row
