"""One function for each verb, thin over the Python API. Torch and pandas are imported once the settings are checked."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import offline_udrl as udrl
from offline_udrl.cli.config import Config, Request
from offline_udrl.cli.sections import parse_sections
from offline_udrl.cli.targets import create_method
from offline_udrl.core import files
from offline_udrl.core.errors import UserError
from offline_udrl.core.settings import parse_seeds
from offline_udrl.core.user_code import import_module_prefix

if TYPE_CHECKING:
    from offline_udrl.experiment.jobs import Job

log = logging.getLogger("offline_udrl")


def run(request: Request) -> None:
    _, jobs, options = _create_jobs(request)

    from offline_udrl.experiment.api import compare_jobs

    with _print_partial_results():
        _print_results(compare_jobs(jobs, **options))


def tune(request: Request) -> None:
    configs, jobs, options = _create_jobs(request)

    from offline_udrl.experiment.search import build_search_spaces
    from offline_udrl.experiment.tuning import tune_jobs

    fixed_keys = {key.removeprefix("method.") for key in request.overrides}  # these are not searched
    declared = {config["method"]["name"]: config["method"].get("search") for config in configs}
    spaces = build_search_spaces(jobs, declared, fixed_keys)
    with _print_partial_results():
        _print_results(tune_jobs(jobs, spaces, configs[0]["tune"], **options))


def _create_jobs(request: Request) -> "tuple[list[Config], list[Job], dict[str, Any]]":
    """Return the parsed points of a sweep, their jobs, and the arguments of `compare_jobs` that all of those share."""
    configs = [parse_sections(request.verb, config) for config in request.expand_sweep()]
    seed_lists = [parse_seeds(config["seeds"]) for config in configs]
    for key in ("out", "compute", "report", "tune"):
        if any(config.get(key) != configs[0].get(key) for config in configs):
            raise UserError(f"{key} cannot be swept. Give it one value.")

    from offline_udrl.cli.launcher import create_executor
    from offline_udrl.experiment.jobs import Job
    from offline_udrl.sources.load import load_all

    methods = [create_method(config["method"]) for config in configs]
    datasets, unavailable = load_all([config["dataset"] for config in configs])
    jobs = [
        Job(
            data=data,
            source=config["dataset"],
            method=method,
            train=config["train"],
            evaluation=config["eval"],
            seeds=seeds,
        )
        for data, method, seeds, config in zip(datasets, methods, seed_lists, configs, strict=True)
        if data
    ]
    out = files.resolve_output_directory(configs[0]["out"], [*(job.data.info.name for job in jobs), *unavailable])
    compute, style = configs[0]["compute"], configs[0]["report"]
    if executor := create_executor(request, out):
        # A job may see all of its node's cores, but should use only those that it requested.
        workers = compute.workers or request.base_config.hydra.launcher.cpus_per_task or 1
        compute = dataclasses.replace(compute, workers=workers)
    options = {"out": out, "compute": compute, "style": style, "executor": executor, "unavailable": unavailable}
    return configs, jobs, options


def inspect(request: Request) -> None:
    config = parse_sections("inspect", request.get_single_config())

    from offline_udrl.sources.load import load

    findings = udrl.inspect(data := load(config["dataset"]), replay=config["replay"])
    print(json.dumps(findings, indent=2) if config["format"] == "json" else findings, flush=True)
    if config["format"] == "text" or config["out"]:
        from offline_udrl.report.figures import plot_distributions

        stem = files.resolve_output_directory(config["out"], [data.info.name]) / "dataset"
        plot_distributions(data, stem)
        log.info("the distributions are plotted in %s.png", stem)


def evaluate(request: Request) -> None:
    config = parse_sections("evaluate", request.get_single_config())
    video, out = config["video"], _find_output_directory(config)
    overridden_keys = {".".join(key.lstrip("+").split(".")[:2]) for key in request.overrides}
    changes = {key: value for key, value in vars(config["eval"]).items() if f"eval.{key}" in overridden_keys}
    options = {"video": video, "datasets": config["datasets"], "compute": config["compute"], "style": config["report"]}
    _import_user_modules(request, config)
    with _print_partial_results():
        _print_results(udrl.evaluate(out, **options, **changes))


def export(request: Request) -> None:
    config = parse_sections("export", request.get_single_config())
    out = _find_output_directory(config)
    _import_user_modules(request, config)
    print(*udrl.export(out, compute=config["compute"]), sep="\n")


def report(request: Request) -> None:
    config = parse_sections("report", request.get_single_config())
    _print_results(results := udrl.load_results(_find_output_directory(config), config["report"]).write())
    if config["pack"]:
        log.info("the records are in %s", results.pack())


def collect(request: Request) -> None:
    for config in [parse_sections("collect", config) for config in request.expand_sweep()]:
        print(udrl.collect(config["collect"]))


def online(request: Request) -> None:
    config = request.get_single_config()
    config["dataset"]["source"] = (source := config["dataset"]["source"]) or "none"
    config = parse_sections("online", config)
    seeds, out = parse_seeds(config["seeds"]), files.resolve_output_directory(config["out"], ["online"])
    method, data = create_method(config["method"]), udrl.load_dataset(**vars(config["dataset"])) if source else None
    sections = {"train": "train", "evaluation": "eval", "compute": "compute", "style": "report"}
    options = {parameter: config[section] for parameter, section in sections.items()}
    with _print_partial_results():
        _print_results(udrl.train_online(config["online"], method, data=data, seeds=seeds, out=out, **options))


def tabular(request: Request) -> None:
    from offline_udrl.tabular.analysis import analyse

    configs = [parse_sections("tabular", config) for config in request.expand_sweep()]
    out = files.resolve_output_directory(configs[0]["out"], ["tabular"])
    print(analyse([(config["mdp"], config["tabular"]) for config in configs], out))
    log.info("iterations.csv and the plots are in %s", out)


def _find_output_directory(config: Config) -> Path:
    """Return `out=` or, with no value, the one directory under `results/` that has runs."""
    if config["out"] not in (None, ""):
        return files.resolve_output_directory(config["out"], ())

    from offline_udrl.store.store import find_stores

    if len(candidates := find_stores(Path("results"))) != 1:
        example = f", such as {candidates[0]}" if candidates else ""
        raise UserError(f"set out= to a directory that `udrl run` wrote{example}.")
    return candidates[0]


def _print_results(results: "udrl.Results") -> None:
    results.show()
    log.info("tables, figures and report.html are in %s", results.out)


@contextlib.contextmanager
def _print_partial_results() -> Iterator[None]:
    """If some jobs fail in the block, print the tables of the others before the error."""
    try:
        yield
    except UserError as error:
        if results := getattr(error, "results", None):
            _print_results(results)
        raise


def _import_user_modules(request: Request, config: Config) -> None:
    """A stored file never imports code. The user does, by a setting or by naming a class in a YAML file."""
    for module in config["imports"]:
        import_module_prefix(f"{module}:")
    for module in request.list_user_modules():
        try:
            import_module_prefix(f"{module}:")
        except UserError as error:  # these results may not need it
            log.warning("%s", error)
