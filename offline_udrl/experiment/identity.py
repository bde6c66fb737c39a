"""What a run depends on, as records and hashes. A stored run is reused only if all of this is unchanged."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gymnasium.envs.registration import load_env_creator

from offline_udrl.core import files, provenance
from offline_udrl.core.fingerprint import Fingerprint, compute_fingerprint, hash_package_modules
from offline_udrl.data.dataset import Dataset
from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation import sweep
from offline_udrl.methods.base import Method
from offline_udrl.methods.serialization import (
    fingerprint_class,
    get_acting_class,
    is_builtin,
    serialize_fields,
    serialize_value,
)
from offline_udrl.store.records import DatasetRecord, ScoringCode
from offline_udrl.training import checkpoints

_LIBRARIES = {"gymnasium", "gymnasium_robotics", "minigrid", "ale_py"}  # their environments count by version


@dataclass(frozen=True)
class CodeIdentity:
    """A method's fields and code and its environment's code, hashed once, before any of that code runs.

    Attributes:
        fields: The method's fields as JSON.
        fingerprint: Of the method's class.
        user_code: The hash of that fingerprint, or None for a built-in class.
        scoring: The hashes that a stored policy's score depends on.
    """

    fields: dict[str, Any]
    fingerprint: Fingerprint
    user_code: str | None
    scoring: ScoringCode

    @classmethod
    def compute(cls, method: Method, env: Environment | None) -> Self:
        fingerprint = fingerprint_class(type(method))
        user_code = None if is_builtin(type(method)) else fingerprint.hash
        return cls(serialize_fields(method), fingerprint, user_code, hash_scoring_code(env, method))

    def with_fields(self, fields: Mapping[str, Any]) -> Self:
        """Return the identity of the same code with other values for some `fields`."""
        return dataclasses.replace(self, fields=self.fields | serialize_value(fields))


def hash_scoring_code(env: Environment | None, method: Method | None) -> ScoringCode:
    """Hash the code that scores a policy of `method` in `env`. `method` is None for a policy trained elsewhere."""
    acting_modules = fingerprint_class(get_acting_class(method)).package_modules if method else ()
    suite = hash_package_modules([sweep.__name__, checkpoints.__name__, *acting_modules])
    return ScoringCode(suite=suite, env=_hash_environment(env) if env else None)


def _hash_environment(env: Environment) -> str:
    """Return a hash of the environment's code or, if that is Gymnasium's alone, just the simulator's versions."""
    spec = env.spec()
    if str(spec.entry_point).startswith("gymnasium.envs.") and not (spec.kwargs or spec.additional_wrappers):
        return provenance.describe_simulator(env.engine)
    entry_points: list[Any] = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    creators = [load_env_creator(entry) if isinstance(entry, str) else entry for entry in entry_points]
    packages = {str(getattr(creator, "__module__", "")).partition(".")[0] for creator in creators}
    arguments = [spec.kwargs, *(wrapper.kwargs for wrapper in spec.additional_wrappers)]
    fingerprint = compute_fingerprint([creators, arguments], packages - {*_LIBRARIES, "functools"})
    versions = [provenance.get_versions().get(package.replace("_", "-")) for package in sorted(packages & _LIBRARIES)]
    package_hash = hash_package_modules(fingerprint.package_modules)
    return files.hash_json([fingerprint.hash, package_hash, provenance.describe_simulator(env.engine), versions])


def describe_dataset(data: Dataset) -> DatasetRecord:
    """Return the record that the store keeps of `data`."""
    info = data.info
    return DatasetRecord(
        name=info.name,
        hash=info.hash,
        changes=info.changes,
        env=info.env,
        time_limit=info.time_limit,
        ablation=info.ablation.settings if info.ablation else {},
        d4rl=info.d4rl,
        rule=info.rule,
        caveats=data.list_caveats(),
        steps=len(data),
        withheld=info.ablation.withheld if info.ablation else None,
        reference=info.reference,
        returns=data.returns[data.complete & info.rewarded].tolist(),
        lengths=data.lengths[data.complete & info.rewarded].tolist(),
    )
