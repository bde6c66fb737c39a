"""Kernel replay, vectorized seeds and oneDNN products must not change any result."""

import copy
import runpy
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from torch import nn
from toys import generate_dataset, has_same_weights, parametrize_action_type, train_method

import offline_udrl as udrl
from offline_udrl.training import kernel_replay
from offline_udrl.training.loop import Trainer
from offline_udrl.training.precision import configure_arithmetic
from offline_udrl.training.vectorized_seeds import VectorizationError


def replay_batches(step, batches):
    """Return how often Python ran `step`, and the result of each update."""
    calls = []

    def update(phase, batch, rates):
        calls.append(phase)
        return step(batch["x"], rates)

    replay = kernel_replay.KernelReplay(update)
    results = [replay(0, {"x": x}, [index]).clone() for index, x in enumerate(batches)]
    return len(calls), results


@pytest.mark.parametrize(
    ("step", "expected_call_count"),
    [
        (lambda x, rates: (x.T.contiguous().exp() * rates[0]).sum(0), 2),
        (lambda x, rates: x.clone().mul_(2).unsqueeze_(0).max(1).values, 2),
        (lambda x, rates: x if x.sum() > 0 else -x, 8),
        (lambda x, rates: x[x > 0].sum(), 8),
    ],
    ids=["rates", "in place", "a branch on a value", "a shape from values"],
)
def test_replay_equals_the_code_and_skips_value_dependent_updates(step, expected_call_count):
    batches = torch.randn(8, 3, 4, generator=torch.Generator().manual_seed(0))
    call_count, results = replay_batches(step, batches)
    assert call_count == expected_call_count
    assert all(results[index].equal(step(x, [index])) for index, x in enumerate(batches))


def test_batch_of_another_shape_is_not_replayed():
    batches = [torch.ones(size) for size in (3, 3, 3, 1, 5, 3)]
    assert replay_batches(lambda x, rates: x.sum(), batches) == (4, [3, 3, 3, 1, 5, 3])


def test_update_above_max_bytes_is_not_replayed(monkeypatch):
    monkeypatch.setattr(kernel_replay, "MAX_BYTES", 1000)
    assert replay_batches(lambda x, rates: x.exp().sum(), torch.zeros(5, 300))[0] == 5


def test_update_runs_as_written_if_torch_lacks_a_private_interface(monkeypatch):
    monkeypatch.delattr(torch.utils._python_dispatch, "TorchDispatchMode")
    fallback = runpy.run_path(kernel_replay.__file__)["KernelReplay"](lambda phase, batch, rates: batch["x"].sum())
    assert [fallback(0, {"x": torch.full((3,), value)}, []) for value in range(4)] == [0, 3, 6, 9]
    assert fallback.replay_count == 0


def test_undeclared_module_is_called_at_every_update():
    calls = []

    class Counting(nn.Linear):
        def forward(self, state, command):
            calls.append(self.training)
            return super().forward(state)

    @dataclass(frozen=True, kw_only=True)
    class CountingBC(udrl.BC):
        def module(self, sizes):
            return Counting(sizes.state, sizes.output)

    train_method(CountingBC(), generate_dataset(), updates=60)
    assert sum(calls) == 60


@pytest.mark.parametrize("shape", [(256, 256, 256), (256, 17, 256), (256, 256, 6), (1024, 512, 1024)])
def test_configured_products_keep_fp32_precision(shape):
    rows, inner, columns = shape
    a, b = torch.randn(2, rows, inner), torch.randn(2, inner, columns)
    before, exact = torch.backends.mkldnn.matmul.fp32_precision, a.double() @ b.double()
    with configure_arithmetic():
        errors = [(a @ b - exact).abs().max(), (a[0] @ b[0] - exact[0]).abs().max()]
    assert max(errors) < 1e-3  # operands in bf16 give 0.05 or more
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def create_vectorized_trainer(*arguments, **options):
    """Skip only where this CPU's kernels are the obstacle. Any other reason is a regression."""
    try:
        return Trainer(*arguments, **options)
    except VectorizationError as error:
        if "round differently" in str(error):
            pytest.skip(str(error))
        raise


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "method", [udrl.BC(), udrl.UDRL(), udrl.GuardedUDRL(), udrl.IQL(), udrl.TD3BC()], ids=lambda method: method.name
)
@parametrize_action_type
def test_vectorized_seed_trains_and_resumes_exactly_as_it_does_alone(method, discrete, precision):
    data, train = generate_dataset(discrete=discrete), udrl.Train(updates=58, hidden=(32, 32), precision=precision)
    vectorized, alone = create_vectorized_trainer(method, data, train, [0, 2, 5]), Trainer(method, data, train, [2])
    next(alone.run()), next(vectorized.run())
    resumed = [
        Trainer(method, data, train, [2], states=[copy.deepcopy(vectorized.get_state(1))]),
        Trainer(method, data, train, [2, 5], states=copy.deepcopy([alone.get_state(), vectorized.get_state(2)])),
    ]
    for trainer in (alone, vectorized, *resumed):
        list(trainer.run())
    assert vectorized.runner.vectorized and vectorized.runner.replay_count == 58 - 2 * method.cycle()
    for trainer, index in ((vectorized, 1), (resumed[0], 0), (resumed[1], 0)):
        assert has_same_weights(alone.copy_policy(), trainer.copy_policy(index))
        assert alone.curves[0] == trainer.curves[index]


def test_declared_method_is_vectorized_with_the_buffers_that_it_updates():
    class Scaled(udrl.MLP):
        def __init__(self, sizes):
            super().__init__(sizes.state, 32, sizes.output)
            self.register_buffer("scale", torch.rand(()))

        def forward(self, state, command):
            return super().forward(state) * self.scale

    class Annealed(udrl.BC):
        replayable: ClassVar[bool] = True

        def module(self, sizes):
            return Scaled(sizes)

        def after_update(self, networks):
            networks.policy.scale.mul_(1.05)

    data, train = generate_dataset(), udrl.Train(updates=30, precision="bf16")
    trainers = [create_vectorized_trainer(Annealed(), data, train, seeds) for seeds in ([0, 1], [1])]
    assert [list(trainer.run()) for trainer in trainers] == [[30], [30]] and trainers[0].runner.replay_count == 28
    assert has_same_weights(trainers[0].copy_policy(1), trainers[1].copy_policy())
