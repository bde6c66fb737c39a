import functools
import math
from dataclasses import dataclass
from typing import ClassVar, cast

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
from offline_udrl.policies.spec import MAX_STANDARDISED_VALUE, Sizes
from offline_udrl.policies.unet import TemporalUNet


class Planner(nn.Module):
    """A plan holds each coming step's change of the standardised state, in units of the usual change, `pace`."""

    pace: Tensor

    def __init__(self, sizes: Sizes, plan: int, unet: tuple[int, ...]) -> None:
        super().__init__()
        width, context = plan * sizes.state, sizes.state + 1 + sizes.command + 1
        self.denoise = TemporalUNet(sizes.state, context, unet) if unet else MLP(width + context, *sizes.hidden, width)
        self.invert = MLP(2 * sizes.state, *sizes.hidden, sizes.output)
        self.register_buffer("pace", torch.ones(sizes.state))


@dataclass(frozen=True, kw_only=True)
class DecisionDiffuser(UDRL):
    """Decision Diffuser (Ajay et al. 2023): diffuse the coming states given the command, and infer the action.

    At an angle t from 0 to pi / 2, the noisy plan is x = cos(t) plan + sin(t) noise, and the denoiser minimises

    | v(x, s, t, command) - (cos(t) noise - sin(t) plan) |^2

    A second network learns the action from a state and its first change. Each step plans anew, by DDIM.
    """

    replayable: ClassVar[bool] = True
    takes_images: ClassVar[bool] = False  # it plans in the observations themselves

    name: str = "decision_diffuser"
    plan: Width = 4
    """How many coming states are diffused."""
    steps: Width = 5
    """Denoising steps from noise to a plan."""
    guidance: NonNegative = 1.2
    """A weight of 0 ignores the command, and more than 1 exaggerates it."""
    dropout: UnitInterval = 0.25
    """The fraction of examples whose command is hidden."""
    spread: UnitInterval = 0.5
    """The deviation of the noise that a plan starts from."""
    unet: tuple[Width, ...] = ()
    """The widths of a U-Net's levels. With none, the denoiser is an MLP."""

    def module(self, sizes: Sizes) -> nn.Module:
        return Planner(sizes, self.plan, self.unet)

    def fit(self, policy: Policy, data: Dataset) -> None:
        super().fit(policy, data)
        rows = np.random.default_rng(0).integers(len(data), size=50_000)
        changes = _compute_state_changes(policy, data, rows, 1)[:, 0]
        pace = changes.square().mean(0).sqrt().maximum(changes.abs().amax(0) / MAX_STANDARDISED_VALUE)
        cast(Planner, policy.networks.policy).pace.copy_(torch.where(pace > 0, pace, 1))

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        return super().examples(data, rows, policy, rng) | {
            "changes": _compute_state_changes(policy, data, rows, self.plan),
            "noise": rng.standard_normal((len(rows), self.plan * policy.sizes.state), np.float32),
            "angles": rng.random((len(rows), 1), np.float32) * (math.pi / 2),
            "hidden": (rng.random((len(rows), 1)) < self.dropout).astype(np.float32),
            "known": data.has_next_observation(rows),
        }

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        planner, states, noise, angle = cast(Planner, networks.policy), batch["states"], batch["noise"], batch["angles"]
        changes, command = batch["changes"] / planner.pace, masked(batch["commands"], batch["hidden"])
        plan, cos, sin = changes.flatten(1), angle.cos(), angle.sin()
        errors = planner.denoise(cos * plan + sin * noise, states, angle, command) - (cos * noise - sin * plan)
        acting = networks.head.loss(planner.invert(states, changes[:, 0]), batch["actions"])
        return errors.square().mean() + (acting * batch["known"]).mean()

    def act(self, networks: Networks, step: Step) -> Tensor:
        planner, (count, width), turn = cast(Planner, networks.policy), step.state.shape, math.pi / 2 / self.steps
        plan = self.spread * torch.randn(count, self.plan * width)
        for index in range(self.steps, 0, -1):
            velocity = functools.partial(planner.denoise, plan, step.state, torch.full_like(plan[:, :1], index * turn))
            plan = math.cos(turn) * plan - math.sin(turn) * guided(velocity, step.command, self.guidance)
        return networks.head.act(planner.invert(step.state, plan[:, :width]), step.temperature)


def _compute_state_changes(policy: Policy, data: Dataset, rows: np.ndarray, count: int) -> Tensor:
    """(rows, count, width). Past its episode's end, a state no longer changes."""
    steps = np.minimum(rows[:, None] + np.arange(count), data.stops[data.episode_of[rows], None] - 1)
    future_states = policy.states(data.next_observations(steps.ravel())).unflatten(0, steps.shape)
    return future_states.diff(dim=1, prepend=policy.states(data.observations[rows])[:, None])
