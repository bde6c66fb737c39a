"""Statistics over training seeds, and across datasets as in Agarwal et al. (2021)."""

import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000
SIGNIFICANCE_LEVEL = 0.05

Scores = Sequence[np.ndarray]  # for each dataset, a score for each seed. There may be leading axes of resamples


def compute_error(values: np.ndarray, error: str = "std") -> float:
    """Return the standard deviation of `values` or, for `error="ci"`, half the width of their mean's 95% t-interval.

    It is NaN for a single value. The interval is also NaN for equal values, which say nothing of its width.
    """
    if len(values) < 2 or (error == "ci" and np.ptp(values) == 0):
        return np.nan
    std = float(np.std(values, ddof=1))
    return std if error == "std" else float(stats.t.ppf(0.975, len(values) - 1) * std / len(values) ** 0.5)


class Difference(NamedTuple):
    """The difference of two means, with its 95% interval and the two-sided p-value of there being none."""

    difference: float
    low: float
    high: float
    p_value: float


def run_welch_test(first: np.ndarray, second: np.ndarray) -> Difference:
    """Test the mean of `first` minus that of `second`, without taking their variances to be equal."""
    difference = float(first.mean() - second.mean())
    if min(len(first), len(second)) < 2:
        return Difference(difference, np.nan, np.nan, np.nan)
    if np.ptp(first) == np.ptp(second) == 0:  # there is no variance to go by, so this is the permutation test
        split_count = math.comb(len(first) + len(second), len(first)) / (1 + (len(first) == len(second)))
        return Difference(difference, np.nan, np.nan, 1 / split_count if first[0] != second[0] else 1.0)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # it warns of a constant sample
        result = stats.ttest_ind(first, second, equal_var=False)
    low, high = result.confidence_interval()
    return Difference(difference, low, high, result.pvalue)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return p-values under which the chance of any false rejection stays at the level used. NaN is no test."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def compare_pairs(scores: Mapping[str, np.ndarray]) -> dict[tuple[str, str], Difference]:
    """Test every pair of methods, the later against the earlier, and correct the p-values for their number."""
    tests = {(b, a): run_welch_test(scores[b], scores[a]) for a, b in itertools.combinations(scores, 2)}
    corrected = apply_holm_correction(np.array([test.p_value for test in tests.values()]))
    return {pair: tests[pair]._replace(p_value=p_value) for pair, p_value in zip(tests, corrected, strict=True)}


def compute_iqm(scores: Scores) -> np.ndarray:
    """Return the interquartile mean of all runs."""
    return np.asarray(stats.trim_mean(np.concatenate(list(scores), axis=-1), 0.25, axis=-1))[()]


def compute_improvement(first: Scores, second: Scores) -> np.ndarray:
    """Return the probability that a run of `first` beats one of `second` on a random dataset. A tie counts half."""
    wins = [np.sign(a[..., :, None] - b[..., None, :]).mean(axis=(-2, -1)) for a, b in zip(first, second, strict=True)]
    return (np.mean(wins, axis=0) + 1) / 2


def compute_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of runs above each of `thresholds`, with every dataset counting the same."""
    return np.mean([(values[..., None] > thresholds).mean(axis=-2) for values in scores], axis=0)


def bootstrap(statistic: Callable[..., np.ndarray], *methods: Scores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `statistic(*methods)` and its 95% percentile interval, resampling seeds within each dataset.

    Two seeds are too few to resample, and resamples that all agree give no interval either.
    """
    value = statistic(*methods)
    if any(len(values) < 3 for scores in methods for values in scores):
        return value, value * np.nan, value * np.nan
    rng = np.random.default_rng(0)
    resampled = [[rng.choice(values, (RESAMPLES, len(values))) for values in scores] for scores in methods]
    low, high = np.quantile(statistic(*resampled), [0.025, 0.975], axis=0)
    return value, np.where(low < high, low, np.nan)[()], np.where(low < high, high, np.nan)[()]
