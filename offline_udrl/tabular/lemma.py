"""The conditions of Lemma 4.1 of Štrupl et al. (2022), under which eUDRL cannot converge to an optimal policy."""

import itertools
from typing import NamedTuple

import numpy as np

from offline_udrl.tabular.mdp import CommandMDP
from offline_udrl.tabular.values import action_values, compute_visits, find_best_actions, uniform_policy


class Witness(NamedTuple):
    state: int
    goals: tuple[int, int]
    delta: float


def lemma_witnesses(mdp: CommandMDP) -> list[Witness]:
    """Each reachable state with two goals that, at horizon 1, have no best action in common, while every action
    reaches both with at least (1 - delta) of the best chance, for some delta below 1. The smallest delta is first.
    """
    q = action_values(mdp)[0]
    best, witnesses = find_best_actions(q), []
    for state in np.flatnonzero(compute_visits(mdp, uniform_policy(mdp)).any(axis=(0, 1))).tolist():
        for pair in itertools.combinations(np.flatnonzero(q[:, state].min(axis=-1) > 0).tolist(), 2):
            if not best[list(pair), state].all(axis=0).any():
                chances = q[list(pair), state]
                witnesses.append(Witness(state, pair, float(1 - (chances.min(axis=1) / chances.max(axis=1)).min())))
    return sorted(witnesses, key=lambda witness: witness.delta)
