"""Writes that either happen whole or not at all, and names that are safe on any file system."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offline_udrl.core.errors import UserError


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Give a temporary name for a file or directory, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    """Replace a file atomically, with its content on the disk before its name is."""
    with replace_atomically(path) as partial, partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def hash_json(value: Any) -> str:
    """Return a short hash of `value`, which must be serialisable as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def make_slug(text: str) -> str:
    """Return `text` as a name that is safe on any file system."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60] or "unnamed"


def resolve_output_directory(out: Any, dataset_names: Collection[str]) -> Path:
    """Return the setting `out` as a path. Its default is `results/DATASET`, or `results/sweep` for several datasets.

    Raises:
        UserError: If `out` is not a path, or is that of a file.
    """
    if out in (None, ""):
        return Path("results", make_slug(min(dataset_names)) if len(set(dataset_names)) == 1 else "sweep")
    if not isinstance(out, str | int | os.PathLike):
        raise UserError(f"out={out} should be a directory's path.")
    if (path := Path(str(out) if isinstance(out, int) else out).expanduser()).exists() and not path.is_dir():
        raise UserError(f"out={path} is a file. Give a directory.")
    return path
