"""The SAC suite: locomotion data by D4RL's recipe and in its physics, from snapshots of agents that we trained.

`agents/TASK.npz` has each snapshot's layers under the number of steps it had trained for. The last is the expert, and
the one before it is the medium agent. `datasets/train_sac.py` and `datasets/choose_sac.py` make those files.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import loky
import numpy as np

from offline_udrl.core.progress import create_progress_bars
from offline_udrl.data.seeding import COLLECTION_STREAM, generate_episode_seeds
from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.sources.collection.writer import convert_episode, write_minari
from offline_udrl.sources.presets import D4RL_ENVS, D4RL_RETURNS

STEPS = 1_000_000
SHARD = 62_500  # the most steps that one process collects at a time. The data does not depend on how many there are


class Sampled:
    """A SAC actor: two ReLU layers, and a Gaussian whose sample goes through tanh."""

    memory = 0

    def __init__(self, layers: Mapping[str, np.ndarray], least_log_std: float = -20) -> None:
        self.layers, self.least = {name: item.astype(np.float32) for name, item in layers.items()}, least_log_std

    def _apply_layer(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.layers[f"W{name}"].T + self.layers[f"b{name}"]

    def act_all(
        self, observations: Sequence[Any], command: np.ndarray, memory: np.ndarray, rngs: Sequence[np.random.Generator]
    ) -> list[np.ndarray]:
        units = self._apply_layer("1", self._apply_layer("0", np.array(observations, np.float32)).clip(0)).clip(0)
        mean, deviation = (
            self._apply_layer("_mean", units),
            np.exp(self._apply_layer("_log_std", units).clip(self.least, 2)),
        )
        return list(np.tanh(mean + deviation * [rng.standard_normal(mean.shape[1]) for rng in rngs]).astype(np.float32))


def load_snapshots(task: str) -> dict[int, dict[str, np.ndarray]]:
    layers_by_step: dict[int, dict[str, np.ndarray]] = {}
    with np.load(Path(__file__).with_name("agents") / f"{task}.npz") as stored:
        for key in stored:
            steps, name = key.split("/")
            layers_by_step.setdefault(int(steps), {})[name] = stored[key]
    return dict(sorted(layers_by_step.items()))


def get_recipe(task: str, quality: str) -> dict[int, int]:
    """The steps to collect from each snapshot."""
    *learning, medium, expert = load_snapshots(task)
    if quality == "replay":  # each snapshot stands for the part of training since the one before
        size = D4RL_RETURNS[f"{task}-medium-replay-v2"][0]
        return {stop: size * (stop - start) // medium for start, stop in itertools.pairwise([0, *learning, medium])}
    return {medium: STEPS} if quality == "medium" else {medium: STEPS // 2, expert: STEPS // 2}


def generate_sac(dataset_id: str, path: Path) -> Path:
    task, quality = dataset_id.rpartition("-v")[0].split("/")[-2:]
    shards = [
        (task, snapshot, steps // count, index)
        for snapshot, steps in get_recipe(task, quality).items()
        for count in [math.ceil(steps / SHARD)]
        for index in range(count)
    ]
    threads = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
    with Environment.named(D4RL_ENVS[task]).make() as env, create_progress_bars() as progress:
        pool = loky.ProcessPoolExecutor(min(loky.cpu_count(), len(shards)), env=threads)

        def generate_episodes() -> Iterator[dict[str, Any]]:
            done = pool.map(_collect, *zip(*shards, strict=True))
            for shard in progress.track(done, len(shards), description=f"collecting {dataset_id}"):
                yield from shard

        try:
            write_minari(
                path, dataset_id, env, generate_episodes(), "Sampled actions of SAC snapshots. This is not D4RL's data."
            )
        finally:
            pool.shutdown(kill_workers=True)
    return path


def _collect(task: str, snapshot: int, steps: int, shard: int) -> list[dict[str, Any]]:
    """Whole episodes, in the order of their seeds, for as near to `steps` as they come."""
    actor, episodes, total = Sampled(load_snapshots(task)[snapshot]), list[dict[str, Any]](), 0
    with SimulatorPool.of(Environment.named(D4RL_ENVS[task])) as simulators:
        while (
            count := round((steps - total) / (total / len(episodes) if episodes else simulators.limit or 1))
        ) > 0 or not episodes:
            seeds = generate_episode_seeds(len(episodes) + max(count, 1), COLLECTION_STREAM, snapshot, shard, steps)[
                len(episodes) :
            ]
            list(simulators.roll_out(actor, batch := list(map(Episode, seeds)), record=True))
            for episode in batch:
                if total < steps:
                    episodes.append(arrays := convert_episode(episode))
                    arrays["observations"], total = arrays["observations"].astype(np.float32), total + episode.length
    return episodes
