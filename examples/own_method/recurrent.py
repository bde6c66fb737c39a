from dataclasses import dataclass

import torch
from torch import nn

import offline_udrl as udrl


class GRU(nn.Module):
    def __init__(self, sizes, width=64):
        super().__init__()
        self.gru = nn.GRU(sizes.state + sizes.command + sizes.action, width, batch_first=True)
        self.last = nn.Linear(width, sizes.output)

    def forward(self, state, command, previous_action, time):
        return self.last(self.gru(torch.cat([state, command, previous_action], dim=-1))[0])


@dataclass(frozen=True, kw_only=True)
class Recurrent(udrl.Windowed):
    """A GRU that reads the last few steps, each with its return-to-go."""

    context: int = 8
    batch_size: int = 64

    def conditioning(self):
        return {"inputs": ("return",)}

    def module(self, sizes):
        return GRU(sizes)
