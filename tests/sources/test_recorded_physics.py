"""A dataset is scored in the physics that recorded it, and with start states that differ."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import IN_PROCESS, SMALL_TRAIN
from writers import minari

import offline_udrl as udrl
from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import SimulatorPool
from offline_udrl.sources.load import prepare

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def record_dataset(env, step_count=20, **metadata):
    """Write two random episodes of `env` as a Minari dataset, and return its path and the episodes."""
    episodes = []
    for seed in range(2):
        env.action_space.seed(seed)
        observations, steps = [env.reset(seed=seed)[0]], []
        while not steps or not any(steps[-1][2:]):
            observation, reward, terminated, *_ = env.step(action := env.action_space.sample())
            observations.append(observation)
            steps.append((action, reward, terminated, len(steps) + 1 == step_count))
        columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        episodes.append({name: np.array(values) for name, values in (*columns, ("observations", observations))})
    minari(
        Path("data-v0"),
        episodes,
        "hdf5",
        env.observation_space,
        env.action_space,
        env_spec=env.spec.to_json(),
        **metadata,
    )
    return "data-v0", episodes


@pytest.mark.parametrize(
    ("env_id", "requirement", "factor"),
    [
        ("Hopper-v5", "mujoco==3.2.3", 0.5),
        ("Ant-v5", "mujoco>=3.1.1,<=3.1.6", 0.5),
        ("Humanoid-v5", "mujoco<3.5", 0.5),
        ("Hopper-v5", "mujoco==3.5.0", 1),
        ("Hopper-v5", "mujoco~=3.2", 1),
        ("Hopper-v5", "gymnasium==1.0.0", 1),
    ],
)
def test_minari_dataset_is_scored_with_the_margins_of_the_mujoco_it_requires(env_id, requirement, factor):
    recorded_in = gym.make(env_id, max_episode_steps=20)
    recorded_in.unwrapped.model.geom_margin[:] *= factor
    path, (episode, _) = record_dataset(recorded_in, requirements=[requirement])
    for options in ({}, {"env": env_id}):
        data = udrl.load_dataset(path, **options)
        env = SimulatorPool.of(data.info.env).make()
        env.reset(seed=0)
        assert np.array_equal([env.step(action)[0] for action in episode["actions"]], episode["observations"][1:])
        assert any("MuJoCo 3.5" in caveat for caveat in data.info.caveats) == (factor != 1)


@pytest.mark.parametrize("factor", [0.5, 1])
def test_margins_of_a_file_that_names_no_version_are_found_from_its_steps(factor):
    recorded_in = gym.make("Hopper-v5", max_episode_steps=100)
    recorded_in.unwrapped.model.geom_margin[:] *= factor
    data = prepare(udrl.load_dataset(record_dataset(recorded_in, 100)[0]))
    assert data.info.env.make().unwrapped.model.geom_margin.max() == 0.001 * factor
    assert not any("differ" in caveat for caveat in data.info.caveats)


@pytest.mark.parametrize("env_id", ["PointMaze_UMaze-v3", "AntMaze_UMaze-v4"])
def test_legacy_margins_reach_the_model_of_a_maze(env_id):
    env = Environment.named(env_id)
    legacy = env.with_legacy_margins()
    assert 2 * legacy.make().unwrapped.model.geom_margin.max() == env.make().unwrapped.model.geom_margin.max() > 0


def test_deterministic_atari_dataset_is_scored_on_different_episodes_that_end():
    gym.register_envs(pytest.importorskip("ale_py"))
    path, _ = record_dataset(gym.make("ALE/Breakout-v5", repeat_action_probability=0, max_episode_steps=600))
    data = udrl.load_dataset(path, time_limit=600, ends="flags")

    class Tracker:
        """A deterministic policy that never presses FIRE."""

        def reset(self):
            screen_sums.append([])

        def __call__(self, observation):
            screen_sums[-1].append(int(observation.sum()))
            return 2 + len(screen_sums[-1]) // 5 % 2

    screen_sums = []
    results = udrl.score(Tracker(), data, name="Idle", evaluation=udrl.Eval(episodes=3), out="out")
    assert results.episodes["length"].max() < 600 and len(set(map(tuple, screen_sums))) == 3
    assert "sticky actions" in results.latex and "ALE 0." in results.latex


def test_replaced_adroit_environment_names_the_version_that_has_it(monkeypatch):
    gym.register_envs(pytest.importorskip("gymnasium_robotics"))
    monkeypatch.setitem(gym.registry, "AdroitHandDoor-v2", gym.registry["AdroitHandDoor-v1"])
    monkeypatch.delitem(gym.registry, "AdroitHandDoor-v1")
    with pytest.raises(udrl.UserError, match=r"gymnasium-robotics<1\.4\.3"):
        Environment("AdroitHandDoor-v1").make()


def test_box2d_version_is_recorded():
    results = udrl.compare(
        udrl.collect(udrl.Collect(env="LunarLander-v3", episodes=2, time_limit=20)),
        udrl.BC(),
        seeds=1,
        train=SMALL_TRAIN,
        evaluation=udrl.Eval(episodes=1),
        compute=IN_PROCESS,
    )
    assert "Box2D 2.3." in results.runs["simulator"][0]


D4RL_SAMPLES = [
    ("hopper-medium-v2-ratio-100", "Hopper", 9013, 1839.9),
    ("hopper-medium-replay-v2-ratio-40", "Hopper", 8491, 1987.2),
    ("halfcheetah-medium-v2-ratio-100", "HalfCheetah", 8991, 5118.9),
    ("walker2d-medium-v2-ratio-100", "Walker2d", 8761, 3800.0),
]


@pytest.mark.shared
@pytest.mark.parametrize(("name", "task", "step_count", "best_return"), D4RL_SAMPLES)
def test_d4rl_sample_replays_in_the_restored_physics_and_is_refused_in_v4(
    real_files, name, task, step_count, best_return
):
    path = real_files / "d4rl-samples" / f"{name}.npy"
    data = udrl.load_dataset(path, env=f"D4RL{task}-v0")
    assert (len(data), round(data.returns.max(), 1)) == (step_count, best_return)
    assert udrl.inspect(data)["env_check"] == "fits"

    env, errors = data.info.env.make().unwrapped, []
    # Hopper and Walker2d clip the velocities that they report at 10, so those rows do not hold the state.
    rows = np.flatnonzero((np.abs(data.observations) != 10).all(axis=1))[::12]
    for row, expected in zip(rows, data.next_observations(rows), strict=True):
        env.reset()
        env.set_state(*np.split(np.r_[0, data.observations[row]], [env.model.nq]))
        errors.append(np.abs(env.step(data.actions[row])[0] - expected).max())
    assert np.mean(np.less(errors, 1e-3)) > 0.99
    with pytest.raises(udrl.UserError, match=f"Set dataset.env=D4RL{task}-v0"):
        udrl.compare(
            udrl.load_dataset(path, env=f"{task}-v4"), udrl.BC(), seeds=1, train=SMALL_TRAIN, compute=IN_PROCESS
        )
