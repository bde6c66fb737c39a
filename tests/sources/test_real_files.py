"""Datasets that other people made. The figures are from the notes that come with them."""

import pytest
from toys import IN_PROCESS, SMALL_EVAL, SMALL_TRAIN
from writers import follow_advice

import offline_udrl as udrl
from offline_udrl.sources.match import match_environment

pytestmark = pytest.mark.shared


@pytest.mark.parametrize(
    ("path", "episodes", "steps", "best"),
    [
        ("minari/D4RL/door/human-v2", 25, 6729, 1505.0),
        ("d3rlpy/cartpole_v1.1.0.h5", 1582, 99_866, 199),
        ("d3rlpy/pendulum_v1.1.0.h5", 500, 99_500, -0.7),
        ("flat-hdf5/maze2d-umaze-v1-sparse.hdf5", 137, 10_000, 33),
        ("flat-hdf5/maze2d-umaze-v1.hdf5", 137, 10_000, 0),
        ("flat-hdf5/FetchPush-v2.hdf5", 3, 150, -8),
        ("decision-transformer/point_mass-stitch-easy.pkl", 100, 40_000, 284.7),
        ("decision-transformer/point_mass-bandit-uniform.npz", 100, 100, 1.3),
        ("cs285/expert_data_Hopper-v4.pkl", 2, 2000, 3717.9),
        ("cs285/expert_data_Ant-v4.pkl", 2, 2000, 4712.6),
        ("stable-baselines/expert_cartpole.npz", 100, 49_527, 500),
        ("imitation/cartpole_rollouts.npz", 57, 26_964, 500),
        ("coach/acrobot_dataset.csv", 30, 9804, -82),
        ("torch-save/expert_trajectories.pth", 50, 24_469, 500),
        ("minari-before-0.5/0.3.1/cartpole-random-v0", 5, 85, 23),
        ("minari-before-0.5/0.4.3/pendulumdict-random-v0", 5, 1000, -903.4),
    ],
)
def test_real_file_has_its_published_counts(real_files, path, episodes, steps, best):
    findings = udrl.inspect(udrl.load_dataset(real_files / path))
    assert (findings["episodes"], findings["steps"], round(findings["return_max"], 1)) == (episodes, steps, best)


@pytest.mark.parametrize(
    ("path", "reason"), [("flat-hdf5/empty-traj.hdf5", "no rows"), ("interleaved/expert_demos.hdf5", "interleaved")]
)
def test_unusable_real_file_is_refused(real_files, path, reason):
    with pytest.raises(udrl.UserError, match=reason):
        udrl.load_dataset(real_files / path)


@pytest.mark.parametrize(
    ("path", "env", "lags"),
    [
        ("d3rlpy/cartpole_v1.1.0.h5", "CartPole-v1", False),
        ("d3rlpy/pendulum_v1.1.0.h5", "Pendulum-v1", False),
        ("cs285/expert_data_Hopper-v4.pkl", "Hopper-v4", False),
        ("cs285/expert_data_Ant-v4.pkl", "Ant-v4", False),
        ("coach/acrobot_dataset.csv", "Acrobot-v1", False),
        ("torch-save/expert_trajectories.pth", "CartPole-v1", True),  # each row has the state after its action
    ],
)
def test_real_file_fits_its_environment(real_files, path, env, lags):
    load = follow_advice if "d3rlpy/cartpole" in path else udrl.load_dataset  # it was recorded with a limit of 200
    findings = udrl.inspect(load(real_files / path, env=env))
    assert (findings["env_check"], "led to it" in str(findings["notes"])) == ("fits", lags)


def test_ant_v5_is_refused_by_name(real_files):
    with pytest.raises(udrl.UserError, match="27 observation columns but Ant-v5 gives 105"):
        match_environment(udrl.load_dataset(real_files / "cs285/expert_data_Ant-v4.pkl", env="Ant-v5"))


def test_official_minari_file_trains_and_is_scored(real_files):
    results = udrl.compare(
        real_files / "minari/D4RL/door/human-v2",
        udrl.BC(),
        seeds=1,
        train=SMALL_TRAIN,
        evaluation=SMALL_EVAL,
        compute=IN_PROCESS,
    )
    assert results.episodes["length"].tolist() == [200, 200]
    assert results.summary["normalised_score"].notna().all() and "outlast" in str(results)
