"""`udrl evaluate` and `udrl export`: work on the policies that an output directory holds. No dataset is needed."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from offline_udrl.core import files
from offline_udrl.core.errors import UserError, require, suggest_names
from offline_udrl.core.settings import Compute, Eval, Style
from offline_udrl.core.user_code import describe_exception
from offline_udrl.envs.environment import Environment
from offline_udrl.evaluation.scoring_env import check_spaces, import_environment, resolve_environment
from offline_udrl.evaluation.sweep import plan_commands
from offline_udrl.evaluation.video import record_video
from offline_udrl.experiment.api import format_failures, open_output_directory, require_types, write_report
from offline_udrl.experiment.identity import CodeIdentity
from offline_udrl.experiment.jobs import apply_guidance, list_snapshot_updates, resolve_guidance
from offline_udrl.experiment.tasks import ExportTask, ScoringTask
from offline_udrl.experiment.workers import Failure, Task, count_workers, run_tasks
from offline_udrl.methods.base import Method
from offline_udrl.methods.serialization import serialize_fields
from offline_udrl.policies.agent import Agent
from offline_udrl.report.results import Results
from offline_udrl.store.records import ScoringCode
from offline_udrl.store.run import Run
from offline_udrl.store.store import Store, Variant
from offline_udrl.training.checkpoints import load_policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _StoredPolicies:
    variant: Variant
    runs: list[Run]  # those with an intact policy
    agent: Agent  # of the first run
    method: Method


@dataclass(frozen=True)
class _Plan:
    """The requested evaluation of one variant. Its `tasks` also repeat the evaluations that older code made."""

    settings: Eval
    env: Environment
    code: ScoringCode
    tasks: list[Task]


def evaluate(
    out: str | Path,
    *,
    datasets: Sequence[str] = (),
    video: float | None = None,
    methods: Sequence[Method] = (),
    compute: Compute = Compute(),
    style: Style = Style(),
    **changes: Any,
) -> Results:
    """Score the policies stored in `out` again, and write the report.

    Args:
        out: An output directory that `compare` wrote.
        datasets: Score only the policies of these datasets, given by names or shell patterns. The default is all.
        video: If given, also record one episode of each method at this commanded return.
        methods: Needed only for methods whose fields hold something with no name, such as a lambda.
        compute: How the machine is used.
        style: What the tables and figures show.
        **changes: Fields of `Eval`, such as `commands=[100, 200]`. The others stay as they were in the run. With
            `env` or `env_kwargs`, the new scores get a row of their own.

    Returns:
        The results of everything in `out`.
    """
    require_types([(compute, Compute), (style, Style)])
    parsed = Eval.parse(changes)
    if changes.keys() & {"env", "env_kwargs"}:  # the two together name one environment
        changes |= {"env": parsed.env, "env_kwargs": parsed.env_kwargs}
    store = open_output_directory(out, style, evaluation=parsed)
    variants = _select_variants(store.list_variants(), [datasets] if isinstance(datasets, str) else datasets)
    stored, failures = _open_policies([variant for variant in variants if parsed.env or _has_env(variant)], methods)
    if not (stored or failures):
        raise UserError(
            f"{out} holds no stored policy with an environment. Set eval.env, or train some with "
            "`udrl run dataset.env=...`."
        )
    # Nothing is written or rolled out until every policy is known to fit its environment.
    plans = [_plan_evaluation(policies, changes) for policies in stored]
    for policies, plan in zip(stored, plans, strict=True):
        policies.variant.write_request(plan.settings, plan.code, [run.seed for run in policies.runs])
        if video is not None:
            _write_video(store, policies, plan, video)
    tasks = [task for plan in plans for task in plan.tasks]
    return write_report(store, style, failures + run_tasks(tasks, min(count_workers(compute.workers), len(tasks))))


def _select_variants(variants: Sequence[Variant], patterns: Sequence[str]) -> list[Variant]:
    """Return the variants of the latest code whose dataset matches any of `patterns`, or all if there is none."""
    names = {variant.dataset.name for variant in variants}
    selected_names = set() if patterns else names
    for pattern in patterns:
        if not (matches := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            raise UserError(f"datasets has {pattern}, which matches no dataset. {suggest_names(pattern, names)}")
        selected_names |= matches
    return [variant for variant in variants if variant.dataset.name in selected_names and not variant.is_superseded()]


def _has_env(variant: Variant) -> bool:
    request = variant.read_request()
    return bool(variant.dataset.env or (request and request.settings.env))


def _plan_evaluation(policies: _StoredPolicies, changes: dict[str, Any]) -> _Plan:
    """Check the run's evaluation settings with `changes`, and list the tasks that they need."""
    variant, design = policies.variant, policies.agent.design
    earlier = {run: [record.settings for record in variant.read_evaluations(run)] for run in policies.runs}
    request = variant.read_request()
    original = next((history[0] for history in earlier.values() if history), request.settings if request else Eval())
    requested = resolve_guidance(dataclasses.replace(original, **changes), policies.method)
    if "env" in changes:
        requested = import_environment(requested, variant.dataset.env)
    env = _find_environment(variant, requested)
    scorers = {requested: (env, _hash_code(policies, env))}
    # Whatever older code scored is scored again, so that new commands join a whole curve.
    for settings in {settings for history in earlier.values() for settings in history} - {requested}:
        with contextlib.suppress(UserError):  # an environment that is not registered now keeps its scores
            earlier_env = _find_environment(variant, settings)
            scorers[settings] = earlier_env, _hash_code(policies, earlier_env)
    if requested.changes_environment:
        check_spaces(env, design.layout, design.actions, variant.dataset.name)
    else:
        env.make().close()

    tasks = []
    for run, history in earlier.items():
        for settings in dict.fromkeys([*history, requested]):
            if settings in scorers and not run.has_evaluation(settings, scorers[settings][1]):
                tasks.append(_create_scoring_task(policies, run, settings, *scorers[settings]))
    return _Plan(requested, *scorers[requested], tasks)


def _hash_code(policies: _StoredPolicies, env: Environment) -> ScoringCode:
    identity = CodeIdentity.compute(policies.method, env)
    if identity.user_code in (None, policies.variant.config.method.get("code")):
        return identity.scoring
    # These weights now act through other code, so their scores get another column.
    return identity.scoring.model_copy(update={"method": identity.user_code})


def _create_scoring_task(
    policies: _StoredPolicies, run: Run, settings: Eval, env: Environment, code: ScoringCode
) -> Task:
    variant, agent = policies.variant, policies.agent
    snapshot_updates = list_snapshot_updates(variant.config.train["updates"], settings)
    if not run.is_trained(snapshot_updates):
        raise UserError(f"{variant.title} kept no policies at those updates. Give eval.checkpoints to `udrl run`.")
    return ScoringTask(
        subject=variant.title,
        runs=[run],
        method=policies.method,
        cost=settings.episodes * sum(map(len, plan_commands(agent.design, agent.profile, settings).values())),
        env=env,
        settings=settings,
        code=code,
        snapshot_updates=snapshot_updates,
    )


def _write_video(store: Store, policies: _StoredPolicies, plan: _Plan, desired_return: float) -> None:
    settings = plan.settings
    suffix = f"-return{desired_return:g}" if policies.agent.design.follows_returns else ""
    if settings.changes_environment:
        suffix += f"-{files.make_slug(plan.env.id)}-{files.hash_json(settings.env_kwargs)[:4]}"
    method = apply_guidance(settings, policies.method)
    agent = load_policy(policies.runs[0].policy_path, greedy=settings.greedy, method=method)
    record_video(agent, plan.env, desired_return, settings, path := store.get_video_path(policies.variant, suffix))
    log.info("wrote %s", path)


def export(out: str | Path, *, methods: Sequence[Method] = (), compute: Compute = Compute()) -> list[Path]:
    """Write `policy.onnx`, and a note on how to call it, beside each policy stored in `out`.

    Args:
        out: An output directory that `compare` wrote.
        methods: Needed only for methods whose fields hold something with no name, such as a lambda.
        compute: How the machine is used.

    Returns:
        The paths of the ONNX files.
    """
    require("onnxscript", extra="onnx", what="exporting")
    stored, failures = _open_policies(Store(Path(out).expanduser()).list_variants(), methods)
    if not (stored or failures):
        raise UserError(f"{out} holds no stored policy. Train some with `udrl run`.")
    tasks = [
        ExportTask(subject=policies.variant.title, runs=[run], method=policies.method)
        for policies in stored
        for run in policies.runs
    ]
    if failures := failures + run_tasks(tasks, min(count_workers(compute.workers), len(tasks))):
        raise UserError(format_failures(failures, "The other policies were exported."))
    return [task.runs[0].onnx_path for task in tasks]


def _open_policies(
    variants: Sequence[Variant], methods: Sequence[Method]
) -> tuple[list[_StoredPolicies], list[Failure]]:
    """Open the first policy of each variant. One that cannot be opened is a failure, and stops no other."""
    for method in methods:
        serialize_fields(method)  # this makes the values of its fields known by their names
    stored, failures = [], []
    for variant in variants:
        runs = []
        for run in variant.list_runs():
            if run.is_trained():
                runs.append(run)
            elif run.policy_path.exists() and run.read_record():
                reason = f"{run.policy_path} is damaged. `udrl run` trains it again."
                failures.append(Failure(f"{variant.title}, seed {run.seed}", reason))
        try:
            if runs:
                agent = load_policy(runs[0].policy_path)
                assert isinstance(agent.policy.method, Method)
                stored.append(_StoredPolicies(variant, runs, agent, agent.policy.method))
        except (Exception, SystemExit) as error:
            failures.append(Failure(variant.title, describe_exception(error)))
    return stored, failures


def _find_environment(variant: Variant, settings: Eval) -> Environment:
    """Return the environment that `settings` score `variant` in, once it is known to be registered here."""
    try:
        (env := resolve_environment(variant.dataset.env, settings)).spec()
    except UserError as error:
        raise UserError(f"{error} With `udrl evaluate`, name your module as imports=[your_module].") from None
    return env
