"""Score D4RL's own agents in today's -v4 environments and in ours: python benchmarks/d4rl_agents.py DIRECTORY

DIRECTORY has NAME.npz for each agent below, with the layers W0, b0, W1 and b1, and the heads _mean and _log_std.
"""

import argparse
from pathlib import Path

import numpy as np

from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.sources.collection.sac import Sampled

# From d4rl_policies.json in google-research/deep_ope, and for the experts from d4rl/ope.py.
PUBLISHED = {
    "Hopper": {"dope5": 1873, "dope10": 1291, "expert": 3624},
    "HalfCheetah": {"dope5": 9198, "dope10": 12696, "expert": 12331},
    "Walker2d": {"dope5": 3481, "dope10": 4121, "expert": 4006},
}


def collect_returns(agent: Sampled, env: str, episodes: int) -> np.ndarray:
    with SimulatorPool.of(Environment.named(env)) as simulators:
        return np.array(
            [episode.achieved_return for episode in simulators.roll_out(agent, list(map(Episode, range(episodes))))]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    options = parser.parse_args()
    print("| Agent | Published | In `-v4` | In ours | Matches in ours |\n| :-- | --: | --: | --: | :-- |")
    for task, agents in PUBLISHED.items():
        for name, published in ((f"{task.lower()}-{level}", value) for level, value in agents.items()):
            if name in (options.only or [name]):
                agent = Sampled(np.load(options.directory / f"{name}.npz"), least_log_std=-5)
                returns = [collect_returns(agent, env, options.episodes) for env in (f"{task}-v4", f"D4RL{task}-v0")]
                errors = [sample.std(ddof=1) / len(sample) ** 0.5 for sample in returns]
                cells = " | ".join(
                    f"{sample.mean():.0f} ± {error:.0f}" for sample, error in zip(returns, errors, strict=True)
                )
                matches = abs(returns[1].mean() - published) <= max(3 * errors[1], 0.02 * published)
                print(f"| {name} | {published} | {cells} | {'yes' if matches else 'no'} |", flush=True)


if __name__ == "__main__":
    main()
