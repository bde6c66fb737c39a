from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from offline_udrl.core.validation import Fraction, Positive
from offline_udrl.methods.base import Batch, Losses
from offline_udrl.methods.value_based import Critics, ValueBased, compute_expectile_loss, copy_frozen
from offline_udrl.policies.networks import MLP
from offline_udrl.policies.policy import Networks
from offline_udrl.policies.spec import Sizes


@dataclass(frozen=True, kw_only=True)
class ExpectileCritic(ValueBased):
    """IQL's critics and value, with LayerNorm and no policy. It is a stage for other methods, and cannot act.

    `networks["critics"]` is Q, and `networks.policy` is V.
    """

    replayable: ClassVar[bool] = True

    learning_rate: Positive = 1e-3
    budget: Positive = 2.0
    target_rate: Fraction = 0.05
    return_range: Positive | None = 100.0
    expectile: Fraction = 0.7

    def loss(self, networks: Networks, batch: Batch) -> Losses:
        states, actions = batch["states"], batch["actions"]
        with torch.no_grad():
            backup = batch["rewards"] + batch["discounts"] * networks.policy(batch["next_states"])[:, 0]
            logged_values = networks["target"](states, actions).amin(0)
        value_loss = compute_expectile_loss(logged_values - networks.policy(states)[:, 0], self.expectile)
        critic_loss = (networks["critics"](states, actions) - backup).square().sum(0)
        return {"loss": (value_loss + critic_loss).mean(), "q": logged_values.mean()}

    def module(self, sizes: Sizes) -> nn.Module:
        return MLP(sizes.state, *sizes.hidden, 1, layer_norm=True)

    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]:
        critics = Critics(sizes, layer_norm=True)
        return {"critics": critics, "target": copy_frozen(critics)}
