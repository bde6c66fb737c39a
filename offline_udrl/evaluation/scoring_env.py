"""The environment that a policy is scored in: its dataset's, or the one of `eval.env` and `eval.env_kwargs`."""

import copyreg
import dataclasses
import logging
from typing import Any

import gymnasium as gym
import numpy as np

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.settings import Eval
from offline_udrl.core.validation import Count, validate_setting
from offline_udrl.data.spaces import Actions, ObservationField, ObservationSpec
from offline_udrl.envs.environment import LEGACY_CONTACT_MARGINS, Environment

log = logging.getLogger(__name__)


def import_environment(settings: Eval, dataset_env: Environment | None) -> Eval:
    """Import the module that `settings.env` names, if any, and give equal environments equal settings.

    Args:
        settings: As the user gave them. Stored settings are never passed here, since a file must not import code.
        dataset_env: The dataset's environment.

    Returns:
        The settings to store. Their `env` has no module prefix, and is None if it is the dataset's.

    Raises:
        UserError: If the environment is not registered.
    """
    env_id = None if settings.env is None else Environment.named(settings.env).id
    if dataset_env and env_id == dataset_env.id:
        env_id = None
    if env_id is not None and env_id not in gym.registry:
        raise UserError(
            f"eval.env={env_id} is not a registered environment. If it is your own, name the module that registers "
            f"it, as in eval.env=your_module:{env_id}. {suggest_names(env_id, gym.registry)}"
        )
    return dataclasses.replace(
        settings, env=env_id, env_kwargs=dict(sorted((settings.env_kwargs or {}).items())) or None
    )


def resolve_environment(dataset_env: Environment | None, settings: Eval) -> Environment:
    """Describe the environment that `settings` score in.

    The dataset's environment keeps its other arguments and its time limit. Another environment has its own. Both get
    the dataset's wrappers, which shape what the policy observes.

    Args:
        dataset_env: The dataset's environment, or an earlier result for the same `settings`.
        settings: A result of `import_environment`.

    Returns:
        The environment, which is not made yet.
    """
    env = dataset_env
    if settings.env is not None and (env is None or env.id != settings.env):
        env = _replace_environment(dataset_env, settings.env)
    if env is None:
        raise UserError("the dataset names no environment, so eval.env_kwargs needs eval.env.")
    kwargs = dict(settings.env_kwargs or {})
    limit = validate_setting("eval.env_kwargs.max_episode_steps", kwargs.pop("max_episode_steps", None), Count | None)
    return dataclasses.replace(env, kwargs=env.kwargs | kwargs, time_limit=limit or env.time_limit)


def _replace_environment(dataset_env: Environment | None, env_id: str) -> Environment:
    env = Environment(env_id)
    env = dataclasses.replace(env, time_limit=env.spec().max_episode_steps)
    if dataset_env is None:
        return env
    # Wrappers that are registered with the dataset's environment are part of that environment.
    dataset_spec = gym.registry.get(dataset_env.id)
    registered_names = {wrapper.entry_point for wrapper in (dataset_spec.additional_wrappers if dataset_spec else ())}
    wrappers = tuple(wrapper for wrapper in dataset_env.wrappers if wrapper[0] not in registered_names)
    env = dataclasses.replace(env, wrappers=wrappers, time_limit=env.time_limit or dataset_env.time_limit)
    return env.with_legacy_margins(any(name == LEGACY_CONTACT_MARGINS for name, _ in wrappers))


def check_spaces(env: Environment, layout: ObservationSpec, actions: Actions, dataset_name: str) -> None:
    """Check that the policies of a dataset can act in `env`.

    Args:
        env: The environment to score in.
        layout: The observations that the policies take.
        actions: The actions that they give.
        dataset_name: Names the dataset in messages.

    Raises:
        UserError: If `env` cannot be made, or has other spaces.
    """
    with env.make() as simulator:
        env_layout = ObservationSpec.of(simulator.observation_space)
        env_actions = Actions.of(simulator.action_space, np.empty((0, 0)))
    has_actions = all(getattr(actions, name) == getattr(env_actions, name) for name in ("shape", "sizes", "starts"))
    if not (has_actions and _list_fields(layout) <= _list_fields(env_layout)):
        raise UserError(
            f"the policies of {dataset_name} take {layout} and give {actions}, but {env.id} gives {env_layout} and "
            f"takes {env_actions}. Set eval.env and eval.env_kwargs to an environment with the dataset's spaces."
        )
    if np.less(actions.low, env_actions.low).any() or np.greater(actions.high, env_actions.high).any():
        log.warning("the policies of %s give %s, past the bounds of %s", dataset_name, actions, env.id)


def _list_fields(layout: ObservationSpec) -> set[ObservationField]:
    return {*layout.parts, *(ObservationField(image.key, image.shape) for image in layout.images)}


def _reduce_settings(settings: Eval) -> tuple[Any, ...]:
    """A pickled `Environment` registers itself in a worker, which lacks what the user's own process registered."""
    return _restore_settings, (vars(settings), settings.env and Environment(settings.env))


def _restore_settings(fields: dict[str, Any], registered_env: Environment | None) -> Eval:
    return Eval(**fields)


copyreg.pickle(Eval, _reduce_settings)
