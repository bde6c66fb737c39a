"""One iteration of eUDRL with unlimited samples, and the reward-weighted recursion beside it."""

from typing import Literal

import numpy as np

from offline_udrl.tabular.mdp import CommandMDP
from offline_udrl.tabular.values import action_values, compute_visits

Segments = Literal["all", "trailing"]


def segment_distribution(mdp: CommandMDP, policy: np.ndarray, segments: Segments = "all") -> np.ndarray:
    """P(length, goal reached, first state, first action) over the segments of episodes that `policy` generates."""
    horizons, goals, states, actions = mdp.shape
    commanded = np.flatnonzero(mdp.initial.any(axis=(0, 2)))
    start_mass = (compute_visits(mdp, policy)[..., None] * policy)[:, commanded].reshape(horizons, len(commanded), -1)
    chains = np.einsum("hgsa,sat->hgst", policy[:, commanded], mdp.transitions)

    # Few (state, action) pairs lead into any one state, so the sum over first steps runs over those alone.
    into = mdp.transitions.reshape(-1, states).T
    pairs = np.argsort(-into, axis=1)[:, : (into > 0).sum(axis=1).max()]  # (next state, k)
    flows = start_mass[:, :, pairs].transpose(0, 2, 3, 1) * np.take_along_axis(into, pairs, axis=1)[..., None]
    flows = np.ascontiguousarray(flows)  # (h, next state, k, commanded goal)

    segment_mass = np.zeros((horizons, *pairs.shape, goals))
    for remaining in range(horizons if segments == "all" else 1):  # the horizon that remains when the segment ends
        reach = np.tile(mdp.hits, (len(commanded), 1, 1))  # (commanded goal, state, goal reached)
        for h in range(remaining, horizons):
            segment_mass[h - remaining] += flows[h] @ reach.transpose(1, 0, 2)
            if h + 1 < horizons:
                reach = chains[h] @ reach
    joint = np.zeros((horizons, states * actions, goals))
    np.add.at(joint.swapaxes(0, 1), pairs, np.moveaxis(segment_mass, 0, 2))
    return joint.transpose(0, 2, 1).reshape(mdp.shape) / joint.sum()


def normalize_weights(weights: np.ndarray, default: np.ndarray | float, axis: int = -1) -> np.ndarray:
    """Normalise along an axis. Where there is no weight at all, the conditional is undefined and `default` stands."""
    total = weights.sum(axis=axis, keepdims=True)
    return np.where(total > 0, weights / np.where(total > 0, total, 1), default)


def eudrl_step(mdp: CommandMDP, policy: np.ndarray, segments: Segments = "all") -> np.ndarray:
    """pi(a | s, h, g) <- P(first action = a | first state = s, length = h, goal reached = g)."""
    return normalize_weights(segment_distribution(mdp, policy, segments), policy)


def factors(mdp: CommandMDP, policy: np.ndarray, segments: Segments = "all") -> tuple[np.ndarray, np.ndarray]:
    """Average Q, (N, G, S, A), and the average policy, (N, 1, S, A). The next policy is their normalised product.

    The average policy is over the commands that were really given, so it cannot depend on the goal: hence the bias.
    """
    command_mass = (compute_visits(mdp, policy)[..., None] * policy).sum(axis=1, keepdims=True)
    if segments == "all":  # a segment of length h can begin under any horizon from h up
        command_mass = np.cumsum(command_mass[::-1], axis=0)[::-1]
    return normalize_weights(segment_distribution(mdp, policy, segments), 0.0, axis=1), normalize_weights(
        command_mass, 0.0
    )


def reward_weighted_step(mdp: CommandMDP, policy: np.ndarray) -> np.ndarray:
    """pi <- Q pi, normalised, for each command separately."""
    return normalize_weights(action_values(mdp, policy) * policy, policy)
