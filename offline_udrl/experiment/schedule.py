"""Turn jobs into the tasks that are still to do, and run those on this machine."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from offline_udrl.core.errors import UserError, require
from offline_udrl.core.settings import Compute
from offline_udrl.experiment.identity import describe_dataset
from offline_udrl.experiment.jobs import Job, register_jobs
from offline_udrl.experiment.tasks import ScoringTask, Stage, TrainingTask
from offline_udrl.experiment.workers import Failure, Task, count_workers, run_tasks
from offline_udrl.store.run import Run
from offline_udrl.store.store import Store
from offline_udrl.training.precision import choose_device

log = logging.getLogger(__name__)

WORKERS_PER_GPU = 4  # each holds a CUDA context of its own


def run_jobs(jobs: Sequence[Job], store: Store, compute: Compute) -> list[Failure]:
    """Train and score whatever of `jobs` is not yet in `store`, and return the failures."""
    gpu_worker_count = count_gpu_workers(compute)
    if compute.tensorboard:
        require("tensorboard", extra="tensorboard", what="compute.tensorboard")
    rollout_counts = list(map(count_rollouts, jobs))
    variants = register_jobs(jobs, store)
    worker_count, run_count = count_workers(compute.workers), sum(len(job.seeds) for job in jobs)
    datasets = list(dict.fromkeys(job.data for job in jobs))

    tasks: list[Task] = []
    for job, variant, rollout_count in zip(jobs, variants, rollout_counts, strict=True):
        position, runs = datasets.index(job.data), list(map(variant.get_run, job.seeds))
        untrained = [run for run in runs if not run.is_trained(job.snapshot_updates)]
        scoring_tasks = {
            run: _create_scoring_task(job, run, rollout_count, position)
            for run in (runs if job.data.info.env else ())
            if run in untrained or not run.has_evaluation(job.evaluation, job.identity.scoring)
        }
        tasks += [task for run, task in scoring_tasks.items() if run not in untrained]

        stages = _register_stages(job, store.stages) if untrained else []
        # On a CPU, groups are as large as they can be while every worker still has one.
        group_size = min(job.max_group_size, math.inf if gpu_worker_count else math.ceil(run_count / worker_count))
        for group in np.array_split(np.array(untrained), math.ceil(len(untrained) / group_size)) if untrained else ():
            tasks.append(
                TrainingTask(
                    subject=job.title,
                    runs=list(group),
                    method=job.method,
                    cost=(job.updates + sum(stage.job.updates for stage in stages)) * len(group),
                    priority=(position, 0, -rollout_count, -len(group)),
                    max_workers=gpu_worker_count,
                    job=job,
                    compute=dataclasses.replace(compute, on_metrics=None),  # it is called in this process
                    stages=stages,
                    next_tasks=[scoring_tasks[run] for run in group if run in scoring_tasks],
                )
            )
    if not tasks:
        log.info("every run is already in %s", store.root)
    return run_tasks(tasks, min(worker_count, run_count), compute.on_metrics)


def _register_stages(job: Job, store: Store) -> list[Stage]:
    """Record the stages of `job`. A stage is found by its own settings and code, so other methods reuse it."""
    jobs = job.list_stages()
    variants = (
        store.register([(describe_dataset(job.data), stage_job.describe()) for stage_job in jobs.values()])
        if jobs
        else []
    )
    return [
        Stage(name, stage_job, variant, _register_stages(stage_job, store))
        for (name, stage_job), variant in zip(jobs.items(), variants, strict=True)
    ]


def _create_scoring_task(job: Job, run: Run, rollout_count: int, position: int) -> ScoringTask:
    assert job.data.info.env
    return ScoringTask(
        subject=job.title,
        runs=[run],
        method=job.method,
        cost=rollout_count,
        priority=(position, 1, -rollout_count),
        env=job.data.info.env,
        settings=job.evaluation,
        code=job.identity.scoring,
        snapshot_updates=job.snapshot_updates,
    )


def count_gpu_workers(compute: Compute) -> int | None:
    """Return how many workers may train at once on the GPUs, or None if training is on the CPU."""
    if choose_device(compute.device).type != "cuda":
        return None
    return WORKERS_PER_GPU * (1 if ":" in compute.device else torch.cuda.device_count())


def count_rollouts(job: Job) -> int:
    """As `Job.count_rollouts`. A wrong setting stops everything now, but an error in a method waits for its task."""
    try:
        return job.count_rollouts()
    except UserError:
        raise
    except (Exception, SystemExit):
        return 1
