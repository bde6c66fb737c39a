"""Learning from images. In Flash only two frames together show the right action."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from toys import Flash, create_agent, evaluate_returns, generate_image_episodes, run_methods, train_method

import offline_udrl as udrl
from offline_udrl.policies.export import write_onnx
from offline_udrl.sources.load import prepare


def make_flash_data(beside=False, **options):
    return prepare(
        udrl.load_dataset(
            generate_image_episodes(beside=beside, **options), env="Flash-v0", env_kwargs={"beside": beside}
        )
    )


@dataclass(frozen=True, kw_only=True)
class Pooling(udrl.BC):
    def encoder(self, shape):
        return nn.Sequential(nn.AvgPool2d((36, 10)), nn.Flatten(), nn.Linear(4 * shape[0], 20))


def test_udrl_tracks_commands_from_images():
    data = make_flash_data()
    agent = create_agent(train_method(udrl.UDRL(), data, updates=300, batch_size=32, frames=2))
    headline, low, high = evaluate_returns(agent, data, commands=(0, 10), episodes=5).reshape(3, 5).mean(axis=1)
    assert low < 1 and min(headline, high) > 9


@pytest.mark.parametrize(("frames", "beside"), [(1, False), (2, True)])
def test_custom_encoder_gets_frame_stacks_and_module_gets_vectors(frames, beside):
    data = make_flash_data(beside, skill=(1, 1))
    mean = evaluate_returns(
        create_agent(train_method(Pooling(), data, updates=250, frames=frames)), data, episodes=20
    ).mean()
    assert mean > 9.5 if frames > 1 else mean < 7


@pytest.mark.parametrize("method", [udrl.DT(width=16, layers=1, context=3), udrl.GuardedUDRL(), udrl.FlowUDRL()])
def test_encoder_trains_and_rollout_features_match_training_features(method, monkeypatch):
    data = make_flash_data(True, episodes=3)
    trainer = train_method(method, data, updates=2, batch_size=4, frames=3)
    agent, policy, states = create_agent(trainer), trainer.copy_policy(), []
    untrained = type(trainer)(method, data, udrl.Train(hidden=(32, 32), frames=3), [0]).copy_policy()
    assert not policy.vision.encoders[0].encoder[0].weight.equal(untrained.vision.encoders[0].encoder[0].weight)

    act, env = type(method).act, Flash(beside=True)
    monkeypatch.setattr(
        type(method), "act", lambda self, nets, step: (states.append(step.state), act(self, nets, step))[1]
    )
    observation, _ = env.reset(seed=1)
    for _ in range(10):
        observation, *_ = env.step(agent.act(observation, 0.0))
    expected = policy.vision.encode_stored_frames(policy.states(trainer.data.observations[10:20].copy()), data.frames)
    assert torch.allclose(torch.cat(states), expected, atol=1e-4)


def test_image_policy_matches_its_onnx_export():
    train = udrl.Train(updates=3, hidden=(8,), frames=2)
    failures, _ = run_methods(udrl.BC(), data=make_flash_data(episodes=5), train=train)
    (run_directory,) = Path("out").glob("runs/*/*/seed-1")
    write_onnx(agent := udrl.load_policy(run_directory), run_directory / "policy.onnx")
    session, memory = (
        onnxruntime.InferenceSession(run_directory / "policy.onnx"),
        np.zeros((1, agent.memory), np.float32),
    )
    for picture in generate_image_episodes(episodes=1)[0]["observations"]:
        inputs = {"observation": picture.transpose(2, 0, 1).reshape(1, -1).astype(np.float32), "memory": memory}
        action, memory = session.run(None, inputs)
        assert action[0] == agent.act(picture) and np.array_equal(memory, agent._episode[1])
    assert not failures


@pytest.mark.parametrize("method", [udrl.IQL(), udrl.DecisionDiffuser(), udrl.GCSL()])
def test_method_without_image_support_is_rejected_before_training(method):
    with pytest.raises(udrl.UserError, match="does not take images"):
        run_methods(udrl.BC(), method, data=make_flash_data(episodes=3))
