"""Score one policy: the headline, the command sweep, the tuning rollouts and the return x horizon grid."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from offline_udrl.core import provenance
from offline_udrl.core.settings import Eval
from offline_udrl.data.commands import GOAL, HORIZON, RETURN, ReturnStatistics
from offline_udrl.data.seeding import generate_evaluation_seeds
from offline_udrl.data.spaces import ObservationSpec
from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.rollout import Actor, Episode, SimulatorPool
from offline_udrl.evaluation.scoring_env import resolve_environment
from offline_udrl.policies.randomness import seed_global_generators
from offline_udrl.policies.spec import PolicySpec
from offline_udrl.store.records import Episodes, EvaluationRecord, ScoringCode


class CommandedActor(Actor, Protocol):
    design: PolicySpec
    profile: ReturnStatistics

    @property
    def samples(self) -> bool | None:
        """Whether it draws random numbers. None marks outside code, which meets one episode at a time."""


def plan_commands(design: PolicySpec, profile: ReturnStatistics, settings: Eval) -> dict[str, list[np.ndarray]]:
    """Return the commands that a policy is scored at, by their role: headline, sweep, tune or grid."""
    commands = {"headline": [design.command(profile, goal=settings.goal)]}
    if design.follows_returns and settings.sweep:
        returns = sorted(set(settings.commands or profile.sweep))
        commands["sweep"] = commands["tune"] = [design.command(profile, value, goal=settings.goal) for value in returns]
        if settings.horizons and "horizon" in design.inputs:
            default_horizons = [max(1, fifths * design.longest // 5) for fifths in range(1, 6)]
            horizons = sorted(map(int, set(default_horizons if settings.horizons == "auto" else settings.horizons)))
            commands["grid"] = [
                design.command(profile, value, horizon, settings.goal) for value in returns for horizon in horizons
            ]
    return commands


def evaluate_agent(
    agent: CommandedActor,
    env: Environment,
    settings: Eval,
    code: ScoringCode,
    seed: int,
    report_progress: Callable[[float], None] = lambda fraction: None,
) -> EvaluationRecord:
    """Return the episodes of `score` as a record, which says that the code with the hashes `code` produced them."""
    start_time, env = time.perf_counter(), resolve_environment(env, settings)
    episodes = score(agent, env, settings, seed, report_progress)
    return EvaluationRecord(
        settings=settings,
        code=code,
        env=env if settings.changes_environment else None,
        simulator=provenance.describe_simulator(env.engine),
        sampled=agent.samples,
        command_rule=agent.design.get_command_rule(agent.profile),
        seconds=round(time.perf_counter() - start_time, 2),
        episodes=episodes,
    )


def score(
    agent: CommandedActor,
    env: Environment,
    settings: Eval,
    seed: int,
    report_progress: Callable[[float], None] = lambda fraction: None,
) -> Episodes:
    """Roll `agent` out at every planned command, from the start states of the training seed `seed`.

    `env` is the dataset's environment, which `settings` may replace.
    """
    design, layout, env = agent.design, agent.design.layout, resolve_environment(env, settings)

    def choose_command(observation: Any) -> np.ndarray:
        return design.command(agent.profile, goal=settings.goal, first_observation=layout.flatten([observation])[0])

    distinct: dict[tuple[bytes | None, int], Episode] = {}  # a command that has two roles is rolled out once
    roles, indices, episodes = [], [], []
    for role, commands in plan_commands(design, agent.profile, settings).items():
        episode_count = settings.tune_episodes if role == "tune" else settings.episodes
        depends_on_start = role == "headline" and design.get_command_rule(agent.profile) == "start_state"
        for command in commands:
            for index, reset_seed in enumerate(generate_evaluation_seeds(role, episode_count, settings.seed, seed)):
                episode = Episode(reset_seed, command, choose_command if depends_on_start else None)
                episodes.append(
                    distinct.setdefault((None if depends_on_start else command.tobytes(), reset_seed), episode)
                )
                roles.append(role)
                indices.append(index)

    # The long episodes go first, so that the batch stays full to the end.
    ordered = sorted(distinct.values(), key=lambda episode: -episode.command[HORIZON])
    has_fixed_goal = len(ordered[0].command) > GOAL.start
    with seed_global_generators(settings.seed, seed), SimulatorPool.of(env) as simulators:
        simulators.width = 1 if agent.samples is None else simulators.width
        for finished_count, _ in enumerate(simulators.roll_out(agent, ordered, record=has_fixed_goal), 1):
            report_progress(finished_count / len(ordered))
    if has_fixed_goal and all(episode.success is None for episode in ordered):
        _mark_reached_goals(ordered, layout)

    returns, horizons = np.array([episode.command[[RETURN, HORIZON]] for episode in episodes]).T.tolist()
    return Episodes(
        role=roles,
        commanded_return=[value if design.follows_returns and np.isfinite(value) else None for value in returns],
        commanded_horizon=[int(horizon) if "horizon" in design.inputs else None for horizon in horizons],
        episode=indices,
        reset_seed=[episode.seed for episode in episodes],
        achieved_return=[float(f"{episode.achieved_return:.14g}") for episode in episodes],
        length=[episode.length for episode in episodes],
        success=[episode.success for episode in episodes],
    )


def _mark_reached_goals(episodes: Sequence[Episode], layout: ObservationSpec) -> None:
    """Set each recorded episode's `success` to whether it observed its goal, in an environment with no success flag.

    Continuous observations never equal a goal, and only the environment could say how near is near enough. So if no
    episode reaches its goal and the observations are not whole numbers, `success` stays None.
    """
    successes, is_discrete = [], True
    for episode in episodes:
        achieved_goals = layout.flatten(episode.observations[1:])[:, layout.achieved_goal]
        successes.append(bool(np.isclose(achieved_goals, episode.command[GOAL], 1e-6, 1e-9).all(axis=1).any()))
        is_discrete &= bool((achieved_goals % 1 == 0).all())
    if is_discrete or any(successes):
        for episode, success in zip(episodes, successes, strict=True):
            episode.success = success
