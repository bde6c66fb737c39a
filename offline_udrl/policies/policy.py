"""A method's module with its normalisers and its action head: raw observations go in, and actions come out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from offline_udrl.data import commands
from offline_udrl.data.scales import ColumnStatistics
from offline_udrl.policies.head import Head
from offline_udrl.policies.spec import MAX_STANDARDISED_VALUE, PolicySpec, Sizes
from offline_udrl.policies.vision import Shape, Vision


class Standardise(nn.Module):
    """Zero mean and unit variance. A column that was constant in the data reads as 0, whatever it later holds."""

    mean: Tensor
    gain: Tensor

    def __init__(self, width: int, limit: float | None = None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("gain", torch.ones(width, dtype=torch.float64))
        self.limit = limit

    def fit(self, spread: ColumnStatistics) -> None:
        """Set the mean and the inverse scale from the statistics of each column."""
        # The second term keeps a rare value from becoming a huge input.
        scale = np.maximum(spread.deviation, spread.span / MAX_STANDARDISED_VALUE)
        self.mean.copy_(torch.from_numpy(spread.mean))
        self.gain.copy_(torch.from_numpy(np.divide(1, scale, out=np.zeros_like(scale), where=spread.span > 0)))

    def forward(self, x: Tensor) -> Tensor:
        """It computes in the precision of `x`, so that an offset comes off before float32 could round the rest away."""
        x = (x - self.mean.to(x.dtype)).mul_(self.gain.to(x.dtype)).float()
        return x.clamp_(-self.limit, self.limit) if self.limit else x


class Networks(nn.ModuleDict):
    """A method's modules, by name. `policy` is the one that `Method.module` built, and `vision` reads any images."""

    policy: nn.Module
    head: Head
    stages: Mapping[str, "Networks"]  # the frozen networks of each method that `build_stages` returned
    phase = 0  # in training, which update of the method's `cycle` this is
    progress = torch.ones(())  # the fraction of the updates that is done


@dataclass
class Step:
    """What `Method.act` is told about one step of several episodes. Each tensor has a row for each episode."""

    state: Tensor  # standardised
    command: Tensor  # standardised
    memory: Tensor  # zeros at an episode's start. Assign to it, and it comes back at the next step
    temperature: float  # 0 asks for the likeliest action, and 1 for a sample
    raw_command: Tensor  # float64, with the columns of `data.commands`
    policy: "Policy"
    observation: Tensor  # flat, and as the environment gave it, without its images


class Acting(Protocol):
    """The part of a method that a stored policy needs."""

    def module(self, sizes: Sizes) -> nn.Module: ...
    def encoder(self, shape: Shape) -> nn.Module: ...
    def other_networks(self, sizes: Sizes, policy: nn.Module) -> dict[str, nn.Module]: ...
    def build_stages(self) -> Mapping[str, "Acting"]: ...
    def features(self, command: Tensor, design: PolicySpec) -> Tensor: ...
    def memory(self, sizes: Sizes) -> int: ...
    def act(self, networks: Networks, step: Step) -> Tensor: ...


class Policy(nn.Module):
    """The module of `method` between the normalisers and the action head that `design` describes.

    Attributes:
        stages: The frozen `Policy` of each stage, by name, if the method has stages.
    """

    def __init__(self, method: Acting, design: PolicySpec) -> None:
        super().__init__()
        self.method, self.design = method, design
        head, space = Head(design.actions, design.continuous), design.actions
        vision = Vision(design, method.encoder) if design.layout.images else None
        self.sizes = Sizes(
            state=design.layout.width + (vision.width if vision else 0),
            command=method.features(self.create_example_commands(1), design).shape[1],
            output=head.width,
            action=sum(space.sizes) or space.width,
            hidden=design.hidden,
            design=design,
        )
        self._method_memory = method.memory(self.sizes)
        self.memory = self._method_memory + (vision.memory if vision else 0)
        self.scale_state = Standardise(design.layout.width, design.farthest)
        self.scale_command = Standardise(self.sizes.command)
        module = method.module(self.sizes)
        if not isinstance(module, nn.Module):
            raise TypeError(f"`module` returned {module!r}. It must return an instance of torch.nn.Module.")
        self.networks = Networks({"policy": module, "head": head} | ({"vision": vision} if vision else {}))
        if design.is_stage:
            self.networks.update(method.other_networks(self.sizes, module))
        if design.stages:
            methods = method.build_stages()
            policies = {name: Policy(methods[name], stage_design) for name, stage_design in design.stages}
            self.stages = nn.ModuleDict(policies).requires_grad_(False).eval()
            self.networks["stages"] = nn.ModuleDict({name: policy.networks for name, policy in policies.items()})

    @property
    def vision(self) -> Vision | None:
        return cast(Vision, self.networks["vision"]) if self.design.layout.images else None

    def create_example_commands(self, count: int) -> Tensor:
        """Return `count` raw commands of the right shape, for a trial call."""
        return torch.ones(count, commands.GOAL.start + self.design.goal_width, dtype=torch.float64)

    def states(self, observations: np.ndarray | Tensor) -> Tensor:
        """A dataset's observations, standardised. The numbers of any frames stay, to be looked up at each update."""
        observations, width = torch.as_tensor(observations), self.design.layout.width
        if not self.design.layout.images:
            return self.scale_state(observations)
        return torch.cat([self.scale_state(observations[..., :width]), observations[..., width:].float()], dim=-1)

    def commands(self, raw: np.ndarray | Tensor) -> Tensor:
        """Commands as the module sees them."""
        return self.scale_command(self.method.features(torch.as_tensor(raw), self.design))

    def forward(
        self, observations: Tensor, command: Tensor, memory: Tensor, temperature: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """One step of n episodes: the actions, (n, columns), in the environment's units, and the next memory."""
        if vision := self.vision:
            observations, pixels = observations.split([self.design.layout.width, self.design.layout.pixels], dim=1)
            memory, frame_memory = memory.split([self._method_memory, vision.memory], dim=1)
            features, frame_memory = vision(pixels, frame_memory)
        state = torch.cat([self.scale_state(observations), features], 1) if vision else self.scale_state(observations)
        step = Step(state, self.commands(command), memory, temperature, command, self, observations)
        if self.design.masked:
            self.networks.head.allowed = observations[:, self.design.layout.columns["action_mask"]] > 0
        actions, space = self.method.act(self.networks, step), self.design.actions
        self.networks.head.allowed = None
        if space.discrete and actions.ndim == 1:
            actions = actions[:, None]
        for name, tensor, width in (("actions", actions, space.width), ("a memory", step.memory, self._method_memory)):
            if tensor.shape != (expected := (observations.shape[0], width)):
                raise ValueError(f"`act` gave {name} of shape {tuple(tensor.shape)}, not {expected}.")
        return space.decode(actions.float()), torch.cat([step.memory, frame_memory], dim=1) if vision else step.memory
