"""One process for each core, fed from a queue. A task that fails, or kills its process, stops no other."""

import contextlib
import dataclasses
import logging
import math
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import filelock
import loky
import psutil
import threadpoolctl
import torch

from offline_udrl.core import source_code
from offline_udrl.core.progress import RemainingTimeLog, create_progress_bars
from offline_udrl.core.user_code import describe_exception
from offline_udrl.experiment.pickling import Serialized
from offline_udrl.methods.base import Method
from offline_udrl.store.records import FailureRecord
from offline_udrl.store.run import Run

log = logging.getLogger(__name__)

Progress = float | dict[str, Any]  # the fraction of a task that is done, or a point of its losses and metrics
ProgressCallback = Callable[[Progress], None]
MetricsCallback = Callable[[dict[str, Any]], Any]
_BYTES_PER_WORKER = 600 * 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """Work on some runs of one variant. It is sent to a worker whole, so it holds only what it needs."""

    stage: ClassVar[str]  # the progress bar that it counts towards
    records_failure: ClassVar[bool] = True  # whether a failure of the task is a failure of its runs

    subject: str  # the method and the dataset
    runs: Sequence[Run]
    method: Method
    cost: float = 1.0
    priority: tuple[float, ...] = ()  # lower goes first
    max_workers: int | None = None  # only the workers with an index below this may run it
    lock_timeout: float = 0
    next_tasks: Sequence["Task"] = ()  # those that follow its success

    @property
    def title(self) -> str:
        return f"{self.subject}, seed{'s' * (len(self.runs) > 1)} {','.join(str(run.seed) for run in self.runs)}"

    def run(self, report_progress: ProgressCallback) -> list["Task"]:
        """Do the work, and return the tasks to queue next."""
        raise NotImplementedError


@dataclass(frozen=True)
class Failure:
    title: str
    reason: str


Outcome = list[Task] | FailureRecord  # the tasks to queue next, or why there are none


def count_workers(requested_count: int | None) -> int:
    """Return `requested_count` or, by default, as many workers as the cores and the memory allow."""
    return requested_count or max(1, min(loky.cpu_count(), psutil.virtual_memory().available // _BYTES_PER_WORKER))


def run_tasks(tasks: Sequence[Task], worker_count: int, on_metrics: MetricsCallback | None = None) -> list[Failure]:
    """Run `tasks` and those that follow them, and return the failures. A single worker is this process."""
    queue, failures = list(tasks), []
    with _ProgressDisplay(tasks) as display, contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(_Worker(index, display, on_metrics)) for index in range(worker_count if queue else 0)
        ]
        while queue or any(worker.task for worker in workers):
            for worker in workers:
                allowed = [task for task in queue if worker.index < (task.max_workers or math.inf)]
                if allowed and not worker.task:
                    queue.remove(task := min(allowed, key=lambda task: task.priority))
                    worker.task, worker.future = task, Future()
                    if worker_count == 1:
                        worker.future.set_result(execute_task(task, worker.report_progress))
                    else:
                        worker.submit(task)
            wait([worker.future for worker in workers if worker.task], timeout=0.25, return_when=FIRST_COMPLETED)
            for task, outcome in filter(None, map(_Worker.poll, workers)):
                if isinstance(outcome, FailureRecord):
                    _record_failure(task, outcome)
                    failures.append(Failure(task.title, outcome.reason))
                else:
                    queue += outcome
                display.finish_task(task, outcome)
    return failures


def execute_task(task: Task, report_progress: ProgressCallback) -> Outcome:
    """Run `task` on one thread, with its runs locked so that several processes can share a store."""
    try:
        with _use_one_thread(), contextlib.ExitStack() as locks:
            try:
                for run in task.runs:
                    locks.enter_context(run.lock(task.lock_timeout))
            except filelock.Timeout:  # another process has it: do the other tasks first, and then wait
                return [dataclasses.replace(task, lock_timeout=-1, priority=(math.inf,))]
            for run in task.runs:
                run.delete_partial_files()
                if task.records_failure:
                    run.clear_failure()
            return task.run(report_progress)
    except (Exception, SystemExit) as error:
        return FailureRecord(reason=describe_exception(error, type(task.method)), traceback=traceback.format_exc())


def _record_failure(task: Task, failure: FailureRecord) -> None:
    with contextlib.suppress(OSError):  # on a full disk the run still shows as missing
        for run in task.runs if task.records_failure else ():
            run.write_failure(failure)


@contextlib.contextmanager
def _use_one_thread() -> Iterator[None]:
    """Limit torch and NumPy to one thread, since the order of a parallel sum changes its bits."""
    previous_count = torch.get_num_threads()
    with threadpoolctl.threadpool_limits(1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(previous_count)


class _ProgressDisplay:
    """A bar for each stage or, where no bar can be shown, a log line for each finished task."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._bars, self._estimate = create_progress_bars(), RemainingTimeLog()
        self._total_costs, self._finished_costs = Counter[str](), Counter[str]()
        self._fractions: dict[Task, float] = {}
        next_tasks = [next_task for task in tasks for next_task in task.next_tasks]
        for task in (*tasks, *next_tasks):
            self._total_costs[task.stage] += task.cost  # type: ignore[assignment]
        self._bar_ids = {stage: self._bars.add_task(stage, total=cost) for stage, cost in self._total_costs.items()}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.stop()

    def update_task(self, task: Task, fraction: float) -> None:
        self._fractions[task] = fraction
        running_cost = sum(other.cost * part for other, part in self._fractions.items() if other.stage == task.stage)
        completed = self._finished_costs[task.stage] + running_cost
        self._bars.update(self._bar_ids[task.stage], completed=completed)
        if self._bars.disable and task.stage == "training":
            self._estimate.update(completed / self._total_costs[task.stage])

    def finish_task(self, task: Task, outcome: Outcome) -> None:
        has_failed = isinstance(outcome, FailureRecord)
        is_requeued = isinstance(outcome, list) and any(next_task.stage == task.stage for next_task in outcome)
        self._finished_costs[task.stage] += 0 if is_requeued else task.cost  # type: ignore[assignment]
        self.update_task(task, 0)
        del self._fractions[task]
        if self._bars.disable and not is_requeued:
            percent = 100 * self._finished_costs[task.stage] / self._total_costs[task.stage]
            log.info("%s %3.0f%%  %s%s", task.stage, percent, task.title, " FAILED" * has_failed)


class _Worker:
    """Each has an executor of its own, because a dead process breaks the whole executor that it is in."""

    def __init__(self, index: int, display: _ProgressDisplay, on_metrics: MetricsCallback | None) -> None:
        self.index, self._display, self._on_metrics = index, display, on_metrics
        self.task: Task | None = None
        self.future: Future[Outcome] = Future()
        self._executor: Any = None
        self._receiver, self._sender = multiprocessing.Pipe(duplex=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor is not None:
            self._executor.shutdown(wait=True, kill_workers=True)
            self._executor = None

    def report_progress(self, progress: Progress) -> None:
        assert self.task
        if not isinstance(progress, dict):
            self._display.update_task(self.task, progress)
        elif self._on_metrics:
            self._on_metrics(progress)

    def submit(self, task: Task) -> None:
        if self._executor is None:
            source_code.require_unedited()  # a new process imports the code as it is now
            env = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
            # Without these, glibc returns each large tensor's pages to the system and faults them in again.
            env |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
            env["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e15"  # it would take the pages of a mapped dataset for a leak
            arguments = (self._sender, os.getpid(), self.index)
            self._executor = loky.ProcessPoolExecutor(1, initializer=_initialize_worker, initargs=arguments, env=env)
        self.future = self._executor.submit(_execute_in_worker, Serialized(task))

    def poll(self) -> tuple[Task, Outcome] | None:
        """Pass on the worker's progress and log messages, and return its task and the outcome once there is one."""
        is_done = self.future.done()
        while self._receiver.poll():
            message = self._receiver.recv()
            log.log(*message) if isinstance(message, tuple) else self.report_progress(message)
        if not (is_done and (task := self.task)):
            return None
        self.task = None
        try:
            return task, self.future.result()
        except Exception as error:
            self.__exit__()
            has_died = isinstance(error, loky.process_executor.TerminatedWorkerError)
            reason = "its process died, perhaps for lack of memory" if has_died else f"{error} Try compute.workers=1."
            return task, FailureRecord(reason=reason, traceback=traceback.format_exc())


_sender: Any = None
_worker_index = 0


def get_worker_index() -> int:
    """Return which of the pool's workers this process is."""
    return _worker_index


class _PipeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _sender.send((record.levelno, "%s", record.getMessage()))


def _initialize_worker(sender: Any, parent_pid: int, index: int) -> None:
    def exit_with_parent() -> None:
        while psutil.pid_exists(parent_pid) and (os.name == "nt" or os.getppid() == parent_pid):
            time.sleep(0.2)
        os._exit(1)

    global _sender, _worker_index
    _sender, _worker_index = sender, index
    package_log = logging.getLogger("offline_udrl")
    package_log.handlers, package_log.propagate = [_PipeHandler()], False
    package_log.setLevel(logging.INFO)
    # Ctrl-C and Slurm's warning of a requeue are the main process's to handle.
    for name in {"SIGINT", "SIGUSR2"} & set(signal.Signals.__members__):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _execute_in_worker(task: Task) -> Outcome:
    last_report_time = 0.0

    def report_progress(progress: Progress) -> None:
        nonlocal last_report_time
        if isinstance(progress, dict) or time.monotonic() > last_report_time + 0.2:
            last_report_time = time.monotonic()
            _sender.send(progress)

    return execute_task(task, report_progress)
