"""The text under a table of scores: what was measured, how, and what a reader should beware of."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd

from offline_udrl.core.settings import Style
from offline_udrl.report.labels import label_ablation
from offline_udrl.report.result_set import ResultSet
from offline_udrl.report.summary import Summary
from offline_udrl.store.records import SearchRecord

ERROR_NAMES = {"std": "standard deviation", "ci": "95% t-interval"}


def build_caption(results: ResultSet, summary: Summary, style: Style, measure: str) -> str:
    """Return the caption of a table whose cells are `measure`, such as "Return"."""
    scored = results.runs[results.runs["status"] == "done"]
    if scored.empty:
        return "No run has been scored."
    seed_counts = scored.groupby(["dataset", "method"]).size()
    seeds = f"mean ± {ERROR_NAMES[style.error]} over n = {_format_range(seed_counts)} training seeds"
    seeds = seeds if seed_counts.max() > 1 else "n = 1 training seed, no error bar"

    trained_here = scored[scored["greedy"].notna()]
    sampling = trained_here[~trained_here["greedy"].astype(bool)]
    actions = "" if trained_here.empty else f", {'sampled' if len(sampling) == len(trained_here) else 'greedy'} actions"
    if 0 < len(sampling) < len(trained_here):
        actions += f" (sampled for {_list_methods(results, sampling)})"
    if len(trained_here) < len(scored):
        actions += f"; {_list_methods(results, scored[scored['greedy'].isna()])} acts as its own code does"
    timing = " In brackets: training time for each seed." if style.timings else ""
    bold = " Bold: the best mean, and any not significantly below it (Welch's t-test, Holm's correction, 5% level)."
    bold *= bool(seed_counts.max() > 1 and len(results.methods) > 1)
    episodes = f"{_format_range(scored['episodes'])} episode{'s' * int(scored['episodes'].max() > 1)}"
    checkpoint = " of the last checkpoint" * (len(trained_here) == len(scored))
    commands = _describe_commands(results, summary, style, scored)
    return f"{measure}{checkpoint}: {seeds}, {episodes} each{actions}. {commands}{bold}{timing}"


def _describe_commands(results: ResultSet, summary: Summary, style: Style, scored: pd.DataFrame) -> str:
    tuning_rollouts = _format_range(summary.frame["tuning_rollouts"].dropna())
    text = {
        "data": "Commands are fixed from the data before any rollout: the mean return of its best 1% of episodes.",
        "tuned": f"Commands are tuned on {tuning_rollouts} separate rollouts a cell.",
        "oracle": "Oracle: each command is the best of the sweep, chosen on the very rollouts that are reported.",
    }[style.command]
    if style.command == "data" and len(maximizing := scored[scored["command_rule"] == "maximum"]):
        methods = _list_methods(results, maximizing)
        text += f" {methods} gets none, and asks for the best that the data shows to be reachable."
    if style.command == "data" and len(choosing := scored[scored["command_rule"] == "method"]):
        verb = "each choose their" if choosing["method"].nunique() > 1 else "chooses its"
        if not scored["command_rule"].isin(["best_episodes", "start_state", "maximum"]).any():
            text = "Commands are fixed before any rollout."
        text += f" {_list_methods(results, choosing)} {verb} own command from the data."
    if style.command == "data" and len(by_start := scored[scored["command_rule"] == "start_state"]):
        datasets = ", ".join(map(results.get_dataset_title, by_start["dataset"].unique()))
        text += (
            f" On {datasets} the start state explains much of the return, so each episode is commanded the best usual "
            "return of the logged episodes that start nearest to it."
        )
    is_online = scored["learning"] == "online"
    if (scored["command_rule"] == "none").all():
        text = "No method is given a commanded return."
    elif is_online.all():
        text = ""
    if is_online.any():
        text += " An online run's commanded return is the mean of the best 1% of its last buffer."
    return text.strip()


def build_footnotes(results: ResultSet, normalised: list[str], style: Style) -> list[str]:
    """Return the notes under the table, in which the datasets `normalised` show normalised scores."""
    runs, notes = results.runs, _describe_budgets(results) + _describe_selection(results)
    if sources := sorted({reference.source for name in normalised if (reference := results.datasets[name].reference)}):
        notes.append(f"Reference returns are from {' and '.join(sources)}.")
    notes += _describe_environments(results)
    for name, row in results.datasets.items():
        record, profile, title = row.record, row.profile, results.get_dataset_title(name)
        dataset_name = row.label.display_title or results.get_dataset_name(row.label.name)
        caveats = [f"{dataset_name}: {caveat}." for caveat in (record.caveats if record else ())]
        notes += [caveat for caveat in caveats if caveat not in notes]
        if not (record and profile):
            continue
        if profile.withheld is not None:
            score = row.to_units(profile.withheld, style)
            notes.append(f"The best episode withheld from {title} scores {score:.4g}.")
        if not row.has_env:
            notes.append(f"{title} has no environment, so its policies are trained but not scored.")
        elif record.time_limit and profile.lengths.max() > record.time_limit + 1:
            notes.append(f"Episodes of {title} outlast the limit, so its own returns do not compare.")
        if profile.flat:
            notes.append(f"Every episode of {title} has the same return, so there is nothing to rank or to track.")
    if count := int(runs["status"].isin(["failed", "missing"]).sum()):
        notes.append(
            f"{count} of {len(runs)} runs failed or are missing. A cell that lacks seeds says how many it has."
        )
    if (runs["status"] == "stale").any():
        notes.append("A stale cell was scored before its environment's code changed. Run it again to score it anew.")
    if results.superseded_count:
        notes.append(f"Results of the same settings from earlier code are left out ({results.superseded_count} runs).")
    return notes


def _describe_environments(results: ResultSet) -> list[str]:
    """Return a note on the datasets' own environments, and one for each row that was scored in another."""

    def list_simulators(datasets: Iterable[str]) -> str:
        simulators = results.runs.loc[results.runs["dataset"].isin(list(datasets)), "simulator"].dropna().unique()
        return f" ({'; '.join(sorted(simulators))})" * bool(len(simulators))

    own_rows = {name: row for name, row in results.datasets.items() if row.has_env and not row.env_settings}
    environments = "; ".join(dict.fromkeys(row.describe_environment() for row in own_rows.values()))
    notes = [f"Scored in {environments}{list_simulators(own_rows)}."] * bool(own_rows)
    other_rows = {name: row for name, row in results.datasets.items() if row.env_settings}
    for name, row in other_rows.items():
        notes.append(f"{results.get_dataset_title(name)}: {row.describe_environment()}{list_simulators([name])}.")
    if other_rows:
        notes.append(
            "In an environment that did not make the data, the commands, the data's returns and any reference returns "
            "are still the dataset's."
        )
    return notes


def list_tuning_datasets(results: ResultSet, search: SearchRecord) -> str:
    """Return the titles of the datasets that `search` used."""
    labels = (label_ablation(results.get_dataset_name(name), ablation) for name, ablation in search.datasets)
    shown = {row.label.text: row.label for row in results.datasets.values()}
    return ", ".join(str(shown.get(label.text, label).dataset_title) for label in labels)


def _describe_selection(results: ResultSet) -> list[str]:
    """Return notes on how the settings that are shown came to be chosen."""
    methods_by_budget, notes = defaultdict(list), []
    for method, search in results.list_searches():
        trials, seeds = _format_count(len(search.trials), "trial"), _format_count(len(search.seeds), "seed")
        rollouts = _format_count(search.rollouts, "rollout")
        budget = f"on {list_tuning_datasets(results, search)} with {trials} of {seeds} and {rollouts}"
        methods_by_budget[budget].append(results.get_method_title(method))
    for budget, titles in methods_by_budget.items():
        notes.append(f"{', '.join(titles)} {'were each' if len(titles) > 1 else 'was'} tuned {budget}.")
    if methods_by_budget:
        notes.append("Tuning used other training seeds and start states than these scores.")
        untuned = {method for (_, method), cell in results.cells.items() if not cell.search}
        if titles := [results.get_method_title(method) for method in results.methods if method in untuned]:
            notes.append(f"Not tuned: {', '.join(titles)}.")
    for name, count in results.hidden_counts.items():
        notes.append(
            f"{_format_count(count, 'other variant')} of {name} ran and "
            f"{'are' if count > 1 else 'is'} not shown. "
            "A variant that was picked by its score here looks better than it is."
        )
    return notes


def _describe_budgets(results: ResultSet) -> list[str]:
    all_runs, methods_by_budget, external_notes = results.runs, defaultdict(list), []
    has_stages = False
    for method in results.methods:
        runs, title = all_runs[all_runs["method"] == method], results.get_method_title(method)
        batch = f" of batch {_format_range(runs['batch_size'])}" if runs["batch_size"].notna().all() else ""
        budget = f"{_format_range(runs['updates'])} updates{batch}" if runs["updates"].notna().all() else ""
        if runs["learning"].iloc[0] == "elsewhere":
            detail = f"for {budget}, as stated by its author" if budget else "with no stated budget"
            external_notes.append(f"{title} was trained elsewhere, {detail}.")
            continue
        if runs["learning"].iloc[0] == "online":
            budget = f"{_format_range(runs['steps'])} environment steps, online"
        if all_runs["hidden"].nunique() > 1:
            budget += f" with train.hidden at {runs['hidden'].iloc[0]}"
        precisions = (runs if all_runs["precision"].nunique() > 1 else all_runs)["precision"].dropna().unique()
        if len(precisions):
            budget += f" in {' or '.join(sorted(precisions))}"
        stages = _describe_stages(results, method)
        has_stages |= bool(stages)
        methods_by_budget[budget + stages].append(title)
    if len(methods_by_budget) == 1 and not has_stages:
        (budget,) = methods_by_budget
        return [f"Every {'other ' * bool(external_notes)}method trains for {budget}.", *external_notes]
    notes = [f"{', '.join(titles)}: {budget}." for budget, titles in methods_by_budget.items()]
    return ["Budgets differ."] * (len(notes) > 1) + notes + external_notes


def _describe_stages(results: ResultSet, method: str) -> str:
    """Return the clause on the stages that `method` trains first, which is empty if it has none."""
    update_counts = defaultdict(list)
    for seed in (seed for (_, name), cell in results.cells.items() if name == method for seed in cell.seeds):
        for stage, update_count in seed.record.stage_updates.items():
            update_counts[stage].append(update_count)
    stages = [f"{_format_range(counts)} updates of its stage {stage}" for stage, counts in update_counts.items()]
    return f", after {' and '.join(stages)}" if stages else ""


def _list_methods(results: ResultSet, runs: pd.DataFrame) -> str:
    return ", ".join(map(results.get_method_title, runs["method"].unique()))


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _format_range(values: Iterable[Any]) -> str:
    ordered = sorted({int(value) for value in values}) or [0]
    return f"{ordered[0]:,}" if len(ordered) == 1 else f"{ordered[0]:,} to {ordered[-1]:,}"
