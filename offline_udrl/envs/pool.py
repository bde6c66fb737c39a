"""How many copies of an environment run at once, and how each is made."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from offline_udrl.envs.environment import LEGACY_CONTACT_MARGINS, Environment

Make = Callable[[], gym.Env[Any, Any]]

WIDTH = 96  # live episodes, over which the cost of a policy call is spread


def get_factory(env: Environment) -> tuple[Make, int]:
    """A maker of independent copies, and how many are worth their memory and the time to make them."""
    spec = env.spec()
    if str(spec.entry_point).startswith("gymnasium_robotics."):
        return env.make, WIDTH // 3  # these take 9 MB each, not 1 MB
    only_changes_model = all(name == LEGACY_CONTACT_MARGINS for name, _ in env.wrappers)  # the copies share the model
    if env.engine == "mujoco" and only_changes_model and not spec.additional_wrappers:
        from offline_udrl.envs.shared_simulator import create_factory

        return create_factory(env.make()), 256
    return env.make, WIDTH
