"""Every verb and its Python call, on a tiny input and on one ten times the usual size."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import samples
from harness import CORES, ENV, Rows


def _list_cases(data: str, is_large: bool) -> dict[str, tuple[str, str]]:
    """Return each verb's arguments, and the Python that does the same."""
    seeds, width, episodes, steps = (20, 1024, 100_000, 3_000_000) if is_large else (1, 16, 10, 2000)
    trials = 200 if is_large else 2
    lake, horizon = ("FrozenLake8x8-v1", 20) if is_large else ("FrozenLake-v1", 2)
    load = f"u.load_dataset({data!r}, env='Hopper-v5', time_limit=100, other_dynamics=True)"
    source, compute = (
        f"dataset.source={data} dataset.env=Hopper-v5 dataset.time_limit=100 dataset.other_dynamics=true",
        "compute=u.Compute(workers=1)",
    )
    return {
        "inspect": (f"{source} format=json", f"u.inspect({load})"),
        "run": (
            f"{source} method=udrl seeds={seeds} train.hidden=[{width},{width}] train.updates=50 eval.episodes=2 "
            "compute.workers=1 out=out",
            f"u.compare({load}, u.UDRL(), seeds={seeds}, train=u.Train(hidden=({width}, {width}), updates=50), "
            f"evaluation=u.Eval(episodes=2), {compute}, out='out')",
        ),
        "evaluate": ("out=out eval.commands=[50] compute.workers=1", f"u.evaluate('out', commands=[50], {compute})"),
        "export": ("out=out compute.workers=1", f"u.export('out', {compute})"),
        "tune": (
            f"{source} method=udrl tune.trials={trials} tune.seeds=1 seeds=1 train.updates=50 eval.episodes=2 "
            "compute.workers=1 out=tuned",
            f"u.tune({load}, u.UDRL(), tuning=u.Tune(trials={trials}, seeds=1), seeds=1, train=u.Train(updates=50), "
            f"evaluation=u.Eval(episodes=2), {compute}, out='tuned')",
        ),
        "report": ("out=out", "u.load_results('out').write()"),
        "collect": (
            f"collect.policy=random collect.episodes={episodes}",
            f"u.collect(u.Collect(policy='random', episodes={episodes}))",
        ),
        "online": (f"online.steps={steps}", f"u.train_online(u.Online(steps={steps}))"),
        "tabular": (
            f"mdp.source={lake} mdp.horizon={horizon} tabular.iterations=50",
            "import gymnasium; from offline_udrl import tabular as t; "
            f"list(t.iterate(t.from_gymnasium(gymnasium.make({lake!r}), {horizon}), t.eudrl_step, 50))",
        ),
    }


def _measure_process(directory: Path, arguments: list[str]) -> str:
    """Return the seconds and peak memory of one fresh process, with a working directory and a cache of its own."""
    directory.mkdir(exist_ok=True)
    env = os.environ | ENV | {"XDG_CACHE_HOME": str(directory), "MINARI_DATASETS_PATH": str(directory)}
    env["MPLCONFIGDIR"] = str(directory.parent)
    start_time, peak_bytes = time.perf_counter(), 0
    with (directory / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=directory, env=env, stdout=log, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{arguments} failed:\n{(directory / 'log').read_text()}")
    return f"{time.perf_counter() - start_time:.1f} s, {peak_bytes / 2**20:,.0f} MB"


def measure_verbs(directory: Path, options: argparse.Namespace) -> Rows:
    for size, steps in (("tiny", 1000), ("large", 10**7)):
        data = samples.write_flat_file(directory / f"{size}.hdf5", steps, 100)
        for verb, (arguments, code) in _list_cases(data, size == "large").items():
            commands = [["-m", "offline_udrl", verb, *arguments.split()], ["-c", f"import offline_udrl as u; {code}"]]
            with ThreadPoolExecutor(CORES) as pool:
                command_line, python = pool.map(
                    _measure_process, [directory / f"{size}-cli", directory / f"{size}-python"], commands
                )
            yield f"{verb}, {size}", f"command line {command_line}; Python {python}"
