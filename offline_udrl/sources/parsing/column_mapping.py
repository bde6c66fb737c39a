"""Assigns a role to each column, by its conventional name or by the setting `dataset.columns`."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.data.spaces import MAX_COLUMNS, MAX_NUMBERS, list_leaves

# Case, punctuation and a plural s are ignored.
SPELLINGS = {
    "observations": "observation obs state state_feature observation.state",
    "next_observations": "next_observation next_obs next_state new_obs new_state obs_next observation_next obs2",
    "actions": "action act acs",
    "action_masks": "action_mask info/action_mask infos/action_mask",
    "rewards": "reward rew next.reward",
    "terminals": "terminal termination terminated is_terminal",
    "not_terminals": "not_done not_terminal nonterminal discount",
    "timeouts": "timeout truncation truncated TimeLimit.truncated next.truncated",
    "dones": "done dones_float is_done next.done",
    "episode_ends": "episode_end episode_terminal is_last",
    "episode_starts": "episode_start is_first",
    "episode_ids": "episode_id episode_index episode eps_id traj_id trajectory_id",
    "env_ids": "env_id env_index env_idx",
    "steps": "step t timestep step_id step_index frame_index",
    "mask": "mask valid attention_mask",
    "offsets": "indices index episode_offset",
    "lengths": "length episode_length traj_length",
}
ID_ROLES = ("episode_ids", "env_ids", "groups", "files")  # the readers add the last two
FLAG_ROLES = ("terminals", "timeouts", "dones", "episode_ends")
NESTED_ROLES = ("observations", "next_observations", "unassigned")  # each maps the key of a field to its column

ColumnNames = Mapping[str, Sequence[str]]  # by role, as in `dataset.columns`
Columns = dict[str, Any]  # by role. A column is an array, or an object that slices into one, such as an HDF5 dataset


class MissingRoleError(UserError):
    """No column has the role `observations` or `actions`."""


def list_keys(content: Mapping[Any, Any]) -> list[str]:
    """Return the names of the columns of `content`, including an action mask inside its `info`."""
    mask_paths = [f"{key}/action_mask" for key in ("info", "infos") if key in content]
    return [*map(str, content), *(path for path in mask_paths if find_column(content, path) is not None)]


def find_column(content: Any, path: str) -> Any:
    """Return the entry of `content` at `path`, such as `obs/arm`, or None. A list of dicts gives a list."""
    if isinstance(content, dict) and path in content:
        return content[path]
    if isinstance(content, list) and content and isinstance(content[0], Mapping):
        entries = [find_column(entry, path) for entry in content]
        return None if any(entry is None for entry in entries) else entries
    if not isinstance(content, Mapping):
        return None
    name, _, remainder = path.partition("/")
    if path in content or not remainder:
        return content.get(path)
    return find_column(content.get(name), remainder)


def select_columns(content: Mapping[Any, Any], names: ColumnNames) -> Columns:
    """Return the columns of `content` by role. `unassigned` has the other columns that hold only 0 and 1."""
    keys, columns = list_keys(content), {}
    roles = resolve_roles(keys, names)
    for role, role_keys in roles.items():
        parts = [find_column(content, key) for key in role_keys]
        if all(part is not None for part in parts):
            columns[role] = combine_parts(role, parts)
        elif role in names or role in ("observations", "actions"):
            raise UserError(f"the column {role_keys[0]} is missing or empty. {describe_columns(keys)}")
    assigned_keys = {key for role_keys in (*roles.values(), names.get("ignore", ())) for key in role_keys}
    columns["unassigned"] = {}
    for key in set(map(str, content)) - assigned_keys:
        with contextlib.suppress(UserError):
            if (flags := convert_to_flags(content.get(key))) is not None:
                columns["unassigned"][key,] = flags
    return columns


def combine_parts(role: str, parts: Sequence[Any]) -> Any:
    """Return the one column with `role` that `parts` form. Text ids, and ids in several parts, are hashed."""
    if role == "actions" and isinstance(parts[0], Mapping):
        raise UserError("the actions are nested. List their parts: 'dataset.columns={actions:[action/a,action/b]}'.")
    if role in NESTED_ROLES and len(parts) == 1:
        return {key: convert_to_array(field) for key, field in list_leaves(parts[0])}
    arrays = list(map(convert_to_array, parts))
    if role in ID_ROLES and (len(arrays) > 1 or arrays[0].dtype.kind not in "biuf"):
        import pandas as pd

        frame = pd.DataFrame(dict(enumerate(np.ravel(array[...]) for array in arrays)))
        return pd.util.hash_pandas_object(frame, index=False).to_numpy().reshape(arrays[0].shape)
    if len(arrays) == 1:
        return arrays[0]
    column = np.concatenate(
        [array[...][..., None] if len(array.shape) < 2 else array[...] for array in arrays], axis=-1
    )
    return {(): column} if role in NESTED_ROLES else column


def convert_to_array(column: Any) -> Any:
    """Convert a list, a tensor or a pandas object to an array. A column that is on disk stays there."""
    if hasattr(column, "read_direct"):
        return column
    try:
        array = np.asarray(column.detach().cpu() if hasattr(column, "detach") else column)
        if array.dtype == object:  # rows that are arrays, or numbers with None for a missing one
            array = np.array([np.nan if row is None else row for row in array.tolist()] if array.ndim else array)
        return array
    except ValueError as error:
        raise UserError("the rows of a column differ in shape. Store each column as one array.") from error


def convert_to_flags(column: Any) -> np.ndarray | None:
    """Return `column` as booleans if each of its values is 0, 1 or NaN, and None otherwise."""
    if isinstance(column, Mapping) or not (column := convert_to_array(column)).shape or column.dtype.kind not in "biuf":
        return None
    for values in map(column.__getitem__, (slice(2), slice(None))):  # most columns are ruled out by two rows
        if not ((values == 1) | (values == 0) | (values != values)).all():
            return None
    return np.asarray(values == 1)


def resolve_roles(keys: Sequence[str], names: ColumnNames) -> dict[str, tuple[str, ...]]:
    """Return the `keys` that make up each role, where `names` overrides the conventional names."""
    return _resolve_roles(tuple(keys), tuple((role, tuple(role_names)) for role, role_names in names.items()))


@functools.lru_cache(maxsize=64)  # every episode of a file has the same keys
def _resolve_roles(keys: tuple[str, ...], names: tuple[tuple[str, tuple[str, ...]], ...]) -> dict[str, tuple[str, ...]]:
    roles, key_groups, key_set = {}, _group_keys(keys), set(keys)
    for role, role_names in names:
        if role not in (*SPELLINGS, "ignore"):
            raise UserError(f"dataset.columns has no role {role}. {suggest_names(role, [*SPELLINGS, 'ignore'])}")
        matches = [
            [(name,)] if key_set & {name, name.partition("/")[0]} else key_groups.get(_normalize_name(name))
            for name in role_names
        ]
        if None in matches:
            name = role_names[matches.index(None)]
            raise MissingRoleError(f"dataset.columns names {name}, which is no column. {describe_columns(keys)}")
        roles[role] = tuple(key for groups in matches if groups for key in groups[0])
    named_keys = {key for role_keys in roles.values() for key in role_keys}
    for role in (role for role in SPELLINGS if role not in roles):
        spellings = dict.fromkeys(map(_normalize_name, SPELLINGS[role].split()))
        candidates = [group for name in spellings for group in key_groups.get(name, ()) if named_keys.isdisjoint(group)]
        if len(set(candidates)) > 1:
            options = [re.sub(r"[\W_]*\d+\W*$", "", group[0]) if len(group) > 1 else group[0] for group in candidates]
            settings = " or ".join(f"'dataset.columns={{{role}:{option}}}'" for option in options)
            raise UserError(f"the columns {' and '.join(options)} could each be the {role}. Set {settings}.")
        roles |= {role: candidates[0]} if candidates else {}
    if missing := [role for role in ("observations", "actions") if role not in roles]:
        raise MissingRoleError(f"there are no {missing[0]}. {describe_columns(keys, *missing)}")
    for role, limit in (("observations", MAX_NUMBERS), ("actions", MAX_COLUMNS)):
        if len(roles[role]) > limit:
            raise UserError(f"the {role} have {len(roles[role]):,} columns, and the limit is {limit:,}.")
    return {role: role_keys for role, role_keys in roles.items() if role != "ignore"}


def describe_columns(keys: Sequence[str], *roles: str) -> str:
    """Return a sentence that lists `keys`, and one with the setting that assigns `roles`."""
    positions = {key: position for position, key in enumerate(keys)}
    groups = sorted((group for groups in _group_keys(keys).values() for group in groups), key=lambda g: positions[g[0]])
    labels = [group[0] if len(group) == 1 else f"{group[0]} to {group[-1]}" for group in groups]
    example = ",".join(f"{role}:{'[NAME,NAME]' if role == 'observations' else 'NAME'}" for role in roles)
    setting = f" Name yours, as in 'dataset.columns={{{example}}}'." if roles else ""
    return f"The columns are {', '.join(labels[:40]) or 'none'}.{setting}"


def _normalize_name(name: str) -> str:
    letters = re.sub(r"[\W_]", "", name.lower())
    return letters.removesuffix("s") if len(letters) > 3 else letters


def _group_keys(keys: Sequence[str]) -> dict[str, list[tuple[str, ...]]]:
    """Return the groups of `keys` by normalised name. Numbered keys, such as obs_0 and obs_1, form one group."""
    numbered_keys, groups = defaultdict(list), defaultdict(list)
    for key in keys:
        if match := re.fullmatch(r"(.*[^\W\d_])[\W_]*(\d+)\W*", key):
            numbered_keys[_normalize_name(match[1])].append((int(match[2]), key))
    vectors = {
        stem: tuple(key for _, key in sorted(pairs)) for stem, pairs in numbered_keys.items() if min(pairs)[0] < 2
    }
    vector_keys = {key for group in vectors.values() for key in group}
    for name, group in (*vectors.items(), *((_normalize_name(key), (key,)) for key in keys if key not in vector_keys)):
        groups[name].append(group)
    return groups
