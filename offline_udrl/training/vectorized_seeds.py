"""Train several seeds of a replayable method as one, which spreads the fixed cost of each CPU operation over them.

vmap runs the method's loss on every seed's batch at once, so no value can leak between seeds. A CPU's batched kernels
may round differently from its plain ones, so `vectorize_seeds` compares the two before it uses them.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offline_udrl.methods.base import Batch
from offline_udrl.training import precision
from offline_udrl.training.batches import PROGRESS
from offline_udrl.training.learner import Learner, LearningRates, apply_gradients

SIMD_WIDTH = 16  # fused Adam rounds differently in the part of a tensor that does not fill a vector register


class VectorizationError(Exception):
    """The seeds have to train one at a time."""


class _StackedLinear(nn.Module):
    """One linear layer of every seed, for use under vmap. Each seed's parameters become views of its tensors."""

    def __init__(self, layers: Sequence[nn.Linear], is_output: bool) -> None:
        super().__init__()
        self.is_output, requires_grad = is_output, layers[0].weight.requires_grad
        self.weights = nn.Parameter(torch.stack([layer.weight.data.T for layer in layers]).contiguous(), requires_grad)
        self.biases = nn.Parameter(torch.stack([layer.bias.data[None] for layer in layers]), requires_grad)
        for index, layer in enumerate(layers):
            layer.weight.data = _select_seed(self.weights.data, index, layer.weight)
            layer.bias.data = _select_seed(self.biases.data, index, layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.offline_udrl.stacked_linear(x, self.weights, self.biases, self.is_output)


# This operator exists only under vmap, whose own rule for a linear layer is a slower product and sum that rounds twice.
torch.library.define(
    "offline_udrl::stacked_linear", "(Tensor x, Tensor weights, Tensor biases, bool is_output) -> Tensor"
)


@torch.library.register_vmap("offline_udrl::stacked_linear")
def _apply_stacked_linear(
    info: Any, in_dims: Sequence[int], x: Tensor, weights: Tensor, biases: Tensor, is_output: bool
) -> tuple[Tensor, int]:
    """Return each seed's rows of `x` through its own layer, and the axis of the seeds."""
    rows = x.movedim(in_dims[0], 0)
    return precision.multiply_unrounded(rows, weights, biases) if is_output else torch.baddbmm(biases, rows, weights), 0


def _select_seed(stacked: Tensor, index: int, parameter: Tensor) -> Tensor:
    """Return the slice of `stacked` for seed `index`, as a view with the shape of `parameter`."""
    return stacked[index].T if parameter.ndim == 2 else stacked[index, 0]


class VectorizedSeeds:
    """Takes over the parameters, buffers and optimiser states of `learners`, which keep views of the first two."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self.learners, first = learners, learners[0]
        if type(first.optimiser) not in (torch.optim.Adam, torch.optim.AdamW) or first.method.gradient_norm:
            raise VectorizationError("only Adam without gradient clipping is known to be elementwise")
        self._template = copy.copy(first)
        self._template.networks = copy.deepcopy(first.networks)
        output_layers = precision.find_output_layers(first.networks) if first.bf16 else set()
        stacked: dict[Tensor, tuple[Tensor, list[Tensor]]] = {}  # by the first seed's parameter
        for name, first_layer in first.networks.named_modules():
            if type(first_layer) is nn.Linear:
                layers: list[Any] = [learner.networks.get_submodule(name) for learner in learners]
                stacked_layer = _StackedLinear(layers, first_layer in output_layers)
                self._template.networks.set_submodule(name, stacked_layer)
                stacked[first_layer.weight] = stacked_layer.weights, [layer.weight for layer in layers]
                stacked[first_layer.bias] = stacked_layer.biases, [layer.bias for layer in layers]
        if any(parameter not in stacked for parameter in first.networks.parameters()):
            raise VectorizationError("only the parameters of nn.Linear are stacked")
        self._buffers = self._stack_buffers()

        # Each stacked tensor is stepped whole, unless a seed's slice would straddle a vector register.
        self._trained = [stacked[parameter] for group in first.optimiser.param_groups for parameter in group["params"]]
        self._segments = {
            tensor: [tensor] if parameters[0].numel() % SIMD_WIDTH == 0 else list(tensor.detach().split(1))
            for tensor, parameters in self._trained
        }
        groups = [
            group | {"params": [segment for key in group["params"] for segment in self._segments[stacked[key][0]]]}
            for group in first.optimiser.param_groups
        ]
        self._optimiser = torch.optim.Adam(groups)  # each group has all of its own settings, AdamW's among them
        self._import_optimiser_states()

    def _stack_buffers(self) -> list[tuple[nn.Module, str, Tensor]]:
        """Return each buffer's module in the template, its name there, and a tensor of all the seeds' values."""
        entries = []
        for path, _ in self.learners[0].networks.named_buffers():
            buffers = [learner.networks.get_buffer(path) for learner in self.learners]
            stacked = torch.stack(buffers)
            for buffer, view in zip(buffers, stacked, strict=True):
                buffer.data = view
            module_path, _, name = path.rpartition(".")
            entries.append((self._template.networks.get_submodule(module_path), name, stacked))
        return entries

    def update(self, phase: int, batch: Batch, learning_rates: LearningRates) -> Tensor:
        """As `Learner.update`, where each tensor of `batch` and the returned loss have a leading axis of seeds."""
        first, self._template.networks.phase = self.learners[0], phase
        with first.autocast:
            losses = torch.func.vmap(self._compute_loss)(batch, [stacked for _, _, stacked in self._buffers])
        gradients = torch.autograd.grad(losses, list(self._segments), torch.ones_like(losses), allow_unused=True)
        for segments, gradient in zip(self._segments.values(), gradients, strict=True):
            if gradient is not None:
                for segment, part in zip(segments, gradient.contiguous().chunk(len(segments)), strict=True):
                    segment.grad = part
        apply_gradients(self._optimiser, first.method, learning_rates)
        for learner in self.learners:
            learner.networks.progress = batch[PROGRESS][0]
            learner.run_after_update(phase)
        return losses.detach()

    def _compute_loss(self, batch: Batch, buffers: Sequence[Tensor]) -> Tensor:
        """Return one seed's loss. vmap calls this with that seed's part of `batch` and of the stacked `buffers`."""
        for (module, name, _), buffer in zip(self._buffers, buffers, strict=True):
            setattr(module, name, buffer)
        return self._template.compute_losses(batch)["loss"]

    def _import_optimiser_states(self) -> None:
        """Copy the Adam moments of learners that were resumed."""
        for tensor, parameters in self._trained:
            segments = self._segments[tensor]
            states = [learner.optimiser.state[key] for learner, key in zip(self.learners, parameters, strict=True)]
            for key in states[0]:
                values = [state[key] for state in states]
                if key != "step":
                    values = list(torch.stack([torch.atleast_2d(value.t()) for value in values]).chunk(len(segments)))
                for segment, value in zip(segments, values, strict=False):
                    self._optimiser.state[segment][key] = value.clone(memory_format=torch.contiguous_format)

    def export_optimiser_states(self) -> None:
        """Give each learner's optimiser a copy of its Adam moments."""
        for tensor, parameters in self._trained:
            states = [self._optimiser.state[segment] for segment in self._segments[tensor]]
            for key, first_value in states[0].items():
                values = first_value if key == "step" else torch.cat([state[key] for state in states])
                for index, (learner, parameter) in enumerate(zip(self.learners, parameters, strict=True)):
                    value = values if key == "step" else _select_seed(values, index, parameter)
                    learner.optimiser.state[parameter][key] = value.clone(memory_format=torch.contiguous_format)


def vectorize_seeds(learners: Sequence[Learner], batches: Sequence[Batch]) -> VectorizedSeeds:
    """Vectorize `learners`, after checking on copies that this CPU's batched kernels round as its plain ones do.

    Args:
        learners: One for each seed, of a method that declares `replayable`.
        batches: Whole cycles of batches for the check, each with a leading axis of seeds.

    Raises:
        VectorizationError: If vmap does not support the loss, or if any bit differs.
    """
    batched, separate = copy.deepcopy(learners), copy.deepcopy(learners)
    cycle, learning_rates = learners[0].method.cycle(), learners[0].compute_learning_rates(None)
    try:
        trial = VectorizedSeeds(batched)
        for update_index, batch in enumerate(batches):
            trial.update(update_index % cycle, batch, learning_rates)
        trial.export_optimiser_states()
    except Exception as error:  # vmap refuses random numbers, for example
        raise VectorizationError(str(error).partition("\n")[0]) from error
    for index, learner in enumerate(separate):
        for update_index, batch in enumerate(batches):
            seed_batch = {name: tensor[index] for name, tensor in batch.items()}
            learner.update(update_index % cycle, seed_batch, learning_rates)
        if not all(map(torch.equal, _list_tensors(batched[index]), _list_tensors(learner))):
            raise VectorizationError("this CPU's batched kernels round differently")
    return VectorizedSeeds(learners)


def _list_tensors(learner: Learner) -> list[Tensor]:
    states = [learner.optimiser.state[parameter] for parameter in learner.networks.parameters()]
    return [*learner.networks.state_dict().values(), *(state[key] for state in states for key in sorted(state))]
