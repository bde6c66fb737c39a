"""Standard datasets by name, generated from each family's naming scheme."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from offline_udrl.data.dataset import Dataset

D4RL_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2"
D4RL_SOURCE = "D4RL (d4rl/infos.py at 89141a6)"
D4RL_REFERENCES = {
    "halfcheetah": (-280.178953, 12135.0),
    "hopper": (-20.272305, 3234.3),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
}
D4RL_ENVS = {task.lower(): f"D4RL{task}-v0" for task in ("HalfCheetah", "Hopper", "Walker2d", "Ant")}
_D4RL_QUALITIES = ("random", "medium", "expert", "medium-replay", "full-replay", "medium-expert")

_MINARI_FAMILIES = (  # namespace, tasks, variants, version
    ("mujoco", "halfcheetah hopper walker2d ant humanoid humanoidstandup", "simple medium expert", 0),
    ("mujoco", "invertedpendulum inverteddoublependulum pusher reacher swimmer", "medium expert", 0),
    ("D4RL", "pointmaze", "open umaze medium large", 2),
    ("D4RL", "antmaze", "umaze umaze-diverse medium-play medium-diverse large-play large-diverse", 1),
    ("D4RL", "door hammer pen relocate", "human cloned expert", 2),
)


@dataclass(frozen=True)
class Preset:
    origin: Literal["builtin", "d4rl", "minari"]
    location: str  # a Minari id, or a file name on D4RL's host
    env: str | None = None
    reference: str | None = None


BUILTIN_ENVS = {"cartpole": "CartPole-v1", "pendulum": "Pendulum-v1", "lunarlander": "LunarLander-v3"}
BUILTIN_SKILLS = {"mixed": (0.0, 1.0), "medium": (0.3, 0.7), "expert": (0.9, 1.0)}
_SAC_VERSIONS = {"halfcheetah": 0, "hopper": 1, "walker2d": 0}  # a change of physics needs new data, under a new id

PRESETS = {
    **{
        f"{task}-{quality}": Preset("builtin", f"udrl/{task}/{quality}-v0")
        for task, quality in itertools.product(BUILTIN_ENVS, BUILTIN_SKILLS)
    },
    **{
        f"sac-{task}-{quality}": Preset("builtin", f"udrl/sac/{task}/{quality}-v{version}", D4RL_ENVS[task], task)
        for task, version in _SAC_VERSIONS.items()
        for quality in ("medium", "replay", "medium-expert")
    },
    "pointmaze-noisy": Preset("builtin", "udrl/pointmaze/noisy-v0"),
    **{
        f"{task}-{quality}-v2": Preset("d4rl", f"{task}_{quality.replace('-', '_')}-v2.hdf5", env, task)
        for (task, env), quality in itertools.product(D4RL_ENVS.items(), _D4RL_QUALITIES)
    },
    **{
        f"minari-{task}-{variant}": Preset("minari", f"{namespace}/{task}/{variant}-v{version}")
        for namespace, tasks, variants, version in _MINARI_FAMILIES
        for task, variant in itertools.product(tasks.split(), variants.split())
    },
}

# Steps, and the mean, lowest and highest return, as the download script of Decision Transformer prints them for D4RL's
# files. It leaves out an unfinished last episode.
D4RL_RETURNS = {
    "halfcheetah-medium-v2": (1_000_000, 4770.3, -310.2, 5309.4),
    "halfcheetah-medium-replay-v2": (202_000, 3093.3, -638.5, 4985.1),
    "halfcheetah-expert-v2": (1_000_000, 10656.4, 2045.8, 11252.0),
    "hopper-medium-v2": (999_906, 1422.1, 315.9, 3222.4),
    "hopper-medium-replay-v2": (402_000, 467.3, -1.4, 3192.9),
    "hopper-expert-v2": (999_494, 3511.4, 1645.3, 3759.1),
    "walker2d-medium-v2": (999_995, 2852.1, -6.6, 4226.9),
    "walker2d-medium-replay-v2": (302_000, 682.7, -50.2, 4132.0),
    "walker2d-expert-v2": (999_214, 4920.5, 763.4, 5011.7),
}


def compare_with_published(data: Dataset) -> Dataset:
    """D4RL's host has no checksums, and once swapped the files behind an address. A caption must tell of that."""
    if data.info.name not in D4RL_RETURNS:
        return data
    steps, mean, _, best = D4RL_RETURNS[data.info.name]
    # A replay file has timeouts in mid-episode, and the published figures count those pieces too.
    returns = data.returns if data.complete[-1] or len(data.lengths) == 1 else data.returns[:-1]
    if np.allclose([len(data), returns.mean(), returns.max()], [steps, mean, best], rtol=0.01):
        return data
    return data.with_caveat(
        f"this is not the file that D4RL published, which has {steps:,} steps with a mean return of {mean:,.0f} and "
        f"a best of {best:,.0f}. It has {len(data):,}, {returns.mean():,.0f} and {returns.max():,.0f}"
    )
