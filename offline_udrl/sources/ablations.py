"""Several datasets as one, all but the best episodes, or a fraction of them. The choice is deterministic."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import ARRAYS, Ablation, Dataset, Info
from offline_udrl.data.images import Image
from offline_udrl.sources.frames import FrameWriter


def ablate(
    data: Dataset, others: Sequence[Dataset], drop_best: float, fraction: float, source: dict[str, Any]
) -> Dataset:
    """Mix in `others`, then drop the best, then keep a fraction. All must already be in their environment's spaces."""
    settings: dict[str, Any] = {"mix": "+".join(part.info.name for part in others)} if others else {}
    data = _mix_datasets(data, others) if others else data
    keep_mask, withheld = np.ones(len(data.lengths), bool), None
    if drop_best:
        if not data.info.rewarded:
            raise UserError(f"{data.info.name} has no rewards, so dataset.drop_best cannot rank its episodes.")
        ranked = np.flatnonzero(data.complete)[np.argsort(-data.returns[data.complete], kind="stable")]
        if (count := _count_episodes(drop_best, len(ranked))) == len(ranked):
            raise UserError(f"dataset.drop_best={drop_best} leaves none of the {count} complete episodes. Lower it.")
        # An unfinished episode that is already better than those left would show what was withheld.
        keep_mask = data.complete | (data.returns <= data.returns[ranked[count]]) | (data.returns[ranked[count]] < 0)
        keep_mask[ranked[:count]] = False
        settings["drop_best"], withheld = drop_best, float(data.returns[ranked[0]])
    if fraction < 1:
        # One order serves every fraction, so a smaller set is part of each larger one. It begins with a whole episode.
        order = np.random.default_rng(0).permutation(len(keep_mask))
        order = order[keep_mask[order]]
        order = np.roll(order, -int(np.argmax(data.complete[order])))
        keep_mask[order[_count_episodes(fraction, len(order)) :]] = False
        settings["fraction"] = fraction
    rows = keep_mask[data.episode_of]
    arrays = {name: getattr(data, name)[rows if name in ARRAYS[:3] else keep_mask] for name in ARRAYS}
    changes = files.hash_json([settings, [part.info.hash for part in others]])
    return dataclasses.replace(data, **arrays).with_info(
        hash=f"{data.info.hash}#{changes}",
        d4rl=None,
        ablation=Ablation(settings=settings, steps=len(data), withheld=withheld, source=source),
    )


def _count_episodes(fraction: float, total: int) -> int:
    return max(1, math.ceil(round(fraction * total, 6)))


def _get_task(info: Info) -> Any:
    return info.env and dataclasses.replace(info.env, entry_point=None)


def _mix_datasets(data: Dataset, others: Sequence[Dataset]) -> Dataset:
    info = data.info
    for other in (part.info for part in others):
        has_same_actions = (other.actions.width, other.actions.discrete) == (info.actions.width, info.actions.discrete)
        for aspect, is_same in (
            ("environment or time limit", _get_task(other) == _get_task(info)),
            ("observations", (other.layout.parts, other.layout.images) == (info.layout.parts, info.layout.images)),
            ("actions", has_same_actions),
            ("rewards", other.rewarded == info.rewarded),
        ):
            if not is_same:
                raise UserError(
                    f"{other.name} cannot be mixed into {info.name}, because they differ in their {aspect}. "
                    "If both are of one task, name it with dataset.env and dataset.time_limit."
                )
    parts = _merge_frames([data, *others])
    caveats = [*info.caveats, *(f"in {part.info.name}, {text}" for part in others for text in part.info.caveats)]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS}
    mixed = dataclasses.replace(parts[0], **arrays)
    actions = info.actions if info.env else info.actions.expand_to_cover(mixed.actions)
    excluded_rows = sum((Counter(part.info.excluded_rows) for part in parts), Counter[str]())
    checks = info.checks | {
        name: result for part in others for name, result in part.info.checks.items() if result != "passed"
    }
    return mixed.with_info(caveats=tuple(caveats), actions=actions, excluded_rows=dict(excluded_rows), checks=checks)


def _merge_frames(parts: Sequence[Dataset]) -> Sequence[Dataset]:
    """The same datasets, with their frames numbered anew in files that they all use."""
    layout, merged_frames = parts[0].info.layout, []
    if not layout.images:
        return parts
    names = ("observations", "final_observations")
    renumbered: list[dict[str, Any]] = [{name: getattr(part, name).copy() for name in names} for part in parts]
    for index, image in enumerate(layout.images):
        frames = FrameWriter(image)
        for part, arrays in zip(parts, renumbered, strict=True):
            indices = frames.add_column(part.frames[index], Image(image.key, image.frame_shape, image.side))
            for column in (array[:, layout.width + index] for array in arrays.values()):
                column[~np.isnan(column)] = indices[column[~np.isnan(column)].astype(int)]
        merged_frames.append(frames.finish()[0])
    return [
        dataclasses.replace(part, frames=tuple(merged_frames), **arrays)
        for part, arrays in zip(parts, renumbered, strict=True)
    ]
