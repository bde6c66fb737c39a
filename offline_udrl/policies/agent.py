"""A trained policy at work: in batched rollouts, or one step at a time in a user's own loop."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from offline_udrl.core.errors import UserError
from offline_udrl.data import commands
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.spaces import ObservationField, ObservationSpec
from offline_udrl.policies.policy import Policy
from offline_udrl.policies.randomness import RowByRow, is_stochastic, seed_global_generators

# BLAS libraries switch to other kernels for matrices with few rows. Rounding the number of rows up gives an episode
# the same bits, however many are computed beside it.
ROW_MULTIPLE = 16

Rngs = Sequence[np.random.Generator]


class Agent:
    """Call `reset` at the start of each episode, then `act` with each observation and the reward that came with it."""

    def __init__(
        self, policy: Policy, profile: ReturnStatistics, *, greedy: bool = True, temperature: float = 1.0
    ) -> None:
        self.policy, self.design, self.profile, self.memory = policy, policy.design, profile, policy.memory
        self.temperature = 0.0 if greedy else temperature
        self._episode: tuple[np.ndarray, np.ndarray, Rngs] | None = None
        self._is_first_step = True

        # Trial steps show whether the policy draws random numbers and, if so, whether it draws them row by row.
        self.samples = is_stochastic(functools.partial(self._run_trial_step, 2, []))
        self._batched = not self.samples or not any(
            is_stochastic(functools.partial(self._run_trial_step, rows, [np.random.default_rng(0)])) for rows in (2, 3)
        )
        if not (greedy or self.samples):
            raise UserError("sampling continuous actions needs a policy trained with train.gaussian=true.")

    def _run_trial_step(self, rows: int, rngs: Rngs) -> None:
        states, command = self.policy.scale_state.mean.repeat(rows, 1), self.policy.create_example_commands(rows)
        states = torch.nn.functional.pad(states, (0, self.design.layout.pixels))
        self._forward(states.numpy(), command.numpy(), np.zeros((rows, self.memory), np.float32), rngs=rngs)

    def check_fits(self, env: gym.Env[Any, Any]) -> None:
        """Raise `UserError` unless `env` has the spaces that the policy was trained for."""

        def list_leaves(layout: ObservationSpec) -> set[ObservationField]:
            return {*layout.parts, *(ObservationField(image.key, image.shape) for image in layout.images)}

        design, live = self.design, ObservationSpec.of(env.observation_space)
        has_action_shape = env.action_space.shape in (design.actions.shape, None)
        if not (has_action_shape and list_leaves(design.layout) <= list_leaves(live)):
            raise UserError(
                f"the policy takes {design.layout} and gives {design.actions}, but the environment has {live} and "
                f"{env.action_space}. Use the environment that it was trained for."
            )

    def command(
        self, desired_return: float | None = None, horizon: int | None = None, goal: Sequence[float] | None = None
    ) -> np.ndarray:
        """Return an episode's first raw command. The arguments are those of `reset`."""
        return self.design.command(self.profile, desired_return, horizon, goal)

    def act_all(self, observations: Sequence[Any], command: np.ndarray, memory: np.ndarray, rngs: Rngs) -> list[Any]:
        """Return an action for each of `observations`, under its row of `command`, and update `memory` in place."""
        return self._compute_actions(self.design.layout.flatten_with_pixels(observations), command, memory, rngs)

    def _compute_actions(self, states: np.ndarray, command: np.ndarray, memory: np.ndarray, rngs: Rngs) -> list[Any]:
        design, count = self.design, len(states)
        if design.goal_width and command.shape[1] == commands.GOAL.start:
            command = np.hstack([command, states[:, design.layout.columns["desired_goal"]]])
        if self._batched:
            # A policy with a long memory costs too much for each row to be given any that are only padding.
            rows = np.arange(count if self.memory > ROW_MULTIPLE else count + -count % ROW_MULTIPLE)
            padded = (array.take(rows, axis=0, mode="wrap") for array in (states, command, memory))
            actions, next_memory = self._forward(*padded, rngs=rngs if self.samples else [])
            actions, memory[:] = actions[:count], next_memory[:count]
        else:
            actions = np.empty((count, design.actions.width), np.float32)
            for row, rng in enumerate(rngs):
                with seed_global_generators(int(rng.integers(2**63))):
                    row_inputs = (array[[row]] for array in (states, command, memory))
                    actions[[row]], memory[[row]] = self._forward(*row_inputs, rngs=[])
        if np.isnan(actions).any():
            raise FloatingPointError("the policy gave an action that is NaN.")
        return design.actions.unbatch(actions)

    def _forward(self, *arrays: Any, rngs: Rngs = ()) -> tuple[np.ndarray, np.ndarray]:
        with torch.no_grad(), RowByRow(rngs, len(arrays[0])) if rngs else contextlib.nullcontext():
            actions, memory = self.policy(*map(torch.from_numpy, arrays), self.temperature)
        return actions.numpy(), memory.numpy()

    def reset(
        self,
        desired_return: float | None = None,
        horizon: int | None = None,
        *,
        goal: Sequence[float] | None = None,
        seed: int | None = None,
    ) -> None:
        """Begin an episode.

        Args:
            desired_return: The commanded return. The default is the headline's.
            horizon: The steps in which to collect it. The default is the data's for that return.
            goal: The observation to reach, for a goal method in an environment that gives none.
            seed: The seed of sampled actions.
        """
        self._choose_command = functools.partial(self.design.command, self.profile, desired_return, horizon, goal)
        memory = np.zeros((1, self.memory), np.float32)
        self._episode = self._choose_command()[None], memory, [np.random.default_rng(seed)]
        self._is_first_step = True

    def act(self, observation: Any, reward: float | None = None) -> Any:
        """Choose the next action.

        Args:
            observation: One observation, as the environment gives it.
            reward: The reward of the previous step. It is ignored on the first.

        Returns:
            An action for `env.step`.
        """
        if self._episode is None:
            self.reset()
        assert self._episode
        layout = self.design.layout
        try:
            states = layout.flatten_with_pixels([observation])
        except (ValueError, TypeError, KeyError, IndexError) as error:
            shapes = {leaf.name: leaf.shape for group in (layout.parts, layout.images) for leaf in group}
            raise UserError(f"this policy takes one observation of {shapes}, without env.reset()'s info.") from error
        if not (np.isfinite(states).all() and np.isfinite(reward or 0.0)):
            raise UserError("the observation or the reward is NaN or infinite.")
        if self._is_first_step:
            self._episode[0][:] = self._choose_command(states[0, : layout.width])
        else:
            if reward is None and "return" in self.design.inputs and self.design.takes_command:
                raise UserError("this policy counts its command down: call act(observation, reward), or reset().")
            commands.advance(self._episode[0], np.array([reward or 0.0]))
        self._is_first_step = False
        return self._compute_actions(states, *self._episode)[0]
