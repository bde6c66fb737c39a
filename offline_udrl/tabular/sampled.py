"""eUDRL from a finite batch of episodes."""

import numpy as np

from offline_udrl.tabular.mdp import CommandMDP
from offline_udrl.tabular.recursion import Segments, normalize_weights

_BATCH = 2**22  # entries of the largest array made at a time


def sample_episodes(
    mdp: CommandMDP, policy: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """States (count, N + 1), actions (count, N) and lengths. Entries past an episode's length mean nothing."""

    def draw(probabilities: np.ndarray) -> np.ndarray:
        edges = probabilities.cumsum(axis=1)
        return (edges <= rng.random((count, 1)) * edges[:, -1:]).sum(axis=1)

    first = rng.choice(mdp.initial.size, count, p=mdp.initial.ravel() / mdp.initial.sum())
    h, goals, start = np.unravel_index(first, mdp.initial.shape)
    states, actions = [start], []
    for t in range(len(policy)):
        actions.append(draw(policy[np.maximum(h - t, 0), goals, states[-1]]))
        states.append(draw(mdp.transitions[states[-1], actions[-1]]))
    return np.column_stack(states), np.column_stack(actions), h + 1


def sampled_step(
    mdp: CommandMDP, policy: np.ndarray, episodes: int, rng: np.random.Generator, segments: Segments = "all"
) -> np.ndarray:
    """The maximum-likelihood fit to the segments of `episodes` episodes: their counts, normalised."""
    counts, size = np.zeros(mdp.shape), max(1, _BATCH // max(mdp.shape))
    for done in range(0, episodes, size):
        states, actions, lengths = sample_episodes(mdp, policy, min(size, episodes - done), rng)
        for stop in range(1, len(policy) + 1):
            keep_mask = lengths >= stop if segments == "all" else lengths == stop
            reached = mdp.goal_of[states[keep_mask, stop, None]]
            np.add.at(
                counts, (stop - 1 - np.arange(stop), reached, states[keep_mask, :stop], actions[keep_mask, :stop]), 1
            )
    return normalize_weights(counts, policy)
