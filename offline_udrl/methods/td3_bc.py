from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from offline_udrl.core.validation import Count, NonNegative
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.base import Batch, Examples
from offline_udrl.methods.value_based import Critics, ValueBased, copy_frozen, freeze_parameters
from offline_udrl.policies.policy import Networks, Policy
from offline_udrl.policies.spec import Sizes


@dataclass(frozen=True, kw_only=True)
class TD3(ValueBased):
    """What TD3+BC and ReBRAC share: a deterministic policy, a noisy target policy, and delayed policy updates."""

    replayable: ClassVar[bool] = True

    noise: NonNegative = 0.2
    """The noise on the target policy's action, whose range is 2."""
    noise_limit: NonNegative = 0.5
    delay: Count = 2
    """Updates of the critics for each of the policy."""

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        noise = self.noise * rng.standard_normal((len(rows), data.actions.shape[1]), np.float32)
        return super().examples(data, rows, policy, rng) | {"noise": noise.clip(-self.noise_limit, self.noise_limit)}

    def conditioning(self) -> dict[str, Any]:
        return {"continuous": "tanh"}

    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]:
        return super().other_networks(sizes, policy) | {"policy_target": copy_frozen(policy)}

    def schedule(self, network: str, progress: float) -> float:
        return 1.0

    def after_update(self, networks: Networks) -> None:
        if self.is_policy_due(networks):
            super().after_update(networks)
            self.follow(networks["policy_target"], networks.policy)

    def cycle(self) -> int:
        return self.delay

    def is_policy_due(self, networks: Networks) -> bool:
        """Return whether this update trains the policy and moves the targets."""
        return networks.phase == self.delay - 1


@dataclass(frozen=True, kw_only=True)
class TD3BC(TD3):
    """TD3+BC (Fujimoto and Gu 2021). Twin critics learn as in TD3. At every `delay`-th update the policy minimises

    (pi(s) - a)^2  -  alpha Q(s, pi(s)) / mean |Q|

    and the targets move. The paper has no discrete actions. For those, pi is a distribution, Q is its expected value,
    and the cross-entropy replaces the squared error.
    """

    replayable: ClassVar[bool] = True

    name: str = "td3_bc"
    alpha: NonNegative = 2.5

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        states, next_states, no_command = batch["states"], batch["next_states"], batch["commands"]
        critics, target = cast(Critics, networks["critics"]), cast(Critics, networks["target"])
        with torch.no_grad():
            next_actions = networks.head.expect(networks["policy_target"](next_states, no_command), batch["noise"])
            backup = batch["rewards"] + batch["discounts"] * target.evaluate(next_states, next_actions).amin(0)
        loss = (critics(states, batch["actions"]) - backup).square().sum(0).mean()
        if networks.training and not self.is_policy_due(networks):
            return loss

        outputs = networks.policy(states, no_command)
        with freeze_parameters(critics):
            (value,) = critics.evaluate(states, networks.head.expect(outputs), member_count=1)
        cloning = networks.head.loss(outputs, batch["actions"]).mean()
        return loss + cloning - self.alpha * value.mean() / value.detach().abs().mean().clamp(min=1e-6)
