from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_udrl.core.validation import Positive, PositiveOrInfinite
from offline_udrl.methods.imitation import Imitation


@dataclass(frozen=True, kw_only=True)
class RCP(Imitation):
    """Reward-conditioned policies (Kumar et al. 2019): maximise w log pi(a | s, return-to-go), gated at each layer.

    w = min(exp((return - mean return) / temperature), max_weight), the episode's return scaled by the data's range.
    """

    temperature: PositiveOrInfinite = 0.25
    max_weight: Positive = 20.0

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("return",), "mixing": "gated_throughout"}

    def episode_weights(self, returns: np.ndarray) -> np.ndarray:
        exponent = (returns - returns.mean()) / (np.ptp(returns) or 1) / self.temperature
        return np.exp(np.minimum(exponent, np.log(self.max_weight)))
