"""What a network's outputs mean: the loss of a logged action, and the action to take."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_udrl.data.spaces import Actions
from offline_udrl.policies.spec import Continuous

LOG_STD_RANGE = (-5.0, 2.0)


class Head(nn.Module):
    """Logits for discrete actions. For continuous ones a point or a Gaussian, either of which tanh may squash.

    Its actions are encoded: (..., columns) of indices from 0, or of numbers in [-1, 1].
    """

    def __init__(self, actions: Actions, continuous: Continuous) -> None:
        super().__init__()
        self.actions, self.continuous = actions, continuous
        self.width = sum(actions.sizes) or actions.width * (1 if continuous in ("squared", "tanh") else 2)
        self.allowed: Tensor | None = None  # (batch, choices), while a policy with an action mask acts

    def vector(self, actions: Tensor) -> Tensor:
        """Actions as the input of a network, one-hot if they are discrete."""
        if not self.actions.discrete:
            return actions
        choices = [torch.arange(size, device=actions.device) for size in self.actions.sizes]
        return torch.cat([actions[..., i, None] == indices for i, indices in enumerate(choices)], -1).float()

    def expect(self, outputs: Tensor, noise: Tensor | float = 0) -> Tensor:
        """Return the policy's action as a differentiable `vector`: the probabilities, or the mean plus `noise`."""
        if self.actions.discrete:
            return torch.cat([logits.softmax(-1) for logits in outputs.split(list(self.actions.sizes), -1)], -1)
        return (self.act(outputs) + noise).clamp(-1, 1)

    def gaussian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Split `outputs` into a mean and a clamped log deviation."""
        mean, log_std = outputs.chunk(2, dim=-1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def loss(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """The negative log-likelihood, up to a constant, or the squared error: (..., width) -> (...)."""
        outputs = self._check_shape(outputs, actions.shape[:-1])
        if self.actions.discrete:
            logits = outputs.split(list(self.actions.sizes), dim=-1)
            log_probabilities = [
                part.log_softmax(-1).gather(-1, actions[..., i : i + 1]) for i, part in enumerate(logits)
            ]
            return -torch.cat(log_probabilities, dim=-1).sum(-1)
        if self.continuous in ("squared", "tanh"):
            return functional.mse_loss(self._compute_point(outputs), actions, reduction="none").mean(-1)
        mean, log_std = self.gaussian(outputs)
        return (0.5 * ((actions - mean) * torch.exp(-log_std)).square() + log_std).sum(-1)

    def act(self, outputs: Tensor, temperature: float = 0.0) -> Tensor:
        """The likeliest action for each row or, at a temperature above 0, a sample."""
        outputs = self._check_shape(outputs, outputs.shape[:1])
        if self.actions.discrete:
            if self.allowed is not None and self.allowed.shape == outputs.shape:
                outputs = outputs.masked_fill(~self.allowed, -torch.inf)
            if temperature:
                outputs = outputs - temperature * (-(1 - torch.rand_like(outputs)).log()).log()  # Gumbel noise
            indices = torch.stack([part.argmax(-1) for part in outputs.split(list(self.actions.sizes), -1)], -1)
            return torch.where(outputs.isnan().any(-1, keepdim=True), torch.nan, indices)  # argmax would hide a NaN
        if self.continuous in ("squared", "tanh"):
            return self._compute_point(outputs)
        action, log_std = self.gaussian(outputs)
        if temperature:
            action = action + temperature * log_std.exp() * torch.randn_like(action)
        return action.tanh() if self.continuous == "squashed" else action

    def _compute_point(self, outputs: Tensor) -> Tensor:
        return outputs.tanh() if self.continuous == "tanh" else outputs

    def _check_shape(self, outputs: Tensor, rows: torch.Size) -> Tensor:
        """Broadcasting would turn a wrong shape into a wrong loss, with no error."""
        if not isinstance(outputs, Tensor) or outputs.shape != (*rows, self.width):
            actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise ValueError(
                f"the module gave {actual}, not {(*rows, self.width)}. Its last size must be sizes.output."
            )
        return outputs.float()
