"""`eval.env` and `eval.env_kwargs`: stored policies in an environment that did not make their data."""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import pytest
from toys import (
    IN_PROCESS,
    SMALL_EVAL,
    SMALL_TRAIN,
    generate_dataset,
    generate_episodes,
    get_cli_error,
    get_modification_times,
    run_cli,
    run_methods,
)

import offline_udrl as udrl
from offline_udrl.core import files
from offline_udrl.experiment.pickling import serialize
from offline_udrl.store.store import Store

MODULE = """
import gymnasium as gym
from toys import Cue

class Paid(Cue):
    def __init__(self, pay=2):
        super().__init__()
        self.pay = pay

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.pay * reward + 0, *rest

gym.register("Paid-v0", "paid_env:Paid", max_episode_steps=7)
"""


@dataclass(frozen=True, kw_only=True)
class Perfect(udrl.BC):
    """It earns every step's reward, so a return is the pay times the time limit."""

    def act(self, networks, step):
        return (step.state[:, 0] > 0).long()


def forget_module():
    sys.modules.pop("paid_env", None)
    gym.registry.pop("Paid-v0", None)


@pytest.fixture(autouse=True)
def paid_env(monkeypatch, tmp_path):
    Path("paid_env.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(udrl.Results, "_render_figures", lambda *_: ([], {}))
    yield
    forget_module()


def get_returns(results):
    return results.summary.set_index("dataset")["mean_return"].to_dict()


def test_evaluate_adds_a_row_for_each_environment_and_keeps_the_original():
    run_methods(Perfect())
    original_files = get_modification_times("out/runs/*/*/seed-*/[ep]*")
    run_cli("evaluate", "out=out", "eval.env=paid_env:Paid-v0", "eval.env_kwargs={pay:3}", "compute.workers=1")
    forget_module()  # an environment of an earlier evaluation need not be registered
    results = udrl.evaluate("out", env_kwargs={"max_episode_steps": 4}, compute=IN_PROCESS)
    assert get_returns(results) == {
        "toy": 10,
        "toy (eval.env_kwargs.max_episode_steps=4)": 4,
        "toy (eval.env=Paid-v0, eval.env_kwargs.pay=3)": 21,
    }
    assert original_files.items() < get_modification_times("out/runs/*/*/seed-*/[ep]*").items()
    for text in ("Scored in Cue-v0", "Paid-v0 with pay=3, a limit of 7 steps", "discrete=True, a limit of 4 steps"):
        assert text in str(results)
    assert "Average" not in str(results) and results.policy("perfect")
    assert len(get_returns(udrl.evaluate("out", env="Cue-v0", compute=IN_PROCESS))) == 3


def test_compare_scores_again_after_the_other_environment_is_edited():
    def compare(**settings):
        evaluation = udrl.Eval(episodes=2, checkpoints=2, **settings)
        return udrl.compare(
            generate_dataset(),
            Perfect(),
            seeds=1,
            train=SMALL_TRAIN,
            evaluation=evaluation,
            compute=IN_PROCESS,
            out="out",
        )

    results = compare(env="paid_env:Paid-v0")
    assert get_returns(results) == {"toy (eval.env=Paid-v0)": 14} and set(results.score_curves["mean_return"]) == {14}
    assert list(get_returns(compare()).values()) == [10, 14]
    forget_module()
    Path("paid_env.py").write_text(MODULE.replace("+ 0", "+ 1"))
    results = compare(env="paid_env:Paid-v0", env_kwargs={"pay": 5})
    assert results.runs["status"].tolist() == ["done", "stale", "done"]
    assert list(get_returns(compare(env="paid_env:Paid-v0")).values()) == [10, 21, 42]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "take 1 observation columns .* CartPole-v1 gives 4"),
        ({"env_kwargs": {"discrete": False}}, "give discrete actions .* takes 1 continuous"),
        ({"env": "CartPol-v1"}, "eval.env=CartPol-v1 is not a registered .* Did you mean CartPole"),
        ({"env_kwargs": {"gravity": 1}}, "cannot be made with"),
        ({"env_kwargs": {"pay": object()}}, "only numbers, text, lists and dicts"),
    ],
)
def test_invalid_environment_is_rejected_before_any_record_is_written(settings, message):
    with pytest.raises(udrl.UserError, match=message):
        udrl.compare(generate_dataset(), Perfect(), evaluation=udrl.Eval(**settings), out="out")
    assert not Path("out").exists()
    run_methods(Perfect(), seeds=1)
    records = get_modification_times("out/**/*.json")
    with pytest.raises(udrl.UserError, match=message):
        udrl.evaluate("out", compute=IN_PROCESS, **settings)
    assert get_modification_times("out/**/*.json") == records


def test_evaluate_scores_selected_policies_whose_dataset_has_no_environment():
    run_methods(Perfect(), data=udrl.load_dataset(generate_episodes(), name="log"), seeds=1)
    run_methods(Perfect(), data=generate_dataset(discrete=True), seeds=1)
    results = udrl.evaluate("out", env="paid_env:Paid-v0", datasets=["l*"], compute=IN_PROCESS)
    assert get_returns(results) == {"log (eval.env=Paid-v0)": 14, "toy": 10}
    assert "Did you mean log" in get_cli_error("evaluate", "out=out", "datasets=[logs]")


def test_pickled_settings_register_their_environment():
    gym.make("paid_env:Paid-v0")
    pickled = serialize(settings := udrl.Eval(env="Paid-v0", env_kwargs={"pay": 1}))
    forget_module()
    assert pickle.loads(pickled) == settings and "Paid-v0" in gym.registry


def test_evaluation_file_name_does_not_depend_on_unset_environment_settings():
    run_methods(Perfect(), seeds=1)
    (stored_run,) = Store(Path("out")).list_variants()[0].list_runs()
    fields = {name: value for name, value in vars(SMALL_EVAL).items() if name not in ("env", "env_kwargs")}
    code = stored_run.read_evaluations()[0].code.model_dump()
    assert (stored_run.directory / f"eval-{files.hash_json([fields, code])}.json").exists()
