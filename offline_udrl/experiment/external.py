"""`udrl.score`: policies that were trained elsewhere, in the same table and on the same start states."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from offline_udrl.core import files, provenance
from offline_udrl.core.errors import UserError
from offline_udrl.core.progress import create_progress_bars
from offline_udrl.core.settings import Eval, Style, parse_seeds
from offline_udrl.core.user_code import describe_exception
from offline_udrl.core.validation import Count, validate_setting
from offline_udrl.data.commands import HORIZON, RETURN, Input, ReturnStatistics
from offline_udrl.data.dataset import Dataset
from offline_udrl.evaluation.scoring_env import check_spaces, import_environment, resolve_environment
from offline_udrl.evaluation.sweep import evaluate_agent
from offline_udrl.experiment.api import open_output_directory, require_types, write_report
from offline_udrl.experiment.identity import describe_dataset, hash_scoring_code
from offline_udrl.experiment.workers import Failure
from offline_udrl.policies.randomness import reseed
from offline_udrl.policies.spec import PolicySpec
from offline_udrl.report.results import Results
from offline_udrl.sources.load import as_dataset, prepare
from offline_udrl.store.records import FailureRecord, RunRecord, VariantRecord

_COMMAND_PARAMETERS: dict[str, Input] = {"desired_return": "return", "horizon": "horizon"}


def score(
    policies: Callable[..., Any] | Sequence[Callable[..., Any]],
    data: Dataset | str | Path,
    *,
    name: str,
    seeds: Sequence[int] | None = None,
    updates: int | None = None,
    batch_size: int | None = None,
    evaluation: Eval = Eval(),
    style: Style = Style(),
    out: str | Path | None = None,
) -> Results:
    """Add a column for policies that learned from `data` elsewhere, and write the report.

    Args:
        policies: For each training seed, a function from one observation to one action. It is also given any of
            `desired_return`, `horizon` and `reward` that it has a parameter for. Its `reset()`, if it has one, is
            called before each episode.
        data: The dataset that they learned from.
        name: The column's name.
        seeds: These choose the start states. The default is the seeds of the runs that `out` has on this dataset.
        updates: The number of updates that the caption states.
        batch_size: The batch size that the caption states.
        evaluation: How each policy is scored.
        style: What the tables and figures show.
        out: The output directory. The default is `results/DATASET`.

    Returns:
        The results of everything in `out`.
    """
    name = validate_setting("name", name, Annotated[str, Field(min_length=1)])
    budget = {"updates": updates, "batch_size": batch_size}
    train = {key: validate_setting(key, value, Count | None) for key, value in budget.items()}
    require_types([(evaluation, Eval), (style, Style)])
    policies = list(policies) if isinstance(policies, list | tuple) else [policies]  # type: ignore[list-item]
    if not policies or not all(map(callable, policies)):
        raise UserError(f"policies should be functions from an observation to an action, not {policies}.")
    data = prepare(as_dataset(data))
    if data.info.env is None and evaluation.env is None:
        raise UserError(f"{data.info.name} names no environment to score in. Give load_dataset an env.")
    evaluation = import_environment(evaluation, data.info.env)
    env = resolve_environment(data.info.env, evaluation)
    if evaluation.changes_environment:
        check_spaces(env, data.info.layout, data.info.actions, data.info.name)
    profile = ReturnStatistics.of(data, with_start_states=True)
    agents = [_ExternalAgent(policy, data, profile) for policy in policies]
    if len({agent.design.inputs for agent in agents}) > 1:
        raise UserError("the policies of one column must all take the same command.")

    store = open_output_directory(out, style, evaluation=evaluation, dataset_names=[data.info.name])
    dataset = describe_dataset(data)
    default_seeds = list(dict.fromkeys([*store.list_seeds(dataset), *range(len(agents))]))[: len(agents)]
    sorted_seeds = parse_seeds(default_seeds if seeds is None else seeds)
    ordered_seeds = seeds if isinstance(seeds, Sequence) else sorted_seeds
    if not len(sorted_seeds) == len(ordered_seeds) == len(agents):
        raise UserError(f"there are {len(agents)} policies, and seeds={seeds}. Give a different seed for each.")
    agents_by_seed = dict(zip(ordered_seeds, agents, strict=True))

    records, reasons, code = {}, {}, hash_scoring_code(env, None)
    with create_progress_bars() as progress:
        for seed, agent in progress.track(agents_by_seed.items(), description="evaluating"):
            try:
                records[seed] = evaluate_agent(agent, env, evaluation, code, seed)
            except (Exception, SystemExit) as error:
                reasons[seed] = describe_exception(error)

    # Nothing else says whether these are the policies of an earlier call, so their name and scores are the identity.
    episodes = {seed: record.episodes.model_dump() for seed, record in records.items()}
    scores_hash = files.hash_json([name, episodes, reasons])
    config = VariantRecord(name=name, method={}, train=train, external_scores=scores_hash)
    (variant,) = store.register([(dataset, config)])
    variant.write_request(evaluation, code, sorted_seeds)
    run_record = RunRecord.model_validate({"versions": provenance.get_versions()} | provenance.get_commits())
    for seed, record in records.items():
        variant.get_run(seed).write_evaluation(record)
        variant.get_run(seed).finish(run_record)
    for seed, reason in reasons.items():
        variant.get_run(seed).write_failure(FailureRecord(reason=reason))
    failures = [Failure(f"{variant.title}, seed {seed}", reason) for seed, reason in reasons.items()]
    return write_report(store, style, failures)


class _ExternalAgent:
    """A function as an agent. It meets one episode at a time, so it may keep state of its own."""

    memory = 1  # whether the episode has begun
    samples = None

    def __init__(self, policy: Callable[..., Any], data: Dataset, profile: ReturnStatistics) -> None:
        self.policy, self.profile, self.parameter_names = policy, profile, _list_parameters(policy)
        inputs = tuple(value for name, value in _COMMAND_PARAMETERS.items() if name in self.parameter_names)
        layout, actions = data.info.layout, data.info.actions
        self.design = PolicySpec(layout=layout, actions=actions, longest=data.longest, inputs=inputs)
        self._previous_return = 0.0

    def act_all(
        self, observations: Sequence[Any], command: np.ndarray, memory: np.ndarray, rngs: Sequence[np.random.Generator]
    ) -> list[Any]:
        desired_return, space = float(command[0, RETURN]), self.design.actions
        if not memory[0, 0]:
            memory[0, 0], self._previous_return = 1, desired_return
            reseed(int(rngs[0].integers(2**63)))
            getattr(self.policy, "reset", lambda: None)()
        reward, self._previous_return = self._previous_return - desired_return, desired_return
        arguments = {"desired_return": desired_return, "horizon": int(command[0, HORIZON]), "reward": reward}
        with torch.no_grad():
            output = self.policy(observations[0], **{name: arguments[name] for name in self.parameter_names})
        action = np.asarray(output.cpu() if isinstance(output, torch.Tensor) else output, dtype=object).reshape(1, -1)
        is_numeric = all(isinstance(value, int | float | np.number) and np.isfinite(value) for value in action[0])
        if not (is_numeric and space.admits(action.astype(float))):
            raise UserError(f"the policy gave {output!r}, but the environment takes {space}.")
        return space.unbatch(action)


def _list_parameters(policy: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters after the observation that we supply, and refuse any other required one."""
    try:
        _, *parameters = inspect.signature(getattr(policy, "forward", policy)).parameters.values()
    except ValueError:  # a function of a compiled library may have no signature
        return []
    supported_names = (*_COMMAND_PARAMETERS, "reward")
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and parameter.name not in supported_names:
            raise UserError(
                f"the policy has a parameter {parameter.name}. After the observation, it can be given only "
                "desired_return, horizon and reward, by those names."
            )
    return [parameter.name for parameter in parameters if parameter.name in supported_names]
