"""Measure speed as ratios from one run. Use an idle machine: python benchmarks/run.py --help"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import gpu
import psutil
import samples
import scale
import torch
from harness import (
    CORES,
    UDRL_COMMAND,
    Rows,
    call_function,
    call_in_parallel,
    format_ratio,
    format_speedup,
    measure_alternately,
    sum_over_cores,
    time_command,
)

import offline_udrl as udrl
from offline_udrl.data.commands import ReturnStatistics
from offline_udrl.sources.load import prepare
from offline_udrl.training.precision import has_bf16

PRECISIONS = ["fp32", "bf16"] if has_bf16(torch.device("cpu")) else ["fp32"]


def measure_update_rate(contender: str, *python: str, **case: object) -> float:
    """Return the updates per second of `contender`, summed over one process on each core."""
    return sum_over_cores(contender, "measure_update_rate", *python, **case)


def measure_command_rate(data: str, precision: str, directory: Path) -> float:
    """Return the updates per second of `udrl run`, with five seeds for each core. Start-up is subtracted."""
    arguments = [f"dataset.source={data}", "method=bc", f"seeds={5 * CORES}", f"train.precision={precision}"]
    arguments.append("compute.device=cpu")
    short, long = (
        time_command("run", *arguments, f"train.updates={count}", f"out={tempfile.mkdtemp(dir=directory)}")
        for count in (100, 3100)
    )
    return 3000 * 5 * CORES / (long - short)


def measure_training(directory: Path, options: argparse.Namespace) -> Rows:
    data = samples.write_flat_file(directory / "train.hdf5", 10**6)
    measure = partial(measure_update_rate, data=data)
    peers = {"the plain loop": partial(measure, "pytorch", updates=2500)}
    if options.d3rlpy:
        arrays = samples.write_d3rlpy_arrays(udrl.load_dataset(data), directory / "train.npz")
        peers["d3rlpy"] = partial(measure, "d3rlpy", options.d3rlpy, data=arrays, method="BC", updates=1000)
    if options.jax:  # it gets whichever of its settings is the fastest here
        measure_jax = partial(measure, "jax", options.jax, updates=1000)
        candidates = [{"seeds": seeds, "precision": precision} for seeds in (1, 5) for precision in PRECISIONS]
        best = max(candidates, key=lambda settings: measure_jax(**settings))
        peers["JAX in {precision} with a stack of {seeds}".format(**best)] = partial(measure_jax, **best)
    cases = {}
    for precision in PRECISIONS:
        for seeds in (5, 1):
            case = {"method": "BC", "updates": 2500 // seeds, "seeds": seeds, "precision": precision}
            cases[f"BC in {precision}, stack of {seeds}"] = partial(measure, "udrl", **case)
        cases[f"`udrl run` in {precision}"] = partial(measure_command_rate, data, precision, directory)
    for title, method in (("A user's MLP", "UserMLP"), ("A user's MLP that declares `replayable`", "ReplayableMLP")):
        cases[f"{title}, 5 seeds"] = partial(measure, "udrl", method=method, updates=500, seeds=5)
    rates = measure_alternately(3, peers | cases)
    for title, peer in itertools.product(cases, peers):
        yield f"{title}, against {peer}", format_ratio(rates[title], rates[peer], "updates/s")
    cost, *_ = call_in_parallel("udrl", "measure_guard_cost", [{"data": data}] * CORES)
    yield "Cost of guarded UDRL against plain UDRL", format_ratio(cost["GuardedUDRL"], cost["UDRL"], "ms an update")


def measure_rollout_rate(env: str, method: str, episodes: int) -> dict[str, float]:
    """Return each rate of `bench_udrl.measure_rollout_rates`, summed over one process on each core."""
    case = {"env": env, "method": method, "episodes": episodes}
    results = call_in_parallel("udrl", "measure_rollout_rates", [case] * CORES)
    return {name: sum(rates[name] for rates in results) for name in results[0]}


def measure_rollouts(directory: Path, options: argparse.Namespace) -> Rows:
    # A default sweep has about 156 episodes. An untrained Hopper or Walker2d falls within 30 steps, so they get more.
    for env, episodes in (("Hopper-v5", 960), ("Walker2d-v5", 960), ("Ant-v5", 156), ("HalfCheetah-v5", 156)):
        rates = measure_rollout_rate(env, "UDRL", episodes)
        yield f"Rollouts on {env}, against the simulator", format_ratio(rates["rollout"], rates["simulator"], "steps/s")


def measure_baselines(directory: Path, options: argparse.Namespace) -> Rows:
    if not options.d3rlpy:
        yield "DT, CQL and IQL", "not measured: give --d3rlpy"
        return
    for name, update_counts in (
        ("pendulum-mixed", {"IQL": 400, "TD3BC": 400, "CQL": 40, "DT": 20}),
        ("cartpole-mixed", {"CQL": 800, "DT": 20}),
    ):
        arrays = samples.write_d3rlpy_arrays(prepare(udrl.load_dataset(name)), directory / f"{name}.npz")
        for method, updates in update_counts.items():
            seeds = 5 if method in ("IQL", "TD3BC") else 1  # the others are not vectorized
            rate = measure_update_rate("udrl", data=name, method=method, updates=updates, seeds=seeds)
            peer_rate = measure_update_rate("d3rlpy", options.d3rlpy, data=arrays, method=method, updates=updates)
            yield f"{method} on {name}, against d3rlpy", format_ratio(rate, peer_rate, "updates/s")
    rate, arrays = measure_rollout_rate("Pendulum-v1", "DT", 20)["rollout"], str(directory / "pendulum-mixed.npz")
    peer_rate = sum_over_cores("d3rlpy", "measure_dt_rollout_rate", options.d3rlpy, data=arrays, episodes=4)
    yield "DT rollouts, against d3rlpy", format_ratio(rate, peer_rate, "steps/s")


def measure_images(directory: Path, options: argparse.Namespace) -> Rows:
    if options.d3rlpy:
        case = {"data": samples.write_frames_file(directory / "frames.hdf5", 50_000), "updates": 100}
        cases = {"d3rlpy": partial(sum_over_cores, "d3rlpy", "measure_image_update_rate", options.d3rlpy, **case)}
        for precision in PRECISIONS:
            cases[precision] = partial(measure_update_rate, "udrl", method="BC", precision=precision, **case)
        rates = measure_alternately(3, cases)
        for name in PRECISIONS:
            yield f"BC on images in {name}, against d3rlpy", format_ratio(rates[name], rates["d3rlpy"], "updates/s")

    data = Path(samples.write_frames_file(directory / "large.hdf5", 1_420_000))
    command = [*UDRL_COMMAND, "run", f"dataset.source={data}", "method=bc,udrl", "seeds=1", "train.updates=1000"]
    command += ["compute.device=cpu", f"out={directory / 'large'}"]
    start_time, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            usages = [member.memory_info() for member in (process, *process.children(recursive=True))]
            peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared for usage in usages))
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    yield (
        f"Loading {data.stat().st_size / 1e9:.0f} GB of images and training on each core",
        f"{time.perf_counter() - start_time:.0f} s, and {peak_bytes / 1e9:.2f} GB of private memory in all",
    )


def measure_job(directory: Path, options: argparse.Namespace) -> Rows:
    hopper, env = udrl.load_dataset("sac-hopper-medium"), "offline_udrl.envs:D4RLHopper-v0"
    data, profile = samples.write_flat_copy(hopper, directory / "hopper.hdf5"), ReturnStatistics.of(hopper)
    headline_first = sorted(profile.sweep, key=lambda desired_return: desired_return != profile.headline)
    commands = [(desired_return, profile.horizon(desired_return)) for desired_return in headline_first]
    runs = [(method, seed) for method in ("udrl", "bc", "filtered_bc", "rwr") for seed in range(5)]
    case = {"data": data, "env": env, "updates": options.updates, "commands": commands}
    start_time = time.perf_counter()
    call_in_parallel("pytorch", "run_job", [case | {"runs": runs[core::CORES]} for core in range(CORES)])
    plain_seconds = time.perf_counter() - start_time
    arguments = [f"dataset.source={data}", f"dataset.env={env}", "seeds=5", f"train.updates={options.updates}"]
    seconds = time_command("run", *arguments, "eval.tune_episodes=0", "compute.device=cpu", f"out={directory / 'job'}")
    assert (directory / "job" / "table.tex").exists()
    title = f"4 methods x 5 seeds x {options.updates:,} updates, against the plain script"
    yield title, format_speedup(seconds, plain_seconds)


def measure_startup(directory: Path, options: argparse.Namespace) -> Rows:
    for arguments in (["--help"], ["run", "train.update=5"], ["run", "seeds=few"]):
        seconds = statistics.median(time_command(*arguments, expect_failure="run" in arguments) for _ in range(5))
        yield f"udrl {' '.join(arguments)}", f"{seconds:.2f} s"


def measure_loading(directory: Path, options: argparse.Namespace) -> Rows:
    for episode_count in (1000, 20_000):
        data = samples.write_minari_dataset(directory / f"minari-{episode_count}", 10**6, episode_count)
        minari_seconds = call_function("udrl", "time_minari_iteration", data=data)
        for attempt in ("First", "Repeated"):
            seconds = call_function("udrl", "measure_load", data=data)["seconds"]
            title = f"{attempt} load of 1M steps in {episode_count:,} episodes, against Minari"
            yield title, format_speedup(seconds, minari_seconds)
    for steps in (10**6, 10**7):
        for format_name, data in (
            ("flat HDF5", samples.write_flat_file(directory / f"flat-{steps}.hdf5", steps, 100, 17, 6)),
            ("CSV", samples.write_table(directory / f"table-{steps}.csv", steps)),
            ("Parquet", samples.write_table(directory / f"table-{steps}.parquet", steps)),
            ("Minari", samples.write_minari_dataset(directory / f"long-{steps}", steps, steps // 1000)),
        ):
            result = call_function("udrl", "measure_load", data=data)
            yield (
                f"First load of {steps // 10**6}M steps, {format_name}",
                f"{result['seconds']:.2f} s, {result['memory']:.2f}x the float32 arrays in memory",
            )


SECTIONS = {
    "training": [measure_training],
    "gpu": [gpu.measure_gpu_training, gpu.measure_gpu_default_job, gpu.measure_gpu_experiment],
    "rollouts": [measure_rollouts],
    "baselines": [measure_baselines],
    "images": [measure_images],
    "job": [measure_job],
    "startup": [measure_startup],
    "loading": [measure_loading],
    "sizes": [scale.measure_verbs],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    for flag, packages in (("--d3rlpy", "d3rlpy"), ("--jax", "JAX and Optax")):
        parser.add_argument(flag, metavar="PYTHON", type=os.path.abspath, help=f"a Python that has {packages}")
    parser.add_argument("--updates", type=int, default=10_000, help="for each run of a whole job or experiment")
    options = parser.parse_args()
    print(f"| On {CORES} cores | Result |\n| :-- | :-- |")
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"XDG_CACHE_HOME": directory, "MINARI_DATASETS_PATH": directory}
        for name in options.only:
            if name == "gpu" and not torch.cuda.is_available():
                print("| Training on a GPU | not measured: torch finds no GPU |")
                continue
            for measure in SECTIONS[name]:
                for title, result in measure(Path(directory), options):
                    print(f"| {title} | {result} |", flush=True)


if __name__ == "__main__":
    main()
