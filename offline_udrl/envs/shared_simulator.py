"""Copies of one of Gymnasium's MuJoCo environments, or of ours, that share what they can.

They are quick to make, and hundreds of them leave room in the CPU's cache for the policy.
"""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

_STATE = int(mujoco.mjtState.mjSTATE_INTEGRATION)  # everything that MuJoCo's next step depends on


def create_factory(env: Any) -> Callable[[], gym.Env[Any, Any]]:
    """The copies take turns in one simulator, unless a trial shows that a step reads more than its state (Ant)."""
    separate, sharing = functools.partial(_copy_env, env, False), functools.partial(_copy_env, env, True)
    return sharing if _run_trial(sharing) == _run_trial(separate) else separate


def _copy_env(env: Any, sharing: bool) -> gym.Env[Any, Any]:
    """It shares the compiled model, which these environments never change."""
    original = env.unwrapped
    env_copy = object.__new__(type(original))  # `copy.copy` would compile the model again
    vars(env_copy).update(vars(original), data=original.data if sharing else mujoco.MjData(original.model))
    return gym.wrappers.TimeLimit(_SharedSimulator(env_copy) if sharing else env_copy, env.spec.max_episode_steps)


class _SharedSimulator(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._saved = env.model, env.data, np.zeros(mujoco.mj_stateSize(env.model, _STATE)), _STATE

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        mujoco.mj_getState(*self._saved)
        return result

    def step(self, action: Any) -> Any:
        mujoco.mj_setState(*self._saved)
        result = self.env.step(action)
        mujoco.mj_getState(*self._saved)
        return result


def _run_trial(make: Callable[[], gym.Env[Any, Any]]) -> list[Any]:
    """What two episodes give when they step in turn."""
    envs, rng = [make(), make()], np.random.default_rng(0)
    outputs: list[Any] = [env.reset(seed=seed)[0].tolist() for seed, env in enumerate(envs)]
    for env in envs * 5:
        observation, *rest, _ = env.step(rng.uniform(-0.4, 0.4, env.action_space.shape))
        outputs += [observation.tolist(), *rest]
    return outputs
