"""What consecutive observations suggest about episode boundaries. This evidence only ever supports a refusal, or
confirms a time limit that the environment states.
"""

import numpy as np

MAX_VALUES = 2**21  # in one block of observations
DISCONTINUITY = 2  # the score above which a change of observation looks like a reset


def score_discontinuities(observations: np.ndarray) -> np.ndarray:
    """Return how many times larger the change after each row is than a usual change and than its two neighbours."""
    scores = np.zeros(len(observations), np.float32)
    if len(observations) < 4 or not observations.shape[1]:
        return scores
    rows = np.random.default_rng(0).integers(len(observations) - 1, size=2000)
    usual_change = np.quantile(np.abs(observations[rows + 1] - observations[rows]), 0.9, axis=0)
    inverse_scale = np.divide(1, usual_change, out=np.zeros_like(usual_change), where=usual_change > 0)
    for start in range(0, len(scores) - 1, size := MAX_VALUES // observations.shape[1]):
        changes = np.abs(np.diff(observations[start : start + size + 1], axis=0))
        scores[start : start + len(changes)] = (changes * inverse_scale.astype(changes.dtype)).max(axis=1)
    return scores / np.maximum(np.maximum(np.roll(scores, 1), np.roll(scores, -1)), 1)


def find_early_resets(observations: np.ndarray) -> np.ndarray:
    """Return whether the change after each row looks like a reset, for the rows of the first block only."""
    return score_discontinuities(observations[: MAX_VALUES // observations.shape[1]]) > DISCONTINUITY


def find_interleaving(observations: np.ndarray) -> int | None:
    """Return the number of parallel environments, if rows are far from the next row but near to that many rows on."""
    if len(observations) < 200:
        return None
    rows = np.random.default_rng(0).integers(len(observations) - 64, size=2000)
    sample = observations[rows, :256]
    # A column of few values, such as a category or a clock, may well be periodic.
    is_continuous = ((np.diff(np.sort(sample, axis=0), axis=0) > 0).sum(axis=0) > 64) & (sample % 1 != 0).any(axis=0)
    unrelated_change = np.abs(sample - sample[::-1]).mean(axis=0)[is_continuous]

    def measure_change(lag: int) -> float:
        change = np.abs(observations[rows + lag, :256] - sample).mean(axis=0)[is_continuous]
        return float((change / unrelated_change).min(initial=1))

    if (next_change := measure_change(1)) < 0.4:
        return None
    return next((lag for lag in range(2, 65) if measure_change(lag) < 0.35 * next_change), None)
