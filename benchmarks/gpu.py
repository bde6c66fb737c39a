"""Measure training on a GPU against JAX, a plain PyTorch loop and the machine's CPUs. They use the GPU in turn."""

import argparse
import itertools
import time
from pathlib import Path

import samples
from harness import CORES, Rows, call_function, format_ratio, format_speedup, time_command

SEED_COUNT = 5
JAX_SETTINGS = [{"precision": precision, "unroll": unroll} for precision in ("fp32", "bf16") for unroll in (1, 8)]


def measure_gpu_training(directory: Path, options: argparse.Namespace) -> Rows:
    """Compare update rates, without start-up or compilation. JAX gets the fastest of `JAX_SETTINGS`."""
    data = samples.write_flat_file(directory / "train.hdf5", 10**6)
    cases = [{"method": method, "updates": 2000, "seeds": SEED_COUNT, "data": data} for method in ("BC", "IQL")]
    rates = call_function("udrl", "measure_update_rates", cases=[case | {"device": "cuda"} for case in cases])
    plain_rate = call_function("pytorch", "measure_update_rate", data=data, updates=2000, device="cuda")
    yield "BC on the GPU, against the plain loop", format_ratio(rates[0], plain_rate, "updates/s")
    for case, rate in zip(cases, rates, strict=True) if options.jax else ():
        jax_cases = [case | settings for settings in JAX_SETTINGS]
        jax_rates = call_function("jax", "measure_update_rates", options.jax, cases=jax_cases)
        title = "{method} on the GPU, against JAX in {precision} with unroll={unroll}"
        yield (
            title.format(**jax_cases[jax_rates.index(max(jax_rates))]),
            format_ratio(rate, max(jax_rates), "updates/s"),
        )


def measure_gpu_default_job(directory: Path, options: argparse.Namespace) -> Rows:
    """Time `udrl run` with no other settings on each device, with start-up, rollouts and the report."""
    time_command("inspect", "format=json")  # this generates the dataset
    cpu, cuda = (time_command("run", f"compute.device={name}", f"out={directory / name}") for name in ("cpu", "cuda"))
    yield f"`udrl run` on the GPU, against {CORES} cores", format_speedup(cuda, cpu)


def measure_gpu_experiment(directory: Path, options: argparse.Namespace) -> Rows:
    """Train four methods on nine datasets of D4RL's sizes, with no rollouts. Start-up and compilation are timed."""
    shapes = itertools.product(((17, 6), (11, 3), (17, 6)), (10**6, 300_000, 2 * 10**6))
    paths = [
        samples.write_flat_file(directory / f"set-{index}.hdf5", step_count, 1000, *dims, seed=index)
        for index, (dims, step_count) in enumerate(shapes)
    ]
    arguments = [f"dataset.source={','.join(paths)}", f"seeds={SEED_COUNT}", f"train.updates={options.updates}"]
    seconds = time_command("run", *arguments, "compute.device=cuda", f"out={directory / 'experiment'}")
    title = f"4 methods x 9 datasets x {SEED_COUNT} seeds x {options.updates:,} updates on the GPU"
    if not options.jax:
        yield title, f"{seconds:.0f} s"
        return
    start_time = time.perf_counter()
    call_function("jax", "train_experiment", options.jax, paths=paths, updates=options.updates, seeds=SEED_COUNT)
    yield f"{title}, against JAX", format_speedup(seconds, time.perf_counter() - start_time)
