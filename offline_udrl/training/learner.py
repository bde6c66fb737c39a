"""One seed's networks and optimiser, and one gradient step."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from offline_udrl.methods.base import Batch, Method
from offline_udrl.policies.policy import Networks, Policy
from offline_udrl.training import precision
from offline_udrl.training.batches import PROGRESS
from offline_udrl.training.optimiser_set import OptimiserSet

LearningRates = Sequence[float] | Tensor  # one for each parameter group
UpdateFunction = Callable[[int, Batch, LearningRates], Tensor]  # the signature of `Learner.update`


class Learner:
    """The training state of one seed.

    Args:
        method: Supplies the loss, the optimiser and the networks that only training needs.
        policy: The policy to train. Its networks are moved to `device`.
        device: Where the updates run.
        bf16: Whether the loss is computed under bf16 autocast.
        frames: The dataset's image frames, if it has any.
    """

    def __init__(
        self, method: Method, policy: Policy, device: torch.device, bf16: bool, frames: Sequence[np.ndarray] = ()
    ) -> None:
        self.method, self.policy, self.device, self.bf16, self.frames = method, policy, device, bf16, frames
        self.is_replayable = method.replayable and not frames  # frames are looked up in NumPy at each update
        other_networks = {} if policy.design.is_stage else method.other_networks(policy.sizes, policy.networks.policy)
        self.networks = Networks({**policy.networks, **other_networks}).to(device)
        if self.is_replayable:
            _transpose_weight_storage(self.networks)
        if bf16:
            precision.keep_outputs_in_fp32(self.networks)
        self.autocast = precision.autocast(device, bf16)
        optimiser = method.optimiser(self.networks)
        self.optimiser: Any = OptimiserSet(optimiser) if isinstance(optimiser, dict) else optimiser
        for group in self.optimiser.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the method's scalars on `batch` by name, after replacing frame indices with image features."""
        batch = dict(batch)
        self.networks.progress = batch.pop(PROGRESS)
        if self.frames and (vision := self.policy.vision):
            state_names = [name for name in batch if name.endswith("states")]
            batch |= {name: vision.encode_stored_frames(batch[name], self.frames) for name in state_names}
        result = self.method.loss(self.networks, batch)
        losses = result if isinstance(result, dict) else {"loss": result}
        for name, value in losses.items():
            if not isinstance(value, Tensor) or value.ndim:
                actual = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                entry = f" as {name!r}" * isinstance(result, dict)
                raise ValueError(
                    f"`loss` returned {actual}{entry}. It must return a scalar tensor, such as `losses.mean()`."
                )
        if isinstance(self.optimiser, OptimiserSet):
            return losses | {"loss": torch.stack(list(self.optimiser.select_losses(losses).values())).sum()}
        if "loss" not in losses:
            raise ValueError(f"`loss` returned the entries {list(losses)}. The one to minimise must be named 'loss'.")
        return losses

    def compute_learning_rates(self, progress: float | None) -> list[float]:
        """Return each parameter group's learning rate at `progress` in [0, 1], or its initial rate for None."""
        return [
            group["initial_lr"]
            * (1 if progress is None else self.method.schedule(group.get("name", "policy"), progress))
            for group in self.optimiser.param_groups
        ]

    def update(self, phase: int, batch: Batch, learning_rates: LearningRates) -> Tensor:
        """Take one gradient step on `batch`, as update number `phase` of the method's cycle, and return the loss."""
        self.networks.phase = phase
        with self.autocast:
            losses = self.compute_losses(batch)
        if isinstance(self.optimiser, OptimiserSet):
            self.optimiser.compute_gradients(losses)
        else:
            losses["loss"].backward()
        if self.method.gradient_norm:
            torch.nn.utils.clip_grad_norm_(self.networks.parameters(), self.method.gradient_norm)
        apply_gradients(self.optimiser, self.method, learning_rates)
        self.run_after_update(phase)
        return losses["loss"].detach()

    def run_after_update(self, phase: int) -> None:
        """Call the method's `after_update` hook without recording gradients."""
        if type(self.method).after_update is not Method.after_update:
            self.networks.phase = phase
            with torch.no_grad():
                self.method.after_update(self.networks)

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": self.policy.state_dict(),
            "networks": self.networks.state_dict(),
            "optimiser": self.optimiser.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])
        self.networks.load_state_dict(state["networks"])
        self.optimiser.load_state_dict(state["optimiser"])
        for parameter, moments in self.optimiser.state.items():  # fused Adam needs them with the parameter's strides
            for key, value in moments.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    moments[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _transpose_weight_storage(networks: Networks) -> None:
    """Store linear weights as (inputs, outputs), so that an fp32 product rounds as it does in `VectorizedSeeds`."""
    for layer in networks.modules():
        if type(layer) is torch.nn.Linear:
            layer.weight.data = layer.weight.data.T.contiguous().T


def apply_gradients(optimiser: torch.optim.Optimizer, method: Method, learning_rates: LearningRates) -> None:
    """Step `optimiser` at `learning_rates`, and clear the gradients."""
    groups = optimiser.param_groups
    group_parameters = [[tensor for tensor in group["params"] if tensor.grad is not None] for group in groups]
    has_state = all(map(optimiser.state.get, itertools.chain(*group_parameters)))
    if has_state and type(method).optimiser is Method.optimiser:
        # Once AdamW has created its state, its functional form is quicker, and takes a learning rate as a tensor.
        for group, parameters, learning_rate in zip(groups, group_parameters, learning_rates, strict=True):
            means, squares, step_counts = (
                [optimiser.state[parameter][key] for parameter in parameters]
                for key in ("exp_avg", "exp_avg_sq", "step")
            )
            gradients = [parameter.grad for parameter in parameters]
            options = {key: group[key] for key in ("weight_decay", "eps", "fused", "amsgrad", "maximize")}
            options["beta1"], options["beta2"] = group["betas"]
            with torch.no_grad():
                adamw(parameters, gradients, means, squares, [], step_counts, lr=learning_rate, **options)
    else:
        for group, learning_rate in zip(groups, learning_rates, strict=True):
            group["lr"] = float(learning_rate)
        optimiser.step()
    for parameter in itertools.chain(*group_parameters):  # `zero_grad` takes ten times as long
        parameter.grad = None
