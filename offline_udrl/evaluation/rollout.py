"""The one rollout loop: a fixed list of episodes, each with its own seed, and one policy call for all that are live."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import gymnasium as gym
import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data import commands
from offline_udrl.data.spaces import list_leaves, select_leaf
from offline_udrl.envs.environment import SET_A_LIMIT, Environment, get_internal_time_limit
from offline_udrl.envs.pool import WIDTH, Make, get_factory


class Actor(Protocol):
    memory: int

    def act_all(
        self, observations: Sequence[Any], command: np.ndarray, memory: np.ndarray, rngs: Sequence[np.random.Generator]
    ) -> Sequence[Any]: ...


@dataclass(slots=True)
class Episode:
    """What is asked of one episode and, once it is rolled out, what happened."""

    seed: int
    command: np.ndarray = field(default_factory=lambda: np.ones(commands.GOAL.start))
    choose_command: Callable[[Any], np.ndarray] | None = None  # replaces `command`, given the first observation
    achieved_return: float = 0.0
    length: int = 0
    terminated: bool = False
    success: bool | None = None  # None where the environment does not say
    observations: list[Any] = field(default_factory=list)  # these three are filled only when recording
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class SimulatorPool:
    """Environments, made as they are first needed and closed together."""

    def __init__(self, make: Make, width: int = WIDTH, limit: int | None = None) -> None:
        self.make, self.width, self.limit = make, width, limit
        self.envs: list[gym.Env[Any, Any]] = []

    @classmethod
    def of(cls, env: Environment) -> Self:
        return cls(*get_factory(env), env.time_limit or env.spec().max_episode_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for env in self.envs:
            env.close()

    def roll_out(self, actor: Actor, episodes: Sequence[Episode], *, record: bool = False) -> Iterator[Episode]:
        """Run every episode to its end, and yield each as it finishes. A number that is not finite stops them all."""
        pending = list(reversed(episodes))
        width = min(self.width, len(pending))
        self.envs += [self.make() for _ in range(width - len(self.envs))]
        envs = self.envs[:width]
        active: list[Any] = [None] * width
        observations, rngs = active.copy(), active.copy()
        command = np.empty((width, len(episodes[0].command)))
        memory = np.empty((width, actor.memory), np.float32)

        # The limit is enforced here too, because a wrapper can swallow the flag that `TimeLimit` sets.
        limit = self.limit or get_internal_time_limit(envs[0]) or math.inf

        free = list(range(width))
        while True:
            while free and pending:
                slot = free.pop()
                active[slot] = episode = pending.pop()
                observations[slot], _ = envs[slot].reset(seed=episode.seed)
                if episode.choose_command:
                    _require_finite("an observation", [observations[slot]], [episode])
                    episode.command = episode.choose_command(observations[slot])
                rngs[slot], command[slot], memory[slot] = np.random.default_rng([episode.seed, 1]), episode.command, 0
                if record:
                    episode.observations.append(_copy_observation(observations[slot]))
            if free:
                active_slots = sorted(set(range(len(active))) - set(free))
                envs, active, observations, rngs = (
                    [items[i] for i in active_slots] for items in (envs, active, observations, rngs)
                )
                command, memory, free = command[active_slots], memory[active_slots], []
            if not active:
                return

            _require_finite("an observation", observations, active)
            rewards = []
            for slot, action in enumerate(actor.act_all(observations, command, memory, rngs)):
                observations[slot], reward, terminated, truncated, info = envs[slot].step(action)
                episode = active[slot]
                rewards.append(reward := float(reward))
                episode.achieved_return += reward
                episode.length += 1
                if (success := info.get("success", info.get("is_success"))) is not None:
                    episode.success = episode.success or bool(success)
                if record:
                    episode.observations.append(_copy_observation(observations[slot]))
                    episode.actions.append(action)
                    episode.rewards.append(reward)
                if not math.isfinite(reward):
                    _require_finite("a reward", [reward], [episode])
                if terminated or truncated or episode.length >= limit:
                    if not (terminated or truncated or self.limit):
                        raise UserError(f"an episode did not end after its max_steps of {limit:,}. {SET_A_LIMIT}")
                    _require_finite("an observation", [observations[slot]], [episode])
                    episode.terminated = bool(terminated)
                    free.append(slot)
                    yield episode
            commands.advance(command, np.array(rewards))


def _require_finite(description: str, values: Sequence[Any], episodes: Sequence[Episode]) -> None:
    """There is one value for each episode: a number, an array, or arrays nested in dicts and tuples."""
    for key, _ in list_leaves(values[0]):
        part = select_leaf(values, key)
        if np.asarray(part[0]).dtype.kind == "f" and not (finite := np.isfinite(part)).all():
            episode = episodes[int(np.argwhere(~finite)[0, 0])]
            raise UserError(
                f"the environment gave {description} that is NaN or infinite, at step {episode.length} after "
                f"reset(seed={episode.seed}). Such an episode has no score. Repair the environment and run again."
            )


def _copy_observation(observation: Any) -> Any:
    """Some environments reuse the arrays that they return."""
    if isinstance(observation, dict):
        return {key: _copy_observation(value) for key, value in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(_copy_observation, observation))
    return observation.copy() if isinstance(observation, np.ndarray) else observation
