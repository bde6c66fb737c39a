"""Finds the rows that hold no step: padding, rows that only reset, and placeholders at an episode's edge."""

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Dataset
from offline_udrl.sources.parsing.rows import Rows


def exclude_padding(rows: Rows) -> None:
    """Remove the rows that a mask or the listed lengths rule out or, with neither, the rows that hold only a fill."""
    container_ends = rows.breaks | rows.find_changes("groups")
    for (name,), flags in rows.columns["unassigned"].items():
        if rows.source.ends == "auto" and not flags.all() and _is_padding(rows, ~flags, container_ends):
            raise UserError(
                f"the column {name} looks like a padding mask. Set 'dataset.columns={{mask:{name}}}', or "
                f"'dataset.columns={{ignore:{name}}}'."
            )
    if masks := rows.columns.keys() & {"mask", "length_mask"}:
        is_padding = np.any([rows[role] == 0 for role in masks], axis=0)
        is_declared = "mask" not in masks or rows.is_named("mask")
        if not (is_declared or _is_padding(rows, is_padding, container_ends)):
            name = rows.get_name("mask")
            raise UserError(
                f"the column {name} is 0 in rows that hold data. If it is 0 where an episode terminates, set "
                f"'dataset.columns={{not_terminals:{name}}}'. If those rows are padding, set "
                f"'dataset.columns={{mask:{name}}}'. Otherwise set 'dataset.columns={{ignore:{name}}}'."
            )
    else:
        is_padding = _find_unmasked_padding(rows, container_ends)
    if is_padding.all():
        raise UserError("every row is padding. Check that the export finished.")
    if is_padding.any():
        for role in ("terminals", "timeouts", "dones"):  # a flag that is set only on padding marks no end
            if role in rows.columns and rows[role][is_padding].any() and not rows[role][~is_padding].any():
                del rows.columns[role]
        rows.breaks[:-1] |= ~is_padding[:-1] & is_padding[1:]
        rows.exclude(is_padding, "are padding")


def _is_padding(rows: Rows, is_masked: np.ndarray, container_ends: np.ndarray) -> bool:
    """Return whether each run of `is_masked` rows comes after an episode, and holds only a fill or copies."""
    indices, observations = np.flatnonzero(is_masked), rows["observations"]
    starts, stops = np.flatnonzero(np.diff(is_masked, prepend=False, append=False)).reshape(-1, 2).T
    is_placed = rows.flags[starts - 1] | container_ends[stops - 1]
    if not (is_placed & (starts > 0)).all():
        return False
    values, previous = (np.nan_to_num(observations[indices[:2000] - lag]) for lag in (0, 1))
    return bool(((values == values[:1, :1]).all(axis=1) | (values == previous).all(axis=1)).all())


def _find_unmasked_padding(rows: Rows, container_ends: np.ndarray) -> np.ndarray:
    observations, rewards = rows["observations"], rows["rewards"]
    # The fill is 0 or NaN, unless a container ends in a vector of one other value, such as -1.
    last = observations[container_ends]
    fills = last[(last == last[:, :1]).all(axis=1), 0] if last.shape[1] > 1 else []
    fill = fills[0] if len(fills) > 1 and np.ptp(fills) == 0 else 0

    def holds_fill(values: np.ndarray) -> np.ndarray:
        return np.asarray((values == 0) | (values == fill) | (values != values))

    has_fill_observation = holds_fill(observations[:, 0])
    has_fill_observation[has_fill_observation] = (
        np.nan_to_num(observations[has_fill_observation], nan=fill) == fill
    ).all(axis=1)
    is_blank = has_fill_observation & holds_fill(rewards)
    is_blank[is_blank] = holds_fill(rows["actions"][is_blank]).all(axis=1)
    is_flagged = rows.flags
    is_real_valued = (np.nan_to_num(observations[:: len(rows) // 1000 + 1]) % 1 != 0).any()
    if is_real_valued and is_blank.any() and np.array_equal(is_blank, has_fill_observation) and not is_blank[0]:
        # No step has the fill as its observation. A single blank row inside an episode is damage, and not padding.
        is_attached = np.roll(is_blank | is_flagged, 1) | np.roll(is_blank, -1) | container_ends
        return np.asarray(is_blank & is_attached & (np.isfinite(rewards) | _is_padding(rows, is_blank, container_ends)))
    # An episode with a container of its own may be followed by blank rows, or by copies of its last row.
    is_fill, copies = (
        is_blank & ~is_flagged,
        np.flatnonzero(is_flagged[:-1] & is_flagged[1:] & ~container_ends[:-1]) + 1,
    )
    is_fill[copies] = is_blank[copies] | (observations[copies] == observations[copies - 1]).all(axis=1)
    is_padding = np.zeros(len(rows), bool)
    if is_fill.any() and container_ends[:-1].any():
        stops = np.flatnonzero(container_ends) + 1
        for start, stop in zip(np.append(0, stops[:-1]), stops, strict=True):
            first_end = start + np.argmax(is_flagged[start:stop])
            is_padding[first_end + 1 : stop] = is_flagged[first_end] and is_fill[first_end + 1 : stop].all()
    return is_padding


def apply_row_setting(rows: Rows) -> None:
    """Apply `dataset.rows=late` or `dataset.rows=reset`, which change the rows before the episodes are known."""
    if rows.source.rows == "late":
        for role in rows.columns.keys() & {"terminals", "timeouts"}:
            rows.columns[role] = np.roll(rows[role], -1) & ~rows.breaks
    elif rows.source.rows == "reset":
        is_end = rows.flags & ~rows.breaks
        unknown = np.flatnonzero(is_end & (rows["final_index"] < 0))  # the reset row has the final observation
        rows["final_index"][unknown] = len(rows.final_observations) + np.arange(len(unknown))
        rows.final_observations = np.concatenate([rows.final_observations, rows["observations"][unknown + 1]])
        rows.breaks[is_end] |= np.roll(rows.breaks, -1)[is_end]
        rows.columns.pop("jumps", None)
        rows.exclude(np.roll(is_end, 1), "only reset the environment")


def find_placeholder_rows(data: Dataset, limit: int | None, *, is_marked: bool) -> tuple[str, bool]:
    """Return the value of `dataset.rows` that the episodes' first and last rows suggest, and whether it is certain.

    Args:
        data: The episodes, with every row read as a step.
        limit: The time limit of the data.
        is_marked: Whether the file has `is_first` and `is_last`, as those of RLDS and Dreamer do. Each of their
            episodes has a row for its final observation.
    """

    def is_idle(indices: np.ndarray) -> np.ndarray:
        return np.asarray(
            ~np.nan_to_num(data.actions[indices]).any(axis=1) & (np.nan_to_num(data.rewards[indices]) == 0)
        )

    last_rows = data.stops[data.complete] - 1
    inner_rows = np.setdiff1d(np.random.default_rng(0).integers(len(data), size=5000), [data.starts, data.stops - 1])
    has_extra_row = is_marked or (limit is not None and data.lengths.max() == limit + 1)
    for convention, indices in (("lagged", data.starts), ("closing", last_rows)):
        if len(indices) and np.isnan(data.actions[indices]).all():
            return convention, True
        if len(inner_rows) and len(indices) and is_idle(indices).all():
            # A policy may repeat itself in the same state, so only distinct states are evidence.
            distinct_count = len(indices) if has_extra_row else len(np.unique(data.observations[indices[:100]], axis=0))
            if ((is_idle(inner_rows).sum() + 1) / (len(inner_rows) + 2)) ** distinct_count < 1e-3:
                return convention, has_extra_row
    # A closing row may also repeat the last action.
    is_unpaid = data.info.rewarded and len(last_rows) and not data.rewards[last_rows].any()
    return "closing" if has_extra_row and is_unpaid and data.lengths.min() > 1 else "steps", True
