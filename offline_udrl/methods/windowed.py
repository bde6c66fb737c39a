"""What the methods that look back over an episode's last steps share."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from offline_udrl.core.validation import Count
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.base import Batch, Examples, Method
from offline_udrl.methods.imitation import Imitation
from offline_udrl.policies.policy import Networks, Policy, Step
from offline_udrl.policies.spec import Sizes


@dataclass(frozen=True, kw_only=True)
class Windowed(Imitation):
    """Imitation by a module that sees up to `context` steps, oldest first, and gives an output for each.

    It is called as `module(state, command, previous_action, time)`. The first three are (batch, context, n), and
    `time` is (batch, context) of whole numbers. A short window is padded at its end, so no output may look ahead.
    """

    replayable: ClassVar[bool] = True

    context: Annotated[Count, Field(le=1024)] = 20

    def module(self, sizes: Sizes) -> nn.Module:
        raise NotImplementedError("a subclass of Windowed must define `module`.")

    def loss(self, networks: Networks, batch: Batch) -> Tensor:
        previous = _shift_actions(networks, batch["actions"])
        outputs = networks.policy(batch["states"], batch["commands"], previous, batch["times"])
        return (networks.head.loss(outputs, batch["actions"]) * batch["real"]).sum() / batch["real"].sum()

    def count_default_updates(self, data: Dataset) -> int:
        """Each example has `context` steps, so far fewer updates cover the data than `Imitation` needs."""
        return Method.count_default_updates(self, data)

    def examples(self, data: Dataset, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Examples:
        """A window begins at each row. Past the episode's end it repeats the last step, which `real` masks."""
        episodes = data.episode_of[rows, None]
        steps = rows[:, None] + np.arange(self.context)
        window = np.minimum(steps, data.stops[episodes] - 1)
        flat = super().examples(data, window.ravel(), policy, rng)
        windows = {name: array.reshape(*window.shape, *array.shape[1:]) for name, array in flat.items()}
        return windows | {"times": window - data.starts[episodes], "real": steps == window}

    def memory(self, sizes: Sizes) -> int:
        """The number of steps taken, then the state, command and action of each step in the window."""
        return 1 + self.context * (sizes.state + sizes.command + sizes.design.actions.width)

    def act(self, networks: Networks, step: Step) -> Tensor:
        design, positions = step.policy.design, torch.arange(self.context)
        step_count, window = step.memory[:, :1], step.memory[:, 1:].unflatten(1, (self.context, -1))
        window = torch.where(step_count[..., None] >= self.context, window.roll(-1, 1), window)
        newest = step_count.long().clamp(max=self.context - 1)
        times = (step_count.long() - newest + positions).clamp(max=design.longest - 1)

        def insert_newest(action: Tensor) -> Tensor:
            row = torch.cat([step.state, step.command, action], dim=-1)
            return torch.where((positions == newest)[..., None], row[:, None], window)

        widths = [step.state.shape[1], step.command.shape[1], design.actions.width]
        states, commands, actions = insert_newest(window[:, 0, -widths[-1] :]).split(widths, dim=-1)
        outputs = self.output_at(networks.policy, (states, commands, _shift_actions(networks, actions), times), newest)
        action = networks.head.act(outputs, step.temperature)
        clipped_action = action if design.actions.discrete else action.clamp(-1, 1)
        step.memory = torch.cat([step_count + 1, insert_newest(clipped_action).flatten(1)], dim=-1)
        return action

    def output_at(self, module: nn.Module, window: tuple[Tensor, ...], position: Tensor) -> Tensor:
        """The module's output at one `position`, (batch, 1), of each window."""
        outputs = module(*window)
        return outputs.gather(1, position[..., None].expand(-1, 1, outputs.shape[-1]))[:, 0]


def _shift_actions(networks: Networks, actions: Tensor) -> Tensor:
    """Each step gets the action before it as a vector, and a window's first step gets zeros."""
    return functional.pad(networks.head.vector(actions), (0, 0, 1, 0))[:, :-1]
