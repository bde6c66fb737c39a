"""The store: every dataset, whatever its format, as the same few flat arrays."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.scales import ColumnStatistics, compute_column_statistics
from offline_udrl.data.spaces import Actions, ObservationSpec
from offline_udrl.envs.environment import DELAYED_REWARD, Environment

ARRAYS = ("observations", "actions", "rewards", "lengths", "endings", "final_observations")


class Ending(IntEnum):
    """Why an episode ended. A cut episode gives true tuples, but its return says nothing of its quality."""

    TERMINAL = 0
    TIMEOUT = 1
    CUT = 2


@dataclass(frozen=True)
class Reference:
    """The returns that a normalised score maps to 0 and 100."""

    low: float
    high: float
    source: str

    def normalize(self, returns: Any) -> Any:
        return 100 * (returns - self.low) / (self.high - self.low)


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """What the file or the user says of how the data fits its environment, for `sources.env_check` to test."""

    is_env_from_file: bool = False
    may_lag: bool = True  # nothing has settled which observation each row's action goes with
    lag_question: str | None = None  # the error to raise if the check cannot settle it
    may_hide_timeouts: bool = False  # the file does not tell timeouts from terminals, and the user gave no limit
    infers_terminals: bool = False  # the file has no column for them
    trusts_ends: bool = False  # the user or the next observations vouch for the episode boundaries
    splits_at_jumps: bool = False
    unit_actions: bool | None = None
    other_dynamics: bool = False
    requirements: tuple[str, ...] = ()
    checked_env: Environment | None = None


@dataclass(frozen=True, kw_only=True)
class Ablation:
    """How a dataset was mixed or cut down."""

    settings: dict[str, Any]  # those of `mix`, `drop_best` and `fraction` that were given
    steps: int  # before any episode was left out
    withheld: float | None = None  # the best return that `drop_best` left out
    source: dict[str, Any] = field(default_factory=dict)  # the settings that load the first part whole


@dataclass(frozen=True, kw_only=True)
class Info:
    """All that is known about a dataset beside its arrays."""

    name: str
    path: str | None = None
    format: str = "memory"
    hash: str = ""  # of the content, and of everything that was done to it
    changes: tuple[str, ...] = ()  # what was done to the arrays after they were read
    rule: str = "as collected"  # how the episode ends were found
    notes: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # whatever changes the meaning of a score, which a table's caption must say
    excluded_rows: dict[str, int] = field(default_factory=dict)  # the file's rows that are not steps, by reason
    checks: dict[str, str] = field(default_factory=dict)  # "passed", "failed" or "not checked", by part
    layout: ObservationSpec
    actions: Actions
    env: Environment | None = None
    time_limit: int | None = None
    reference: Reference | None = None
    d4rl: str | None = None  # D4RL's name for it, only where it is D4RL's own file
    rewarded: bool = True  # False if the file has no rewards, and zeros stand in
    validation_options: ValidationOptions = ValidationOptions()
    ablation: Ablation | None = None

    @property
    def label(self) -> str:
        """The name, and what tells an ablation from the whole."""
        shown = ", ".join(f"{key}={value}" for key, value in self.ablation.settings.items()) if self.ablation else ""
        return f"{self.name} ({shown})" if shown else self.name


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset:
    """Episodes laid end to end: N steps in E episodes.

    After an observation's numbers comes a column for each of its images, which holds a position in `frames`.
    So steps can be dropped, reordered and stacked without touching a pixel.
    """

    observations: np.ndarray  # (N, width) flattened; float32, or float64 where float32 would blur a column
    actions: np.ndarray  # (N, width) float32, or int64 if discrete
    rewards: np.ndarray  # (N,) float64
    lengths: np.ndarray  # (E,)
    endings: np.ndarray  # (E,) of Ending
    final_observations: np.ndarray  # (E, width) after each last action, NaN where the data lacks it
    frames: tuple[np.ndarray, ...] = ()  # for each image, its distinct frames: (count, channels, height, width) uint8
    info: Info

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Dataset({self.info.name!r}, {len(self.lengths):,} episodes, {len(self):,} steps)"

    def __reduce__(self) -> tuple[Any, ...]:
        """Send mapped arrays to a worker by name, so that all processes share one copy."""
        arrays = [*(getattr(self, name) for name in ARRAYS), *self.frames]
        return _unpickle_dataset, (self.info, [find_mapped_file(array) or array for array in arrays])

    @property
    def full_step_count(self) -> int:
        """The number of steps before any ablation, so that an ablation does not change the training budget."""
        return self.info.ablation.steps if self.info.ablation else len(self)

    @property
    def vectors(self) -> np.ndarray:
        """The observations without their images."""
        return self.observations[:, : self.info.layout.width] if self.frames else self.observations

    @cached_property
    def stops(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.stops - self.lengths

    @cached_property
    def episode_of(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)

    @cached_property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards, self.starts)

    @cached_property
    def return_to_go(self) -> np.ndarray:
        # Taking each episode's return off again at its end keeps the running sum, and so its rounding error, small.
        residuals = self.rewards.copy()
        residuals[self.stops - 1] -= self.returns
        before = np.cumsum(residuals)
        before -= residuals
        return np.repeat(self.returns + before[self.starts], self.lengths) - before

    @property
    def complete(self) -> np.ndarray:
        return self.endings != Ending.CUT

    @cached_property
    def longest(self) -> int:
        """The time limit, or the longest episode where that is longer or no limit is known."""
        return max(self.info.time_limit or 0, int(self.lengths.max()))

    @cached_property
    def spread(self) -> ColumnStatistics:
        """Of the observations' numbers."""
        return compute_column_statistics(self.vectors)

    @cached_property
    def used_actions(self) -> Actions:
        """The action space as a policy sees it."""
        return self.info.actions.fit_bounds(self.actions)

    def next_observations(self, rows: np.ndarray) -> np.ndarray:
        """The observation after each row's action. Where the data lacks it, the row's own stands in."""
        episodes = self.episode_of[rows]
        last = rows + 1 == self.stops[episodes]
        next_observations = self.observations[rows + ~last]
        final = self.final_observations[episodes[last]]
        next_observations[last] = np.where(np.isnan(final), next_observations[last], final)
        return next_observations

    def has_next_observation(self, rows: np.ndarray) -> np.ndarray:
        """Return whether the data has the observation after each of `rows`."""
        episodes = self.episode_of[rows]
        return (rows + 1 < self.stops[episodes]) | ~np.isnan(self.final_observations[episodes, 0])

    def with_history(self, count: int) -> "Dataset":
        """Each image gets `count` columns, for its latest frames, oldest first. An episode's first frame repeats."""
        if not self.frames:
            return self
        width, rows = self.info.layout.width, np.arange(len(self))[:, None]
        recent = np.maximum(rows + np.arange(1 - count, 1), self.starts[self.episode_of, None])
        stacks = self.observations[:, width:][recent].swapaxes(1, 2)
        finals = np.concatenate([stacks[self.stops - 1, :, 1:], self.final_observations[:, width:, None]], axis=2)
        finals[np.isnan(finals[..., -1])] = np.nan
        return dataclasses.replace(
            self,
            observations=np.hstack([self.vectors, stacks.reshape(len(self), -1)]),
            final_observations=np.hstack([self.final_observations[:, :width], finals.reshape(len(finals), -1)]),
        )

    def with_info(self, **changes: Any) -> "Dataset":
        """Return the dataset with these fields of `info` replaced."""
        return dataclasses.replace(self, info=dataclasses.replace(self.info, **changes))

    def with_caveat(self, caveat: str) -> "Dataset":
        """Return the dataset with `caveat` added to those that a caption states."""
        return self.with_info(caveats=(*self.info.caveats, caveat))

    def with_change(self, change: str) -> "Dataset":
        """Record that `change` was made to the arrays, which makes them another dataset."""
        return self.with_info(hash=f"{self.info.hash}+{change}", changes=(*self.info.changes, change))

    def list_caveats(self) -> tuple[str, ...]:
        """Return all that a caption must say: `info.caveats`, what was left out, and what was not checked."""
        caveats = [*self.info.caveats]
        caveats += [
            f"{count:,} of its rows {reason}, and are left out" for reason, count in self.info.excluded_rows.items()
        ]
        if cut_count := (~self.complete).sum():
            caveats.append(
                f"{cut_count:,} of its {len(self.lengths):,} episodes ({self.lengths[~self.complete].sum():,} steps) "
                "are incomplete, so they are trained on but left out of the statistics"
            )
        parts = [part for part, result in self.info.checks.items() if result == "not checked"]
        if parts and not self.info.validation_options.other_dynamics:
            caveats.append(f"not checked against the environment: its {', '.join(parts)}")
        return tuple(caveats)

    def without_last_rows(self, *, actions_lag: bool, rewards_lag: bool) -> "Dataset":
        """Each last row gives only the final observation. A column that lags is stored one row after its step."""
        keep_mask, has_steps = np.ones(len(self), bool), self.lengths > 1
        if not has_steps.any():
            raise UserError("each episode is a single row, which then holds no step. Set dataset.rows=steps.")
        keep_mask[self.stops - 1] = False
        lengths, last = self.lengths[has_steps] - 1, self.stops[has_steps] - 1
        rewards = self.rewards[np.roll(keep_mask, int(rewards_lag))]
        # The reward that is left over joins the nearest step, so that no return changes.
        stops = np.cumsum(lengths)
        nearest, left_over = (stops - lengths, self.starts[has_steps]) if rewards_lag else (stops - 1, last)
        rewards[nearest] += np.nan_to_num(self.rewards[left_over])
        data = dataclasses.replace(
            self,
            observations=self.observations[keep_mask],
            actions=self.actions[np.roll(keep_mask, int(actions_lag))],
            rewards=rewards,
            lengths=lengths,
            endings=self.endings[has_steps],
            final_observations=self.observations[last],
        )
        excluded_rows = Counter(self.info.excluded_rows) + Counter({"hold only a final observation": len(self.lengths)})
        data = data.with_info(excluded_rows=dict(excluded_rows))
        if not (lagging := " and ".join(["action"] * actions_lag + ["reward"] * rewards_lag)):
            return data
        return data.with_caveat(f"each row holds the {lagging} that led to it, and is read so").with_change("lag")

    def split_after(self, rows: np.ndarray) -> "Dataset":
        """Each of the sorted `rows` becomes the last of a cut episode."""
        episodes = self.episode_of[rows]
        return dataclasses.replace(
            self,
            lengths=np.diff(np.insert(self.stops, episodes, rows + 1), prepend=0),
            endings=np.insert(self.endings, episodes, Ending.CUT),
            final_observations=np.insert(self.final_observations, episodes, np.nan, axis=0),
        )

    def within_time_limit(self) -> "Dataset":
        """Split each episode that outlasts the environment's time limit, so that returns mean what a score does.

        Its first part ends in a timeout. The rest is still trained on, as a cut episode.
        """
        limit = self.info.env.time_limit if self.info.env else None
        # One step more is only a closing row, and an episode that is cut already has no return to correct.
        if not limit or not (long := (self.lengths > limit + 1) & self.complete).any():
            return self
        episodes = np.flatnonzero(long)
        split = self.split_after(self.starts[episodes] + limit - 1)
        first = episodes + np.arange(len(episodes))
        split.endings[first], split.endings[first + 1] = Ending.TIMEOUT, Ending.CUT
        split.final_observations[first] = self.observations[self.starts[episodes] + limit]
        caveat = (
            f"{len(episodes):,} of its episodes outlast the limit, and their returns are of the first {limit:,} steps"
        )
        return split.with_caveat(caveat).with_change("split")

    def with_delayed_reward(self) -> "Dataset":
        """The same episodes and environment, with each return paid at the last step."""
        rewards = np.zeros(len(self))
        rewards[self.stops - 1] = self.returns
        env = self.info.env and dataclasses.replace(
            self.info.env, wrappers=(*self.info.env.wrappers, (DELAYED_REWARD, {}))
        )
        delayed = dataclasses.replace(self, rewards=rewards)
        return delayed.with_change("delayed").with_info(name=f"{self.info.name} (delayed)", env=env, d4rl=None)


def map_array(path: Path) -> np.ndarray:
    """A `.npy` file as a plain read-only array that takes no memory of its own."""
    return np.asarray(np.load(path, mmap_mode="r"))


def find_mapped_file(array: np.ndarray) -> Path | None:
    """Return the file that `array` maps in full, or None."""
    base = array.base
    is_whole_file = isinstance(base, np.memmap) and base.shape == array.shape and base.strides == array.strides
    file = Path(base.filename) if is_whole_file and isinstance(base, np.memmap) and base.filename else None
    return file if file and file.exists() else None


def _unpickle_dataset(info: Info, items: list[Any]) -> Dataset:
    arrays = [map_array(item) if isinstance(item, Path) else item for item in items]
    return Dataset(info=info, frames=tuple(arrays[len(ARRAYS) :]), **dict(zip(ARRAYS, arrays, strict=False)))
