"""Compares the first observations of a dataset's episodes with the environment's resets."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from offline_udrl.data.dataset import Dataset
from offline_udrl.data.spaces import select_leaf
from offline_udrl.sources.env_check.transitions import decode_categories

RESET_COUNT = 40


class ResetSample:
    """The observations of `RESET_COUNT` resets. It `is_usable` unless resets often lie far from all the others."""

    def __init__(self, data: Dataset, env: gym.Env[Any, Any]) -> None:
        self.data, spec = data, data.info.layout
        self.observations = [copy.deepcopy(env.reset(seed=seed)[0]) for seed in range(RESET_COUNT)]
        self.vectors = decode_categories(spec, spec.flatten(self.observations))
        self.std = decode_categories(spec, data.observations[:: len(data) // 2000 + 1]).std(axis=0)
        self.is_usable = bool(spec.width) and self._is_outside(self.vectors[::2], self.vectors[1::2]).mean() <= 0.1

    def is_unlike_reset(self, rows: np.ndarray) -> np.ndarray:
        """Return whether the observation of each of `rows` is far from every reset."""
        vectors = decode_categories(self.data.info.layout, self.data.observations[rows])
        return self._is_outside(vectors, self.vectors) & self.is_usable

    def has_other_distribution(self) -> bool:
        """Return whether the first observations differ from the resets by 4 standard errors in a mean or deviation."""
        starts = decode_categories(self.data.info.layout, self.data.observations[self.data.starts[:1000]])
        reset_std, start_std = self.vectors.std(axis=0) + 1e-6, starts.std(axis=0) + 1e-6
        error = np.hypot(reset_std / RESET_COUNT**0.5, start_std / len(starts) ** 0.5)
        is_shifted = np.abs(starts.mean(axis=0) - self.vectors.mean(axis=0)) > 4 * error + 1e-3
        is_scaled = np.abs(np.log(start_std / reset_std)) > 4 * np.sqrt(0.5 / len(starts) + 0.5 / RESET_COUNT)
        return len(starts) >= 5 and bool((is_shifted | is_scaled).any())

    def find_row_convention(self) -> str | None:
        """Return the value of `dataset.rows` that would make episodes begin at resets, if they begin one row off."""
        data = self.data
        if len(starts := data.starts[1:][(data.lengths[1:] > 1) & data.complete[:-1]][:500]) < 5:
            return None
        before, at, after = (self.is_unlike_reset(starts + offset).mean() for offset in (-1, 0, 1))
        if at > 0.3 and after <= 0.02 and not data.rewards[starts].any():
            return "reset"
        return "late" if min(at, after) > 0.3 and before <= 0.02 else None

    def describe_image_difference(self) -> str | None:
        """Return how the episodes' first frames differ from the environment's, if they clearly do."""
        data, spec = self.data, self.data.info.layout
        for index, image in enumerate(spec.images):
            resets = image.live(select_leaf(self.observations[:12], image.key)).astype(np.int16)
            starts = data.frames[index][data.observations[data.starts[:12], spec.width + index].astype(int)]
            reset_distance = np.median(
                [_measure_distance(resets[[row]], np.delete(resets, row, axis=0)) for row in range(12)]
            )
            if (distance := _measure_distance(starts, resets)) > 3 * reset_distance + 0.1:
                for change, axis in (("with its colours in reverse order", 1), ("upside down", 2), ("mirrored", 3)):
                    if _measure_distance(np.flip(starts, axis), resets) < distance / 3:
                        return f"the image {image.name!r} is stored {change}. Store it as the environment gives it"
            if distance > 3 * reset_distance + 25:
                return (
                    f"the image {image.name!r} does not look like the environment's. Check the camera and any wrapper"
                )
        return None

    def _is_outside(self, vectors: np.ndarray, resets: np.ndarray) -> np.ndarray:
        margin = 0.5 * np.ptp(resets, axis=0) + 0.1 * self.std + 1e-5 * (1 + np.abs(resets).max(axis=0))
        return np.asarray(
            ((vectors < resets.min(axis=0) - margin) | (vectors > resets.max(axis=0) + margin)).any(axis=1)
        )


def _measure_distance(frames: np.ndarray, others: np.ndarray) -> float:
    """Return the median distance from `frames` to the nearest of `others`, in levels of 255 for each pixel."""
    return float(np.median([np.abs(others - frame).mean(axis=(1, 2, 3)).min() for frame in frames]))
