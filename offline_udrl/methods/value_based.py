"""What the value-based methods share: transitions, twin critics and their targets."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from offline_udrl.core.errors import UserError
from offline_udrl.core.validation import Fraction, Positive, UnitInterval
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Dataset, Ending
from offline_udrl.data.spaces import Actions
from offline_udrl.methods.base import Examples, Method
from offline_udrl.policies.networks import MLP
from offline_udrl.policies.policy import Networks, Policy
from offline_udrl.policies.spec import Sizes


def gather_action_values(values: Tensor, actions: Tensor, space: Actions) -> Tensor:
    """Return the `values` of the discrete `actions`, summed over the components of a MultiDiscrete `space`."""
    parts = values.split(list(space.sizes), dim=-1)
    return torch.cat([part.gather(-1, actions[..., i : i + 1]) for i, part in enumerate(parts)], dim=-1).sum(-1)


class Critics(nn.Module):
    """Two Q-networks. States and actions of (batch, n) give values of (2, batch)."""

    def __init__(self, sizes: Sizes, *, layer_norm: bool = False) -> None:
        super().__init__()
        self.space = sizes.design.actions
        first, last = (sizes.state, sizes.action) if self.space.discrete else (sizes.state + sizes.action, 1)
        self.members = nn.ModuleList(MLP(first, *sizes.hidden, last, layer_norm=layer_norm) for _ in range(2))

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        if self.space.discrete:
            return torch.stack([gather_action_values(critic(states), actions, self.space) for critic in self.members])
        return self.evaluate(states, actions)

    def evaluate(self, states: Tensor, vectors: Tensor, member_count: int = 2) -> Tensor:
        """Return the first `member_count` critics' values of `vectors`, which are as `Head.expect` gives them."""
        members = list(self.members)[:member_count]
        if self.space.discrete:
            return torch.stack([(vectors * critic(states)).sum(-1) for critic in members])
        pairs = torch.cat([states, vectors], dim=-1)
        return torch.stack([critic(pairs)[..., 0] for critic in members])


def compute_expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """Return the squared `errors`, weighted by `expectile` where they are positive and by its complement elsewhere."""
    return torch.where(errors < 0, 1 - expectile, expectile) * errors.square()


@contextlib.contextmanager
def freeze_parameters(network: nn.Module) -> Iterator[None]:
    """Set `requires_grad=False` on the trainable parameters of `network` inside the block."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad = False  # vmap refuses `requires_grad_`
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = True


def copy_frozen(network: nn.Module) -> nn.Module:
    """Return a copy of `network` whose parameters get no gradients."""
    return copy.deepcopy(network).requires_grad_(False)


@dataclass(frozen=True, kw_only=True)
class ValueBased(Method):
    """Bootstraps through timeouts and cuts, and never through terminals.

    `return_range` scales rewards so that the data's returns span that much; None leaves them as they are.
    `networks["critics"]` is a `Critics`, and `networks["target"]` is its frozen copy, which follows it slowly.
    """

    replayable: ClassVar[bool] = True
    takes_images: ClassVar[bool] = False  # a target would need an encoder of its own

    learning_rate: Positive = 3e-4
    budget: Positive = 20.0
    discount: UnitInterval = 0.99
    target_rate: Fraction = 0.005
    return_range: Positive | None = None

    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]:
        critics = Critics(sizes)
        return {"critics": critics, "target": copy_frozen(critics)}

    def step_weights(self, data: Dataset) -> np.ndarray:
        """A last step is left out if it needs the following observation and the data lacks it."""
        weights, last = np.ones(len(data)), data.stops - 1
        weights[last] = (data.endings == Ending.TERMINAL) | data.has_next_observation(last)
        if not weights.any():
            raise UserError(f"{self.name} needs next observations, and no step of {data.info.name} has one.")
        return weights

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        episodes = data.episode_of[rows]
        terminal = (rows + 1 == data.stops[episodes]) & (data.endings[episodes] == Ending.TERMINAL)
        scale = self.return_range / ReturnStatistics.of(data).span if self.return_range else 1.0
        return super().examples(data, rows, policy, rng) | {
            "rewards": data.rewards[rows] * scale,
            "next_states": policy.states(data.next_observations(rows)),
            "discounts": self.discount * ~terminal,
        }

    def after_update(self, networks: Networks) -> None:
        """The target follows the critics or, where there are none, the policy."""
        self.follow(networks["target"], networks["critics" if "critics" in networks else "policy"])

    def follow(self, target: nn.Module, followed: nn.Module) -> None:
        """Move each parameter of `target` towards that of `followed`, by `target_rate`."""
        for parameter, source in zip(target.parameters(), followed.parameters(), strict=True):
            parameter.lerp_(source, self.target_rate)
