"""Hindsight relabelling: every step becomes (state, return-to-go, horizon, action)."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data import commands
from offline_udrl.data.commands import Segments, sample_segment_stops
from offline_udrl.data.dataset import Dataset
from offline_udrl.sources.env_check.check import check_environment
from offline_udrl.sources.load import as_dataset
from offline_udrl.sources.match import match_environment

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Tuples:
    """Relabelled steps. A `torch.utils.data.DataLoader` takes this as its dataset."""

    data: Dataset
    return_to_go: np.ndarray
    horizon: np.ndarray

    @property
    def state(self) -> np.ndarray:
        return self.data.observations

    @property
    def action(self) -> np.ndarray:
        space = self.data.info.actions
        return self.data.actions if space.shape else self.data.actions[:, 0]

    def __len__(self) -> int:
        return len(self.horizon)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        return self.state[row].copy(), np.float32(self.return_to_go[row]), self.horizon[row], self.action[row].copy()

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        data = self.data
        return pd.DataFrame(
            {
                "episode": data.episode_of,
                "step": np.arange(len(data)) - data.starts[data.episode_of],
                **dict(zip(data.info.layout.names, self.state.T, strict=True)),
                "return_to_go": self.return_to_go,
                "horizon": self.horizon,
                **{f"action_{index}": column for index, column in enumerate(data.actions.T)},
            }
        )


def relabel(data: Dataset | str | Path, *, segments: Segments = "trailing", seed: int = 0) -> Tuples:
    """Relabel each step with the command that it fulfilled, for training elsewhere.

    Args:
        data: A `Dataset`, or whatever `load_dataset` takes.
        segments: `trailing` runs to the episode's end, and `arbitrary` to a random later step.
        seed: The seed of those random steps.

    Returns:
        A tuple of the state, the return-to-go, the horizon and the action for each step.
    """
    if segments not in ("trailing", "arbitrary"):
        raise UserError(f"segments={segments!r} should be 'trailing' or 'arbitrary'.")
    data = as_dataset(data)
    if data.frames:
        raise UserError(f"relabel gives states as vectors, and {data.info.name} has images.")
    data = check_environment(match_environment(data))  # the rows are read as training would read them
    rows = np.arange(len(data))
    labels = commands.label_in_hindsight(
        data, rows, sample_segment_stops(data, rows, segments, np.random.default_rng(seed))
    )
    return Tuples(data, labels[:, commands.RETURN].copy(), labels[:, commands.HORIZON].astype(np.int64))
