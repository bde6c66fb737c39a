"""The source of the code that is running, as syntax trees, in which comments and layout do not show."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import psutil

from offline_udrl.core.errors import UserError

_ERROR_CLASS = re.compile(r"[A-Z]\w*Error")
_LOGGING_FUNCTION = re.compile(r"(log|logger|logging)\.(debug|info|warning|error)")
_STARTED = psutil.Process().create_time()
_sources: dict[str, tuple[Any, bytes]] = {}  # each module's spec, which a reload replaces, and its first source


@functools.cache
def parse(source: bytes | str) -> ast.Module:
    return ast.parse(source)


def normalize_tree(node: Any, is_raised: bool = False) -> Any:
    """Return a syntax tree as plain data, without docstrings, messages, or the empty fields that each Python adds.

    An error's arguments are a message only if it `is_raised`. Those of `MeanSquaredError(...)` elsewhere are settings.
    """
    message_callee = _ERROR_CLASS if is_raised else _LOGGING_FUNCTION
    if isinstance(node, ast.Call) and message_callee.fullmatch(callee := ast.unparse(node.func)):
        return callee
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if value is not None and value != []]
        return [type(node).__name__, {name: normalize_tree(value, name == "exc") for name, value in fields}]
    if isinstance(node, list):
        return [normalize_tree(item) for item in node if not _is_docstring(item)]
    return repr(node)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def read_module_source(name: str, file: str | Path) -> bytes:
    """Return the source of the module `name`, or raise if it was edited after this process imported it.

    Workers import each module afresh, so they would run other code than this process hashed.
    """
    spec, source = getattr(sys.modules.get(name), "__spec__", None), Path(file).read_bytes()
    if spec is not None and name != "__main__":  # a script's own definitions are sent to workers whole
        if _sources.get(name, (None,))[0] is not spec:
            _sources[name] = spec, source
        if source != (first := _sources[name][1]) and normalize_tree(parse(source)) != normalize_tree(parse(first)):
            raise _create_edited_error(file)
    return source


def require_unedited() -> None:
    """Raise `UserError` if any module that was hashed has been edited since."""
    for name, (spec, _) in list(_sources.items()):
        if getattr(sys.modules.get(name), "__spec__", None) is spec and spec and Path(spec.origin).exists():
            read_module_source(name, spec.origin)


def find_definition(function: FunctionType) -> ast.AST | None:
    """The `def` or `lambda` behind a function, or None if it has no source any more, as when typed at a prompt."""
    code, module = function.__code__, function.__globals__.get("__name__", "")
    file, line = Path(code.co_filename), code.co_firstlineno
    source = read_module_source(module, file) if file.is_file() else "".join(linecache.getlines(code.co_filename))
    if file.is_file() and file.stat().st_mtime > _STARTED:
        # The file may have been saved since it was imported, so look for the function that compiles to the same.
        instructions = list_instructions(code)
        matches = [other for other in _compile_functions(source) if list_instructions(other) == instructions]
        if not matches and module != "__main__" and module in sys.modules:
            raise _create_edited_error(file)
        line = min((match.co_firstlineno for match in matches), key=lambda number: abs(number - line), default=0)
    nodes = _index_definitions(source).get((line, code.co_name), [])
    return nodes[0] if len(nodes) == 1 else None


def list_instructions(code: CodeType) -> list[Any]:
    """What a function does, whatever its line numbers. Unlike its source, this differs between Python versions."""
    return [code.co_qualname, code.co_code.hex(), code.co_names, list(map(_describe_constant, code.co_consts))]


def _describe_constant(constant: Any) -> Any:
    if isinstance(constant, CodeType):
        return list_instructions(constant)
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of every function that is defined inside it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from walk_code(inner)


@functools.cache
def _compile_functions(source: bytes | str) -> list[CodeType]:
    return list(walk_code(compile(source, "<source>", "exec", dont_inherit=True)))


@functools.cache
def _index_definitions(source: bytes | str) -> dict[tuple[int, str], list[ast.AST]]:
    """By first line, which is that of the first decorator, and by name."""
    definitions: dict[tuple[int, str], list[ast.AST]] = {}
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            definitions.setdefault((first, getattr(node, "name", "<lambda>")), []).append(node)
    return definitions


def _create_edited_error(file: str | Path) -> UserError:
    return UserError(f"{file} was edited after Python imported it. Start Python again, or reload that module.")
