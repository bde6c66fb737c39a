"""Moving images out of a file's columns and onto the disk, a few at a time, with each distinct frame stored once."""

import contextlib
import hashlib
import logging
import math
import uuid
import weakref
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import map_array
from offline_udrl.data.images import Image, is_image
from offline_udrl.data.spaces import Key
from offline_udrl.sources.cache import get_cache_directory

log = logging.getLogger(__name__)

MAX_FRAMES = 2**24  # float32 holds each whole number up to this
CHUNK_BYTES = 2**25  # bytes in memory at a time


class FrameWriter:
    """The frames of one image, in a `.npy` file that grows. The file goes when nothing uses it any more."""

    def __init__(self, image: Image) -> None:
        self.image, self.indices = image, dict[bytes, int]()
        self.path = get_cache_directory() / "frames" / f"{uuid.uuid4().hex}.npy"
        with _report_write_errors():
            for lease_path in self.path.parent.glob("*.lease"):  # by a process that was killed
                with contextlib.suppress(OSError), filelock.FileLock(lease_path, timeout=0):
                    _remove_frames(lease_path)
            lease = filelock.FileLock(self.path.with_suffix(".lease"), thread_local=False)
            lease.acquire()
            weakref.finalize(self, _remove_frames, Path(lease.lock_file), lease)
            self._write_header("wb")
        self.add_frames(np.zeros((1, *image.frame_shape), np.uint8))  # so that the padding in a log is 0 here too

    def add_frames(self, frames: np.ndarray) -> np.ndarray:
        """Return the index of each frame. Equal frames get equal indices, so rows still compare as they did."""
        indices = np.empty(len(frames), np.float32)
        with _report_write_errors(), self.path.open("ab") as file:
            for row, frame in enumerate(frames):
                if (digest := hashlib.sha256(frame).digest()) not in self.indices:
                    self.indices[digest] = len(self.indices)
                    file.write(frame)
                    if len(self.indices) % (2**30 // frame.size) == 0:
                        log.info("read %s frames", f"{len(self.indices):,}")
                indices[row] = self.indices[digest]
        if len(self.indices) > MAX_FRAMES:
            raise UserError(f"there are more distinct frames than the limit of {MAX_FRAMES:,}. Keep fewer episodes.")
        return indices

    def add_column(self, column: Any, image: Image) -> np.ndarray:
        """`column` holds images like `image`, and is read a slice at a time."""
        count, size = column.shape[0], max(1, CHUNK_BYTES // math.prod(image.shape))
        indices = [
            self.add_frames(image.frames(np.asarray(column[start : start + size]))) for start in range(0, count, size)
        ]
        return np.concatenate([np.empty(0, np.float32), *indices])

    def finish(self) -> tuple[np.ndarray, bytes]:
        """Return the frames as a mapped array, and a hash of them."""
        self._write_header("r+b")
        frames, digest = map_array(self.path), hashlib.sha256(b"".join(self.indices)).digest()
        self.indices = {}
        weakref.finalize(frames.base, id, self)  # this keeps the file for as long as the array
        return frames, digest

    def _write_header(self, mode: str) -> None:
        """NumPy leaves room in a header for the first size to grow."""
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(self.indices), *self.image.frame_shape)}
        with self.path.open(mode) as file:
            np.lib.format.write_array_header_1_0(file, header)


class FrameStore:
    """All of a dataset's images, by their keys. `side` is the setting `dataset.image_size`."""

    def __init__(self, side: int = Image.side) -> None:
        self.side, self.writers = side, dict[Key, FrameWriter]()

    def extract_images(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Return `columns` with each image replaced by the index of its frame."""
        roles = [role for role in ("observations", "next_observations") if role in columns]
        return columns | {
            role: {key: self._index_column(key, column) for key, column in columns[role].items()} for role in roles
        }

    def _index_column(self, key: Key, column: Any) -> Any:
        if not is_image(shape := tuple(column.shape[1:]), column.dtype):
            return column
        image = Image(key, shape, self.side, getattr(column, "jpeg", False))
        if key not in self.writers:
            self.writers[key] = FrameWriter(image)
        if image.shape != self.writers[key].image.shape:
            raise UserError(
                f"the images differ in shape: {self.writers[key].image.shape} and {shape}. Export it again."
            )
        return self.writers[key].add_column(column, image)


def _remove_frames(lease: Path, lock: filelock.BaseFileLock | None = None) -> None:
    with contextlib.suppress(OSError):
        lease.with_suffix(".npy").unlink(missing_ok=True)
        if lock:
            lock.release()
        lease.unlink(missing_ok=True)


@contextlib.contextmanager
def _report_write_errors() -> Any:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"the frames cannot be written to {get_cache_directory()}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a directory with free space."
        ) from error
