from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch

from offline_udrl.core.validation import Fraction, NonNegative, Positive
from offline_udrl.data import commands
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.base import Batch, Examples, Losses, Method
from offline_udrl.methods.expectile_critic import ExpectileCritic
from offline_udrl.methods.rwr import RWR
from offline_udrl.methods.value_based import Critics
from offline_udrl.policies.policy import Networks, Policy

FULL_SURPLUS = 0.25  # of the data's range of returns: this far past the best episode, the critic has its full weight


@dataclass(frozen=True, kw_only=True)
class UDRLQ(RWR):
    """UDRL that maximises a learned value when it is commanded more than its data shows, after QCS and Q-align.

    The command is the return of the whole episode. Half of each batch is labelled in hindsight, and is only cloned.
    The other half comes from the better episodes, as in RWR, with a command past the best episode, and minimises

        action error  -  q_weight * surplus * Q(s, pi(s)) * mean action error / mean |Q(s, a) - Q(s, pi(s))|

    The two means are over the first half. They measure the step along the critic's gradient in units of the data's own
    action noise, whatever the scale of its rewards.
    """

    replayable: ClassVar[bool] = True
    takes_images: ClassVar[bool] = False

    name: str = "udrl_q"
    q_weight: NonNegative = 0.3
    """How far the policy follows the critic's gradient. 0 clones the better episodes."""
    expectile: Fraction = 0.7
    """The critic's expectile."""
    critic_budget: Positive = 1.0
    """A factor on the critic's default updates."""

    def build_stages(self) -> dict[str, Method]:
        return {"critic": ExpectileCritic(expectile=self.expectile, budget=2 * self.critic_budget)}

    def loss(self, networks: Networks, batch: Batch) -> Losses:
        critics, head = cast(Critics, networks.stages["critic"]["critics"]), networks.head
        states, actions = batch["states"].flatten(0, 1), batch["actions"].flatten(0, 1)
        outputs = networks.policy(states, batch["commands"].flatten(0, 1))
        raised_error, hindsight_error = head.loss(outputs, actions).view(-1, 2).mean(0)
        raised_actions, hindsight_actions = head.expect(outputs).unflatten(0, (-1, 2)).unbind(1)
        with torch.no_grad():  # a quarter of the rows is enough for a scale
            count = -(-len(raised_actions) // 4)
            logged_values = critics(batch["states"][:count, 1], batch["actions"][:count, 1])
            differences = logged_values - critics.evaluate(batch["states"][:count, 1], hindsight_actions[:count])
            scale = hindsight_error.abs() / differences.abs().mean().clamp(min=1e-6)
        values = critics.evaluate(batch["states"][:, 0], raised_actions).amin(0)
        loss = raised_error + hindsight_error - self.q_weight * scale * (batch["surplus"] * values).mean()
        return {"loss": loss, "action_error": hindsight_error, "q": values.mean()}

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        """Each of `rows` gets a raised command, and is paired with a row that is drawn evenly."""
        statistics, pairs = ReturnStatistics.of(data), np.column_stack([rows, rng.integers(len(data), size=len(rows))])
        surplus = rng.random(len(rows)) ** 2  # of the range of returns, and mostly near the data
        returns = data.returns[data.episode_of[pairs]]
        returns[:, 0] = statistics.returns.max() + surplus * statistics.span
        limits = np.full(pairs.size, data.longest)
        return {
            "states": policy.states(data.observations[pairs]),
            "actions": policy.design.actions.encode(data.actions[pairs]),
            "commands": policy.commands(commands.make(returns.ravel(), limits, limits)).unflatten(0, (-1, 2)),
            "surplus": np.minimum(surplus / FULL_SURPLUS, 1),
        }

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("rate",), "continuous": "tanh"}

    def sample_features(self, policy: Policy, data: Dataset) -> np.ndarray:
        statistics = ReturnStatistics.of(data)
        return (statistics.returns.min() + np.linspace(0, statistics.span)[:, None]) / data.longest

    def choose_default_return(self, data: Dataset) -> float:
        statistics = ReturnStatistics.of(data)
        return float(statistics.returns.max()) + 2 * FULL_SURPLUS * statistics.span
