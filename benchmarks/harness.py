"""Run each contender, a `bench_*.py` module, in processes of its own, and format the comparisons."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Every contender gets the settings of our workers: one thread, and a malloc that keeps its pages.
ENV = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
ENV |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}
UDRL_COMMAND = [sys.executable, "-m", "offline_udrl"]

Rows = Iterator[tuple[str, str]]  # each measurement's title and result


def call_function(contender: str, function: str, python: str = sys.executable, **arguments: Any) -> Any:
    """Call `function` of the module `bench_{contender}.py` in a new process of `python`, and return its result."""
    command = [python, str(Path(__file__).with_name(f"bench_{contender}.py")), function, json.dumps(arguments)]
    process = subprocess.run(command, env=os.environ | ENV, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"bench_{contender}.{function} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def serve_call(functions: dict[str, Callable[..., Any]]) -> None:
    """Run the one of `functions` that `call_function` requested. The argument `core` pins the process to a core."""
    arguments = json.loads(sys.argv[2])
    if "core" in arguments:
        os.sched_setaffinity(0, {arguments.pop("core")})
    print("\n" + json.dumps(functions[sys.argv[1]](**arguments)))


def call_in_parallel(
    contender: str, function: str, cases: Sequence[dict[str, Any]], python: str = sys.executable
) -> list[Any]:
    """Return the result of `call_function` for each of `cases`, with one process on each core."""
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(lambda case: call_function(contender, function, python, **case), cases))


def sum_over_cores(contender: str, function: str, python: str = sys.executable, **case: Any) -> float:
    """Return the sum of the rates that `function` reports in one process on each core."""
    cases = [case] * CORES
    if contender == "jax":  # it sizes its thread pool by the cores that it may use
        cases = [case | {"core": core} for core in sorted(os.sched_getaffinity(0))]
    return sum(call_in_parallel(contender, function, cases, python))


def measure_alternately(round_count: int, measurements: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Return the median of each of `measurements`. Alternating keeps a drift in the machine's speed out of ratios."""
    rounds = [{name: measure() for name, measure in measurements.items()} for _ in range(round_count)]
    return {name: statistics.median(results[name] for results in rounds) for name in measurements}


def time_command(*arguments: str, expect_failure: bool = False) -> float:
    """Return the seconds that `udrl` takes with `arguments`."""
    start_time = time.perf_counter()
    process = subprocess.run([*UDRL_COMMAND, *arguments], capture_output=True, text=True)
    if bool(process.returncode) != expect_failure or "Traceback" in process.stderr:
        raise RuntimeError(f"udrl {' '.join(arguments)} ended with status {process.returncode}:\n{process.stderr}")
    return time.perf_counter() - start_time


def format_ratio(value: float, baseline: float, unit: str) -> str:
    return f"{value / baseline:.2f}x ({value:,.5g} against {baseline:,.5g} {unit})"


def format_speedup(seconds: float, baseline_seconds: float) -> str:
    return f"{baseline_seconds / seconds:.2f}x ({seconds:.3g} against {baseline_seconds:.3g} s)"
