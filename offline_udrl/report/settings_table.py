"""The appendix table: every setting of each method, and the ranges that `udrl tune` searched."""

from collections import defaultdict
from typing import Any, NamedTuple

from offline_udrl.report.captions import list_tuning_datasets
from offline_udrl.report.cell_results import CellResult
from offline_udrl.report.labels import format_key, format_value
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.tables import Cell, Table

_SCALES = {"log": ", log scale", "uniform": "", "int": ", integers"}


class _Entry(NamedTuple):
    value: str
    search_range: str  # empty if the setting was not searched


def build_settings_table(results: ResultSet) -> Table | None:
    """Return a row for each setting of each method. Those that all methods share are listed once, first."""
    entries = {method: described for method in results.methods if (described := _describe_method(results, method))}
    if not entries:
        return None
    first, *others = entries.values()
    shared = {
        key: entry
        for key, entry in first.items()
        if others and not entry.search_range and all(other.get(key) == entry for other in others)
    }
    groups = [("All methods", shared)]
    for method, described in entries.items():
        groups.append(
            (results.get_method_title(method), {key: described[key] for key in described if key not in shared})
        )

    searches = results.list_searches()
    header = ["Method", "Setting", "Value", *["Range searched"] * bool(searches)]
    blocks = [
        [
            list(map(Cell, [title * (index == 0), name, *entry][: len(header)]))
            for index, (name, entry) in enumerate(zip(_name_settings(list(group)), group.values(), strict=True))
        ]
        for title, group in groups
        if group
    ]
    notes = [
        f"{results.get_method_title(method)}: trial {search.best} of 0 to {len(search.trials) - 1} won on "
        f"{list_tuning_datasets(results, search)}."
        for method, search in searches
    ]
    notes += ["Trial 0 is always the method as it was given."] * bool(searches)
    caption = f"Every setting of each method{', and the ranges that were searched' * bool(searches)}."
    return Table(header, blocks, caption, notes, text_columns=len(header))


def _describe_method(results: ResultSet, method: str) -> dict[str, _Entry]:
    """Return the method's settings by their full keys, with the searched ones first."""
    values: dict[str, dict[str, Any]] = defaultdict(dict)  # key -> dataset's title -> value
    ranges: dict[str, list[str]] = defaultdict(list)
    for (dataset, name), cell in results.cells.items():
        if name != method:
            continue
        for key, value in _list_values(cell).items():
            values[key][results.get_dataset_title(dataset)] = value
        for key in cell.search.trials[0].settings if cell.search else ():
            ranges[_resolve_key(key, cell)].append(_format_range(cell.search and cell.search.space.get(key)))
    return {
        key: _Entry(_format_values(values[key], key), "; ".join(dict.fromkeys(ranges.get(key, ()))))
        for key in sorted(values, key=lambda key: key not in ranges)
    }


def _list_values(cell: CellResult) -> dict[str, Any]:
    config = cell.config
    values = {key: value for key, value in config.method.items() if key not in ("class", "code")}
    values |= {f"train.{key}": value for key, value in config.train.items() if value is not None or config.method}
    values |= {
        f"online.{key}": value for key, value in (config.online or {}).items() if key not in ("watching", "weights")
    }
    if precisions := sorted({seed.record.precision for seed in cell.seeds if seed.record.precision}):
        values["train.precision"] = " or ".join(precisions)
    if cell.evaluation.guidance is not None:
        values["guidance"] = cell.evaluation.guidance
    for seed in cell.seeds:
        values |= {f"updates of stage {stage}": count for stage, count in seed.record.stage_updates.items()}
    winner = cell.search.trials[cell.search.best].settings if cell.search else {}
    return {_resolve_key(key, cell): value for key, value in winner.items()} | values


def _resolve_key(key: str, cell: CellResult) -> str:
    """A method's `learning_rate` and `batch_size` are recorded among the training settings."""
    return f"train.{key}" if key in cell.config.train and key not in cell.config.method else key


def _name_settings(keys: list[str]) -> list[str]:
    """Return `keys` as words, without `train.` unless the method has a field of the same name."""
    return [format_key(key if key.removeprefix("train.") in keys else key.removeprefix("train.")) for key in keys]


def _format_values(values_by_dataset: dict[str, Any], key: str) -> str:
    datasets_by_text = defaultdict(list)
    for dataset, value in values_by_dataset.items():
        datasets_by_text[_format_setting(value)].append(dataset)
    if len(datasets_by_text) == 1:
        return next(iter(datasets_by_text))
    if key == "train.updates":  # the default follows the size of each dataset
        return f"{min(values_by_dataset.values()):,} to {max(values_by_dataset.values()):,}, by dataset"
    return "; ".join(f"{text} on {', '.join(datasets)}" for text, datasets in datasets_by_text.items())


def _format_setting(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    if isinstance(value, list):
        return f"[{', '.join(map(_format_setting, value))}]"
    return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else format_value(value, 6)


def _format_range(declared: Any) -> str:
    if not declared:
        return "not recorded"
    if isinstance(declared, list):
        return f"one of {', '.join(map(_format_setting, declared))}"
    ((form, (low, high)),) = declared.items()
    return f"{_format_setting(float(low))} to {_format_setting(float(high))}{_SCALES[form]}"
