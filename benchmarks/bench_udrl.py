"""The offline_udrl contender. Torch is imported late, so that it does not count in the memory of `measure_load`."""

import functools
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import measure_alternately, serve_call

import offline_udrl as udrl


def _build_user_mlp(sizes: Any) -> Any:
    """Return the plain loop's network, as a user would write it."""
    from torch import nn

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(sizes.state, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, sizes.output)
            )

        def forward(self, state: Any, command: Any) -> Any:
            return self.layers(state)

    return Network()


def _create_trainer(
    data: str,
    method: str,
    settings: dict[str, Any],
    train: dict[str, Any],
    seeds: list[int],
    device: str = "cpu",
    **source: Any,
) -> Any:
    import torch

    from offline_udrl.sources.load import prepare
    from offline_udrl.training.loop import Trainer

    class UserMLP(udrl.BC):
        def module(self, sizes: Any) -> Any:
            return _build_user_mlp(sizes)

    class ReplayableMLP(UserMLP):
        replayable = True

    return Trainer(
        ({"UserMLP": UserMLP, "ReplayableMLP": ReplayableMLP}.get(method) or getattr(udrl, method))(**settings),
        prepare(udrl.load_dataset(data, **source)),
        udrl.Train(**train),
        seeds,
        torch.device(device),
    )


def _prepare_training(
    data: str, method: str, seeds: int, precision: str = "auto", device: str = "cpu"
) -> Callable[[int], Any]:
    """Return a function that advances each seed by a number of updates, together or in turn as `udrl run` would."""
    from offline_udrl.training.vectorized_seeds import VectorizationError

    create = functools.partial(_create_trainer, data, method, {}, {"precision": precision}, device=device)
    try:
        trainers = [create(list(range(seeds)))]
    except VectorizationError:
        trainers = [create([seed]) for seed in range(seeds)]
    return lambda updates: [trainer.advance(updates) for trainer in trainers]


def measure_update_rate(
    data: str, method: str, updates: int, seeds: int = 1, precision: str = "auto", device: str = "cpu"
) -> float:
    """Return the updates per second, summed over the seeds."""
    advance = _prepare_training(data, method, seeds, precision, device)
    advance(max(2, updates // 10))
    start_time = time.perf_counter()
    advance(updates)
    return updates * seeds / (time.perf_counter() - start_time)


def measure_update_rates(cases: list[dict[str, Any]]) -> list[float]:
    return [measure_update_rate(**case) for case in cases]


def _time_alternately(rounds: int, **functions: Callable[[], Any]) -> dict[str, float]:
    timers = {name: functools.partial(timeit.timeit, call, "gc.enable()", number=1) for name, call in functions.items()}
    return measure_alternately(rounds, timers)


def measure_guard_cost(data: str) -> dict[str, float]:
    """Return the milliseconds for one seed's update, in a stack of five."""
    functions = {name: functools.partial(_prepare_training(data, name, 5), 50) for name in ("UDRL", "GuardedUDRL")}
    return {name: 1000 * seconds / 250 for name, seconds in _time_alternately(11, **functions).items()}


def measure_rollout_rates(env: str, method: str, episodes: int) -> dict[str, float]:
    """Return the steps per second of an untrained policy and of the bare simulator, without making environments."""
    import torch

    from offline_udrl.data.commands import ReturnStatistics
    from offline_udrl.envs.environment import Environment
    from offline_udrl.evaluation.rollout import Episode, SimulatorPool
    from offline_udrl.policies.agent import Agent
    from offline_udrl.policies.policy import Policy
    from offline_udrl.sources.collection.collect import action_space

    torch.manual_seed(0)
    environment = Environment.named(env, time_limit=min(300, Environment.named(env).time_limit))
    with environment.make() as probe:
        actions = np.array([probe.action_space.sample() for _ in range(9)])
        states = np.array([probe.reset()[0] for _ in range(9)])
        data = udrl.load_dataset(
            [{"observations": states, "actions": actions, "rewards": np.ones(9)}], env=env, ends="flags"
        )
        data = data.with_info(actions=action_space(probe))
    instance = getattr(udrl, method)()
    instance.fit(policy := Policy(instance, instance.design(data, udrl.Train())), data)
    agent = Agent(policy.eval(), ReturnStatistics.of(data))
    simulators = SimulatorPool.of(environment)
    simulators.envs, simulator = [simulators.make() for _ in range(simulators.width)], environment.make()
    for member in (*simulators.envs, simulator):  # the first step allocates memory, which is part of making it
        member.reset()
        member.step(actions[0])

    def roll_out(record: bool = False) -> list[Episode]:
        return list(
            simulators.roll_out(agent, [Episode(seed, agent.command()) for seed in range(episodes)], record=record)
        )

    if method == "DT":  # too slow to roll out twice, and compared with its peer instead
        start_time = time.perf_counter()
        return {"rollout": sum(episode.length for episode in roll_out()) / (time.perf_counter() - start_time)}

    # The bare simulator repeats the same actions, since their values change the cost of a step.
    recorded = roll_out(record=True)

    def replay() -> None:
        for episode in recorded:
            simulator.reset(seed=episode.seed)
            for action in episode.actions:
                simulator.step(action)

    steps = sum(episode.length for episode in recorded)
    return {name: steps / seconds for name, seconds in _time_alternately(3, rollout=roll_out, simulator=replay).items()}


def train_and_score(
    data: str,
    env: str,
    time_limit: int,
    method: str,
    settings: dict[str, Any],
    train: dict[str, Any],
    seed: int,
    reset_seeds: list[int],
) -> float:
    from offline_udrl.data.commands import ReturnStatistics
    from offline_udrl.evaluation.rollout import Episode, SimulatorPool
    from offline_udrl.policies.agent import Agent

    trainer = _create_trainer(data, method, settings, train | {"holdout": 0}, [seed], env=env, time_limit=time_limit)
    list(trainer.run())
    agent = Agent(trainer.copy_policy(), ReturnStatistics.of(trainer.data))
    episodes = SimulatorPool.of(trainer.data.info.env).roll_out(
        agent, [Episode(reset_seed, agent.command()) for reset_seed in reset_seeds]
    )
    return float(np.mean([episode.achieved_return for episode in episodes]))


def _read_peak_memory() -> int:
    """Return the peak in bytes. `getrusage` would report the peak of the process that started this one."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measure_load(data: str) -> dict[str, float]:
    """Return the seconds to load `data`, and the process's peak memory as a multiple of the float32 arrays."""
    import minari  # noqa: F401  (imports are not timed, on either side)

    loader = udrl.load_dataset
    start_time = time.perf_counter()
    loaded = loader(data)
    seconds = time.perf_counter() - start_time
    array_bytes = 4 * (loaded.observations.size + loaded.actions.size + len(loaded))
    return {"seconds": seconds, "memory": _read_peak_memory() / array_bytes}


def time_minari_iteration(data: str) -> float:
    import minari

    start_time = time.perf_counter()
    for _ in minari.MinariDataset(f"{data}/data"):
        pass
    return time.perf_counter() - start_time


if __name__ == "__main__":
    serve_call(globals())
