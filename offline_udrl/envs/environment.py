"""Environments named by data. Only what is registered or shipped on this machine is ever called."""

import contextlib
import dataclasses
import importlib
import io
import json
import logging
import numbers
import re
import warnings
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offline_udrl.core.errors import UserError, create_extra_error, suggest_names
from offline_udrl.core.user_code import describe_exception, import_module_prefix
from offline_udrl.environments import AtariStarts, DelayedReward, InfoActionMask, LegacyContactMargins, Rendered

log = logging.getLogger(__name__)

DELAYED_REWARD = "offline_udrl.environments:DelayedReward"
RENDERED = "offline_udrl.environments:Rendered"
LEGACY_CONTACT_MARGINS = "offline_udrl.environments:LegacyContactMargins"
ATARI_STARTS = "offline_udrl.environments:AtariStarts"
INFO_ACTION_MASK = "offline_udrl.environments:InfoActionMask"
_PACKAGE_WRAPPERS = {
    INFO_ACTION_MASK: InfoActionMask,
    DELAYED_REWARD: DelayedReward,
    RENDERED: Rendered,
    LEGACY_CONTACT_MARGINS: LegacyContactMargins,
    ATARI_STARTS: AtariStarts,
}
_PLUGINS = ("gymnasium_robotics", "minigrid", "ale_py")  # packages that register environments when imported
_ENGINES = {
    "gymnasium.envs.mujoco.": "mujoco",
    "offline_udrl.envs.d4rl": "mujoco",
    "gymnasium_robotics.": "mujoco",
    "gymnasium.envs.box2d.": "Box2D",
    "ale_py.": "ale-py",
}
_WITH_CONTACT_MARGINS = re.compile(r"(Hopper|Ant|Humanoid|HumanoidStandup|Pusher|(Ant|Point)Maze_\w+)-v\d+")
LEGACY_MARGINS_CAVEAT = "it was recorded before MuJoCo 3.5, so it is scored with the contact margins of that time"
_EXTRAS = {"mujoco": "mujoco", "Box2D": "box2d", "ale-py": "atari"}
SET_A_LIMIT = "Set dataset.time_limit (or collect.time_limit, or online.time_limit)."


@dataclass(frozen=True)
class Environment:
    """How to make an environment. `entry_point` is what a dataset claims; it is compared, never imported."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    time_limit: int | None = None
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()
    entry_point: str | None = None

    @classmethod
    def named(cls, name: str, kwargs: dict[str, Any] | None = None, time_limit: int | None = None) -> Self:
        """The environment that a user typed. As in Gymnasium, `module:Id-v0` imports the module first."""
        name = import_module_prefix(name)
        spec = _find_spec(name)
        return cls(name, kwargs or {}, time_limit or (spec.max_episode_steps if spec else None))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """A Minari dataset's `env_spec`."""
        spec = json.loads(text)
        kwargs = {key: value for key, value in (spec.get("kwargs") or {}).items() if key != "render_mode"}
        wrappers = tuple(
            (str(wrapper["entry_point"]), wrapper["kwargs"] or {}) for wrapper in spec.get("additional_wrappers", ())
        )
        return cls(str(spec["id"]), kwargs, spec.get("max_episode_steps"), wrappers, spec.get("entry_point"))

    def spec(self) -> EnvSpec:
        """Return this machine's registration of the environment."""
        spec = _find_spec(self.id)
        if spec is None and re.fullmatch(r"Adroit\w+-v1", self.id) and self.id.replace("-v1", "-v2") in gym.registry:
            raise UserError(
                f"the installed gymnasium-robotics has replaced {self.id} with version 2, whose rewards can differ "
                'from those in the data. Run: pip install "gymnasium-robotics<1.4.3"'
            )
        if spec is None and self.id.startswith(("Adroit", "AntMaze", "PointMaze", "Fetch", "Hand", "Franka")):
            raise create_extra_error(self.id, "robotics")
        if spec is None and self.id.startswith("ALE/"):
            raise create_extra_error(self.id, "atari")
        if spec is None:
            module = str(self.entry_point or "your_module").partition(":")[0]
            raise UserError(
                f"no environment {self.id} is registered. If it is your own, name the module that registers it, as in "
                f"dataset.env={module}:{self.id}. " + suggest_names(self.id, gym.registry)
            )
        if self.entry_point is not None and self.entry_point != spec.entry_point:
            raise UserError(
                f"the dataset says that {self.id} is {self.entry_point}, but here it is {spec.entry_point}. Code that "
                f"a dataset names is never run. Set dataset.env={self.id} to use this machine's."
            )
        return spec

    def __reduce__(self) -> tuple[Any, ...]:
        """Take the registration along, since a worker lacks whatever the user's own process registered."""
        return _unpickle_environment, (dataclasses.astuple(self), gym.registry.get(self.id))

    @property
    def engine(self) -> str | None:
        """The physics package behind one of Gymnasium's environments, or of ours."""
        entry_point = str(self.spec().entry_point)
        return next((package for prefix, package in _ENGINES.items() if entry_point.startswith(prefix)), None)

    @property
    def is_standard(self) -> bool:
        """Whether it is one of Gymnasium's own or of ours, with no wrapper."""
        spec = self.spec()
        is_builtin = str(spec.entry_point).startswith(("gymnasium.envs.", "offline_udrl.envs."))
        return is_builtin and not (self.wrappers or spec.additional_wrappers)

    def with_legacy_margins(self, is_legacy: bool = True) -> Self:
        """Return this environment with, or without, the contact margins of MuJoCo before version 3.5.

        Only those of Gymnasium's and Gymnasium-Robotics' models that have margins are changed.
        """
        wrappers = [wrapper for wrapper in self.wrappers if wrapper[0] != LEGACY_CONTACT_MARGINS]
        if is_legacy and _WITH_CONTACT_MARGINS.fullmatch(self.id):
            wrappers.append((LEGACY_CONTACT_MARGINS, {}))
        return dataclasses.replace(self, wrappers=tuple(wrappers))

    def make(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        """Create the environment with its wrappers, or raise `UserError` with the reason why it cannot be."""
        spec = self.spec()
        # A dataset lists the wrappers that are registered with its environment too, and `gym.make` applies those.
        registered = tuple((wrapper.entry_point, wrapper.kwargs or {}) for wrapper in spec.additional_wrappers)
        applied_count = len(registered) if self.wrappers[: len(registered)] == registered else 0
        wrappers = [(_find_wrapper(name), kwargs) for name, kwargs in self.wrappers[applied_count:]]
        if is_rendered := any(wrapper in (Rendered, gym.wrappers.AddRenderObservation) for wrapper, _ in wrappers):
            render_mode = "rgb_array"
        kwargs = self.kwargs | ({"render_mode": render_mode} if render_mode else {})
        try:
            if self.engine == "mujoco":  # it would otherwise append its warnings to a file in the working directory
                importlib.import_module("mujoco").set_mju_user_warning(_log_mujoco_warning)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                warnings.filterwarnings("ignore", ".*Overriding environment")  # a worker is told of a spec beforehand
                env = gym.make(spec, max_episode_steps=self.time_limit, disable_env_checker=True, **kwargs)
            for wrapper, arguments in wrappers:
                env = wrapper(env, **arguments)
            if is_rendered:  # a missing renderer shows only now
                env.reset(seed=0)
        except (Exception, SystemExit) as error:
            if self.engine and isinstance(error, ImportError | gym.error.DependencyNotInstalled):
                raise create_extra_error(self.id, _EXTRAS[self.engine]) from error
            if is_rendered and isinstance(error, gym.error.DependencyNotInstalled) and "pygame" in str(error):
                raise create_extra_error(f"drawing {self.id}", "video") from error
            raise UserError(
                f"{self.id} cannot be made{f' with {kwargs}' * bool(kwargs)}: {describe_exception(error)}"
            ) from error
        if not (self.time_limit or spec.max_episode_steps or get_internal_time_limit(env)):
            raise UserError(f"{self.id} has no time limit, so an episode might never end. {SET_A_LIMIT}")
        return env


def get_internal_time_limit(env: gym.Env[Any, Any]) -> int | None:
    """The limit that an environment such as MiniGrid keeps for itself, in place of a registered one."""
    limit = getattr(env.unwrapped, "max_steps", None)
    return int(limit) if isinstance(limit, numbers.Integral) else None


def _unpickle_environment(fields: tuple[Any, ...], spec: EnvSpec | None) -> Environment:
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return Environment(*fields)


def _find_spec(name: str) -> EnvSpec | None:
    for plugin in _PLUGINS:
        if name not in gym.registry:
            with contextlib.suppress(ImportError), contextlib.redirect_stderr(io.StringIO()):
                importlib.import_module(plugin)
    return gym.registry.get(name)


def _find_wrapper(entry_point: str) -> Any:
    if entry_point in _PACKAGE_WRAPPERS:
        return _PACKAGE_WRAPPERS[entry_point]
    module, _, name = entry_point.partition(":")
    wrapper = vars(gym.wrappers).get(name)
    # The rendering wrappers open windows and write files.
    if isinstance(wrapper, type) and wrapper.__module__ == module != "gymnasium.wrappers.rendering":
        return wrapper
    raise UserError(
        f"the dataset's environment has the wrapper {entry_point}, and code that a dataset names is never run. "
        "Register the wrapped environment in a module of yours and set dataset.env=your_module:Name-v0."
    )


def _log_mujoco_warning(message: str) -> None:
    if "deprecated" not in message:
        log.warning("MuJoCo: %s", message)
