"""The parts of the environment check that compare rewards."""

from typing import Any

import gymnasium as gym
import numpy as np

from offline_udrl.data.dataset import Dataset
from offline_udrl.sources.env_check.findings import Findings, try_call
from offline_udrl.sources.env_check.resets import RESET_COUNT
from offline_udrl.sources.env_check.transitions import Errors, TransitionSample

OPEN_LOOP_STEP_COUNT = 500
_REMEDY = "Log the environment's own rewards, or name an environment that pays as the data does"


def check_usual_rewards(findings: Findings, transitions: TransitionSample, errors: Errors) -> None:
    """Judge the `errors` of the rewards in the sample of steps."""
    difference = f"its rewards differ from the environment's by {errors.rewards:.1%}"
    if errors.rewards > 3 * transitions.floor.rewards + 0.2:
        findings.refuse(f"{difference}. {_REMEDY}")
    if transitions.has_rewards:
        findings.record("rewards", difference if errors.rewards > 3 * transitions.floor.rewards + 0.01 else None)


def check_rare_rewards(findings: Findings, transitions: TransitionSample) -> None:
    """Compare the last and the extreme rewards. A user's environment may pay by a hidden state, so it gets a caveat."""
    if transitions.is_delayed or not findings.data.rewards.any():
        return
    if mismatch := try_call(transitions.find_rare_reward_mismatch):
        difference = "it logs a reward of {:.3g} for a step at which the environment pays {:.3g}".format(*mismatch)
        if findings.environment.is_standard:
            findings.refuse(f"{difference}. {_REMEDY}")
        if transitions.draw_count == 1:
            findings.record("rewards", f"{difference}, when set to the same observation")
    elif findings.environment.is_standard:
        findings.record("rewards")


def check_reward_range(findings: Findings, env: gym.Env[Any, Any]) -> None:
    """Compare the logged rewards with those that the environment pays for logged actions in a random order."""
    logged, findings.results["reward range"] = findings.data.rewards, "not checked"
    if (paid := try_call(_collect_rewards, findings.data, env)) is None:
        return
    for bound in {logged.min(initial=0), logged.max(initial=0)} - {0}:
        extreme = paid[(paid / bound).argmax()]
        if (logged == bound).sum() >= 10 and extreme / bound > 1.5 and not np.isclose(paid, bound).any():
            cause = f"its rewards stop at {bound:g}, as if clipped, and the environment pays {extreme:.3g}"
            findings.refuse(f"{cause}. {_REMEDY}")
    # First steps are from the same states whatever the policy, so their sizes compare.
    first_rewards = logged[findings.data.starts[:200]]
    if findings.results["start states"] == "passed" and len(first_rewards) >= 6 and first_rewards.all():
        paid_first = try_call(_collect_first_rewards, findings.data, env)
        ratio = (
            np.abs(first_rewards).mean() / np.abs(paid_first).mean()
            if paid_first is not None and paid_first.all()
            else 1
        )
        if not 1 / 4 < ratio < 4:
            findings.refuse(f"the rewards of its first steps are {ratio:.2g} times the environment's. {_REMEDY}")
    logged_values, paid_values = (np.unique(rewards[rewards > 0]) for rewards in (logged, paid))
    are_few = all(0 < len(values) <= 3 for values in (logged_values, paid_values))
    if are_few and not np.isclose(logged_values[:, None], paid_values).any():
        findings.record("reward range", f"it logs rewards of {logged_values}, where the environment paid {paid_values}")
    else:
        findings.record("reward range")


def _collect_first_rewards(data: Dataset, env: gym.Env[Any, Any]) -> np.ndarray:
    rewards = []
    for seed, action in enumerate(data.info.actions.unbatch(data.actions[np.resize(data.starts, RESET_COUNT)])):
        env.reset(seed=seed)
        rewards.append(float(env.step(action)[1]))
    return np.array(rewards)


def _collect_rewards(data: Dataset, env: gym.Env[Any, Any]) -> np.ndarray:
    rows = np.random.default_rng(0).integers(len(data), size=OPEN_LOOP_STEP_COUNT)
    rewards, has_ended = [], True
    for index, action in enumerate(data.info.actions.unbatch(np.array(data.actions[rows]))):
        if has_ended:
            env.reset(seed=index)
        _, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(reward))
        has_ended = terminated or truncated
    return np.array(rewards)
