"""Flattens nested groups, lists of episodes or steps, and arrays with two leading axes into one row for each step."""

import itertools
import math
import operator
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Source
from offline_udrl.sources.parsing.column_mapping import (
    FLAG_ROLES,
    ColumnNames,
    Columns,
    MissingRoleError,
    list_keys,
    resolve_roles,
    select_columns,
)
from offline_udrl.sources.parsing.known_layouts import UNKNOWN_LAYOUT, recognize_layout
from offline_udrl.sources.parsing.raw_dataset import RawDataset, check_memory

_SEQUENCES = (list, tuple, deque)


def read_content(content: Any, format: str, source: Source) -> RawDataset:
    """Read a mapping of columns, a list of steps, or a list or a mapping of episodes that are either."""
    if not isinstance(content, (Mapping, *_SEQUENCES)):
        raise UserError(f"expected a dict of columns, or a list of episodes or steps, got a {type(content).__name__}.")
    if len(content) == 1 and isinstance(content, list) and isinstance(content[0], Mapping):
        content = content[0] if recognize_layout(content[0], source).has_fragments else content
    layout = recognize_layout(content, source) if isinstance(content, Mapping) else UNKNOWN_LAYOUT
    raw, content = RawDataset.create(format, source, layout), layout.content or content
    names = raw.source.columns or {}
    if isinstance(content, Mapping):
        content = _find_column_group(content, names)
    if isinstance(content, Iterator) or (
        isinstance(content, _SEQUENCES) and (not content or is_episode(content[0], names))
    ):
        return raw.concatenate(read_segments(raw, content, "groups"))

    content = content if isinstance(content, Mapping) else transpose_steps(content, names)
    raw.keys, columns = list_keys(content), select_columns(content, names)
    if shape := _get_lane_shape(columns):
        return raw.concatenate(_split_lanes(columns, shape, source.time_axis))
    if (stops := _get_listed_stops(columns)) is not None:
        return raw.concatenate(_split_episodes(raw.frames.extract_images(columns), stops))
    raw.columns = columns
    return raw


def read_segments(raw: RawDataset, segments: Iterable[Any], role: str | None) -> Iterator[Columns]:
    """Yield the columns of each of `segments`, with its number in the column `role`, and set `raw.keys`."""
    names = raw.source.columns or {}
    for index, segment in enumerate(filter(len, segments)):
        content = segment if isinstance(segment, Mapping) else transpose_steps(segment, names)
        raw.keys = raw.keys or list_keys(content)
        yield select_columns(content, names) | ({role: np.array(index, np.int32)} if role else {})


def get_natural_sort_key(name: Any) -> list[Any]:
    """Return a key by which demo_2 comes before demo_10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(name))]


def is_episode(item: Any, names: ColumnNames) -> bool:
    """Return whether the first `item` of a list is an episode, and not a step."""
    if not isinstance(item, Mapping):
        has_steps = isinstance(item, _SEQUENCES) and all(isinstance(step, Mapping | tuple | list) for step in item)
        return has_steps and len(set(map(len, item))) < 2
    columns = select_columns(item, names)
    counted = columns["rewards" if "rewards" in columns else "actions"]
    observations = next(iter(columns["observations"].values()))
    if not (counted.shape and observations.shape):
        return False
    is_one_vector = "rewards" not in columns and len(observations.shape) == 1 and observations.dtype.kind == "f"
    return not is_one_vector and (counted.shape[0] != 1 or observations.shape[0] in (1, 2))


def transpose_steps(steps: Sequence[Any], names: ColumnNames) -> dict[str, Any]:
    """Convert a list of steps to a mapping of columns. With `names`, the entries of tuples are named by position."""
    if isinstance(steps[0], Mapping):
        keys = dict.fromkeys(key for step in steps for key in step)
        return {key: _transpose_dicts([step.get(key) for step in steps]) for key in keys}
    if not all(isinstance(step, tuple | list) and len(step) == len(steps[0]) > 2 for step in steps):
        raise UserError("the steps are neither dicts nor tuples of one length. Store each step as a dict.")
    columns = [_transpose_dicts(list(column)) for column in zip(*steps, strict=True)]
    positions = map(str, itertools.count())
    entry_names = getattr(steps[0], "_fields", None) or (positions if "actions" in names else _name_entries(steps))
    return dict(zip(entry_names, columns, strict=False))


def _transpose_dicts(values: list[Any]) -> Any:
    return transpose_steps(values, {}) if all(isinstance(value, Mapping) for value in values) else values


def _name_entries(steps: Sequence[Any]) -> list[str]:
    """A tuple is the observation, the action, the reward and the flags. The next observation is known by its shape
    or, if that is a scalar's, by its values.
    """
    step, keys, roles = steps[0], ["observations", "actions"], ["rewards", "dones"]
    shapes = [None if isinstance(entry, Mapping) else np.shape(entry) for entry in step]
    next_position = shapes.index(shapes[0], 2) if shapes[0] and shapes[0] in shapes[2:] else None
    if shapes[0] == () and len(step) > 4:
        pairs = list(itertools.pairwise(itertools.islice(steps, 1000)))
        next_position = max((3, 2), key=lambda index: sum(first[index] == second[0] for first, second in pairs))
    positions = [index for index in range(2, len(step)) if index != next_position and shapes[index] is not None]
    roles = ["rewards", "terminals", "timeouts"] if len(positions) == 3 else roles
    if shapes[0] is None or not 0 < len(positions) < 4 or isinstance(step[positions[0]], bool | np.bool_):
        raise UserError(
            f"the steps are tuples of {len(step)} values in an unknown order. Give their positions, as in "
            "'dataset.columns={observations:0,actions:1,rewards:2,next_observations:3,dones:4}'."
        )
    role_by_position = dict(zip(positions, roles, strict=False)) | {next_position: "next_observations"}
    return keys + [role_by_position.get(index, "info") for index in range(2, len(step))]


def _find_column_group(content: Mapping[Any, Any], names: ColumnNames) -> Any:
    """Return the group of `content` that has the columns or, if several do, a list of them as episodes."""
    try:
        roles = resolve_roles(list_keys(content), names)
    except MissingRoleError:
        groups = []
        for key in sorted(content, key=get_natural_sort_key):
            try:
                if isinstance(group := content[key], Mapping):
                    groups.append(_find_column_group(group, names))
                elif isinstance(group, list | deque) and group and isinstance(group[0], Mapping | tuple):
                    groups.append(group)
            except MissingRoleError:
                if len(content) == 1 or re.search(r"\d$", str(key)):  # this group's columns make the better message
                    raise
        if not groups:
            raise
        return groups[0] if len(groups) == 1 else groups
    rewards = content.get(roles.get("rewards", [None])[0])
    if isinstance(rewards, tuple):  # `zip(*steps)` gives tuples that are columns, not the fields of a Tuple space
        return {key: list(column) if isinstance(column, tuple) else column for key, column in content.items()}
    if isinstance(rewards, list) and rewards and np.ndim(rewards[0]) and len(set(map(len, rewards))) > 1:
        keys = [key for role_keys in roles.values() for key in role_keys]  # each column is a list of episodes
        return [dict(zip(keys, episode, strict=True)) for episode in zip(*map(content.get, keys), strict=True)]
    return content


def map_columns(columns: Columns, function: Callable[[Any], Any]) -> Columns:
    """Apply `function` to every array of `columns`, and leave out those for which it returns None."""

    results = {
        name: map_columns(column, function) if isinstance(column, dict) else function(column)
        for name, column in columns.items()
    }
    return {name: result for name, result in results.items() if result is not None}


def _load_columns(columns: Columns) -> Columns:
    check_memory(1, sum(math.prod(field.shape) for field in columns["observations"].values()))
    return map_columns(columns, lambda column: column[...])


def _get_lane_shape(columns: Columns) -> tuple[int, int] | None:
    """Return the two leading sizes, if they are [episodes, time] or [time, environments]."""
    observation_shape, action_shape = next(iter(columns["observations"].values())).shape, columns["actions"].shape
    scalar_shapes = [columns[role].shape[:2] for role in ("rewards", *FLAG_ROLES, "mask") if role in columns]
    shape: Any = scalar_shapes[0] if scalar_shapes else action_shape[:2] if len(observation_shape) > 2 else ()
    if len(shape) < 2 or shape[1] == 1 or action_shape[:2] != shape or len(observation_shape) < 2:
        return None
    has_matching_sizes = sorted(np.subtract(observation_shape[:2], shape)) in ([0, 0], [0, 1])
    return shape if has_matching_sizes and (len(observation_shape) > 2 or set(scalar_shapes) == {shape}) else None


def _split_lanes(columns: Columns, shape: tuple[int, int], time_axis: int | None) -> Iterator[Columns]:
    columns = _load_columns(columns)
    if (lengths := columns.pop("lengths", None)) is not None and lengths.shape == shape[:1]:
        columns["length_mask"], time_axis = np.arange(shape[1]) < lengths[:, None], 1
    axis = _find_time_axis(columns, shape) if time_axis is None else time_axis
    columns = map_columns(columns, lambda array: array.swapaxes(0, 1) if array.ndim > 1 and axis == 0 else array)
    lane_count = shape[1 - axis]
    columns = map_columns(columns, lambda array: array if array.shape[:1] == (lane_count,) else None)
    for lane in range(lane_count):
        yield map_columns(columns, operator.itemgetter((lane, ...))) | {"env_ids": np.array(lane, np.int32)}


def _find_time_axis(columns: Columns, shape: tuple[int, int]) -> int:
    """Return the axis that the sizes, the next observations, the flags or the mask show to be time."""
    key, observations = next(iter(columns["observations"].items()))
    if observations.shape[:2] != shape or shape[0] == 1:
        return int(observations.shape[0] == shape[0])
    scalars = {role: columns[role] for role in columns.keys() & {*FLAG_ROLES, "mask"}}
    flags = {role: array.reshape(shape) == 1 for role, array in scalars.items() if array.size == math.prod(shape)}

    def is_continuous_along(axis: int) -> bool:
        observations, next_observations = (
            columns[role][key].swapaxes(0, axis) for role in ("observations", "next_observations")
        )
        matches = next_observations[:-1][:100] == observations[1:][:100]
        return bool(matches.all(axis=tuple(range(2, matches.ndim))).mean() > 0.7)

    def test_axis(axis: int) -> Iterator[bool]:
        yield "next_observations" in columns and is_continuous_along(axis)
        yield any(flags[role].all(axis=1 - axis).any() for role in flags if role != "mask")  # all lanes end together
        yield "mask" in flags and (np.diff(flags["mask"].astype(int), axis=axis) <= 0).all()  # padding comes last

    for is_first_axis, is_second_axis in zip(test_axis(0), test_axis(1), strict=True):
        if is_first_axis != is_second_axis:
            return int(is_second_axis)
    raise UserError(
        f"the arrays begin with the sizes {list(shape)}, and nothing shows which is time. Set dataset.time_axis=0 "
        "for [time, environments], or dataset.time_axis=1 for [episodes, time]."
    )


def _get_listed_stops(columns: Columns) -> np.ndarray | None:
    """Return the episodes' stop rows, if a short column lists their lengths or the rows at which they begin or end."""
    row_count = (columns["actions"].shape or (0,))[0]
    for role in ("lengths", "offsets", "episode_ends"):
        if role in columns and len(shape := columns[role].shape) == 1 and shape[0] < row_count:
            values = columns.pop(role)[:].astype(np.int64)
            stops = np.cumsum(values) if role == "lengths" else values + (values.max(initial=0) == row_count - 1)
            if (np.diff(stops, prepend=0) < 0).any() or stops.max(initial=0) > row_count:
                raise UserError(
                    f"the episode {role} do not fit the {row_count:,} rows. Check that column, or ignore it."
                )
            return np.union1d(stops[stops > 0], [row_count])
    return None


def _split_episodes(columns: Columns, stops: np.ndarray) -> Iterator[Columns]:
    """A column has an entry for each step, for each episode, or for each step and each episode."""
    columns = _load_columns(columns)
    for index, (start, stop) in enumerate(itertools.pairwise([0, *stops])):
        rows_by_size = {len(stops): (index, ...), stops[-1] + len(stops): slice(start + index, stop + index + 1)}
        rows_by_size[stops[-1]] = slice(start, stop)
        episode = map_columns(columns, lambda array, rows=rows_by_size: array[rows.get(len(array), slice(0))])  # type: ignore[misc]
        yield episode | {"groups": np.array(index, np.int32)}
