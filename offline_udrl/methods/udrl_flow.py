import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from offline_udrl.core.validation import NonNegative, UnitInterval, Width
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.base import Batch, Examples
from offline_udrl.methods.udrl import UDRL
from offline_udrl.policies.guidance import guided, masked
from offline_udrl.policies.networks import MLP
from offline_udrl.policies.policy import Networks, Policy, Step
from offline_udrl.policies.spec import Sizes


@dataclass(frozen=True, kw_only=True)
class FlowUDRL(UDRL):
    """UDRL that samples its action by flow matching. With x = (1 - t) noise + t a, it minimises

    | v(s, x, t, command) - (a - noise) |^2

    and the command is hidden from the share `dropout` of examples. Logits already keep modes apart, so
    discrete actions have no flow, and their logits are guided.
    """

    replayable: ClassVar[bool] = True

    name: str = "udrl_flow"
    steps: Width = 8
    """Integration steps from noise to an action."""
    guidance: NonNegative = 1.0
    """A weight of 0 ignores the command, and more than 1 exaggerates it."""
    dropout: UnitInterval = 0.1
    """The fraction of examples whose command is hidden."""

    def conditioning(self) -> dict[str, Any]:
        return super().conditioning() | {"continuous": "squared"}

    def module(self, sizes: Sizes) -> nn.Module:
        point_and_time = 0 if sizes.design.actions.discrete else sizes.action + 1
        return MLP(sizes.state + point_and_time + sizes.command + 1, *sizes.hidden, sizes.action)

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        return super().examples(data, rows, policy, rng) | {
            "noise": rng.standard_normal((len(rows), policy.sizes.action), np.float32),
            "times": rng.random((len(rows), 1), np.float32),
            "hidden": (rng.random((len(rows), 1)) < self.dropout).astype(np.float32),
        }

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        states, noise, time = batch["states"], batch["noise"], batch["times"]
        command = masked(batch["commands"], batch["hidden"])
        if networks.head.actions.discrete:
            return networks.head.loss(networks.policy(states, command), batch["actions"]).mean()
        velocity_target = batch["actions"] - noise
        velocity = networks.policy(states, noise + time * velocity_target, time, command)
        return (velocity - velocity_target).square().mean()

    def act(self, networks: Networks, step: Step) -> Tensor:
        if networks.head.actions.discrete:
            logits = guided(functools.partial(networks.policy, step.state), step.command, self.guidance)
            return networks.head.act(logits, step.temperature)
        point = torch.randn(step.state.shape[0], networks.head.width)
        for index in range(self.steps):
            time = torch.full_like(point[:, :1], index / self.steps)
            velocity = functools.partial(networks.policy, step.state, point, time)
            point = point + guided(velocity, step.command, self.guidance) / self.steps
        return point
