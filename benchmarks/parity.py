"""Score DT, CQL and IQL beside d3rlpy's own, on d3rlpy's two standard datasets, at equal settings and updates."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import samples
from harness import call_in_parallel

import offline_udrl as udrl
from offline_udrl.sources.load import prepare

# Smaller than the papers' settings, so that d3rlpy finishes in minutes on a CPU.
MLP = {"hidden": [64, 64], "batch_size": 128, "learning_rate": 1e-3}
CASES = {
    "IQL": ({}, MLP | {"updates": 4000}),
    "CQL": ({"samples": 4}, MLP | {"updates": 3000}),
    "DT": ({"width": 32, "layers": 2, "context": 10}, {"batch_size": 32, "learning_rate": 3e-3, "updates": 1500}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", metavar="PYTHON", required=True, help="the Python of an environment with d3rlpy")
    parser.add_argument("--cartpole", metavar="FILE", required=True)
    parser.add_argument("--pendulum", metavar="FILE", required=True)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| Dataset | Method | Ours | d3rlpy |\n| :-- | :-- | --: | --: |")
    with tempfile.TemporaryDirectory() as directory:
        for path, env, methods in (
            (options.cartpole, "CartPole-v1", ("CQL", "DT")),
            (options.pendulum, "Pendulum-v1", CASES),
        ):
            arrays = samples.write_d3rlpy_arrays(
                prepare(udrl.load_dataset(path, env=env, time_limit=200)), Path(directory, "data.npz")
            )
            for method in methods:
                settings, train = CASES[method]
                case = {"env": env, "time_limit": 200, "method": method, "settings": settings, "train": train}
                runs = [
                    case | {"seed": seed, "reset_seeds": list(range(10 * seed, 10 * seed + 10))}
                    for seed in range(options.seeds)
                ]
                cells = []
                for contender, data, python in (("udrl", path, sys.executable), ("d3rlpy", arrays, options.d3rlpy)):
                    scores = call_in_parallel(
                        contender, "train_and_score", [run | {"data": data} for run in runs], python
                    )
                    cells.append(f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}")
                print(f"| {env} | {method} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
