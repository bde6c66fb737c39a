"""What every reader produces: columns with a row for each step, by role."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
from gymnasium import Space

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Source
from offline_udrl.data.dataset import Reference
from offline_udrl.data.scales import narrow_dtype
from offline_udrl.data.spaces import Key, ObservationSpec
from offline_udrl.envs.environment import Environment
from offline_udrl.sources.frames import FrameStore
from offline_udrl.sources.parsing.column_mapping import ID_ROLES, NESTED_ROLES, Columns
from offline_udrl.sources.parsing.known_layouts import UNKNOWN_LAYOUT, Layout

# A column with one of these roles is ignored unless it has one number for each step.
OPTIONAL_ROLES = ("unassigned", "steps", "offsets", "lengths", "not_terminals")


@dataclass(kw_only=True)
class RawDataset:
    """A dataset before validation.

    Attributes:
        source: The user's settings, with the defaults of `layout`.
        keys: The file's own column names, for messages.
        final_observations: By field, the observations that episodes store after their last action. The column
            `final_index` has the position here for each row that one follows, and -1 for the others.
        env: The environment that the file names for scoring.
        collection_limit: The time limit that the file says it was recorded with.
        requirements: The packages that the file says it was recorded with.
    """

    format: str
    source: Source
    frames: FrameStore
    layout: Layout = UNKNOWN_LAYOUT
    columns: Columns = field(default_factory=dict)
    keys: Sequence[str] = ()
    final_observations: dict[Key, np.ndarray] = field(default_factory=dict)
    name: str | None = None
    observation_spec: ObservationSpec | None = None
    action_space: Space[Any] | None = None
    env: Environment | None = None
    collection_limit: int | None = None
    requirements: tuple[str, ...] = ()
    reference: Reference | None = None
    caveats: list[str] = field(default_factory=list)

    @classmethod
    def create(cls, format: str, source: Source, layout: Layout = UNKNOWN_LAYOUT) -> "RawDataset":
        """Return a dataset with no rows yet."""
        format = f"{layout.name} ({format})" if layout.name else format
        return cls(
            format=format, source=layout.apply_defaults(source), frames=FrameStore(source.image_size), layout=layout
        )

    def concatenate(self, segments: Iterable[Columns]) -> "RawDataset":
        """Set `columns` to `segments`, end to end. A segment of T steps may have T or T + 1 observations."""
        buffers: dict[tuple[str, Key], _ColumnBuffer] = {}
        finals: dict[Key, dict[int, np.ndarray]] = defaultdict(dict)
        first_rows: dict[Key, np.ndarray] = {}
        row_count = 0
        for index, segment in enumerate(segments):
            if not (step_count := len(segment[counted_role := "rewards" if "rewards" in segment else "actions"])):
                continue
            row_count += step_count
            for role, column in self.frames.extract_images(segment).items():
                for key, stored in column.items() if role in NESTED_ROLES else [((), column)]:
                    values = stored[...]
                    if role in OPTIONAL_ROLES and values.shape not in ((step_count,), (step_count, 1)):
                        continue
                    if not values.shape:  # an id of the whole segment, or a flag of its last step
                        values = np.append(np.full(step_count - 1, values * (role in ID_ROLES), values.dtype), values)
                    if role in NESTED_ROLES and values.dtype == np.float64:
                        values = narrow_dtype(values, first_rows.setdefault(key, values[:1].copy()))
                    if role == "observations" and len(values) == step_count + 1:
                        finals[key][row_count - 1] = values[-1].copy()
                    if len(values) - step_count not in (0, role in ("observations", "action_masks")):
                        raise UserError(f"episode {index} has {step_count} {counted_role} but {len(values)} {role}.")
                    if (role, key) not in buffers:
                        buffers[role, key] = _ColumnBuffer(role, values)
                    buffers[role, key].append(values[:step_count])
        if not row_count:
            raise UserError("there are no rows. Check that the export finished.")

        for (role, key), buffer in buffers.items():
            if buffer.row_count == row_count:
                values = buffer.trim()
                self.columns[role] = self.columns.get(role, {}) | {key: values} if role in NESTED_ROLES else values
            elif role not in OPTIONAL_ROLES:
                raise UserError(f"only some episodes have {role}. Give every episode the same columns.")
        if finals.keys() == self.columns["observations"].keys():
            rows = sorted(set.intersection(*map(set, finals.values())))
            self.final_observations = {key: np.array([by_row[row] for row in rows]) for key, by_row in finals.items()}
            self.columns["final_index"] = np.full(row_count, -1, np.int32)
            self.columns["final_index"][rows] = np.arange(len(rows))
        return self


class _ColumnBuffer:
    """A column that grows in place. Joining a list of segments at the end would double the memory."""

    def __init__(self, role: str, example: np.ndarray) -> None:
        self.role, self.row_count, self.values = role, 0, np.empty((0, *example.shape[1:]), example.dtype)

    def append(self, values: np.ndarray) -> None:
        if (shape := values.shape[1:]) != self.values.shape[1:]:
            raise UserError(f"column {self.role}: expected row shape {self.values.shape[1:]}, got {shape}.")
        if values.dtype != self.values.dtype:
            self.values = self.values.astype(np.result_type(self.values, values), copy=False)
        start, self.row_count = self.row_count, self.row_count + len(values)
        if self.row_count > len(self.values):
            if self.row_count > 10**6:
                check_memory(self.row_count // 2, math.prod(shape))
            self.values.resize((self.row_count + self.row_count // 8, *shape), refcheck=False)
        self.values[start : self.row_count] = values

    def trim(self) -> np.ndarray:
        self.values.resize((self.row_count, *self.values.shape[1:]), refcheck=False)
        return self.values


def check_memory(step_count: int, column_count: int) -> None:
    """Raise `UserError` if two float32 copies of a table of this size do not fit in the free memory."""
    required, available = 2 * 4 * step_count * (column_count + 2), psutil.virtual_memory().available
    if required > available:
        raise UserError(
            f"{step_count:,} steps of {column_count:,} values need {required / 2**30:,.1f} GiB of memory, and "
            f"{available / 2**30:,.1f} GiB is free. Keep fewer episodes, or use a larger machine."
        )
