from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from offline_udrl.core.settings import Train
from offline_udrl.core.validation import Fraction, NonNegative, Positive
from offline_udrl.data import commands, reward_redistribution
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.base import Batch, Examples
from offline_udrl.methods.imitation import Imitation, expand_to_steps
from offline_udrl.policies.networks import MLP
from offline_udrl.policies.policy import Networks, Policy, Step
from offline_udrl.policies.spec import PolicySpec, Sizes

LOOKAHEAD = 0.005  # of the time limit: the steps over which an action's advantage is taken
GAIN = 6.0  # the advantage that is asked for, as a multiple of the command's surplus
LOWEST = -100.0  # the least advantage that is ever asked for


class Guard(nn.Module):
    """`actions` gives the usual action, and its slope along the advantage.

    `value` gives the logged behaviour's discounted return in `unit`s, and the log of a typical advantage's size.
    """

    unit: Tensor
    constant: Tensor
    weights: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.actions = MLP(sizes.state, *sizes.hidden, 2 * sizes.output)
        self.value = MLP(sizes.state + 1, *(max(1, width // 2) for width in sizes.hidden), 2)
        self.register_buffer("unit", torch.ones((), dtype=torch.float64))
        if sizes.design.delayed:  # these are the fields of `reward_redistribution.RewardModel`
            self.register_buffer("constant", torch.zeros((), dtype=torch.float64))
            feature_dim = sizes.design.layout.width + sizes.design.actions.width
            self.register_buffer("weights", torch.zeros(2, feature_dim, dtype=torch.float64))


@dataclass(frozen=True, kw_only=True)
class GuardedUDRL(Imitation):
    """UDRL on advantages. V is the value of the logged behaviour, and z an action's advantage in its state's own units.

    It fits a = usual(s) + z slope(s), with weight exp(tilt * the episode's rank). In a rollout, z follows the
    surplus of the commanded return over what V(s) makes all but sure, up to `reach`.
    """

    replayable: ClassVar[bool] = True

    name: str = "udrl_guarded"
    learning_rate: Positive = 3e-3  # advantages are mostly noise, on which a higher rate kills units
    weight_decay: NonNegative = 0.1
    budget: Positive = 1.4
    reach: NonNegative = 1.5
    """The most advantage that is ever requested, in deviations of the advantages in that state."""
    tilt: NonNegative = 12.0
    """A step of the best episode is drawn exp(tilt) times as often as one of the worst."""
    discount: Annotated[Fraction, Field(lt=1)] = 0.99
    """The discount of the value."""

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("return",), "bounded": True}

    def design(self, data: Dataset, train: Train) -> PolicySpec:
        return replace(super().design(data, train), delayed=reward_redistribution.fit_reward_model(data) is not None)

    def features(self, command: Tensor, design: PolicySpec) -> Tensor:
        """No network sees the return, which `act` turns into an advantage."""
        return command[:, commands.TIME_LEFT, None]

    def module(self, sizes: Sizes) -> nn.Module:
        return Guard(sizes)

    def fit(self, policy: Policy, data: Dataset) -> None:
        policy.scale_state.fit(data.spread)
        guard = cast(Guard, policy.networks.policy)
        returns = reward_redistribution.compute_discounted_returns(data, self.discount)
        guard.unit.fill_(np.sqrt(np.mean(returns**2)) / 3 or 1)
        if policy.design.delayed and (model := reward_redistribution.fit_reward_model(data)):
            guard.constant.fill_(model.constant)
            guard.weights.copy_(torch.from_numpy(model.weights))

    def step_weights(self, data: Dataset) -> np.ndarray:
        """A rank is the share of steps whose episode is no better, so a few lucky episodes never stand out."""
        _, level = np.unique(data.returns[data.complete], return_inverse=True)
        steps = np.bincount(level, data.lengths[data.complete])
        return expand_to_steps(data, np.exp(self.tilt * (np.cumsum(steps) / steps.sum() - 1))[level])

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        """Beside each of the policy's rows is one drawn evenly, for the value to learn from. Both look ahead."""
        pairs = np.column_stack([rows, rng.integers(len(data), size=len(rows))]).ravel()
        step_count = max(1, round(LOOKAHEAD * data.longest))
        last, rewards, discounts = reward_redistribution.compute_n_step_returns(data, pairs, step_count, self.discount)
        time_left = data.longest - (pairs - data.starts[data.episode_of[pairs]])
        states, next_states = policy.states(data.observations[pairs]), policy.states(data.next_observations(last))
        now = self._build_value_input(states, torch.from_numpy(time_left), policy.design)
        later = self._build_value_input(next_states, torch.from_numpy(time_left + pairs - last - 1), policy.design)
        return {
            "actions": policy.design.actions.encode(data.actions[rows]),
            "states": now.unflatten(0, (-1, 2)),
            "next_states": later.unflatten(0, (-1, 2)),
            "rewards": rewards.reshape(-1, 2) / float(cast(Guard, policy.networks.policy).unit),
            "discounts": discounts.reshape(-1, 2),
        }

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        guard, (weighted, uniform) = cast(Guard, networks.policy), batch["states"].unbind(1)
        with torch.no_grad():
            later = guard.value(batch["next_states"].flatten(0, 1))[:, 0].view(-1, 2)
            weighted_backup, uniform_backup = (batch["rewards"] + batch["discounts"] * later).unbind(1)
            value, log_size = guard.value(weighted).unbind(-1)
            z = ((weighted_backup - value) / log_size.exp()).clamp(-5, 5)
            z = (z - z.mean()) / (z.std(correction=0) + 1e-6)
        value, log_size = guard.value(uniform).unbind(-1)
        error = uniform_backup - value
        sizing = (log_size - (error.detach().abs() + 1e-4).log()).square()
        base_action, slope = guard.actions(weighted[:, 1:]).chunk(2, dim=-1)
        action_loss = networks.head.loss(base_action + z[:, None] * slope, batch["actions"])
        return (action_loss + error.square() + 0.01 * sizing).mean()

    def memory(self, sizes: Sizes) -> int:
        """With a delayed reward, the return that the episode is reckoned to have earned so far."""
        return int(sizes.design.delayed)

    def act(self, networks: Networks, step: Step) -> Tensor:
        guard = cast(Guard, networks.policy)
        desired_return = step.raw_command[:, commands.RETURN, None] - step.memory.sum(-1, keepdim=True)
        value_input = self._build_value_input(step.state, step.raw_command[:, commands.TIME_LEFT], step.policy.design)
        value, log_size = guard.value(value_input).chunk(2, dim=-1)
        assured = value - value.abs() / 2  # a guess at what would still come if the policy gave up now
        z = (GAIN * (desired_return / guard.unit - assured) / log_size.exp()).clamp(LOWEST, self.reach).float()
        base_action, slope = guard.actions(step.state).chunk(2, dim=-1)
        action = networks.head.act(base_action + z * slope, step.temperature)
        if step.policy.design.delayed:
            clipped_action = action if networks.head.actions.discrete else action.clamp(-1, 1)
            values = torch.cat([step.observation.double(), clipped_action.double()], dim=-1)
            reward = reward_redistribution.compute_step_reward(guard.constant, guard.weights, values)
            step.memory = step.memory + reward[:, None].float()
        return action

    def _build_value_input(self, states: Tensor, time_left: Tensor, design: PolicySpec) -> Tensor:
        """What the value depends on: how much discounted time is left, from -1 to 1, and the state."""
        fraction = (1 - self.discount ** time_left.double()) / (1 - self.discount**design.longest)
        return torch.cat([2 * fraction.float()[:, None] - 1, states], dim=-1)
