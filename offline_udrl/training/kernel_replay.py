"""Record the CPU kernels of one update, and call only those kernels in later updates.

Modules, autocast, vmap and autograd make the same dispatch decisions at every update, and for small networks that takes
as long as much of the arithmetic. A recording is to a CPU what a CUDA graph is to a GPU. Its kernels write into the
tensors that they first allocated, so a view costs nothing and no memory is allocated.

This is the only module that uses torch's private interfaces. If a version of torch lacks one, updates run as written.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offline_udrl.methods.base import Batch
from offline_udrl.training.learner import LearningRates, UpdateFunction

try:
    from torch._C import _AutoDispatchBelowADInplaceOrView
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only

    IS_SUPPORTED = all(hasattr(torch.ops.aten.add.Tensor, name) for name in ("_op", "_schema"))
except ImportError:
    TorchDispatchMode, IS_SUPPORTED = object, False  # type: ignore[assignment,misc]

MAX_BYTES = 2**26  # a recording keeps every intermediate tensor, and gains nothing once those outgrow the CPU's cache
aten = torch.ops.aten
_VALUE_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# A ReLU and its gradient need only signs. Torch widens each bf16 to fp32 and back, but takes an int16 as it is.
_SIGN_ONLY_OPERATORS = {aten.relu_.default, aten.threshold_backward.default}


class KernelReplay:
    """An `UpdateFunction` that replays the kernels of `update`, with one recording for each phase.

    It calls `update` itself if that reads a tensor's value, exceeds `MAX_BYTES`, or gets a batch of another shape.

    Attributes:
        replay_count: The number of updates that were replayed.
    """

    def __init__(self, update: UpdateFunction) -> None:
        self.replay_count = 0
        self._update, self._is_enabled = update, IS_SUPPORTED
        self._recordings: dict[int, _Recording | None] = {}

    def __call__(self, phase: int, batch: Batch, learning_rates: LearningRates) -> Tensor:
        if not self._is_enabled or phase not in self._recordings:  # a first update also creates the optimiser's state
            self._recordings[phase] = None
            return self._update(phase, batch, learning_rates)
        if (recording := self._recordings[phase]) is None:
            with (recording := _Recording(batch, learning_rates)):
                recording.loss = self._update(phase, recording.batch, recording.learning_rates)
            self._is_enabled = recording.is_replayable
            self._recordings = self._recordings | {phase: recording} if recording.is_replayable else {}
        elif _get_shapes(batch) != _get_shapes(recording.batch):  # `examples` may pad each block to another length
            return self._update(phase, batch, learning_rates)
        else:
            recording.replay(batch, learning_rates)
            self.replay_count += 1
        return recording.loss


def _get_shapes(batch: Batch) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in batch.items()}


class _Recording(TorchDispatchMode):
    loss: Tensor

    def __init__(self, batch: Batch, learning_rates: LearningRates) -> None:
        super().__init__()
        self.batch = {name: tensor.clone() for name, tensor in batch.items()}
        self.learning_rates = torch.tensor(learning_rates, dtype=torch.float64)
        self.kernels: list[Callable[[], Any]] = []
        self.is_replayable, self._byte_count = True, 0

    def replay(self, batch: Batch, learning_rates: LearningRates) -> None:
        self.learning_rates.numpy()[:] = learning_rates
        with _AutoDispatchBelowADInplaceOrView():
            for name, tensor in batch.items():
                self.batch[name].copy_(tensor)
            for kernel in self.kernels:
                kernel()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # An update that reads a value, as `.item()` does, might take another branch the next time.
        self.is_replayable &= not _VALUE_DEPENDENT_TAGS & set(op.tags) and self._byte_count < MAX_BYTES
        is_view = op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags
        if is_view or not self.is_replayable:
            return result
        # Aliases keep the shapes that the tensors have now.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, tree_leaves(result)))
        if not op._schema.is_mutable:
            self._byte_count += sum(output.nbytes for output in outputs if output is not None)
        if op in _SIGN_ONLY_OPERATORS and outputs[0].dtype == torch.bfloat16 and not any(args[2:]):
            args, outputs = tree_map_only(Tensor, lambda tensor: tensor.view(torch.int16), (args, outputs))
        if op._schema.is_mutable:
            self.kernels.append(functools.partial(op._op, *args, **kwargs))
        elif op in (aten._to_copy.default, aten.clone.default):
            self.kernels.append(functools.partial(outputs[0].copy_, args[0]))
        elif out_variant := _find_out_variant(op):
            output_names = [argument.name for argument in out_variant._schema.arguments if argument.is_out]
            kwargs |= dict(zip(output_names, outputs, strict=True))
            self.kernels.append(functools.partial(out_variant._op, *args, **kwargs))
        else:
            self.kernels.append(functools.partial(_compute_and_copy, op, args, kwargs, outputs))
        return result


@functools.cache
def _find_out_variant(op: Any) -> Any:
    """Return the overload of `op` that writes into given tensors, or None if torch has none."""

    def list_inputs(overload: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments if not argument.is_out]

    for name in op.overloadpacket.overloads():
        overload = getattr(op.overloadpacket, name)
        is_native = torch.Tag.generated not in overload.tags
        if overload._schema.is_mutable and is_native and list_inputs(overload) == list_inputs(op):
            return overload
    return None


def _compute_and_copy(op: Any, args: Any, kwargs: Any, outputs: list[Any]) -> None:
    results = op(*args, **kwargs)
    for output, result in zip(outputs, (results,) if isinstance(results, Tensor) else results, strict=True):
        if output is not None:
            output.copy_(result)
