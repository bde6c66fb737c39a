"""Stages, named metrics, separate optimisers, and the methods that are built on them."""

import dataclasses
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch
from toys import (
    IN_PROCESS,
    SMALL_EVAL,
    create_agent,
    evaluate_returns,
    generate_dataset,
    get_modification_times,
    has_same_weights,
    parametrize_action_type,
    run_methods,
    train_method,
)

import offline_udrl as udrl
from offline_udrl.training.loop import Trainer

EXAMPLES = Path(__file__).parents[2] / "examples" / "own_method"
TRAIN = udrl.Train(updates=150, hidden=(16,), batch_size=32, precision="fp32")


@pytest.fixture
def two_stage(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("two_stage").TwoStage


def test_two_stage_example_learns_takes_no_command_and_exports(two_stage):
    _, results = run_methods(two_stage(), seeds=1, train=dataclasses.replace(TRAIN, updates=400))
    assert results.summary["mean_return"][0] == 10 and results.episodes["commanded_return"].isna().all()
    session = onnxruntime.InferenceSession(udrl.export("out", compute=IN_PROCESS)[0])
    assert session.run(None, {"observation": np.float32([[-1], [1]])})[0].tolist() == [-1, 0]


@pytest.mark.parametrize("killed_method", ["return_predictor", "two_stage"])
def test_run_resumes_exactly_after_a_kill_in_either_stage(two_stage, killed_method):
    def interrupt(point):
        if point["method"] == killed_method and point["update"] == 100:
            raise KeyboardInterrupt

    points, compute = [], udrl.Compute(workers=1, checkpoint_seconds=1e-9)
    with pytest.raises(KeyboardInterrupt):
        run_methods(two_stage(), seeds=1, train=TRAIN, compute=dataclasses.replace(compute, on_metrics=interrupt))
    (resume_path,) = Path("out").rglob("resume.pt")
    assert resume_path.parts[-3].startswith(killed_method)
    resumed = run_methods(
        two_stage(), seeds=1, train=TRAIN, compute=dataclasses.replace(compute, on_metrics=points.append)
    )[1]
    uninterrupted = run_methods(two_stage(), seeds=1, train=TRAIN, out="uninterrupted")[1]
    assert has_same_weights(resumed.policy("two_stage").policy, uninterrupted.policy("two_stage").policy)
    assert any(point["method"] == "return_predictor" for point in points) == (killed_method == "return_predictor")


def test_seed_with_stages_is_the_same_alone_among_five_and_in_memory():
    method, data, train = udrl.UDRLQ(), generate_dataset(discrete=False), dataclasses.replace(TRAIN, updates=20)
    among_five = run_methods(
        method, data=data, seeds=5, train=train, evaluation=dataclasses.replace(SMALL_EVAL, sweep=False)
    )[1]
    alone = run_methods(
        method, data=data, seeds=[3], train=train, evaluation=dataclasses.replace(SMALL_EVAL, sweep=False), out="a"
    )[1]
    list((trainer := Trainer(method, data, train, [3])).run())
    assert has_same_weights(among_five.policy("udrl_q", 3).policy, alone.policy("udrl_q", 3).policy)
    assert has_same_weights(trainer.copy_policy(), alone.policy("udrl_q", 3).policy)


def test_stage_is_frozen_and_is_reused_until_its_own_settings_change(two_stage):
    run_methods(two_stage(), seeds=1)
    stage_files = get_modification_times("out/stages/runs/*/*/seed-*/policy.pt")
    _, results = run_methods(two_stage(learning_rate=1e-3), seeds=1)
    assert get_modification_times("out/stages/runs/*/*/seed-*/policy.pt") == stage_files and len(results.summary) == 2
    stored = torch.load(*stage_files, weights_only=True)["weights"]
    for name in results.summary["method"]:
        weights = results.policy(name).policy.stages["predictor"].state_dict()
        assert all(weights[key].equal(stored[key]) for key in stored)
    run_methods(two_stage(expectile=0.9), seeds=1)
    assert len(get_modification_times("out/stages/runs/*/*/seed-*/policy.pt")) == 2


@dataclass(frozen=True, kw_only=True)
class Annealed(udrl.BC):
    replayable: ClassVar[bool] = True

    def loss(self, networks, batch):
        return {"loss": super().loss(networks, batch) * (1 - networks.progress), "progress": networks.progress}


@pytest.mark.parametrize("workers", [1, 2])
def test_metrics_reach_the_records_and_a_callback_in_this_process(workers):
    points = []
    run_methods(Annealed(), train=TRAIN, compute=udrl.Compute(workers=workers, on_metrics=points.append))
    expected = [(seed, update, pytest.approx(update / 150, rel=1e-3)) for seed in (0, 1) for update in (50, 100, 150)]
    assert sorted((point["seed"], point["update"], point["progress"]) for point in points) == expected
    metrics = udrl.load_results("out").metrics
    assert list(metrics[["seed", "update", "value"]].itertuples(index=False, name=None)) == expected


def test_progress_changes_in_replayed_updates():
    class Eager(Annealed):
        replayable = False

    replayed, eager = (train_method(cls(), generate_dataset(), updates=30) for cls in (Annealed, Eager))
    assert replayed.runner.replay_count > 20 and eager.runner.replay_count == 0
    for first, second in zip(*(trainer.copy_policy().parameters() for trainer in (replayed, eager)), strict=True):
        assert torch.allclose(first, second, atol=1e-5)


@dataclass(frozen=True, kw_only=True)
class Adversaries(udrl.BC):
    """The two losses cancel, so their sum would move nothing."""

    def other_networks(self, sizes, policy):
        return {name: torch.nn.ParameterList([torch.ones(())]) for name in ("first", "second")}

    def optimiser(self, networks):
        rates = {"first": 0.1, "second": 0.01}
        return {name: torch.optim.SGD(networks[name].parameters(), rate, momentum=0.5) for name, rate in rates.items()}

    def schedule(self, network, progress):
        return 1

    def cycle(self):
        return 2

    def loss(self, networks, batch):
        product = networks["first"][0] * networks["second"][0]
        return {"first_loss": product} | ({"second_loss": -product} if networks.phase else {})


def test_each_optimiser_minimises_its_own_loss_and_resumes():
    first, second, first_momentum, second_momentum = 1.0, 1.0, 0.0, 0.0
    for update in range(60):
        first_momentum = 0.5 * first_momentum + second
        if update % 2:
            second_momentum = 0.5 * second_momentum - first
            second -= 0.01 * second_momentum
        first -= 0.1 * first_momentum
    train = dataclasses.replace(TRAIN, updates=60)
    next((interrupted := Trainer(Adversaries(), generate_dataset(), train, [0])).run())
    list((trainer := Trainer(Adversaries(), generate_dataset(), train, [0], states=[interrupted.get_state()])).run())
    networks = trainer.learners[0].networks
    assert [networks[name][0].item() for name in ("first", "second")] == pytest.approx([first, second], rel=1e-4)


def test_dict_with_no_entry_named_loss_is_a_clear_error():
    class Misnamed(udrl.BC):
        def loss(self, networks, batch):
            return {"error": super().loss(networks, batch)}

    (failure,), _ = run_methods(Misnamed(), seeds=1)
    assert "must be named 'loss'" in failure.reason


def test_method_chooses_its_default_command():
    class Modest(udrl.UDRL):
        def choose_default_return(self, data):
            return np.median(data.returns)

    episodes = run_methods(Modest(), seeds=1)[1].episodes
    assert set(episodes.query("role == 'headline'")["commanded_return"]) == {np.median(generate_dataset().returns)}


@parametrize_action_type
def test_chunking_example_reads_the_state_once_for_each_chunk(discrete, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    agent = create_agent(
        train_method(
            importlib.import_module("chunking").Chunking(chunk=3), generate_dataset(discrete=discrete), updates=200
        )
    )
    episodes = []
    for cues in ([1, 1, 1, 1], [1, -1, -1, -1]):
        agent.reset()
        episodes.append([np.ravel(agent.act(np.array([cue]), 1.0))[0] for cue in cues])
    assert episodes[0][:3] == episodes[1][:3] and episodes[0][3] > -0.5 > episodes[1][3]


@parametrize_action_type
def test_early_stop_is_rwr_until_the_return_is_reached(discrete):
    data = generate_dataset(discrete=discrete)
    control, rwr = (create_agent(train_method(method, data)) for method in (udrl.EarlyStop(), udrl.RWR()))
    assert evaluate_returns(control, data, sweep=False).tolist() == evaluate_returns(rwr, data, sweep=False).tolist()
    control.reset(desired_return=2)
    actions = [control.act(np.ones(1), 1.0) for _ in range(4)]
    assert np.array_equal(actions[1], rwr.act(np.ones(1))) and np.allclose(
        actions[2:], -1 if discrete else 0, atol=1e-6
    )


def test_rebrac_loss_is_its_papers_formula():
    method = udrl.ReBRAC(width=8, layers=2, noise=0, actor_bc_weight=0.3, critic_bc_weight=0.7)
    data = generate_dataset(discrete=False)
    trainer = train_method(method, data, updates=5)
    networks, rows = trainer.learners[0].networks, np.arange(9)
    examples = method.examples(data, rows, trainer.learners[0].policy, np.random.default_rng(0))
    batch, networks.phase = {name: torch.as_tensor(array).float() for name, array in examples.items()}, 1
    states, actions, next_states = batch["states"], batch["actions"], batch["next_states"]
    logged_next = torch.as_tensor(data.used_actions.encode(data.actions[rows + 1]))
    next_actions, policy_actions = networks["policy_target"](next_states).tanh(), networks.policy(states).tanh()
    future = networks["target"](next_states, next_actions).amin(0) - 0.7 * (next_actions - logged_next)[:, 0] ** 2
    critic_loss = sum(
        (q - batch["rewards"] - 0.99 * future).square().mean() for q in networks["critics"](states, actions)
    )
    values = networks["critics"](states, policy_actions).amin(0)
    actor_loss = 0.3 * (policy_actions - actions).square().mean() - values.mean() / values.abs().mean()
    assert method.loss(networks, batch)["loss"].item() == pytest.approx((critic_loss + actor_loss).item(), rel=1e-5)


def test_udrl_q_leaves_the_logged_actions_only_when_commanded_past_the_data():
    """The reward is the action, and every logged action lies in [-0.3, 0.3]."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-0.3, 0.3, (2000, 1))
    actions[:40] = np.linspace(-1, 1, 40)[:, None]  # these only set the bounds
    columns = {"obs": rng.normal(size=(2000, 1)), "actions": actions, "rewards": actions[:, 0]}
    data = udrl.load_dataset(columns | {"terminals": np.arange(2000) % 40 == 39})
    means = {}
    for q_weight in (0, 4):
        agent = create_agent(train_method(udrl.UDRLQ(q_weight=q_weight), data, updates=400))
        for command in (0.0, None):
            agent.reset(desired_return=command)
            means[q_weight, command] = np.mean([agent.act(np.array([x]), 0) for x in (-1, 0, 1)])
    assert means[4, None] > means[0, None] + 0.1 and abs(means[4, 0.0]) < 0.05
