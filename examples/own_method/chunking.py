from dataclasses import dataclass

import numpy as np
import torch

import offline_udrl as udrl


@dataclass(frozen=True, kw_only=True)
class Chunking(udrl.UDRL):
    """Predicts the next `chunk` actions at once, and takes them all before it reads the state again."""

    chunk: int = 4

    def module(self, sizes):
        return udrl.MLP(sizes.state + sizes.command, *sizes.hidden, self.chunk * sizes.output)

    def examples(self, data, rows, policy, rng):
        steps, stops = rows[:, None] + np.arange(self.chunk), data.stops[data.episode_of[rows], None]
        actions = policy.design.actions.encode(data.actions[np.minimum(steps, stops - 1)])
        return super().examples(data, rows, policy, rng) | {"actions": actions, "is_step": steps < stops}

    def loss(self, networks, batch):
        outputs = networks.policy(batch["states"], batch["commands"]).unflatten(1, (self.chunk, -1))
        return (networks.head.loss(outputs, batch["actions"]) * batch["is_step"]).sum() / batch["is_step"].sum()

    def memory(self, sizes):
        return 1 + self.chunk * sizes.output  # the steps taken, and the outputs that are still to use

    def act(self, networks, step):
        step_count, remaining = step.memory[:, :1], step.memory[:, 1:]
        outputs = torch.where(step_count % self.chunk == 0, networks.policy(step.state, step.command), remaining)
        width = outputs.shape[1] // self.chunk
        step.memory = torch.cat([step_count + 1, outputs[:, width:], outputs[:, :width]], dim=1)
        return networks.head.act(outputs[:, :width], step.temperature)
