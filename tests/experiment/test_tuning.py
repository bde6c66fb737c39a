"""Tuning is fair, apart from the reported runs, and resumes to the same winners."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch
from toys import (
    IN_PROCESS,
    SMALL_EVAL,
    SMALL_TRAIN,
    generate_dataset,
    generate_episodes,
    get_cli_error,
    run_cli,
    write_dataset_file,
)

import offline_udrl as udrl
from offline_udrl.experiment import search
from offline_udrl.experiment.jobs import Job
from offline_udrl.store.run import Run

ROOT = Path(__file__).parents[2]


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(udrl.Results, "_render_figures", lambda *_: ([], {}))


@dataclass(frozen=True, kw_only=True)
class Aimed(udrl.BC):
    """It acts wrongly where the cue's state lies above `aim`, so an aim of 2 or more is the best."""

    aim: float = -3.0

    def act(self, networks, step):
        return ((step.state[:, 0] > 0) == (step.state[:, 0] < self.aim)).long()


def tune(out="out", methods=None, data=None, trials=7, datasets=(), **options):
    settings = {
        "seeds": 2,
        "train": SMALL_TRAIN,
        "evaluation": SMALL_EVAL,
        "compute": IN_PROCESS,
        "search": {"aimed": {"aim": {"uniform": [-3, 3]}}},
    }
    tuning = udrl.Tune(trials=trials, datasets=datasets)
    return udrl.tune(
        data or generate_dataset(), methods or [udrl.RWR(), Aimed()], tuning=tuning, out=out, **settings | options
    )


def test_tune_gives_equal_trials_on_unreported_seeds(no_figures):
    results = tune()
    trials, trial_episodes = pd.read_csv("out/trials.csv"), udrl.load_results("out/trials").episodes
    assert trials.groupby("method")["trial"].nunique().to_dict() == {"aimed": 7, "rwr": 7}
    assert set(trials["seed"]) == set(trial_episodes["seed"]) and not set(trial_episodes["seed"]) & set(
        results.episodes["seed"]
    )
    assert not set(trial_episodes["reset_seed"]) & set(results.episodes["reset_seed"])
    assert len(trial_episodes) == 2 * 28 and "were each tuned on toy with 7 trials of 2 seeds and 28 rollouts" in str(
        results
    )

    aimed = trials[trials["method"] == "aimed"].groupby("trial")[["aim", "score"]].mean()
    best = aimed.loc[aimed["score"].idxmax()]
    assert aimed["aim"][0] == -3 and aimed["score"][0] < best["score"] == results.summary["mean_return"].iloc[1] == 10
    settings = Path("out/settings.md").read_text()
    assert f"| aim | {best['aim']:g} | -3 to 3 |" in settings and "| hidden | \\[16\\] |  |" in settings
    with pytest.raises(udrl.UserError, match="less than 1000000"):
        udrl.compare(generate_dataset(), seeds=[trials["seed"][0]])


def test_interrupted_search_resumes_to_the_same_winners(no_figures, monkeypatch):
    uninterrupted, original_finish, finished = tune("whole", udrl.RWR(), trials=11, search={}), Run.finish, []

    def finish(run, record):
        if len(finished) in (3, 14) and run not in finished:
            finished.append(None)
            raise KeyboardInterrupt
        finished.append(run)
        original_finish(run, record)

    monkeypatch.setattr(Run, "finish", finish)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            tune("killed", udrl.RWR(), trials=11, search={})
    resumed = tune("killed", udrl.RWR(), trials=11, search={})
    assert resumed.trials.equals(uninterrupted.trials) and resumed.episodes.equals(uninterrupted.episodes)
    assert len(done := list(filter(None, finished))) == len(set(done)) == 11 * 2 + 2


def test_datasets_unused_in_tuning_are_averaged_separately(no_figures):
    data = [generate_dataset(name=name) for name in "abcd"]
    table = str(tune(methods=Aimed(), data=data, trials=2, datasets=["a", "c"]))
    rows = [line.split(" | ")[0][2:] for line in table.splitlines()[2:8]]
    assert rows == ["a", "c", "Average, used in tuning", "b", "d", "Average, not used in tuning"]
    assert set(udrl.load_results("out/trials").runs["dataset"]) == {"a", "c"}


def test_tuned_method_has_a_separate_label(no_figures):
    udrl.compare(
        generate_dataset(), Aimed(), seeds=2, train=SMALL_TRAIN, evaluation=SMALL_EVAL, compute=IN_PROCESS, out="out"
    )
    results = tune(methods=Aimed())
    assert results.summary["method"].tolist() == ["aimed", "aimed (tuned)"] and "Not tuned: aimed." in str(results)
    untuned, tuned = results.plot_learning_curves().legends[0].get_lines()[:2]
    assert untuned.get_color() == tuned.get_color()


@dataclass(frozen=True, kw_only=True)
class OwnOptimiser(udrl.RWR):
    passed: tuple[str, ...] = ()
    returns_dict: bool = False

    def optimiser(self, networks):
        values = {"lr": 3 * self.learning_rate, "weight_decay": self.weight_decay}
        optimiser = torch.optim.SGD(networks.parameters(), **{name: values[name] for name in self.passed})
        return {"fixed": torch.optim.SGD(networks.parameters()), "own": optimiser} if self.returns_dict else optimiser


@pytest.mark.parametrize(
    ("method", "expected_keys"),
    [
        (OwnOptimiser(), set()),
        (OwnOptimiser(passed=["lr"]), {"learning_rate"}),
        (OwnOptimiser(passed=["weight_decay"], returns_dict=True), {"weight_decay"}),
        (OwnOptimiser(passed=["lr", "weight_decay"]), {"learning_rate", "weight_decay"}),
    ],
)
def test_inherited_space_omits_settings_that_the_optimiser_ignores(method, expected_keys, monkeypatch):
    monkeypatch.setattr(search.log, "warning", lambda message, key, name: logged_keys.add(key))
    job, logged_keys = (
        Job(data=generate_dataset(), method=method, train=SMALL_TRAIN, evaluation=SMALL_EVAL, seeds=(0,)),
        set(),
    )
    assert set(search.build_search_space(job, None).declared) == {"temperature", *expected_keys}
    assert logged_keys == {"learning_rate", "weight_decay"} - expected_keys
    assert list(search.build_search_space(job, {"weight_decay": [0, 1]}).declared) == ["weight_decay"]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"temperatur": [1]}, "Did you mean temperature"),
        ({"temperature": {"log": [0, 1]}}, "0 < low"),
        ({"temperature": {"uniform": [-1, 1]}}, "greater than 0"),
        ({"temperature": 3}, "list of choices"),
        ({}, "nothing left"),
    ],
)
def test_invalid_search_space_is_rejected_before_any_trial(space, message):
    with pytest.raises(udrl.UserError, match=message):
        tune(methods=udrl.RWR(), search={"rwr": space})
    assert not Path("out").exists()


def test_earlier_winner_stays_tuned_and_caption_names_the_ablation(no_figures):
    data = udrl.load_dataset(generate_episodes(), env="Cue-v0", fraction=0.5)
    for aims in ([2], [3]):
        results = tune(
            methods=Aimed(), data=data, trials=2, search={"aimed": {"aim": aims, "train.batch_size": {"log": [4, 64]}}}
        )
    assert results.summary["method"].tolist() == ["aimed (search=1)", "aimed (search=2)"]
    assert "Not tuned" not in str(results) and "were each tuned on arrays (50% of episodes)" in str(results)


def test_tune_skips_overridden_settings_and_runs_through_submitit(no_figures):
    arguments = [
        *write_dataset_file(),
        "method=rwr",
        "train.updates=5",
        "train.hidden=[4]",
        "eval.episodes=1",
        "seeds=[3]",
        "out=out",
    ]
    assert "several settings" in get_cli_error("tune", *arguments, "method.temperature=1,2")
    run_cli(
        "tune", *arguments, "method.temperature=1", "tune.trials=1", "tune.seeds=1", "hydra/launcher=submitit_local"
    )
    assert list(pd.read_csv("out/trials.csv"))[-2:] == ["learning_rate", "weight_decay"]
    assert pd.read_csv("out/runs.csv")[["seed", "status"]].values.tolist() == [[3, "done"]]


def test_commands_of_paper_guide_run_at_a_small_budget():
    shutil.copytree(
        ROOT / "examples/own_method", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("results", "datasets")
    )
    commands = re.findall(r"^udrl (.*)$", (ROOT / "docs/paper.md").read_text(), re.MULTILINE)
    tiny = [
        "train.updates=10",
        "train.hidden=[8]",
        "eval.episodes=1",
        "eval.tune_episodes=0",
        "compute.workers=1",
        "seeds=2",
    ]
    data = write_dataset_file()
    for verb, *arguments in map(shlex.split, commands):
        arguments = [argument for word in arguments for argument in (data if word.startswith("dataset=") else [word])]
        run_cli(verb, *arguments, *tiny * (verb != "report"), *["tune.trials=2", "tune.seeds=1"] * (verb == "tune"))
    assert len(commands) <= 6
    for path in ("paper/settings.tex", "paper/score_curves.pdf", "paper/comparisons.tex", "size/sweep.pdf"):
        assert Path("results", path).stat().st_size
    assert "best 20% dropped" in Path("results/extrapolation/table.md").read_text()


@pytest.mark.usefixtures("empty_figure_files")
def test_caption_counts_only_the_rollouts_of_trials_that_were_scored():
    search = {"bc": {"learning_rate": [1e30]}}  # every trial after the first diverges
    options = {"seeds": 1, "train": SMALL_TRAIN, "evaluation": udrl.Eval(episodes=3), "compute": IN_PROCESS}
    results = udrl.tune(
        generate_dataset(discrete=False), udrl.BC(), tuning=udrl.Tune(trials=3, seeds=2), search=search, **options
    )
    assert results.trials["score"].notna().sum() == 2 and "3 trials of 2 seeds and 6 rollouts" in results.latex
