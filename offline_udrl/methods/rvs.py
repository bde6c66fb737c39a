from dataclasses import dataclass
from typing import Any

from offline_udrl.methods.imitation import Imitation


@dataclass(frozen=True, kw_only=True)
class RvS(Imitation):
    """RvS-R (Emmons et al. 2021): maximise log pi(a | s, return-to-go / steps until the time limit).

    That rate is held constant during a rollout.
    """

    name: str = "rvs"

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("rate",), "mixing": "concatenated"}
