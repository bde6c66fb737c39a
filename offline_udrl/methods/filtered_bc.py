from dataclasses import dataclass
from typing import Literal

import numpy as np

from offline_udrl.core.validation import Fraction
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.imitation import Imitation, expand_to_steps


@dataclass(frozen=True, kw_only=True)
class FilteredBC(Imitation):
    """Behavioural cloning on the best `fraction` of episodes, or of steps.

    Ties at the threshold are kept, unless they would drown the better episodes, as failures do a few successes.
    """

    fraction: Fraction = 0.1
    of: Literal["episodes", "steps"] = "episodes"

    def step_weights(self, data: Dataset) -> np.ndarray:
        returns = data.returns[data.complete]
        counts = data.lengths[data.complete] if self.of == "steps" else np.ones(len(returns))
        best_first, target_count = np.argsort(-returns), round(self.fraction * counts.sum(), 6)
        threshold = returns[best_first[np.searchsorted(np.cumsum(counts[best_first]), target_count)]]
        tied = np.abs(returns - threshold) <= 1e-12 * np.abs(returns).max()  # sums of equal rewards can round apart
        better = (returns > threshold) & ~tied
        surplus = counts[better | tied].sum() - target_count
        is_outnumbered = better.any() and tied.sum() > 1 and surplus > max(counts[better].sum(), target_count / 2)
        return expand_to_steps(data, better if is_outnumbered else better | tied)
