"""From a name, a path or arrays to a `Dataset`."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.settings import DEFAULT_DATASET, Source
from offline_udrl.data.dataset import Dataset, Reference
from offline_udrl.envs.environment import Environment
from offline_udrl.sources import minari_overrides, presets, readers
from offline_udrl.sources.ablations import ablate
from offline_udrl.sources.cache import load_cached
from offline_udrl.sources.collection.builtin import generate
from offline_udrl.sources.download import fetch_d4rl, fetch_minari, find_minari
from offline_udrl.sources.env_check.check import check_environment
from offline_udrl.sources.match import match_environment
from offline_udrl.sources.parsing.build import build_dataset
from offline_udrl.sources.readers.minari import find_data_directory

log = logging.getLogger(__name__)

_READ_SETTINGS = ("time_limit", "ends", "unflagged_ends", "columns", "rows", "time_axis", "image_size")
_MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def load_dataset(source: Any = DEFAULT_DATASET, **options: Any) -> Dataset:
    """Read and validate a dataset.

    Args:
        source: A preset, a Minari id or directory, a file, a DataFrame, a dict of columns, or a list of episodes.
        **options: The `dataset.*` settings, such as `env`, `time_limit`, `name` and `reference`.

    Returns:
        The dataset, with its episodes laid end to end.
    """
    if isinstance(source, str | Path):
        return load(Source.parse({"source": source, **options}))
    settings = Source.parse(options)
    try:
        data = build_dataset(readers.read_objects(source, settings), _create_environment(settings))
    except (UserError, ValueError, TypeError) as error:
        raise UserError(f"cannot use these arrays: {error}") from error
    return _apply_settings(data, settings)


def as_dataset(data: Any) -> Dataset:
    """Wherever the API takes a dataset, it also takes whatever `load_dataset` does."""
    return data if isinstance(data, Dataset) else load_dataset(data)


def load(source: Source) -> Dataset:
    """Find or download the dataset that `source` names, and read it."""
    preset = presets.PRESETS.get(source.source)
    if preset:
        # D4RL's reference returns belong to its own task, so they do not follow the data into another.
        is_same_env = source.env is None or source.env.rpartition(":")[2] == preset.env
        is_same_task = is_same_env and not source.env_kwargs and not source.time_limit
        reference = source.reference or (preset.reference if is_same_task else None)
        source = dataclasses.replace(source, env=source.env or preset.env, reference=reference)
    env = _create_environment(source)
    path = _locate_source(source, preset)

    def read_dataset() -> Dataset:
        with readers.open_dataset(path, source) as raw:
            raw.name = raw.name or path.stem
            minari_overrides.override_environment(raw, preset.location if preset else raw.name)
            if env is None:
                minari_overrides.randomize_atari(raw)
            raw.env = minari_overrides.restore_physics(raw.env, raw)
            return build_dataset(raw, minari_overrides.restore_physics(env, raw))

    read_settings = [getattr(source, name) for name in _READ_SETTINGS]
    data = load_cached(path, [env and dataclasses.asdict(env), *read_settings], read_dataset)
    data = data.with_info(path=str(path))
    if preset and preset.origin != "minari":
        data = data.with_info(
            name=source.source, d4rl=source.source if preset.origin == "d4rl" and is_same_task else None
        )
        data = presets.compare_with_published(data)
    return _apply_settings(data, source)


def _create_environment(source: Source) -> Environment | None:
    if source.env is None and source.env_kwargs:
        raise UserError("dataset.env_kwargs needs dataset.env.")
    return Environment.named(source.env, source.env_kwargs) if source.env else None


def _locate_source(source: Source, preset: presets.Preset | None) -> Path:
    name = preset.location if preset else source.source
    path = Path(name).expanduser()
    if preset and preset.origin == "d4rl":
        return fetch_d4rl(name, source.mirror)
    if preset and preset.origin == "builtin":
        path = find_minari(name) or generate(name)
    elif name.startswith("hf://"):
        owner, _, name = name.removeprefix("hf://").partition("/")
        if not _MINARI_ID.fullmatch(name):
            raise UserError(f"{source.source} is not of the form hf://OWNER/NAMESPACE/NAME-v0.")
        minari_overrides.refuse_unscorable(name)
        path = fetch_minari(name, source.mirror, owner)
    elif preset or not path.exists():
        minari_overrides.refuse_unscorable(name)
        if not (_MINARI_ID.fullmatch(name) and ("/" in name or find_minari(name))):
            advice = "Check the path." if Path(name).suffix or "/" in name else suggest_names(name, presets.PRESETS)
            raise UserError(f"there is no file, directory or preset {name}. {advice}")
        path = fetch_minari(name, source.mirror)
    return find_data_directory(path) or path


def _apply_settings(data: Dataset, source: Source) -> Dataset:
    """Apply the options that do not change how the file is read."""
    if isinstance(source.reference, str):
        if source.reference not in presets.D4RL_REFERENCES:
            suggestions = suggest_names(source.reference, presets.D4RL_REFERENCES)
            raise UserError(f"dataset.reference={source.reference} is neither [min,max] nor a D4RL task. {suggestions}")
        data = data.with_info(reference=Reference(*presets.D4RL_REFERENCES[source.reference], presets.D4RL_SOURCE))
    elif source.reference:
        if source.reference[0] >= source.reference[1]:
            raise UserError("dataset.reference is [min,max], with min below max.")
        data = data.with_info(reference=Reference(*source.reference, "the configuration"))
    validation_options = dataclasses.replace(
        data.info.validation_options, unit_actions=source.unit_actions, other_dynamics=source.other_dynamics
    )
    data = data.with_info(validation_options=validation_options)
    if source.delayed_reward:
        data = data.within_time_limit().with_delayed_reward()
    if source.mix or source.drop_best or source.fraction < 1:
        # Each part is read and tested by itself, and is ranked only once its returns are final.
        part_source = dataclasses.replace(source, mix=(), drop_best=0, fraction=1, name=None)
        others = [
            _validate_episodes(_load_part(dataclasses.replace(part_source, source=location), data))
            for location in source.mix
        ]
        data = ablate(
            _validate_episodes(data), others, source.drop_best, source.fraction, dataclasses.asdict(part_source)
        )
    return data.with_info(name=source.name) if source.name else data


def _load_part(source: Source, main_data: Dataset) -> Dataset:
    """A part that names no environment is given that of `main_data`, which the environment check then tests."""
    if (part := load(source)).info.env or (env := main_data.info.env) is None:
        return part
    return load(dataclasses.replace(source, env=env.id, env_kwargs=env.kwargs or None, time_limit=env.time_limit))


def _validate_episodes(data: Dataset) -> Dataset:
    if not data.complete.any():
        raise UserError(
            f"every episode of {data.info.name} stops short of the time limit with no terminal, so none has a return "
            "to rank. Set dataset.time_limit to the limit it had, or dataset.ends=flags to trust its flags."
        )
    return check_environment(match_environment(data)).within_time_limit()


def prepare(data: Dataset) -> Dataset:
    """Check a dataset against its environment, and say what a user should know before it is trained on."""
    data = _validate_episodes(data)
    for note in (*data.info.notes, *data.list_caveats()):
        log.info("%s: %s", data.info.name, note)
    if data.info.env is None:
        log.warning("%s names no environment, so policies are trained but not scored. Set dataset.env.", data.info.name)
    return data


def load_all(sources: Sequence[Source]) -> tuple[list[Dataset | None], dict[str, str]]:
    """Return each source prepared, or None, and the error of each that failed. If all fail, raise the first."""
    datasets, unavailable = {}, {}
    for key, source in {repr(source): source for source in sources}.items():
        try:
            datasets[key] = prepare(load(source))
        except UserError as error:
            unavailable[source.name or source.source] = str(error)
    if not datasets:
        raise UserError(next(iter(unavailable.values())))
    for name, reason in unavailable.items():
        log.warning("going on without %s: %s", name, reason)
    return [datasets.get(repr(source)) for source in sources], unavailable
