"""Minari datasets in HDF5, Arrow and Parquet, read from their files.

Minari's own loader can call whatever entry point the metadata names, and is slower, so it is not used.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import Space

from offline_udrl.core.errors import UserError, require
from offline_udrl.core.settings import Source
from offline_udrl.data.dataset import Reference
from offline_udrl.data.images import Image, decode_jpeg
from offline_udrl.data.spaces import Key, ObservationSpec, list_leaves
from offline_udrl.envs.environment import Environment
from offline_udrl.sources.parsing.known_layouts import Layout
from offline_udrl.sources.parsing.raw_dataset import RawDataset, check_memory

MAIN_FILE = "main_data.hdf5"
_MASK = "infos/action_mask"
_STEP_COLUMNS = {"actions": "actions", "rewards": "rewards", "terminals": "terminations"}


def find_data_directory(path: Path) -> Path | None:
    """Return the `data` directory of the Minari dataset that `path` is, or is part of."""
    if path.name in (MAIN_FILE, "metadata.json") and path.parent.name == "data" and path.is_file():
        return path.parent
    markers = ("metadata.json", MAIN_FILE)
    return next(
        (candidate for candidate in (path / "data", path) if any((candidate / name).is_file() for name in markers)),
        None,
    )


def is_complete_dataset(path: Path) -> bool:
    """Return False for a directory that an interrupted download left half filled."""
    try:
        directory = find_data_directory(path)
        if directory is None:
            return False
        metadata = read_metadata(directory)
        if metadata.get("data_format", "hdf5") != "hdf5":
            return len(list(directory.glob("*/part-*"))) >= metadata["total_episodes"]
        with h5py.File(directory / MAIN_FILE) as file:
            return bool(len(file) >= metadata["total_episodes"])
    except (OSError, ValueError, KeyError):
        return False


def read_metadata(directory: Path) -> dict[str, Any]:
    if (directory / "metadata.json").exists():
        return dict(json.loads((directory / "metadata.json").read_bytes()))
    with h5py.File(directory / MAIN_FILE) as file:  # before Minari 0.5
        return dict(file.attrs)


def read_minari(path: Path, source: Source) -> RawDataset:
    """Read the Minari dataset at `path`."""
    directory = find_data_directory(path)
    assert directory
    metadata = read_metadata(directory)
    if "total_episodes" not in metadata:
        raise UserError("data/metadata.json is missing or incomplete. Copy or download the dataset again.")
    observation_space, action_space = (
        _parse_space(metadata.get(f"{name}_space")) for name in ("observation", "action")
    )
    spec = None if observation_space is None else ObservationSpec.of(observation_space)
    check_memory(int(metadata.get("total_steps", 0)), spec.width if spec else 1)

    storage, count = metadata.get("data_format", "hdf5"), int(metadata["total_episodes"])
    if storage == "hdf5":
        episodes = _read_hdf5_episodes(directory / MAIN_FILE, count, spec)
    elif storage in ("arrow", "parquet") and spec:
        episodes = _read_arrow_episodes(directory, count, spec, storage)
    else:
        raise UserError(
            f"the storage is {storage!r}, or the metadata declares no spaces. Save it as HDF5, Arrow or Parquet."
        )
    raw = RawDataset.create(storage, source, Layout(name="Minari", ends="ids", rows="auto"))
    raw.concatenate(episode | {"episode_ends": np.array(True)} for episode in episodes)
    if (steps := len(raw.columns["rewards"])) != metadata.get("total_steps", steps):
        raise UserError(f"there are {steps:,} steps but the metadata says {metadata['total_steps']:,}. Copy it again.")

    # Whatever ends with no terminal was truncated, so that column need not be read.
    raw.columns["timeouts"] = raw.columns["episode_ends"] & (raw.columns["terminals"].ravel() == 0)
    raw.name = str(metadata.get("dataset_id") or directory.resolve().parent.name)
    raw.observation_spec, raw.action_space = spec, action_space
    raw.requirements = tuple(map(str, metadata.get("requirements") or ()))
    if collected_in := metadata.get("env_spec"):
        raw.collection_limit = Environment.from_json(collected_in).time_limit
    if scored_in := metadata.get("eval_env_spec") or collected_in:
        raw.env = Environment.from_json(scored_in)
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    if low is not None and high is not None and low < high:
        raw.reference = Reference(float(low), float(high), "the dataset's metadata")
    return raw


def read_resets(directory: Path, count: int) -> list[dict[str, Any]]:
    """Return the `seed` and `options` that each of the first episodes was reset with."""
    from minari.dataset.minari_storage import MinariStorage

    # Without stored spaces, Minari would find them by calling whatever entry point the metadata names.
    if not (directory / "metadata.json").exists() or {"observation_space", "action_space"} - set(
        read_metadata(directory)
    ):
        raise UserError("only a dataset that Minari 0.5 or later wrote with its spaces can be replayed from its seeds.")
    stored = list(MinariStorage.read(directory.resolve()).get_episode_metadata(range(count)))
    seeds = [int(item["seed"]) if str(item.get("seed")).isdigit() else None for item in stored]
    return [{"seed": seed, "options": item.get("options")} for seed, item in zip(seeds, stored, strict=True)]


def _parse_space(text: str | None) -> Space[Any] | None:
    from minari.serialization import deserialize_space

    def replace_custom_space(node: dict[str, Any]) -> dict[str, Any]:
        # A custom space, such as MiniGrid's mission, is left out as text is.
        is_custom = isinstance(node.get("type"), str) and node["type"] not in deserialize_space.registry
        return {"type": "Text", "max_length": 1, "min_length": 1, "charset": "a"} if is_custom else node

    return deserialize_space(json.loads(text, object_hook=replace_custom_space)) if text else None


def get_hdf5_path(key: Key) -> str:
    """Return where a leaf of an episode lies within its HDF5 group."""
    return "/".join(f"_index_{name}" if isinstance(name, int) else name for name in key)


class _JpegColumn:
    """A column of encoded images, which are decoded as it is sliced."""

    jpeg, dtype = True, np.dtype(np.uint8)

    def __init__(self, stored: Any, image: Image) -> None:
        self.stored, self.shape = stored, (len(stored), *image.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.array([decode_jpeg(bytes(item), self.shape[1:]) for item in self.stored[rows]])


def _read_hdf5_episodes(path: Path, count: int, spec: ObservationSpec | None) -> Iterator[dict[str, Any]]:
    def read_array(group: Any, name: bytes) -> np.ndarray:
        # h5py's low-level calls: building its objects would take most of the time.
        stored = h5py.h5d.open(group, name)
        values = np.empty(stored.shape, stored.dtype)
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        return values

    def read_images(group: Any, image: Image) -> Any:
        # An episode of them may not fit in memory. The metadata of older datasets does not say if they are encoded.
        stored = h5py.Group(group)[get_hdf5_path(("observations", *image.key))]
        return _JpegColumn(stored, image) if stored.ndim < 3 else stored

    with h5py.File(path) as file:
        keys = (
            [part.key for part in spec.parts] if spec else [k for k, _ in list_leaves(file["episode_0/observations"])]
        )
        step_columns = _STEP_COLUMNS | ({"action_masks": _MASK} if f"episode_0/{_MASK}" in file else {})
    parts = {key: get_hdf5_path(("observations", *key)).encode() for key in keys}
    for first in range(0, count, 200):
        with h5py.File(path) as file:  # HDF5 holds on to tens of kilobytes an episode until the file closes
            for index in range(first, min(first + 200, count)):
                group = h5py.h5g.open(file.id, f"episode_{index}".encode())
                episode: dict[str, Any] = {
                    name: read_array(group, stored.encode()) for name, stored in step_columns.items()
                }
                images = {image.key: read_images(group, image) for image in (spec.images if spec else ())}
                yield episode | {"observations": {key: read_array(group, name) for key, name in parts.items()} | images}


def _read_arrow_episodes(directory: Path, count: int, spec: ObservationSpec, storage: str) -> Iterator[dict[str, Any]]:
    what = f"a Minari dataset in {storage}"
    arrow, parquet = (require(name, extra="arrow", what=what) for name in ("pyarrow", "pyarrow.parquet"))

    def read_array(column: Any, key: Key = ()) -> np.ndarray:
        values = column.combine_chunks()
        for name in key:
            values = values.field(str(name))
        if arrow.types.is_fixed_size_list(values.type):
            return np.asarray(values.flatten()).reshape(len(values), -1)
        return np.asarray(values)

    def read_images(column: Any, image: Image) -> Any:
        stored = read_array(column, image.key)
        return _JpegColumn(stored, image) if stored.dtype == object else stored.reshape(-1, *image.shape)

    for index in range(count):
        files = sorted((directory / str(index)).glob("part-*"))
        if not files:
            raise UserError(f"episode {index} of {count} is missing. Copy or download the dataset again.")
        if storage == "arrow":
            table = arrow.concat_tables([arrow.ipc.open_file(file.read_bytes()).read_all() for file in files])
        else:
            table = arrow.concat_tables([parquet.ParquetFile(file).read(use_threads=False) for file in files])
        # The last row is padding, unless the episode has no final observation: only its stored count tells.
        steps = json.loads((directory / str(index) / "metadata.json").read_bytes()).get("total_steps", len(table) - 1)
        episode: dict[str, Any] = {name: read_array(table[stored])[:steps] for name, stored in _STEP_COLUMNS.items()}
        parts = {part.key: read_array(table["observations"], part.key) for part in spec.parts}
        yield episode | {
            "observations": parts | {item.key: read_images(table["observations"], item) for item in spec.images}
        }
