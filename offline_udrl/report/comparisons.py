"""Is one method better than another on a dataset? The frame of all pairs, and a table that says so in words."""

import numpy as np
import pandas as pd

from offline_udrl.core.settings import Style
from offline_udrl.report import statistics
from offline_udrl.report.names import is_user_method
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.summary import Summary
from offline_udrl.report.tables import MISSING_CELL, Cell, Table, count_decimals, format_number

COLUMNS = ["dataset", "method", "other", "difference", "low", "high", "p_value", "scale"]


def compare_methods(results: ResultSet, summary: Summary, style: Style) -> pd.DataFrame:
    """Return a row for each pair of methods on each dataset: `method` minus `other`, in the units of the main table."""
    rows = []
    for name, dataset in results.datasets.items():
        seed_scores = summary.select_scores(style.command, name)
        scores = {method: dataset.to_units(by_seed, style).to_numpy() for method, by_seed in seed_scores.items()}
        tests = statistics.compare_pairs(scores)
        rows += [(name, *pair, *test, dataset.get_units(style)) for pair, test in tests.items()]
    return pd.DataFrame(rows, columns=COLUMNS)


def select_pairs(frame: pd.DataFrame, method: str) -> pd.DataFrame:
    """Return the pairs that include `method`, each with it first."""
    counterparts = {"method": "other", "other": "method", "low": "high", "high": "low"}
    swapped = frame[frame["other"] == method].rename(columns=counterparts)
    swapped[["difference", "low", "high"]] *= -1
    return pd.concat([frame[frame["method"] == method], swapped]).sort_index()


def build_comparisons_table(results: ResultSet, summary: Summary, style: Style, frame: pd.DataFrame) -> Table | None:
    """Compare the user's method, if there is one, and otherwise the best, against each of the others."""
    blocks, sentences = [], []
    for name, pairs in frame[frame["p_value"].notna()].groupby("dataset", sort=False):
        dataset, tested = results.datasets[str(name)], {*pairs["method"], *pairs["other"]}
        seed_scores = summary.select_scores(style.command, str(name))
        means = {method: by_seed.mean() for method, by_seed in seed_scores.items() if method in tested}
        first = max(means, key=lambda method: (is_user_method(results.methods[method].name), means[method]))
        decimals, rows = count_decimals([], dataset.to_units(np.array([*means.values()]), style)), []
        for row in select_pairs(pairs, first).to_dict("records"):
            difference, low, high = (format_number(row[key], decimals) for key in ("difference", "low", "high"))
            interval = f"{low} to {high}" if pd.notna(row["low"]) else MISSING_CELL
            is_tiny, is_significant = row["p_value"] < 0.001, row["p_value"] < statistics.SIGNIFICANCE_LEVEL
            p_value = "< 0.001" if is_tiny else f"{row['p_value']:.3f}"
            title, other_title = results.get_method_title(first), results.get_method_title(row["other"])
            titles = [Cell(results.get_dataset_title(str(name))), Cell(title), Cell(other_title)]
            rows.append([*titles, Cell(difference, bold=is_significant), Cell(interval), Cell(p_value)])
            size = format_number(abs(row["difference"]), decimals)
            direction = "more" if row["difference"] >= 0 else "less"
            sentences.append(
                f"{title} scores {size} {direction} than {other_title}, which is "
                f"{'' if is_significant else 'not '}significant (p {'' if is_tiny else '= '}{p_value})."
            )
        blocks.append(rows)
    if not blocks:
        return None
    caption = (
        "Differences in the units of the main table, with 95% intervals over training seeds. The p-values are of "
        "Welch's t-test, with Holm's correction for all pairs of methods on that dataset. The intervals are not "
        "corrected. Bold: p < 0.05."
    )
    header = ["Dataset", "Method", "Against", "Difference", "95% interval", "p"]
    return Table(header, blocks, caption, sentences if len(blocks) == 1 and len(sentences) <= 8 else [], text_columns=3)
