"""The arrays of an `.npz` file, which stay on disk until their rows are sliced."""

import math
import zipfile
from typing import IO, Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.sources.readers.pickled import PlainUnpickler, read_npy_header


def list_npz_arrays(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Return the arrays of `archive` by name. A name such as `observations/arm` is an entry of a nested dict."""
    arrays: dict[str, Any] = {}
    for name in (name for name in archive.namelist() if name.endswith(".npy")):
        *group_names, key = name.removesuffix(".npy").split("/")
        group = arrays
        for group_name in group_names:
            group = group.setdefault(group_name, {})
        group[key] = column = _NpyColumn(archive.open(name))
        try:
            group[key] = PlainUnpickler(column.stream).load().tolist() if column.dtype.hasobject else column
        except UserError:
            if key not in ("info", "infos"):  # these may hold any object, and are rarely needed
                raise
    return arrays


class _NpyColumn:
    """Like an h5py dataset, it reads one slice of rows at a time."""

    read_direct = None  # the attribute by which such an array is recognised

    def __init__(self, stream: IO[bytes]) -> None:
        self.shape, self.is_column_major, self.dtype = read_npy_header(stream)
        self.stream, self.offset = stream, stream.tell()
        self.cached_array: np.ndarray | None = None

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Any) -> np.ndarray:
        if self.is_column_major or rows is ...:  # a slice of rows is spread over all of a column-major array
            self.stream.seek(0)
            array = np.lib.format.read_array(self.stream) if self.cached_array is None else self.cached_array
            self.cached_array = array if self.is_column_major else None
            return np.asarray(array[rows])
        start, stop, _ = rows.indices(self.shape[0])
        row_size = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.stream.seek(self.offset + start * row_size)
        return np.frombuffer(self.stream.read((stop - start) * row_size), self.dtype).reshape(
            stop - start, *self.shape[1:]
        )
