"""A result is reused only while the code that would compute it, and the files that hold it, are unchanged."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from processes import run_udrl
from toys import (
    IN_PROCESS,
    SMALL_OVERRIDES,
    generate_episodes,
    get_cli_error,
    get_modification_times,
    run_cli,
    run_methods,
    write_dataset_file,
)

import offline_udrl as udrl

pytestmark = pytest.mark.usefixtures("empty_figure_files")

ENV = """
import gymnasium as gym
from toys import Cue

PAY = 1

def scaled(reward):
    return reward * PAY * 1

class Mine(Cue):
    def step(self, action):
        # a remark
        observation, reward, *rest = super().step(action)
        return observation, scaled(reward) + 0, *rest

gym.registry.pop("Mine-v0", None)
gym.register("Mine-v0", "my_env:Mine", max_episode_steps=10)
"""


def edit_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.fixture
def compare_in_user_env(monkeypatch):
    """Compare methods in the environment as its file now stands."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my_env.py").write_text(ENV)

    def compare(*methods, seeds=2, fresh=True):
        if fresh:
            sys.modules.pop("my_env", None)
            importlib.invalidate_caches()
        return run_methods(
            *methods,
            data=udrl.load_dataset(generate_episodes(skill=(1, 1)), env="my_env:Mine-v0"),
            seeds=seeds,
            train=udrl.Train(updates=60, hidden=(16,)),
        )[1]

    yield compare
    sys.modules.pop("my_env", None)


@pytest.mark.parametrize(("old", "new"), [("+ 0", "+ 1"), ("PAY * 1", "PAY * 2"), ("PAY = 1", "PAY = 2")])
def test_edited_environment_is_rescored_and_old_scores_are_stale(compare_in_user_env, old, new):
    assert compare_in_user_env(udrl.BC(), udrl.RWR()).summary["mean_return"].tolist() == [10, 10]
    trained = get_modification_times("out/runs/*/*/*/policy.pt")
    edit_file("my_env.py", old, new)
    results = compare_in_user_env(udrl.BC(), seeds=3)
    assert "| 20.0 ± 0.0 | stale |" in str(results) and results.summary["n_seeds"].tolist() == [3, 0]
    assert trained.items() <= get_modification_times("out/runs/*/*/*/policy.pt").items()
    assert sorted(udrl.load_results("out", udrl.Style(superseded=True)).summary["mean_return"]) == [10, 10, 20]
    assert udrl.evaluate("out", compute=IN_PROCESS).summary["mean_return"].tolist() == [20, 20]
    edit_file("my_env.py", new, old)
    assert compare_in_user_env(udrl.BC(), udrl.RWR()).summary["mean_return"].tolist() == [10, 10]


def test_editing_a_comment_does_not_invalidate_runs(compare_in_user_env):
    compare_in_user_env(udrl.BC())
    before = get_modification_times("out/runs/**/*.json")
    edit_file("my_env.py", "# a remark", '"""A docstring."""\n\n        # another\n')
    compare_in_user_env(udrl.BC())
    edit_file("my_env.py", "# another", "# and\n        # more")
    compare_in_user_env(udrl.BC(), fresh=False)
    assert get_modification_times("out/runs/**/*.json") == before


@pytest.mark.parametrize(("old", "new"), [("+ 0", "+ 1"), ("PAY = 1", "PAY = 2")])
def test_module_edited_after_import_is_rejected(compare_in_user_env, old, new):
    compare_in_user_env(udrl.BC())
    edit_file("my_env.py", old, new)
    with pytest.raises(udrl.UserError, match="was edited after Python imported it"):
        compare_in_user_env(udrl.BC(), seeds=3, fresh=False)


def test_editing_a_builtin_method_retrains_only_that_method():
    root = Path(udrl.__file__).parents[1]
    for name in ("offline_udrl", "conf"):
        shutil.copytree(root / name, Path("clone", name))
    arguments = ["run", *write_dataset_file(), *SMALL_OVERRIDES, "method=bc,rwr", "compute.workers=1", "out=out"]
    env = os.environ | {"PYTHONPATH": f"{Path('clone').resolve()}{os.pathsep}{os.environ['PYTHONPATH']}"}
    run_udrl(*arguments, env=env).check_returncode()
    before = get_modification_times("out/runs/*/bc-*/seed-*/*.json")
    assert pd.read_csv("out/summary.csv")["mean_return"][1] == 10
    edit_file("clone/offline_udrl/methods/rwr.py", "returns - returns.max()", "returns.min() - returns")
    edit_file("clone/offline_udrl/methods/bc.py", "@dataclass", "# a remark\n@dataclass")
    edit_file("clone/offline_udrl/training/loop.py", "Lower train.learning_rate", "Try a lower train.learning_rate")
    edit_file(
        "clone/offline_udrl/core/settings.py", "    timings: bool", "    new_option: bool = False\n    timings: bool"
    )
    run_udrl(*arguments, "seeds=3", env=env).check_returncode()
    summary = pd.read_csv("out/summary.csv")
    assert summary[["method", "n_seeds"]].to_numpy().tolist() == [["bc", 3], ["rwr", 3]]
    assert (
        summary["mean_return"][1] < 5
        and before.items() <= get_modification_times("out/runs/*/bc-*/seed-*/*.json").items()
    )
    assert "from earlier code are left out (2 runs)" in Path("out/table.md").read_text()


def flip_weight_bit(path):
    weights = udrl.load_policy(path).policy.state_dict()
    start = (content := path.read_bytes()).index(max(weights.values(), key=len).numpy().tobytes()[:16])
    path.write_bytes(content[: start + 3] + bytes([content[start + 3] ^ 0x40]) + content[start + 4 :])


@pytest.mark.parametrize(
    "damage", [flip_weight_bit, Path.unlink, lambda path: shutil.copy(path.parents[1] / "seed-1/policy.pt", path)]
)
def test_damaged_deleted_or_replaced_policy_is_retrained(damage):
    _, before = run_methods(udrl.UDRL())
    path = Path(before.runs["folder"][0], "policy.pt")
    content = path.read_bytes()
    damage(path)
    pd.testing.assert_frame_equal(run_methods(udrl.UDRL())[1].episodes, before.episodes)
    assert path.read_bytes() == content


def test_damaged_policy_is_not_loaded_or_scored():
    path = Path(run_methods(udrl.BC())[1].runs["folder"][0], "policy.pt")
    flip_weight_bit(path)
    with pytest.raises(udrl.UserError, match="damaged"):
        udrl.load_policy(path)
    assert "damaged" in get_cli_error("evaluate", "out=out", "eval.episodes=3", "compute.workers=1")


def test_damaged_resume_checkpoint_restarts_training():
    _, before = run_methods(udrl.BC(), seeds=1)
    run_directory = Path(before.runs["folder"][0])
    (run_directory / "run.json").unlink()
    (run_directory / "resume.pt").write_bytes(b"PK half a file")
    pd.testing.assert_frame_equal(run_methods(udrl.BC(), seeds=1)[1].episodes, before.episodes)


def test_run_records_commit_and_actual_precision():
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for arguments in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "first"]):
        subprocess.run([*git, *arguments], check=True)
    run_cli("run", *write_dataset_file(), *SMALL_OVERRIDES, "method=bc", "compute.workers=1", "out=out")
    used = json.loads(next(Path("out").rglob("run.json")).read_text())["precision"]
    assert f"batch 256 in {used}." in Path("out/table.md").read_text()
    other = {"bf16": "fp32", "fp32": "bf16"}[used]
    run_cli(
        "run",
        *write_dataset_file(),
        *SMALL_OVERRIDES,
        "method=bc",
        "compute.workers=1",
        "out=out",
        f"train.precision={other}",
    )
    runs = pd.read_csv("out/runs.csv")
    assert set(runs["method"]) == {"bc (precision=bf16)", "bc (precision=fp32)"}
    assert set(runs["commit"]) == {subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()}
