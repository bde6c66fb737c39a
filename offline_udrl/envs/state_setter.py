"""Putting an environment into the state behind an observation, for any environment where that can be done.

A short walk shows which numbers of the simulator equal which columns of the observation, or the angle of a cosine and
a sine among them. Setting those numbers then sets the state. Whatever else the state holds shows up as an error when
the walk itself is replayed.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

EPISODES, STEPS = 6, 8  # of the walk
Read = Callable[[np.ndarray], float]


class StateSetter:
    """`flatten` turns an observation into a vector, with a category as one number. `actions` are ones to walk with."""

    def __init__(self, env: gym.Env[Any, Any], flatten: Callable[[Any], np.ndarray], actions: list[Any]) -> None:
        self.env, self.flatten = env, flatten
        self.base: Any = env.unwrapped
        self.walk: list[tuple[np.ndarray, Any, np.ndarray]] = []  # an observation, an action, and their outcome
        states, action_cycle = [], itertools.cycle(actions)
        for seed in range(EPISODES):
            observation = flatten(env.reset(seed=seed)[0])
            for action in itertools.islice(action_cycle, STEPS):
                states.append(self._read_state())
                outcome, ended = self._step(action)
                self.walk.append((observation, action, outcome))
                observation = outcome[:-1]
                if any(ended):
                    break
        self.observations = np.array([observation for observation, *_ in self.walk])
        self.readers = self._match(states)

    def outcome(self, observation: np.ndarray, action: Any, seed: int) -> tuple[np.ndarray, bool]:
        """The next observation with the reward at its end, and whether the environment terminated."""
        self.env.reset(seed=seed)
        state = self._read_state()
        for name, readers in self.readers.items():
            for index, read in readers.items():
                state[name].flat[index] = read(observation)
            if name in ("qpos", "qvel"):
                continue
            cls, value = type(getattr(self.base, name)), state[name]
            setattr(self.base, name, value if cls is np.ndarray else cls(value.tolist()))
        if self.readers.keys() & {"qpos", "qvel"}:
            self.base.set_state(state["qpos"], state["qvel"])
        outcome, (terminated, _) = self._step(action)
        return outcome, terminated

    def _step(self, action: Any) -> tuple[np.ndarray, tuple[bool, bool]]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return np.append(self.flatten(observation), float(reward)), (terminated, truncated)

    def _read_state(self) -> dict[str, np.ndarray]:
        attributes = dict(vars(self.base))
        if hasattr(self.base, "set_state") and hasattr(attributes.get("data"), "qpos"):
            attributes = {"qpos": attributes["data"].qpos, "qvel": attributes["data"].qvel}
        return {
            name: np.array(value)
            for name, value in attributes.items()
            if _is_numbers(value) and name != "_np_random_seed"
        }

    def _match(self, states: list[dict[str, np.ndarray]]) -> dict[str, dict[int, Read]]:
        observations, width = self.observations, self.observations.shape[1]
        small = [column for column in range(min(width, 64)) if np.abs(observations[:, column]).max() <= 1]
        pairs = [
            (x, y) for x, y in itertools.permutations(small, 2) if np.allclose(np.hypot(*observations.T[[x, y]]), 1)
        ]
        readers: dict[str, dict[int, Read]] = {}
        for name, first in states[0].items():
            if not all(name in state and state[name].shape == first.shape for state in states):
                continue
            series = np.array([state[name].ravel() for state in states], float)
            for index in np.flatnonzero(np.ptp(series, axis=0) > 0).tolist():
                values = series[:, index, None]
                # An observation may clip a large value.
                clipped = values.clip(observations.min(axis=0), observations.max(axis=0))
                equal, follows = (np.isclose(value, observations, rtol=1e-5, atol=1e-7) for value in (values, clipped))
                if (equal := equal.mean(axis=0) * follows.all(axis=0) * (np.ptp(observations, axis=0) > 0)).max() > 0.2:
                    readers.setdefault(name, {})[index] = operator.itemgetter(equal.argmax())
                for x, y in pairs:
                    if np.allclose(np.hstack([np.cos(values), np.sin(values)]), observations[:, [x, y]], atol=1e-5):
                        readers.setdefault(name, {})[index] = functools.partial(_compute_angle, x, y)
        return readers


def _compute_angle(cosine: int, sine: int, row: np.ndarray) -> float:
    return float(np.arctan2(row[sine], row[cosine]))


def _is_numbers(value: Any) -> bool:
    if type(value) in (tuple, list):
        return 0 < len(value) <= 256 and all(isinstance(value, int | float | np.number) for value in value)
    if type(value) is np.ndarray:
        return value.size <= 256 and value.dtype.kind in "biuf"
    return isinstance(value, int | float | np.number)
