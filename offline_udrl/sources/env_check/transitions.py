"""Measures how far a dataset's steps are from those that the environment takes from the same states."""

import functools
import itertools
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from offline_udrl.data.dataset import Dataset, Ending
from offline_udrl.data.spaces import ObservationSpec
from offline_udrl.envs.environment import DELAYED_REWARD
from offline_udrl.envs.state_setter import StateSetter

ROW_COUNT = 100
DRAW_COUNT = 8  # a step of a stochastic environment is compared with the nearest of this many draws
TOLERANCE = 1e-4


class Alignment(NamedTuple):
    """One way to read the rows. A column that lags is stored one row after its step."""

    actions_lag: bool = False
    rewards_lag: bool = False
    unit_actions: bool = False


class Errors(NamedTuple):
    """Of the observations, in deviations of their columns, and of the rewards, as a fraction of their mean size."""

    observations: float
    rewards: float

    @property
    def total(self) -> float:
        return self.observations + self.rewards


def decode_categories(spec: ObservationSpec, observations: np.ndarray) -> np.ndarray:
    """Return the flat `observations` without their images, and with each one-hot category as one number."""
    blocks = [observations[:, :0]]
    for part in spec.parts:
        block = observations[:, spec.columns[part.name]]
        one_hots = np.split(block, np.cumsum(part.sizes)[:-1], axis=1) if part.sizes else []
        blocks += [one_hot.argmax(axis=1) + start for one_hot, start in zip(one_hots, part.starts, strict=True)] or [
            block
        ]
    return np.column_stack(blocks).astype(float)


class TransitionSample:
    """A fixed number of the data's steps, repeated in the environment.

    Attributes:
        is_compared: The observation columns that the environment reproduces in its own steps.
        has_rewards: Whether it reproduces its own rewards.
        floor: The errors on its own steps, which come from chance or from a hidden state.
        errors: The errors of the logged steps, as they are stored.
        usual_change: The size of a logged step, in the units of `Errors.observations`.

    Raises:
        ValueError: If neither observations nor rewards can be compared.
    """

    def __init__(self, data: Dataset, env: gym.Env[Any, Any]) -> None:
        assert data.info.env
        self.data, self._decode, rng = (
            data,
            functools.partial(decode_categories, data.info.layout),
            np.random.default_rng(0),
        )
        rows = rng.permutation(np.setdiff1d(rng.integers(len(data), size=4000), data.stops - 1))
        walk_actions = self._get_actions(rng.integers(len(data), size=64))
        self.setter = StateSetter(env, lambda value: self._decode(data.info.layout.flatten([value]))[0], walk_actions)
        self._sample, walked = self._decode(data.observations[rows]), self.setter.observations
        # Nothing is known of a column that never moved in the walk, so only rows that agree with it can be set.
        is_constant = np.ptp(walked, axis=0) == 0
        is_settable = np.isclose(self._sample[:, is_constant], walked[0, is_constant], atol=1e-6).all(axis=1)
        if not self.setter.readers or len(rows := rows[is_settable & ~_is_clipped(self._sample)]) < 20:
            raise ValueError("the state cannot be set from an observation")
        walk = list(itertools.compress(self.setter.walk, ~_is_clipped(walked))) or self.setter.walk
        starts, actions, outcomes = zip(*walk, strict=True)
        self.draw_count = 1
        first_draw, second_draw = (self._draw(starts[::4], actions[::4], seed) for seed in (100, 101))
        if not np.allclose(first_draw, second_draw, rtol=1e-3, atol=1e-3):
            self.draw_count = DRAW_COUNT
        has_new_action = (data.actions[rows] != data.actions[rows + 1]).any(axis=1)  # only there does a lag show
        self.rows = (rows[has_new_action] if has_new_action.sum() >= 8 else rows)[:ROW_COUNT]
        self._random_rows = rows[:ROW_COUNT]
        self.scale = np.append(self._sample.std(axis=0), np.abs(data.rewards[rows]).mean())
        self.rounding = np.append(
            np.full(walked.shape[1], _measure_rounding(self._sample)), _measure_rounding(data.rewards[rows])
        )
        self.before, self.after = (self._decode(data.observations[self.rows + lag]) for lag in (0, 1))
        self._step_rows = functools.cache(
            lambda lag, unit: self._draw(self.before, self._get_actions(self.rows + lag, unit))
        )

        walk_gaps = self._measure_gaps(self._draw(starts, actions), outcomes)
        repeat_gaps = self._measure_gaps(
            self._step_rows(False, False), self._draw(self.before, self._get_actions(self.rows), 50)[0]
        )
        floors = np.maximum(_compute_trimmed_mean(walk_gaps), _compute_trimmed_mean(repeat_gaps))
        change_gaps = self._measure_gaps(self.before[None], self.after)
        changes = _compute_trimmed_mean(change_gaps)
        self.is_compared = (changes > 0) & (floors[:-1] <= 0.1 * changes)
        # If much of the state is hidden, the walk may not have shown all of its effect.
        self.is_compared &= self.is_compared.sum() >= (changes > 0).sum() / 2
        self.is_delayed = any(name == DELAYED_REWARD for name, _ in data.info.env.wrappers)
        is_repeatable = floors[-1] < 0.05 if self.is_compared.any() else walk_gaps[:, -1].max() < TOLERANCE
        is_paid = self.scale[-1] > 0 and any(outcome[-1] for outcome in outcomes)
        self.has_rewards = bool(is_paid and is_repeatable and not self.is_delayed)
        if not (self.is_compared.any() or self.has_rewards):
            raise ValueError("the environment does not reproduce its own steps")
        self.floor = Errors(*np.maximum(self._summarize(walk_gaps), self._summarize(repeat_gaps)))
        self.usual_change = self._summarize(change_gaps).observations
        self.is_exact = self.draw_count == 1 and self.floor.total < TOLERANCE and bool(self.is_compared.any())
        self.errors = self.compute_errors(Alignment())

    def compute_errors(self, alignment: Alignment) -> Errors:
        """Return the errors of the logged steps when they are read with `alignment`."""
        logged = np.column_stack([self.after, self.data.rewards[self.rows + alignment.rewards_lag]])
        return self._summarize(
            self._measure_gaps(self._step_rows(alignment.actions_lag, alignment.unit_actions), logged)
        )

    def measure_mismatch_fraction(self) -> float:
        """Return the fraction of steps that miss by over a quarter of a usual step, or 0 if chance can do that."""
        if not self.is_exact:
            return 0
        before, after = (self._decode(self.data.observations[self._random_rows + lag]) for lag in (0, 1))
        gaps = self._measure_gaps(self._draw(before, self._get_actions(self._random_rows))[..., :-1], after)
        return float((gaps[:, self.is_compared].mean(axis=1) > self.usual_change / 4).mean())

    def measure_action_effect(self) -> float:
        """Return the error in the observations that the actions of other rows would cause."""
        outcomes = self._draw(self.before, self._get_actions(np.roll(self.rows, 1)))
        return self._summarize(self._measure_gaps(outcomes, self._step_rows(False, False)[0])).observations

    def find_unexplained(self, rows: np.ndarray, *, includes_clipped: Any = False) -> np.ndarray:
        """Return whether the environment's step from each of `rows` explains under half of the logged change."""
        before, after = (self._decode(self.data.observations[rows + lag]) for lag in (0, 1))
        stepped = self._draw(before, self._get_actions(rows))[..., :-1]
        error, change = (
            self._measure_gaps(start, after)[:, self.is_compared].mean(axis=1) for start in (stepped, before[None])
        )
        return np.asarray(
            (error > np.maximum(change / 2, self.usual_change)) & (self._is_unclipped(rows) | includes_clipped)
        )

    def find_rare_reward_mismatch(self) -> tuple[float, float] | None:
        """Return a logged reward and the environment's, if they differ on most last steps or most extreme rewards.

        Those are too few to show in a sample of all steps, yet they can make most of a return.
        """
        data, rng = self.data, np.random.default_rng(0)
        sample = np.setdiff1d(rng.integers(len(data), size=20_000), data.starts)
        ranked = sample[np.argsort(data.rewards[sample], kind="stable")]
        extremes = ranked[data.rewards[ranked] != np.median(data.rewards[sample])]
        last_rows = rng.permutation(np.setdiff1d(data.stops[data.endings == Ending.TERMINAL] - 1, data.starts))
        for group in (last_rows, extremes, extremes[::-1]):
            if len(rows := group[:48][self._is_unclipped(group[:48])][:12]) >= 3:
                paid, logged = (
                    self._draw(self._decode(data.observations[rows]), self._get_actions(rows))[..., -1],
                    data.rewards[rows],
                )
                tolerance = (0.1 if self.is_exact else 0.3) * np.maximum(np.abs(logged), self.scale[-1])
                if (differs := np.abs(paid - logged).min(axis=0) > tolerance).mean() > 0.6:
                    return logged[differs][0], max(paid[:, differs][:, 0], key=abs)
        return None

    def find_terminations(self, rows: np.ndarray) -> np.ndarray:
        """Return whether the environment terminates, in any draw, on the step of each of `rows`."""
        steps = zip(self._decode(self.data.observations[rows]), self._get_actions(rows), strict=True)
        return np.array(
            [any(self.setter.outcome(*step, seed)[1] for seed in range(self.draw_count)) for step in steps], bool
        )

    def _is_unclipped(self, rows: np.ndarray) -> np.ndarray:
        return ~_is_clipped(np.concatenate([self._decode(self.data.observations[rows]), self._sample]))[: len(rows)]

    def _draw(self, observations: Any, actions: Any, first_seed: int = 10) -> np.ndarray:
        """Return the next observations and rewards, shape (draw_count, step_count, observation_dim + 1)."""
        steps, seeds = (
            list(enumerate(zip(observations, actions, strict=True))),
            range(first_seed, first_seed + self.draw_count),
        )
        return np.array([[self.setter.outcome(*step, 1000 * seed + row)[0] for row, step in steps] for seed in seeds])

    def _get_actions(self, rows: np.ndarray, are_in_units: bool = False) -> list[Any]:
        space, actions = self.data.info.actions, self.data.actions[rows]
        return space.unbatch(space.decode(actions) if are_in_units else np.array(actions))

    def _measure_gaps(self, draws: np.ndarray, logged: Any) -> np.ndarray:
        scale = self.scale[: draws.shape[-1]]
        gaps = (np.abs(draws - logged).min(axis=0) - self.rounding[: len(scale)]).clip(min=0)
        return np.nan_to_num(gaps / np.where(scale > 0, scale, np.inf), nan=1e9)

    def _summarize(self, gaps: np.ndarray) -> Errors:
        compared = gaps[:, : len(self.is_compared)][:, self.is_compared]
        observation_error = _compute_trimmed_mean(compared.mean(axis=1)) if compared.size else 0
        return Errors(float(observation_error), float(_compute_trimmed_mean(gaps[:, -1])) * self.has_rewards)


def _compute_trimmed_mean(errors: np.ndarray) -> np.ndarray:
    """Return the mean of the smallest 80% in each column. Contacts make a few steps differ in correct data too."""
    return np.asarray(np.sort(errors, axis=0)[: max(1, len(errors) * 4 // 5)].mean(axis=0))


def _measure_rounding(values: np.ndarray) -> float:
    """Return the error that a step may owe to a log's few decimals. Numbers with one or none are taken as exact."""
    decimals = next((n for n in range(1, 7) if np.abs(values - values.round(n)).max() < 10.0**-n / 20), 1)
    return 2 * 10.0**-decimals * (decimals > 1)


def _is_clipped(observations: np.ndarray) -> np.ndarray:
    """Return the rows in which a real number rests on a round bound, as Walker2d's speeds do. That hides the state."""
    sizes = np.abs(observations)
    is_at_bound = (sizes == sizes.max(axis=0)) & (sizes % 1 == 0) & (observations % 1 != 0).any(axis=0) & (sizes > 1)
    return np.asarray(is_at_bound.any(axis=1))
