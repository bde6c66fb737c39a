from dataclasses import dataclass

import torch
from torch import nn

import offline_udrl as udrl


class Velocity(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.action_width = sizes.action
        self.layers = udrl.MLP(sizes.state + sizes.command + sizes.action + 1, *sizes.hidden, sizes.action)

    def forward(self, state, command, point, time):
        return self.layers(torch.cat([state, command, point, time], dim=1))


@dataclass(frozen=True, kw_only=True)
class Flow(udrl.UDRL):
    """UDRL for continuous actions, which it samples by following a learned velocity from noise."""

    steps: int = 8

    def module(self, sizes):
        return Velocity(sizes)

    def loss(self, networks, batch):
        action = batch["actions"]
        noise, time = torch.randn_like(action), torch.rand_like(action[:, :1])
        velocity = networks.policy(batch["states"], batch["commands"], torch.lerp(noise, action, time), time)
        return (velocity - (action - noise)).square().mean()

    def act(self, networks, step):
        count = step.state.shape[0]
        point = torch.randn(count, networks.policy.action_width)
        for index in range(self.steps):
            time = torch.full((count, 1), index / self.steps)
            point = point + networks.policy(step.state, step.command, point, time) / self.steps
        return point
