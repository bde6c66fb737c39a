"""Gymnasium spaces as plain data: how an observation becomes a vector, and what an action is."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from offline_udrl.core.errors import UserError
from offline_udrl.data.images import Image, has_image_shape, is_image
from offline_udrl.data.scales import compute_column_statistics, compute_extrema

MAX_COLUMNS = 4096  # of an action
MAX_NUMBERS = 16_384  # in an observation, beside its images
MAX_IMAGES = 8
UNBOUNDED = 1e30  # environments often write float32's largest value for a bound that they do not have

Key = tuple[str | int, ...]  # the way to a leaf through nested Dict and Tuple spaces


def list_leaves(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The leaves of a nested space or value, in the order in which Gymnasium flattens them."""
    if isinstance(tree, Mapping | tuple | spaces.Tuple):
        for name, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from list_leaves(branch, (*key, name))
    else:
        yield key, tree


def select_leaf(values: Sequence[Any], key: Key) -> Sequence[Any]:
    """Return the leaf at `key` of each of the nested `values`."""
    return [functools.reduce(operator.getitem, key, value) for value in values] if key else values


def _get_categories(space: spaces.Space[Any]) -> dict[str, Any]:
    """The number of values, and the first value, of each component of a discrete space."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return {}
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return {"sizes": tuple(np.ravel(sizes).tolist()), "starts": tuple(np.ravel(space.start).tolist())}


@dataclass(frozen=True)
class ObservationField:
    """One leaf of an observation: numbers or, where it has `sizes`, categories."""

    key: Key
    shape: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return "/".join(map(str, self.key)) or "observation"

    @property
    def width(self) -> int:
        return sum(self.sizes) or math.prod(self.shape)

    def flatten(self, values: Any) -> np.ndarray:
        """(n, *shape) -> (n, width), as `gymnasium.spaces.flatten` gives for each row. No digit is lost."""
        rows = np.asarray(values).reshape(len(values), math.prod(self.shape))
        if not self.sizes:
            return rows.astype(np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64, copy=False)
        distinct, inverse = np.unique(rows, axis=0, return_inverse=True)
        space = spaces.MultiDiscrete(list(self.sizes), start=list(self.starts))
        if (distinct % 1 != 0).any() or not all(space.contains(row) for row in distinct.astype(int)):
            raise UserError(f"{self.name} holds values outside its space, {space}. Check the dataset's environment.")
        return np.array([spaces.flatten(space, row) for row in distinct.astype(int)], np.float32)[inverse.ravel()]


@dataclass(frozen=True)
class ObservationSpec:
    """The parts of an observation in column order, and its images. A policy stores it, so key order cannot drift."""

    parts: tuple[ObservationField, ...]
    left_out: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()

    def __post_init__(self) -> None:
        if not (self.width or self.images):
            raise UserError("the observations hold no numbers. Text cannot be learned from; add a numeric part.")
        for part in self.parts:
            if has_image_shape(part.shape) and part.width > 64 * 64:
                raise UserError(
                    f"{part.name} has the shape of an image, {part.shape}, but not its type. Store it as uint8 from 0 "
                    "to 255 or, if it is no image, flatten it."
                )
        if self.width > MAX_NUMBERS:
            raise UserError(
                f"an observation has {self.width:,} numbers and the limit is {MAX_NUMBERS:,}. If they are pixels, "
                "store them as uint8 in the image's own shape."
            )
        if len(self.images) > MAX_IMAGES:
            raise UserError(f"an observation has {len(self.images)} images and the limit is {MAX_IMAGES}.")

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> Self:
        """Describe the Gymnasium observation `space`."""
        parts, left_out, images = [], [], []
        for key, leaf in list_leaves(space):
            if isinstance(leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
                shape = tuple(map(int, leaf.shape or ()))
                if isinstance(leaf, spaces.Box) and is_image(shape, leaf.dtype):
                    images.append(Image(key, shape))
                else:
                    parts.append(ObservationField(key, shape, **_get_categories(leaf)))
            else:
                left_out.append("/".join(map(str, key)))
        return cls(tuple(parts), tuple(left_out), tuple(images))

    def __str__(self) -> str:
        named = ", ".join(f"{part.name}: {part.width}" for part in self.parts if part.key)
        numbers = [f"{self.width} observation columns{f' ({named})' * bool(named)}"] * bool(self.width)
        return " and ".join([*numbers, *(f"the image {image.name!r} of {image.shape}" for image in self.images)])

    @property
    def numbered(self) -> "ObservationSpec":
        """The columns of a dataset, in which each image is the number of its frame."""
        return ObservationSpec(
            (*self.parts, *(ObservationField(image.key, ()) for image in self.images)), self.left_out
        )

    @property
    def pixels(self) -> int:
        return sum(math.prod(image.frame_shape) for image in self.images)

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @functools.cached_property
    def columns(self) -> dict[str, slice]:
        """Where each part lies in the flat vector, by name."""
        stops = np.cumsum([part.width for part in self.parts]).tolist()
        return {part.name: slice(stop - part.width, stop) for part, stop in zip(self.parts, stops, strict=True)}

    @property
    def names(self) -> list[str]:
        return [f"{part.name}_{i}" for part in self.parts for i in range(part.width)]

    @property
    def achieved_goal(self) -> slice:
        """The goal map: `achieved_goal` in a goal environment, and the whole observation elsewhere."""
        return self.columns.get("achieved_goal", slice(0, self.width))

    def join(self, values: Sequence[Any]) -> np.ndarray:
        """One batch for each part -> (n, width)."""
        blocks = [part.flatten(batch) for part, batch in zip(self.parts, values, strict=True)]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)

    def flatten(self, observations: Sequence[Any]) -> np.ndarray:
        """Observations as an environment gives them -> (n, width). Images are left out."""
        if not self.parts:
            return np.empty((len(observations), 0), np.float32)
        return self.join([select_leaf(observations, part.key) for part in self.parts])

    def flatten_with_pixels(self, observations: Sequence[Any]) -> np.ndarray:
        """What a policy takes, (n, width + pixels): the same, followed by each image's frame."""
        frames = [
            image.live(select_leaf(observations, image.key)).reshape(len(observations), -1) for image in self.images
        ]
        return np.hstack([self.flatten(observations), *frames]) if frames else self.flatten(observations)


@dataclass(frozen=True)
class Actions:
    """An action space: bounded numbers (`low`, `high`) or categories (`sizes`, `starts`)."""

    shape: tuple[int, ...]
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if (sum(self.sizes) or self.width) > MAX_COLUMNS:
            raise UserError(f"there are {self}, and the limit is {MAX_COLUMNS:,}.")

    @classmethod
    def of(cls, space: spaces.Space[Any], logged: np.ndarray) -> Self:
        """`logged` actions, (n, width), stand in for bounds that the space leaves infinite."""
        if isinstance(space, spaces.MultiBinary):
            space = spaces.MultiDiscrete(np.full(space.shape, 2))
        elif isinstance(space, spaces.Tuple) and all(isinstance(component, spaces.Discrete) for component in space):
            space = spaces.MultiDiscrete(
                [component.n for component in space], start=[component.start for component in space]
            )
        shape = tuple(map(int, space.shape or ()))
        if categories := _get_categories(space):
            return cls(shape, **categories)
        if not isinstance(space, spaces.Box):
            raise UserError(f"actions in {space} are not supported. Use Box, Discrete, MultiDiscrete or MultiBinary.")
        low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        open_below, open_above = low < -UNBOUNDED, high > UNBOUNDED
        if logged.shape[1] == len(low) and (open_below | open_above).any():
            least, most = compute_extrema(logged)
            low, high = np.where(open_below, least, low), np.where(open_above, most, high)
        return cls(shape, tuple(map(float, low)), tuple(map(float, high)))

    def expand_to_cover(self, logged: np.ndarray) -> Self:
        """The smallest space of the same kind that holds the logged actions."""
        least, most = compute_extrema(logged)
        if self.discrete:
            first = np.minimum(least, 0)
            return dataclasses.replace(self, sizes=tuple((most - first + 1).tolist()), starts=tuple(first.tolist()))
        return dataclasses.replace(self, low=tuple(least.tolist()), high=tuple(most.tolist()))

    def fit_bounds(self, logged: np.ndarray) -> Self:
        """The space that a policy acts in. Where the logged actions use under a quarter of a range, theirs replaces it.

        A network is precise to a fixed share of its range, so bounds that are far too wide would cost it all precision.
        """
        if self.discrete:
            return self
        used, low, high = compute_column_statistics(logged), np.array(self.low), np.array(self.high)
        least, most = used.low.clip(low, high), used.high.clip(low, high)
        wide = most - least < (high - low) / 4
        low, high = np.where(wide, least, low), np.where(wide, most, high)
        return dataclasses.replace(self, low=tuple(low.tolist()), high=tuple(high.tolist()))

    @property
    def discrete(self) -> bool:
        return bool(self.sizes)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        if self.discrete:
            return f"discrete actions ({' x '.join(map(str, self.sizes))} choices from {min(self.starts)})"
        return f"{self.width} continuous action columns in [{min(self.low):.3g}, {max(self.high):.3g}]"

    def admits(self, logged: np.ndarray) -> bool:
        """Whether logged actions can be of this space. Numbers past the bounds can: environments clip them."""
        if logged.shape[1] != self.width:
            return False
        if not self.discrete:
            return True
        least, most = compute_extrema(logged)
        inside = (least >= self.starts).all() and (most < np.add(self.starts, self.sizes)).all()
        return bool(inside and (logged.dtype.kind != "f" or np.array_equal(logged, logged.round())))

    @functools.cached_property
    def _scaling(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        low, high = np.array(self.low, np.float32), np.array(self.high, np.float32)
        return (high + low) / 2, (high - low) / 2, low, high

    def encode(self, logged: np.ndarray) -> np.ndarray:
        """What a network predicts: indices from 0, or numbers clipped and rescaled to [-1, 1]."""
        if self.discrete:
            return logged.astype(np.int64) - np.array(self.starts)
        centre, radius, *_ = self._scaling
        return ((logged - centre) / np.where(radius > 0, radius, 1)).clip(-1, 1)

    def decode(self, encoded: Any) -> Any:
        """The reverse of `encode`, for an array or a tensor of (n, width), within the bounds."""
        like = np.asarray if isinstance(encoded, np.ndarray) else encoded.new_tensor
        if self.discrete:
            return encoded + like(self.starts)
        centre, radius, low, high = map(like, self._scaling)
        return (encoded * radius + centre).clip(low, high)

    def unbatch(self, actions: np.ndarray) -> list[Any]:
        """(n, width) -> n actions for `env.step`."""
        actions = actions.astype(np.int64 if self.discrete else np.float32, copy=False).reshape(-1, *self.shape)
        return actions.tolist() if self.discrete and not self.shape else list(actions)
