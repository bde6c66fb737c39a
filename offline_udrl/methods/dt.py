import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Train
from offline_udrl.core.validation import Count, NonNegative, Positive, SmallCount, UnitInterval, Width
from offline_udrl.data.dataset import Dataset
from offline_udrl.methods.windowed import Windowed
from offline_udrl.policies.policy import Policy
from offline_udrl.policies.spec import PolicySpec, Sizes
from offline_udrl.policies.transformer import Transformer


@dataclass(frozen=True, kw_only=True)
class DT(Windowed):
    """Decision Transformer (Chen et al. 2021): maximise log pi(a_t | the last `context` steps and returns-to-go)."""

    replayable: ClassVar[bool] = True

    batch_size: SmallCount = 64
    learning_rate: Positive = 1e-3
    """The paper's is 1e-4, with no decay."""
    weight_decay: NonNegative = 1e-4
    gradient_norm: Positive | None = 0.25
    layers: Annotated[Count, Field(le=64)] = 3
    width: Width = 128
    heads: Width = 1
    dropout: Annotated[UnitInterval, Field(le=0.9)] = 0.1
    warmup: UnitInterval = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise UserError(f"method.width={self.width} must be a multiple of method.heads={self.heads}.")

    def conditioning(self) -> dict[str, Any]:
        return {"inputs": ("return",)}

    def design(self, data: Dataset, train: Train) -> PolicySpec:
        design = super().design(data, train)
        return design if train.gaussian else dataclasses.replace(design, continuous="tanh")

    def module(self, sizes: Sizes) -> nn.Module:
        return Transformer(sizes, self.width, self.layers, self.heads, self.dropout)

    def fit(self, policy: Policy, data: Dataset) -> None:
        """As in the paper, a return is only divided by a constant. Standardised, a missed command soon lies far out."""
        super().fit(policy, data)
        policy.scale_command.mean.zero_()
        policy.scale_command.gain.fill_(1 / (np.abs(data.returns).max() or 1))

    def output_at(self, module: nn.Module, window: tuple[Tensor, ...], position: Tensor) -> Tensor:
        if isinstance(module, Transformer):  # it can leave out the other places
            return module(*window, at=position)[:, 0]
        return super().output_at(module, window, position)
