"""What the supervised methods share."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from offline_udrl.core.validation import NonNegative, Positive, UnitInterval
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.base import Batch, Losses, Method
from offline_udrl.policies.policy import Networks, Policy

_WEIGHTS = ("episode_weights", "step_weights")


@dataclass(frozen=True, kw_only=True)
class Imitation(Method):
    """The likelihood of the logged action, under a sampling weight and a conditioning. As it stands, it is BC.

    The learning rate rises linearly over the first `warmup` share of the updates, and decays as a cosine.
    """

    replayable: ClassVar[bool] = True

    learning_rate: Positive = 8e-3
    weight_decay: NonNegative = 0.1
    warmup: UnitInterval = 0.05
    sees_goal: bool = True  # whether the state includes a goal environment's `desired_goal`

    def loss(self, networks: Networks, batch: Batch) -> Losses:
        outputs = networks.policy(batch["states"], batch["commands"])
        return networks.head.loss(outputs, batch["actions"]).mean()

    def count_default_updates(self, data: Dataset) -> int:
        """Return one update for every 100 numbers in the observations, from 4,000 to 25,000. Images get 10,000."""
        value_count = data.full_step_count * data.info.layout.width
        return 10_000 if data.frames else int(np.clip(round(value_count / 100, -3), 4000, 25_000))

    def schedule(self, network: str, progress: float) -> float:
        return super().schedule(network, progress) * (min(1.0, progress / self.warmup) if self.warmup else 1.0)

    def episode_weights(self, returns: np.ndarray) -> np.ndarray:
        """Say how often a step of each complete episode is drawn.

        Args:
            returns: The return of each complete episode.

        Returns:
            A non-negative weight for each of `returns`.
        """
        return np.ones(len(returns))

    def step_weights(self, data: Dataset) -> np.ndarray:
        return expand_to_steps(data, self.episode_weights(data.returns[data.complete]))

    def needs_rewards(self) -> bool:
        ranks = any(getattr(type(self), name) is not getattr(Imitation, name) for name in _WEIGHTS)
        return ranks or bool({"return", "rate"} & set(self.conditioning().get("inputs", ())))

    def fit(self, policy: Policy, data: Dataset) -> None:
        super().fit(policy, data)
        if not self.sees_goal and (goal := data.info.layout.columns.get("desired_goal")):
            policy.scale_state.gain[goal] = 0


def expand_to_steps(data: Dataset, weights: np.ndarray) -> np.ndarray:
    """Repeat the `weights` of the complete episodes for their steps. A cut episode gets the lowest weight."""
    all_weights = np.full(len(data.lengths), np.min(weights), np.float64)
    all_weights[data.complete] = weights
    return np.repeat(all_weights, data.lengths)
