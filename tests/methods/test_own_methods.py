"""A researcher's own method is ordinary PyTorch, written with public names alone."""

import json
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from processes import run_python, run_udrl
from torch import nn
from toys import (
    SMALL_OVERRIDES,
    create_agent,
    generate_dataset,
    has_same_weights,
    run_methods,
    train_method,
    write_dataset_file,
)

import offline_udrl as udrl
from offline_udrl.evaluation.rollout import Episode, SimulatorPool
from offline_udrl.sources.load import prepare
from offline_udrl.training import checkpoints
from offline_udrl.training.loop import Trainer

pytestmark = pytest.mark.usefixtures("empty_figure_files")

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_method"


def test_examples_are_short_and_independent_of_other_seeds():
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    assert len(Path("residual.py").read_text().splitlines()) < 30 and len(Path("flow.py").read_text().splitlines()) < 50
    assert len(Path("two_stage.py").read_text().splitlines()) < 40
    arguments = [
        "run",
        *write_dataset_file(discrete=False),
        "dataset.env_kwargs={discrete:false}",
        *SMALL_OVERRIDES,
        "method=residual,flow,recurrent,chunking,two_stage",
        "compute.workers=1",
    ]
    for more in (["seeds=5", "out=five"], ["seeds=1", "out=one"]):
        assert not (process := run_udrl(*arguments, *more)).returncode, process.stderr
    five_seeds, single_seed = (
        pd.read_csv(f"{out}/episodes.csv").query("seed == 0").reset_index(drop=True) for out in ("five", "one")
    )
    pd.testing.assert_frame_equal(five_seeds, single_seed)
    for policy in Path("one").rglob("policy.pt"):
        assert policy.read_bytes() == Path("five", *policy.parts[1:]).read_bytes()
    assert "greedy actions (sampled for flow)" in Path("one/table.md").read_text()

    for scores in Path("one").rglob("eval-*.json"):
        scores.unlink()
    assert not run_udrl("evaluate", "out=one", "imports=[toys]", "compute.workers=1").returncode
    pd.testing.assert_frame_equal(pd.read_csv("one/episodes.csv"), single_seed)


class Joined(nn.Sequential):
    def forward(self, state, command):
        return super().forward(torch.cat([state, command], dim=1))


@dataclass(frozen=True, kw_only=True)
class Ordinary(udrl.UDRL):
    activation: Callable = nn.GELU
    gradient_norm: float = 0.5

    def module(self, sizes):
        layers = nn.Linear(sizes.state + sizes.command, 16), nn.BatchNorm1d(16), self.activation(), nn.Dropout(0.2)
        return Joined(*layers, nn.Linear(16, sizes.output))

    def loss(self, networks, batch):
        jitter = 0.1 * np.random.random() * torch.randn(batch["states"].shape)
        return super().loss(networks, batch | {"states": batch["states"] + jitter})

    def optimiser(self, networks):
        return torch.optim.SGD(networks.parameters(), lr=30 * self.learning_rate, momentum=0.9)

    def schedule(self, network, progress):
        return 1 - progress


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_batch_norm_dropout_noise_and_an_optimiser_resume_exactly(precision):
    data, train = generate_dataset(discrete=False), udrl.Train(updates=120, precision=precision)
    uninterrupted, interrupted = (Trainer(Ordinary(), data, train, [0]) for _ in range(2))
    list(uninterrupted.run()), next(interrupted.run())
    checkpoints.write_tensors(Path("resume.pt"), interrupted.get_state())
    torch.rand(1), np.random.random()
    resumed = Trainer(Ordinary(), data, train, [0], states=[checkpoints.read_tensors(Path("resume.pt"))])
    list(resumed.run())
    assert (
        has_same_weights(uninterrupted.copy_policy(), resumed.copy_policy()) and uninterrupted.curves == resumed.curves
    )
    assert uninterrupted.curves[0][-1][1] < 0.9 * uninterrupted.curves[0][0][1] or uninterrupted.curves[0][-1][1] < 0.3
    assert not create_agent(uninterrupted).samples


def test_class_and_function_fields_work_in_workers_and_new_processes():
    methods = [Ordinary(), Ordinary(activation=nn.Tanh), Ordinary(activation=lambda: nn.LeakyReLU(0.3))]
    failures, results = run_methods(*methods, compute=udrl.Compute(workers=2))
    labels = results.summary["method"].tolist()
    assert not failures and labels[1:] == ["ordinary (activation=GELU)", "ordinary (activation=Tanh)"]
    assert results.policy(labels[0]).policy.networks.policy[2].negative_slope == 0.3

    shutil.copy(__file__, "elsewhere.py")
    arguments = ["evaluate", "out=out", "imports=[toys]", "eval.commands=[3.5]", "compute.workers=1"]
    assert "add imports=[test_own_methods]" in run_udrl(*arguments).stderr
    assert (
        "1 job failed" in (process := run_udrl(*arguments, "imports=[toys,elsewhere]")).stderr
        and "<lambda>" in process.stderr
    )
    assert (udrl.load_results("out").episodes["commanded_return"] == 3.5).sum() == 2 * 2 * 2


def test_class_field_is_resolved_from_its_dotted_name():
    assert Ordinary(activation="nn.ELU").activation is Ordinary(activation="torch.nn.ELU").activation is nn.ELU
    with pytest.raises(udrl.UserError, match="full name of a class"):
        Ordinary(activation="nn.Nothing")


@pytest.mark.parametrize("name", ["os.abort", "builtins.exit", "run_udrl@0", "torch.nn.modules.module.print"])
def test_stored_field_cannot_select_code_to_run(name):
    trainer = train_method(Ordinary(), generate_dataset(), updates=1)
    checkpoints.save_policy(path := Path("policy.pt"), *trainer.get_result(0)[:2])
    content = checkpoints.read_tensors(path)
    method = json.loads(content["method"])
    method["settings"]["activation"] = {"named": name}
    checkpoints.write_tensors(path, content | {"method": json.dumps(method)})
    with pytest.raises(udrl.UserError, match="not to be found"):
        udrl.load_policy(path)


def test_inherited_field_override_without_annotation_or_decorator_is_rejected():
    @dataclass(frozen=True, kw_only=True)
    class Untyped(udrl.BC):
        learning_rate = 1e-5

    class Undecorated(udrl.BC):
        learning_rate: float = 1e-5

    for cls in (Untyped, Undecorated):
        with pytest.raises(udrl.UserError, match="learning_rate would be ignored"):
            cls()


@dataclass(frozen=True, kw_only=True)
class Sampling(udrl.BC):
    how: str

    def act(self, networks, step):
        mean = networks.policy(step.state, step.command)
        noises = {
            "randn": lambda: torch.randn_like(mean) + torch.rand(len(mean), 1),
            "by step": lambda: torch.randn(16, len(mean), 1).mean(0),
            "distribution": lambda: torch.distributions.Normal(0 * mean, 1).sample(),
            "numpy": lambda: torch.tensor(np.random.normal(size=mean.shape)),
        }
        return 0.1 * (mean + noises[self.how]())


@pytest.mark.parametrize("how", ["randn", "by step", "distribution", "numpy"])
def test_policy_randomness_depends_only_on_the_episode_seed(how):
    data = generate_dataset(discrete=False)
    agent = create_agent(train_method(Sampling(how=how), data, updates=1))

    def roll_out_actions(seeds, width):
        torch.rand(1), np.random.random()
        episodes = [Episode(seed) for seed in seeds]
        list(SimulatorPool(data.info.env.make, width).roll_out(agent, episodes, record=True))
        return np.array([episode.actions for episode in episodes])

    many = roll_out_actions(range(20), 16)
    assert (
        agent.samples
        and np.array_equal(many[[7, 3]], roll_out_actions([7, 3], 1))
        and len(np.unique(many)) == many.size
    )


class Recall(gym.Env):
    """It shows a sign once, and pays for that sign at each of three steps."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.integers(2)
        return np.array([2 * self.sign - 1], np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.sign), False, False, {}


@dataclass(frozen=True, kw_only=True)
class Remembering(udrl.BC):
    def memory(self, sizes):
        return sizes.state

    def act(self, networks, step):
        step.memory = torch.where(step.memory == 0, step.state, step.memory)
        return networks.head.act(networks.policy(step.memory, step.command))


def test_policy_with_memory_solves_a_recall_task_unlike_bc(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    gym.register("Recall-v0", Recall, max_episode_steps=3)
    episodes = [{"obs": [[2 * sign - 1], [0], [0]], "act": [sign] * 3, "rew": [1, 1, 1]} for sign in (0, 1)] * 10
    data = prepare(udrl.load_dataset(episodes, env="Recall-v0"))
    methods = udrl.BC(), __import__("recurrent").Recurrent(context=3), Remembering()
    results = run_methods(
        *methods, data=data, seeds=1, train=udrl.Train(updates=80, hidden=(16,)), evaluation=udrl.Eval(episodes=20)
    )[1]
    bc_return, *others = results.summary["mean_return"]
    assert bc_return < 2.6 and others == [3, 3]


@dataclass(frozen=True, kw_only=True)
class Mistaken(udrl.UDRL):
    mistake: str

    def conditioning(self):
        return super().conditioning() | ({"input": ()} if self.mistake == "conditioning" else {})

    def module(self, sizes):
        inputs = sizes.state + sizes.command + (self.mistake == "forward")
        return Joined(nn.Linear(inputs, 1 if self.mistake == "output" else sizes.output))

    def loss(self, networks, batch):
        loss = super().loss(networks, batch)
        return loss[None] if self.mistake == "scalar" else sys.exit(0) if self.mistake == "exit" else loss

    def act(self, networks, step):
        return super().act(networks, step) * (np.nan if self.mistake == "nan" else 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("forward", r"in forward \(`return super\(\).forward.*cannot be multiplied"),
        ("output", r"must be sizes\.output"),
        ("scalar", "in loss.*must return a scalar"),
        ("exit", r"in loss.*sys\.exit"),
        ("nan", "in act.*NaN"),
        ("conditioning", "in conditioning.*'input'"),
    ],
)
def test_user_code_error_fails_its_job_and_names_its_line(mistake, message):
    failures, results = run_methods(Mistaken(mistake=mistake), udrl.BC())
    assert results.runs["status"].tolist() == ["done", "done", "failed", "failed"]
    assert re.match(rf"{re.escape(__file__)}, line \d+.*{message}", failures[0].reason), failures[0].reason


SCRIPT = """
from dataclasses import dataclass
import torch
import offline_udrl as udrl
from toys import SMALL_EVAL, SMALL_TRAIN, generate_dataset

class Net(torch.nn.Linear):
    def forward(self, state, command):
        return super().forward(state)

@dataclass(frozen=True, kw_only=True)
class Mine(udrl.BC):
    extra: int = 0

    def module(self, sizes):
        return Net(sizes.state + self.extra, sizes.output)

if __name__ == "__main__":
    settings = {"seeds": 1, "train": SMALL_TRAIN, "evaluation": SMALL_EVAL, "compute": udrl.Compute(workers=2)}
    udrl.compare(generate_dataset(), [Mine(), Mine(extra=1)], out="out", **settings)
"""


def test_script_class_error_is_located_and_its_policy_can_be_rescored():
    Path("script.py").write_text(SCRIPT)
    error = run_python("script.py").stderr
    assert "1 job failed" in error and "script.py, line 9, in forward (`return super().forward(state)`)" in error
    assert not run_udrl("evaluate", "out=out", "imports=[script]", "eval.seed=1", "compute.workers=1").returncode
    assert "acting" not in (table := Path("out/table.md").read_text()) and "extra 0, eval seed 1" in table
