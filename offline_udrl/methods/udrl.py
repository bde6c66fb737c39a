from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_udrl.data import commands
from offline_udrl.data.commands import Segments, sample_segment_stops
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.imitation import Imitation
from offline_udrl.policies.spec import Mixing


@dataclass(frozen=True, kw_only=True)
class UDRL(Imitation):
    """Upside-Down RL: maximise log pi(a | s, return, horizon), with the command that the segment really fulfilled.

    `shuffled` takes each command from a random other step, as a control in which it carries no information.
    """

    mixing: Mixing = "gated"
    horizon: bool = True
    segments: Segments = "trailing"
    shuffled: bool = False

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("return", "horizon") if self.horizon else ("return",), "mixing": self.mixing}

    def label(self, data: Dataset, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.shuffled:
            rows = rng.permutation(rows)
        return commands.label_in_hindsight(data, rows, sample_segment_stops(data, rows, self.segments, rng))
