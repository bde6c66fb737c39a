"""The networks that most methods use."""

import itertools

import torch
from torch import Tensor, nn

from offline_udrl.policies.spec import Sizes


class MLP(nn.Sequential):
    """Linear layers through the given widths, with a ReLU between each two. Several inputs are joined side by side.

    With `layer_norm`, a LayerNorm follows each ReLU. It has no scale or bias, which the next layer would absorb.
    """

    def __init__(self, *widths: int, layer_norm: bool = False) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(widths):
            if layers:
                layers += [nn.ReLU(inplace=True), *[nn.LayerNorm(inputs, elementwise_affine=False)] * layer_norm]
            layers.append(nn.Linear(inputs, outputs))
        super().__init__(*layers)

    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(torch.cat(inputs, dim=-1) if len(inputs) > 1 else inputs[0])


class Conditioned(nn.Module):
    """An MLP of the state and the command. A gate multiplies a layer by a sigmoid of the command.

    Srivastava et al. (2019) gate the first layer. With no gates, the command is concatenated to the state.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        gated = {"gated": 1, "gated_throughout": len(sizes.hidden), "concatenated": 0}[sizes.design.mixing]
        self.gates = nn.ModuleList(nn.Linear(sizes.command, width) for width in sizes.hidden[:gated] if sizes.command)
        widths = (sizes.state + (0 if self.gates else sizes.command), *sizes.hidden, sizes.output)
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in itertools.pairwise(widths))

    def forward(self, state: Tensor, command: Tensor) -> Tensor:
        if command.shape[-1] and not self.gates:
            state = torch.cat([state, command], dim=-1)
        *hidden, last = self.layers
        for layer, gate in itertools.zip_longest(hidden, self.gates):
            state = layer(state).relu_()
            if gate is not None:
                state = state * gate(command).sigmoid_()
        return last(state)
