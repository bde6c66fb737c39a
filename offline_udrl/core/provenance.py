"""What a run was made with."""

import contextlib
import functools
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from offline_udrl.core.user_code import PACKAGE

_PACKAGES = ("offline-udrl", "torch", "numpy", "gymnasium", "minari", "mujoco", "ale-py", "gymnasium-robotics")
_BOX2D_DISTRIBUTIONS = ("Box2D", "box2d-py", "ufal.pybox2d")  # each installs the module Box2D


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the installed version of Python and of each package that affects results."""
    package_versions = {"python": platform.python_version()}
    for package in (*_PACKAGES, *_BOX2D_DISTRIBUTIONS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            package_versions["Box2D" if package in _BOX2D_DISTRIBUTIONS else package] = metadata.version(package)
    return package_versions


def get_commits() -> dict[str, str | None]:
    """The git commit of the working directory and, if this package is run from a clone, of that."""
    cloned = (PACKAGE.parent / ".git").exists()
    return {"commit": _read_commit(Path.cwd()), "package_commit": _read_commit(PACKAGE) if cloned else None}


def _read_commit(directory: Path) -> str | None:
    """Return the commit of `directory`, with `-dirty` if tracked files differ from it, or None outside a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, cwd=directory, stderr=subprocess.DEVNULL, text=True, timeout=20).strip()
    return None


def describe_simulator(engine: str | None) -> str:
    """Return the versions of Gymnasium and of the physics package `engine`, as a footnote names them."""
    names = {"gymnasium": "Gymnasium", "mujoco": "MuJoCo", "Box2D": "Box2D", "ale-py": "ALE"}
    packages = filter(None, ["gymnasium", engine])
    return ", ".join(f"{names[package]} {get_versions().get(package, '')}" for package in packages)
