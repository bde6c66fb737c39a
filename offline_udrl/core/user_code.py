"""The user's own code: importing it, telling it from ours and from libraries, and pointing at its mistakes."""

import functools
import importlib
import linecache
import site
import sysconfig
import traceback
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from offline_udrl.core.errors import UserError

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"  # installed, or a checkout
_LIBRARY_DIRECTORIES: tuple[Path | str, ...] = (
    *(PACKAGE, sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")),
    *(site.getusersitepackages(), *site.getsitepackages()),
)


def is_user_file(file: str | None) -> bool:
    """Whether a source file is the user's: neither this package's nor an installed library's."""
    return (
        file is not None
        and not file.startswith("<frozen")
        and not any(Path(file).is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)
        and not any(map(_has_libraries, Path(file).parents))
    )


@functools.cache
def _has_libraries(directory: Path) -> bool:
    """Return whether pip installed into `directory`, as a cluster's modules and `pip --target` do."""
    return directory.is_absolute() and any(directory.glob("*.dist-info"))


def describe_exception(error: BaseException, method_class: type | None = None) -> str:
    """Return `error` as one line, which begins with the last line of the user's that it passed through.

    If it passed through none, as when a module returns the wrong shape, it begins with the location of
    `method_class`.
    """
    if isinstance(error, UserError):
        return str(error)
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        message = f"the code called sys.exit({error.code!r})"
    if location := find_user_line(error):
        return f"{location}: {message}"
    return str(error) if isinstance(error, OSError) else _locate_functions(method_class) + message


def find_user_line(error: BaseException) -> str | None:
    """Return the last line of the user's code in the traceback of `error`, with its file, or None."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if file := _find_user_file(frame.f_code, frame.f_globals):
            text = linecache.getline(file, number).strip()
            return f"{file}, line {number}, in {frame.f_code.co_name}{f' (`{text}`)' * bool(text)}"
    return None


def _find_user_file(code: CodeType, scope: dict[str, Any]) -> str | None:
    """The file of a function of the user's. One that was sent to a worker whole has it only among its globals."""
    if code.co_qualname.startswith("__create_fn__"):  # `dataclass` wrote it
        return None
    if code.co_filename == "<dynamic-code>":
        return scope.get("__file__", "your notebook") if is_user_file(scope.get("__file__", "")) else None
    generated = code.co_filename.startswith("<") and scope.get("__name__") != "__main__"
    return code.co_filename if is_user_file(code.co_filename) and not generated else None


def _locate_functions(method_class: type | None) -> str:
    """Return the file and the line of each function that the user wrote in `method_class`."""
    members = [member for cls in (method_class.__mro__ if method_class else ()) for member in vars(cls).values()]
    hooks = [member for member in members if isinstance(member, FunctionType) and not member.__name__.startswith("_")]
    definitions = [
        (file, hook.__code__) for hook in hooks if (file := _find_user_file(hook.__code__, hook.__globals__))
    ]
    lines = " or ".join(f"line {code.co_firstlineno}, in {code.co_name}" for _, code in definitions)
    return f"{definitions[0][0]}, {lines}: " if definitions else ""


def import_module_prefix(name: str) -> str:
    """Import the module of a `module:name` that the user typed, and return the name."""
    module, _, name = name.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
            reason = f"{error}. Put it in the working directory." if absent else describe_exception(error)
            raise UserError(f"cannot import {module}: {reason}") from error
    return name
