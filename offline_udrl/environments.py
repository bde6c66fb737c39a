"""The wrappers of ours that datasets name. They store this module's path, so it cannot move."""

from typing import Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np
import PIL.Image


class DelayedReward(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Pay the whole return at an episode's last step."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.accumulated_reward = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.accumulated_reward = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.accumulated_reward += float(reward)
        return observation, self.accumulated_reward if terminated or truncated else 0.0, terminated, truncated, info


class Rendered(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Observe the rendered picture, shrunk to a square. `with_state` gives the pair of the observation and that."""

    def __init__(self, env: gym.Env[Any, Any], side: int, with_state: bool = False) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, side=side, with_state=with_state)
        super().__init__(env)
        if "rgb_array" not in env.metadata.get("render_modes", ()) or not 32 <= side <= 1024:
            raise ValueError("pixels need an environment that renders to rgb_array, and a side from 32 to 1,024")
        self.side, self.with_state = side, with_state
        pixels = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.observation_space = gym.spaces.Tuple((env.observation_space, pixels)) if with_state else pixels

    def observation(self, observation: Any) -> Any:
        picture = PIL.Image.fromarray(np.asarray(self.env.render()))
        pixels = np.asarray(picture.resize((self.side, self.side), PIL.Image.Resampling.BOX))
        return (observation, pixels) if self.with_state else pixels


class InfoActionMask(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Add `info["action_mask"]` to the observation. One that is not a Dict moves under the key `observation`."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        if "action_mask" not in env.reset(seed=0)[1]:
            raise ValueError(
                "the data has action masks, and its info has none. Set 'dataset.columns={ignore:action_mask}'"
            )
        self.is_dict = isinstance(env.observation_space, gym.spaces.Dict)
        self.action_count = int(cast(gym.spaces.Discrete, env.action_space).n)
        fields = self._add_mask(env.observation_space, gym.spaces.MultiBinary(self.action_count))
        self.observation_space = gym.spaces.Dict(list(fields.items()))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._add_mask(observation, info["action_mask"]), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        mask = info.get("action_mask", np.ones(self.action_count)) if terminated else info["action_mask"]
        return self._add_mask(observation, mask), reward, terminated, truncated, info

    def _add_mask(self, observation: Any, mask: Any) -> dict[str, Any]:
        return {**(observation if self.is_dict else {"observation": observation}), "action_mask": mask}


def restore_contact_margins(model: Any) -> None:
    """Give each contact of a MuJoCo `model` the margin that it had before MuJoCo 3.5.

    Earlier versions took the larger margin of two geoms, and later ones add both. Halving is exact where all colliding
    geoms have the same margin, as in Gymnasium's models.
    """
    model.geom_margin[:] /= 2


class LegacyContactMargins(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Simulate contacts as MuJoCo did before version 3.5."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        restore_contact_margins(env.get_wrapper_attr("model"))


class AtariStarts(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Start with 1 to `max_noop_count` no-ops, and press FIRE at the start of each life if the game has that action.

    Games such as Breakout wait for FIRE, so a policy that never presses it would idle until the time limit.
    """

    def __init__(self, env: gym.Env[Any, Any], max_noop_count: int = 30) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_noop_count=max_noop_count)
        super().__init__(env)
        meanings = env.get_wrapper_attr("get_action_meanings")()
        # A sticky action can override one press.
        self.fire_actions = [meanings.index("FIRE")] * 2 if "FIRE" in meanings else []
        self.max_noop_count, self.life_count = min(max_noop_count, 1000), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        noops = [0] * self.np_random.integers(1, self.max_noop_count + 1)
        for action in noops + self.fire_actions:  # unwrapped, so that they do not count towards the time limit
            observation, *_, info = self.unwrapped.step(action)
        self.life_count = info["lives"]
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        for fire_action in self.fire_actions if info["lives"] < self.life_count else ():
            if not (terminated or truncated):
                observation, extra_reward, terminated, truncated, info = self.unwrapped.step(fire_action)
                reward = float(reward) + float(extra_reward)
        self.life_count = info["lives"]
        return observation, reward, terminated, truncated, info
