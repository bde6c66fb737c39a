"""The table of how well each method follows its command, and what each way of choosing one gives."""

from typing import Any

from offline_udrl.core.settings import Style
from offline_udrl.report import statistics
from offline_udrl.report.captions import ERROR_NAMES
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.summary import Summary
from offline_udrl.report.tables import MISSING_CELL, Cell, Table, count_decimals, format_number

_RULES = {"data": "Headline", "tuned": "Selected", "oracle": "Oracle"}
_MEASURES = {
    "success_rate": "Success",
    "tracking_error": "Tracking error",
    "tracking_error_quantiles": "At quantiles",
    "slope": "Slope",
    "retention_25": "Retention +25%",
    "retention_100": "Retention +100%",
    "beyond_best": "Beyond best",
}
_BRIEF_MEASURES = {  # a heading, and the sentence that explains it
    "success_rate": ("Success rate", "Success rate: the episodes that reached their goal."),
    "tracking_error": (
        "Misses the\nrequest by",
        "A policy is asked for a return. The miss is the mean gap between that and the return that it gets, relative "
        "to the range of the data's returns; 0% is perfect.",
    ),
    "retention_100": (
        "Score kept if\nasked too much",
        "Score kept: how much of its score remains when it is asked for far more than the data's best episode.",
    ),
}


def build_commands_table(results: ResultSet, summary: Summary, style: Style) -> Table | None:
    """Return a row for each method that has a sweep or a success rate, or None if there is no such method."""
    frame = summary.frame[summary.frame["oracle_return"].notna() | summary.frame["success_rate"].notna()]
    if frame.empty:
        return None
    rules = [rule for rule in _RULES if rule == "data" or frame[f"{rule}_return"].notna().any()]
    measures = [name for name in _MEASURES if frame[name].notna().any()]

    def build_cell(row: dict[Any, Any], rule: str) -> Cell:
        dataset, by_seed = results.datasets[row["dataset"]], summary.scores[rule].get((row["dataset"], row["method"]))
        if by_seed is None:
            return Cell(MISSING_CELL)
        values = dataset.to_units(by_seed.to_numpy(), style)
        decimals = count_decimals(dataset.to_units(dataset.profile.returns, style) if dataset.profile else [], values)
        error = statistics.compute_error(values, style.error)
        return Cell(format_number(values.mean(), decimals), format_number(error, decimals, ""))

    def build_row(row: dict[Any, Any]) -> list[Cell]:
        titles = [Cell(results.get_dataset_title(row["dataset"])), Cell(results.get_method_title(row["method"]))]
        scores = [build_cell(row, rule) for rule in rules]
        return [*titles, *scores, *(Cell(_format_measure(name, row[name])) for name in measures)]

    blocks = [list(map(build_row, group.to_dict("records"))) for _, group in frame.groupby("dataset", sort=False)]
    units = " or ".join(sorted({results.datasets[name].get_units(style) for name in frame["dataset"]})).capitalize()
    caption = (
        f"{units}, as in the main table (mean ± {ERROR_NAMES[style.error]} over seeds), at the command fixed from the "
        "data (headline), at one selected on separate rollouts, and at the sweep's best (an oracle). Tracking error is "
        "over commands spread evenly across the data's range of returns, and then at five quantiles of them. It and "
        "the headline's excess over the best episode are shares of that range. Slope is of achieved on commanded "
        "return inside the data. Retention is the share of the headline kept when commanded 25% or 100% of that range "
        "past the best."
    )
    if (frame["tracked"] == "given commands").any():
        caption += " Where there is no figure at quantiles, tracking error is over the commands that were given."
    header = ["Dataset", "Method", *map(_RULES.__getitem__, rules), *map(_MEASURES.__getitem__, measures)]
    return Table(header, blocks, caption, text_columns=2)


def build_brief_commands_table(results: ResultSet, summary: Summary) -> Table | None:
    """Return the few columns of `build_commands_table` that a terminal shows, or None if there is no value for any."""
    frame = summary.frame.dropna(subset=list(_BRIEF_MEASURES), how="all")
    if frame.empty:
        return None
    measures = [name for name in _BRIEF_MEASURES if frame[name].notna().any()]
    blocks = [
        [
            [
                Cell(results.get_dataset_title(row["dataset"]) * (index == 0)),
                Cell(results.get_method_title(row["method"])),
                *(Cell(format_number(100 * row[name], 0, unit="%")) for name in measures),
            ]
            for index, row in enumerate(group.to_dict("records"))
        ]
        for _, group in frame.groupby("dataset", sort=False)
    ]
    headings, explanations = zip(*map(_BRIEF_MEASURES.__getitem__, measures), strict=True)
    caption = " ".join([*explanations, "commands.md has more."])
    return Table(["Dataset", "Method", *headings], blocks, caption, text_columns=2)


def _format_measure(name: str, value: float) -> str:
    return format_number(value, 2) if name == "slope" else format_number(100 * value, 1, unit="%")
