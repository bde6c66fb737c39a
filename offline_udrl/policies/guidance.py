"""Classifier-free guidance: one network learns with and without its command, and the difference is then amplified."""

from collections.abc import Callable

import torch
from torch import Tensor


def masked(command: Tensor, hidden: Tensor) -> Tensor:
    """Hide the command from some examples, for classifier-free guidance.

    Args:
        command: Shape (batch, n).
        hidden: Shape (batch, 1), with 1 where the command is hidden and 0 elsewhere.

    Returns:
        The command with zeros in the hidden rows, followed by `hidden` as a last column.
    """
    return torch.cat([command * (1 - hidden), hidden], dim=-1)


def guided(predict: Callable[[Tensor], Tensor], command: Tensor, weight: float) -> Tensor:
    """Combine the predictions with and without the command.

    Args:
        predict: Takes the result of `masked`.
        command: Shape (batch, n).
        weight: 0 ignores the command, 1 follows it, and more exaggerates it.

    Returns:
        A tensor like the result of `predict`.
    """
    shown = torch.zeros_like(command[:, :1])
    conditional = predict(masked(command, shown))
    if weight == 1:
        return conditional
    unconditional = predict(masked(command, shown + 1))
    return unconditional + weight * (conditional - unconditional)
