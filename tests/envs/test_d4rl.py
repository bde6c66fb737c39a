"""The restored environments have the masses that D4RL's had, and D4RL's own agents feel at home in them."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import SMALL_OVERRIDES, run_cli, write_hdf5

import offline_udrl as udrl

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TASKS = ["Hopper", "HalfCheetah", "Walker2d", "Ant"]


def make_d4rl_env(task):
    return gym.make(f"offline_udrl.envs:D4RL{task}-v0")


def test_capsule_has_the_mass_of_a_cylinder_longer_by_one_radius():
    model = make_d4rl_env("Hopper").unwrapped.model
    radius, length = (
        np.array([0.05, 0.05, 0.04, 0.06]),
        np.array([0.4, 0.45, 0.5, 0.39]) + np.array([0.05, 0.05, 0.04, 0.06]),
    )
    mass = 1000 * np.pi * radius**2 * length
    assert model.body_mass[1:] == pytest.approx(mass) and mass == pytest.approx([3.534, 3.927, 2.714, 5.089], abs=1e-3)
    assert model.body_inertia[1:].max(axis=1) == pytest.approx(mass * (3 * radius**2 + length**2) / 12)
    assert make_d4rl_env("HalfCheetah").unwrapped.model.body_mass[1] == pytest.approx(6.360, abs=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_geometry_and_friction_equal_those_of_v4(task):
    restored, original = make_d4rl_env(task), gym.make(f"{task}-v4")
    assert np.array_equal(restored.reset(seed=0)[0], original.reset(seed=0)[0])
    restored, original = restored.unwrapped, original.unwrapped
    for name in ("geom_type", "geom_size", "geom_friction"):
        assert np.array_equal(getattr(restored.model, name), getattr(original.model, name))
    for name in ("geom_xpos", "geom_xmat"):
        assert getattr(restored.data, name) == pytest.approx(getattr(original.data, name), abs=1e-9)
    assert not np.allclose(restored.model.body_mass, original.model.body_mass)


def test_action_is_clipped_before_the_control_cost():
    first, second = make_d4rl_env("Hopper"), make_d4rl_env("Hopper")
    first.reset(seed=0), second.reset(seed=0)
    assert first.step(np.full(3, 9.0))[1] == second.step(np.ones(3))[1]


def test_d4rl_environment_needs_no_torch_and_writes_no_log():
    script = (
        "import sys, gymnasium; sys.modules['torch'] = None; gymnasium.make('offline_udrl.envs:D4RLHalfCheetah-v0')"
    )
    assert not subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stderr
    assert not Path("MUJOCO_LOG.TXT").exists()


@pytest.mark.usefixtures("empty_figure_files")
def test_d4rl_preset_is_scored_in_d4rl_physics():
    rng, count = np.random.default_rng(0), 60
    Path("datasets").mkdir()
    env, rows = make_d4rl_env("Hopper"), []
    for seed in range(count):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            next_observation, reward, ended, *_ = env.step(action := rng.uniform(-1, 1, 3))
            rows.append((observation, action, reward, ended, False))
            observation = next_observation
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    write_hdf5(
        "datasets/hopper_expert-v2.hdf5", **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    )
    run_cli("run", "dataset=hopper-expert-v2", "method=bc", *SMALL_OVERRIDES, "compute.workers=1", "out=out")
    assert "Scored in D4RLHopper-v0" in Path("out/table.tex").read_text()
    assert udrl.load_dataset("hopper-expert-v2", env="offline_udrl.envs:D4RLHopper-v0").info.d4rl == "hopper-expert-v2"


@pytest.mark.shared
def test_d4rl_agent_reaches_its_published_return(real_files):
    script = Path(__file__).parents[2] / "benchmarks" / "d4rl_agents.py"
    arguments = [
        sys.executable,
        script,
        real_files.parent / "d4rl-agents",
        "--only",
        "hopper-dope10",
        "--episodes",
        "20",
    ]
    _, _, published, today, restored, *_ = subprocess.check_output(arguments, text=True).splitlines()[-1].split("|")
    errors = [abs(float(cell.split()[0]) / float(published) - 1) for cell in (restored, today)]
    assert errors[0] < 0.03 < 0.06 < errors[1]


@pytest.mark.parametrize(("task", "margin"), [("Hopper", 0.001), ("Ant", 0.01)])
def test_contact_has_the_margin_of_one_geom(task, margin):
    env = make_d4rl_env(task).unwrapped
    env.reset(seed=0)
    while not env.data.ncon:
        env.step(np.zeros(env.action_space.shape))
    assert env.data.contact.includemargin[0] == pytest.approx(margin)
