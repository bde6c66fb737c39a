from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from offline_udrl.core.validation import Fraction, NonNegative, Positive
from offline_udrl.methods.base import Batch
from offline_udrl.methods.value_based import ValueBased, compute_expectile_loss
from offline_udrl.policies.networks import MLP
from offline_udrl.policies.policy import Networks
from offline_udrl.policies.spec import Sizes


@dataclass(frozen=True, kw_only=True)
class IQL(ValueBased):
    """Implicit Q-learning (Kostrikov et al. 2021). With A = min Q_target(s, a) - V(s), minimise

    |expectile - 1(A < 0)| A^2  +  (r + discount V(s') - Q(s, a))^2  -  min(exp(beta A), max_weight) log pi(a | s)
    """

    replayable: ClassVar[bool] = True

    expectile: Fraction = 0.7
    beta: NonNegative = 3.0
    max_weight: Positive = 100.0
    return_range: Positive | None = 1000.0

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        states, actions = batch["states"], batch["actions"]
        with torch.no_grad():
            backup = batch["rewards"] + batch["discounts"] * networks["value"](batch["next_states"])[:, 0]
            logged = networks["target"](states, actions).amin(0)
        advantage = logged - networks["value"](states)[:, 0]
        value_loss = compute_expectile_loss(advantage, self.expectile)
        critic_loss = (networks["critics"](states, actions) - backup).square().sum(0)
        weights = torch.exp(self.beta * advantage.detach()).clamp(max=self.max_weight)
        policy_loss = weights * networks.head.loss(networks.policy(states, batch["commands"]), actions)
        return (value_loss + critic_loss + policy_loss).mean()

    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]:
        return super().other_networks(sizes, policy) | {"value": MLP(sizes.state, *sizes.hidden, 1)}

    def schedule(self, network: str, progress: float) -> float:
        return super().schedule(network, progress) if network == "policy" else 1.0
