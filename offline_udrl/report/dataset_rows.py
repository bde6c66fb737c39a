"""The datasets of a report, each with the label of its row."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offline_udrl.core import files
from offline_udrl.core.settings import Eval, Style
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Reference
from offline_udrl.envs.environment import Environment
from offline_udrl.report.labels import ABLATIONS, ENV_KEY, ENV_KWARGS_PREFIX, Label, build_labels
from offline_udrl.store.records import DatasetRecord


@dataclass(frozen=True)
class DatasetRow:
    """One dataset of a report.

    Attributes:
        record: None for a dataset that could not be loaded.
        profile: None for such a dataset, and for an online run that began with no data.
        settings: Whatever the label may show.
        env_settings: Those of `settings` that replace the dataset's environment. `record` then has the replacement.
    """

    label: Label
    record: DatasetRecord | None = None
    profile: ReturnStatistics | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    env_settings: dict[str, Any] = field(default_factory=dict)

    @property
    def reference(self) -> Reference | None:
        return self.record.reference if self.record else None

    @property
    def has_env(self) -> bool:
        return bool(self.record and self.record.env)

    @property
    def task(self) -> str:
        """Equal for datasets whose raw returns are on one scale."""
        return repr(_list_task_settings(self.record)) if self.record else ""

    def describe_environment(self) -> str:
        """Return the environment in words. Only an argument's name stands for a long value, such as a maze's map."""
        if not (self.record and (env := self.record.env)):
            return ""
        details = [f"{key}={value}" if len(str(value)) <= 24 else f"a given {key}" for key, value in env.kwargs.items()]
        details += [name for name, _ in _list_task_settings(self.record)["wrappers"]]
        details += [f"a limit of {self.record.time_limit:,} steps"] if self.record.time_limit else []
        return f"{env.id}{' with ' * bool(details)}{', '.join(details)}"

    def normalize(self, returns: Any) -> Any:
        """Return `returns` as normalised scores, which are NaN without a reference."""
        return self.reference.normalize(returns) if self.reference else returns * np.nan

    def get_units(self, style: Style) -> str:
        return "normalised score" if style.normalise and self.reference else "return"

    def to_units(self, returns: Any, style: Style) -> Any:
        """Return `returns` as the main table shows them."""
        return self.normalize(returns) if style.normalise and self.reference else returns

    def to_range_percent(self, returns: Any) -> Any:
        assert self.profile
        return self.profile.to_range_percent(returns)


def build_dataset_rows(records: Sequence[DatasetRecord]) -> list[DatasetRow]:
    """Return a row for each of `records`, labelled by whatever tells it from the others of its name."""
    settings = [
        _list_task_settings(record) | {"data": "+".join([record.hash[:6], *record.changes])} | record.ablation
        for record in records
    ]
    names = [record.name for record in records]
    labels = build_labels(list(zip(names, settings, strict=True)), ABLATIONS)
    if len({label.text for label in labels}) < len(labels):  # different data of one name was mixed in
        for record, values in zip(records, settings, strict=True):
            values |= {"mix": f"{values['mix']}-{files.hash_json(record.hash)[:4]}"} if "mix" in values else {}
        labels = build_labels(list(zip(names, settings, strict=True)), ABLATIONS)
    profiles = [
        ReturnStatistics(np.array(record.returns), np.array(record.lengths), record.withheld)
        if record.returns
        else None
        for record in records
    ]
    return list(map(DatasetRow, labels, records, profiles, settings))


def list_env_settings(evaluation: Eval) -> dict[str, Any]:
    """Return `eval.env` and each of `eval.env_kwargs`, where given, by their full keys."""
    arguments = {ENV_KWARGS_PREFIX + key: value for key, value in (evaluation.env_kwargs or {}).items()}
    return ({ENV_KEY: evaluation.env} if evaluation.env else {}) | arguments


def build_other_env_rows(row: DatasetRow, scorings: Sequence[tuple[Eval, Environment | None]]) -> list[DatasetRow]:
    """Return the rows of a dataset's policies in other environments.

    Args:
        row: The dataset's own row.
        scorings: The settings of each row, and its environment, which is None if nothing has been scored there.
    """
    assert row.record
    entries = [(row.label.name, list_env_settings(evaluation)) for evaluation, _ in scorings]
    labels, rows = build_labels(entries, [key for _, settings in entries for key in settings]), []
    for (evaluation, env), (_, settings), label in zip(scorings, entries, labels, strict=True):
        env = env or Environment(evaluation.env or getattr(row.record.env, "id", ""), evaluation.env_kwargs or {})
        record = row.record.model_copy(update={"env": env, "time_limit": env.time_limit, "d4rl": None})
        label = dataclasses.replace(row.label, settings=row.label.settings + label.settings)
        rows.append(DatasetRow(label, record, row.profile, row.settings | settings, settings))
    return rows


def _list_task_settings(record: DatasetRecord) -> dict[str, Any]:
    env = record.env
    return {
        "env": env.id if env else None,
        "env_kwargs": env.kwargs if env else {},
        "wrappers": [(name.rpartition(":")[2], kwargs) for name, kwargs in (env.wrappers if env else ())],
        "time_limit": record.time_limit,
    }
