"""Runs are identified by their settings and data, and survive kills, failures, full disks and each other."""

import dataclasses
import errno
import json
import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import pytest
from processes import start_python
from toys import (
    SMALL_OVERRIDES,
    Cue,
    generate_dataset,
    generate_episodes,
    get_cli_error,
    get_modification_times,
    has_same_weights,
    run_cli,
    run_methods,
    write_dataset_file,
)

import offline_udrl as udrl
from offline_udrl.data.dataset import Reference
from offline_udrl.sources.load import prepare

UDRL_COMMAND = ["-m", "offline_udrl"]


def test_results_are_equal_in_process_and_in_workers():
    _, first = run_methods(udrl.BC(), udrl.UDRL(), data=generate_dataset(discrete=False))
    _, second = run_methods(
        udrl.BC(), udrl.UDRL(), data=generate_dataset(discrete=False), out="other", compute=udrl.Compute(workers=2)
    )
    pd.testing.assert_frame_equal(first.episodes, second.episodes)
    assert has_same_weights(first.policy("udrl", 1).policy, second.policy("udrl", 1).policy)


def test_adding_a_seed_or_method_reuses_existing_runs():
    run_methods(udrl.BC())
    before = get_modification_times()
    _, results = run_methods(udrl.BC(), udrl.RWR(), seeds=3)
    assert before.items() <= get_modification_times().items() and len(before) == 4
    assert results.summary[["method", "n_seeds"]].to_numpy().tolist() == [["bc", 3], ["rwr", 3]]


def test_changed_setting_or_dataset_creates_a_separate_variant():
    run_methods(udrl.FilteredBC())
    before = get_modification_times()
    run_methods(udrl.FilteredBC(fraction=0.5))
    run_methods(udrl.FilteredBC(), evaluation=udrl.Eval(episodes=3))
    _, results = run_methods(udrl.FilteredBC(), data=generate_dataset(episodes=50))
    assert before.items() <= get_modification_times().items()
    assert results.summary["dataset"].nunique() == 2 and results.summary["n_seeds"].tolist() == [2] * 4
    assert set(results.summary["method"]) == {
        f"filtered_bc (fraction={fraction}, eval.episodes={episodes})"
        for fraction, episodes in ((0.1, 2), (0.5, 2), (0.1, 3))
    }


def test_each_budget_gets_a_separate_column():
    runs = run_methods(udrl.BC(budget=0.002), udrl.BC(budget=0.005), train=udrl.Train(hidden=(16,), batch_size=16))[
        1
    ].runs
    assert runs.groupby("method")["updates"].agg(list).to_dict() == {
        "bc (updates=auto×0.002)": [8, 8],
        "bc (updates=auto×0.005)": [20, 20],
    }


@dataclass(frozen=True, kw_only=True)
class Raises(udrl.Imitation):
    def episode_weights(self, returns):
        raise RuntimeError("planted")


@dataclass(frozen=True, kw_only=True)
class Dies(udrl.Imitation):
    def episode_weights(self, returns):
        os._exit(9)


def test_exception_or_dead_worker_fails_only_its_job():
    failures, results = run_methods(Dies(), Raises(), udrl.BC(), seeds=1, compute=udrl.Compute(workers=2))
    raised, died = sorted(failure.reason for failure in failures)
    assert raised.endswith("RuntimeError: planted") and died.startswith("its process died")
    assert dict(zip(results.runs["method"], results.runs["status"], strict=True)) == {
        "bc": "done",
        "dies": "failed",
        "raises": "failed",
    }
    assert results.latex.count("& failed") == 2


@dataclass(frozen=True, kw_only=True)
class Diverging(udrl.BC):
    """Seed 1 alone gets actions that are not finite."""

    def examples(self, data, rows, policy, rng):
        examples = super().examples(data, rows, policy, rng)
        return examples | {
            "actions": examples["actions"] * (np.nan if rng.bit_generator.seed_seq.entropy[0] == 1 else 1)
        }


def test_diverging_seed_does_not_fail_the_other_seeds():
    failures, results = run_methods(Diverging(), data=generate_dataset(discrete=False), seeds=3)
    assert [failure.title for failure in failures] == ["diverging on toy, seed 1"]
    assert results.runs["status"].tolist() == ["done", "failed", "done"]


@pytest.mark.usefixtures("empty_figure_files")
def test_unavailable_dataset_is_reported_and_exits_with_an_error():
    arguments = write_dataset_file()
    assert "absent.hdf5" in get_cli_error(
        "run",
        "dataset.source=toy.hdf5,absent.hdf5",
        arguments[1],
        "method=bc",
        "compute.workers=1",
        "out=out",
        *SMALL_OVERRIDES,
    )
    assert "| absent.hdf5 | unavailable |" in Path("out/table.md").read_text()


def test_full_disk_preserves_finished_runs(monkeypatch):
    _, before = run_methods(udrl.BC())

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        failures, during = run_methods(udrl.BC(), seeds=3)
    assert "No space" in failures[0].reason and "(2 of 3)" in str(during)
    pd.testing.assert_frame_equal(before.episodes, during.episodes)
    assert not list(Path("out").rglob(".partial*"))
    assert run_methods(udrl.BC(), seeds=3)[1].summary["n_seeds"].tolist() == [3]


def kill_process_when(arguments, is_ready):
    """Start a command, and SIGKILL it a random moment after `is_ready`. Its workers must follow on their own."""
    process = start_python(*UDRL_COMMAND, *arguments)
    while not is_ready() and process.is_alive():
        time.sleep(0.005)
    time.sleep(random.uniform(0, 0.1))
    assert process.is_alive()
    children = psutil.Process(process.pid).children()
    process.kill()
    process.join()
    deadline = time.monotonic() + 20
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.usefixtures("empty_figure_files")
def test_killed_sweep_resumes_to_identical_records():
    random.seed(0)
    arguments = [
        "run",
        *write_dataset_file(),
        *SMALL_OVERRIDES,
        "train.updates=1000",
        "method=bc,udrl",
        "seeds=3",
        "compute.checkpoint_seconds=0.05",
    ]
    kill_process_when(
        [*arguments, "out=broken", "compute.workers=2"], lambda: list(Path().glob("broken/runs/*/*/*/resume.pt"))
    )
    assert list(Path().glob("broken/runs/*/*/*/resume.pt"))
    kill_process_when(
        [*arguments, "out=broken", "compute.workers=1"], lambda: list(Path().glob("broken/runs/*/*/*/run.json"))
    )
    for out in ("broken", "whole"):
        run_cli(*arguments, f"out={out}", "compute.workers=1")
    for name in ("episodes.csv", "losses.csv", "table.tex"):
        assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes()
    assert has_same_weights(*(udrl.load_results(out).policy("udrl", 2).policy for out in ("broken", "whole")))


def test_two_processes_share_an_output_directory():
    arguments = [
        *UDRL_COMMAND,
        "run",
        *write_dataset_file(),
        *SMALL_OVERRIDES,
        "train.updates=600",
        "compute.workers=1",
        "out=out",
    ]
    processes = [start_python(*arguments, f"method={methods}") for methods in ("bc,rwr", "bc,udrl")]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert pd.read_csv("out/summary.csv")["method"].tolist() == ["bc", "rwr", "udrl"]
    assert udrl.load_results("out").summary["n_seeds"].tolist() == [2, 2, 2]


def test_evaluate_adds_commands_grid_and_video_without_the_dataset():
    path = udrl.collect(udrl.Collect(episodes=5, time_limit=20))
    _, before = run_methods(udrl.BC(), udrl.UDRL(), data=prepare(udrl.load_dataset(path)))
    trained = get_modification_times("out/runs/*/*/*/policy.pt")
    path.rename("gone")
    run_cli("evaluate", "out=out", "eval.commands=[7.5,12.5]", "eval.horizons=[5,10]", "video=10", "compute.workers=1")
    assert get_modification_times("out/runs/*/*/*/policy.pt") == trained
    after = udrl.load_results("out")
    assert set(after.episodes["commanded_return"].dropna()) == {7.5, 12.5} | set(
        before.episodes["commanded_return"].dropna()
    )
    assert after.summary["tracking_error"].equals(before.summary["tracking_error"])
    assert len(pd.read_csv("out/grid.csv")) == 2 * 2 * 2 * 2 and Path("out/heat_map.pdf").exists()
    assert [video.read_bytes()[4:8] for video in Path("out/videos").iterdir()] == [b"ftyp"] * 2


def test_loaded_policy_reproduces_the_recorded_return():
    data = prepare(udrl.load_dataset(udrl.collect(udrl.Collect(env="Pendulum-v1", episodes=5, time_limit=20))))
    _, results = run_methods(udrl.UDRL(), data=data, seeds=1)
    row = results.episodes.iloc[-2]
    policy, env = udrl.load_policy(results.runs["folder"][0]), data.info.env.make()
    policy.reset(row["commanded_return"])
    observation, rewards = env.reset(seed=int(row["reset_seed"]))[0], [0]
    for _ in range(20):
        observation, reward, *_ = env.step(policy.act(observation, rewards[-1]))
        rewards.append(reward)
    assert sum(rewards) == pytest.approx(row["achieved_return"], rel=1e-6)


def test_run_records_losses_and_versions_and_logs_to_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_methods(
        udrl.BC(),
        seeds=1,
        train=udrl.Train(updates=100, hidden=(16,)),
        compute=udrl.Compute(workers=1, tensorboard=True),
    )
    stored = json.loads(next(Path("out").rglob("run.json")).read_text())
    assert stored["format"] == 3 and {"torch", "gymnasium"} <= stored["versions"].keys()
    logged = EventAccumulator(str(next(Path("out/tensorboard").glob("*/*/*")))).Reload().Scalars("loss/held_out")
    assert np.array([(event.step, event.value) for event in logged]) == pytest.approx(np.array(stored["curve"])[:, ::2])


def test_large_return_is_recorded_at_full_precision():
    class Rich(gym.RewardWrapper):
        def reward(self, reward):
            return 2e7 + reward

    gym.register("Rich-v0", lambda: Rich(Cue()), max_episode_steps=10)
    data = prepare(udrl.load_dataset(generate_episodes(skill=(1, 1)), env="Rich-v0", other_dynamics=True))
    assert (
        run_methods(udrl.BC(), data=data, train=udrl.Train(updates=60, hidden=(16,)))[1].summary["mean_return"][0]
        == 2e8 + 10
    )


def test_record_of_a_later_format_is_rejected():
    run_methods(udrl.BC(), seeds=1)
    next(Path("out").rglob("run.json")).write_text('{"format": 99}')
    assert "Upgrade" in get_cli_error("report", "out=out")


def test_dataset_labels_show_differences_and_reference_persists():
    data = generate_dataset()
    run_methods(udrl.BC(), data=data.with_info(reference=Reference(0, 20, "a test")), seeds=1)
    run_methods(udrl.RWR(), data=data, seeds=1)
    shorter = data.with_info(env=dataclasses.replace(data.info.env, time_limit=5), time_limit=5)
    summary = run_methods(udrl.BC(), data=shorter, seeds=1)[1].summary
    assert summary["dataset"].tolist() == ["toy (time_limit=10)"] * 2 + ["toy (time_limit=5)"]
    assert summary["normalised_score"].notna().tolist() == [True, True, False]


def test_seeds_of_another_evaluation_are_not_missing():
    run_methods(udrl.BC(), seeds=2)
    assert run_methods(udrl.BC(), seeds=1, evaluation=udrl.Eval(episodes=1))[1].runs["status"].tolist() == ["done"] * 3
