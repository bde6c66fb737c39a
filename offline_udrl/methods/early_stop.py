from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offline_udrl.data import commands
from offline_udrl.methods.rwr import RWR
from offline_udrl.policies.policy import Networks, Step
from offline_udrl.policies.spec import PolicySpec


@dataclass(frozen=True, kw_only=True)
class EarlyStop(RWR):
    """The control for tracking errors: RWR, which outputs zeros while it has collected the commanded return.

    No network sees the command. For discrete actions, zero is the first choice.
    """

    replayable: ClassVar[bool] = True

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("return",), "bounded": True}

    def features(self, command: Tensor, design: PolicySpec) -> Tensor:
        return command[:, :0]

    def act(self, networks: Networks, step: Step) -> Tensor:
        actions, space = super().act(networks, step), step.policy.design.actions
        idle_action = torch.zeros_like(actions[:1])
        if not space.discrete:
            idle_action = torch.from_numpy(space.encode(np.zeros(space.width))).float()
        return torch.where(step.raw_command[:, commands.RETURN, None] > 0, actions, idle_action)
