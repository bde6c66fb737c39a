"""The units of work that a worker process runs: train some seeds, score one policy, or export one."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from offline_udrl.core import provenance
from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Compute, Eval
from offline_udrl.core.user_code import describe_exception
from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.sweep import evaluate_agent, score
from offline_udrl.experiment.jobs import Job, TrainingLoop, apply_guidance
from offline_udrl.experiment.workers import Progress, ProgressCallback, Task, get_worker_index
from offline_udrl.methods.serialization import serialize_method
from offline_udrl.policies.agent import Agent
from offline_udrl.policies.export import write_onnx
from offline_udrl.store.records import RunRecord, ScoringCode
from offline_udrl.store.run import Run
from offline_udrl.store.store import Variant
from offline_udrl.training import checkpoints
from offline_udrl.training.precision import choose_device

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoringTask(Task):
    """Scores the policy of its one run, and that policy's snapshots."""

    stage: ClassVar[str] = "evaluating"

    env: Environment
    settings: Eval
    code: ScoringCode
    snapshot_updates: Sequence[int]

    def run(self, report_progress: ProgressCallback) -> list[Task]:
        (run,), settings = self.runs, self.settings
        if run.has_evaluation(settings, self.code):
            return []
        options: dict[str, Any] = {"greedy": settings.greedy, "method": apply_guidance(settings, self.method)}
        agent = checkpoints.load_policy(run.policy_path, **options)
        record = evaluate_agent(agent, self.env, settings, self.code, run.seed, report_progress)
        curve, headline = [], dataclasses.replace(settings, sweep=False)
        for update_count in self.snapshot_updates:
            snapshot = checkpoints.load_policy(run.get_snapshot_path(update_count), **options)
            curve.append((update_count, score(snapshot, self.env, headline, run.seed).achieved_return))
        run.write_evaluation(record.model_copy(update={"curve": curve}))
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class ExportTask(Task):
    """Writes the policy of its one run as ONNX."""

    stage: ClassVar[str] = "exporting"
    records_failure: ClassVar[bool] = False

    def run(self, report_progress: ProgressCallback) -> list[Task]:
        write_onnx(checkpoints.load_policy(self.runs[0].policy_path, method=self.method), self.runs[0].onnx_path)
        return []


@dataclass(frozen=True)
class Stage:
    """A job that another one trains first, with its variant in the store of stages, and its own stages."""

    name: str
    job: Job
    variant: Variant
    stages: Sequence["Stage"]


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingTask(Task):
    """Trains its `stages` and then its runs together, from any checkpoints. `next_tasks` then score them."""

    stage: ClassVar[str] = "training"

    job: Job
    compute: Compute
    stages: Sequence[Stage] = ()

    def run(self, report_progress: ProgressCallback) -> list[Task]:
        runs = [run for run in self.runs if not run.is_trained(self.job.snapshot_updates)]
        if not runs:
            return list(self.next_tasks)
        try:
            self._train(runs, report_progress)
        except (Exception, SystemExit) as error:
            if len(runs) == 1:
                raise
            # Whatever stops a group, its seeds go on alone. Then only those that really fail do.
            log.info("%s: the seeds train one at a time (%s)", self.title, describe_exception(error))
            return list(map(self._select_run, self.runs))
        return list(self.next_tasks)

    def _train(self, runs: Sequence[Run], report_progress: ProgressCallback) -> None:
        finished_count, update_count = 0, self.job.updates + sum(stage.job.updates for stage in self.stages)

        def report_part(progress: Progress, part_count: int) -> None:
            if not isinstance(progress, dict):
                progress = (finished_count + progress * part_count) / update_count
            report_progress(progress)

        for stage in self.stages:
            self._train_stage(stage, runs, functools.partial(report_part, part_count=stage.job.updates))
            finished_count += stage.job.updates
        with contextlib.closing(_Recorder(self, runs)) as recorder:
            for _ in recorder.loop.run():
                report_part(recorder.loop.progress, self.job.updates)
                recorder.write_checkpoints()
                for point in recorder.take_points():
                    report_progress(point)
            recorder.write_policies()

    def _train_stage(self, stage: Stage, runs: Sequence[Run], report_progress: ProgressCallback) -> None:
        """Train `stage` for the seeds of `runs`, unless it is stored. Another job may be training it, so this waits."""
        stage_runs = [stage.variant.get_run(seed) for seed in sorted(run.seed for run in runs)]
        with contextlib.ExitStack() as locks:
            for run in stage_runs:
                run.directory.mkdir(exist_ok=True)
                locks.enter_context(run.lock(-1))
                run.delete_partial_files()
            task = dataclasses.replace(self, job=stage.job, runs=stage_runs, stages=stage.stages, next_tasks=())
            for seed_task in task.run(report_progress):
                seed_task.run(report_progress)

    def _select_run(self, run: Run) -> Task:
        next_tasks = [task for task in self.next_tasks if run in task.runs]
        return dataclasses.replace(self, runs=[run], cost=self.cost / len(self.runs), next_tasks=next_tasks)


class _Recorder:
    """Starts or resumes the training loop of `runs`, whose stages are finished, and stores what it produces."""

    def __init__(self, task: TrainingTask, runs: Sequence[Run]) -> None:
        job, compute = task.job, task.compute
        self._job, self._runs, self._stages = job, runs, task.stages
        self._checkpoint_seconds = compute.checkpoint_seconds
        self._start_time = self._checkpoint_time = time.perf_counter()
        states = [_read_resume_state(run, job.snapshot_updates) for run in runs]
        if len({state.get("done") for state in states}) > 1:
            raise UserError("a kill between two seeds' checkpoints has left them at different updates.")
        self._previous_seconds = [state.get("seconds", 0) for state in states]
        self._device = choose_device(compute.device, get_worker_index())
        self._stored_method = serialize_method(job.method, job.identity.fields)
        stage_weights = [
            {stage.name: _read_weights(stage.variant.get_run(run.seed)) for stage in task.stages} for run in runs
        ]
        self.loop: TrainingLoop = job.create_loop(runs, self._device, states if states[0] else (), stage_weights)
        policy, self._profile, _ = self.loop.get_result(0)
        if not job.is_stage:
            Agent(policy, self._profile, greedy=job.evaluation.greedy)  # it takes a trial step, so `act` fails early

        self._writers, self._logged_count = [], 0
        for run in runs if compute.tensorboard else ():  # a resumed run logs its whole curve again
            writer_class = importlib.import_module("torch.utils.tensorboard").SummaryWriter
            self._writers.append(writer_class(str(run.tensorboard_directory), purge_step=0))

    def take_points(self) -> list[dict[str, Any]]:
        """Return each seed's losses and metrics at the points since the last call, and log them to TensorBoard."""
        points = []
        for index, run in enumerate(self._runs):
            for update, *losses in self.loop.curves[index][self._logged_count :]:
                values = dict(zip(("loss/train", "loss/held_out"), losses, strict=False))
                values |= {name: value for count, name, value in self.loop.metrics[index] if count == update}
                for name, value in values.items() if self._writers else ():
                    self._writers[index].add_scalar(name, value, update)
                labels = {"dataset": self._job.data.info.label, "method": self._job.method.name, "seed": run.seed}
                points.append(values | labels | {"update": update})
        self._logged_count = len(self.loop.curves[0])
        return points

    def write_checkpoints(self) -> None:
        """Store new snapshots and, once `compute.checkpoint_seconds` have passed, the training state."""
        for updates, policies in self.loop.take_snapshots().items():
            for run, policy in zip(self._runs, policies, strict=True):
                checkpoints.save_policy(run.get_snapshot_path(updates), policy, self._profile, self._stored_method)
        if self.loop.progress < 1 and time.perf_counter() - self._checkpoint_time > self._checkpoint_seconds:
            for index, run in enumerate(self._runs):
                state = self.loop.get_state(index) | {"seconds": self._count_seconds(index)}
                checkpoints.write_tensors(run.resume_path, state)
            self._checkpoint_time = time.perf_counter()

    def write_policies(self) -> None:
        """Store each seed's final policy, and mark its run as finished. Its record includes those of its stages."""
        machine: dict[str, Any] = {"device": self._device.type, "versions": provenance.get_versions()}
        machine |= provenance.get_commits()
        for index, run in enumerate(self._runs):
            policy, profile, fields = self.loop.get_result(index)
            checkpoints.save_policy(run.policy_path, policy, profile, self._stored_method)
            metrics, stage_updates, seconds = [], {}, self._count_seconds(index)
            for stage in self._stages:
                record = stage.variant.get_run(run.seed).read_record() or RunRecord()
                rows = [*((int(point[0]), "loss", point[1]) for point in record.curve), *record.metrics]
                metrics += [(update, f"{stage.name}/{name}", value) for update, name, value in rows]
                stage_updates[stage.name] = stage.job.updates + sum(record.stage_updates.values())
                seconds += record.seconds or 0
            fields |= {"metrics": metrics + fields.get("metrics", []), "stage_updates": stage_updates}
            run.finish(RunRecord(**fields, **machine, seconds=round(seconds, 2)))

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _count_seconds(self, index: int) -> float:
        """Return one seed's part of the training time, over all attempts."""
        return self._previous_seconds[index] + (time.perf_counter() - self._start_time) / len(self._runs)


def _read_weights(run: Run) -> dict[str, Any]:
    return dict(checkpoints.read_tensors(run.policy_path)["weights"])


def _read_resume_state(run: Run, snapshot_updates: Sequence[int]) -> dict[str, Any]:
    """Return the training state to resume from, or an empty dict to start again."""
    with contextlib.suppress(checkpoints.DamagedCheckpointError):  # that costs only the time to train again
        if run.resume_path.exists():
            state = checkpoints.read_tensors(run.resume_path)
            if all(run.get_snapshot_path(count).exists() for count in snapshot_updates if count <= state["done"]):
                return state
    return {}
