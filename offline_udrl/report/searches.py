"""What `udrl tune` did: every trial, and the winning settings."""

import pandas as pd

from offline_udrl.report.captions import list_tuning_datasets
from offline_udrl.report.labels import format_key, format_value, label_ablation
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.tables import Cell, Table


def build_trials_frame(results: ResultSet) -> pd.DataFrame:
    """Return a row for each seed of each trial, with a column for each setting that was searched."""
    rows = [
        {"method": method, "trial": index, "seed": seed, "score": score, "scale": search.scale}
        | {"datasets": "+".join(label_ablation(*dataset).text for dataset in search.datasets)}
        | {
            key: format_value(value) if isinstance(value, dict | list) else value
            for key, value in trial.settings.items()
        }
        for method, search in results.list_searches()
        for index, trial in enumerate(search.trials)
        for seed, score in zip(search.seeds, trial.scores, strict=True)
    ]
    return pd.DataFrame(rows)


def build_winners_table(results: ResultSet) -> Table | None:
    """Return the settings that won each search, for a terminal, or None if there was no search."""
    rows = []
    for method, search in results.list_searches():
        winner = search.trials[search.best].settings
        settings = ", ".join(f"{format_key(key.removeprefix('train.'))} {format_value(winner[key])}" for key in winner)
        texts = [results.get_method_title(method), list_tuning_datasets(results, search), settings, str(search.best)]
        rows.append(list(map(Cell, texts)))
    caption = "The settings that won each search. Trial 0 is always the method as it was given."
    return Table(["Method", "Tuned on", "Settings", "Trial"], [rows], caption, text_columns=3) if rows else None
