"""Choose among the snapshots of `train_sac.py`, and put them into the package.

    python datasets/choose_sac.py Hopper FOLDER

The medium agent is the one nearest to the mean return of D4RL's medium file, among those up to where learning first
passes that return. The expert is the strongest of all. Up to 16 earlier snapshots are kept for the replay set.
"""

import json
import sys
from pathlib import Path

import numpy as np

from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.sources.collection import sac
from offline_udrl.sources.presets import D4RL_ENVS, D4RL_RETURNS


def choose(task: str, folder: Path) -> None:
    stored = {int(path.stem): dict(np.load(path)) for path in folder.glob("[0-9]*.npz")}
    known = json.loads((folder / "returns.json").read_text()) if (folder / "returns.json").exists() else {}

    def earned(steps: int, episodes: int) -> float:
        if (key := f"{steps} x {episodes}") not in known:
            with SimulatorPool.of(Environment.named(D4RL_ENVS[task])) as simulators:
                done = simulators.roll_out(sac.Sampled(stored[steps]), list(map(Episode, range(episodes))))
                known[key] = float(np.mean([episode.achieved_return for episode in done]))
            (folder / "returns.json").write_text(json.dumps(known))
        return known[key]

    target, order = D4RL_RETURNS[f"{task}-medium-v2"][1], sorted(stored)
    passed = next(index for index, steps in enumerate(order) if earned(steps, 3) > target)
    medium = min(order[passed - 2 : passed + 2], key=lambda steps: abs(earned(steps, 30) - target))
    later = sorted((steps for steps in order if steps > medium), key=lambda steps: earned(steps, 3))
    expert = max(later[-4:], key=lambda steps: earned(steps, 30))
    earlier = order[: order.index(medium)]
    kept = [*earlier[:: -(-len(earlier) // 16)], medium, expert]
    arrays = {f"{steps}/{name}": one for steps in kept for name, one in stored[steps].items()}
    np.savez_compressed(Path(sac.__file__).with_name("agents") / f"{task}.npz", **arrays)
    print(
        f"{task}: medium {medium:,} steps, {earned(medium, 30):.0f}; expert {expert:,} steps, {earned(expert, 30):.0f}"
    )


if __name__ == "__main__":
    choose(sys.argv[1].lower(), Path(sys.argv[2], sys.argv[1].lower()))
