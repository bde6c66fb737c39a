"""Scores do not depend on the machine's cores, and a requeued job is not a failed one."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import submitit
import threadpoolctl
import torch
from processes import run_udrl
from toys import SMALL_OVERRIDES, get_cli_error, run_methods, write_dataset_file

import offline_udrl as udrl


def test_training_and_rollouts_use_one_thread_on_any_machine(monkeypatch):
    thread_counts = set()

    def record_thread_counts():
        blas_pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        thread_counts.update([torch.get_num_threads(), *(pool["num_threads"] for pool in blas_pools)])

    class Observed(udrl.BC):
        def step_weights(self, data):
            record_thread_counts()
            return super().step_weights(data)

    monkeypatch.setattr("loky.cpu_count", lambda: 8)
    with threadpoolctl.threadpool_limits(2):
        assert not run_methods(Observed(), seeds=1, compute=udrl.Compute())[0]  # a single run stays in this process
    assert thread_counts == {1}


PREEMPTED_METHOD = f"""
import os
from pathlib import Path
import offline_udrl as udrl

class Preempted(udrl.BC):
    def loss(self, networks, batch):
        if not Path("preempted").exists():
            Path("preempted").touch()
            os.kill(os.getpid(), {signal.SIGUSR2:d})
        return super().loss(networks, batch)
"""


def test_job_that_is_signalled_inside_a_method_is_requeued_and_finishes():
    Path("preempted.py").write_text(PREEMPTED_METHOD)
    Path("conf/method").mkdir(parents=True)
    Path("conf/method/preempted.yaml").write_text("_target_: preempted.Preempted")
    arguments = [
        "run",
        *write_dataset_file(),
        *SMALL_OVERRIDES[:-1],
        "seeds=1",
        "method=preempted",
        "hydra/launcher=submitit_local",
    ]
    process = run_udrl(*arguments, "out=out")
    assert process.returncode == 0, process.stderr
    assert Path("preempted").exists() and udrl.load_results("out").runs["status"].tolist() == ["done"]


@pytest.mark.parametrize(("arguments", "expected"), [([], 20), (["hydra.launcher.max_num_timeout=0"], 0)])
def test_slurm_jobs_are_requeued_at_their_time_limit_by_default(arguments, expected, monkeypatch):
    def report_requeue_count(executor, submissions):
        raise RuntimeError(f"requeue count {executor._executor.max_num_timeout}")

    Path("bin").mkdir()
    Path("bin/srun").symlink_to(shutil.which("false"))  # submitit only checks that it exists
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(submitit.AutoExecutor, "_internal_process_submissions", report_requeue_count)
    message = get_cli_error(
        "run", *write_dataset_file(), *SMALL_OVERRIDES, "method=bc", "hydra/launcher=submitit_slurm", *arguments
    )
    assert message.endswith(f"requeue count {expected}")
