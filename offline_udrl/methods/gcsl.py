from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_udrl.data import commands
from offline_udrl.data.commands import Segments, sample_segment_stops
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.imitation import Imitation


@dataclass(frozen=True, kw_only=True)
class GCSL(Imitation):
    """Goal-conditioned supervised learning (Ghosh et al. 2019): maximise log pi(a | s, a goal reached later on).

    With `horizon`, the policy is also told in how many steps, which is episodic UDRL.
    """

    horizon: bool = False
    segments: Segments = "arbitrary"
    sees_goal: bool = False  # the goal comes in through the command alone

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("goal", "horizon") if self.horizon else ("goal",), "mixing": "concatenated"}

    def label(self, data: Dataset, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return commands.label_in_hindsight(data, rows, sample_segment_stops(data, rows, self.segments, rng), goals=True)
