"""Pickles, and files of `torch.save`. Only arrays and plain containers are ever built."""

import pickle
import warnings
from collections import OrderedDict, defaultdict, deque
from pathlib import Path
from typing import IO, Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.sources.parsing.raw_dataset import check_memory


class _DtypeProxy:
    """Stands in for a dtype while unpickling. NumPy would let a file forge one whose bytes are read as pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufSUO":
            raise UserError(f"the file holds an array of {self.dtype}. Store plain numeric arrays.")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1]) if state[1] in "<>" else self.dtype


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, proxy, is_column_major, content = state
        super().__setstate__((version, shape, proxy.dtype, is_column_major, content))


class _Attributes(dict[str, Any]):
    """Stands in for an object of a library whose buffers are known layouts. It only keeps the object's attributes."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})


# Those buffers, and the objects that Stable-Baselines3 stores beside its arrays.
_ATTRIBUTE_MODULES = (
    "stable_baselines3.common.buffers",
    "imitation.data.types",
    "gymnasium.spaces.",
    "gym.spaces.",
    "numpy.random.",
)
_CONSTRUCTORS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): lambda: None,  # only ever an argument of _reconstruct
    ("numpy", "dtype"): _DtypeProxy,
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: _Array(0),
    ("numpy._core.multiarray", "scalar"): lambda proxy, content: np.frombuffer(content, proxy.dtype)[0].item(),
    ("numpy._core.numeric", "_frombuffer"): lambda content, proxy, shape, order: (
        np.frombuffer(content, proxy.dtype).reshape(shape, order=order).view(_Array)
    ),
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): defaultdict,
    ("collections", "deque"): deque,
    ("builtins", "list"): list,
    ("torch", "device"): lambda *_: None,
    ("builtins", "bytes"): lambda: b"",  # protocol 2 spells bytes with this and the next
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
}


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins"), name)
        if module.startswith(_ATTRIBUTE_MODULES):
            return type("Attributes", (_Attributes,), {})  # a new class, since a pickle can set attributes
        if key not in _CONSTRUCTORS:
            raise UserError(
                f"the pickle asks for {module}.{name}, and code that a dataset names is never run. "
                "Save it again with only NumPy arrays, lists and dicts."
            )
        return _CONSTRUCTORS[key]


def load_pickle(path: Path) -> Any:
    """Return the content of the pickle at `path`."""
    check_memory(path.stat().st_size // 16, 2)
    with path.open("rb") as file:
        return PlainUnpickler(file, encoding="latin1").load()


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape of the array in `file`, whether it is column-major, and its dtype."""
    major, _ = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)


def load_npy(path: Path) -> Any:
    """Return the dict or the list of episodes that `np.save` pickled into an array of objects."""
    check_memory(path.stat().st_size // 16, 2)
    with path.open("rb") as file:
        shape, _, dtype = read_npy_header(file)
        if dtype.kind != "O":
            raise UserError(
                f"the file holds one array of shape {shape}, with no column names. Save observations, actions and "
                "rewards by name, with np.savez or as a dict."
            )
        return PlainUnpickler(file, encoding="latin1").load().tolist()


def load_torch(path: Path) -> Any:
    """Return the content of a file of `torch.save`. It is the one format that needs torch."""
    check_memory(path.stat().st_size // 16, 2)
    import torch

    array_constructors = [
        (constructor, f"{module}.{name}".replace("_core", core))
        for (module, name), constructor in _CONSTRUCTORS.items()
        for core in ("_core", "core")
        if module.startswith("numpy")
    ]
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals([_Array, *array_constructors]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            "the file holds more than tensors, arrays, lists and dicts, and code that a dataset names is never run. "
            "Save it again with only those."
        ) from error
