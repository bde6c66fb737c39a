"""How a guarded policy of format 1 acts. It projects its command onto what the data showed could be met."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from offline_udrl.data.commands import HORIZON, RETURN, TIME_LEFT
from offline_udrl.methods.imitation import Imitation
from offline_udrl.policies.networks import MLP, Conditioned
from offline_udrl.policies.policy import Networks, Standardise, Step
from offline_udrl.policies.spec import PolicySpec, Sizes

PACE, SHARE = 0, 1  # the first columns of `features`
SLACK = 0.02  # of the time limit. It is added to a divisor in steps, so that a ratio stays bounded at an episode's end
GATE_HEIGHT = 2.0  # a half-open gate leaves its layer's scale as it is


class Projection(NamedTuple):
    """For n episodes. `excess` and `room` are (n, 1), in deviations of the data's pace."""

    command: Tensor
    excess: Tensor  # how far the asked pace lay above the highest reachable or, if negative, below the lowest
    room: Tensor  # how far the highest lies above the mean


class Guard(Conditioned):
    """`reach` gives the low, mean and high pace from a state, and `timing` the range of horizons for a pace.

    The second half of `probe` is a slope that points towards the actions after which things went better.
    """

    extremes: Tensor  # the data's lowest pace, highest pace and highest return

    def __init__(self, sizes: Sizes, hidden: tuple[int, ...]) -> None:
        super().__init__(sizes)
        self.longest = sizes.design.longest
        self.reach = MLP(sizes.state + 1, *hidden, 3)
        self.probe = nn.Linear(sizes.hidden[0], 2 * sizes.output)
        self.timing = MLP(sizes.state + 2, *hidden, 2)
        self.register_buffer("extremes", torch.zeros(3))

    def outputs(self, state: Tensor, command: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's outputs, and the slope."""
        x = self.layers[0](state).relu()
        slope = self.probe(x).chunk(2, dim=-1)[1]
        for layer, gate in zip(self.layers[1:], self.gates, strict=True):
            x = layer(x.relu() * gate(command).sigmoid() * GATE_HEIGHT)
        return x, slope

    def _build_value_input(self, state: Tensor, time_left: Tensor) -> Tensor:
        return torch.cat([state, (4 * time_left / self.longest - 2)[:, None]], dim=-1)

    def project(self, state: Tensor, command: Tensor, scaling: Standardise) -> Projection:
        """The return is brought within reach first. The horizon then moves as little as that return allows."""
        time_left = command[:, TIME_LEFT]
        divisor, situation = time_left + SLACK * self.longest, self._build_value_input(state, time_left.float())
        mean, gain = scaling.mean, scaling.gain
        scale = torch.where(gain > 0, 1 / gain, 0)
        lowest_pace, highest_pace, highest_return = self.extremes.double().unbind()

        reach = self.reach(situation)
        worst, _, best = (reach.double() * scale[PACE] + mean[PACE]).unbind(-1)
        best = best.minimum(highest_pace).minimum(highest_return / divisor)
        commanded_pace = (command[:, RETURN] / divisor).clamp(-1e30, 1e30)
        pace = commanded_pace.minimum(best).maximum(lowest_pace)
        shares = self.timing(torch.cat([situation, ((pace - mean[PACE]) * gain[PACE]).float()[:, None]], dim=-1))
        low, high = (shares.double() * scale[SHARE] + mean[SHARE]).unbind(-1)

        horizon = command[:, HORIZON].maximum(low * time_left).minimum(high * time_left).clamp(min=1).minimum(time_left)
        projected = torch.cat([torch.stack([pace * divisor, horizon], dim=-1), command[:, TIME_LEFT:]], dim=-1)
        excess = (commanded_pace - commanded_pace.maximum(worst).minimum(best)) * gain[PACE]
        return Projection(projected, excess[:, None].float(), (reach[:, 2:] - reach[:, 1:2]).clamp(min=0))


@dataclass(frozen=True, kw_only=True)
class LegacyGuardedUDRL(Imitation):
    steering: float
    braking: float
    guard_hidden: tuple[int, ...]

    def features(self, command: Tensor, design: PolicySpec) -> Tensor:
        """Pace and share are the return and the horizon over the time left."""
        desired, horizon, time_left = command[:, RETURN], command[:, HORIZON], command[:, TIME_LEFT]
        slack = SLACK * design.longest
        return torch.stack(
            [desired / (time_left + slack), horizon / time_left, desired / (horizon + slack), horizon.log()], -1
        )

    def module(self, sizes: Sizes) -> nn.Module:
        return Guard(sizes, self.guard_hidden)

    def act(self, networks: Networks, step: Step) -> Tensor:
        """Asked for too much, it leans along the slope. Asked for too little, its outputs fade to zero."""
        guard = cast(Guard, networks.policy)
        if not step.policy.design.bounded:
            return networks.head.act(guard.outputs(step.state, step.command)[0], step.temperature)
        command, excess, room = guard.project(step.state, step.raw_command, step.policy.scale_command)
        outputs, slope = guard.outputs(step.state, step.policy.commands(command))
        lean = slope * room * (excess > 0)
        lean = lean * (self.steering / (lean.square().mean(-1, keepdim=True).sqrt() + 1e-9)).clamp(max=1)
        return networks.head.act((outputs + lean) * (1 + self.braking * excess).clamp(0, 1), step.temperature)
