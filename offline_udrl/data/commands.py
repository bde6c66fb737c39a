"""What a command is: its label in hindsight and its update during a rollout, side by side.

A batch of commands is a float64 array of shape (n, 4 + goal width), with the columns below.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from offline_udrl.data.dataset import Dataset
from offline_udrl.data.start_states import StartStateIndex

RETURN = 0  # the return still to collect
HORIZON = 1  # the steps in which to collect it
TIME_LEFT = 2  # the steps until the time limit
RATE = 3  # return per step until the time limit, which RvS holds constant
GOAL = slice(4, None)

Input = Literal["return", "horizon", "rate", "goal"]
Segments = Literal["trailing", "arbitrary"]
CommandRule = Literal["none", "best_episodes", "start_state", "maximum", "method"]  # how a default return is chosen
_COLUMNS: dict[Input, int] = {"return": RETURN, "horizon": HORIZON, "rate": RATE}

TRACKING_POINTS = 9  # commands spaced evenly across the data's range
TRACKING_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
BEYOND = (0.25, 1.0)  # where retention is measured, in ranges past the best return


def make(
    returns: np.ndarray, horizons: np.ndarray, time_left: np.ndarray, goals: np.ndarray | None = None
) -> np.ndarray:
    """Return raw commands, shape (n, 4 + goal_dim), from their columns."""
    columns = [returns, horizons, time_left, returns / time_left]
    return np.column_stack(columns if goals is None else [*columns, goals]).astype(np.float64, copy=False)


def sample_segment_stops(
    data: Dataset, rows: np.ndarray, segments: Segments, rng: np.random.Generator
) -> np.ndarray | None:
    """Where the segment from each row stops: anywhere later in its episode, or (None) at the episode's end."""
    return None if segments == "trailing" else rng.integers(rows, data.stops[data.episode_of[rows]]) + 1


def label_in_hindsight(
    data: Dataset, rows: np.ndarray, stops: np.ndarray | None = None, *, goals: bool = False
) -> np.ndarray:
    """The commands that the segments `rows[i]:stops[i]` fulfilled. By default each runs to its episode's end."""
    episodes = data.episode_of[rows]
    ends = data.stops[episodes]
    returns = data.return_to_go[rows]
    if stops is None:
        stops = ends
    else:
        returns = returns - np.where(stops < ends, data.return_to_go[np.minimum(stops, ends - 1)], 0)
    reached = data.next_observations(stops - 1)[:, data.info.layout.achieved_goal] if goals else None
    return make(returns, stops - rows, data.longest - (rows - data.starts[episodes]), reached)


def advance(commands: np.ndarray, rewards: np.ndarray) -> None:
    """Update commands in place after one step of a rollout."""
    commands[:, RETURN] -= rewards
    clocks = commands[:, HORIZON : TIME_LEFT + 1]
    np.maximum(clocks - 1, 1, out=clocks)


def columns(inputs: Sequence[Input], goal_width: int) -> list[int]:
    """The columns of a command that a policy with these inputs is conditioned on."""
    goal = range(GOAL.start, GOAL.start + goal_width)
    return [column for name in inputs for column in (goal if name == "goal" else [_COLUMNS[name]])]


@dataclass(frozen=True)
class ReturnStatistics:
    """The returns and lengths of a dataset's complete episodes. Every command is chosen from these alone."""

    returns: np.ndarray
    lengths: np.ndarray
    withheld: float | None = None  # the best return among episodes that an ablation left out. Only the sweep uses it
    start_states: StartStateIndex | None = None  # where the default command depends on the start state

    @classmethod
    def of(cls, data: Dataset, *, with_start_states: bool = False) -> "ReturnStatistics":
        withheld = data.info.ablation.withheld if data.info.ablation else None
        start_states = StartStateIndex.fit(data) if with_start_states else None
        return cls(data.returns[data.complete], data.lengths[data.complete], withheld, start_states)

    @property
    def flat(self) -> bool:
        """Whether all returns are equal, but for the rounding of their sums. There is then nothing to rank."""
        return bool(np.ptp(self.returns) <= 1e-12 * np.abs(self.returns).max())

    @property
    def span(self) -> float:
        """The range of returns. Where all are equal, their size stands in, so that a sweep still has a width."""
        return (abs(float(self.returns[0])) or 1.0) if self.flat else float(np.ptp(self.returns))

    @property
    def _one_percent(self) -> int:
        return -(-len(self.returns) // 100)

    @property
    def headline(self) -> float:
        """The mean return of the best 1% of episodes."""
        return float(np.sort(self.returns)[-self._one_percent :].mean())

    @property
    def tracking(self) -> list[float]:
        """Commands spaced evenly across the range or, where only a few returns occur, those returns."""
        distinct = np.unique(self.returns)
        distinct = distinct[np.diff(distinct, prepend=-np.inf) > 1e-6 * self.span]
        if len(distinct) <= min(TRACKING_POINTS, len(self.returns) // 2):
            return distinct.tolist()
        return np.linspace(self.returns.min(), self.returns.max(), TRACKING_POINTS).tolist()

    @property
    def quantiles(self) -> list[float]:
        return np.quantile(self.returns, TRACKING_QUANTILES).tolist()

    @property
    def beyond(self) -> list[float]:
        return [float(self.returns.max()) + fraction * self.span for fraction in BEYOND]

    @property
    def sweep(self) -> list[float]:
        """From below the worst return to a whole range past the best, through every command that a figure needs."""
        outside = self.returns.min() + self.span * np.array([-0.15, 1.5])
        if self.withheld is not None:
            gap = self.withheld - self.returns.max()
            outside = np.append(outside, self.withheld + np.array([-gap / 2, 0, max(gap / 2, self.span / 4)]))
        return np.unique([*self.tracking, *self.quantiles, *self.beyond, self.headline, *outside]).tolist()

    def to_range_percent(self, returns: Any) -> Any:
        """0 at the worst episode and 100 at the best."""
        return 100 * (returns - self.returns.min()) / self.span

    def horizon(self, desired_return: float) -> int:
        """The mean length of the 1% of episodes nearest in return, ties included."""
        distance = np.abs(self.returns - np.clip(desired_return, self.returns.min(), self.returns.max()))
        nearest = distance <= np.sort(distance)[self._one_percent - 1]
        return round(float(self.lengths[nearest].mean()))
