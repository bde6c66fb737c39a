"""From a variant's records to the results behind the cells of a table, and which of those the latest code gave."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from offline_udrl.core.settings import Eval
from offline_udrl.envs.environment import Environment
from offline_udrl.store.records import (
    EvaluationRecord,
    RequestRecord,
    RunRecord,
    ScoringCode,
    SearchRecord,
    VariantRecord,
)
from offline_udrl.store.run import Run
from offline_udrl.store.store import Variant

# Evaluations that agree on these, and on their code, add commands to one curve. Any other makes a cell of its own.
_PROTOCOL_FIELDS = ("episodes", "greedy", "guidance", "goal", "seed")
Status = Literal["done", "trained", "failed", "missing", "stale"]


@dataclass(frozen=True)
class SeedResult:
    """One seed of a cell. It has `evaluations` only if its status is "done"."""

    run: Run
    record: RunRecord
    status: Status
    reason: str | None = None
    evaluations: tuple[EvaluationRecord, ...] = ()


class Recency(NamedTuple):
    """Of the cells with the same settings, the one with the highest of these is shown."""

    is_requested: bool
    has_requested_code: bool
    created: float


@dataclass
class CellResult:
    """One method with one set of settings on one dataset, as one version of the code trained and scored it.

    Attributes:
        dataset: The text of the dataset's label.
        settings: Whatever the method's label may show.
        is_stale: Whether the environment's code has changed since.
        evaluation: The settings that it was scored with, or is to be.
    """

    dataset: str
    config: VariantRecord
    settings: dict[str, Any]
    code: ScoringCode
    recency: Recency
    search: SearchRecord | None
    is_stale: bool
    evaluation: Eval
    seeds: list[SeedResult] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def is_started(self) -> bool:
        return any(seed.status != "missing" for seed in self.seeds)

    @property
    def scored_count(self) -> int:
        return sum(seed.status == "done" for seed in self.seeds)

    @property
    def env(self) -> Environment | None:
        """Where it was scored, if that is not the dataset's environment."""
        return next((record.env for seed in self.seeds for record in seed.evaluations), None)

    @property
    def settings_key(self) -> str:
        return repr((self.dataset, self.name, sorted(self.settings.items())))


def read_cell_results(variant: Variant, dataset: str) -> list[CellResult]:
    """Return a result for each protocol and version of the code that `variant` was scored with, or is to be."""
    request, search, runs = variant.read_request(), variant.read_search(), variant.list_runs()
    protocols: dict[str, EvaluationRecord | RequestRecord | None] = (
        {_get_protocol_key(request): request} if request else {}
    )
    evaluations: dict[str, dict[int, list[EvaluationRecord]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for evaluation in variant.read_evaluations(run):
            protocols[key := _get_protocol_key(evaluation)] = evaluation
            evaluations[key][run.seed].append(evaluation)
    scored_seeds = {seed for by_seed in evaluations.values() for seed in by_seed}
    has_env = bool(variant.dataset.env or (request and request.settings.env))
    unscored_results = [_read_unscored_result(run, has_env) for run in runs]

    cells = []
    for key, protocol in (protocols or {"": None}).items():
        settings, code = _list_settings(variant.config, search), protocol.code if protocol else ScoringCode()
        if protocol:
            settings |= {f"eval.{name}": getattr(protocol.settings, name) for name in _PROTOCOL_FIELDS}
        settings |= {"acting": "edited"} if code.method else {}
        evaluation_settings = protocol.settings if protocol else Eval()
        simulator = protocol.simulator if isinstance(protocol, EvaluationRecord) else None
        is_stale = code.env is not None and variant.dataset.get_env_code(evaluation_settings) not in (
            None,
            code.env,
            simulator,
        )
        has_requested_code = request is not None and request.code.suite == code.suite
        if request:  # it names the code of its own environment alone
            is_requested_env = request.settings.env == evaluation_settings.env
            has_requested_code &= request.code.env == code.env if is_requested_env else not is_stale
        recency = Recency(request is not None, has_requested_code, variant.config.created)
        cell = CellResult(dataset, variant.config, settings, code, recency, search, is_stale, evaluation_settings)
        cells.append(cell)

        # A seed that only another protocol has scored is not missing from this one, unless it was requested.
        expected_seeds = set(range(max(evaluations[key], default=-1) + 1))
        expected_seeds |= set(request.seeds if request and key == _get_protocol_key(request) else ())
        for result in unscored_results:
            if seed_evaluations := evaluations[key].get(seed := result.run.seed):
                cell.seeds.append(_add_evaluations(result, seed_evaluations))
            elif seed in expected_seeds or seed not in scored_seeds:
                cell.seeds.append(result)
    return cells


def merge_cells(cells: list[CellResult]) -> list[CellResult]:
    """Join the seeds of cells that several stores have under the same code. A seed that both have counts once."""
    merged: dict[tuple[str, str, ScoringCode], CellResult] = {}
    for cell in cells:
        if (first := merged.setdefault((cell.settings_key, cell.config.identity, cell.code), cell)) is not cell:
            best_last = sorted([*cell.seeds, *first.seeds], key=lambda seed: seed.status == "done")
            first.seeds = [result for _, result in sorted({seed.run.seed: seed for seed in best_last}.items())]
            first.recency = max(first.recency, cell.recency)
    return list(merged.values())


def select_latest(cells: list[CellResult]) -> list[CellResult]:
    """Where several versions of the code ran the same settings, keep only the one that was last requested."""
    latest = {cell.settings_key: cell for cell in sorted(cells, key=lambda cell: cell.recency)}
    return [cell for cell in cells if latest[cell.settings_key] is cell]


def _list_settings(config: VariantRecord, search: SearchRecord | None) -> dict[str, Any]:
    settings = config.method | config.train | {"learning": config.learning}
    if config.budget_factor:  # the number of updates follows the size of the data, but they make one column
        settings["updates"] = "auto" if config.budget_factor == 1 else f"auto×{config.budget_factor:g}"
    settings |= {f"online.{key}": value for key, value in (config.online or {}).items() if key != "watching"}
    if search:  # the winners on different datasets make one column
        searched_keys = {key.removeprefix("train.") for key in search.trials[0].settings}
        searched_keys |= {"updates"} if "budget" in searched_keys else set()
        settings = {key: value for key, value in settings.items() if key not in searched_keys}
        settings |= {"tuned": True, "search": search.created}  # `read_result_set` numbers the searches
    return settings


def _get_protocol_key(record: EvaluationRecord | RequestRecord) -> str:
    return repr([*(getattr(record.settings, name) for name in (*_PROTOCOL_FIELDS, "env", "env_kwargs")), record.code])


def _read_unscored_result(run: Run, has_env: bool) -> SeedResult:
    record, failure = run.read_record(), run.read_failure()
    status: Status = "trained" if record and not has_env else "failed" if failure else "missing"
    return SeedResult(run, record or RunRecord(), status, failure.reason if failure else None)


def _add_evaluations(result: SeedResult, evaluations: list[EvaluationRecord]) -> SeedResult:
    returns = (value for evaluation in evaluations for value in evaluation.episodes.achieved_return)
    if not all(map(math.isfinite, returns)):  # format 1 stored these
        return SeedResult(result.run, result.record, "failed", "the return of an episode is NaN or infinite")
    return SeedResult(result.run, result.record, "done", None, tuple(evaluations))
