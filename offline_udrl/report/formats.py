"""A table as LaTeX, Markdown, CSV and terminal text. Whatever a user named stays text in each."""

import dataclasses
import itertools
import re
import unicodedata

import pandas as pd
import rich.box
import rich.console
import rich.table
from rich.text import Text

from offline_udrl.report.labels import Title
from offline_udrl.report.tables import Cell, Table

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "[": "{[}",  # after a row's end, these two would be read as its arguments
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "–": "--",
}
_LATEX_COLUMNS = 7  # with more, shrinking to the page's width makes the type too small
_LATEX_ROWS = 45  # a float cannot break across pages
_COLUMN_CHARACTERS = 85
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally."""

    def escape_character(character: str) -> str:
        base, *accents = list(unicodedata.normalize("NFD", character))
        if character in _LATEX or character in "ßæÆøØœŒłŁ—" or (character.isascii() and character.isprintable()):
            return _LATEX.get(character, character)
        if character in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ":
            letter = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
            return f"$\\{letter.lower() if character.islower() else letter.capitalize()}$"
        if base.isascii() and len(accents) == 1 and accents[0] in _ACCENTS:
            return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
        return " " if character.isspace() else f"(U+{ord(character):04X})"  # pdflatex would stop at it

    parts = re.split("-(?=-)", unicodedata.normalize("NFC", text))  # LaTeX would join two hyphens into a dash
    return "-{}".join("".join(map(escape_character, part)) for part in parts)


def format_latex(table: Table, label: str) -> str:
    """Return `table` as a LaTeX float with the label `tab:<label>`, or as several if it is longer than a page."""
    pages: list[list[list[list[Cell]]]] = [[]]
    for block in table.blocks:
        if pages[-1] and sum(map(len, pages[-1])) + len(block) > _LATEX_ROWS:
            pages.append([])
        pages[-1].append(block)
    floats = []
    for number, blocks in enumerate(pages, 1):
        caption = table.caption if number == 1 else f"Continued, part {number} of {len(pages)}."
        page = dataclasses.replace(table, blocks=blocks, caption=caption, notes=table.notes * (number == len(pages)))
        floats.append(_format_float(page, label + f"-{number}" * (number > 1)))
    return "".join(floats)


def _format_float(table: Table, label: str) -> str:
    def format_body_cell(cell: Cell, column: int) -> str:
        text = escape_latex(str(cell.text))
        if column >= table.text_columns:
            text = re.sub(r"(^|(?<= to ))-(?=\d)", "$-$", text)
        text = rf"\textbf{{\boldmath {text}}}" if cell.bold else text
        small = rf"\,$\pm$\,{cell.error}" * bool(cell.error) + rf"\ ({escape_latex(cell.remark)})" * bool(cell.remark)
        return text + (rf"{{\scriptsize{small}}}" if small else "")

    def format_heading(title: str | Title) -> str:
        """The settings that tell variants apart go under the name, so that the column stays narrow."""
        if isinstance(title, str) or not title.qualifiers:
            return escape_latex(str(title))
        lines = [f"{qualifier}," for qualifier in title.qualifiers[:-1]] + [f"{title.qualifiers[-1]})"]
        lines[0] = f"({lines[0]}"
        qualifiers = "".join(rf"\\{{\scriptsize {escape_latex(line)}}}" for line in lines)
        return rf"\shortstack[r]{{{escape_latex(title.name)}{qualifiers}}}"

    def format_rows(block: list[list[str]]) -> str:
        return "".join("    " + " & ".join(row) + " \\\\\n" for row in block)

    if len(table.header) > _LATEX_COLUMNS:
        table = table.transpose_if_wide()
    printed = [list(map(str, table.header)), *(list(map(format_cell, row)) for row in table.rows)]
    character_count = sum(max(map(len, column)) + 2 for column in zip(*printed, strict=True))
    environment = "table*" if character_count > _COLUMN_CHARACTERS else "table"  # `table*` spans both columns of a page
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    blocks = [[list(map(format_body_cell, row, itertools.count())) for row in block] for block in table.blocks]
    body = "    \\midrule\n".join(map(format_rows, [[list(map(format_heading, table.header))], *blocks]))
    notes = escape_latex(" ".join(table.notes))
    notes = f"  \\par\\smallskip{{\\footnotesize\\raggedright {notes}\\par}}\n" if notes else ""
    return (
        "% Needs \\usepackage{booktabs}. With \\usepackage{graphicx} too, a wide table shrinks to fit.\n"
        f"\\begin{{{environment}}}[t]\n  \\centering\\small\n"
        f"  \\caption{{{escape_latex(table.caption)}}}\n  \\label{{tab:{label}}}\n  \\smallskip\n"
        "  \\providecommand{\\resizebox}[3]{#3}\n"
        "  \\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%\n"
        f"  \\begin{{tabular}}{{{columns}}}\n    \\toprule\n{body}    \\bottomrule\n  \\end{{tabular}}}}\n"
        f"{notes}\\end{{{environment}}}\n"
    )


def format_cell(cell: Cell) -> str:
    """Return `cell` as plain text."""
    return str(cell.text) + f" ± {cell.error}" * bool(cell.error) + f" ({cell.remark})" * bool(cell.remark)


def format_markdown(table: Table) -> str:
    """Return `table`, its caption and its notes as Markdown."""

    def escape(raw: object) -> str:
        escaped = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", " ".join(str(raw).split()))
        return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    def format_body_cell(cell: Cell) -> str:
        return f"**{escape(format_cell(cell))}**" if cell.bold else escape(format_cell(cell))

    alignments = [":--"] * table.text_columns + ["--:"] * (len(table.header) - table.text_columns)
    lines = [map(escape, table.header), alignments, *(map(format_body_cell, row) for row in table.rows)]
    caption = escape(" ".join([table.caption, *table.notes]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{caption}\n"


def _escape_formula(text: object) -> object:
    """A spreadsheet runs a cell that begins like a formula."""
    return f"'{text}" if isinstance(text, str) and text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def format_frame_csv(frame: pd.DataFrame, digits: int = 14) -> str:
    """Return `frame` as CSV, with `digits` significant digits in each real number."""
    names = {name: frame[name].map(_escape_formula) for name in frame if frame[name].dtype.kind == "O"}
    return frame.assign(**names).to_csv(index=False, float_format=f"%.{digits}g", lineterminator="\n")


def format_table_csv(table: Table) -> str:
    """Return the cells of `table` as CSV, as they are printed."""
    rows = [[_escape_formula(str(row[0].text)), *map(format_cell, row[1:])] for row in table.rows]
    columns = [_escape_formula(str(title)) for title in table.header]
    return pd.DataFrame(rows, columns=columns).to_csv(index=False, lineterminator="\n")


def print_table(table: Table, max_width: int | None = None) -> None:
    """Print `table` to standard output, never truncated.

    Args:
        table: It is transposed if that is the only way to fit.
        max_width: Longer text is wrapped to this many columns. By default only a terminal's width wraps it.
    """
    console = rich.console.Console(highlight=False)
    console.width = min(console.width, max_width or console.width)

    def measure_width(rich_table: rich.table.Table) -> int:
        return console.measure(rich_table, options=console.options.update_width(10_000)).maximum

    rich_table = _build_rich_table(table)
    if measure_width(rich_table) > console.width:
        rich_table = _build_rich_table(table.transpose_if_wide())
    wide_console = rich.console.Console(width=max(measure_width(rich_table), 80))
    (console if console.is_terminal or max_width else wide_console).print(rich_table)
    console.print(Text(" ".join([table.caption, *table.notes]), style="dim"))


def _build_rich_table(table: Table) -> rich.table.Table:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        is_text = index < table.text_columns
        rich_table.add_column(Text(str(name)), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*(Text(format_cell(cell), style="bold" if cell.bold else "") for cell in row))
    return rich_table
