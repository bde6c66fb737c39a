"""Tables with a row for each step: CSV, JSON Lines, Parquet, Arrow and DataFrames. They are read in blocks of rows."""

from __future__ import annotations

import base64
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_udrl.core.errors import UserError, require
from offline_udrl.core.settings import Source
from offline_udrl.sources.parsing.array_layouts import is_episode, read_segments
from offline_udrl.sources.parsing.column_mapping import (
    ID_ROLES,
    ColumnNames,
    Columns,
    combine_parts,
    convert_to_flags,
    resolve_roles,
)
from offline_udrl.sources.parsing.known_layouts import recognize_by_names
from offline_udrl.sources.parsing.raw_dataset import OPTIONAL_ROLES, RawDataset
from offline_udrl.sources.readers.pickled import PlainUnpickler

if TYPE_CHECKING:  # importing it takes a third of a second, which the other formats are spared
    import pandas as pd

BLOCK_CELLS, MIN_BLOCK_ROWS = 2**20, 1000  # pandas has a cost for each column of a block, however few its rows
MAX_CELL_BYTES = 2**28
_LIST_PUNCTUATION = str.maketrans("[](),;", "      ")
_TOTAL = re.compile(r"((grand )?total|sum|mean|average)s?:?", re.IGNORECASE)
_FLAG_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "": None}


def count_block_rows(column_count: int) -> int:
    """Return the number of rows to read at a time."""
    return max(BLOCK_CELLS // max(column_count, 1), MIN_BLOCK_ROWS)


def read_tables(files: Iterable[Iterable[Any]], format: str, source: Source) -> RawDataset:
    """Read the blocks of each of `files`. A block is a DataFrame, or a list of dicts that are steps or episodes."""
    blocks = ((index, block) for index, file in enumerate(files) for block in file if len(block))
    if (first := next(blocks, None)) is None:
        raise UserError("there are no rows. Check that the export finished.")
    keys = list(map(str, first[1][0] if isinstance(first[1], list) else first[1].columns))
    raw = RawDataset.create(format, source, layout := recognize_by_names(set(keys)))
    names, group_numbers = raw.source.columns or {}, itertools.count()

    def read_block(block: Any) -> Iterator[Columns]:
        block = _unpack_rllib_cells(block) if layout.name == "RLlib" else block
        if not isinstance(block, list) and layout.name != "imitation":
            raw.keys = keys
            yield _select_table_columns(block, names)
        elif not is_episode((records := block if isinstance(block, list) else block.to_dict("records"))[0], names):
            yield from read_segments(raw, [records], None)
        else:  # RLlib writes a batch on each line, and other libraries an episode
            for columns in read_segments(raw, records, None):
                yield columns | ({} if layout.name == "RLlib" else {"groups": np.array(next(group_numbers), np.int32)})

    segments = ((index, columns) for index, block in itertools.chain([first], blocks) for columns in read_block(block))
    return raw.concatenate(columns | {"files": np.array(index, np.int32)} for index, columns in segments)


def read_json_blocks(path: Path) -> Iterator[list[dict[str, Any]]]:
    """Yield the objects on the lines of the file, in lists."""

    def parse_line(number: int, line: str) -> dict[str, Any]:
        try:
            return dict(json.loads(line).items())
        except (ValueError, AttributeError, RecursionError):
            raise UserError(
                f"line {number} is not a JSON object. Write one step or one episode on each line."
            ) from None

    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        line_numbers = itertools.count(1)
        while lines := file.readlines(4 * BLOCK_CELLS):
            yield [parse_line(number, line) for line, number in zip(lines, line_numbers, strict=False) if line.strip()]


def read_arrow_blocks(path: Path, format: str) -> Iterator[pd.DataFrame]:
    """Yield the rows of a Parquet or Arrow file. Its extension types and pandas metadata are never acted on."""
    arrow, parquet = (require(name, extra="arrow", what=f"a {format} file") for name in ("pyarrow", "pyarrow.parquet"))
    with arrow.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if format == "Parquet":
            reader = parquet.ParquetFile(file, pre_buffer=False)
            batches = reader.iter_batches(count_block_rows(reader.metadata.num_columns), use_threads=False)
        elif is_stream:
            batches = arrow.ipc.open_stream(file)
        else:
            reader = arrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            for start in range(0, len(batch), size := count_block_rows(batch.num_columns)):
                yield arrow.table(batch.slice(start, size)).flatten().to_pandas(ignore_metadata=True, use_threads=False)


def split_frame(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield the rows of `frame` in blocks. A named index, such as (episode, step), counts among the columns."""
    for start in range(0, len(frame), size := count_block_rows(frame.shape[1])):
        block = frame.iloc[start : start + size]
        yield block.reset_index([name for name in block.index.names if name is not None and name not in block] or [])


def _unpack_rllib_cells(block: Any) -> Any:
    """Decode the columns that RLlib compresses by default: a pickle of an array, in LZ4, in base64."""

    def unpack_cell(cell: Any) -> Any:
        if not (isinstance(cell, str) and cell.startswith("BCJNG")):  # the magic number of LZ4, in base64
            return cell
        arrow = require("pyarrow", extra="arrow", what="RLlib's compressed columns")
        stream = arrow.CompressedInputStream(arrow.BufferReader(base64.b64decode(cell)), "lz4")
        return PlainUnpickler(io.BytesIO(stream.read(MAX_CELL_BYTES))).load()

    keys = ("obs", "new_obs", "actions")
    if isinstance(block, list):
        return [record | {key: unpack_cell(record[key]) for key in keys} for record in block]
    return block.assign(**{key: block[key].map(unpack_cell) for key in keys if block[key].dtype.kind not in "biuf"})


def _select_table_columns(block: pd.DataFrame, names: ColumnNames) -> Columns:
    """Return the columns of `block` by role. Empty rows are skipped, and text without a role is never parsed."""
    block = block.dropna(how="all").rename(columns=str)
    if any(_TOTAL.fullmatch(cell.strip()) for cell in block.tail(1).to_numpy().ravel() if isinstance(cell, str)):
        raise UserError("the last row is a total, and not a step. Remove that row.")
    key_counts = Counter(block.columns)
    roles, columns = resolve_roles(list(key_counts), names), {}
    numeric_keys = {key for key, dtype in block.dtypes.items() if isinstance(dtype, np.dtype) and dtype.kind in "biuf"}
    for role, keys in roles.items():
        if repeated_key := next((key for key in keys if key_counts[key] > 1), None):
            raise UserError(f"there are two columns named {repeated_key}. Rename or remove one.")
        if role in ID_ROLES:
            for key in (key for key in keys if block[key].isna().any()):
                raise UserError(f"{_describe_cell(block[key], block[key].isna())} is empty. Give every row its id.")
            columns[role] = combine_parts(role, [block[key] for key in keys])
        elif numeric_keys.issuperset(keys):
            columns[role] = combine_parts(role, [block[list(keys) if len(keys) > 1 else keys[0]].to_numpy()])
        elif role not in OPTIONAL_ROLES or role == "not_terminals":
            columns[role] = combine_parts(role, [_parse_cells(block[key], block.attrs.get("decimal")) for key in keys])
    other_keys = numeric_keys.difference(*roles.values(), names.get("ignore", ()))
    flags = {(key,): convert_to_flags(block[key]) for key in sorted(other_keys) if key_counts[key] == 1}
    return columns | {"unassigned": {key: column for key, column in flags.items() if column is not None}}


def _parse_cells(column: pd.Series, decimal: str | None) -> np.ndarray:
    """Convert cells that are numbers, flags, lists of numbers, or text that spells one of those. Empty ones are NaN."""

    def split_text(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        if re.match(r"\[|\(.*,", text := cell.strip().lower()):
            return text.translate(_LIST_PUNCTUATION).split()
        return _FLAG_WORDS.get(text, text.translate(str.maketrans(",.", ".,")) if decimal == "," else text)

    def find_shape(cell: Any) -> tuple[int, ...] | None:
        try:
            return np.array(split_text(cell), float).shape
        except (ValueError, TypeError):
            return None

    is_present = column.notna().to_numpy()
    try:
        values = np.array(list(map(split_text, column[is_present].tolist())))
        values = values if values.dtype.kind in "biuf" else values.astype(float)
    except (ValueError, TypeError):
        shapes = (column := column[is_present]).map(find_shape)
        if shapes.notna().all():
            cell = _describe_cell(column, shapes.map(shapes.iloc[0].__ne__))
            raise UserError(f"{cell} has another length than the first cell. Give each the same.") from None
        value = str(column[shapes.isna()].iloc[0])[:60]
        advice = " Use one decimal separator throughout, and none for thousands." * bool(
            re.search(r"\d[,. ']\d", value)
        )
        raise UserError(
            f"{_describe_cell(column, shapes.isna())} holds {value!r}, which is not a number.{advice}"
        ) from None
    if is_present.all():
        return values
    filled = np.full((len(column), *values.shape[1:]), np.nan)
    filled[is_present] = values
    return filled


def _describe_cell(column: pd.Series, is_selected: pd.Series) -> str:
    """Name the first selected cell. Rows count from 1, after the header."""
    row = column.index[is_selected.to_numpy()][0]
    return f"row {row + 1 if isinstance(row, int | np.integer) else row} of the column {column.name}"
