"""CSV files as people save them: with title lines, comments, a row of units, or decimal commas."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from offline_udrl.core.errors import UserError
from offline_udrl.sources.parsing.column_mapping import ID_ROLES, ColumnNames, MissingRoleError, resolve_roles
from offline_udrl.sources.readers.tables import count_block_rows

if TYPE_CHECKING:
    import pandas as pd

MAX_TITLE_LINES = 100
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d*,\d+([eE][-+]?\d+)?")  # 1,234 could be a thousand
_UNIT = re.compile(r"(?!nan$|null$|true$|false$|yes$|no$)[\[(]?[^\d\[(.+-].*|-|[\[(]-?[\])]|1/\D.*|", re.IGNORECASE)


def read_csv_blocks(path: Path, names: ColumnNames) -> Iterator[pd.DataFrame]:
    """Yield the rows of the file as DataFrames. `attrs["decimal"]` is the decimal separator of each."""
    import pandas as pd

    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        keys, delimiter = _read_header(file, names)
        roles, positions = resolve_roles(keys, names), {key: position for position, key in enumerate(keys)}
        id_positions = [positions[key] for role in ID_ROLES for key in roles.get(role, ())]
        number_positions = [
            positions[key] for role in ("observations", "actions", "rewards") for key in roles.get(role, ())
        ]
        decimal, row_count = "", 0
        for text in filter(None, _read_text_blocks(file, delimiter, len(keys))):
            if not decimal:
                records = csv.reader(io.StringIO(text[: 2**18]), delimiter=delimiter, skipinitialspace=True)
                rows = [[row[index].strip() for index in number_positions if index < len(row)] for row in records]
                text = text.partition("\n")[2] if all(map(_UNIT.fullmatch, rows[0])) else text
                cells = (cell for cell in itertools.chain(*rows) if "," in cell)
                decimal = "," if any(map(_DECIMAL_COMMA.fullmatch, cells)) else "."
            try:
                block = pd.read_csv(
                    io.BytesIO(f"{delimiter.join(map(str, range(len(keys) + 1)))}\n{text}".encode()),
                    sep=delimiter,
                    decimal=decimal,
                    dtype=dict.fromkeys(map(str, id_positions), str),  # the id 1.10 is not 1.1
                    index_col=False,
                    skipinitialspace=True,
                    low_memory=False,
                )
                has_extra_cells = block.pop(str(len(keys))).notna().any()  # a line may end with a delimiter
            except pd.errors.ParserError:
                has_extra_cells = True
            if has_extra_cells:
                raise UserError(f"some rows have more cells than the header's columns ({len(keys)}), or an open quote.")
            for position in map(str, id_positions):
                block[position] = block[position].str.strip()
            block = block.set_axis(keys, axis=1).set_axis(range(row_count, row_count := row_count + len(block)))
            block.attrs["decimal"] = decimal
            yield block


def _read_header(file: IO[str], names: ColumnNames) -> tuple[list[str], str]:
    """Read up to the first line that names the observations and the actions. Return its names and its delimiter."""
    errors = []
    for line in itertools.islice(iter(lambda: file.readline(2**24), ""), MAX_TITLE_LINES):
        if "\0" in line:
            raise UserError("the file is not UTF-8 text. Save it again as CSV UTF-8.")
        delimiter = max(",;\t|", key=line.count)
        record = next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True), [])
        try:
            resolve_roles(keys := [key.strip() for key in record], names)
        except MissingRoleError as error:
            errors.append((sum(map(bool, keys)), error))
        else:
            return keys, delimiter
    most_cells = max((cell_count for cell_count, _ in errors), default=0)
    header_errors = (error for cell_count, error in errors if cell_count > most_cells / 2)
    raise next(header_errors, UserError("the file has no header line."))


def _read_text_blocks(file: IO[str], delimiter: str, column_count: int) -> Iterator[str]:
    """Yield the rest of `file` without its comments, in blocks that end between two rows."""

    def remove_comment(match: re.Match[str]) -> str:  # a line with a cell for each column is a row, even after a #
        return match[0] if match[0].rstrip(f"{delimiter}\n").count(delimiter) >= column_count - 1 else ""

    while text := file.read(8 * column_count * count_block_rows(column_count)) + file.readline():
        quote_count = text.count('"') if '"' in text else 0
        while quote_count % 2 and (line := file.readline(2**20)):
            text += line
            quote_count += line.count('"')
        text = re.sub(r"(?m)^#.*\n?", remove_comment, text) if "#" in text else text
        yield text.replace("\N{MINUS SIGN}", "-").lstrip("\n")
