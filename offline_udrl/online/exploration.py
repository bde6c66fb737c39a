"""Exploration that sometimes sticks to its choice, and so finds what only a long run of one action can earn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_udrl.evaluation.rollout import Actor


class StickyExploration:
    """At each step, with probability `chance`, an episode keeps the actor's random numbers for all its later steps."""

    def __init__(self, actor: Actor, chance: float) -> None:
        self.actor, self.chance, self.memory = actor, chance, actor.memory

    def act_all(
        self, observations: Sequence[Any], command: np.ndarray, memory: np.ndarray, rngs: Sequence[np.random.Generator]
    ) -> Sequence[Any]:
        # A rewound generator repeats its draws, the one that rewinds it included.
        states = [(rng.bit_generator, rng.bit_generator.state, rng.random()) for rng in rngs]
        actions = self.actor.act_all(observations, command, memory, rngs)
        for generator, state, draw in states:
            if draw < self.chance:
                generator.state = state
        return actions
