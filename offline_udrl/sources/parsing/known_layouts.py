"""The layouts that other libraries write. Each reader tests a signature, and then declares what the columns mean."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Source
from offline_udrl.sources.parsing.column_mapping import convert_to_array

Content = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a library's files mean.

    Attributes:
        name: The library. It is empty for a file of no known layout.
        content: The columns or the episodes, if the reader has rearranged them.
        columns: The name of the column with each role, where the conventional names would mislead.
        ends: The default of `dataset.ends`.
        rows: The default of `dataset.rows`.
        is_discrete: Whether the actions are discrete, if the file says.
        has_fragments: Whether an episode may stop with no flag, at a discontinuity of the next observations.
        missing_step_count: The steps by which an export may shorten an episode that reached the time limit.
        excluded_rows: The number of rows that the reader left out, by reason.
    """

    name: str = ""
    content: Any = None
    columns: dict[str, str] = field(default_factory=dict)
    ends: str = "auto"
    rows: str = "steps"
    is_discrete: bool | None = None
    has_fragments: bool = False
    missing_step_count: int = 1
    excluded_rows: dict[str, int] = field(default_factory=dict)

    def apply_defaults(self, source: Source) -> Source:
        """Return `source` with this layout's declarations in place of the settings that the user left open."""
        user_columns = dict(source.columns or {})
        named_keys = {key for keys in user_columns.values() for key in keys}
        columns = {role: (key,) for role, key in self.columns.items() if key not in named_keys}
        settings: dict[str, Any] = {name: getattr(self, name) for name in ("ends", "rows")}
        settings = {name: value for name, value in settings.items() if getattr(source, name) == "auto"}
        return dataclasses.replace(source, columns=columns | user_columns, **settings)


UNKNOWN_LAYOUT = Layout(rows="auto")


def recognize_layout(content: Content, source: Source) -> Layout:
    """Return the layout whose signature `content` has, or `UNKNOWN_LAYOUT`."""
    if "episode_0/terminations" in content and "total_steps" in content["episode_0"].attrs:
        raise UserError(
            "this is the inner file of a Minari dataset. Keep it as NAME/data/main_data.hdf5 and give NAME."
        )
    if "infos/goal" in content and "timeouts" in content and source.ends == "auto":
        raise UserError(
            "the flags of D4RL's maze files do not end episodes. For antmaze, whose terminals mark the goal, set "
            "dataset.ends=timeouts. For maze2d, whose timeouts mark waypoints, set dataset.ends=limit and "
            "dataset.time_limit. Minari's D4RL/antmaze and D4RL/pointmaze sets need neither."
        )
    readers = (_read_d3rlpy, _read_robomimic, _read_stable_baselines, _read_tianshou, _read_ogbench, _read_d4rl)
    return next(filter(None, (read(content) for read in readers)), recognize_by_names(set(content)))


def recognize_by_names(keys: set[str]) -> Layout:
    """Return the layout that the column names `keys` identify, or `UNKNOWN_LAYOUT`."""
    if {"eps_id", "obs", "new_obs", "actions"} <= keys:
        return Layout(name="RLlib", columns={"observations": "obs", "episode_ids": "eps_id"})
    if {"episode_index", "frame_index", "task_index", "action"} <= keys:  # `next.done` may be set on several frames
        return Layout(name="LeRobot", ends="ids")
    if {"obs", "acts", "terminal"} <= keys and keys & {"indices", "infos"}:  # an episode's `terminal` is one value
        return Layout(name="imitation", columns={"dones": "terminal"})
    if {"masks", "dones_float"} <= keys:
        return Layout(name="jaxrl", columns={"not_terminals": "masks"})
    return UNKNOWN_LAYOUT


def _read_d4rl(content: Content) -> Layout | None:
    """The official files are joined logs. `qlearning_dataset` drops `timeouts`, and each timeout's row."""
    extra_keys = set(content) ^ {"observations", "actions", "rewards", "terminals", "next_observations"}
    if not extra_keys or ("infos/qpos" in content and extra_keys <= {"timeouts", "infos", "metadata"}):
        return Layout(name="D4RL", rows="auto", has_fragments=True, missing_step_count=2)
    return None


def _read_d3rlpy(content: Content) -> Layout | None:
    if "episode_terminals" in content and "discrete_action" in content:  # `terminals` may be set on the last two rows
        return Layout(name="d3rlpy 1.x", ends="ids", is_discrete=bool(content["discrete_action"][()]))
    if "num_episodes" not in content or "columns" not in content:
        return None

    def read_episode(index: int) -> dict[str, Any]:
        episode = {name: content[f"{name}_{index}"][()] for name in ("actions", "rewards", "terminated")}
        fields: list[np.ndarray] = []  # of a tuple observation
        while (key := f"observations_{index}_{len(fields)}") in content:
            fields.append(content[key][()])
        return episode | {"observations": tuple(fields) or content[f"observations_{index}"][()]}

    return Layout(name="d3rlpy 2.x", content=map(read_episode, range(int(content["num_episodes"][()]))))


def _read_robomimic(content: Content) -> Layout | None:
    """`dones` marks success, the end, or both, as the file's author chose. `states` is the simulator's state."""
    if "data/demo_0/actions" not in content or "obs" not in (demonstration := content["data/demo_0"]):
        return None
    columns = {"observations": "obs"} | ({"ignore": "dones"} if "dones" in demonstration else {})
    return Layout(name="robomimic", content=content["data"], columns=columns, ends="ids")


def _read_ogbench(content: Content) -> Layout | None:
    """Episodes have one length, and `terminals` marks their timeouts. `masks` is 0 at the goal, and ends nothing."""
    keys = set(content) - {"qpos", "qvel", "button_states", "oracle_reps", "observations", "actions"}
    keys -= {"rewards", "masks"} if "masks" in keys else set()
    if keys not in ({"terminals"}, {"terminals", "valids"}, {"terminals", "next_observations"}):
        return None
    is_last = np.asarray(content["valids"][:]) == 0 if "valids" in keys else np.asarray(content["terminals"][:]) == 1
    lengths = set(np.diff(np.flatnonzero(is_last), prepend=-1).tolist())
    has_closing_rows = "next_observations" not in keys
    if len(lengths) != 1 or not is_last[-1] or (length := lengths.pop() - has_closing_rows) % 10 or not length:
        return None
    columns = {key: content[key] for key in content if key not in ("terminals", "valids", "masks")}
    return Layout(
        name="OGBench", content=columns | {"timeouts": is_last}, rows="closing" if has_closing_rows else "steps"
    )


def _read_stable_baselines(content: Content) -> Layout | None:
    if {"episode_starts", "episode_returns"} <= set(content):  # one return is listed for each finished episode
        starts = np.ravel(content["episode_starts"][:]) != 0
        ends = np.append(starts[1:], len(content["episode_returns"]) == starts.sum())
        return Layout(name="Stable Baselines", content={**content, "episode_ends": ends})
    if not {"pos", "full", "dones", "timeouts"} <= set(content):
        return None
    capacity, env_count = content["dones"].shape  # a ReplayBuffer has a ring for each environment
    position, is_full = (int(convert_to_array(content[name])[...]) for name in ("pos", "full"))
    size = capacity if is_full else position
    steps = (np.arange(size) + position) % max(size, 1)
    rings = [(steps * env_count + env_index, is_full) for env_index in range(env_count)]
    names = ("observations", "next_observations", "actions", "rewards", "timeouts", "dones")
    columns = {name: _map_leaves(content[name], _merge_leading_axes) for name in names if content.get(name) is not None}
    return _unroll_rings("Stable-Baselines3", columns, columns["dones"], rings, capacity * env_count)


def _read_tianshou(content: Content) -> Layout | None:
    if "_meta/done" not in content or "last_index" not in content:
        return None
    attributes: Any = getattr(content, "attrs", {})
    offsets = content["_offset"][:] if "_offset" in content else [0]  # a vector buffer has a ring for each environment
    sizes = content["_lengths"][:] if "_offset" in content else [attributes["_size"]]
    capacities = np.diff(offsets, append=attributes["maxsize"])
    rings = [
        (offset + (np.arange(size) + last_index - offset + 1) % max(size, 1), size == capacity)
        for offset, size, capacity, last_index in zip(offsets, sizes, capacities, content["last_index"][:], strict=True)
    ]
    columns = {name: column for name, column in content["_meta"].items() if name not in ("info", "policy")}
    return _unroll_rings("Tianshou", columns, columns["done"][:], rings, attributes["maxsize"])


def _unroll_rings(
    name: str, columns: Content, dones: Any, rings: list[tuple[np.ndarray, Any]], capacity: int
) -> Layout:
    """Put the rows of ring buffers in the order of writing.

    Args:
        name: The library.
        columns: Flat columns with `capacity` rows.
        dones: Whether each row ends an episode.
        rings: The rows of each ring, oldest first, and whether it is full. A full ring may have lost its first rows.
        capacity: The number of rows in the file.
    """
    written_count = sum(len(rows) for rows, _ in rings)
    streams = [rows[np.argmax(dones[rows]) + 1 :] if is_full and dones[rows].any() else rows for rows, is_full in rings]
    order = np.concatenate(streams)
    content = {key: _map_leaves(column, lambda array: array[order]) for key, column in columns.items()}
    content["env_ids"] = np.repeat(np.arange(len(streams)), list(map(len, streams)))
    excluded_rows = {
        "were never written": int(capacity - written_count),
        "belong to episodes whose start may have been overwritten": written_count - len(order),
    }
    return Layout(name=name, content=content, excluded_rows=excluded_rows)


def _merge_leading_axes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


def _map_leaves(column: Any, function: Any) -> Any:
    if isinstance(column, Mapping):
        return {key: _map_leaves(branch, function) for key, branch in column.items()}
    return function(np.asarray(column[...]))
