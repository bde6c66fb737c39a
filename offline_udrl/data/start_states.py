"""Default commands for tasks in which the start state decides much of the return.

There, the dataset's best returns come from favourable start states, and cannot be reached from the others.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from offline_udrl.data.dataset import Dataset

MIN_EPISODES = 25
MAX_EPISODES, MAX_VALUES = 2048, 2**19  # of the sample that is stored with each policy
MIN_EXPLAINED_VARIANCE = 0.5
NEIGHBOUR_COUNT = 7


@dataclass(frozen=True)
class StartStateIndex:
    """A sample of complete episodes, to be looked up by their first observation.

    Attributes:
        observations: The first observation of each episode, shape (episode_count, observation_dim).
        inverse_std: Scales each observation column for distances, shape (observation_dim,).
        returns: Shape (episode_count,).
        lengths: Shape (episode_count,).
        tolerance: The largest usual difference in return between episodes with almost the same start, shape ().
    """

    observations: np.ndarray
    inverse_std: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    tolerance: np.ndarray

    @classmethod
    def fit(cls, data: Dataset) -> Self | None:
        """Return the index for `data`, or None if its start states say little about its returns."""
        episodes, observation_dim = np.flatnonzero(data.complete), data.info.layout.width
        if len(episodes) < MIN_EPISODES or not observation_dim:
            return None
        episodes = np.random.default_rng(0).permutation(episodes)[: min(MAX_EPISODES, MAX_VALUES // observation_dim)]
        # The scale is that of all steps, so that a reset's small noise does not count as distance.
        std = data.spread.deviation
        inverse_std = np.divide(1, std, out=np.zeros_like(std), where=data.spread.span > 0)
        observations, returns = data.vectors[data.starts[episodes]].astype(np.float64), data.returns[episodes]
        if np.ptp(returns) <= 1e-12 * np.abs(returns).max():
            return None

        # Each episode's rank by return is predicted by the mean rank of its neighbours, itself left out.
        sorted_returns = np.sort(returns)
        ranks = sorted_returns.searchsorted(returns, "left") + sorted_returns.searchsorted(returns, "right")
        errors, differences = np.empty((2, len(returns)))
        for index, observation in enumerate(observations):
            distances = _compute_distances(observations, observation, inverse_std)
            distances[index] = np.inf
            errors[index] = ranks[index] - ranks[_select_neighbours(distances)].mean()
            differences[index] = abs(returns[index] - returns[distances.argmin()])
        if 1 - np.square(errors).mean() / np.var(ranks) < MIN_EXPLAINED_VARIANCE:
            return None
        tolerance = np.array(1.5 * np.quantile(differences, 0.75))
        return cls(observations, inverse_std, returns, data.lengths[episodes], tolerance)

    def choose_command(self, observation: np.ndarray) -> tuple[float, int]:
        """Return the return and the length of the best episode among those that start nearest to `observation`.

        A neighbour that beats the neighbours' median by more than `tolerance` is skipped. It owes that to its start
        state, and a policy that is commanded a return it cannot reach tends to fail altogether.
        """
        neighbours = _select_neighbours(_compute_distances(self.observations, observation, self.inverse_std))
        candidates = np.flatnonzero(neighbours & (self.returns <= np.median(self.returns[neighbours]) + self.tolerance))
        best = candidates[self.returns[candidates].argmax()]
        return float(self.returns[best]), int(self.lengths[best])


def _compute_distances(observations: np.ndarray, observation: np.ndarray, inverse_std: np.ndarray) -> np.ndarray:
    return np.square((observations - observation) * inverse_std).sum(axis=1)


def _select_neighbours(distances: np.ndarray) -> np.ndarray:
    """Return a mask of the `NEIGHBOUR_COUNT` smallest `distances`, ties included."""
    return distances <= np.partition(distances, NEIGHBOUR_COUNT - 1)[NEIGHBOUR_COUNT - 1]
