"""Values in the command extension, and how far a policy is from the optimum."""

from collections.abc import Callable, Iterator

import numpy as np

from offline_udrl.tabular.mdp import CommandMDP

TIE = 1e-12


def action_values(mdp: CommandMDP, policy: np.ndarray | None = None) -> np.ndarray:
    """Q(h, g, s, a): the chance of meeting the command under `policy` or, with none, the best chance."""
    q, values = np.empty(mdp.shape), mdp.hits.T
    for h in range(len(q)):
        q[h] = np.tensordot(values, mdp.transitions, axes=(1, 2))
        values = q[h].max(axis=-1) if policy is None else (policy[h] * q[h]).sum(axis=-1)
    return q


def find_best_actions(q: np.ndarray) -> np.ndarray:
    return q >= q.max(axis=-1, keepdims=True) * (1 - TIE)


def uniform_policy(mdp: CommandMDP) -> np.ndarray:
    return np.full(mdp.shape, 1 / mdp.shape[-1])


def optimal_policy(mdp: CommandMDP) -> np.ndarray:
    """Uniform over the best actions."""
    best = find_best_actions(action_values(mdp))
    return best / best.sum(axis=-1, keepdims=True)


def compute_visits(mdp: CommandMDP, policy: np.ndarray) -> np.ndarray:
    """(N, G, S): the chance that an episode passes through each (h, g, s)."""
    visited = mdp.initial.copy()
    for h in range(len(visited) - 1, 0, -1):
        visited[h - 1] += np.tensordot(visited[h][..., None] * policy[h], mdp.transitions, axes=2)
    return visited


def measure(mdp: CommandMDP, policy: np.ndarray) -> dict[str, float]:
    """J and the RMS value error over first states, and the sup-norm distance to the set of optimal policies.

    That distance is the most probability given to worse actions in any state that an optimal policy visits.
    """
    best = action_values(mdp)
    values, optimal = (policy * action_values(mdp, policy)).sum(axis=-1), best.max(axis=-1)
    misplaced = (policy * ~find_best_actions(best)).sum(axis=-1)
    return {
        "objective": float((mdp.initial * values).sum()),
        "rmsve": float(np.sqrt((mdp.initial * (values - optimal) ** 2).sum())),
        "policy_distance": float(misplaced[compute_visits(mdp, optimal_policy(mdp)) > 0].max()),
        "optimal_objective": float((mdp.initial * optimal).sum()),
    }


def iterate(
    mdp: CommandMDP,
    step: Callable[[CommandMDP, np.ndarray], np.ndarray],
    iterations: int,
    policy: np.ndarray | None = None,
) -> Iterator[dict[str, float]]:
    """The measures of the first policy (uniform by default) and of each that `step` makes from it."""
    policy = uniform_policy(mdp) if policy is None else policy
    for iteration in range(iterations + 1):
        policy = step(mdp, policy) if iteration else policy
        yield {"iteration": iteration, **measure(mdp, policy)}
