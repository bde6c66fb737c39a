"""Which steps a method trains on: weights applied by sampling, and the episodes held out."""

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Dataset


class Sampler:
    """Draws rows in proportion to their weights. Runs of equal weight share an entry, so the table stays in cache."""

    def __init__(self, weights: np.ndarray) -> None:
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise UserError("a method's weights must be finite, not negative, and not all zero.")
        starts = np.append(0, np.flatnonzero(weights[1:] != weights[:-1]) + 1)
        lengths, used = np.diff(starts, append=len(weights)), weights[starts] > 0
        self.starts, self.lengths, self.weights = starts[used], lengths[used], weights[starts[used]] / weights.max()
        self.edges = np.append(0, np.cumsum(self.weights * self.lengths))

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size, in steps."""
        return float(self.edges[-1] ** 2 / (self.weights**2 * self.lengths).sum())

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` row indices."""
        points = rng.random(count) * self.edges[-1]
        runs = np.searchsorted(self.edges[1:-1], points, side="right")
        offsets = ((points - self.edges[runs]) / self.weights[runs]).astype(np.int64)
        return self.starts[runs] + np.minimum(offsets, self.lengths[runs] - 1)


def select_holdout(data: Dataset, fraction: float) -> np.ndarray:
    """Return a step mask for `fraction` of the episodes, evenly spaced by rank of return and without the best one."""
    cumulative_counts = np.floor(np.round(fraction * np.arange(len(data.lengths) + 1), 6))
    is_held_out = np.empty(len(data.lengths), bool)
    is_held_out[np.argsort(-data.returns, kind="stable")] = np.diff(cumulative_counts) > 0
    return np.repeat(is_held_out, data.lengths)
