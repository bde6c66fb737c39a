"""`udrl tune`: the same number of trials for every method, and then the winners on seeds that tuning never used.

A search keeps no state of its own. Its sampler is seeded and is told the scores in rounds of a fixed size, and each
trial is an ordinary run in the store of trials. So a search that is started again finds its finished trials there, and
takes the same path, however many workers it has.
"""

import dataclasses
import logging
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import optuna

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.settings import FIRST_TUNING_SEED, Compute, Eval, Style, Train, Tune
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.data.dataset import Dataset
from offline_udrl.experiment import api
from offline_udrl.experiment.cluster import submit_jobs
from offline_udrl.experiment.jobs import Job, register_jobs
from offline_udrl.experiment.schedule import run_jobs
from offline_udrl.experiment.search import SearchSpace, build_search_spaces
from offline_udrl.methods.base import Method
from offline_udrl.methods.serialization import serialize_value
from offline_udrl.report.results import Results
from offline_udrl.store.records import SearchRecord, Trial
from offline_udrl.store.store import Store, Variant

log = logging.getLogger(__name__)

ROUND_SIZE = 5  # trials of each method that run at once. The first round is random, apart from its first trial


def tune(
    data: api.Datasets,
    methods: Method | Sequence[Method] = api.DEFAULT_METHODS,
    *,
    tuning: Tune = Tune(),
    search: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | Sequence[int] = 3,
    train: Train = Train(),
    evaluation: Eval = Eval(),
    compute: Compute = Compute(),
    style: Style = Style(),
    out: str | Path | None = None,
) -> Results:
    """Search each method's settings with the same budget, and then `compare` the winners.

    Args:
        data: One or more datasets, each a `Dataset` or whatever `load_dataset` takes.
        methods: One or more instances of `Method`. Each is the first trial of its search.
        tuning: The budget of each search.
        search: A search space for each method, by its name. The default is that of the nearest built-in method.
        seeds: How many training seeds the winners get, or a list of them.
        train: The network and the budget that all methods share.
        evaluation: How each policy is scored.
        compute: How the machine is used.
        style: What the tables and figures show.
        out: The output directory. The default is `results/DATASET`.

    Returns:
        The results of everything in `out`, with the trials in `trials`.
    """
    api.require_types([(tuning, Tune), (compute, Compute), (style, Style)])
    jobs, search = api.create_jobs(data, methods, seeds, train, evaluation), search or {}
    spaces = build_search_spaces(jobs, search)
    for name in search.keys() - spaces.keys():
        raise UserError(f"search has {name}, which is not the name of a method. {suggest_names(name, spaces)}")
    return tune_jobs(jobs, spaces, tuning, out, compute, style)


def tune_jobs(
    jobs: Sequence[Job],
    spaces: Mapping[str, SearchSpace],
    tuning: Tune,
    out: str | Path | None,
    compute: Compute,
    style: Style,
    *,
    executor: Any = None,
    unavailable: dict[str, str] | None = None,
) -> Results:
    """As `tune`, with `spaces` by the names of methods. The other arguments are those of `compare_jobs`."""
    reported_jobs = api.resolve_scoring_environments(jobs)
    store = api.open_output_directory(out, style, jobs, features=["search"])
    if unavailable:  # the winners would depend on which datasets happened to load
        raise UserError(next(iter(unavailable.values())))
    searches = {name: _Search(group, spaces[name], tuning) for name, group in _group_by_method(jobs).items()}
    for first_trial in range(0, tuning.trials, ROUND_SIZE):
        trial_count = min(ROUND_SIZE, tuning.trials - first_trial)
        log.info("trials %d to %d of %d", first_trial + 1, first_trial + trial_count, tuning.trials)
        _run_round(searches, trial_count, store.trials, compute, executor)

    winners = [job.with_settings(searches[job.method.name].best_settings) for job in reported_jobs]
    for job, variant in zip(jobs, register_jobs(winners, store), strict=True):
        variant.write_search(searches[job.method.name].describe(job.data))
    return api.compare_jobs(winners, out, compute, style, executor=executor, unavailable=unavailable)


def _run_round(
    searches: Mapping[str, "_Search"], trial_count: int, store: Store, compute: Compute, executor: Any
) -> None:
    """Run `trial_count` trials of each search at once, and tell each search their scores."""
    jobs = [job for search in searches.values() for job in search.suggest_trials(trial_count)]
    variants = dict(zip(map(id, jobs), register_jobs(jobs, store), strict=True))
    distinct = list({variants[id(job)].directory: job for job in jobs}.values())
    failures = submit_jobs(distinct, store, compute, executor) if executor else run_jobs(distinct, store, compute)
    for search in searches.values():
        search.record_scores(variants)
    if failed_names := [name for name, search in searches.items() if not search.has_score]:
        raise UserError(api.format_failures(failures, f"No trial of {' or '.join(failed_names)} finished."))
    if failures:
        log.warning("%s", api.format_failures(failures, "A trial that fails counts as the worst."))


def _group_by_method(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[job.method.name].append(job)
        first = groups[job.method.name][0]
        if (job.method, job.train, job.evaluation) != (first.method, first.train, first.evaluation):
            raise UserError(
                f"{job.method.name} is given with several settings. To search among them, list them under `search:`."
            )
    return groups


def _select_tuning_jobs(jobs: Sequence[Job], patterns: Sequence[str]) -> list[Job]:
    """Return the jobs whose dataset matches any of `patterns`, or all jobs if there is no pattern."""

    def is_match(job: Job, pattern: str) -> bool:
        return pattern in (job.data.info.name, job.data.info.label) or fnmatchcase(job.data.info.label, pattern)

    for pattern in patterns:
        if not any(is_match(job, pattern) for job in jobs):
            advice = suggest_names(pattern, [job.data.info.label for job in jobs])
            raise UserError(f"tune.datasets has {pattern}, which matches no dataset. {advice}")
    selected = [job for job in jobs if any(is_match(job, pattern) for pattern in patterns or ["*"])]
    for job in selected:
        if job.data.info.env is None:
            raise UserError(f"{job.data.info.name} has no environment to score trials in. Set dataset.env.")
    return selected


class _Search:
    """One method's trials. Each is scored at the headline command alone, in each tuning dataset's own environment."""

    def __init__(self, jobs: Sequence[Job], space: SearchSpace, tuning: Tune) -> None:
        self._space, self._seeds = space, tuple(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + tuning.seeds))
        evaluation = dataclasses.replace(jobs[0].evaluation, sweep=False, checkpoints=0, commands=None, horizons=None)
        evaluation = dataclasses.replace(evaluation, env=None, env_kwargs=None)
        self._jobs = [
            dataclasses.replace(job, seeds=self._seeds, evaluation=evaluation)
            for job in _select_tuning_jobs(jobs, tuning.datasets)
        ]
        self._is_normalised = all(job.data.info.reference for job in self._jobs)
        self._trial_settings: list[dict[str, Any]] = []
        self._trial_scores: list[np.ndarray] = []  # each has a score for each seed
        self._running: dict[optuna.Trial, list[Job]] = {}
        self._rollout_count = 0  # of the seeds that were scored
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(
                seed=0, n_startup_trials=ROUND_SIZE, multivariate=True, constant_liar=True
            )
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._study.enqueue_trial(space.to_parameters(space.get_settings(jobs[0])))

    def suggest_trials(self, trial_count: int) -> list[Job]:
        """Start `trial_count` trials, and return their jobs."""
        self._running = {}
        for _ in range(trial_count):
            trial = self._study.ask(self._space.distributions)
            self._trial_settings.append(settings := self._space.to_settings(trial.params) if trial.number else {})
            self._running[trial] = [job.with_settings(settings) for job in self._jobs]
        return [job for jobs in self._running.values() for job in jobs]

    def record_scores(self, variants: Mapping[int, Variant]) -> None:
        """Read the scores of the running trials from `variants`, which has each job's by the job's `id`."""
        for trial, jobs in self._running.items():
            returns = [_read_mean_returns(job, variants[id(job)]) for job in jobs]
            self._trial_scores.append(np.mean(list(map(self._scale_returns, jobs, returns)), axis=0))
            self._rollout_count += int(np.isfinite(np.array(returns)).sum()) * jobs[0].evaluation.episodes
            self._study.tell(trial, self._get_objective(trial.number))

    def _scale_returns(self, job: Job, returns: np.ndarray) -> np.ndarray:
        """Put several datasets on one scale, as the table's average does."""
        if self._is_normalised and (reference := job.data.info.reference):
            return reference.normalize(returns)
        return ReturnStatistics.of(job.data).to_range_percent(returns) if len(self._jobs) > 1 else returns

    def _get_objective(self, trial_index: int) -> float:
        return float(np.nan_to_num(self._trial_scores[trial_index].mean(), nan=-np.inf))

    @property
    def _best_index(self) -> int:
        """Of equal trials, the earliest."""
        return max(range(len(self._trial_scores)), key=self._get_objective)

    @property
    def best_settings(self) -> dict[str, Any]:
        return self._trial_settings[self._best_index]

    @property
    def has_score(self) -> bool:
        return bool(np.isfinite(self._trial_scores[self._best_index]).all())

    def describe(self, data: Dataset) -> SearchRecord:
        """Return the record that the winner's variant on `data` keeps of this search."""
        trials = [
            Trial(
                settings=self._space.get_settings(self._jobs[0].with_settings(settings)),
                scores=[None if np.isnan(score) else score for score in scores.tolist()],
            )
            for settings, scores in zip(self._trial_settings, self._trial_scores, strict=True)
        ]
        infos = [job.data.info for job in self._jobs]
        return SearchRecord(
            space=serialize_value(self._space.declared),
            trials=trials,
            best=self._best_index,
            seeds=self._seeds,
            datasets=[(info.name, info.ablation.settings if info.ablation else {}) for info in infos],
            scale="normalised score" if self._is_normalised else "% of data range" if len(infos) > 1 else "return",
            rollouts=self._rollout_count,
            used=any(job.data is data for job in self._jobs),
        )


def _read_mean_returns(job: Job, variant: Variant) -> np.ndarray:
    """Return each seed's mean return, or NaN where it failed."""
    records = [variant.get_run(seed).read_evaluation(job.evaluation, job.identity.scoring) for seed in job.seeds]
    return np.array([np.mean(record.episodes.achieved_return) if record else np.nan for record in records])
