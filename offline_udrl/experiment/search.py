"""A method's search space, as it is declared and as Optuna's distributions."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.user_code import CONF, describe_exception
from offline_udrl.experiment.jobs import Job
from offline_udrl.methods.base import Method
from offline_udrl.methods.serialization import is_builtin, serialize_value
from offline_udrl.policies.policy import Networks, Policy
from offline_udrl.policies.randomness import seed_global_generators

log = logging.getLogger(__name__)

_OPTIMISER_SETTINGS = ("learning_rate", "weight_decay")

_FORMS = "a list of choices, {log: [low, high]}, {uniform: [low, high]} or {int: [low, high]}"


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """The ranges of some fields of a method, or of `train.*` settings. Optuna sees only the index of a choice."""

    declared: dict[str, Any]
    integer_keys: Collection[str] = ()

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {key: _parse_range(key, value, key in self.integer_keys) for key, value in self.declared.items()}

    def to_settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings for Optuna's `parameters`. A real number has three digits, so a paper can state it."""
        settings = {}
        for key, declared in self.declared.items():
            if isinstance(declared, list | tuple):
                settings[key] = declared[parameters[key]]
            else:
                settings[key] = float(f"{value:.3g}") if isinstance(value := parameters[key], float) else value
        return settings

    def to_parameters(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return Optuna's parameters for the point of the space that is nearest to `settings`."""
        parameters = {}
        for key, distribution in self.distributions.items():
            if isinstance(distribution, FloatDistribution | IntDistribution):
                parameters[key] = min(max(settings[key] or 0, distribution.low), distribution.high)
            else:
                choices = serialize_value(self.declared[key])
                parameters[key] = choices.index(settings[key]) if settings[key] in choices else 0
        return parameters

    def get_settings(self, job: Job) -> dict[str, Any]:
        """Return the values that `job` has for the settings of this space."""
        values = job.identity.fields | job.describe().train
        return {key: values[key.removeprefix("train.")] for key in self.declared}


def build_search_spaces(
    jobs: Sequence[Job], declared: Mapping[str, Any], fixed_keys: Collection[str] = ()
) -> dict[str, SearchSpace]:
    """Return `build_search_space` for each method of `jobs`. The result and `declared` are by the methods' names."""
    jobs_by_name = {job.method.name: job for job in jobs}
    return {name: build_search_space(job, declared.get(name), fixed_keys) for name, job in jobs_by_name.items()}


def build_search_space(job: Job, declared: Any, fixed_keys: Collection[str] = ()) -> SearchSpace:
    """Check a search space against `job`, and leave out the settings that the user fixed.

    Args:
        job: Any job of the method.
        declared: A range for each setting. With None, the space is that of the nearest built-in base class, less
            the settings that the method's own optimiser ignores.
        fixed_keys: The settings that were given on the command line.
    """
    declared = _inherit_space(job) if declared is None else declared
    if not isinstance(declared, Mapping):
        raise UserError(f"the search space of {job.method.name} should give each setting {_FORMS}.")
    valid_keys = [field.name for field in dataclasses.fields(job.method) if field.name != "name"]
    valid_keys += [f"train.{field.name}" for field in dataclasses.fields(job.train)]
    for key in declared:
        if key not in valid_keys:
            raise UserError(f"the search space of {job.method.name} has {key}. {suggest_names(str(key), valid_keys)}")
    fixed_names = {key.removeprefix("train.") for key in fixed_keys}
    fixed_names |= {key for key in ("learning_rate", "batch_size") if getattr(job.train, key)}
    searched = {key: value for key, value in declared.items() if key.removeprefix("train.") not in fixed_names}
    if not searched:
        cause = f"all of {', '.join(declared)} are given" if declared else "its search space is empty"
        raise UserError(f"there is nothing left to search for {job.method.name}: {cause}.")
    integer_keys = [key for key, value in SearchSpace(searched).get_settings(job).items() if type(value) is int]
    space = SearchSpace(searched, integer_keys)
    for key, distribution in space.distributions.items():  # so that a value out of range is refused before any trial
        is_numeric = isinstance(distribution, FloatDistribution | IntDistribution)
        for value in (distribution.low, distribution.high) if is_numeric else searched[key]:  # type: ignore[attr-defined]
            job.with_settings({key: value})
    return space


def _inherit_space(job: Job) -> dict[str, Any]:
    space, name = _read_builtin_space(type(job.method)), job.method.name
    if type(job.method).optimiser is Method.optimiser:
        return space
    ignored_keys = _find_ignored_settings(job, [key for key in _OPTIMISER_SETTINGS if key in space])
    if len(ignored_keys) == len(space):
        raise UserError(
            f"there is nothing left to search for {name}: its optimiser ignores {' and '.join(ignored_keys)}. Pass "
            f"self.{ignored_keys[0]} to the optimiser, or give the method a search space of its own."
        )
    for key in ignored_keys:
        log.warning("%s is not searched for %s, because its optimiser ignores that setting", key, name)
    return {key: value for key, value in space.items() if key not in ignored_keys}


def _find_ignored_settings(job: Job, keys: Sequence[str]) -> list[str]:
    """Return those of `keys` whose value changes no option of any parameter group of the method's optimisers."""

    def list_options(key: str, value: float) -> str:
        optimisers: Any = dataclasses.replace(job.method, **{key: value}).optimiser(networks)  # type: ignore[arg-type]
        optimisers = optimisers.values() if isinstance(optimisers, Mapping) else [optimisers]
        return repr([group | {"params": None} for optimiser in optimisers for group in optimiser.param_groups])

    try:
        with seed_global_generators(0):
            policy = Policy(job.method, job.method.design(job.data, job.train))
            networks = Networks({**policy.networks, **job.method.other_networks(policy.sizes, policy.networks.policy)})
            return [key for key in keys if list_options(key, 1e-4) == list_options(key, 1e-2)]
    except (Exception, SystemExit) as error:  # an error in the method is reported by its trials
        reason = describe_exception(error)
        log.warning("cannot tell which settings the optimiser of %s uses (%s)", job.method.name, reason)
        return []


def _read_builtin_space(cls: type) -> dict[str, Any]:
    configs = [yaml.safe_load(path.read_bytes()) for path in sorted(CONF.glob("method/*.yaml"))]
    spaces = {config["_target_"]: config["search"] for config in configs if "search" in config}
    targets = (f"offline_udrl.{base.__name__}" for base in cls.__mro__ if is_builtin(base))
    return dict(next((spaces[target] for target in targets if target in spaces), spaces["offline_udrl.BC"]))


def _parse_range(key: str, declared: Any, is_integer: bool) -> BaseDistribution:
    try:
        if isinstance(declared, list | tuple):
            return CategoricalDistribution(range(len(declared)))
        ((form, (low, high)),) = declared.items()
        is_log = {"log": True, "uniform": False, "int": False}[form]
        if is_integer or form == "int":
            return IntDistribution(int(low), int(high), log=is_log)
        return FloatDistribution(float(low), float(high), log=is_log)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"the search space has {key}: {declared}. Write {_FORMS}, with 0 < low for log.") from error
