"""A job is one method on one dataset, for several seeds."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, cast

import torch

from offline_udrl.core.fingerprint import hash_package_modules
from offline_udrl.core.settings import Eval, Source, Train
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Dataset
from offline_udrl.evaluation.sweep import plan_commands
from offline_udrl.experiment.identity import CodeIdentity, describe_dataset
from offline_udrl.methods.base import Method, design_stage
from offline_udrl.methods.serialization import serialize_value
from offline_udrl.policies.policy import Policy
from offline_udrl.sources import match
from offline_udrl.store.records import VariantRecord
from offline_udrl.store.run import Run
from offline_udrl.store.store import Store, Variant
from offline_udrl.training.loop import Trainer, resolve_settings


class TrainingLoop(Protocol):
    """Some seeds in training, offline or online. `Trainer` documents each member."""

    curves: list[list[list[float]]]
    metrics: list[list[tuple[int, str, float]]]

    @property
    def progress(self) -> float: ...
    def run(self) -> Iterator[Any]: ...
    def take_snapshots(self) -> dict[int, list[Policy]]: ...
    def get_state(self, index: int) -> dict[str, Any]: ...
    def get_result(self, index: int) -> tuple[Policy, ReturnStatistics, dict[str, Any]]: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to train and how to score it.

    Attributes:
        data: The dataset, after `prepare`.
        source: Lets another machine load the dataset for itself.
        identity: Computed when the job is created. `dataclasses.replace` carries it over.
        is_stage: Whether another job trains this one first, and keeps all of its networks.
    """

    loop_module: ClassVar[str] = Trainer.__module__
    report_features: ClassVar[tuple[str, ...]] = ()

    data: Dataset
    method: Method
    train: Train
    evaluation: Eval
    seeds: tuple[int, ...]
    source: Source | None = None
    identity: CodeIdentity = None  # type: ignore[assignment]
    is_stage: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", self.identity or CodeIdentity.compute(self.method, self.data.info.env))
        object.__setattr__(self, "evaluation", resolve_guidance(self.evaluation, self.method))

    @property
    def title(self) -> str:
        return f"{self.method.name} on {self.data.info.label}"

    @property
    def max_group_size(self) -> int:
        """The most seeds that train together."""
        return 5 if self.method.replayable and not self.data.frames else 1

    @property
    def updates(self) -> int:
        return resolve_settings(self.train, self.method, self.data).updates or 0

    @property
    def snapshot_updates(self) -> list[int]:
        return list_snapshot_updates(self.updates, self.evaluation)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return the job with other `settings`, whose keys are fields of the method or `train.*` settings."""
        train_fields = {key.removeprefix("train."): value for key, value in settings.items() if "." in key}
        method = dataclasses.replace(self.method, **{key: value for key, value in settings.items() if "." not in key})
        identity = self.identity.with_fields({key: getattr(method, key) for key in settings if "." not in key})
        train = dataclasses.replace(self.train, **train_fields)
        return dataclasses.replace(self, method=method, train=train, identity=identity)

    def list_stages(self) -> dict[str, "Job"]:
        """Return the jobs that are trained before this one, by the name of their stage."""
        shared: dict[str, Any] = {"data": self.data, "train": self.train, "seeds": self.seeds, "evaluation": Eval()}
        return {name: Job(method=stage, is_stage=True, **shared) for name, stage in self.method.build_stages().items()}

    def create_loop(
        self,
        runs: Sequence[Run],
        device: torch.device,
        states: Sequence[dict[str, Any]],
        stage_weights: Sequence[dict[str, Any]],
    ) -> TrainingLoop:
        """Return the loop that trains `runs` together, from scratch or from their `states`."""
        seeds = [run.seed for run in runs]
        design = design_stage(self.method, self.data, self.train) if self.is_stage else None
        return Trainer(
            self.method, self.data, self.train, seeds, device, states, design, self.snapshot_updates, stage_weights
        )

    def count_rollouts(self) -> int:
        """Return the episodes that scoring one seed takes. This raises for a setting that cannot be scored."""
        if self.data.info.env is None:
            return 0
        design = self.method.design(self.data, self.train)
        commands = plan_commands(design, ReturnStatistics.of(self.data), self.evaluation)
        return self.evaluation.episodes * (sum(map(len, commands.values())) + len(self.snapshot_updates))

    def describe(self) -> VariantRecord:
        """Return all that the trained policies depend on, beside the dataset."""
        identity = self.identity
        resolved_names = ("name", "batch_size", "learning_rate", "budget")  # these are in `name` and in `train`
        method = {"class": type(self.method).__name__}
        method |= {name: value for name, value in identity.fields.items() if name not in resolved_names}
        default_budget = next(field.default for field in dataclasses.fields(self.method) if field.name == "budget")
        modules = [self.loop_module, match.__name__, *identity.fingerprint.package_modules]
        return VariantRecord(
            name=self.method.name,
            method=method | ({"code": identity.user_code} if identity.user_code else {}),
            train=serialize_value(dataclasses.asdict(resolve_settings(self.train, self.method, self.data))),
            training_code=hash_package_modules(modules),
            code_parts=identity.fingerprint.parts,
            budget_factor=None if self.train.updates else self.method.budget / cast(float, default_budget),
        )


def register_jobs(jobs: Sequence[Job], store: Store) -> list[Variant]:
    """Record `jobs` in `store` before they start, and return the variant of each."""
    describe = functools.cache(describe_dataset)
    variants = store.register([(describe(job.data), job.describe()) for job in jobs])
    for job, variant in zip(jobs, variants, strict=True):
        variant.write_request(job.evaluation, job.identity.scoring, job.seeds)
    return variants


def resolve_guidance(evaluation: Eval, method: Method) -> Eval:
    """Return `evaluation` with the guidance weight that `method` acts with, which is None if it has no such field."""
    default = getattr(method, "guidance", None)
    guidance = default if None in (default, evaluation.guidance) else evaluation.guidance
    return dataclasses.replace(evaluation, guidance=guidance)


def apply_guidance(evaluation: Eval, method: Method) -> Method:
    """Return `method` with the weight that `resolve_guidance` chose."""
    if evaluation.guidance is None:
        return method
    return dataclasses.replace(method, guidance=evaluation.guidance)  # type: ignore[call-arg]


def list_snapshot_updates(update_count: int, evaluation: Eval) -> list[int]:
    """Return the updates, before the last, at which `eval.checkpoints` keeps a copy of the policy to score."""
    return sorted({update_count * index // evaluation.checkpoints for index in range(1, evaluation.checkpoints)} - {0})
