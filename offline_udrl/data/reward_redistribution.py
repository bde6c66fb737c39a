"""What each step earned: its reward or, where rewards come only at an episode's end, its share of that."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from offline_udrl.data.dataset import Dataset, Ending

EXPLAINED = 0.9  # of the variance of returns. Below this, the reward is taken to be sparse and not merely late
_CHUNK = 2**22  # numbers in memory at a time


@dataclass(frozen=True)
class RewardModel:
    """A step's share of a delayed return: a constant, plus a weight on each value and on its square."""

    constant: float
    weights: np.ndarray  # (2, observation width + action width), on raw observations and encoded actions


def compute_step_reward(constant: Any, weights: Any, values: Any) -> Any:
    """For arrays or tensors. `values` is (n, width): observations and actions side by side."""
    return constant + values @ weights[0] + (values * values) @ weights[1]


def _iterate_features(data: Dataset) -> Iterator[tuple[slice, np.ndarray]]:
    size = max(1, _CHUNK // (data.vectors.shape[1] + data.actions.shape[1]))
    for start in range(0, len(data), size):
        rows = slice(start, start + size)
        yield rows, np.hstack([data.vectors[rows], data.used_actions.encode(data.actions[rows])]).astype(float)


@lru_cache(maxsize=1)
def fit_reward_model(data: Dataset) -> RewardModel | None:
    """Ridge regression of returns on each episode's sums, if the reward is delayed and the fit explains it."""
    if np.count_nonzero(data.rewards) > np.count_nonzero(data.rewards[data.stops - 1]) or data.lengths.max() == 1:
        return None
    sums = np.zeros((len(data.lengths), 2 * (data.vectors.shape[1] + data.actions.shape[1])))
    for rows, values in _iterate_features(data):
        episodes, firsts = np.unique(data.episode_of[rows], return_index=True)
        sums[episodes] += np.add.reduceat(np.hstack([values, values**2]), firsts)
    table, returns = np.column_stack([data.lengths, sums])[data.complete], data.returns[data.complete]
    scale = np.sqrt((table**2).mean(0)) + 1e-300
    left, singular, right = np.linalg.svd(table / scale, full_matrices=False)

    def compute_error(ridge: float) -> float:
        """The mean squared error of each episode's return, were it left out of the fit."""
        shrinkage = singular**2 / (singular**2 + ridge)
        return float((((returns - left @ (shrinkage * (returns @ left))) / (1 - left**2 @ shrinkage)) ** 2).mean())

    ridge = min(np.logspace(-8, 2, 11), key=compute_error)
    if not compute_error(ridge) < (1 - EXPLAINED) * returns.var():
        return None
    weights = (singular / (singular**2 + ridge) * (returns @ left)) @ right / scale
    return RewardModel(float(weights[0]), weights[1:].reshape(2, -1))


@lru_cache(maxsize=1)
def compute_discounted_returns(data: Dataset, discount: float) -> np.ndarray:
    """The discounted sum of what each step and the later ones of its episode earned: (N,)."""
    from scipy.signal import lfilter  # it is slow to import

    rewards = data.rewards
    if model := fit_reward_model(data):
        rewards = np.concatenate(
            [compute_step_reward(model.constant, model.weights, values) for _, values in _iterate_features(data)]
        )
    running = np.append(lfilter([1], [1, -discount], rewards[::-1])[::-1], 0)
    stops = data.stops[data.episode_of]
    return running[:-1] - discount ** (stops - np.arange(len(data))) * running[stops]


def compute_n_step_returns(data: Dataset, rows: np.ndarray, steps: int, discount: float) -> tuple[np.ndarray, ...]:
    """For up to `steps` from each row: the last row reached, what they earned, and the discount on what follows."""
    episodes, to_go = data.episode_of[rows], compute_discounted_returns(data, discount)
    last = np.minimum(rows + steps, data.stops[episodes]) - 1
    ended, factor = last + 1 == data.stops[episodes], discount ** (last + 1 - rows)
    is_final = (data.endings[episodes] == Ending.TERMINAL) | (data.lengths[episodes] >= data.longest)
    return last, to_go[rows] - factor * ~ended * to_go[last + ~ended], factor * ~(ended & is_final)
