"""Finite MDPs and their command extension."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from offline_udrl.core.errors import UserError

MAX_ENTRIES = 2 * 10**8  # of the largest array that the recursion needs


@dataclass(frozen=True, eq=False)
class CommandMDP:
    """States (s, h, g): reach a state whose goal is g in exactly h steps."""

    transitions: np.ndarray  # (S, A, S)
    goal_of: np.ndarray  # (S,) the goal map
    initial: np.ndarray  # (N, G, S) the distribution of the first (h, g, s)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of a policy."""
        horizons, goals, states = self.initial.shape
        return horizons, goals, states, self.transitions.shape[1]

    @cached_property
    def hits(self) -> np.ndarray:
        """(S, G): 1 where the state meets the goal."""
        return np.eye(self.initial.shape[1])[self.goal_of]


def extend(
    transitions: ArrayLike,
    start: ArrayLike,
    horizon: int,
    *,
    goal_of: ArrayLike | None = None,
    goals: Sequence[int] | None = None,
    commands: ArrayLike | None = None,
) -> CommandMDP:
    """The command extension of `transitions` (S, A, S) with the start distribution `start` (S,).

    Each state is its own goal unless `goal_of` says otherwise. The first command is uniform over the horizons 1 to
    `horizon` and over `goals` (all, by default), unless `commands` gives its distribution, (N, G) or (N, G, S).
    """
    transitions, start = np.asarray(transitions, float), np.asarray(start, float)
    if transitions.ndim != 3 or start.ndim != 1 or not transitions.shape[0] == transitions.shape[2] == len(start):
        raise UserError(f"transitions should be (S, A, S) and start (S,), not {transitions.shape} and {start.shape}.")
    _check_distribution("transitions", transitions, axis=-1)
    _check_distribution("start", start, axis=-1)
    states, actions, _ = transitions.shape
    goal_of = np.arange(states) if goal_of is None else np.asarray(goal_of)
    if goal_of.shape != (states,) or goal_of.dtype.kind not in "iu" or goal_of.min() < 0:
        raise UserError(f"goal_of should hold a goal's index, from 0, for each of the {states} states.")
    count = int(goal_of.max()) + 1
    goal_list = list(range(count) if goals is None else goals)
    if horizon < 1 or not goal_list or not all(0 <= goal < count for goal in goal_list):
        raise UserError(f"the horizon should be 1 or more, and the goals between 0 and {count - 1}.")
    if (entries := horizon * states * max(len(goal_list) * states, count * actions)) > MAX_ENTRIES:
        raise UserError(
            f"this needs arrays of {entries:,} entries and the limit is {MAX_ENTRIES:,}. "
            "Command fewer goals (mdp.goals) or shorten the horizon."
        )
    if commands is None:
        commands = np.zeros((horizon, count))
        commands[:, goal_list] = 1 / horizon / len(set(goal_list))
    commands = np.atleast_3d(np.asarray(commands, float))
    if commands.shape not in ((horizon, count, 1), (horizon, count, states)):
        raise UserError(f"commands should be ({horizon}, {count}) or ({horizon}, {count}, {states}).")
    _check_distribution("commands", commands, axis=(0, 1))
    return CommandMDP(transitions, goal_of, commands * start)


def _check_distribution(name: str, values: np.ndarray, axis: int | tuple[int, ...]) -> None:
    if not values.size or not (values >= 0).all() or not np.allclose(values.sum(axis=axis), 1, rtol=0, atol=1e-6):
        raise UserError(f"{name} should hold probabilities that sum to 1.")


def counterexample(alpha: float) -> CommandMDP:
    """Two states and two actions, horizon 1. Action a leads to state a with probability `alpha`."""
    step = [[alpha, 1 - alpha], [1 - alpha, alpha]]
    return extend([step, step], [1, 0], horizon=1)


def from_gymnasium(env: Any, horizon: int, *, goals: Sequence[int] | None = None) -> CommandMDP:
    """A toy-text environment's own table. A state in which an episode ends holds the agent from then on."""
    inner = env.unwrapped
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
        raise UserError(f"{inner} has no transition table. Use FrozenLake, CliffWalking or Taxi, or give arrays.")
    states, actions = len(inner.P), len(inner.P[0])
    transitions, final = np.zeros((states, actions, states)), set()
    for state, action in np.ndindex(states, actions):
        for probability, next_state, _, terminated in inner.P[state][action]:
            transitions[state, action, next_state] += probability
            final |= {next_state} if terminated else set()
    for state in final:
        transitions[state] = np.arange(states) == state
    return extend(transitions, inner.initial_state_distrib, horizon, goals=goals)
