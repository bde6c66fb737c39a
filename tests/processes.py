"""Run Python in a new process that has imported the heavy libraries already, but nothing of this package or its tests.

Importing those libraries takes several seconds, so each process is forked from a server that did it once.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "gymnasium", "h5py", "hydra", "seaborn", "scipy.stats"])
_IMPORT_PATHS = list(sys.path)  # before any test adds its working directory


def start_python(*arguments, env=None, log_path=os.devnull):
    """Start `python script.py ...` or `python -m module ...`, with standard error in `log_path`, and return it."""
    options = (list(map(str, arguments)), dict(env or os.environ), _IMPORT_PATHS, log_path)
    (process := _CONTEXT.Process(target=_execute, args=options)).start()
    return process


def run_python(*arguments, env=None):
    """As `start_python`, but wait, and return a `CompletedProcess` with the exit status and standard error."""
    with tempfile.NamedTemporaryFile("r") as log:
        (process := start_python(*arguments, env=env, log_path=log.name)).join()
        return subprocess.CompletedProcess(arguments, process.exitcode, stderr=log.read())


def run_udrl(*arguments, env=None):
    """Run the command line with `run_python`."""
    return run_python("-m", "offline_udrl", *arguments, env=env)


def _execute(arguments, env, import_paths, log_path):
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, os.devnull), (2, log_path)):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.path[:] = [str(Path.cwd()), *env["PYTHONPATH"].split(os.pathsep), *import_paths]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(str(Path(sys.argv[0]).resolve()), run_name="__main__")
