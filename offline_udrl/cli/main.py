"""udrl: a benchmark suite for offline Upside-Down RL

usage: udrl VERB [key=value ...] [--config-dir DIR]

  run       train and score methods on datasets; write tables and command curves
  tune      search each method's settings with the same budget, then run the winners
  inspect   audit a dataset
  evaluate  score stored policies again, with no training
  report    rebuild tables and figures from the records
  export    write the stored policies as ONNX files
  collect   roll out a policy and write a Minari dataset
  online    train UDRL by interaction
  tabular   exact episodic UDRL on a finite MDP

examples:
  udrl run
  udrl run dataset=hopper-medium-v2 seeds=5
  udrl run dataset.source=my.hdf5 dataset.env=Hopper-v4 method=bc,udrl
  udrl run method=filtered_bc method.fraction=0.1,0.25
  udrl run +experiment=d4rl_locomotion hydra/launcher=submitit_slurm
  udrl inspect dataset.source=my.hdf5
  udrl evaluate out=results/cartpole-mixed eval.commands=[100,200]
  udrl evaluate out=results/pendulum-mixed eval.env_kwargs={g:12}

Settings are Hydra overrides, and commas sweep. `udrl VERB --help` lists a verb's settings.
Your own YAML files go in ./conf/method, ./conf/dataset and ./conf/experiment.
"""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.user_code import CONF, describe_exception, find_user_line

if TYPE_CHECKING:
    from offline_udrl.cli.config import Request

VERBS = ("run", "tune", "inspect", "evaluate", "report", "export", "collect", "online", "tabular")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value; see `udrl --help`.")


def main(arguments: Sequence[str] | None = None) -> None:
    log = logging.getLogger("offline_udrl")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    for device in ("VIDEO", "AUDIO"):  # we draw only into arrays, and pygame's search for a screen prints errors
        os.environ.setdefault(f"SDL_{device}DRIVER", "dummy")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has ± and ▁
    try:
        if request := _parse_arguments(sys.argv[1:] if arguments is None else arguments):
            from offline_udrl.cli import commands

            with _explain_user_code_errors():
                getattr(commands, request.verb)(request)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: there is not enough memory for this. Use a smaller dataset or network.")
    except KeyboardInterrupt:
        print("\ninterrupted; the same command goes on from here", file=sys.stderr)
        sys.exit(130)


def _parse_arguments(arguments: Sequence[str]) -> "Request | None":
    """Return the request that `arguments` make, or None after printing the version or a help text."""
    parser = _Parser(add_help=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-m", "--multirun", action="store_true")  # Hydra's flag; every run is one
    options = parser.parse_intermixed_args(arguments)
    if options.version:
        from importlib.metadata import version

        print(version("offline-udrl"))
    elif not options.words:
        print(__doc__)
    elif (verb := options.words[0]) not in VERBS:
        raise UserError(f"there is no verb {verb}. {suggest_names(verb, VERBS)}")
    elif options.help:
        from offline_udrl.cli.sections import format_help

        print(format_help(verb))
    else:
        from offline_udrl.cli.config import Request

        return Request(verb, options.words[1:], CONF, options.config_dir)
    return None


@contextlib.contextmanager
def _explain_user_code_errors() -> Iterator[None]:
    """Turn an exception that passed through the user's code into a message. One of ours keeps its traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) or find_user_line(error):
            raise UserError(describe_exception(error)) from error
        raise
