"""`udrl collect`: roll out a policy with graded skill and noise, and write a Minari dataset."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import gymnasium as gym
import numpy as np
from pydantic import BeforeValidator, Field

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.progress import create_progress_bars
from offline_udrl.core.user_code import import_module_prefix
from offline_udrl.core.validation import Count, Natural, Number, UnitInterval, ValidatedSettings
from offline_udrl.data.seeding import generate_episode_seeds
from offline_udrl.data.spaces import Actions, ObservationSpec
from offline_udrl.envs.environment import DELAYED_REWARD, RENDERED, Environment
from offline_udrl.evaluation.rollout import Actor, Episode, SimulatorPool
from offline_udrl.sources.collection.controllers import Controller, create_controller
from offline_udrl.sources.collection.writer import convert_episode, write_minari
from offline_udrl.sources.download import list_minari_directories

_AT_ONCE = 384  # episodes held in memory before they are written, or a twelfth of that if they hold images

Range = Annotated[
    tuple[UnitInterval, UnitInterval], BeforeValidator(lambda v: (v, v) if isinstance(v, int | float) else v)
]


@dataclass(frozen=True, kw_only=True)
class Collect(ValidatedSettings):
    """What to collect. Each episode draws its skill and its noise uniformly from their ranges."""

    section: ClassVar[str] = "collect."

    env: str = "CartPole-v1"
    """A Gymnasium id, or your_module:Name-v0."""
    env_kwargs: dict[str, Any] | None = None
    time_limit: Count | None = None
    """The time limit, if not the environment's own."""
    policy: str | Path | Callable[[Any], Any] = "scripted"
    """One of scripted and random, a function of the observation or its module:name, or a stored policy's path."""
    desired_return: Number | None = None
    """The command, for a stored policy."""
    episodes: Count = 200
    skill: Range = (0.0, 1.0)
    """The skill of a scripted controller. Each episode draws from this range."""
    noise: Range = (0.0, 0.2)
    """The chance of a random action, or the deviation added to a continuous one."""
    pixels: Annotated[int, Field(ge=32, le=1024)] | None = None
    """Store the rendered picture, shrunk to this side, in place of the observation."""
    delayed_reward: bool = False
    """Pay the whole return at the last step."""
    seed: Natural = 0
    id: str | None = None
    """The Minari id; by default collected/ENV-v0."""


@dataclass
class Scripted:
    """A controller as an actor. Its skill is drawn on an episode's first step and kept in memory."""

    controller: Controller
    skill: tuple[float, float] = (1.0, 1.0)
    memory: int = 2

    def act_all(
        self, observations: Sequence[Any], command: np.ndarray, memory: np.ndarray, rngs: Sequence[np.random.Generator]
    ) -> list[Any]:
        skills = _draw_per_episode(memory, rngs, self.skill).tolist()
        return [self.controller(observation, skill) for observation, skill in zip(observations, skills, strict=True)]


@dataclass
class Noisy:
    """Another actor with noise on its actions or, with none, uniformly random actions."""

    actor: Actor | None
    actions: Actions
    noise: tuple[float, float] = (1.0, 1.0)

    def __post_init__(self) -> None:
        self.memory = 2 + (self.actor.memory if self.actor else 0)

    def act_all(
        self, observations: Sequence[Any], command: np.ndarray, memory: np.ndarray, rngs: Sequence[np.random.Generator]
    ) -> list[Any]:
        space, width = self.actions, self.actions.width
        uniform = np.array([rng.random(width + 1) for rng in rngs])
        encoded = np.floor(uniform[:, 1:] * space.sizes) if space.discrete else 2 * uniform[:, 1:] - 1
        if self.actor:
            noise = _draw_per_episode(memory, rngs, self.noise)[:, None]
            choices = np.array(self.actor.act_all(observations, command, memory[:, 2:], rngs)).reshape(len(rngs), -1)
            if choices.dtype.kind not in "biuf" or not space.admits(choices):
                raise UserError(f"the policy gave the action {choices[0]}, but the environment takes {space}.")
            if space.discrete:
                encoded = np.where(uniform[:, :1] < noise, encoded, space.encode(choices))
            else:
                encoded = space.encode(choices) + noise * np.array([rng.standard_normal(width) for rng in rngs])
        return space.unbatch(space.decode(encoded))


@dataclass
class FieldSelector:
    """An actor that is given one entry of each observation."""

    actor: Actor
    entry: int

    def __post_init__(self) -> None:
        self.memory = self.actor.memory

    def act_all(self, observations: Sequence[Any], *others: Any) -> Sequence[Any]:
        return self.actor.act_all([item[self.entry] for item in observations], *others)


def _draw_per_episode(
    memory: np.ndarray, rngs: Sequence[np.random.Generator], bounds: tuple[float, float]
) -> np.ndarray:
    for row in np.flatnonzero(memory[:, 0] == 0).tolist():
        memory[row, :2] = 1, rngs[row].uniform(min(bounds), max(bounds))
    return memory[:, 1]


def action_space(env: gym.Env[Any, Any]) -> Actions:
    """Where a bound is infinite, -1 or 1 stands in."""
    ones = np.ones(int(np.prod(env.action_space.shape or ())))
    return Actions.of(env.action_space, np.array([-ones, ones]))


def collect(settings: Collect = Collect()) -> Path:
    """Roll out a policy, and write the episodes as a Minari dataset. An existing one is never replaced.

    Args:
        settings: What to collect.

    Returns:
        The dataset's directory.
    """
    dataset_id = (
        settings.id or f"collected/{files.make_slug(settings.env.rpartition(':')[2].rsplit('-v')[0]).lower()}-v0"
    )
    if not re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", dataset_id):
        raise UserError(f"collect.id={dataset_id} is not a Minari id. Use the form namespace/name-v0.")
    path = list_minari_directories()[0] / dataset_id
    if path.exists():
        raise UserError(f"{path} exists already. Choose another collect.id, or delete it.")
    environment = Environment.named(settings.env, settings.env_kwargs, settings.time_limit)
    if settings.delayed_reward:
        environment = dataclasses.replace(environment, wrappers=((DELAYED_REWARD, {}),))

    def create_environment(**options: Any) -> Environment:
        wrappers = [(RENDERED, {"side": settings.pixels, **options})] if settings.pixels else []
        return dataclasses.replace(environment, wrappers=(*environment.wrappers, *wrappers))

    with (
        create_environment().make() as env,
        SimulatorPool.of(create_environment(with_state=True)) as simulators,
        create_progress_bars() as progress,
    ):
        actor, command = _create_actor(settings, environment, env)
        at_once = _AT_ONCE // 12 if ObservationSpec.of(env.observation_space).images else _AT_ONCE
        noisy = Noisy(actor, action_space(env), settings.noise)
        seeds = generate_episode_seeds(settings.episodes, settings.seed)
        task = progress.add_task(f"collecting {dataset_id}", total=len(seeds))

        def generate_episodes() -> Iterator[dict[str, Any]]:
            for start in range(0, len(seeds), at_once):
                batch = [Episode(seed, command) for seed in seeds[start : start + at_once]]
                for _ in simulators.roll_out(noisy, batch, record=True):
                    progress.advance(task)
                for episode in batch:
                    arrays = convert_episode(episode)
                    yield arrays | {"observations": arrays["observations"][1]} if settings.pixels else arrays

        policy = getattr(settings.policy, "__name__", Path(str(settings.policy)).name)
        description = f"Policy {policy}, skill {settings.skill}, noise {settings.noise}, seed {settings.seed}."
        write_minari(path, dataset_id, env, generate_episodes(), description)
    return path


def _create_actor(settings: Collect, state_env: Environment, env: gym.Env[Any, Any]) -> tuple[Actor | None, np.ndarray]:
    """With `pixels`, only a policy that was trained on images acts on them. Any other sees what `state_env` shows."""
    policy, no_command = settings.policy, Episode(0).command

    def select_input(actor: Actor, *, takes_images: bool = False) -> Any:
        return FieldSelector(actor, int(takes_images)) if settings.pixels else actor

    if policy == "random":
        return None, no_command
    if policy == "scripted":
        return select_input(Scripted(create_controller(state_env.id, env), settings.skill)), no_command
    if isinstance(policy, str) and re.fullmatch(r"[\w.]+:\w+", policy):
        name = import_module_prefix(policy)
        policy = getattr(sys.modules[policy.partition(":")[0]], name, name)
        if not callable(policy):
            raise UserError(f"collect.policy={settings.policy}: that module has no function {name}.")
    if callable(function := policy):
        return select_input(Scripted(lambda observation, _: function(observation))), no_command
    from offline_udrl.training.checkpoints import load_policy  # nothing else here needs torch

    agent = load_policy(str(policy))
    takes_images = bool(agent.design.layout.images)
    with state_env.make() as unwrapped:
        agent.check_fits(env if takes_images else unwrapped)
    return select_input(agent, takes_images=takes_images), agent.command(settings.desired_return)
