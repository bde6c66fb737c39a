"""Says why each episode ended: in a terminal, in a timeout, or cut short."""

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Ending
from offline_udrl.sources.parsing.rows import Rows


def label_endings(rows: Rows, ends: np.ndarray, limit: int | None) -> tuple[np.ndarray, np.ndarray, int | None]:
    """Label the episodes that stop at `ends` or at a break. A break that is not among `ends` is the tail of a log.

    Returns:
        Each episode's length, its `Ending`, and `limit` or, if that is None, the length at which episodes time out.
    """
    last_rows = np.flatnonzero(ends | rows.breaks)
    lengths, is_tail = np.diff(last_rows, prepend=-1), ~(ends | rows.flags)[last_rows]
    returns = np.add.reduceat(np.nan_to_num(rows["rewards"]), last_rows + 1 - lengths)
    is_terminal, is_timeout = rows.terminals[last_rows], rows.timeouts[last_rows]
    is_unflagged, setting = ~(is_terminal | is_timeout), rows.source.unflagged_ends
    if limit and not is_timeout.any():  # one flag serves for both kinds of end
        is_terminal &= ~np.isin(lengths, (limit, limit + 1))
    if (is_inner := ~rows.breaks[last_rows]).sum() >= 3:  # an unfinished last episode must not pass for the best
        is_tail |= is_unflagged & (2 * lengths < lengths[is_inner].min()) & (returns > returns[is_inner].max())

    shared_length = find_shared_length(lengths, ~is_terminal & (~is_tail | (lengths == lengths.max())))
    time_limit, tolerance = limit or shared_length, 0 if is_timeout.any() else rows.layout.missing_step_count
    if time_limit:
        is_complete = lengths >= time_limit - tolerance
    elif rows.flags.any() or setting == "cut":  # only the longest episode can have reached a limit
        is_complete = is_timeout | (~is_tail & (lengths >= lengths.max() - tolerance))
    else:
        is_complete = ~is_tail
    if rows.source.ends in ("flags", "timeouts"):
        is_complete |= is_timeout

    is_early = is_unflagged & ~is_complete & (~is_tail | (setting == "terminal"))
    if setting == "terminal" or (setting == "auto" and "terminals" not in rows.columns):
        is_terminal |= is_early
    stopped_count = (lengths[~is_terminal] == shared_length).sum()
    if limit and stopped_count > 1 and lengths.max() < limit - tolerance and not rows.source.time_limit:
        raise UserError(
            f"{stopped_count:,} episodes stop after {shared_length} steps with no terminal, and the environment's time "
            f"limit is {limit}. To score with the data's limit, set dataset.time_limit={shared_length}. To keep the "
            f"environment's, set dataset.time_limit={limit}."
        )
    if setting == "auto" and is_early.any() and not is_terminal.any():
        has_best_return = returns[is_early].max() > returns[is_complete].max(initial=0)
        if has_best_return or lengths[is_early].sum() > len(rows) / 10:
            raise UserError(
                f"{is_early.sum():,} of {len(lengths):,} episodes stop before the time limit, and no terminal is "
                "flagged. If the task ended there, set dataset.unflagged_ends=terminal. If the log was interrupted, "
                "set dataset.unflagged_ends=cut, which leaves them out of the statistics."
            )
    endings = np.select([is_terminal, is_complete], [Ending.TERMINAL, Ending.TIMEOUT], Ending.CUT)
    return lengths, endings.astype(np.int8), time_limit


def find_shared_length(lengths: np.ndarray, is_candidate: np.ndarray) -> int | None:
    """Return the greatest of `lengths`, if at least two and a quarter of the candidates have it."""
    is_shared = (lengths[is_candidate] == lengths.max()).sum() >= max(2, is_candidate.sum() / 4)
    return int(lengths.max()) if is_shared and lengths.max() > 1 else None
