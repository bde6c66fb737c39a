"""A policy's inputs and outputs as plain data, and the command with which it begins an episode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data import commands
from offline_udrl.data.commands import CommandRule, ReturnStatistics
from offline_udrl.data.spaces import Actions, ObservationSpec

Continuous = Literal["squared", "tanh", "gaussian", "squashed"]
Mixing = Literal["gated", "gated_throughout", "concatenated"]

MAX_STANDARDISED_VALUE = 50.0  # once standardised, no value of the data but an outlier is farther than this from 0


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    """All that a method needs to know of the data and the training settings to build its policy again."""

    layout: ObservationSpec
    actions: Actions
    longest: int  # the time limit that commands are measured against
    hidden: tuple[int, ...] = ()
    frames: int = 1  # how many of each image's latest frames it sees
    continuous: Continuous = "squared"
    inputs: tuple[commands.Input, ...] = ()
    mixing: Mixing = "gated"
    bounded: bool = False  # whether any return may be commanded, so that its default is to ask for all it can get
    delayed: bool = False  # whether the data paid each return only at its episode's end
    masked: bool = False  # whether the observation's `action_mask` says which actions may be taken
    farthest: float | None = MAX_STANDARDISED_VALUE  # a standardised state is clipped to this
    takes_command: bool = True  # False if `act` makes its own `inputs`, so that a rollout has no return to command
    default_return: float | None = None  # the method's own choice of the commanded return
    stages: tuple[tuple[str, "PolicySpec"], ...] = ()  # of the methods that are trained first, by name
    is_stage: bool = False  # whether the networks that only training needs are stored too

    @property
    def follows_returns(self) -> bool:
        return self.takes_command and ("return" in self.inputs or "rate" in self.inputs)

    @property
    def goal_width(self) -> int:
        goal = self.layout.achieved_goal
        return goal.stop - goal.start if "goal" in self.inputs else 0

    def get_command_rule(self, profile: ReturnStatistics) -> CommandRule:
        """Return how the default commanded return is chosen."""
        if not self.follows_returns:
            return "none"
        if self.default_return is not None:
            return "method"
        return "maximum" if self.bounded else "start_state" if profile.start_states else "best_episodes"

    def command(
        self,
        profile: ReturnStatistics,
        desired_return: float | None = None,
        horizon: int | None = None,
        goal: Sequence[float] | None = None,
        first_observation: np.ndarray | None = None,
    ) -> np.ndarray:
        """An episode's first command. The horizon defaults to the data's for that return.

        The return defaults to the headline's: that of the data's best episodes or, if bounded, the most it allows.
        Where the start state decides much of the return, the best episodes are those that start near the flattened
        `first_observation`.
        """
        depends_on_start = first_observation is not None and self.get_command_rule(profile) == "start_state"
        if desired_return is None and depends_on_start:
            assert profile.start_states and first_observation is not None
            desired_return, length = profile.start_states.choose_command(first_observation)
            horizon = length if horizon is None else horizon
        elif desired_return is None and self.default_return is not None:
            desired_return = self.default_return
        elif desired_return is None:
            desired_return = np.inf if self.bounded else profile.headline
        elif np.isnan(desired_return) or (np.isinf(desired_return) and not self.bounded):
            raise UserError(f"desired_return={desired_return} should be a finite number.")
        if horizon is None:
            horizon = self.longest if "goal" in self.inputs else profile.horizon(desired_return)
        goals = None
        if "goal" in self.inputs and goal is not None:
            parts = [part for part in self.layout.parts if part.name == "achieved_goal"] or self.layout.parts
            if len(parts) != 1 or np.size(goal) != math.prod(parts[0].shape):
                raise UserError(f"the goal {goal} does not have the shape of {parts[0].name}, {parts[0].shape}.")
            goals = parts[0].flatten([goal])
        elif "goal" in self.inputs and "desired_goal" not in self.layout.columns:
            raise UserError("this environment gives no desired_goal. Set eval.goal to the observation to reach.")
        return commands.make(np.array([desired_return]), np.array([horizon]), np.array([self.longest]), goals)[0]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The widths from which a method builds its modules."""

    state: int  # with the features of any images
    command: int  # 0 for a method with no command
    output: int  # what the action head takes: logits, a mean, or a mean and a log deviation
    action: int  # of an action as a vector, which is one-hot if the action is discrete
    hidden: tuple[int, ...]  # the setting `train.hidden`
    design: PolicySpec
