"""What a method's class declares: its fields, and whether its updates may be replayed."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import pytest
import torch
from processes import run_python
from toys import IN_PROCESS, SMALL_EVAL, SMALL_TRAIN, generate_dataset, has_same_weights, run_methods

import offline_udrl as udrl
from offline_udrl.methods import value_based

if TYPE_CHECKING:
    from collections.abc import Sequence


def test_slots_and_default_factory_are_valid_fields():
    @dataclass(frozen=True, kw_only=True, slots=True)
    class Slotted(udrl.BC):
        learning_rate: float = 1e-3
        widths: list[int] = field(default_factory=lambda: [4])

    failures, results = run_methods(Slotted(), seeds=1)
    assert not failures and results.summary["n_seeds"].tolist() == [1]
    assert (Slotted().learning_rate, Slotted().widths) == (1e-3, [4])


@pytest.mark.parametrize("slots", [False, True])
def test_inherited_field_without_annotation_is_rejected(slots):
    @dataclass(frozen=True, kw_only=True, slots=slots)
    class Untyped(udrl.BC):
        learning_rate = 1e-3

    with pytest.raises(udrl.UserError, match=r"Untyped\.learning_rate would be ignored"):
        Untyped()


def test_quoted_annotation_may_name_a_type_that_is_not_imported():
    @dataclass(frozen=True, kw_only=True)
    class Quoted(udrl.BC):
        widths: "Sequence[int]" = (4,)

    assert Quoted(widths=(8,)).widths == (8,)


SCRIPT = """
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
import offline_udrl as udrl
from toys import run_methods

if TYPE_CHECKING:
    from collections.abc import Sequence

@dataclass(frozen=True, kw_only=True, slots=True)
class Deferred(udrl.BC):
    learning_rate: float = 1e-3
    widths: Sequence[int] = field(default_factory=lambda: (4,))

    def loss(self, networks, batch) -> Sequence:
        return super().loss(networks, batch) * len(self.widths)

failures, results = run_methods(Deferred(), compute=udrl.Compute(workers=2))
assert not failures and results.summary["n_seeds"].tolist() == [2], failures
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_script_with_deferred_annotations_trains_in_workers():
    Path("script.py").write_text(SCRIPT)
    process = run_python("script.py")
    assert process.returncode == 0, process.stderr


def test_subclass_inherits_replayable_only_with_fields_and_data_hooks():
    class LossMixin:
        def loss(self, networks, batch): ...

    @dataclass(frozen=True, kw_only=True, slots=True)
    class Weighted(udrl.UDRL):
        margin: float = 1.0

        def episode_weights(self, returns): ...

    class Fitted(Weighted):
        def fit(self, policy, data): ...

    class Declared(Fitted):
        replayable: ClassVar[bool] = True

    class Extended(Declared):
        def after_update(self, networks): ...

    class Mixed(LossMixin, udrl.BC): ...

    class Child(Fitted): ...

    assert Weighted.replayable and Declared.replayable
    assert not any(cls.replayable for cls in (Fitted, Extended, Mixed, Child, udrl.Method))


@dataclass(frozen=True, kw_only=True)
class LateGradientHook(udrl.BC):
    """Its hook changes nothing in the first updates, so no short trial can detect it."""

    def module(self, sizes):
        module, call_counts = udrl.MLP(sizes.state, 16, sizes.output), iter(range(10**6))
        module[0].weight.register_hook(lambda gradient: gradient * (next(call_counts) < 20))
        return module


@dataclass(frozen=True, kw_only=True)
class LateBuffer(udrl.BC):
    def module(self, sizes):
        module = udrl.MLP(sizes.state, 16, sizes.output)
        module.register_buffer("update_count", torch.zeros(()))
        return module

    def after_update(self, networks):
        networks.policy.update_count += 1

    def loss(self, networks, batch):
        return super().loss(networks, batch) * (networks.policy.update_count < 20)


@pytest.mark.parametrize("method", [LateGradientHook(), LateBuffer()], ids=lambda method: method.name)
def test_seed_of_an_undeclared_method_does_not_depend_on_other_seeds(method):
    train = udrl.Train(updates=40, precision="bf16")
    policies = [
        run_methods(method, seeds=count, train=train, out=f"out{count}")[1].policy(method.name) for count in (1, 2)
    ]
    assert has_same_weights(*(agent.policy for agent in policies))


@pytest.mark.usefixtures("empty_figure_files")
def test_forward_hook_that_fit_registers_runs_at_every_update():
    training_modes = []

    class Hooked(udrl.BC):
        def fit(self, policy, data):
            super().fit(policy, data)
            policy.networks.policy.register_forward_hook(lambda module, *_: training_modes.append(module.training))

    udrl.compare(generate_dataset(), Hooked(), seeds=1, train=SMALL_TRAIN, evaluation=SMALL_EVAL, compute=IN_PROCESS)
    assert sum(training_modes) == SMALL_TRAIN.updates


def test_freeze_parameters_leaves_frozen_parameters_frozen():
    layer = torch.nn.Linear(1, 1)
    layer.bias.requires_grad = False
    with value_based.freeze_parameters(layer):
        assert not layer.weight.requires_grad
    assert layer.weight.requires_grad and not layer.bias.requires_grad
