"""Write MuJoCo datasets in which a small fraction of the episodes is good.

    python benchmarks/mixtures.py AGENT_DIRECTORY OUTPUT_DIRECTORY [--split development|test]

AGENT_DIRECTORY holds D4RL's agents, as for d4rl_agents.py. The weak agents are snapshots of the SAC suite. The default
training settings were chosen on the development split. The test split has other proportions and other seeds.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.sources.collection.sac import Sampled, load_snapshots
from offline_udrl.sources.presets import D4RL_ENVS

# Episode counts by agent. A string names an agent of D4RL's, and an integer is the training step of a SAC snapshot.
SPLITS = {
    "development": {
        "hopper-a": {"expert": 40, "dope5": 150, "dope10": 200, 60_000: 110},
        "hopper-b": {"expert": 30, "dope10": 300, 85_000: 150, 40_000: 270},
        "walker2d-a": {"expert": 40, "dope5": 60, 145_000: 150, 105_000: 250},
        "halfcheetah-a": {"dope10": 20, "dope5": 30, 40_000: 100, 25_000: 100},
    },
    "test": {
        "hopper-c": {"expert": 36, "dope5": 220, "dope10": 100, 75_000: 244},
        "walker2d-c": {"dope10": 30, "dope5": 30, 155_000: 100, 125_000: 240},
        "halfcheetah-c": {"expert": 16, 220_000: 40, 35_000: 100, 20_000: 94},
    },
}


def write_mixture(name: str, episode_counts: dict[str | int, int], agent_directory: Path, path: Path) -> str:
    """Roll out each agent, write the episodes to `path` in D4RL's layout, and return a one-line summary."""
    task, episodes = name.partition("-")[0], []
    rng = np.random.default_rng(list(name.encode()))
    with SimulatorPool.of(Environment.named(D4RL_ENVS[task])) as simulators:
        for agent, episode_count in episode_counts.items():
            if isinstance(agent, str):
                actor = Sampled(np.load(agent_directory / f"{task}-{agent}.npz"), least_log_std=-5)
            else:
                actor = Sampled(load_snapshots(task)[agent])
            batch = list(map(Episode, rng.integers(2**31, size=episode_count).tolist()))
            list(simulators.roll_out(actor, batch, record=True))
            episodes += batch
    lengths = [episode.length for episode in episodes]
    is_last = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    is_terminated = np.repeat([episode.terminated for episode in episodes], lengths)
    np.savez(
        path,
        observations=np.concatenate([episode.observations[:-1] for episode in episodes], dtype=np.float32),
        next_observations=np.concatenate([episode.observations[1:] for episode in episodes], dtype=np.float32),
        actions=np.concatenate([episode.actions for episode in episodes]),
        rewards=np.concatenate([episode.rewards for episode in episodes]),
        terminals=is_last & is_terminated,
        timeouts=is_last & ~is_terminated,
    )
    returns = [episode.achieved_return for episode in episodes]
    return f"{path}: {sum(lengths):,} steps, mean return {np.mean(returns):,.0f}, best {max(returns):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("agent_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="development")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        futures = [
            pool.submit(write_mixture, name, counts, options.agent_directory, options.output_directory / f"{name}.npz")
            for name, counts in SPLITS[options.split].items()
        ]
        for future in futures:
            print(future.result())


if __name__ == "__main__":
    main()
