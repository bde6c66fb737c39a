"""An exported policy acts as `act` does over a whole episode, by the rules in its note."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from toys import SMALL_OVERRIDES, create_agent, run_cli, train_method, write_dataset_file

import offline_udrl as udrl
from offline_udrl.policies.export import write_onnx
from offline_udrl.sources.load import prepare

SMALL_DT = udrl.DT(width=16, layers=2, context=4)


@pytest.mark.parametrize(
    ("method", "env"),
    [
        *(
            (method, "Pendulum-v1")
            for method in (udrl.BC(), udrl.UDRL(), udrl.RvS(), udrl.IQL(), SMALL_DT, udrl.GuardedUDRL())
        ),
        (SMALL_DT, "CartPole-v1"),
        (udrl.GCSL(horizon=True), "CartPole-v1"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_onnx_policy_matches_agent_over_an_episode(method, env):
    data = prepare(udrl.load_dataset(udrl.collect(udrl.Collect(env=env, episodes=6, time_limit=40))))
    agent = create_agent(train_method(method, data, updates=20))
    write_onnx(agent, Path("policy.onnx"))
    session, note = onnxruntime.InferenceSession("policy.onnx"), Path("policy.md").read_text()
    names = [node.name for node in session.get_inputs()]
    assert all(f"`{name}`" in note for name in names) and ("desired_return" in names) == agent.design.follows_returns
    assert str(Path(udrl.__file__).parent).encode() not in Path("policy.onnx").read_bytes()

    desired, goal = float(np.median(data.returns)), data.observations[9]
    inputs = {"desired_return": desired, "horizon": 30, "time_left": 40, "goal": goal, "memory": np.zeros(agent.memory)}
    agent.reset(desired, 30, goal=goal)
    simulator, reward, ended = data.info.env.make(), 0, False
    inputs["observation"] = simulator.reset(seed=0)[0]
    while not ended:
        action, *memory = session.run(None, {name: np.array([inputs[name]] * 2, np.float32) for name in names})
        assert simulator.action_space.contains(action[0])
        assert action[1] == pytest.approx(agent.act(inputs["observation"], reward), abs=1e-4)
        inputs["observation"], reward, *flags, _ = simulator.step(action[0])
        ended = any(flags)
        inputs["desired_return"] -= reward * ("subtract the reward" in note)
        inputs |= {name: max(inputs[name] - 1, 1) for name in ("horizon", "time_left")}
        inputs["memory"] = memory[0][0] if memory else None


@pytest.mark.usefixtures("empty_figure_files")
def test_exported_file_runs_without_torch_or_this_package(capsys):
    run_cli("run", *write_dataset_file(skill=(1, 1)), *SMALL_OVERRIDES, "method=bc", "compute.workers=1", "out=out")
    capsys.readouterr()
    run_cli("export", "out=out", "compute.workers=1")
    first, second = capsys.readouterr().out.split()
    assert Path(first).with_suffix(".pt").exists() and second.endswith("seed-1/policy.onnx")
    script = (
        "import sys; sys.modules.update(torch=None, offline_udrl=None); import onnxruntime;"
        "print(onnxruntime.InferenceSession(sys.argv[1]).run(['action'], {'observation': [[-1.0], [1.0]]})[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, first], text=True).strip() == "[-1  0]"


class Unsorted(gym.Env):
    """Its Dict is not in alphabetical order."""

    observation_space = gym.spaces.Dict([("z", gym.spaces.Box(0, 1, (2,))), ("a", gym.spaces.Box(0, 1, (1,)))])
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


def test_policy_input_has_the_order_of_gymnasium_flatten():
    gym.register("Unsorted-v0", Unsorted, max_episode_steps=3)
    samples = [Unsorted.observation_space.sample() for _ in range(4)]
    observations = {key: np.array([sample[key] for sample in samples]) for key in "az"}
    episode = {"observations": observations, "actions": np.arange(3) % 2, "rewards": np.ones(3), "terminated": True}
    data = prepare(udrl.load_dataset([episode], env="Unsorted-v0", other_dynamics=True))
    expected = [gym.spaces.flatten(Unsorted.observation_space, sample) for sample in samples]
    assert np.array_equal(np.vstack([data.observations, data.final_observations]), expected)
    assert np.array_equal(train_method(udrl.BC(), data, updates=1).design.layout.flatten(samples), expected)
