"""`udrl run` as a Python call."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Compute, Eval, Style, Train, parse_seeds
from offline_udrl.data.dataset import Dataset
from offline_udrl.evaluation.scoring_env import check_spaces, import_environment, resolve_environment
from offline_udrl.experiment.cluster import submit_jobs
from offline_udrl.experiment.identity import hash_scoring_code
from offline_udrl.experiment.jobs import Job
from offline_udrl.experiment.schedule import run_jobs
from offline_udrl.experiment.workers import Failure
from offline_udrl.methods.base import Method
from offline_udrl.methods.bc import BC
from offline_udrl.methods.filtered_bc import FilteredBC
from offline_udrl.methods.rwr import RWR
from offline_udrl.methods.udrl import UDRL
from offline_udrl.report.file_names import list_report_files
from offline_udrl.report.outputs import check_outputs
from offline_udrl.report.results import IncompleteError, Results, load_results
from offline_udrl.report.style import check_style
from offline_udrl.sources.load import as_dataset, prepare
from offline_udrl.store.archive import restore_records
from offline_udrl.store.store import Store

DEFAULT_METHODS: tuple[Method, ...] = (BC(), FilteredBC(), RWR(), UDRL())
Datasets = Dataset | str | Path | Sequence[Dataset | str | Path]


def compare(
    data: Datasets,
    methods: Method | Sequence[Method] = DEFAULT_METHODS,
    *,
    seeds: int | Sequence[int] = 3,
    train: Train = Train(),
    evaluation: Eval = Eval(),
    compute: Compute = Compute(),
    style: Style = Style(),
    out: str | Path | None = None,
) -> Results:
    """Train and score each method on each dataset, skipping what `out` already holds, and write the report there.

    Args:
        data: One or more datasets, each a `Dataset` or whatever `load_dataset` takes.
        methods: One or more instances of `Method`.
        seeds: How many training seeds, or a list of them.
        train: The network and the budget that all methods share.
        evaluation: How each policy is scored.
        compute: How the machine is used.
        style: What the tables and figures show.
        out: The output directory. The default is `results/DATASET`.

    Returns:
        The results of everything in `out`, including earlier runs.

    Raises:
        UserError: For bad input or, once the rest is reported, if any job failed.
    """
    require_types([(compute, Compute), (style, Style)])
    return compare_jobs(create_jobs(data, methods, seeds, train, evaluation), out, compute, style)


def create_jobs(data: Any, methods: Any, seeds: int | Sequence[int], train: Train, evaluation: Eval) -> list[Job]:
    """Return a job for each dataset and method. The arguments are those of `compare`."""
    seed_list, methods = parse_seeds(seeds), list(methods) if isinstance(methods, list | tuple) else [methods]
    if not methods or not all(isinstance(method, Method) for method in methods):
        raise UserError(f"methods should be instances such as [BC(), UDRL()], not {methods}.")
    require_types([(train, Train), (evaluation, Eval)])
    sources = data if isinstance(data, list | tuple) and data and isinstance(data[0], Dataset | str | Path) else [data]
    return [
        Job(data=dataset, method=method, train=train, evaluation=evaluation, seeds=seed_list)
        for dataset in [prepare(as_dataset(source)) for source in sources]
        for method in methods
    ]


def compare_jobs(
    jobs: Sequence[Job],
    out: str | Path | None,
    compute: Compute,
    style: Style,
    *,
    executor: Any = None,
    unavailable: dict[str, str] | None = None,
) -> Results:
    """As `compare`, where each job has settings of its own.

    Args:
        jobs: What to train and score.
        out: The output directory.
        compute: How each machine is used.
        style: What the tables and figures show.
        executor: One of submitit's executors, or None to run on this machine.
        unavailable: Why each dataset that could not be loaded was not, by its name.
    """
    jobs = resolve_scoring_environments(jobs)
    store = open_output_directory(out, style, jobs, dataset_names=unavailable or ())
    if unavailable is not None:
        store.write_unavailable(unavailable)
    failures = [Failure(name, reason) for name, reason in (unavailable or {}).items()]
    failures += submit_jobs(jobs, store, compute, executor) if executor else run_jobs(jobs, store, compute)
    return write_report(store, style, failures)


def resolve_scoring_environments(jobs: Sequence[Job]) -> list[Job]:
    """Check `eval.env` and `eval.env_kwargs`, and make that environment's code part of each job's identity.

    Args:
        jobs: The jobs of a request.

    Returns:
        The jobs to run. Those that are scored in their dataset's environment are unchanged.
    """
    resolved_jobs, environments = [], {}
    for job in jobs:
        info, settings = job.data.info, import_environment(job.evaluation, job.data.info.env)
        identity = job.identity
        if settings.changes_environment:
            if info.env is None:
                raise UserError(
                    f"{info.name} names no environment for eval.env or eval.env_kwargs to replace. Set dataset.env, "
                    "or train without one and give eval.env to `udrl evaluate`."
                )
            env = environments[job.data, settings] = resolve_environment(info.env, settings)
            identity = dataclasses.replace(identity, scoring=hash_scoring_code(env, job.method))
        resolved_jobs.append(dataclasses.replace(job, evaluation=settings, identity=identity))
    for (data, _), env in environments.items():
        check_spaces(env, data.info.layout, data.info.actions, data.info.name)
    return resolved_jobs


def open_output_directory(
    out: str | Path | None,
    style: Style,
    jobs: Sequence[Job] = (),
    *,
    evaluation: Eval = Eval(),
    dataset_names: Iterable[str] = (),
    features: Iterable[str] = (),
) -> Store:
    """Return the store of `out`, with any packed records restored, after refusing what would stop the report.

    Args:
        out: The output directory, or None for the default.
        style: What the tables and figures show.
        jobs: The jobs of the request.
        evaluation: Evaluation settings of the request, beside those of `jobs`.
        dataset_names: The datasets of the request, beside those of `jobs`.
        features: Further keys of `report.file_names.FEATURES`, which add files to the report.
    """
    check_style(style)
    root = files.resolve_output_directory(out, [*(job.data.info.name for job in jobs), *dataset_names])
    features = [*features, *(feature for job in jobs for feature in job.report_features)]
    for settings in {evaluation, *(job.evaluation for job in jobs)}:
        features += [name for name in ("horizons", "checkpoints") if getattr(settings, name)]
    features += ["several_datasets"] * (len({job.data.info.label for job in jobs}) > 1)
    features += ["against"] * bool(style.against)
    check_outputs(root, dict.fromkeys(list_report_files(*features)))
    restore_records(root)
    return Store(root)


def write_report(store: Store, style: Style, failures: Sequence[Failure]) -> Results:
    """Write the report of whatever finished, and then raise `IncompleteError` if there are `failures`."""
    results = None
    try:
        results = load_results(store.root, style).write()
    except (UserError, OSError):
        if not failures:  # otherwise they are the likely cause, and say more
            raise
    if failures:
        raise IncompleteError(format_failures(failures, f"The rest is in {store.root}."), results)
    assert results
    return results


def format_failures(failures: Sequence[Failure], advice: str) -> str:
    """Return a message with the number of `failures`, the `advice`, and a line for each of the first 20 reasons."""
    titles_by_reason = defaultdict(list)
    for failure in failures:
        titles_by_reason[failure.reason].append(failure.title)
    lines = [f"{len(failures)} job{'s' * (len(failures) != 1)} failed. {advice}"]
    for reason, titles in titles_by_reason.items():
        listed_titles = "; ".join(sorted(titles)[:4]) + f"; and {len(titles) - 4} more" * (len(titles) > 4)
        lines.append(f"  {listed_titles}: {reason}")
    return "\n".join(lines[:21]) + f"\n  and {len(lines) - 21} other reasons" * (len(lines) > 21)


def require_types(arguments: Iterable[tuple[Any, type]]) -> None:
    """Raise `UserError` unless each value is an instance of the settings class that it is paired with."""
    for value, cls in arguments:
        if not isinstance(value, cls):
            raise UserError(f"{value!r} should be an offline_udrl.{cls.__name__}(...).")
