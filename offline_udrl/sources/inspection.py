"""`udrl inspect`: what a dataset holds, and what is odd about it. It needs no simulator."""

import html
from pathlib import Path
from typing import Any

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import Source
from offline_udrl.data.dataset import Dataset, Ending
from offline_udrl.sources.env_check.check import check_environment
from offline_udrl.sources.env_check.replay import replay_episodes
from offline_udrl.sources.load import as_dataset, load
from offline_udrl.sources.match import match_environment


class Inspection(dict[str, Any]):
    """The findings of `inspect`: a dict of plain data, which prints as a table and shows as one in a notebook."""

    lines: dict[str, str]  # the result of `describe`

    def __str__(self) -> str:
        return "\n".join(f"{title:<14}{text}".replace("\n", "\n" + " " * 14) for title, text in self.lines.items())

    def _repr_html_(self) -> str:
        style = 'style="text-align: left; white-space: pre-wrap"'
        rows = (
            f"<tr><th {style}>{title}</th><td {style}>{html.escape(text)}</td></tr>"
            for title, text in self.lines.items()
        )
        return f"<table>{''.join(rows)}</table>"


def inspect(data: Dataset | str | Path, *, replay: int = 0) -> Inspection:
    """Audit a dataset.

    Args:
        data: A `Dataset`, or whatever `load_dataset` takes.
        replay: How many episodes to replay in the environment.

    Returns:
        A dict of plain data, ready for JSON, which displays as a table. Returns and lengths are those of complete
        episodes.
    """
    data = as_dataset(data)
    matched, check = data, None
    try:
        matched = match_environment(data)
        data = matched = check_environment(matched)
        if data.info.env:
            results = set(data.info.checks.values())
            check = "differs" if "failed" in results else "fits where checked" if "not checked" in results else "fits"
    except UserError as error:
        if replay and matched is data:
            raise
        check = str(error)
    info = data.info
    report: dict[str, Any] = {
        "name": info.label,
        "path": info.path,
        "format": info.format,
        "hash": info.hash,
        "episodes": len(data.lengths),
        "steps": len(data),
        "endings": {ending.name.lower(): int((data.endings == ending).sum()) for ending in Ending},
        "rule": info.rule,
        "time_limit": info.time_limit,
        "env": info.env and info.env.id,
        "env_check": check,
        "env_check_parts": dict(info.checks),
        "excluded_rows": dict(info.excluded_rows),
        "observations": {part.name: part.width for part in info.layout.parts},
        "images": {image.name: list(image.frame_shape) for image in info.layout.images},
        "left_out": list(info.layout.left_out),
        "actions": str(matched.info.actions) + _describe_used_actions(matched),
        "constant_columns": np.flatnonzero(data.spread.span == 0).tolist(),
        "saturated_actions": _measure_saturation(matched),
        "notes": [*info.notes, *data.list_caveats()],
    }
    for name, values in (("return", data.returns), ("length", data.lengths)):
        is_known = data.complete.any() and (info.rewarded or name == "length")
        for statistic in (np.min, np.median, np.mean, np.max, np.std):
            report[f"{name}_{statistic.__name__}"] = float(statistic(values[data.complete])) if is_known else None
    if info.time_limit and data.lengths.max() > info.time_limit + 1:
        report["notes"].append(
            f"episodes outlast the time limit of {info.time_limit}, so a comparison ranks them by that many steps"
        )
    if info.ablation and info.ablation.withheld is not None:
        report["notes"].append(f"the best episode that was withheld has the return {info.ablation.withheld:.6g}")
    if report["return_std"] == 0:
        report["notes"].append(
            "every complete episode has the same return, so a commanded return carries no information"
        )
    if replay:
        if info.ablation and info.path:  # the seeds and the states are stored by the file's own episodes
            matched = check_environment(match_environment(load(Source(**info.ablation.source))))
        report["replay"] = replay_episodes(matched, replay)
        report["env_check_parts"]["replay"] = "passed" if report["replay"]["matches"] else "failed"
    inspection = Inspection(report)
    inspection.lines = describe(data, report)
    return inspection


def _describe_used_actions(data: Dataset) -> str:
    if len(sizes := data.info.actions.sizes) != 1 or len(used := np.unique(data.actions)) == sizes[0]:
        return ""
    return f", of which {' and '.join(map(str, used)) if len(used) <= 8 else len(used)} are used"


def _measure_saturation(data: Dataset) -> float | None:
    """Return the fraction of continuous action values on or past a bound."""
    space = data.info.actions
    return None if space.discrete else float(np.mean((data.actions <= space.low) | (data.actions >= space.high)))


def describe(data: Dataset, report: dict[str, Any]) -> dict[str, str]:
    """Return the lines of `report` as text, by their titles."""

    def format_distribution(name: str, values: np.ndarray) -> str:
        if report[f"{name}_min"] is None:
            return "it has no rewards" if len(values) else "no complete episode"
        counts, _ = np.histogram(values, 24)
        bars = "".join(" ▁▂▃▄▅▆▇█"[level] for level in np.ceil(8 * counts / counts.max()).astype(int))
        return "{:.6g} {} {:.6g}  median {:.6g}, mean {:.6g}".format(
            report[f"{name}_min"],
            bars,
            *(report[f"{name}_{statistic}"] for statistic in ("max", "median", "mean")),
        )

    constant, saturated, replayed = report["constant_columns"], report["saturated_actions"], report.get("replay")
    lines = {
        "dataset": f"{report['name']} ({report['format']})",
        "size": f"{report['episodes']:,} episodes, {report['steps']:,} steps",
        "endings": ", ".join(f"{count:,} {ending}" for ending, count in report["endings"].items()),
        "split by": report["rule"],
        "time limit": str(report["time_limit"] or "unknown"),
        "environment": f"{report['env']}: {report['env_check']}" if report["env"] else "none named",
        "checks": ", ".join(f"{part} {result}" for part, result in report["env_check_parts"].items()) or "none",
        "returns": format_distribution("return", data.returns[data.complete]),
        "lengths": format_distribution("length", data.lengths[data.complete]),
        "observations": ", ".join(
            [f"{name} ({width})" for name, width in report["observations"].items()]
            + [f"{name} (an image, kept as {' x '.join(map(str, shape))})" for name, shape in report["images"].items()]
        ),
        "constant": f"{len(constant)} columns, masked in training: {constant}" if constant else "no columns",
        "actions": report["actions"] + ("" if saturated is None else f"; {saturated:.1%} on or past a bound"),
        "hash": report["hash"],
        "notes": "\n".join(report["notes"]) or "none",
    }
    if replayed:
        lines["replay"] = (
            f"{replayed['steps']:,} steps from {replayed['from']}: observations differ by "
            f"{replayed['observation_error']:.2g} deviations and rewards by {replayed['reward_error']:.2g}. "
            + ("The environment matches." if replayed["matches"] else "Another environment made this data.")
        )
    return lines
