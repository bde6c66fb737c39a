"""A U-Net of convolutions over time, as Decision Diffuser's paper has."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def _build_convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(inputs, outputs, 5, padding=2), nn.GroupNorm(math.gcd(8, outputs), outputs), nn.Mish()
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, context: int) -> None:
        super().__init__()
        self.first, self.second = _build_convolution(inputs, outputs), _build_convolution(outputs, outputs)
        self.shift, self.skip = nn.Linear(context, outputs), nn.Conv1d(inputs, outputs, 1)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.second(self.first(x) + self.shift(context)[..., None]) + self.skip(x)


class TemporalUNet(nn.Module):
    """It maps a flattened sequence, (batch, steps * columns), and any vectors of context to another such sequence."""

    def __init__(self, columns: int, context: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.columns, first = columns, widths[0]
        self.embed = nn.Sequential(nn.Linear(context, 4 * first), nn.Mish(), nn.Linear(4 * first, first), nn.Mish())

        def build_pair(inputs: int, outputs: int) -> nn.ModuleList:
            return nn.ModuleList([_Block(inputs, outputs, first), _Block(outputs, outputs, first)])

        self.down = nn.ModuleList(build_pair(a, b) for a, b in itertools.pairwise((columns, *widths)))
        self.up = nn.ModuleList(build_pair(a + b, b) for a, b in itertools.pairwise((widths[-1], *widths[::-1])))
        self.out = nn.Conv1d(first, columns, 1)

    def forward(self, sequence: Tensor, *vectors: Tensor) -> Tensor:
        x, context, skips = sequence.unflatten(1, (-1, self.columns)).mT, self.embed(torch.cat(vectors, dim=-1)), []
        for level, blocks in enumerate(self.down):
            x = _apply_blocks(blocks, x[..., ::2] if level else x, context)
            skips.append(x)
        for blocks, skip in zip(self.up, skips[::-1], strict=True):
            x = _apply_blocks(blocks, torch.cat([functional.interpolate(x, skip.shape[-1]), skip], dim=1), context)
        return self.out(x).mT.flatten(1)


def _apply_blocks(blocks: nn.Module, x: Tensor, context: Tensor) -> Tensor:
    for block in blocks.children():
        x = block(x, context)
    return x
