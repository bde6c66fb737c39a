"""Records whose numbers are known, written without any training, in format 1."""

import json
from pathlib import Path

import numpy as np

from offline_udrl.core import files
from offline_udrl.data.commands import ReturnStatistics

RETURNS = np.arange(101.0)


def write_record(path, content):
    files.write(path, json.dumps({"format": 1} | content))


def record(
    dataset,
    method,
    headlines,
    *,
    curve=None,
    tuning=None,
    reference=None,
    d4rl=None,
    updates=100,
    env="Toy-v0",
    returns=RETURNS,
    commands=None,
    apart=50,
):
    """Write a run for each headline. Its two episodes lie 50 either side, which must not reach any error bar."""
    folder = Path("out/runs", files.make_slug(dataset))
    about = {
        "name": dataset,
        "hash": dataset,
        "env": {"id": env},
        "time_limit": 9,
        "d4rl": d4rl,
        "returns": returns.tolist(),
        "lengths": [9] * len(returns),
    }
    reference = reference and {"low": reference[0], "high": reference[1], "source": "a test"}
    write_record(folder / "dataset.json", about | {"reference": reference, "created": 0})
    train = {"updates": updates, "batch_size": 8, "hidden": [4]}
    config = {"method": {"name": method}, "train": train, "automatic_updates": False, "created": 0}
    write_record((variant := folder / f"{method}-{updates}") / "config.json", config)
    for seed, headline in enumerate(headlines):
        rows = [("headline", 99.5 if curve else None, headline)]
        for role, achieved in (("sweep", curve), ("tune", tuning)):
            rows += [
                (role, command, achieved(command))
                for command in commands or ReturnStatistics(returns, returns).sweep
                if achieved
            ]
        rows = [
            (role, command, None, index, value + (2 * index - 1) * apart, 9, None)
            for role, command, value in rows
            for index in (0, 1)
        ]
        names = ("role", "commanded_return", "commanded_horizon", "episode", "achieved_return", "length", "success")
        settings = {"episodes": 2, "greedy": True, "goal": None, "seed": 0}
        values = variant / f"seed-{seed}"
        write_record(values / "run.json", {"curve": [[50, 2.0, 3.0], [100, 1.0, 2.0]], "seconds": 7})
        write_record(
            values / "eval-0.json",
            {
                "settings": settings,
                "simulator": "Sim 1",
                "episodes": dict(zip(names, zip(*rows, strict=True), strict=True)),
            },
        )
