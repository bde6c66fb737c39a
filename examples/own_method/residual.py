from dataclasses import dataclass

import torch
from torch import nn

import offline_udrl as udrl


class ResidualMLP(nn.Module):
    def __init__(self, sizes, activation, width=128):
        super().__init__()
        self.first, self.last = nn.Linear(sizes.state + sizes.command, width), nn.Linear(width, sizes.output)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), activation(), nn.Dropout(0.1))

    def forward(self, state, command):
        x = self.first(torch.cat([state, command], dim=1))
        return self.last(x + self.block(x))


@dataclass(frozen=True, kw_only=True)
class Residual(udrl.UDRL):
    activation: type[nn.Module] = nn.GELU

    def module(self, sizes):
        return ResidualMLP(sizes, self.activation)

    def loss(self, networks, batch):
        return super().loss(networks, batch) + 1e-4 * networks.policy.last.weight.square().sum()
