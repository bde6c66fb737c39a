"""All that an online run collects, kept in pieces beside its checkpoints and written as a Minari dataset at the end."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from offline_udrl.core import files
from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import Episode
from offline_udrl.sources.collection.writer import convert_episode, write_minari
from offline_udrl.store.run import Run
from offline_udrl.training import checkpoints


class Replay:
    def __init__(self, run: Run, env: Environment, chunks: int) -> None:
        self.run, self.env, self.chunks = run, env, chunks
        self.pending: list[Episode] = []  # collected, and not yet on the disk

    def flush(self) -> int:
        """Write the fresh episodes, and return how many pieces there now are."""
        if self.pending:
            episodes = [
                _convert_leaves(convert_episode(episode), np.ndarray, torch.from_numpy) for episode in self.pending
            ]
            checkpoints.write_tensors(self.run.get_chunk_path(self.chunks), {"episodes": episodes})
            self.chunks, self.pending = self.chunks + 1, []
        return self.chunks

    def finish(self) -> None:
        if self.flush() and not self.run.replay_directory.exists():
            name = f"replay/{files.make_slug(self.env.id).lower()}-seed{self.run.seed}-v0"
            with self.env.make() as env:
                write_minari(
                    self.run.replay_directory, name, env, self._read_episodes(), "All that online UDRL collected."
                )

    def _read_episodes(self) -> Iterator[dict[str, Any]]:
        for index in range(self.chunks):
            for episode in checkpoints.read_tensors(self.run.get_chunk_path(index))["episodes"]:
                yield _convert_leaves(episode, torch.Tensor, torch.Tensor.numpy)


def _convert_leaves(tree: Any, cls: type, convert: Callable[[Any], Any]) -> Any:
    """A checkpoint that cannot run code holds tensors, but not NumPy arrays."""
    if isinstance(tree, dict):
        return {key: _convert_leaves(value, cls, convert) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_convert_leaves(value, cls, convert) for value in tree)
    return convert(tree) if isinstance(tree, cls) else tree
