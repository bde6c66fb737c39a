"""Does Muon, weight averaging or LayerNorm let UDRL do with fewer updates? python benchmarks/fewer_updates.py OUT"""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import offline_udrl as udrl


class _MuonAndAdam(torch.optim.AdamW):
    """Muon steps the matrix between the two hidden layers, at a size of step that matches Adam's."""

    def __init__(self, policy: Any, rate: float) -> None:
        hidden = policy.layers[1].weight
        super().__init__(
            [tensor for tensor in policy.parameters() if tensor is not hidden], rate, weight_decay=0, fused=True
        )
        self.muon = torch.optim.Muon([hidden], rate, weight_decay=0, adjust_lr_fn="match_rms_adamw")

    def step(self, closure: Any = None) -> None:
        self.muon.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.muon.step()
        self.muon.zero_grad()
        super().step()


@dataclass(frozen=True, kw_only=True)
class Muon(udrl.UDRL):
    def optimiser(self, networks: Any) -> torch.optim.Optimizer:
        return _MuonAndAdam(networks.policy, self.learning_rate)


class _WithAverage(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.live, self.average = module, copy.deepcopy(module).requires_grad_(False)

    def forward(self, state: Tensor, command: Tensor) -> Tensor:
        return (self.live if self.training else self.average)(state, command)


@dataclass(frozen=True, kw_only=True)
class Averaged(udrl.UDRL):
    """The learning rate stays at its peak, and a moving average of the weights acts."""

    def module(self, sizes: Any) -> nn.Module:
        return _WithAverage(super().module(sizes))

    def schedule(self, network: str, progress: float) -> float:
        return min(1.0, progress / self.warmup)

    def after_update(self, networks: Any) -> None:
        for average, live in zip(networks.policy.average.parameters(), networks.policy.live.parameters(), strict=True):
            average.lerp_(live, 0.01)


@dataclass(frozen=True, kw_only=True)
class Normalised(udrl.UDRL):
    def module(self, sizes: Any) -> nn.Module:
        module: Any = super().module(sizes)
        for index, width in enumerate(sizes.hidden):
            module.layers[index] = nn.Sequential(module.layers[index], nn.LayerNorm(width))
        return module


if __name__ == "__main__":
    names = ("hopper-medium", "hopper-replay", "walker2d-replay", "halfcheetah-replay")
    results = udrl.compare(
        [f"sac-{name}" for name in names],
        [cls(budget=0.25) for cls in (udrl.UDRL, Muon, Averaged, Normalised)],
        seeds=3,
        evaluation=udrl.Eval(sweep=False, tune_episodes=0),
        style=udrl.Style(timings=True),
        out=sys.argv[1],
    )
    print(results)
