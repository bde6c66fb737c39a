from dataclasses import dataclass

import numpy as np

from offline_udrl.core.validation import PositiveOrInfinite
from offline_udrl.methods.imitation import Imitation


@dataclass(frozen=True, kw_only=True)
class RWR(Imitation):
    """Reward-weighted regression: BC with weight exp(return / temperature), the return scaled by the data's range."""

    temperature: PositiveOrInfinite = 0.1
    """As a fraction of the data's range of returns."""

    def episode_weights(self, returns: np.ndarray) -> np.ndarray:
        return np.exp((returns - returns.max()) / (np.ptp(returns) or 1) / self.temperature)
