"""Auditing, matching a dataset to its environment, and collecting."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from toys import IN_PROCESS, SMALL_TRAIN, get_cli_error, run_cli, write_dataset_file, write_hdf5

import offline_udrl as udrl
from offline_udrl.data.spaces import compute_extrema
from offline_udrl.sources.match import match_environment


def columns(observations, actions):
    count = len(observations)
    return {
        "observations": observations,
        "actions": actions,
        "rewards": np.ones(count),
        "terminals": np.arange(count) == count - 1,
    }


def test_json_is_all_of_standard_output_and_needs_no_simulator_or_torch():
    write_hdf5(**columns(np.array([[0.0, 7], [1, 7], [2, 7], [3, 7]]), np.array([[-1.0], [0], [0.5], [1]])))
    script = (
        "import sys; sys.modules.update(mujoco=None, torch=None); from offline_udrl.cli.main import main;"
        "main(['inspect', 'dataset.source=data.hdf5', 'dataset.env=Hopper-v4', 'format=json'])"
    )
    findings = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert (findings["episodes"], findings["steps"], findings["return_max"], findings["time_limit"]) == (1, 4, 4, 1000)
    assert (findings["constant_columns"], findings["saturated_actions"]) == ([1], 0.5)
    assert '"mujoco" extra' in findings["env_check"]


def test_audit_in_words_comes_with_a_plot(capsys):
    run_cli("inspect", *write_dataset_file())
    assert "100 episodes, 1,000 steps" in capsys.readouterr().out
    assert Path("results/toy/dataset.png").exists()


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (np.zeros((3, 3)), np.zeros(3, int), "3 observation columns but CartPole-v1 gives 4"),
        (np.zeros((3, 4)), np.array([0, 1, 2]), r"3 choices.*CartPole-v1 takes.*2 choices"),
        (np.zeros((3, 4)), np.full(3, 0.5), "continuous.*CartPole-v1 takes discrete"),
    ],
)
def test_mismatch_names_both_sides(observations, actions, message):
    with pytest.raises(udrl.UserError, match=message):
        match_environment(udrl.load_dataset(columns(observations, actions), env="CartPole-v1"))


def test_flat_files_take_their_environments_spaces():
    lake = match_environment(
        udrl.load_dataset(columns(np.array([0, 4, 8]), np.array([1.0, 1, 2])), env="FrozenLake-v1")
    )
    assert lake.observations.argmax(axis=1).tolist() == [0, 4, 8] and lake.info.actions.sizes == (4,)
    contacts = np.hstack([np.ones((3, 27)), np.zeros((3, 84))])
    assert match_environment(
        udrl.load_dataset(columns(contacts, np.zeros((3, 8))), env="Ant-v4")
    ).observations.shape == (3, 27)


def test_dataset_with_no_environment_is_still_trained_on():
    write_dataset_file()
    results = udrl.compare("toy.hdf5", udrl.UDRL(), seeds=1, train=SMALL_TRAIN, compute=IN_PROCESS)
    assert results.runs["status"].tolist() == ["trained"] and results.episodes.empty
    assert results.policy("udrl").act(np.ones(1)) in (-1, 0)


def test_replay_is_of_the_files_own_episodes_after_an_ablation():
    path = udrl.collect(udrl.Collect(env="Pendulum-v1", episodes=10, time_limit=20))
    findings = udrl.inspect(udrl.load_dataset(path, fraction=0.3), replay=3)
    assert findings["episodes"] == 3 and findings["env_check_parts"]["replay"] == "passed"


def test_replay_from_seeds_exposes_other_physics():
    path = udrl.collect(udrl.Collect(env="Pendulum-v1", episodes=2, time_limit=20))
    assert udrl.inspect(udrl.load_dataset(path), replay=2)["replay"]["matches"]
    other = udrl.load_dataset(path, env="Pendulum-v1", env_kwargs={"g": 9.81})
    assert not udrl.inspect(other, replay=2)["replay"]["matches"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_replay_from_states_tells_walker2d_v4_from_v5():
    env, rows = gym.make("Walker2d-v4", terminate_when_unhealthy=False), []
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(150):
        state, action = (
            (env.unwrapped.data.qpos.copy(), env.unwrapped.data.qvel.copy()),
            env.action_space.sample() * 0.3,
        )
        next_observation, reward, *_ = env.step(action)
        rows.append((observation, action, reward, *state))
        observation = next_observation
    write_hdf5(
        **dict(
            zip(
                ("observations", "actions", "rewards", "infos/qpos", "infos/qvel"),
                map(np.array, zip(*rows, strict=True)),
                strict=True,
            )
        )
    )
    right, wrong = (
        udrl.inspect(
            udrl.load_dataset("data.hdf5", env=name, env_kwargs={"terminate_when_unhealthy": False}), replay=1
        )["replay"]
        for name in ("Walker2d-v4", "Walker2d-v5")
    )
    assert right["matches"] and not wrong["matches"]


def test_collect_writes_what_minari_itself_reads(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    run_cli(
        "collect", "collect.episodes=6", "collect.id=mine/cart-v0", "collect.delayed_reward=true", "collect.noise=0.5"
    )
    theirs, ours = list(minari.load_dataset("mine/cart-v0")), udrl.load_dataset("mine/cart-v0")
    assert np.array_equal(np.concatenate([item.observations[:-1] for item in theirs]), ours.observations)
    assert all(item.rewards.tolist() == [0] * (len(item) - 1) + [len(item)] for item in theirs)
    assert udrl.inspect(ours, replay=3)["replay"]["matches"]
    assert "exists already" in get_cli_error("collect", "collect.id=mine/cart-v0")


class Nested(gym.Env):
    observation_space = spaces.Dict(
        {"pair": spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, (2, 2)))), "words": spaces.Text(5)}
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        self.space = copy.deepcopy(self.observation_space)
        self.space.seed(seed)
        return self.space.sample(), {}

    def step(self, action):
        return self.space.sample(), float(action.sum()), False, False, {}


def test_minari_reads_back_nested_observations_and_can_extend_the_dataset():
    gym.register("Nested-v0", Nested, max_episode_steps=3)
    folder = udrl.collect(udrl.Collect(env="Nested-v0", policy="random", episodes=2))
    stored, env = minari.MinariDataset(folder.resolve() / "data"), Nested()
    assert (stored.total_episodes, stored.total_steps) == (2, 6)
    for episode, about in zip(stored, stored.storage.get_episode_metadata(range(2)), strict=True):
        again = [env.reset(seed=int(about["seed"]))[0], *(env.step(action)[0] for action in episode.actions)]
        assert episode.observations["words"] == [item["words"] for item in again] and episode.infos == {}
        for index, part in enumerate(episode.observations["pair"]):
            assert np.array_equal(part, [item["pair"][index] for item in again])
    stored.update_dataset_from_buffer([EpisodeBuffer(**vars(episode) | {"id": None})])
    assert len(udrl.load_dataset(folder)) == 9


@given(st.integers(1, 1000), st.integers(1, 4))
def test_extent_is_each_columns_minimum_and_maximum(count, width):
    rows = np.random.default_rng(count).normal(size=(count, width))
    assert np.array_equal(compute_extrema(rows), [rows.min(axis=0), rows.max(axis=0)])


def test_collect_takes_a_users_function_and_grades_its_noise():
    Path("my_policy.py").write_text("def copy(observation):\n    return 0 if observation[0] > 0 else -1\n")
    for index, noise in enumerate((0, 0.5)):
        run_cli(
            "collect",
            "collect.env=toys:Cue-v0",
            "collect.policy=my_policy:copy",
            f"collect.noise={noise}",
            f"collect.id=cue-v{index}",
        )
    assert udrl.load_dataset("cue-v0").returns.mean() == 10
    assert udrl.load_dataset("cue-v1").returns.mean() == pytest.approx(7.5, abs=0.3)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "LunarLander-v3"])
def test_more_skill_earns_more(env):
    low, middle, high = (
        udrl.load_dataset(
            udrl.collect(udrl.Collect(env=env, episodes=8, skill=skill, id=f"skill-v{index}"))
        ).returns.mean()
        for index, skill in enumerate((0, 0.5, 1))
    )
    assert low < middle < high
