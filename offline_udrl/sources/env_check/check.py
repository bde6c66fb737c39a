"""Checks that an environment produced a dataset. Each part ends as passed, failed or not checked.

The samples have fixed sizes, so the verdict does not depend on the simulator's speed. A part that fails raises
`UserError` or, where the data can still be scored, adds a caveat.
"""

import dataclasses
import itertools
import re
import warnings

import gymnasium as gym
import numpy as np

from offline_udrl.core.errors import UserError
from offline_udrl.data.dataset import Dataset
from offline_udrl.data.spaces import ObservationSpec
from offline_udrl.envs.environment import LEGACY_MARGINS_CAVEAT, Environment
from offline_udrl.sources.env_check.episode_ends import check_episode_ends
from offline_udrl.sources.env_check.findings import Findings, try_call
from offline_udrl.sources.env_check.resets import ResetSample
from offline_udrl.sources.env_check.rewards import check_rare_rewards, check_reward_range, check_usual_rewards
from offline_udrl.sources.env_check.transitions import TOLERANCE, Alignment, TransitionSample


def check_environment(data: Dataset) -> Dataset:
    """Return `data` as its environment reads it, with the result of each part. It must be in that one's spaces."""
    options = data.info.validation_options
    if data.info.env is None or options.checked_env == data.info.env:
        return data
    findings = Findings(_rescale_actions(data) if options.unit_actions else data)
    if options.other_dynamics:
        findings.data = findings.data.with_caveat(
            "it is scored in other dynamics than those that made it, as was asked"
        )
    else:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            _run_parts(findings)
    if options.lag_question and findings.results["steps"] == "not checked":
        raise UserError(f"in {data.info.name}, {options.lag_question}")
    options = dataclasses.replace(options, checked_env=findings.environment, unit_actions=False)
    return findings.data.with_info(validation_options=options, checks=findings.results)


def _run_parts(findings: Findings) -> None:
    for name in (name.rpartition(":")[2] for name, _ in findings.environment.wrappers):
        if name in ("NormalizeObservation", "NormalizeReward"):
            findings.refuse(f"it was recorded behind {name}, whose running statistics are lost. Record it without")
    legacy_env = findings.environment.with_legacy_margins()  # few files name their version of MuJoCo
    if legacy_env != findings.environment and _fits_far_better(findings, legacy_env):
        findings.data = findings.data.with_info(env=legacy_env).with_caveat(LEGACY_MARGINS_CAVEAT)

    with findings.environment.make() as env:
        resets, transitions = try_call(ResetSample, findings.data, env), try_call(TransitionSample, findings.data, env)
        alignment = _check_steps(findings, transitions) if transitions else Alignment()
        if resets:
            _check_start_states(findings, resets, alignment)
        if findings.results["steps"] == "not checked":
            _check_actions(findings, are_units_known=transitions is not None)
        if findings.results.get("rewards") == "not checked":
            check_reward_range(findings, env)
        if alignment != Alignment():
            findings.data = _apply_alignment(findings.data, alignment)
            resets, transitions = None, try_call(TransitionSample, findings.data, env)
        if findings.results["steps"] != "passed":
            transitions = None  # single steps are evidence only where the usual ones match
        if transitions and not (alignment.actions_lag or alignment.rewards_lag):  # a lag moves one reward an episode
            check_rare_rewards(findings, transitions)
        check_episode_ends(findings, resets, transitions)


def _apply_alignment(data: Dataset, alignment: Alignment) -> Dataset:
    data = _rescale_actions(data) if alignment.unit_actions else data
    if alignment.actions_lag or alignment.rewards_lag:
        return data.without_last_rows(actions_lag=alignment.actions_lag, rewards_lag=alignment.rewards_lag)
    return data


def _check_steps(findings: Findings, transitions: TransitionSample) -> Alignment:
    """Compare the next observations and the rewards, and return the alignment under which they were compared."""
    noise, alignment, errors = 3 * transitions.floor.total + TOLERANCE, Alignment(), transitions.errors
    if errors.total > noise:
        candidates = _list_alignments(findings, has_rewards=transitions.has_rewards)
        errors_by_alignment = {choice: try_call(transitions.compute_errors, choice) or errors for choice in candidates}
        least_error = min(result.total for result in errors_by_alignment.values())
        if errors.total > 10 * least_error + noise:
            matches = (item for item in errors_by_alignment.items() if item[1].total <= 2 * least_error + TOLERANCE)
            alignment, errors = next(matches)
        elif version := _find_better_version(findings):
            findings.refuse(f"its steps fit {version} far better. Set dataset.env={version}")

    # Data from an older physics engine leaves a small error, which is no reason to refuse it.
    difference = f"its steps differ from the environment's by {errors.observations:.1g} deviations"
    excess = errors.observations - 3 * transitions.floor.observations
    if excess > 0.02 and excess > min(0.2, transitions.usual_change / 2, transitions.measure_action_effect() / 4):
        findings.refuse(f"{difference}. {_describe_likely_cause(findings.data)}")
    check_usual_rewards(findings, transitions, errors)
    if errors.total > noise:
        findings.record("steps", difference + findings.describe_requirements())
    elif alignment == Alignment() and (fraction := transitions.measure_mismatch_fraction()) > 0.03:
        findings.record("steps", f"the dynamics differ in {fraction:.0%} of its sampled steps, as with sticky actions")
    elif transitions.is_compared.any():
        findings.record("steps")
    return alignment


def _list_alignments(findings: Findings, *, has_rewards: bool) -> list[Alignment]:
    """Return the ways in which the rows may be read, simplest first."""
    lags = [(False, False)]
    if findings.options.may_lag:
        lags += [(True, True), (True, False), (False, True)] if has_rewards else [(True, False)]
    units = (False, True) if _may_have_unit_actions(findings.data) else (False,)
    return [Alignment(*lag, unit) for lag, unit in itertools.product(lags, units)]


def _find_better_version(findings: Findings) -> str | None:
    """Return the id of another version of the same MuJoCo task, if it fits far better."""
    env, task = findings.environment, re.sub(r"^D4RL|-v\d+$", "", findings.environment.id)
    if env.engine != "mujoco" or findings.options.is_env_from_file:
        return None
    for name in sorted(({f"D4RL{task}-v0", f"{task}-v4", f"{task}-v5"} - {env.id}) & gym.registry.keys()):
        other_env = dataclasses.replace(env, id=name, entry_point=None)
        if any(_fits_far_better(findings, other_env.with_legacy_margins(is_legacy)) for is_legacy in (False, True)):
            return name
    return None


def _fits_far_better(findings: Findings, other_env: Environment) -> bool:
    def measure_error(environment: Environment) -> float | None:
        with environment.make() as env:
            if ObservationSpec.of(env.observation_space).width == findings.data.info.layout.width:
                return TransitionSample(findings.data, env).errors.observations
        return None

    error = try_call(measure_error, findings.environment) or 0
    other_error = try_call(measure_error, other_env) if error > TOLERANCE else None
    return other_error is not None and error > 4 * other_error + TOLERANCE


def _check_start_states(findings: Findings, resets: ResetSample, alignment: Alignment) -> None:
    data, options = findings.data, findings.options
    if difference := try_call(resets.describe_image_difference):
        findings.refuse(difference)
    differs = resets.is_unlike_reset(data.starts).mean() > 0.5 and not alignment.actions_lag
    is_normalized = _is_standardized(data, 0.1) and resets.has_other_distribution()
    if not (options.is_env_from_file or is_normalized) and (convention := resets.find_row_convention()):
        cause = "each end is flagged a row late" if convention == "late" else "the row after each end only resets"
        findings.refuse(f"its episodes begin one row off a reset, as when {cause}. Set dataset.rows={convention}")
    if (differs or is_normalized) and findings.results["steps"] == "not checked" and not options.is_env_from_file:
        findings.refuse(f"its episodes do not begin as the environment's do. {_describe_likely_cause(data)}")
    if resets.is_usable or data.frames:
        findings.record("start states", "its episodes begin elsewhere than the environment's do" if differs else None)


def _check_actions(findings: Findings, *, are_units_known: bool) -> None:
    """Without steps to compare, only the range of the actions can show that they mean something else."""
    data, space = findings.data, findings.data.info.actions
    if not are_units_known and _may_have_unit_actions(data) and np.abs(data.actions).max() > 0.99:
        raise UserError(
            f"the actions of {data.info.name} fill [-1, 1], but its environment takes {space}. Set "
            "dataset.unit_actions=true if they were rescaled to [-1, 1] when stored, and false if not."
        )
    if len(space.sizes) == 1 and len(data) >= 100 and not findings.options.is_env_from_file:
        used_count = data.actions.max() - space.starts[0] + 1
        failure = f"it uses only the first {used_count} of {space.sizes[0]} actions, so it may be of another action set"
        findings.record("actions", failure if used_count < space.sizes[0] else None)


def _may_have_unit_actions(data: Dataset) -> bool:
    space = data.info.actions
    if space.discrete or data.info.validation_options.unit_actions is not None:
        return False
    return ({*space.low}, {*space.high}) != ({-1}, {1}) and max(-data.actions.min(), data.actions.max()) <= 1 + 1e-6


def _rescale_actions(data: Dataset) -> Dataset:
    if (space := data.info.actions).discrete:
        raise UserError(f"dataset.unit_actions is for continuous actions, but {data.info.name} has {space}.")
    data = dataclasses.replace(data, actions=space.decode(data.actions)).with_change("scaled")
    return data.with_caveat("its actions are stored in [-1, 1], and are rescaled to the environment's bounds")


def _is_standardized(data: Dataset, tolerance: float) -> bool:
    sample = data.vectors[:: len(data) // 20_000 + 1]
    std = sample.std(axis=0)
    return bool(std.any() and np.abs(np.append(sample.mean(axis=0), std[std > 0] - 1)).max() < tolerance)


def _describe_likely_cause(data: Dataset) -> str:
    if _is_standardized(data, 0.3):
        return "The observations look standardised, as behind a normaliser. Log the environment's own"
    return (
        "Check that the rows are not shuffled, and check dataset.env, dataset.env_kwargs, dataset.rows and any wrapper "
        "that the data was recorded behind"
    )
