"""Flow UDRL and Decision Diffuser keep modes apart, and their guidance can be changed on stored policies."""

import dataclasses
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from scipy import stats
from toys import IN_PROCESS, create_agent, evaluate_returns, generate_dataset, train_method

import offline_udrl as udrl
from offline_udrl.methods.decision_diffuser import _compute_state_changes
from offline_udrl.policies.export import write_onnx
from offline_udrl.sources.load import prepare

pytestmark = pytest.mark.usefixtures("empty_figure_files")


class Fork(gym.Env):
    """A hard push to either side pays 1. The observation is the last push."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return action.astype(np.float32), float(abs(action[0]) > 0.5), False, False, {}


gym.register("Fork-v0", Fork, max_episode_steps=10)


def make_fork_data():
    rng = np.random.default_rng(0)
    hard = rng.random((300, 10)) < rng.random((300, 1))
    pushes = (rng.choice([-0.8, 0.8], hard.shape) * hard + rng.normal(0, 0.04, hard.shape))[..., None]
    episodes = [
        {"observations": np.vstack([[0], actions]), "actions": actions, "rewards": paid * 1.0}
        for actions, paid in zip(pushes, hard, strict=True)
    ]
    return prepare(udrl.load_dataset(episodes, env="Fork-v0"))


@pytest.mark.parametrize(
    ("method", "updates", "least", "most"),
    [(udrl.UDRL(), 1000, 0, 1), (udrl.FlowUDRL(), 1000, 8, 10), (udrl.DecisionDiffuser(), 3000, 8, 10)],
    ids=["udrl", "flow", "diffuser"],
)
def test_only_squared_error_averages_bimodal_actions(method, updates, least, most):
    data = make_fork_data()
    agent = create_agent(
        train_method(method, data, updates=updates, hidden=(64, 64, 64), batch_size=128, learning_rate=1e-2)
    )
    returns = evaluate_returns(agent, data, episodes=10)[:10]
    assert least <= returns.mean() <= most
    assert np.array_equal(returns, evaluate_returns(agent, data, episodes=10)[:10])
    if agent.samples:  # the exported policy draws its own noise, so only the distributions can agree
        write_onnx(agent, Path("policy.onnx"))
        states, command = data.observations[[0] * 2000], np.tile(agent.command(), (2000, 1))
        inputs = {
            "observation": states,
            "desired_return": np.float32(command[:, 0]),
            "horizon": np.float32(command[:, 1]),
        }
        (onnx_actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)
        agent_actions = agent.act_all(states, command, states[:, :0], np.random.default_rng(0).spawn(2000))
        assert stats.ks_2samp(np.ravel(agent_actions), onnx_actions.ravel()).statistic < 0.1


def test_guidance_extrapolates_from_the_unconditional_prediction():
    def predict(command):
        return 10 * command[:, :1] + command[:, 1:]

    assert [udrl.guided(predict, torch.tensor([[2.0]]), weight).item() for weight in (0, 1, 2)] == [1, 20, 39]


def test_guidance_sweep_needs_no_retraining_and_skips_other_methods():
    data, methods = generate_dataset(discrete=False), [udrl.BC(), udrl.FlowUDRL()]
    settings = {"train": udrl.Train(updates=300, hidden=(32,)), "evaluation": udrl.Eval(sweep=False, episodes=20)}
    udrl.compare(data, methods, seeds=1, compute=IN_PROCESS, out="out", **settings)
    stored = {path: path.stat().st_mtime_ns for path in Path("out").rglob("policy.pt")}
    udrl.evaluate("out", guidance=0, compute=IN_PROCESS)
    settings["evaluation"] = dataclasses.replace(settings["evaluation"], guidance=3)
    scores = udrl.compare(data, methods, seeds=1, compute=IN_PROCESS, out="out", **settings).summary
    assert stored == {path: path.stat().st_mtime_ns for path in Path("out").rglob("policy.pt")}
    assert scores["method"].tolist() == ["bc", *(f"udrl_flow (eval.guidance={weight})" for weight in (0, 1, 3))]
    ignoring_return, following_return, exaggerating_return = scores["mean_return"][1:]
    assert ignoring_return + 2 < following_return <= exaggerating_return


def test_state_changes_stop_at_episode_boundaries():
    data = generate_dataset("Walk-v0", episodes=5)
    policy = train_method(udrl.DecisionDiffuser(), data, updates=1).copy_policy()
    states = policy.states(np.vstack([data.observations[: data.stops[0]], data.final_observations[:1]]))
    changes = _compute_state_changes(policy, data, np.array([data.stops[0] - 2]), 4)[0]
    assert torch.allclose(changes[:2], states.diff(dim=0)[-2:]) and changes[:2].any() and not changes[2:].any()


def test_unet_learns_a_plan_of_odd_length():
    method = udrl.DecisionDiffuser(plan=5, unet=(8, 16), steps=1)
    trainer = train_method(method, data := make_fork_data(), updates=100, batch_size=32, learning_rate=1e-2)
    assert trainer.curves[0][-1][1] < 0.7 * train_method(method, data, updates=1).curves[0][-1][1]
    assert create_agent(trainer).act(np.zeros(1)).shape == (1,)
