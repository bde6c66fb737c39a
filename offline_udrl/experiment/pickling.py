"""Send a job to another process, together with any class that the user defined in a script or a notebook."""

import importlib
import io
import pickle
import typing
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    """Turns annotations that name a type imported under `TYPE_CHECKING` into strings. Cloudpickle evaluates them."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, typing.ForwardRef):
            return str, (obj.__forward_arg__,)
        if isinstance(obj, FunctionType):
            try:
                obj.__annotations__  # noqa: B018
            except NameError:
                annotationlib = importlib.import_module("annotationlib")  # it exists wherever annotations are deferred
                obj.__annotations__ = annotationlib.get_annotations(obj, format=annotationlib.Format.STRING)
        return super().reducer_override(obj)


def serialize(value: Any) -> bytes:
    """Return a pickle of `value` that `pickle.loads` can read in a process that lacks the user's script."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


@dataclass(frozen=True)
class Serialized:
    """Makes any pickler use `serialize` for `value`. It unpickles as `value` itself."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (serialize(self.value),)
