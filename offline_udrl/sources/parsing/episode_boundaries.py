"""The one module that decides where episodes end.

The order of authority is `dataset.ends`, then ids or groups, then flags. Only where those are silent do jumps of the
next observation, file ends or a count of steps decide. A contradiction is refused with the setting that settles it.
"""

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.sources.parsing import row_checks
from offline_udrl.sources.parsing.column_mapping import describe_columns
from offline_udrl.sources.parsing.continuity import find_early_resets
from offline_udrl.sources.parsing.endings import find_shared_length
from offline_udrl.sources.parsing.rows import Rows

MAX_UNCHECKED_LENGTH = 5000  # with no timeouts and no limit, a longer episode may be many that were joined
_EVIDENCE = {  # by the value of `dataset.ends` that trusts it
    "ids": "episode ids, groups or step counts",
    "flags": "end flags",
    "timeouts": "timeout flags",
    "jumps": "jumps of the next observation",
    "files": "file ends",
    "limit": "counts to dataset.time_limit",
}


def find_episode_ends(rows: Rows, limit: int | None) -> tuple[np.ndarray, str]:
    """Return whether each row ends an episode, and the evidence in words.

    Args:
        rows: The file's rows.
        limit: The time limit that the user, the file or the environment states.
    """
    declared_ends = _find_declared_ends(rows)
    if rows.source.ends != "auto":
        return _apply_setting(rows, limit, declared_ends), _EVIDENCE[rows.source.ends]
    row_checks.check_row_order(rows, declared_ends)
    row_checks.check_flag_position(rows, declared_ends if declared_ends.any() else rows.jumps)
    row_checks.check_step_gaps(rows, declared_ends | rows.flags | rows.jumps)
    if declared_ends.any():
        for setting, role, ends in (("flags", "terminals", rows.flags), ("jumps", "next_observations", rows.jumps)):
            if (inner_ends := ends & ~declared_ends & ~rows.breaks).any():
                raise UserError(
                    f"{inner_ends.sum():,} {_EVIDENCE[setting]} lie inside the episodes that the ids or groups "
                    f"declare, first in row {inner_ends.argmax():,}. If the episodes go on there, set "
                    f"dataset.ends=ids. If they end there, set dataset.ends={setting}. If that column means something "
                    f"else, set 'dataset.columns={{ignore:{rows.get_name(role)}}}'."
                )
        return declared_ends, _EVIDENCE["ids"]

    row_checks.check_terminals(rows)
    row_checks.check_missing_terminals(rows, limit)
    setting = "jumps" if "jumps" in rows.columns else "files"
    weak_ends = _find_weak_ends(rows, limit, setting)
    ends = rows.flags | weak_ends
    descriptions = [_EVIDENCE[name] for name, mask in (("flags", rows.flags), (setting, weak_ends)) if mask.any()]
    if not (rows.jumps.any() or rows.timeouts.any()):
        row_checks.check_unassigned_columns(rows, ends)
        if period := _find_timeout_period(rows, ends | rows.breaks, limit):
            counted_ends = _count_steps(ends | rows.breaks, period)
            return ends | counted_ends, " and ".join([*descriptions, f"a count of {period} steps"])
    if not rows.flags.any() and (ends | rows.breaks)[:-1].any():  # each lane, file or segment is an episode
        ends |= rows.breaks
    return ends, " and ".join(descriptions) or "the shape of the arrays"


def _apply_setting(rows: Rows, limit: int | None, declared_ends: np.ndarray) -> np.ndarray:
    """Return the ends by the evidence that `dataset.ends` names."""
    setting, ends = rows.source.ends, declared_ends
    if setting in ("timeouts", "limit"):
        rows.columns["terminals"] = np.zeros(len(rows), bool)
    if setting == "limit" and limit:
        return _count_steps(rows.breaks, limit)
    if setting == "jumps" and (rows.flags & rows.jumps).any():
        ends = ends | rows.jumps | rows.timeouts
    elif setting != "ids":
        ends = ends | rows.flags | (rows.jumps if setting == "jumps" else False)
    if setting == "files" and "files" in rows.columns:
        ends = ends | rows.find_changes("files")
    if setting == "limit" or not ends.any():
        advice = describe_columns(rows.keys, "dones")
        raise UserError(f"dataset.ends={setting} needs {_EVIDENCE[setting]}, and there are none. {advice}")
    return ends


def _find_declared_ends(rows: Rows) -> np.ndarray:
    """Return the ends that groups, ids, boundary flags and a step counter declare. They must all agree."""
    ends_by_role = _list_declarations(rows)
    # A column that never changes declares nothing, unless the file is one episode.
    inner_ends_by_role = {role: ends for role, ends in ends_by_role.items() if (ends & ~rows.breaks).any()}
    if inner_ends_by_role or (rows.flags | rows.jumps | rows.find_changes("files"))[:-1].any():
        ends_by_role = inner_ends_by_role
    ends = np.any([np.zeros(len(rows), bool), *ends_by_role.values()], axis=0)
    if not ends_by_role.keys() & {"groups", "episode_ends"}:
        # Where flags exist, an id does not show that the last episode of a log finished.
        ends[rows.breaks] = "episode_ids" in ends_by_role and not rows.columns.keys() & {"terminals", "timeouts"}
    if rows.source.ends not in ("auto", "ids") or not ends_by_role:
        return np.asarray(ends)

    first_role, *other_roles = ends_by_role
    for role in other_roles:
        rows.require_agreement(role, first_role, (ends_by_role[role] != ends_by_role[first_role]) & ~rows.breaks)
    if rows.source.ends == "ids":
        return np.asarray(ends)
    unflagged_ends = ends & ~rows.flags & ~rows.breaks
    if first_role != "groups" and rows.flags.any() and rows.jumps.any():
        rows.require_agreement(first_role, "next_observations", unflagged_ends & ~rows.jumps)
    unflagged_count = unflagged_ends.sum()
    tolerated_count = rows.flags.sum() if first_role == "episode_ids" else 0  # some episodes may be unfinished
    if first_role != "groups" and rows.timeouts.any() and unflagged_count > tolerated_count:
        name = rows.get_name(first_role)
        raise UserError(
            f"the column {name} ends {unflagged_count:,} episodes where no flag does. If it is right, set "
            f"dataset.ends=ids. Otherwise set 'dataset.columns={{ignore:{name}}}'."
        )
    return np.asarray(ends)


def _list_declarations(rows: Rows) -> dict[str, np.ndarray]:
    """Return the ends that each column declares, by its role."""
    ends_by_role: dict[str, np.ndarray] = {}
    for role in (role for role in ("groups", "episode_ids") if role in rows.columns):
        ends_by_role[role] = rows.find_changes(role)
    if "episode_ends" in rows.columns:
        ends_by_role["episode_ends"] = rows["episode_ends"]
    if "episode_starts" in rows.columns:
        ends_by_role["episode_starts"] = np.append(rows["episode_starts"][1:], False)
    if "steps" in rows.columns:  # a counter rises by 1, and always restarts at the same value
        increments = np.append(np.diff(rows["steps"].astype(float)), 1)
        restarts = (increments <= 0) & ~rows.breaks
        is_counter = rows.is_named("steps") or (increments[(increments > 0) & ~rows.breaks] == 1).all()
        if is_counter and (increments[:-1] > 0).any() and len(np.unique(rows["steps"][np.roll(restarts, 1)])) == 1:
            ends_by_role["steps"] = restarts
    if "episode_ids" in ends_by_role:  # an id may be used again in the next file
        ends_by_role["episode_ids"] |= rows.find_changes("files") & (rows.flags | ends_by_role.get("steps", False))
    return ends_by_role


def _find_weak_ends(rows: Rows, limit: int | None, setting: str) -> np.ndarray:
    """Return the unflagged jumps or file ends. Beside flags, they may only stand for timeouts."""
    weak_ends = (rows.jumps if setting == "jumps" else rows.find_changes("files")) & ~rows.flags & ~rows.breaks
    if rows.flags.any() and not rows.layout.has_fragments:
        last_rows = np.flatnonzero(rows.flags | weak_ends | rows.breaks)
        lengths, is_weak = np.diff(last_rows, prepend=-1), weak_ends[last_rows]
        timeout_length = limit or (setting == "jumps" and find_shared_length(lengths, is_weak)) or np.inf
        if (is_early := is_weak & (lengths < timeout_length - rows.layout.missing_step_count)).any():
            raise UserError(
                f"{is_early.sum():,} {_EVIDENCE[setting]} have no end flag, first in row {last_rows[is_early][0]:,}. "
                f"If episodes stop there, as in joined logs or a ring buffer, set dataset.ends={setting}. If they go "
                "on, set dataset.ends=flags."
            )
    return np.asarray(weak_ends)


def _find_timeout_period(rows: Rows, ends: np.ndarray, limit: int | None) -> int | None:
    """Return the count of steps at which to split a file that marks no timeouts, or None if it needs no count.

    The user must have given the limit, or the observations must reset at the environment's.
    """
    max_length = int(np.diff(np.flatnonzero(ends), prepend=-1).max())
    period = _measure_reset_period(rows, ends, limit)
    if limit and period == limit - 1:  # an export dropped each timeout's row
        return period
    if limit and (period == limit or (rows.source.time_limit and limit % (period or 1) == 0)):
        return limit if max_length > limit + 1 else None
    if period:
        raise UserError(
            f"no timeouts are flagged, yet the observations jump every {period} steps. If episodes end there, set "
            f"dataset.time_limit={period}. If they go on, set dataset.ends={'flags' if rows.flags.any() else 'limit'}."
        )
    is_unmarked = not (limit or rows.flags.any() or ends[:-1].any())
    if is_unmarked or max_length > (limit + 1 if limit else MAX_UNCHECKED_LENGTH):
        alternative = ", or dataset.ends=flags if its episodes are that long" if rows.flags.any() else ""
        raise UserError(
            f"the data runs for {max_length:,} steps with no end marked. Set dataset.time_limit to the limit that it "
            f"had{alternative}. {describe_columns(rows.keys, 'dones')}"
        )
    return None


def _measure_reset_period(rows: Rows, ends: np.ndarray, limit: int | None) -> int | None:
    """Return the number of steps after which the observations reset with no end marked, if that is regular."""
    is_reset = find_early_resets(rows["observations"])
    indices = np.flatnonzero(is_reset | ends[: len(is_reset)])
    usual_gap = int(np.bincount(np.diff(indices, prepend=-1)[~ends[indices]], minlength=1).argmax())
    for period in (usual_gap, limit, limit - 1) if limit else (usual_gap,):
        confirmations = is_reset[_count_steps(ends, max(period, 1))[: len(is_reset)]]
        if period > 1 and len(confirmations) >= (2 if period == limit else 3) and confirmations.mean() > 0.8:
            return period
    return None


def _count_steps(ends: np.ndarray, period: int) -> np.ndarray:
    """Return the rows, other than `ends`, at which a multiple of `period` steps has passed since the last end."""
    positions = np.arange(1, len(ends) + 1)
    last_stops = np.maximum.accumulate(np.append(0, np.where(ends, positions, 0)[:-1]))
    return np.asarray(((positions - last_stops) % period == 0) & ~ends)
