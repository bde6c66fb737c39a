"""Signs that the flags or the order of the rows do not mean what they seem to. These checks only ever refuse."""

import re

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.sources.parsing.continuity import find_early_resets, find_interleaving
from offline_udrl.sources.parsing.rows import Rows

_ID_NAME = re.compile(r"(eps?|episode|traj|trajectory|rollout|run|trial|demo|game|session|env)_?(id|idx|index|no|num)?")
_ORDER_REMEDY = "Name the column that tells them apart, as in 'dataset.columns={env_ids:NAME}', or reorder the rows."


def check_flag_position(rows: Rows, resets: np.ndarray) -> None:
    """Refuse flags that lie one row off the `resets` or, if there are none, off the observations' discontinuities."""
    flags = rows.flags & ~rows.breaks
    if rows.source.rows != "auto" or flags.sum() < 3:
        return
    resets = resets if resets[:-1].any() else find_early_resets(rows["observations"])
    indices = np.flatnonzero(flags[: len(resets) - 1])
    before, at, after = (resets[indices + offset].sum() / max(len(indices), 3) for offset in (-1, 0, 1))
    is_unpaid, is_after_flag = np.nan_to_num(rows["rewards"]) == 0, np.roll(flags, 1)
    if is_unpaid[is_after_flag].all() and (after > 0.6 + at or np.array_equal(is_unpaid, is_after_flag)):
        raise UserError(
            "the row after each end flag has no reward. If it only resets the environment, as in Gymnasium's vector "
            "environments, set dataset.rows=reset. If it is a step, set dataset.rows=steps."
        )
    if before > 0.5 and at <= 0.02:
        raise UserError(
            "the episodes seem to end one row before their flags. If a flag marks the first row of the next episode, "
            "as in CleanRL's PPO, set dataset.rows=late. If the newest row comes first, name the column that orders "
            "the rows, as in 'dataset.columns={steps:NAME}'. Otherwise set dataset.rows=steps."
        )


def check_terminals(rows: Rows) -> None:
    """Refuse terminals after which the episode evidently goes on."""
    terminals, name = rows.terminals & ~rows.breaks, rows.get_name("terminals")
    continued = terminals & ~rows.jumps
    repeated_count = (continued & np.roll(terminals, -1)).sum()
    if repeated_count > max(2, 0.8 * terminals.sum()) and not (terminals | rows.breaks).all():
        success_setting = "dataset.ends=timeouts" if rows.timeouts.any() else f"'dataset.columns={{ignore:{name}}}'"
        raise UserError(
            f"the column {name} is set on runs of rows. If it marks success, as in D4RL's antmaze files, set "
            f"{success_setting}. If it is 0 at the ends, set 'dataset.columns={{not_terminals:{name}}}'. If each of "
            "those rows is an episode, set dataset.ends=flags."
        )
    # If no terminal jumps, the next observations are those after a reset, and show nothing.
    if (terminals & rows.jumps).any() and continued.sum() > terminals.sum() / 10:
        raise UserError(
            f"after {continued.sum():,} of {terminals.sum():,} terminals the next observation is the following row's, "
            "as when a lost life is flagged. If the episodes go on there, set dataset.ends=jumps. If they end there, "
            "set dataset.ends=flags."
        )


def check_row_order(rows: Rows, ends: np.ndarray) -> None:
    """Refuse rows that are shuffled, or interleaved from parallel environments."""
    has_ids = rows.columns.keys() & {"groups", "episode_ids"}
    if not (rows.jumps.any() or has_ids) and (env_count := find_interleaving(rows["observations"])):
        raise UserError(f"the rows are interleaved from {env_count} environments. {_ORDER_REMEDY}")
    # The logs of different environments never continue each other, except by chance among a few states.
    if "env_ids" in rows.roles and rows.jumps.any() and (rows["observations"][:1000] % 1).any():
        interruptions = (rows.breaks | rows.jumps) & ~rows.flags
        is_continued = (rows["final_index"] < 0).any(where=interruptions) or _are_resumed(rows, interruptions)
        rows.require_agreement("env_ids", "next_observations", interruptions & is_continued)
    unexplained_jumps = rows.jumps & ~ends & ~rows.flags & ~rows.breaks
    jump_count = unexplained_jumps.sum()
    if jump_count >= 4 and (jump_count > 0.6 * len(rows) or _are_resumed(rows, unexplained_jumps)):
        raise UserError(
            f"in {jump_count:,} of {len(rows):,} rows the next observation is not the following row's, with no end "
            f"flagged: the rows are shuffled, or interleaved from parallel environments. {_ORDER_REMEDY}"
        )


def _are_resumed(rows: Rows, interruptions: np.ndarray) -> bool:
    """Return whether most next observations of the rows `interruptions` begin another segment of the file."""
    is_start = np.roll(rows.jumps | rows.breaks, 1)
    # An observation that several segments begin with is a start state, not the continuation of one episode.
    starts, counts = np.unique(rows["observations"][is_start][:20_000], axis=0, return_counts=True)
    continuations = {observation.tobytes() for observation in starts[counts == 1]}
    interrupted = rows.final_observations[rows["final_index"][interruptions][:20_000]]
    return sum(observation.tobytes() in continuations for observation in interrupted) > len(interrupted) / 2


def check_step_gaps(rows: Rows, ends: np.ndarray) -> None:
    """Refuse a step counter that skips values inside the episodes that stop at `ends`."""
    increments = np.diff(rows["steps"])[~(ends | rows.breaks)[:-1]] if "steps" in rows.columns else np.empty(0)
    if (increments > 1).any() and (increments == 1).mean() > 0.8:
        name = rows.get_name("steps")
        raise UserError(
            f"the column {name} skips values {(increments > 1).sum():,} times, so rows seem to be missing. Restore "
            f"them or, if none are missing, set 'dataset.columns={{ignore:{name}}}'."
        )


def check_missing_terminals(rows: Rows, limit: int | None) -> None:
    """Refuse timeouts at uneven lengths past `limit`, in a file that cannot flag the ends between them."""
    lengths = np.diff(np.flatnonzero(rows.timeouts | rows.jumps | rows.breaks), prepend=-1)
    if (
        limit
        and "terminals" not in rows.columns
        and rows.timeouts.any()
        and lengths.max() > limit + 1
        and np.ptp(lengths[:-1] if len(lengths) > 2 else lengths)
    ):
        raise UserError(
            f"up to {lengths.max():,} steps pass between timeouts, the limit is {limit:,}, and no column marks the "
            "terminals. Add one or, if the episodes are that long, set dataset.ends=flags."
        )


def check_unassigned_columns(rows: Rows, ends: np.ndarray) -> None:
    """Refuse to count steps, or to rely on terminals alone, while a column with no role may mark the episodes."""
    if "timeouts" in rows.columns and ends.any():
        return
    assigned_keys = {key for keys in (*rows.roles.values(), *(rows.source.columns or {}).values()) for key in keys}
    role_by_name = {key: "episode_ids" for key in set(rows.keys) - assigned_keys if _ID_NAME.fullmatch(key.lower())}
    for (name,), flags in rows.columns["unassigned"].items():
        is_inverted = flags.mean() > 0.5
        rare_rows = flags != is_inverted
        if (rare_rows & ~ends).any() and rare_rows.mean() < 1 / 3:
            role_by_name.setdefault(name, "not_terminals" if is_inverted else "episode_starts" if flags[0] else "dones")
    for name, role in sorted(role_by_name.items()):
        raise UserError(
            f"the column {name} may mark the episodes. If so, set 'dataset.columns={{{role}:{name}}}'. Otherwise set "
            f"'dataset.columns={{ignore:{name}}}'."
        )
