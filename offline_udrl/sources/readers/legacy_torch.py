"""Files that `torch.save` wrote before torch 1.6, which torch itself no longer opens without running their code.

Such a file is five pickles (a magic number, a version, system information, the content, and the keys of its storages),
followed by each storage as an element count and raw bytes. Tensors are read as NumPy arrays.
"""

from pathlib import Path
from typing import IO, Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.sources.parsing.raw_dataset import check_memory
from offline_udrl.sources.readers.pickled import PlainUnpickler

_STORAGE_DTYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


class _LegacyUnpickler(PlainUnpickler):
    """Allocates each storage empty, to be filled once the content is read. The tensors are views of the storages."""

    def __init__(self, file: IO[bytes], file_size: int) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, np.ndarray] = {}
        self._remaining_bytes = file_size

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _view_storage(*arguments[:4])  # a new object, since a pickle can set attributes
        return super().find_class(module, name)

    def persistent_load(self, identifier: Any) -> np.ndarray:
        _, dtype, key, _, element_count, view = identifier
        if dtype not in _STORAGE_DTYPES.values() or view is not None:
            raise UserError("the file holds a tensor of an unsupported kind. Save it again with a current torch.")
        if key not in self.storages:
            self._remaining_bytes -= element_count * np.dtype(dtype).itemsize
            if self._remaining_bytes < 0:
                raise EOFError("the tensors are larger than the file")
            self.storages[key] = np.zeros(element_count, dtype)
        return self.storages[key]


def _view_storage(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Return a tensor as a view of `storage`. NumPy checks that the view lies inside it."""
    if storage.dtype.kind not in "biuf":
        raise ValueError(f"a storage has the dtype {storage.dtype}")
    item_size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * item_size, [stride * item_size for stride in strides])


def load_legacy_torch(path: Path) -> Any:
    """Return the content of the file at `path`, with NumPy arrays in place of tensors."""
    check_memory((file_size := path.stat().st_size) // 16, 2)
    with path.open("rb") as file:
        for _ in range(3):
            PlainUnpickler(file).load()
        content = (unpickler := _LegacyUnpickler(file, file_size)).load()
        for key in PlainUnpickler(file).load():
            storage = unpickler.storages.pop(key)
            if int.from_bytes(file.read(8), "little") != storage.size or file.readinto(storage.data) != storage.nbytes:
                raise EOFError(f"storage {key} is incomplete")
        if unpickler.storages:
            raise EOFError("a storage is missing")
    return content
