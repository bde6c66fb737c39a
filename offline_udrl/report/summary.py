"""From episodes to a score for each seed, and from those to a row for each dataset and method."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from offline_udrl.data.commands import BEYOND, ReturnStatistics
from offline_udrl.report import statistics
from offline_udrl.report.dataset_rows import DatasetRow
from offline_udrl.report.result_set import CellKey, ResultSet


@dataclass(frozen=True)
class Summary:
    frame: pd.DataFrame
    scores: dict[str, dict[CellKey, pd.Series]]  # command rule -> cell -> mean return by seed

    def select_scores(self, rule: str, dataset: str) -> dict[str, pd.Series]:
        """Return each method's mean return by seed on `dataset`, at the command that `rule` chooses."""
        return {method: by_seed for (name, method), by_seed in self.scores[rule].items() if name == dataset}


def summarize_results(results: ResultSet) -> Summary:
    """Return the metrics of each cell, and each seed's score under each rule for choosing the command."""
    scores: dict[str, dict[CellKey, pd.Series]] = {"data": {}, "tuned": {}, "oracle": {}}
    episodes = dict(iter(results.episodes.groupby(["dataset", "method"], sort=False)))
    rows = []
    for (name, method), runs in results.runs.groupby(["dataset", "method"], sort=False):
        key, dataset = (str(name), str(method)), results.datasets[str(name)]
        row: dict[str, Any] = {"dataset": name, "method": method, "n_seeds": 0, "n_seeds_asked": len(runs)}
        if key in episodes:
            scores_by_rule, metrics = _score_cell(episodes[key], dataset, online=runs["learning"].iloc[0] == "online")
            for rule, by_seed in scores_by_rule.items():
                scores[rule][key] = by_seed
            row |= metrics
        if dataset.profile:
            row |= {"data_mean": dataset.profile.returns.mean(), "data_best": dataset.profile.returns.max()}
            row["data_withheld"] = dataset.profile.withheld
        row |= {column: runs[column].iloc[0] for column in ("updates", "batch_size")}
        row |= {column: runs[column].astype(float).mean() for column in ("train_seconds", "effective_sample_size")}
        rows.append(row)
    return Summary(pd.DataFrame(rows, columns=COLUMNS), scores)


COLUMNS = [
    *("dataset", "method", "n_seeds", "n_seeds_asked", "mean_return", "std_return", "ci95_return", "normalised_score"),
    *("commanded_return", "success_rate", "tracking_error", "slope", "retention_25", "retention_100", "beyond_best"),
    *("tuned_return", "tuned_command", "tuning_rollouts", "oracle_return", "oracle_command", "data_mean", "data_best"),
    *("updates", "batch_size", "train_seconds", "effective_sample_size", "tracking_error_quantiles", "tracked"),
    "data_withheld",
]


def _score_cell(
    episodes: pd.DataFrame, dataset: DatasetRow, *, online: bool
) -> tuple[dict[str, pd.Series], dict[str, Any]]:
    headline = episodes[episodes["role"] == "headline"]
    by_seed = headline.groupby("seed")["achieved_return"].mean()
    commanded_returns = headline["commanded_return"]  # they differ between start states, or between online seeds
    metrics = {
        "n_seeds": len(by_seed),
        "mean_return": by_seed.mean(),
        "std_return": statistics.compute_error(by_seed.to_numpy()),
        "ci95_return": statistics.compute_error(by_seed.to_numpy(), "ci"),
        "normalised_score": dataset.normalize(by_seed.mean()),
        "commanded_return": commanded_returns.mean() if commanded_returns.nunique() > 1 else commanded_returns.iloc[0],
        "success_rate": headline["success"].astype(float).mean(),
    }
    profile = dataset.profile
    if profile and not profile.flat:
        metrics["beyond_best"] = (by_seed.mean() - profile.returns.max()) / profile.span
    sweep = _compute_mean_returns(episodes[episodes["role"] == "sweep"], by_seed.index)
    tuning = _compute_mean_returns(episodes[episodes["role"] == "tune"], by_seed.index)
    # A method with no command has nothing to choose, and each seed of an online run has commands of its own.
    if sweep.empty or online or not profile:
        has_command = commanded_returns.notna().any()
        return dict.fromkeys(["data"] if has_command else ["data", "tuned", "oracle"], by_seed), metrics

    # The headline is among the oracle's choices, even where its command is not in the sweep.
    best = sweep.mean().idxmax()
    is_beaten = by_seed.mean() > sweep[best].mean()
    scores_by_rule = {"data": by_seed, "oracle": by_seed if is_beaten else sweep[best]}
    metrics["oracle_command"] = metrics["commanded_return"] if is_beaten else best
    if not tuning.empty:
        metrics["tuned_command"] = tuning.mean().idxmax()
        metrics["tuning_rollouts"] = int((episodes["role"] == "tune").sum())
        scores_by_rule["tuned"] = sweep[metrics["tuned_command"]]
    metrics |= {f"{rule}_return": scores_by_rule[rule].mean() for rule in scores_by_rule.keys() - {"data"}}

    # A fraction needs a zero: the reference's where there is one, else no return at all or the data's worst if lower.
    floor = dataset.reference.low if dataset.reference else min(0.0, profile.returns.min())
    for fraction, command in zip(BEYOND, profile.beyond, strict=True):
        if command in sweep and by_seed.mean() > floor:
            metrics[f"retention_{100 * fraction:.0f}"] = (sweep[command].mean() - floor) / (by_seed.mean() - floor)
    return scores_by_rule, metrics | ({} if profile.flat else _measure_tracking(sweep, profile))


def _measure_tracking(sweep: pd.DataFrame, profile: ReturnStatistics) -> dict[str, Any]:
    """Return the metrics of how closely each seed follows the commands inside the data's range."""
    commanded, slack = sweep.columns.to_numpy(float), 1e-9 * profile.span
    inside = commanded[(commanded >= profile.returns.min() - slack) & (commanded <= profile.returns.max() + slack)]
    errors = (sweep[inside] - inside).abs().mean() / profile.span
    metrics: dict[str, Any] = {}
    if set(profile.quantiles) <= set(inside):
        # The automatic sweep was run. In format 1 it had other points, between which the error is interpolated.
        metrics["tracking_error"] = np.interp(profile.tracking, inside, errors).mean()
        metrics["tracking_error_quantiles"] = errors[profile.quantiles].mean()
        metrics["tracked"] = "range"
    elif len(inside):
        metrics |= {"tracking_error": errors.mean(), "tracked": "given commands"}
    if len(inside) > 1:
        metrics["slope"] = np.polyfit(inside - inside.mean(), sweep[inside].mean(), 1)[0]
    return metrics


def _compute_mean_returns(episodes: pd.DataFrame, seeds: pd.Index) -> pd.DataFrame:
    """Return the mean return by seed (rows) and command (columns), for the commands that every seed was given."""
    means = episodes.groupby(["seed", "commanded_return"])["achieved_return"].mean()
    return means.unstack().reindex(seeds).dropna(axis=1)
