"""A fixed number of episodes: the best, or the latest where returns do not matter."""

from typing import Any

import numpy as np

from offline_udrl.data.dataset import ARRAYS, Dataset, Ending, Info
from offline_udrl.data.scales import narrow_dtype
from offline_udrl.evaluation.rollout import Episode


def build_dataset(episodes: list[Episode], info: Info) -> Dataset:
    """Return recorded `episodes` as a dataset that `info` describes."""
    observations = [narrow_dtype(info.layout.flatten(episode.observations)) for episode in episodes]
    actions = np.concatenate([np.reshape(episode.actions, (episode.length, -1)) for episode in episodes])
    return Dataset(
        observations=np.concatenate([rows[:-1] for rows in observations]),
        actions=actions.astype(np.int64 if info.actions.discrete else np.float32),
        rewards=np.concatenate([episode.rewards for episode in episodes]),
        lengths=np.array([episode.length for episode in episodes]),
        endings=np.array([Ending.TERMINAL if episode.terminated else Ending.TIMEOUT for episode in episodes], np.int8),
        final_observations=np.stack([rows[-1] for rows in observations]),
        info=info,
    )


def concatenate(first: Dataset, second: Dataset) -> Dataset:
    """Return the episodes of `first` followed by those of `second`."""
    arrays: dict[str, Any] = {name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in ARRAYS}
    return Dataset(**arrays, info=second.info)


def select_episodes(data: Dataset, size: int, *, best: bool, forget: int = 0) -> Dataset:
    """At most `size` complete episodes, in their order. Among equal returns the later ones stay.

    Up to `forget` of the oldest go first, as long as enough remain.
    """
    candidates = np.flatnonzero(data.complete)
    candidates = candidates[np.clip(len(candidates) - size, 0, forget) :]
    if best:
        candidates = candidates[np.argsort(data.returns[candidates], kind="stable")]
    episodes = np.isin(np.arange(len(data.lengths)), candidates[-size:])
    steps = np.repeat(episodes, data.lengths)
    return Dataset(
        observations=data.observations[steps],
        actions=data.actions[steps],
        rewards=data.rewards[steps],
        lengths=data.lengths[episodes],
        endings=data.endings[episodes],
        final_observations=data.final_observations[episodes],
        info=data.info,
    )


def sample_exploratory_commands(
    data: Dataset, best: int, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Returns between the best episodes' mean and that plus their deviation, and their mean length as the horizon."""
    top = np.argsort(data.returns, kind="stable")[-best:]
    mean = data.returns[top].mean()
    return rng.uniform(mean, mean + data.returns[top].std(), count), round(float(data.lengths[top].mean()))
