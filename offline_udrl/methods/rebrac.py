from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np
import torch
from torch import nn

from offline_udrl.core.errors import UserError
from offline_udrl.core.validation import Count, NonNegative, Positive, SmallCount, Width
from offline_udrl.data.dataset import Dataset, Ending
from offline_udrl.methods.base import Batch, Examples, Losses
from offline_udrl.methods.td3_bc import TD3
from offline_udrl.methods.value_based import Critics, copy_frozen, freeze_parameters
from offline_udrl.policies.networks import MLP
from offline_udrl.policies.policy import Networks, Policy
from offline_udrl.policies.spec import Sizes


@dataclass(frozen=True, kw_only=True)
class ReBRAC(TD3):
    """ReBRAC (Tarasov et al. 2023): TD3+BC with deeper networks, LayerNorm in the critics, and two penalties.

    The policy minimises  actor_bc_weight |pi(s) - a|^2  -  min Q(s, pi(s)) / mean |Q|,  and the critics' target
    loses  critic_bc_weight |pi_target(s') - a'|^2.  For discrete actions, pi is a vector of probabilities.
    """

    replayable: ClassVar[bool] = True

    name: str = "rebrac"
    batch_size: SmallCount = 1024
    learning_rate: Positive = 1e-3
    budget: Positive = 10.0
    actor_bc_weight: NonNegative = 0.01
    critic_bc_weight: NonNegative = 0.01
    width: Width = 256
    layers: Count = 3

    def loss(self, networks: Networks, batch: Batch) -> Losses:
        states, next_states, no_command = batch["states"], batch["next_states"], batch["commands"]
        critics, target, head = cast(Critics, networks["critics"]), cast(Critics, networks["target"]), networks.head
        with torch.no_grad():
            next_actions = head.expect(networks["policy_target"](next_states, no_command), batch["noise"])
            next_distance = (next_actions - head.vector(batch["next_actions"])).square().sum(-1)
            future = target.evaluate(next_states, next_actions).amin(0) - self.critic_bc_weight * next_distance
            backup = batch["rewards"] + batch["discounts"] * future
        logged_values = critics(states, batch["actions"])
        critic_loss = (logged_values - backup).square().sum(0).mean()
        if networks.training and not self.is_policy_due(networks):
            return critic_loss

        actions = head.expect(networks.policy(states, no_command))
        with freeze_parameters(critics):
            values = critics.evaluate(states, actions).amin(0)
        distance = (actions - head.vector(batch["actions"])).square().sum(-1).mean()
        actor_loss = self.actor_bc_weight * distance - values.mean() / values.detach().abs().mean().clamp(min=1e-6)
        metrics = {"critic_loss": critic_loss, "q": logged_values.mean(), "action_distance": distance}
        return metrics | {"loss": critic_loss + actor_loss}

    def step_weights(self, data: Dataset) -> np.ndarray:
        """A last step has no next action, which only a terminal one does not need."""
        weights = np.ones(len(data))
        weights[data.stops - 1] = data.endings == Ending.TERMINAL
        if not weights.any():
            raise UserError(f"{self.name} needs next actions, and no step of {data.info.name} has one.")
        return weights

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        next_actions = data.actions[np.minimum(rows + 1, data.stops[data.episode_of[rows]] - 1)]
        return super().examples(data, rows, policy, rng) | {"next_actions": policy.design.actions.encode(next_actions)}

    def module(self, sizes: Sizes) -> nn.Module:
        return MLP(sizes.state, *[self.width] * self.layers, sizes.output)

    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]:
        critics = Critics(replace(sizes, hidden=(self.width,) * self.layers), layer_norm=True)
        return {"critics": critics, "target": copy_frozen(critics), "policy_target": copy_frozen(policy)}
