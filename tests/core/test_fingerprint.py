"""An edit to whatever a user's method can reach trains it again. Any other edit does not."""

import importlib
import logging
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from toys import IN_PROCESS, SMALL_EVAL, SMALL_TRAIN, generate_dataset

import offline_udrl as udrl
from offline_udrl.core import source_code
from offline_udrl.core.fingerprint import compute_fingerprint
from offline_udrl.core.user_code import is_user_file
from offline_udrl.methods.serialization import fingerprint_class

SCRIPT = """
import argparse, dataclasses, functools, types
import numpy as np, torch
import offline_udrl as udrl
import helpers

SEEDS = 1
LIMIT, TABLE, ARRAY, TENSOR, KINDS = 11, {"a": [12]}, np.array([13]), torch.tensor(14), {"x", "y", "z15"}
args = argparse.Namespace(used=16, unused=2)
reduce, OPTIONS = np.mean, types.SimpleNamespace(size=28)

LOSS, GENERATOR = torch.nn.CrossEntropyLoss(label_smoothing=0.29), np.random.default_rng(30)
passed_on, lookup = argparse.Namespace(weight=31), {"key": 32}.get
helpers.STATE = 33

def read_weight(options):
    return options.weight

def keep(returns, floor=17):
    return [one > LIMIT + floor + 18 for one in returns] if returns is not None else keep([])

@functools.cache
def cached():
    return 19

def closing(bound):
    return lambda: bound

closed, partial = closing(20), functools.partial(keep, floor=21)

class Part(torch.nn.Module):
    @property
    def size(self):
        return super().size + 22

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(udrl.Imitation):
    def __post_init__(self):
        super().__post_init__()
        assert TABLE != 23

    def episode_weights(self, returns):
        # a remark
        _ = TABLE, ARRAY, TENSOR, KINDS, args.used, cached, closed, partial, Part, reduce, helpers.scale()
        from lazy import later
        _ = later, OPTIONS, lambda: 27, LOSS, GENERATOR, read_weight(passed_on), lookup
        return np.ones(len(keep(returns))) * 24

def unrelated():
    return 3
"""
HELPERS = "def scale():\n    return 25\ndef other():\n    return 4\n"


def describe(method):
    return {"code": fingerprint_class(type(method)).hash}


@pytest.fixture
def build(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def build(old="", new=""):
        Path("script.py").write_text(SCRIPT.replace(old, new))
        Path("helpers.py").write_text(HELPERS.replace(old, new))
        Path("lazy.py").write_text("def later():\n    return 26\n".replace(old, new))
        importlib.invalidate_caches()
        for name in ("helpers", "lazy"):
            sys.modules.pop(name, None)
        return runpy.run_path("script.py", run_name="script")["Mine"]()

    return build


@pytest.mark.parametrize(("old", "new"), [*((str(number), "99") for number in range(11, 34)), ("np.mean", "np.median")])
def test_reachable_edit_changes_the_fingerprint(build, old, new):
    assert describe(build()) != describe(build(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SEEDS = 1", "\nSEEDS = 5"),
        ("n 3", "n 5"),
        ("a remark", "another"),
        ("# a remark", '"""Words."""'),
        ("LIMIT + floor + 18", "(LIMIT\n + floor) + 0x12"),
    ],
)
def test_unreachable_or_cosmetic_edit_keeps_the_fingerprint(build, old, new):
    assert old in SCRIPT + HELPERS and describe(build()) == describe(build(old, new))


def test_fingerprint_is_equal_across_processes(build):
    expected = describe(build())["code"]
    script = (
        "from offline_udrl.methods.serialization import *; import script; print(fingerprint_class(script.Mine).hash)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == expected


def test_normalized_tree_is_independent_of_python_version():
    tree = source_code.normalize_tree(source_code.parse("def f(x=1):\n    'Words.'\n    return -x"))
    argument = ["arguments", {"args": [["arg", {"arg": "'x'"}]], "defaults": [["Constant", {"value": "1"}]]}]
    body = [
        [
            "Return",
            {"value": ["UnaryOp", {"op": ["USub", {}], "operand": ["Name", {"id": "'x'", "ctx": ["Load", {}]}]}]},
        ]
    ]
    assert tree == ["Module", {"body": [["FunctionDef", {"name": "'f'", "args": argument, "body": body}]]}]


def test_fingerprint_covers_code_without_a_source_file():
    def describe_exec_class(number):
        scope = {"__name__": "__main__", "udrl": udrl}
        exec(f"class Mine(udrl.BC):\n def episode_weights(self, returns): return returns > {number}", scope)
        return describe(scope["Mine"]())

    assert describe_exec_class(1) == describe_exec_class(1) != describe_exec_class(2)


@pytest.mark.usefixtures("empty_figure_files")
def test_code_versions_are_numbered_in_run_order(build, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("offline_udrl"), "propagate", True)
    caplog.set_level(logging.INFO, "offline_udrl")
    settings = {"seeds": 1, "train": SMALL_TRAIN, "evaluation": SMALL_EVAL, "compute": IN_PROCESS, "out": "out"}
    udrl.compare(generate_dataset(), build(), **settings)
    runs = udrl.compare(generate_dataset(), method := build("24", "99"), **settings).runs.set_index("method")
    assert list(runs.index) == ["mine (code=v1)", "mine (code=v2)"]
    assert "because this changed: Mine.episode_weights" in caplog.text
    assert describe(method)["code"] in Path(runs.loc["mine (code=v2)", "folder"], "../config.json").read_text()


def test_pip_target_directory_is_not_user_code():
    Path("modules/thing-1.0.dist-info").mkdir(parents=True)
    assert not is_user_file(str(Path("modules/thing/inner.py").resolve())) and is_user_file(
        str(Path("mine.py").resolve())
    )


def test_object_that_cannot_be_pickled_never_hashes_the_same():
    generator = (value for value in range(3))
    assert compute_fingerprint(generator).hash != compute_fingerprint(generator).hash


def test_rewording_a_message_leaves_the_syntax_hash_unchanged():
    template = "def check(x):\n    log.info({0!r})\n    if x > {1}:\n        raise UserError({0!r})"
    trees = [source_code.normalize_tree(source_code.parse(template.format(*case))) for case in ("a1", "b1", "a2")]
    assert trees[0] == trees[1] != trees[2]


def test_arguments_of_an_error_class_that_is_not_raised_change_the_syntax_hash():
    trees = [source_code.parse(f"criterion = MeanSquaredError(weight={weight})") for weight in (1, 2)]
    assert source_code.normalize_tree(trees[0]) != source_code.normalize_tree(trees[1])
