"""Hashes of the code behind a result, so that an edit is never mistaken for work that is already done."""

import ast
import contextlib
import copyreg
import functools
import hashlib
import importlib.util
import inspect
import io
import logging
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from offline_udrl.core import files, source_code
from offline_udrl.core.user_code import PACKAGE, is_user_file

log = logging.getLogger(__name__)

# Settings, errors, files and records do not compute results, so editing them retrains nothing.
_UNHASHED_PACKAGES = ("core", "store", "report")
_ROUTINE_TYPES = (FunctionType, BuiltinFunctionType, MemberDescriptorType)
_STATELESS_TYPES = (io.IOBase, type(threading.Lock()), type(threading.RLock()))


def hash_package_modules(module_names: Iterable[str]) -> str:
    """Return a hash of the syntax of these modules of this package, and of those that they import."""
    hashes, pending = {}, list(module_names)
    while pending:
        package, *parts = (name := pending.pop()).split(".")
        path = PACKAGE.joinpath(*parts).with_suffix(".py")
        if name not in hashes and package == PACKAGE.name and path.is_file() and parts[0] not in _UNHASHED_PACKAGES:
            hashes[name], imported_names = _summarize_source(source_code.read_module_source(name, path))
            pending += imported_names
    return files.hash_json(hashes)


@functools.cache
def _summarize_source(source: bytes) -> tuple[str, list[str]]:
    tree = source_code.parse(source)
    return files.hash_json(source_code.normalize_tree(tree)), list(_list_imports(tree))


def _list_imports(tree: ast.AST) -> Iterator[str]:
    """Yield every name that may be a module: `from a import b` gives both `a` and `a.b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (module := "." * node.level + (node.module or ""))
            yield from (f"{module}{'.' * bool(node.module)}{alias.name}" for alias in node.names)


@dataclass(frozen=True)
class Fingerprint:
    """The result of `compute_fingerprint`.

    Attributes:
        hash: Changes if anything that was reached changes.
        parts: A hash for each of the user's functions, and for each name that one of them refers to.
        package_modules: The modules of this package that were reached.
    """

    hash: str
    parts: dict[str, str]
    package_modules: frozenset[str]


def compute_fingerprint(value: Any, user_packages: Set[str] = frozenset()) -> Fingerprint:
    """Hash `value` and everything that it refers to, by these rules.

    - A function of the user's is its syntax, its defaults, and each global or closure variable that it names.
    - A class of the user's is its bases and members, and a module of the user's is all of its variables.
    - A library's function, class or module is its name.
    - Any other object is its whole pickled state. One that cannot be pickled never hashes the same twice.

    Args:
        value: Any object.
        user_packages: Top-level packages that count as the user's although they are installed.
    """
    hasher = _Hasher(user_packages - {PACKAGE.name})
    return Fingerprint(hasher.hash_value(value), hasher.parts, frozenset(hasher.package_modules))


class _Hasher:
    def __init__(self, user_packages: Set[str]) -> None:
        self.parts: dict[str, str] = {}
        self.package_modules: set[str] = set()
        self._user_packages = user_packages
        self._visited: dict[int, tuple[Any, str]] = {}  # it holds each value, so that no id is used again

    def hash_value(self, value: Any) -> str:
        if type(value) in (str, bytes, int, float, bool, complex, type(None)):
            return repr(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = value, "cycle"
            self._visited[id(value)] = value, files.hash_json(list(map(self.hash_value, self._list_components(value))))
        return self._visited[id(value)][1]

    def _list_components(self, value: Any) -> Iterable[Any]:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return list(value.items())
        if type(value) in (set, frozenset):
            return sorted(map(self.hash_value, value))
        if isinstance(value, FunctionType) and self._is_user_code(value.__module__, value.__code__.co_filename):
            return self._list_function_components(value)
        if isinstance(value, ModuleType | type):
            return self._list_namespace_components(value)
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            return [getattr(value, name, None) for name in ("fget", "__func__", "func")]
        if isinstance(value, _ROUTINE_TYPES):
            self._note_package_module(getattr(value, "__module__", None))
            closure = {}
            if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:  # made by a factory
                closure = dict(_list_closure_variables(value))
            # `__self__` is the object of a bound method, as in `TABLE.get`.
            return [*(getattr(value, name, None) for name in ("__qualname__", "__wrapped__", "__self__")), closure]
        if isinstance(value, np.ndarray) or hasattr(type(value), "detach"):  # a tensor's pickle holds an address
            array = value if isinstance(value, np.ndarray) else value.detach().cpu().double().numpy()
            content = array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
            return [array.shape, str(value.dtype), content]
        return [type(value)] if isinstance(value, _STATELESS_TYPES) else _reduce_object(value)

    def _list_function_components(self, function: FunctionType) -> list[Any]:
        tree, code = source_code.find_definition(function), function.__code__
        syntax = files.hash_json(source_code.normalize_tree(tree) if tree else source_code.list_instructions(code))
        names = {name for inner in source_code.walk_code(code) for name in (*inner.co_names, *inner.co_freevars)}
        scope = function.__globals__ | dict(_list_closure_variables(function))
        referenced = {name: scope[name] for name in sorted(names) if name in scope and not name.startswith("__")}
        referenced |= {name: self._import_user_module(name, function) for name in (_list_imports(tree) if tree else ())}
        self.parts[function.__qualname__] = syntax
        self.parts |= {name: files.hash_json(self.hash_value(value)) for name, value in referenced.items()}
        return [syntax, function.__defaults__, function.__kwdefaults__, vars(function), referenced]

    def _list_namespace_components(self, value: ModuleType | type) -> list[Any]:
        module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if not self._is_user_code(module_name):
            self._note_package_module(module_name)
            return [getattr(value, "__qualname__", module_name)]
        members = {name: member for name, member in vars(value).items() if _is_user_member(name, member)}
        return [getattr(value, "__bases__", ()), members]

    def _note_package_module(self, name: str | None) -> None:
        if name == PACKAGE.name:  # any of its public names may be used, and the methods import all that computes
            self.package_modules |= {f"{name}.methods.{path.stem}" for path in PACKAGE.glob("methods/*.py")}
        elif str(name).startswith(f"{PACKAGE.name}."):
            self.package_modules.add(str(name))

    def _is_user_code(self, module_name: str | None, path: str | None = None) -> bool:
        """A module with no file is a notebook's, a prompt's, or one that was run without being imported."""
        if (package := str(module_name).partition(".")[0]) in self._user_packages or module_name == "__main__":
            return True
        if package in (PACKAGE.name, *sys.stdlib_module_names) or module_name is None:
            return False
        return is_user_file(path or getattr(sys.modules.get(module_name), "__file__", None))

    def _import_user_module(self, name: str, function: FunctionType) -> ModuleType | None:
        """Return a module of the user's that `function` imports when it runs. A library is not imported for this."""
        with contextlib.suppress(Exception):  # if it cannot be imported, the run itself says so
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            spec = importlib.util.find_spec(package := name.partition(".")[0])
            if spec and self._is_user_code(package, spec.origin or next(iter(spec.submodule_search_locations or ()))):
                return importlib.import_module(name)
        return None


def _reduce_object(value: Any) -> list[Any]:
    """Return all that pickle would store of `value`."""
    try:
        reducer: Any = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        log.warning("a %s cannot be compared between runs, so code that uses it is trained again", type(value).__name__)
        return [uuid.uuid4().hex]
    if isinstance(reduced, str):  # it is pickled by name
        return [reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _list_closure_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents


def _is_user_member(name: str, member: Any) -> bool:
    """Return whether the user wrote a member of a class or a module, and not Python, `dataclass` or `ABC`."""
    if not (name.startswith("_") and name.endswith("_")):
        return name != "_abc_impl"
    code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
    is_generated = code is None or code.co_qualname.startswith("__create_fn__") or code.co_name != name
    return not is_generated and name != "__annotate__"
