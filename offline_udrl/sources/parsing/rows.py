"""The rows of a file as plain arrays, in order, with one flag for terminals and one for timeouts."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.scales import narrow_dtype
from offline_udrl.data.spaces import Key, ObservationSpec
from offline_udrl.sources.parsing.array_layouts import map_columns
from offline_udrl.sources.parsing.column_mapping import (
    FLAG_ROLES,
    ID_ROLES,
    NESTED_ROLES,
    Columns,
    convert_to_flags,
    resolve_roles,
)
from offline_udrl.sources.parsing.continuity import MAX_VALUES
from offline_udrl.sources.parsing.raw_dataset import OPTIONAL_ROLES, RawDataset


class Rows:
    """The columns of `raw`, which this takes over.

    Attributes:
        columns: By role. `breaks` marks where a log stops whether or not its episode ended, and `jumps` the rows
            whose next observation is not the following row's observation.
        final_observations: The next observations that the column `final_index` points to.
        excluded_rows: The number of rows that were left out, by reason.
    """

    def __init__(self, raw: RawDataset, spec: ObservationSpec) -> None:
        self.source, self.layout, self.keys = raw.source, raw.layout, raw.keys
        self.roles = resolve_roles(raw.keys, raw.source.columns or {}) if raw.keys else {}
        self.columns, raw.columns = raw.columns, {}
        self.excluded_rows = Counter(raw.layout.excluded_rows)
        is_borrowed = "arrays" in raw.format  # the caller's own arrays may change later
        for role in self.columns.keys() - NESTED_ROLES:
            self.columns[role] = _read_column(role, self.columns[role], must_copy=is_borrowed)
        self.columns["rewards"] = self.columns.get("rewards", np.zeros(len(self))).astype(np.float64, copy=False)
        self._sort_by_ids()
        self.columns["observations"] = _read_observations(spec, self.columns["observations"], must_copy=is_borrowed)
        self.final_observations = self["observations"][:0]
        self.columns["breaks"] = self.find_changes("env_ids")
        if "next_observations" in self.columns:
            self._find_jumps(spec, self.columns.pop("next_observations"), len(raw.frames.writers))
        elif (self.columns.setdefault("final_index", np.full(len(self), -1, np.int32)) >= 0).any():
            self.final_observations = _flatten_fields(spec, raw.final_observations, slice(None))

    def __len__(self) -> int:
        return len(self.columns["actions"])

    def __getitem__(self, role: str) -> np.ndarray:
        return self.columns[role]

    @property
    def terminals(self) -> np.ndarray:
        return self.get_flags("terminals")

    @property
    def timeouts(self) -> np.ndarray:
        return self.get_flags("timeouts")

    @property
    def flags(self) -> np.ndarray:
        """The rows on which any flag says that an episode ends."""
        return self.get_flags("terminals", "timeouts", "dones")

    @property
    def jumps(self) -> np.ndarray:
        return self.get_flags("jumps")

    @property
    def breaks(self) -> np.ndarray:
        return self["breaks"]

    def is_named(self, role: str) -> bool:
        """Return whether the user, or a known layout, named the column with `role`."""
        return role in (self.source.columns or {})

    def get_name(self, role: str) -> str:
        """Return the file's own name for the column with `role`."""
        alternatives = (role, "dones", "not_terminals", "timeouts") if role == "terminals" else (role,)
        return next((self.roles[name][0] for name in alternatives if name in self.roles), role)

    def get_flags(self, *roles: str) -> np.ndarray:
        """Return the rows in which any of the columns `roles` is 1. An absent column has no such row."""
        flags = np.zeros(len(self), bool)
        for role in self.columns.keys() & roles:
            flags |= self[role] == 1
        return flags

    def find_changes(self, role: str) -> np.ndarray:
        """Return the last row of each run of equal ids in the column `role`, or only the last row if there is none."""
        ids = self.columns.get(role, np.zeros(len(self), bool))
        return np.append(ids[1:] != ids[:-1], True)

    def exclude(self, is_excluded: np.ndarray, reason: str) -> None:
        """Remove the rows `is_excluded`, and count them under `reason`."""
        if is_excluded.any():
            self.excluded_rows[reason] += int(is_excluded.sum())
            self.columns = map_columns(self.columns, lambda column: column[~is_excluded])

    def normalize_flags(self) -> None:
        """Replace `dones` and `not_terminals` with `terminals` and `timeouts`, and make every flag boolean."""
        columns = self.columns
        for role in columns.keys() & {*FLAG_ROLES, "episode_starts"}:
            if (flags := convert_to_flags(columns[role])) is None:
                name = self.get_name(role)
                raise UserError(
                    f"the column {name} holds values other than 0 and 1. Store a flag for each step, or set "
                    f"'dataset.columns={{ignore:{name}}}'."
                )
            columns[role] = flags
        if np.any(terminals := columns.pop("not_terminals", 1) == 0):  # a constant discount says nothing of the ends
            self.require_agreement(
                "not_terminals", "terminals", columns.setdefault("terminals", terminals) != terminals
            )
        if "dones" in columns:
            dones = columns.pop("dones")
            if "terminals" in columns:
                columns.setdefault("timeouts", dones & ~columns["terminals"])
            columns.setdefault("terminals", dones & ~self.timeouts)
            self.require_agreement("dones", "terminals", (dones & ~self.flags) | (self.terminals & ~dones))
            # Some libraries leave `dones` unset at a timeout, which then ends one of the longest episodes.
            last_rows = np.flatnonzero(self.flags | self.breaks)
            lengths, is_early = np.diff(last_rows, prepend=-1), np.zeros(len(self), bool)
            is_early[last_rows] = lengths < lengths.max()
            is_early[last_rows[0]] = False  # a log may begin midway
            self.require_agreement("timeouts", "dones", self.timeouts & ~dones & is_early & dones.any())

    def require_agreement(self, role: str, other_role: str, differences: np.ndarray) -> None:
        """Raise `UserError` if the columns with the two roles have any `differences`."""
        if differences.any():
            names = [self.get_name(role), self.get_name(other_role)]
            raise UserError(
                f"the {' and the '.join(names)} disagree on where episodes end, first in row {differences.argmax():,}. "
                f"Leave out the column that means something else, as in 'dataset.columns={{ignore:{names[0]}}}'."
            )

    def _sort_by_ids(self) -> None:
        """Bring together the rows of each environment, and those of each episode."""
        if {"env_ids", "episode_ids", "steps"} <= self.roles.keys() and "steps" in self.columns:
            run_ends = self.find_changes("episode_ids")
            if (run_ends[:-1] | (np.diff(self["steps"]) == 1)).all():  # each episode's rows are together already
                del self.columns["env_ids"]
        if "env_ids" in self.columns and _has_recurring_ids(self["env_ids"], self.find_changes("env_ids")).any():
            self._reorder(np.argsort(self["env_ids"], kind="stable"))
        steps = self.columns.get("steps")
        if steps is not None and len(steps) > 2 and (steps[1:] < steps[:-1]).mean() > 0.8:
            if not self.is_named("steps"):
                name = self.get_name("steps")
                raise UserError(
                    f"the column {name} counts down. If the newest row comes first, set "
                    f"'dataset.columns={{steps:{name}}}'. Otherwise set 'dataset.columns={{ignore:{name}}}'."
                )
            self._reorder(np.arange(len(self))[::-1])
        if "episode_ids" in self.columns:
            self._group_episodes()

    def _group_episodes(self) -> None:
        ids, steps = self["episode_ids"], self.columns.get("steps")
        if "env_ids" in self.columns:  # each environment may count its own episodes
            ids = np.unique(ids, return_inverse=True)[1] + len(ids) * np.cumsum(
                np.roll(self.find_changes("env_ids"), 1)
            )
        run_ends = np.append(ids[1:] != ids[:-1], True)
        recurs = _has_recurring_ids(ids, run_ends)
        if not recurs.any() and (steps is None or (run_ends[:-1] | (steps[1:] > steps[:-1])).all()):
            return
        _, first_rows, inverse = np.unique(ids, return_index=True, return_inverse=True)
        if steps is not None:
            order = np.lexsort((steps, first_rows[inverse]))
            increments = np.diff(steps[order])[np.diff(inverse[order]) == 0]
            if (increments > 0 if self.is_named("steps") else increments == 1).all():
                self._reorder(order)
                return
        file_starts = np.flatnonzero(np.roll(self.find_changes("files"), 1))
        has_several_ids = np.add.reduceat(run_ends & ~self.find_changes("files"), file_starts) > 0
        if len(file_starts) > 1 and has_several_ids.all() and (ids[file_starts] == ids[0]).all():
            return  # each file counts its own episodes
        is_finished = self.get_flags(*FLAG_ROLES) | (False if steps is None else np.roll(steps == steps.min(), -1))
        if self.source.ends != "ids" and (recurs & ~is_finished[run_ends]).any():
            if not self.get_flags(*FLAG_ROLES).any():
                raise UserError(
                    f"ids recur in the column {self.get_name('episode_ids')}. If each run of equal ids is an episode, "
                    "set dataset.ends=ids. If the rows are interleaved or shuffled, name the column that orders them, "
                    "as in 'dataset.columns={steps:NAME}'."
                )
            order, flags = np.argsort(first_rows[inverse], kind="stable"), self.get_flags(*FLAG_ROLES)
            joins_finished_episodes = (flags[order][:-1] & (np.diff(inverse[order]) == 0)).any()
            if not (joins_finished_episodes and flags[run_ends].mean() >= 0.5):  # else each log counts its own ids
                self._reorder(order)

    def _reorder(self, order: np.ndarray) -> None:
        self.columns.pop("files", None)
        self.columns = map_columns(self.columns, lambda column: column[:][order])

    def _find_jumps(self, spec: ObservationSpec, fields: dict[Key, Any], image_count: int) -> None:
        """Compare the next observations in `fields` with the following rows, and keep those that differ."""
        observations, jumps, finals = self["observations"], np.ones(len(self), bool), []
        # The indices of frames must be equal, not only close.
        tolerance = 100 * np.finfo(observations.dtype).eps * (np.arange(spec.width) < spec.width - image_count)
        is_copy = True
        for chunk in split_chunks(*observations.shape):
            with np.errstate(over="ignore"):
                logged = _flatten_fields(spec, fields, chunk).astype(observations.dtype, copy=False)
            is_copy = is_copy and np.array_equal(logged, observations[chunk])
            expected = observations[chunk.start + 1 : chunk.stop + 1]
            differs = (logged[: len(expected)] != expected).any(axis=1)
            rows = np.flatnonzero(differs)
            differs[rows] = ~np.isclose(logged[rows], expected[rows], rtol=tolerance, atol=1e-6).all(axis=1)
            jumps[chunk.start : chunk.start + len(expected)] = differs
            finals.append(logged[jumps[chunk]])
        if is_copy and (jumps & ~self.get_flags(*FLAG_ROLES, "breaks")).any():
            raise UserError(
                f"the columns {self.get_name('observations')} and {self.get_name('next_observations')} are equal in "
                "every row, as when an environment reuses one array. Copy each observation as you log it."
            )
        self.final_observations = np.concatenate(finals)
        self.columns["final_index"] = np.where(jumps, np.cumsum(jumps, dtype=np.int32) - 1, -1)
        self.columns["jumps"] = np.append(jumps[:-1], False)


def require_equal_row_counts(columns: Columns) -> None:
    """Raise `UserError` unless each column has one row for each step. Optional columns of other sizes are removed."""
    if not (row_count := (next(iter(columns["observations"].values())).shape or (1,))[0]):
        raise UserError("there are no rows. Check that the export finished.")
    unassigned = columns.pop("unassigned", {})
    for role, column in list(columns.items()):
        for array in column.values() if role in NESTED_ROLES else [column]:
            is_scalar_column = math.prod(array.shape) == row_count and array.dtype.kind in "biuf"
            if role in ("offsets", "lengths") or (role in (*OPTIONAL_ROLES, *ID_ROLES) and not is_scalar_column):
                del columns[role]
            elif array.shape[:1] != (row_count,):
                size = f"{array.shape[0]:,}" if array.shape else "a single value of"
                raise UserError(f"there are {row_count:,} observations but {size} {role}. Store one row for each step.")
    columns["unassigned"] = {key: flags.ravel() for key, flags in unassigned.items() if flags.size == row_count}


def _read_column(role: str, column: Any, *, must_copy: bool) -> np.ndarray:
    values = np.array(_read_numbers(role, column).reshape(column.shape[0], -1), copy=must_copy or None)
    if role in ("actions", "action_masks"):
        return values
    if values.shape[1] != 1:
        raise UserError(f"the {role} have the shape {column.shape}. Store one number for each step.")
    return values[:, 0]


def _read_observations(spec: ObservationSpec, fields: dict[Key, Any], *, must_copy: bool) -> np.ndarray:
    array = next(iter(fields.values()))
    is_flat = type(array) is np.ndarray and array.shape[1:] == (spec.width,) and not spec.parts[0].sizes
    if is_flat and array.dtype == np.float32 and array.flags.c_contiguous and not must_copy:
        return np.asarray(array)
    observations = np.empty((array.shape[0], spec.width), np.float32)
    for chunk in split_chunks(*observations.shape):
        values = narrow_dtype(_flatten_fields(spec, fields, chunk))
        observations = observations.astype(np.result_type(observations, values), copy=False)
        observations[chunk] = values
    return observations


def _read_numbers(role: str, column: Any, rows: slice = slice(None)) -> np.ndarray:
    """Return `rows` of `column`, or raise `UserError` if it is not numeric."""
    if column.dtype.kind not in "biuf":
        raise UserError(f"the {role} are not plain numbers but {column.dtype}. Store them as a numeric array.")
    return np.asarray(column[rows])


def split_chunks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield slices of rows small enough that a float64 file is never in memory whole."""
    size = max(MAX_VALUES // column_count, 1)
    return (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))


def _flatten_fields(spec: ObservationSpec, fields: dict[Key, Any], rows: slice) -> np.ndarray:
    for part in spec.parts:
        if part.key not in fields or math.prod(fields[part.key].shape[1:]) != math.prod(part.shape):
            raise UserError(f"the field {part.name} does not have the shape {part.shape} throughout.")
    return spec.join([_read_numbers("observations", fields[part.key], rows) for part in spec.parts])


def _has_recurring_ids(ids: np.ndarray, run_ends: np.ndarray) -> np.ndarray:
    """Return whether the id of each run of rows is also that of a later run."""
    recurs = np.ones(run_ends.sum(), bool)
    recurs[np.unique(ids[run_ends][::-1], return_index=True)[1]] = False
    return recurs[::-1]
