"""Recorded episodes, as a Minari dataset on disk."""

import dataclasses
import string
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

from offline_udrl.core import files
from offline_udrl.data.images import is_image
from offline_udrl.data.spaces import list_leaves
from offline_udrl.evaluation.rollout import Episode
from offline_udrl.sources.readers.minari import MAIN_FILE, get_hdf5_path


def _stack_values(values: Sequence[Any]) -> Any:
    """A list of nested observations -> the same nesting with an array, or a list of texts, at each leaf."""
    if isinstance(values[0], dict):
        return {key: _stack_values([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(_stack_values(part) for part in zip(*values, strict=True))
    return list(values) if isinstance(values[0], str) else np.array(values)


def _get_storable_space(space: gym.Space[Any]) -> gym.Space[Any]:
    """Minari cannot store a custom space of strings, such as MiniGrid's mission, but it can store text."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict(OrderedDict((key, _get_storable_space(part)) for key, part in space.items()))
    return (
        gym.spaces.Text(10_000, charset=string.printable)
        if space.dtype is not None and space.dtype.kind == "U"
        else space
    )


def convert_episode(episode: Episode) -> dict[str, Any]:
    """A recorded episode under Minari's names."""
    last = np.arange(episode.length) == episode.length - 1
    return {
        "seed": episode.seed,
        "observations": _stack_values(episode.observations),
        "actions": np.array(episode.actions),
        "rewards": np.array(episode.rewards),
        "terminations": last & episode.terminated,
        "truncations": last & (not episode.terminated),
    }


def write_minari(
    path: Path, dataset_id: str, env: gym.Env[Any, Any], episodes: Iterable[dict[str, Any]], description: str
) -> None:
    """Write the dataset whole or not at all. `episodes` are consumed one at a time."""
    import minari
    from minari.dataset.minari_storage import MinariStorage

    assert env.spec
    # A class cannot be stored, and need not be: whoever reads the dataset looks the id up in their own registry.
    spec = env.spec if isinstance(env.spec.entry_point, str) else dataclasses.replace(env.spec, entry_point=None)
    with files.replace_atomically(path.resolve()) as partial, warnings.catch_warnings(action="ignore"):
        partial.mkdir()
        storage = MinariStorage.new(
            partial / "data", _get_storable_space(env.observation_space), env.action_space, spec, jpeg_encoding=False
        )
        with h5py.File(partial / "data" / MAIN_FILE, "a") as file:
            lengths = [_write_episode(file, index, **episode) for index, episode in enumerate(episodes)]
        about = {"dataset_id": dataset_id, "description": description, "minari_version": minari.__version__}
        sizes = {"total_episodes": len(lengths), "total_steps": sum(lengths), "dataset_size": storage.get_size()}
        storage.update_metadata(about | sizes)


def _write_episode(file: h5py.File, index: int, seed: int, **columns: Any) -> int:
    """Minari's layout. Its own writer makes each array resizable, which is slower and far larger."""
    group, length = file.create_group(f"episode_{index}"), len(columns["rewards"])
    group.attrs.update({"id": index, "seed": seed, "total_steps": length})
    group.create_group("infos")
    for key, values in list_leaves(columns):
        if isinstance(values, np.ndarray) and is_image(values.shape[1:], values.dtype):
            group.create_dataset(get_hdf5_path(key), data=values, chunks=values[:1].shape, compression=1)
        else:
            group[get_hdf5_path(key)] = values
    return length
