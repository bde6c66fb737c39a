"""The one exception that stands for a user's mistake."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Bad input. The message names the thing, the cause and the way out, and is shown without a traceback."""


def suggest_names(word: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the `valid_names` nearest to `word` or, if none is near, the first few."""
    names = sorted(valid_names)
    if matches := difflib.get_close_matches(word, names, n=3, cutoff=0.65):
        return f"Did you mean {' or '.join(matches)}?"
    return f"Choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"


def create_extra_error(what: str, extra: str) -> UserError:
    """Return an error that says to install the optional dependencies `extra`, which `what` needs."""
    return UserError(f'{what} needs the "{extra}" extra. In the project\'s clone, run: pip install ".[{extra}]"')


def require(module: str, *, extra: str, what: str) -> ModuleType:
    """Import the optional `module`, or raise an error that says `what` needs the `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise create_extra_error(what, extra) from error
