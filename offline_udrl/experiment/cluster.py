"""Running each job on a machine of its own, through one of submitit's executors."""

import contextlib
import dataclasses
import logging
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Compute
from offline_udrl.core.user_code import is_user_file
from offline_udrl.experiment.jobs import Job, register_jobs
from offline_udrl.experiment.pickling import serialize
from offline_udrl.experiment.schedule import count_rollouts, run_jobs
from offline_udrl.experiment.workers import Failure
from offline_udrl.sources.load import load, prepare
from offline_udrl.store.store import Store

log = logging.getLogger(__name__)


def submit_jobs(jobs: Sequence[Job], store: Store, compute: Compute, executor: Any) -> list[Failure]:
    """Submit `jobs` to submitit's `executor` as one array, wait until all have ended, and return the failures."""
    for job in jobs:
        count_rollouts(job)
    register_jobs(jobs, store)
    import_paths = [str(Path(path).resolve()) for path in sys.path if is_user_file(path)]
    # A node may not see this machine's cache, so it loads the dataset itself where it can.
    portable_jobs = [dataclasses.replace(job, data=cast(Any, None)) if job.source else job for job in jobs]
    log.info("submitting %d jobs; their logs are in %s", len(jobs), executor.folder)
    remote_job = _RemoteJob(import_paths, Store(store.root.resolve()), compute)
    try:
        submitted = executor.map_array(remote_job, list(map(serialize, portable_jobs)))
    except Exception as error:
        raise UserError(f"the launcher failed: {_get_first_line(error)}") from error
    failures = []
    for job, running in zip(jobs, submitted, strict=True):
        try:
            failures += running.results()[0]
        except Exception as error:
            failures.append(Failure(job.title, f"the job died ({_get_first_line(error)})"))
    return failures


@dataclass(frozen=True)
class _RemoteJob:
    import_paths: list[str]
    store: Store
    compute: Compute

    def __call__(self, pickled: bytes) -> list[Failure]:
        sys.path += self.import_paths  # the job can be unpickled only once the user's own modules can be imported
        with _propagate_requeue():
            job = pickle.loads(pickled)
            if job.source:
                job = dataclasses.replace(job, data=prepare(load(job.source)))
            return run_jobs([job], self.store, self.compute)

    def checkpoint(self, pickled: bytes) -> Any:
        """Submitit calls this when a job is pre-empted or runs out of time. It goes on from its own checkpoints."""
        return sys.modules["submitit"].helpers.DelayedSubmission(dataclasses.replace(self), pickled)


class _Requeue(BaseException):
    """Carries what submitit's signal handler raised past the code that records a job's exceptions as failures."""


@contextlib.contextmanager
def _propagate_requeue() -> Iterator[None]:
    """Let submitit's handler end the process from anywhere in the block.

    The handler requeues the job and then calls `sys.exit` in whichever frame is running, which may be a method's.
    """
    signal_number = signal.Signals[f"SIG{sys.modules['submitit'].JobEnvironment.USR_SIG}"]
    handler = cast(Callable[..., None], signal.getsignal(signal_number))

    def handle_signal(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except (Exception, SystemExit) as error:
            raise _Requeue(error) from None

    signal.signal(signal_number, handle_signal)
    try:
        yield
    except _Requeue as requeue:
        raise requeue.args[0] from None
    finally:
        signal.signal(signal_number, handler)


def _get_first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
