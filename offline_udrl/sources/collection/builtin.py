"""The built-in datasets, each generated on first use from a fixed seed."""

import logging
from pathlib import Path

import filelock

from offline_udrl.sources.collection.collect import Collect, collect
from offline_udrl.sources.collection.sac import generate_sac
from offline_udrl.sources.download import find_minari, list_minari_directories
from offline_udrl.sources.presets import BUILTIN_ENVS, BUILTIN_SKILLS

log = logging.getLogger(__name__)

_EPISODES = {"cartpole": 250, "pendulum": 400, "lunarlander": 400}


def get_recipe(dataset_id: str) -> Collect:
    _, task, quality = dataset_id.removesuffix("-v0").split("/")
    if task == "pointmaze":
        return Collect(id=dataset_id, env="PointMaze_UMaze-v3", episodes=400, skill=(0.5, 1.0), noise=(0.2, 0.6))
    skill = BUILTIN_SKILLS[quality]
    return Collect(id=dataset_id, env=BUILTIN_ENVS[task], episodes=_EPISODES[task], skill=skill, noise=(0.0, 0.1))


def generate(dataset_id: str) -> Path:
    with filelock.FileLock(list_minari_directories()[0] / "udrl" / ".lock"):  # the jobs of a sweep may all ask at once
        if episode_list := find_minari(dataset_id):
            return episode_list
        log.info("generating %s in %s", dataset_id, list_minari_directories()[0])
        if dataset_id.startswith("udrl/sac/"):
            return generate_sac(dataset_id, list_minari_directories()[0] / dataset_id)
        return collect(get_recipe(dataset_id))
