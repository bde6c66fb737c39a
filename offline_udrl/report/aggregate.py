"""Scores across datasets, on one scale."""

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from offline_udrl.report import statistics
from offline_udrl.report.dataset_rows import DatasetRow
from offline_udrl.report.result_set import CellKey, ResultSet
from offline_udrl.report.tables import AveragingGroup, group_datasets


@dataclass(frozen=True)
class Aggregate:
    scale: str
    datasets: list[str]
    scores: dict[str, list[np.ndarray]]  # only the methods that have a score on every one of the datasets

    def compute_iqm(self) -> pd.DataFrame:
        """Return each method's interquartile mean, with its bootstrap interval."""
        rows = [(method, *statistics.bootstrap(statistics.compute_iqm, self.scores[method])) for method in self.scores]
        frame = pd.DataFrame(rows, columns=["method", "iqm", "low", "high"])
        return frame.assign(scale=self.scale, n_datasets=len(self.datasets))

    def estimate_improvement(self, method: str, other: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the probability that `method` beats `other`, with its bootstrap interval."""
        return statistics.bootstrap(statistics.compute_improvement, self.scores[method], self.scores[other])

    def compute_improvements(self) -> pd.DataFrame:
        """Return `estimate_improvement` for every pair of methods, the later over the earlier."""
        pairs = itertools.combinations(self.scores, 2)
        rows = [(second, first, *self.estimate_improvement(second, first)) for first, second in pairs]
        return pd.DataFrame(rows, columns=["method", "over", "probability", "low", "high"])


def aggregate_scores(results: ResultSet, scores: dict[CellKey, pd.Series]) -> tuple[Aggregate | None, str | None]:
    """Put `scores` on one scale.

    The datasets are those with reference returns or, if fewer than two have any, all in percent of their range.

    Returns:
        The scores, or None if fewer than two datasets can be put on one scale, and a sentence that says why there are
        none or what they leave out.
    """
    scored = {dataset for dataset, _ in scores}
    groups = group_datasets(results, [name for name, row in results.datasets.items() if row.profile and name in scored])

    def rank_group(group: AveragingGroup) -> tuple[bool, ...]:
        """Ablations of one dataset are not separate tasks, and a dataset that tuning used is no test of the winners."""
        return len(groups[group]) > 1, group.is_used_in_tuning is False, not group.ablation

    datasets = groups[max(groups, key=rank_group)] if groups else []
    with_reference = [name for name in datasets if results.datasets[name].reference]
    convert, scale = DatasetRow.to_range_percent, "% of the data's range"
    if len(with_reference) > 1:
        datasets, convert, scale = with_reference, DatasetRow.normalize, "normalised score"
    scaled = {
        method: [np.asarray(convert(results.datasets[name], scores[name, method])) for name in datasets]
        for method in results.methods
        if all((name, method) in scores for name in datasets)
    }
    if len(datasets) < 2:
        reason = f"IQM and profiles need scores on two or more datasets, and there are scores on {len(datasets)}"
        if len(groups) > 1:
            reason += (
                ". Ablations, other environments, and datasets that tuning used are not pooled with the other datasets"
            )
        return None, f"{reason}."
    if not scaled:
        return None, (
            f"IQM and profiles need a method with scores on all {len(datasets)} datasets, and each lacks one. Run the "
            "missing cells, or select datasets with report.datasets."
        )
    omissions = [
        f"{results.get_method_title(name)} (it lacks a dataset)" for name in results.methods if name not in scaled
    ]
    for name in results.datasets:
        if name in scored and name not in datasets:
            is_same_group = any({name, datasets[0]} <= set(members) for members in groups.values())
            cause = "no reference returns" if is_same_group else "not pooled with the others"
            omissions.append(f"{results.get_dataset_title(name)} ({cause})")
    return Aggregate(
        scale, datasets, scaled
    ), f"IQM and profiles leave out {'; '.join(omissions)}." if omissions else None
