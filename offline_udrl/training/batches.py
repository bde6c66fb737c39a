"""Draw blocks of training batches. A block depends only on the seed and on the random stream that is named."""

from collections.abc import Sequence

import numpy as np
import torch

from offline_udrl.data.dataset import Dataset
from offline_udrl.data.sampling import Sampler
from offline_udrl.methods.base import Batch, Method
from offline_udrl.policies.policy import Policy
from offline_udrl.policies.randomness import seed_global_generators

PROGRESS = "networks.progress"  # the entry of a block that the learner moves there


class BatchSource:
    """Builds the examples of `method` from `data`, and puts them on `device`.

    Args:
        method: Supplies `examples` and `batch_size`.
        data: The dataset.
        policies: For each seed, the policy whose normalisers the examples use.
        device: Where the batches go.
    """

    def __init__(self, method: Method, data: Dataset, policies: dict[int, Policy], device: torch.device) -> None:
        self._method, self._data, self._policies, self._device = method, data, policies, device

    def sample_block(self, sampler: Sampler, stream: Sequence[int], progress: Sequence[float]) -> Batch:
        """Return a batch for each of `progress`, as tensors of shape (update_count, seed_count, batch_size, ...)."""
        shape, blocks = (len(progress), self._method.batch_size), []
        for seed, policy in self._policies.items():
            rng = np.random.default_rng([seed, *stream])
            with seed_global_generators(seed, *stream, 2):
                examples = self._build_examples(sampler.draw(rng, shape[0] * shape[1]), policy, rng)
            block = {name: tensor.unflatten(0, shape) for name, tensor in examples.items()}
            blocks.append(block | {PROGRESS: torch.tensor(progress, dtype=torch.float32)})
        return {name: torch.stack([block[name] for block in blocks], 1).to(self._device) for name in blocks[0]}

    def _build_examples(self, rows: np.ndarray, policy: Policy, rng: np.random.Generator) -> Batch:
        examples = self._method.examples(self._data, rows, policy, rng)
        tensors = {name: torch.as_tensor(array) for name, array in examples.items()}
        return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
