"""Choose how updates are executed: as written or, for a method that declares `replayable`, from a recording."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from offline_udrl.methods.base import Batch
from offline_udrl.training.kernel_replay import KernelReplay
from offline_udrl.training.learner import Learner, UpdateFunction
from offline_udrl.training.vectorized_seeds import VectorizationError, VectorizedSeeds, vectorize_seeds


class SequentialRunner:
    """Calls an `UpdateFunction` for each batch. Each seed gets the same bits as it would alone."""

    def __init__(self, update: UpdateFunction, cycle: int, vectorized: VectorizedSeeds | None = None) -> None:
        self._update, self._cycle, self.vectorized = update, cycle, vectorized

    @property
    def replay_count(self) -> int:
        """The number of updates, for each seed, that ran from a recording."""
        return self._update.replay_count if isinstance(self._update, KernelReplay) else 0

    def run_updates(self, block: Batch, learning_rates: np.ndarray, first_update: int) -> Tensor:
        """Take one gradient step of every seed for each batch of `block`.

        Args:
            block: Tensors of shape (update_count, seed_count, batch_size, ...).
            learning_rates: Shape (update_count, parameter_group_count).
            first_update: The number of updates before this block.

        Returns:
            The losses of the last update.
        """
        batches = split_block(block if self.vectorized else {name: tensor[:, 0] for name, tensor in block.items()})
        for update_index, (batch, rates) in enumerate(zip(batches, learning_rates.tolist(), strict=True), first_update):
            losses = self._update(update_index % self._cycle, batch, rates)
        return losses

    def export_optimiser_states(self) -> None:
        """Bring each learner's optimiser state up to date, for a checkpoint."""
        if self.vectorized:
            self.vectorized.export_optimiser_states()


def split_block(block: Batch) -> list[Batch]:
    """Split each tensor of `block` along its first axis, into one batch for each update."""
    rows = zip(*(tensor.unbind() for tensor in block.values()), strict=True)
    return [dict(zip(block, tensors, strict=True)) for tensors in rows]


def create_runner(learners: Sequence[Learner], sample_block: Callable[[int], Batch]) -> SequentialRunner:
    """Return the fastest runner that the method's declaration and the device allow.

    Args:
        learners: One for each seed.
        sample_block: Returns a block of the given number of updates, which is not used for training.

    Raises:
        VectorizationError: If there are several learners, and they have to train one at a time.
    """
    first, cycle = learners[0], learners[0].method.cycle()
    if not first.is_replayable:
        if len(learners) > 1:
            raise VectorizationError("the method reads images or does not declare `replayable`")
        return SequentialRunner(first.update, cycle)
    vectorized = vectorize_seeds(learners, split_block(sample_block(3 * cycle))) if len(learners) > 1 else None
    update = (vectorized or first).update
    return SequentialRunner(KernelReplay(update) if first.device.type == "cpu" else update, cycle, vectorized)
