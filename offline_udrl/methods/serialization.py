"""A method as plain data, and back. The way back imports no user code, so that a stored file cannot run code."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.core.fingerprint import Fingerprint, compute_fingerprint
from offline_udrl.methods.base import Method

_BUILTIN_PREFIX = "offline_udrl.methods."
_ACTING_HOOKS = ("module", "encoder", "features", "memory", "act", "output_at", "build_stages")  # a stored policy's
_TORCH_PREFIXES = ("torch.nn.modules.", "torch.nn.functional.", "torch.nn.init.", "torch._C._nn.", "torch.optim.")
_objects_by_name: dict[str, Any] = {}  # the classes, functions and other objects that fields have held in this process


def fingerprint_class(cls: type[Method]) -> Fingerprint:
    """Return the fingerprint of a method's class. An installed package that defines a method counts as the user's."""
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__ if issubclass(base, Method)}
    return compute_fingerprint(cls, packages)


def is_builtin(cls: type) -> bool:
    """Return whether this package defines `cls`."""
    return cls.__module__.startswith("offline_udrl.")


def serialize_fields(method: Method) -> dict[str, Any]:
    """Return each field of `method` as a JSON value. Any other value becomes `{"named": name}`."""
    return {field.name: serialize_value(getattr(method, field.name)) for field in dataclasses.fields(method)}


def get_acting_class(method: Method) -> type[Method]:
    """Return the class that a stored policy needs. If `method` differs from a built-in only in training, it is that."""
    classes = type(method).__mro__[:-1]
    if any(name in vars(cls) for cls in classes if not is_builtin(cls) for name in _ACTING_HOOKS):
        return type(method)
    return next(cls for cls in classes if cls.__module__.startswith(_BUILTIN_PREFIX))


def serialize_method(method: Method, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a stored policy says of `method`, whose `serialize_fields` gave `fields`."""
    cls = get_acting_class(method)
    settings = {field.name: fields[field.name] for field in dataclasses.fields(cls)}
    return {"class": cls.__name__, "module": None if is_builtin(cls) else cls.__module__, "settings": settings}


def deserialize_method(stored: Mapping[str, Any]) -> Method:
    """Reverse `serialize_method`. A class of the user's is looked for among those that are already imported."""
    name, module_name = stored["class"], stored["module"]
    if module_name is None:
        # Import statements would make every method part of the code that `hash_package_modules` hashes for a run.
        for module in pkgutil.iter_modules([str(Path(__file__).parent)], _BUILTIN_PREFIX):
            importlib.import_module(module.name)
        candidates = [cls for cls in _list_subclasses(Method) if cls.__name__ == name and is_builtin(cls)]
    else:  # a script's class may since have been imported under the script's own name
        candidates = [cls for cls in _list_subclasses(Method) if cls.__name__ == name and not is_builtin(cls)]
        current_class = getattr(sys.modules.get(module_name), name, None)
        candidates.sort(key=lambda cls: (cls.__module__ == module_name, cls is current_class))
    if not candidates:
        example = "your_script" if module_name in (None, "__main__") else module_name
        raise UserError(
            f"this policy needs the class {name}, and a stored file never imports code. "
            f"Import its module first or, on the command line, add imports=[{example}]."
        )
    cls, settings = candidates[-1], stored["settings"]
    fields = [field for field in dataclasses.fields(cls) if field.name in settings]
    return cls.parse({field.name: _deserialize_value(settings[field.name], cls, field) for field in fields})


def _list_subclasses(cls: type[Method]) -> Iterator[type[Method]]:
    """Yield `cls` and each of its subclasses that has been imported."""
    yield cls
    for subclass in cls.__subclasses__():
        yield from _list_subclasses(subclass)


def serialize_value(value: Any) -> Any:
    """Return the value of a field as JSON, and remember any object that it names."""
    if isinstance(value, enum.Enum):
        return serialize_value(value.value)
    if isinstance(value, np.generic):
        return serialize_value(value.item())
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(serialize_value, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: serialize_value(item) for key, item in value.items()}
    _objects_by_name[name := _get_object_name(value)] = value
    return {"named": name}


def _get_object_name(value: Any) -> str:
    """Return the full name of one of torch's layers or functions, or else a short name and a hash of the content."""
    name = getattr(value, "__name__", type(value).__name__)
    full_name = f"{getattr(value, '__module__', None)}.{name}"
    is_operator = inspect.isbuiltin(value) and full_name == f"torch.{name}"
    if is_operator or (full_name.startswith(_TORCH_PREFIXES) and (inspect.isclass(value) or inspect.isroutine(value))):
        return full_name
    return f"{name}@{compute_fingerprint(value).hash[:8]}"


def _deserialize_value(value: Any, cls: type[Method], field: dataclasses.Field[Any]) -> Any:
    if isinstance(value, list):
        return [_deserialize_value(item, cls, field) for item in value]
    if not isinstance(value, dict):
        return value
    if set(value) != {"named"}:
        return {key: _deserialize_value(item, cls, field) for key, item in value.items()}
    if (name := value["named"]) not in _objects_by_name:
        # Only the field's default or a variable of an imported module can be chosen, and only if its hash matches.
        serialize_value(field.default if field.default_factory is dataclasses.MISSING else field.default_factory())
        module_name, _, short_name = name.partition("@")[0].rpartition(".")
        serialize_value(getattr(sys.modules.get(module_name or cls.__module__), "__dict__", {}).get(short_name))
    matches = [key for key in _objects_by_name if key == name or (name.endswith("@") and key.startswith(name))]
    if len(matches) != 1:  # a name from format 2 has no hash, so it may be ambiguous
        raise UserError(
            f"this policy's {field.name} was {name}, which is not to be found now. In Python, pass the method that "
            "trained it: load_policy(path, method=...), evaluate(out, methods=[...]) or export(out, methods=[...])."
        )
    return _objects_by_name[matches[0]]
