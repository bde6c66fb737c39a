"""Validated datasets kept as `.npy` files, which load at once and are shared between processes."""

import contextlib
import dataclasses
import json
import os
import shutil
import time
import uuid
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from pydantic import TypeAdapter

from offline_udrl.core import files
from offline_udrl.core.user_code import PACKAGE
from offline_udrl.data.dataset import ARRAYS, Dataset, Info, find_mapped_file, map_array


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "offline_udrl"


def load_cached(path: Path, options: Any, read: Callable[[], Dataset]) -> Dataset:
    """Return what `read` gives for `path`, from the cache while the files, `options` and the readers are the same."""
    start_time, stats = time.time_ns(), _list_file_stats(path)
    readers = sorted([*PACKAGE.glob("data/*.py"), *PACKAGE.glob("sources/**/*.py")])
    source_directory = get_cache_directory() / files.hash_json([str(path.resolve()), options, str(PACKAGE)])
    entry = source_directory / files.hash_json([stats, [file.stat().st_mtime_ns for file in readers]])
    try:
        return _open_entry(entry)
    except (OSError, ValueError, EOFError):  # it is absent or damaged
        shutil.rmtree(entry, ignore_errors=True)

    data = read()
    # A write in the same clock tick as the last one would leave the stats as they are, so a fresh file waits.
    newest = max(changed for *_, changed in stats)
    clock_resolution = 2 * 10**9 if newest % 10**9 == 0 else 2 * 10**7
    if start_time - newest < clock_resolution or _list_file_stats(path) != stats:
        return data
    with contextlib.suppress(OSError):  # a full or read-only cache costs only time
        for old_entry in [
            *source_directory.glob("[!.]*"),
            *filter(_is_orphaned, get_cache_directory().glob("*/[!.]*")),
        ]:
            if old_entry != entry and not _is_in_use(old_entry):
                shutil.rmtree(old_entry, ignore_errors=True)
        with files.replace_atomically(entry) as partial:
            partial.mkdir()
            for name in ARRAYS:
                np.save(partial / f"{name}.npy", getattr(data, name))
            for index, frames in enumerate(data.frames):  # they are on this disk already
                (partial / f"frames-{index}.npy").hardlink_to(find_mapped_file(frames) or "")
            (partial / "source").write_bytes(os.fsencode(path.resolve()))
            (partial / "info.json").write_text(json.dumps(dataclasses.asdict(data.info)))
            (partial / "checksum").write_text(_compute_checksum(partial))
        return _open_entry(entry)
    return data


def _is_orphaned(entry: Path) -> bool:
    """Whether its source is gone. One that was used within a week stays, since a drive may only be unmounted."""
    with contextlib.suppress(OSError):
        is_unused = time.time() - entry.stat().st_mtime > 7 * 24 * 3600
        return is_unused and not Path(os.fsdecode((entry / "source").read_bytes())).exists()
    return False


def _list_file_stats(path: Path) -> list[tuple[str, int, int, int, int]]:
    """The change time is among them because, unlike the modification time, no program can set it back."""
    names = [
        Path(directory, name) for directory, _, file_names in os.walk(path, followlinks=True) for name in file_names
    ] or [path]
    stats = ((name, name.stat()) for name in names)
    return sorted((name.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)


def _open_entry(entry: Path) -> Dataset:
    """Workers open these files later, by name, so a lease keeps them in the cache while the arrays are in use."""
    if (entry / "checksum").read_text() != _compute_checksum(entry):
        raise ValueError(f"{entry} is damaged")
    _is_in_use(entry)  # this clears away the leases that have ended
    info = TypeAdapter(Info).validate_python(json.loads((entry / "info.json").read_bytes()))
    frames = tuple(map(map_array, sorted(entry.glob("frames-*.npy"))))
    data = Dataset(info=info, frames=frames, **{name: map_array(entry / f"{name}.npy") for name in ARRAYS})
    for array in (data.observations, *frames):
        lease = filelock.FileLock(entry / f"{uuid.uuid4().hex}.lease", thread_local=False)
        lease.acquire()
        weakref.finalize(array.base, lease.release)
    return data


def _is_in_use(entry: Path) -> bool:
    for lease in entry.glob("*.lease"):
        with contextlib.suppress(OSError):  # a lease that is held times out, which is an OSError
            with filelock.FileLock(lease, timeout=0):
                pass
            lease.unlink()
    return any(entry.glob("*.lease"))


def _compute_checksum(entry: Path) -> str:
    value = 0
    for path in (entry / "info.json", *sorted(entry.glob("*.npy"))):
        with path.open("rb") as file:
            while block := file.read(2**20):
                value = zlib.crc32(block, value)
    return str(value)
