"""Where each column's values lie, measured so that neither a large offset nor an outlier hides the rest."""

from typing import Any, NamedTuple

import numpy as np

SAMPLE = 20_000  # rows from which a column's usual range is estimated
OUTLIER_RANGES = 20  # a value this many usual ranges outside the usual range says nothing of the column's scale


class ColumnStatistics(NamedTuple):
    """Of each column, with its outliers left out. A span of 0 marks a constant column."""

    mean: np.ndarray
    deviation: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def span(self) -> np.ndarray:
        return self.high - self.low


def compute_extrema(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's minimum and maximum. NumPy reduces a few long rows much faster than many short ones."""
    blocked_count = len(rows) - len(rows) % 256
    blocks = rows[:blocked_count].reshape(-1, 256, rows.shape[1])
    if blocked_count:
        rows = np.concatenate([blocks.min(axis=0), blocks.max(axis=0), rows[blocked_count:]])
    return rows.min(axis=0), rows.max(axis=0)


def compute_column_statistics(rows: np.ndarray, *, drop_outliers: bool = True) -> ColumnStatistics:
    """Return the statistics of each column of `rows`, shape (n, dim), without its outliers if `drop_outliers`."""
    if not rows.shape[1]:
        return ColumnStatistics(*np.zeros((4, 0)))
    low, high = (bound.astype(np.float64) for bound in compute_extrema(rows))
    chunks = np.array_split(rows, -(-rows.size // 2**20) or 1)
    mean: Any = rows.mean(axis=0, dtype=np.float64)
    deviation: Any = np.sqrt(sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / len(rows))
    sample = rows if len(rows) <= SAMPLE else rows[np.sort(np.random.default_rng(0).integers(len(rows), size=SAMPLE))]
    for column in range(rows.shape[1] if drop_outliers else 0):
        least, most = _compute_outlier_bounds(sample[:, column])
        if low[column] < least or high[column] > most:
            values = rows[:, column].astype(np.float64)
            inliers = values[(values >= least) & (values <= most)]
            mean[column], deviation[column] = inliers.mean(), inliers.std()
            low[column], high[column] = inliers.min(), inliers.max()
    return ColumnStatistics(mean, deviation, low, high)


def _compute_outlier_bounds(sample: np.ndarray) -> tuple[float, float]:
    """The usual range holds 98% of the rows or, if that is narrower, of the distinct values.

    The second reading sets aside a code for "missing", such as -9999, however often it occurs.
    """
    ranges = [np.quantile(values, [0.01, 0.99], method="nearest") for values in (sample, np.unique(sample))]
    valid_ranges = [(float(low), float(high)) for low, high in ranges if low < high]
    low, high = min(valid_ranges, key=lambda ends: ends[1] - ends[0], default=(-np.inf, np.inf))
    return low - OUTLIER_RANGES * (high - low), high + OUTLIER_RANGES * (high - low)


def narrow_dtype(rows: np.ndarray, beside: np.ndarray | None = None) -> np.ndarray:
    """`rows` in float32, unless that would blur a column, as it does a timestamp. Then they are in float64.

    A column is blurred if it varies by less than 2^-12 of its size, and by more than float64's own rounding.
    `beside` is a row from elsewhere in the data, which shows up a column that varies only between episodes.
    """
    if not np.can_cast(rows.dtype, np.float32) and len(rows):
        sample_rows = np.sort(rows[:: len(rows) // 16 + 1], axis=0).astype(np.float64, copy=False)
        trimmed_count = len(sample_rows) // 8  # so that an outlier does not count as variation
        low, high = sample_rows[trimmed_count], sample_rows[-1 - trimmed_count]
        if beside is not None:
            low, high = np.minimum(low, beside), np.maximum(high, beside)
        if ((high - low < 2**-12 * np.abs(low)) & (high - low > 2**-44 * np.abs(low))).any():
            return rows.astype(np.float64, copy=False)
    with np.errstate(over="ignore"):
        return rows.astype(np.float32, copy=False)
