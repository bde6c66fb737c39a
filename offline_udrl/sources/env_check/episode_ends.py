"""The part of the environment check that asks whether the episodes end where the environment's do."""

import dataclasses

import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Dataset, Ending
from offline_udrl.sources.env_check.findings import Findings, try_call
from offline_udrl.sources.env_check.resets import ResetSample
from offline_udrl.sources.env_check.transitions import TransitionSample
from offline_udrl.sources.parsing.continuity import DISCONTINUITY, score_discontinuities


def check_episode_ends(findings: Findings, resets: ResetSample | None, transitions: TransitionSample | None) -> None:
    """Compare the terminals with the environment's, and look for resets inside episodes and for fragments."""
    _refuse_hidden_timeouts(findings, transitions)
    # Only of Gymnasium's environments is it known that the observation shows every end and never jumps.
    is_standard, options = findings.environment.is_standard, findings.options
    if is_standard and options.infers_terminals:
        _cut_unconfirmed_terminals(findings, transitions)
    data = findings.data
    terminal_episodes = np.flatnonzero(data.endings == Ending.TERMINAL)
    terminations = _find_terminations(transitions, terminal_episodes[:20])
    if terminations is not None and (~terminations).sum() <= max(2, len(terminations) / 2):
        findings.record("episode ends")
    elif terminations is not None and is_standard:
        findings.record("episode ends", "most of its terminals are on steps at which the environment goes on")
    if not is_standard or options.is_env_from_file or data.complete.sum() < 5:
        return

    data = findings.data
    if terminations is not None and len(terminal_episodes) <= 2:
        data = _mark_as_cut(data, terminal_episodes[~terminations])
    if len(rows := _find_hidden_resets(data, resets, transitions)) and options.splits_at_jumps:
        data = data.split_after(rows)
    elif len(rows) and not options.trusts_ends:
        raise UserError(
            f"in {data.info.name}, the observation jumps inside an episode after row {rows[0]:,}, as in joined logs or "
            "a ring buffer. To split the episodes there, set dataset.ends=jumps. To keep them, set dataset.ends=flags."
        )
    if resets and (is_midway := resets.is_unlike_reset(data.starts)).mean() <= max(0.2, 2 / len(is_midway)):
        data = _mark_as_cut(data, is_midway & np.append(True, ~data.complete[:-1]))
    if not np.array_equal(data.endings, findings.data.endings):
        findings.data = data.with_change("pieces")


def _refuse_hidden_timeouts(findings: Findings, transitions: TransitionSample | None) -> None:
    """Refuse terminals that all fall on one step before the time limit, unless the environment confirms them."""
    data, limit = findings.data, findings.environment.time_limit
    length = data.lengths.max()
    episodes = np.flatnonzero((data.endings == Ending.TERMINAL) & (data.lengths == length))
    if findings.options.may_hide_timeouts and len(episodes) >= 3 and limit and 1 < length < limit - 1:
        terminations = _find_terminations(transitions, episodes[:12])
        if len(episodes) >= len(data.lengths) / 2 if terminations is None else terminations.mean() < 0.5:
            raise UserError(
                f"{len(episodes):,} episodes of {data.info.name} end after {length} steps, and the time limit of "
                f"{findings.environment.id} is {limit}. If they timed out, set dataset.time_limit={length}. If the "
                f"task ended there, set dataset.time_limit={limit}."
            )


def _cut_unconfirmed_terminals(findings: Findings, transitions: TransitionSample | None) -> None:
    """Of the unflagged early ends, test the last and the shortest, which is where a log's unfinished episodes are."""
    data = findings.data
    episodes = np.flatnonzero(data.endings == Ending.TERMINAL)
    episodes = np.union1d(episodes[-100:], episodes[np.argsort(data.lengths[episodes])[:100]])
    if (terminations := _find_terminations(transitions, episodes)) is not None and not terminations.all():
        findings.data = _mark_as_cut(data, episodes[~terminations]).with_change("unfinished")


def _find_terminations(transitions: TransitionSample | None, episodes: np.ndarray) -> np.ndarray | None:
    """Return whether the environment terminates on the last step of each of `episodes`, or None if it cannot tell."""
    return try_call(transitions.find_terminations, transitions.data.stops[episodes] - 1) if transitions else None


def _find_hidden_resets(data: Dataset, resets: ResetSample | None, transitions: TransitionSample | None) -> np.ndarray:
    """Return the rows inside episodes after which the observation jumps in a way that no step explains."""
    scores = score_discontinuities(data.vectors)
    scores[data.stops - 1] = 0
    candidates = np.flatnonzero(scores > DISCONTINUITY)
    rows = np.sort(candidates[np.argsort(-scores[candidates])[:64]])
    is_reset = np.zeros(len(rows), bool)
    if resets and len(rows):
        is_reset = resets.is_unlike_reset(rows) & ~resets.is_unlike_reset(rows + 1)
    if transitions and transitions.draw_count == 1 and len(rows):
        is_reset = transitions.find_unexplained(rows, includes_clipped=is_reset)
    return np.asarray(rows[is_reset])


def _mark_as_cut(data: Dataset, episodes: np.ndarray) -> Dataset:
    endings = data.endings.copy()
    endings[episodes] = Ending.CUT
    return dataclasses.replace(data, endings=endings)
