"""Intervals, aggregates and the test of a difference, against SciPy and against simulated scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from offline_udrl.report import statistics

SEEDS = st.lists(st.integers(-20, 20), min_size=2, max_size=7).map(lambda values: np.array(values, float))


@given(SEEDS.filter(np.ptp), SEEDS.filter(np.ptp))
def test_welch_test_follows_the_welch_satterthwaite_formula(first, second):
    variances = np.array([first.var(ddof=1) / len(first), second.var(ddof=1) / len(second)])
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum()
    difference, distribution = first.mean() - second.mean(), stats.t(degrees_of_freedom, scale=variances.sum() ** 0.5)
    expected = (difference, *difference + np.array(distribution.interval(0.95)), 2 * distribution.sf(abs(difference)))
    assert statistics.run_welch_test(first, second) == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.tuples(SEEDS, SEEDS), min_size=1, max_size=4))
def test_aggregates_match_scipy(pairs):
    first, second = zip(*pairs, strict=True)
    pooled = np.sort(np.concatenate(first))
    assert statistics.compute_iqm(first) == pytest.approx(
        pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4].mean()
    )
    wins = [stats.mannwhitneyu(a, b, method="exact").statistic / len(a) / len(b) for a, b in pairs]
    assert statistics.compute_improvement(first, second) == pytest.approx(np.mean(wins))
    thresholds = np.array([-5.0, 0, 3])
    assert statistics.compute_profile(first, thresholds) == pytest.approx(
        np.mean([stats.ecdf(a).sf.evaluate(thresholds) for a in first], axis=0)
    )


def test_bootstrap_matches_stratified_scipy_bootstrap():
    scores = [np.random.default_rng(index).normal(10 * index, 4, 8) for index in range(4)]
    scipy_result = stats.bootstrap(
        scores,
        lambda *samples: stats.trim_mean(np.concatenate(samples), 0.25),
        method="percentile",
        n_resamples=2000,
        rng=1,
    )
    assert statistics.bootstrap(statistics.compute_iqm, scores)[1:] == pytest.approx(
        tuple(scipy_result.confidence_interval), abs=0.2
    )
