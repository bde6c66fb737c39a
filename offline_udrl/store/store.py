"""An output directory's datasets and variants. A variant is one method with resolved settings on one dataset.

runs/DATASET-hash/dataset.json              a `DatasetRecord`
runs/DATASET-hash/asked/METHOD-hash.json    a `RequestRecord`
runs/DATASET-hash/tuned/METHOD-hash.json    a `SearchRecord`
runs/DATASET-hash/METHOD-hash/config.json   a `VariantRecord`
runs/DATASET-hash/METHOD-hash/seed-N/       a `Run`
trials/                                     another store, with the runs of tuning trials
stages/                                     another store, with the stages that methods train first

A directory is found by the identity in its record. The names in its path are those that it was created with.
"""

import contextlib
import itertools
import json
import logging
import os
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Eval
from offline_udrl.store import migrations
from offline_udrl.store.records import (
    DatasetRecord,
    EvaluationRecord,
    RequestRecord,
    ScoringCode,
    SearchRecord,
    UnavailableRecord,
    VariantRecord,
)
from offline_udrl.store.run import Run

log = logging.getLogger(__name__)

RUNS, UNAVAILABLE_RECORD = "runs", "unavailable.json"
_DATASET_RECORD, _VARIANT_RECORD = "dataset.json", "config.json"
_ONLINE_PATTERNS = (f"*/*/{migrations.ONLINE_RECORD}", f"*/{migrations.ONLINE_RECORD}")


@dataclass(frozen=True)
class Variant:
    directory: Path
    dataset: DatasetRecord
    config: VariantRecord

    @property
    def title(self) -> str:
        return f"{self.config.name} on {self.dataset.name}"

    def get_run(self, seed: int) -> Run:
        return Run(self.directory / f"seed-{seed}", seed)

    def list_runs(self) -> list[Run]:
        """Return the run of each seed that was ever requested, in the order of the seeds."""
        suffixes = [path.name.removeprefix("seed-") for path in self.directory.glob("seed-*")]
        return list(map(self.get_run, sorted(int(suffix) for suffix in suffixes if suffix.isdigit())))

    def read_evaluations(self, run: Run) -> list[EvaluationRecord]:
        """Return the evaluations of one of this variant's runs, oldest first."""
        evaluations = run.read_evaluations()
        if (path := run.directory / migrations.ONLINE_RECORD).exists():
            config, content = (json.loads(file.read_bytes()) for file in (self.directory / _VARIANT_RECORD, path))
            evaluations.insert(0, EvaluationRecord(**migrations.migrate_online_evaluation(config, content)))
        return [migrations.complete_evaluation(record, self.config.method, run.seed) for record in evaluations]

    def read_request(self) -> RequestRecord | None:
        """Return the latest request for these settings, if it was for this version of the code."""
        request = RequestRecord.read_optional(self._get_shared_path("asked"))
        return request if request and request.variant == self.directory.name else None

    def is_superseded(self) -> bool:
        """Return whether these settings have since been requested under other code."""
        return self._get_shared_path("asked").exists() and not self.read_request()

    def write_request(self, settings: Eval, code: ScoringCode, seeds: Sequence[int]) -> None:
        """Record that `seeds` were requested, so that whatever does not finish shows as missing."""
        if (path := self.directory.parent / _DATASET_RECORD).exists():
            dataset = DatasetRecord.read(path)  # another variant's request may have changed it
            if dataset.get_env_code(settings) != code.env:
                dataset.with_env_code(settings, code.env).write(path)
        with contextlib.suppress(OSError):  # on a full disk, the runs themselves fail and say so
            for seed in seeds:
                self.get_run(seed).directory.mkdir(exist_ok=True)
            request = RequestRecord(variant=self.directory.name, settings=settings, code=code, seeds=tuple(seeds))
            request.write_if_changed(self._get_shared_path("asked"))

    def read_search(self) -> SearchRecord | None:
        """Return the search that these settings won, if any."""
        return SearchRecord.read_optional(self._get_shared_path("tuned"))

    def write_search(self, search: SearchRecord) -> None:
        """Record `search`, unless a larger one has the same winner. A caption never understates the budget."""
        if (previous := self.read_search()) is None or previous.rollouts <= search.rollouts:
            created = (previous or search).created
            search.model_copy(update={"created": created}).write_if_changed(self._get_shared_path("tuned"))

    def rename(self, name: str) -> None:
        """Change the method's display name."""
        renamed = Variant(self.directory, self.dataset, self.config.model_copy(update={"name": name}))
        for category in ("asked", "tuned"):
            with contextlib.suppress(FileNotFoundError):
                self._get_shared_path(category).replace(renamed._get_shared_path(category))
        renamed.config.write(self.directory / _VARIANT_RECORD)

    def _get_shared_path(self, category: str) -> Path:
        """Return the path of a record that all versions of the code share."""
        return self.directory.parent / category / f"{files.make_slug(self.config.name)}-{self.config.settings_key}.json"


@dataclass(frozen=True)
class Store:
    """The records and policies under the output directory `root`."""

    root: Path

    @property
    def trials(self) -> "Store":
        return Store(self.root / "trials")

    @property
    def stages(self) -> "Store":
        return Store(self.root / "stages")

    def choose_launcher_directory(self) -> Path:
        """Return a new path for the logs of the jobs that this process submits to a cluster."""
        return self.root / "launcher" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"

    def get_video_path(self, variant: Variant, suffix: str) -> Path:
        return self.root / "videos" / f"{variant.directory.parent.name}-{variant.directory.name}{suffix}.mp4"

    def has_runs(self) -> bool:
        """Return whether there is any variant, not counting those in an archive."""
        return any(any(self.root.glob(pattern)) for pattern in (f"{RUNS}/*/*/{_VARIANT_RECORD}", *_ONLINE_PATTERNS))

    def list_variants(self) -> list[Variant]:
        """Return all variants, or raise `UserError` if there is none."""
        variants = []
        for directory in sorted({path.parents[1] for path in self.root.glob(f"{RUNS}/*/*/{_VARIANT_RECORD}")}):
            variants += _read_variants(directory, DatasetRecord.read(directory / _DATASET_RECORD), "*")
        online_paths = itertools.chain(*map(self.root.glob, _ONLINE_PATTERNS))
        for directory in sorted({path.parents[1] for path in online_paths}):
            dataset, config = migrations.migrate_online_config(json.loads((directory / _VARIANT_RECORD).read_bytes()))
            variants.append(Variant(directory, DatasetRecord(**dataset), VariantRecord(**config)))
        if not variants:
            raise UserError(f"there are no runs in {self.root}. Set out= to a directory that `udrl run` wrote.")
        return variants

    def list_seeds(self, dataset: DatasetRecord) -> list[int]:
        """Return the seeds that any method has been requested with on `dataset`."""
        variants = self.list_variants() if self.has_runs() else []
        matches = [variant for variant in variants if variant.dataset.identity == dataset.identity]
        return sorted({run.seed for variant in matches for run in variant.list_runs()})

    def register(self, entries: Sequence[tuple[DatasetRecord, VariantRecord]]) -> list[Variant]:
        """Return the variant of each pair of a dataset and a config, and create those that are new.

        A stored dataset or variant that differs only in its name is renamed, unless another entry has that name.
        """
        stored = {path.parent: DatasetRecord.read(path) for path in self.root.glob(f"{RUNS}/*/{_DATASET_RECORD}")}
        datasets = {(dataset.name, dataset.identity): dataset for dataset, _ in entries}
        registered = {key: self._register_dataset(dataset, stored, datasets) for key, dataset in datasets.items()}
        method_keys = {(config.name, config.identity) for _, config in entries}
        return [
            _register_variant(*registered[dataset.name, dataset.identity], config, method_keys)
            for dataset, config in entries
        ]

    def _register_dataset(
        self, dataset: DatasetRecord, stored: dict[Path, DatasetRecord], requested_keys: Collection[tuple[str, str]]
    ) -> tuple[Path, DatasetRecord]:
        if directory := _find_match(dataset, stored, requested_keys):
            previous = stored[directory]
            # The reference is no part of a run, and need be given only once.
            retained = {"created": previous.created, "reference": dataset.reference or previous.reference}
            dataset = dataset.model_copy(update=retained | previous.model_dump(include={"env_code", "other_env_codes"}))
        directory = directory or _choose_directory(self.root / RUNS, dataset, stored)
        dataset.write_if_changed(directory / _DATASET_RECORD)
        stored[directory] = dataset
        return directory, dataset

    def read_unavailable(self) -> list[str]:
        """Return the names of the datasets that the latest sweep could not load."""
        record = UnavailableRecord.read_optional(self.root / RUNS / UNAVAILABLE_RECORD)
        return list(record.reasons) if record else []

    def write_unavailable(self, reasons: dict[str, str]) -> None:
        """Record why each dataset of the latest sweep could not be loaded, by its name."""
        if reasons:
            UnavailableRecord(reasons=reasons).write(self.root / RUNS / UNAVAILABLE_RECORD)
        else:
            (self.root / RUNS / UNAVAILABLE_RECORD).unlink(missing_ok=True)


def find_stores(parent: Path) -> list[Path]:
    """Return the subdirectories of `parent` that hold runs."""
    return sorted(path.parent for path in parent.glob(f"*/{RUNS}"))


def _read_variants(directory: Path, dataset: DatasetRecord, pattern: str) -> list[Variant]:
    paths = sorted(directory.glob(f"{pattern}/{_VARIANT_RECORD}"))
    return [Variant(path.parent, dataset, VariantRecord.read(path)) for path in paths]


def _register_variant(
    parent: Path, dataset: DatasetRecord, config: VariantRecord, requested_keys: Collection[tuple[str, str]]
) -> Variant:
    stored = {variant.directory: variant.config for variant in _read_variants(parent, dataset, f"*-{config.identity}")}
    if directory := _find_match(config, stored, requested_keys):
        if (previous := stored[directory]).name != config.name:
            for variant in _read_variants(parent, dataset, "*"):  # earlier versions of the code are renamed too
                if variant.config.settings_key == previous.settings_key:
                    variant.rename(config.name)
        config = config.model_copy(update={"created": previous.created})
    else:
        directory = _choose_directory(parent, config, stored)
        if config.code_parts:
            _log_code_changes(config, _read_variants(parent, dataset, "*"))
    config.write_if_changed(directory / _VARIANT_RECORD)
    return Variant(directory, dataset, config)


def _find_match[T: (DatasetRecord, VariantRecord)](
    record: T, stored: dict[Path, T], requested_keys: Collection[tuple[str, str]]
) -> Path | None:
    """Return the directory with the identity of `record`, and with its name or else a name that is not requested."""
    names = {path: other.name for path, other in sorted(stored.items()) if other.identity == record.identity}
    exact = (path for path, name in names.items() if name == record.name)
    renamable = (path for path, name in names.items() if (name, record.identity) not in requested_keys)
    return next(itertools.chain(exact, renamable), None)


def _choose_directory(parent: Path, record: DatasetRecord | VariantRecord, used: Collection[Path]) -> Path:
    """Return a path that is not in `used`. A renamed record keeps its path, so the first choice may be."""
    stems = (files.make_slug(record.name) + f"-{number}" * (number > 1) for number in itertools.count(1))
    return next(path for stem in stems if (path := parent / f"{stem}-{record.identity}") not in used)


def _log_code_changes(config: VariantRecord, variants: Iterable[Variant]) -> None:
    """Say why a method of the user's is trained again, if its previous variant had other code."""
    earlier = [variant.config for variant in variants if variant.config.name == config.name]
    previous = max(earlier, key=lambda other: other.created, default=config).code_parts
    if previous and (changed := {name for name, _ in previous.items() ^ config.code_parts.items()}):
        log.info("%s is trained again, because this changed: %s", config.name, ", ".join(sorted(changed)[:8]))
