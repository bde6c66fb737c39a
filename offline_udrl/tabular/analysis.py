"""`udrl tabular`: run recursions on finite MDPs, and write their measures and plots."""

import dataclasses
import functools
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from offline_udrl import tabular
from offline_udrl.core.errors import UserError
from offline_udrl.core.validation import Count, Natural, SmallCount, UnitInterval, ValidatedSettings
from offline_udrl.envs.environment import Environment
from offline_udrl.report import formats, iterations
from offline_udrl.report.outputs import check_outputs, write_outputs
from offline_udrl.tabular.recursion import Segments


@dataclass(frozen=True, kw_only=True)
class Problem(ValidatedSettings):
    """A finite MDP, and the commands that are given in it."""

    section: ClassVar[str] = "mdp."

    source: str = "counterexample"
    """One of counterexample, a toy-text environment's id, and an .npz file with transitions and start."""
    alpha: UnitInterval = 0.6
    """The counterexample's chance that an action does what it should."""
    slip: UnitInterval | None = None
    """FrozenLake's chance of sliding sideways."""
    env_kwargs: dict[str, Any] | None = None
    horizon: Annotated[Count, Field(le=1000)] = 1
    """First commands are uniform over the horizons up to this."""
    goals: tuple[Natural, ...] | None = None
    """First commands are uniform over these goals; by default all."""

    def build(self) -> tabular.CommandMDP:
        if self.source == "counterexample":
            return tabular.counterexample(self.alpha)
        if self.source.endswith(".npz"):
            try:
                with np.load(self.source) as arrays:
                    optional_arrays = {key: arrays[key] for key in ("goal_of", "commands") if key in arrays}
                    return tabular.extend(
                        arrays["transitions"], arrays["start"], self.horizon, goals=self.goals, **optional_arrays
                    )
            except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
                raise UserError(f"{self.source} should hold the arrays transitions and start: {error}") from error
        slipping = {} if self.slip is None else {"is_slippery": True, "success_rate": 1 - self.slip}
        env = Environment.named(self.source, slipping | (self.env_kwargs or {}), self.horizon).make()
        return tabular.from_gymnasium(env, self.horizon, goals=self.goals)


@dataclass(frozen=True, kw_only=True)
class Analysis(ValidatedSettings):
    section: ClassVar[str] = "tabular."

    recursion: Literal["exact", "sampled", "neural", "reward_weighted"] = "exact"
    """One of exact, sampled, neural and reward_weighted."""
    segments: Segments = "all"
    """Which segments are relabelled: all or trailing."""
    start: Literal["uniform", "optimal"] = "uniform"
    """The first policy: uniform or optimal."""
    iterations: SmallCount = 20
    episodes: Count = 10_000
    """Episodes in each iteration, if the recursion is sampled or neural."""
    seed: Natural = 0

    def create_step(self) -> Callable[[tabular.CommandMDP, np.ndarray], np.ndarray]:
        if self.recursion == "neural":
            from offline_udrl.tabular.neural import NeuralStep  # only this recursion needs torch

            return NeuralStep(self.episodes, self.segments, self.seed)
        if self.recursion == "sampled":
            rng = np.random.default_rng(self.seed)
            return functools.partial(tabular.sampled_step, episodes=self.episodes, rng=rng, segments=self.segments)
        if self.recursion == "exact":
            return functools.partial(tabular.eudrl_step, segments=self.segments)
        return tabular.reward_weighted_step


def analyse(cases: Sequence[tuple[Problem, Analysis]], out: Path) -> str:
    """Write `iterations.csv` and the plots into `out`, and return a summary in words."""
    check_outputs(out, ["iterations.csv", "iterations.png", "iterations.pdf"])
    problems, analyses = (_build_labels([case[side] for case in cases]) for side in range(2))
    rows, verdicts = [], {}
    for (problem, analysis), problem_label, analysis_label in zip(cases, problems, analyses, strict=True):
        mdp = problem.build()
        start = tabular.optimal_policy(mdp) if analysis.start == "optimal" else None
        measures = tabular.iterate(mdp, analysis.create_step(), analysis.iterations, start)
        rows += [measure | {"mdp": problem_label, "method": analysis_label} for measure in measures]
        verdicts[problem_label] = "the conditions of Lemma 4.1 hold nowhere"
        if witnesses := tabular.lemma_witnesses(mdp):
            state, (first, second), delta = witnesses[0]
            verdicts[problem_label] = (
                f"the conditions of Lemma 4.1 hold at state {state} for goals {first} and {second} "
                f"with delta {delta:.3g} ({len(witnesses)} in all), so eUDRL cannot reach the optimum"
            )
    frame = pd.DataFrame(rows)
    csv_file = {"iterations.csv": formats.format_frame_csv(frame, digits=15)}
    write_outputs(out, csv_file | iterations.plot_recursions(frame))
    last_rows = frame.groupby(["mdp", "method"], sort=False).last().reset_index()
    table = last_rows.to_string(index=False, float_format="{:.4f}".format)
    return "\n".join([table, "", *(f"{label}: {verdict}." for label, verdict in verdicts.items())])


def _build_labels(settings: Sequence[Any]) -> list[str]:
    """The settings in which the cases differ or, if they do not, the first field's value."""
    field_values = [dataclasses.asdict(case) for case in settings]
    first, *others = field_values[0]
    varying = [key for key in others if any(values[key] != field_values[0][key] for values in field_values)]
    named = not varying or any(values[first] != field_values[0][first] for values in field_values)
    return [", ".join([values[first]] * named + [f"{key}={values[key]}" for key in varying]) for values in field_values]
