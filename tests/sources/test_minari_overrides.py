"""Minari's D4RL sets, as small mocks with the same metadata, are scored where their returns mean the same."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import IN_PROCESS, SMALL_EVAL, SMALL_TRAIN
from writers import minari

import offline_udrl as udrl
from offline_udrl.sources.collection.writer import _stack_values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
gym.register_envs(pytest.importorskip("gymnasium_robotics"))


def mock(dataset_id, collected_in, scored_in, rewards):
    """Every episode is truncated, as in the real sets."""
    collected_in.action_space.seed(0)
    episodes = [
        {
            "observations": _stack_values([collected_in.reset(seed=index)[0]] * (len(paid) + 1)),
            "actions": np.array([collected_in.action_space.sample() for _ in paid]),
            "rewards": np.array(paid, float),
            "terminations": np.zeros(len(paid), bool),
            "truncations": np.arange(len(paid)) == len(paid) - 1,
        }
        for index, paid in enumerate(rewards)
    ]
    (path := Path("datasets", dataset_id)).parent.mkdir(parents=True)
    specs = {"env_spec": collected_in.spec.to_json(), "eval_env_spec": scored_in.spec.to_json()}
    about = {"dataset_id": dataset_id, "ref_min_score": 0, "ref_max_score": 100}
    minari(path, episodes, "hdf5", collected_in.observation_space, collected_in.action_space, **specs, **about)
    assert json.loads((path / "data/metadata.json").read_text())["total_episodes"] == len(rewards)


def compare(name):
    return udrl.compare(
        name,
        udrl.UDRL(),
        seeds=1,
        train=SMALL_TRAIN,
        evaluation=udrl.Eval(episodes=1, commands=[1], tune_episodes=0),
        compute=IN_PROCESS,
    )


@pytest.mark.parametrize(
    ("quality", "lengths"), [("expert", [100, 100, 100, 104]), ("human", [200] * 3), ("cloned", [100, 200, 100])]
)
def test_pen_is_ranked_and_scored_over_the_100_steps_of_its_references(quality, lengths):
    env = gym.make("AdroitHandPen-v1", max_episode_steps=200)
    mock(f"D4RL/pen/{quality}-v2", env, env, [[1] * length for length in lengths])
    results = compare(f"minari-pen-{quality}")
    assert results.episodes["length"].max() == 100 and "limit of 100 steps" in results.latex
    assert results.summary[["data_mean", "commanded_return"]].to_numpy().tolist() == [[100, 100]]
    assert results.summary["normalised_score"][0] == pytest.approx(results.summary["mean_return"][0])


def at_the_goal(env):
    """The rewards of three steps there, or of as many as the episode lasts."""
    env.reset(seed=0)
    maze, rewards = env.unwrapped, []
    body = getattr(maze, "point_env", None) or maze.ant_env
    body.set_state(np.r_[maze.goal, body.data.qpos[2:]], body.data.qvel * 0)
    for _ in range(3):
        _, reward, terminated, *_ = env.step(np.zeros(env.action_space.shape, np.float32))
        rewards.append(reward)
        if terminated:
            break
    return rewards


def test_pointmaze_pays_once_as_its_data_does():
    collected_in = gym.make("PointMaze_UMaze-v3", continuing_task=True, reset_target=True, max_episode_steps=10**6)
    scored_in = gym.make("PointMaze_UMaze-v3", continuing_task=True, reset_target=False)
    mock("D4RL/pointmaze/umaze-v2", collected_in, scored_in, [[0] * 20 + [1], [0] * 35 + [1], [0] * 7])
    data = udrl.load_dataset("minari-pointmaze-umaze")
    assert at_the_goal(data.info.env.make()) == [1] and data.info.reference is None
    assert data.returns[data.complete].tolist() == [1, 1] and data.info.env.time_limit == 300
    assert (
        "success rate"
        in udrl.compare(data, udrl.BC(), seeds=1, train=SMALL_TRAIN, evaluation=SMALL_EVAL, compute=IN_PROCESS).latex
    )


def test_antmaze_goes_on_paying_as_its_data_does_and_is_not_normalised():
    collected_in = gym.make("AntMaze_UMaze-v4", continuing_task=True, reset_target=False, max_episode_steps=12)
    scored_in = gym.make("AntMaze_UMaze-v4", continuing_task=False, max_episode_steps=30)
    mock("D4RL/antmaze/umaze-v1", collected_in, scored_in, [[0] * 8 + [1] * 4, [0] * 12])
    data = udrl.load_dataset("D4RL/antmaze/umaze-v1")
    assert at_the_goal(data.info.env.make()) == [1, 1, 1]
    assert (data.info.reference, data.info.env.time_limit) == (None, 12)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("D4RL/kitchen/complete-v2", "pays once"),
        ("minari-kitchen-mixed", "pays once"),
        ("minari-pointmaze-umaze-dense", "slowest"),
        ("D4RL/pointmaze/large-dense-v2", "slowest"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_download(name, reason, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it began a download"))
    with pytest.raises(udrl.UserError, match=reason):
        udrl.load_dataset(name)
