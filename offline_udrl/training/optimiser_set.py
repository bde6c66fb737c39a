"""Several optimisers of one method, such as an actor's and a critic's, each with a loss of its own."""

from typing import Any

import torch
from torch import Tensor


class OptimiserSet:
    """Has the parts of `torch.optim.Optimizer` that the training loop uses. The optimiser NAME minimises NAME_loss."""

    def __init__(self, optimisers: dict[str, torch.optim.Optimizer]) -> None:
        self._optimisers = optimisers
        for name, optimiser in optimisers.items():
            for group in optimiser.param_groups:
                group.setdefault("name", name)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self._optimisers.values() for group in optimiser.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {key: value for optimiser in self._optimisers.values() for key, value in optimiser.state.items()}

    def select_losses(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the loss of each optimiser by its name. One whose loss is absent skips this update."""
        if not (selected := {name: losses[key] for name in self._optimisers if (key := f"{name}_loss") in losses}):
            expected = [f"{name}_loss" for name in self._optimisers]
            raise ValueError(f"`loss` returned the entries {list(losses)}. Its optimisers need some of {expected}.")
        return selected

    def compute_gradients(self, losses: dict[str, Tensor]) -> None:
        """Give the parameters of each optimiser the gradient of its own loss alone."""
        for name, loss in self.select_losses(losses).items():
            groups = self._optimisers[name].param_groups
            parameters = [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]
            loss.backward(inputs=parameters, retain_graph=True)

    def step(self) -> None:
        for optimiser in self._optimisers.values():
            optimiser.step()

    def state_dict(self) -> dict[str, Any]:
        return {name: optimiser.state_dict() for name, optimiser in self._optimisers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimiser in self._optimisers.items():
            optimiser.load_state_dict(state[name])
