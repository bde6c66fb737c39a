"""From Hydra overrides to plain dicts, one for each point of a sweep."""

import contextlib
import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from offline_udrl.cli.sections import get_defaults, load_section_classes
from offline_udrl.cli.targets import has_setting, list_settings
from offline_udrl.core.errors import UserError, create_extra_error, suggest_names

MAX_JOBS = 10_000
# Paths and names are taken as typed, whatever Hydra's grammar makes of their spaces, accents and brackets.
_TEXT_KEYS = ("dataset", "dataset.source", "dataset.name", "out", "collect.policy", "online.policy", "mdp.source")
_COMPARING_VERBS = ("run", "tune")
_ZIPPED_KEYS = ("dataset.source", "dataset.env", "dataset.reference")

Config = dict[str, Any]


class _UserConfigFirst(SearchPathPlugin):
    """A user's YAML file replaces one of ours with the same name."""

    directory: ClassVar[Path | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.directory:
            search_path.prepend("user", f"file://{self.directory}")


class Request:
    """One command line: a verb, its overrides with the values that each sweeps, and the directories of YAML files."""

    def __init__(self, verb: str, arguments: Sequence[str], conf: Path, user_conf: Path | None) -> None:
        if user_conf and not user_conf.is_dir():
            raise UserError(f"--config-dir {user_conf} is not a directory.")
        self.verb, self.conf, self.user_conf = verb, conf, (user_conf or Path("conf")).resolve()
        # A user's modules may be in the working directory, or in or beside their config directory.
        directories = dict.fromkeys(map(str, [Path.cwd(), self.user_conf.parent, self.user_conf]))
        sys.path += [path for path in directories if path not in sys.path]
        Plugins.instance().register(_UserConfigFirst)
        for name, cls in load_section_classes(verb).items():
            ConfigStore.instance().store(name, {name: get_defaults(cls)}, group="sections", package="_global_")
        self._compose = functools.cache(self._compose_uncached)

        with _explain_config_errors():
            self.overrides = dict(map(_expand_override, arguments))
        fixed = [choices[0] for choices in self.overrides.values() if len(choices) == 1]
        self.base_config = self._compose(verb, tuple(itertools.filterfalse(self._is_local_override, fixed)))

    def expand_sweep(self) -> list[Config]:
        """Every combination of the swept values. The command line's replace an experiment's."""
        with _explain_config_errors():
            listed = OmegaConf.to_container(self.base_config.hydra.sweeper.params or OmegaConf.create())
            assert isinstance(listed, dict)
            swept = dict(_expand_override(f"{key!s}={_join_values(value)}") for key, value in listed.items())
        if "dataset.source" in self.overrides:
            swept.pop("dataset", None)
        swept |= self.overrides
        method = self._to_dict(self.base_config).get("method")
        has_target = isinstance(method, dict) and "_target_" in method
        if "method" not in swept and self.verb in _COMPARING_VERBS and not has_target:
            named = method if isinstance(method, str | list) else self.base_config.default_methods
            swept["method"] = _expand_override(f"method={_join_values(named)}")[1]
        if (size := math.prod(map(len, swept.values()))) > MAX_JOBS:
            raise UserError(
                f"this sweep has {size:,} jobs and the limit is {MAX_JOBS:,}. Split it into several commands."
            )

        if "method.name" in swept and len(swept.get("method", ())) > 1:
            raise UserError("method.name would rename every chosen method. Put `name:` in the method's YAML file.")

        configs = [self._compose_point(overrides) for overrides in _list_combinations(swept)]
        for setting in (key.removeprefix("method.") for key in swept if key.startswith("method.")):
            methods = [config["method"] for config in configs]
            if not any(setting in method for method in methods):
                advice = suggest_names(setting, set().union(*map(list_settings, methods)))
                raise UserError(f"no chosen method has the setting method.{setting}. {advice}")
            if setting in ("batch_size", "learning_rate") and any(config["train"].get(setting) for config in configs):
                raise UserError(
                    f"train.{setting} would replace method.{setting}. Give one of them, or train.{setting}=null."
                )
        return [config for index, config in enumerate(configs) if config not in configs[:index]]

    def get_single_config(self) -> Config:
        configs = self.expand_sweep()
        if len(configs) > 1:
            raise UserError(f"`udrl {self.verb}` takes one value for each setting. Write a list in brackets, as [1,2].")
        return configs[0]

    def _is_local_override(self, override: str) -> bool:
        """Overrides that are applied here, so that Hydra composes once for a whole grid of methods and presets."""
        key, _, value = override.partition("=")
        if key == "dataset":
            return value.strip("'") not in self._list_options("dataset")
        return key == "method" or key.startswith("method.")

    def _list_options(self, group: str) -> list[str]:
        paths = [*self.conf.glob(f"{group}/*.yaml"), *self.user_conf.glob(f"{group}/*.yaml")]
        return sorted({path.stem for path in paths})

    def list_user_modules(self) -> list[str]:
        """The modules that the user's own YAML files name as those of their methods."""
        names = (path.stem for path in self.user_conf.glob("method/*.yaml"))
        return [str(self._load_method_config(name).get("_target_", "")).rpartition(".")[0] for name in names]

    def _load_method_config(self, name: str) -> Config:
        return {"name": name} | self._to_dict(self._compose(f"method/{name}", ())).get("method", {})

    def _compose_point(self, overrides: Sequence[str]) -> Config:
        hydra_overrides = tuple(itertools.filterfalse(self._is_local_override, overrides))
        config = self._to_dict(self._compose(self.verb, hydra_overrides))
        local_overrides = dict(map(_parse_override, filter(self._is_local_override, overrides)))
        valid_groups = {*config, "method"} if self.verb in _COMPARING_VERBS else set(config)
        for group in {key.split(".")[0] for key in local_overrides} - valid_groups:
            raise UserError(f"`udrl {self.verb}` has no setting {group}.")
        if "dataset" in local_overrides and "dataset.source" not in self.overrides:
            config["dataset"]["source"] = local_overrides["dataset"]
        if (name := local_overrides.get("method")) is not None:
            if name not in self._list_options("method"):
                raise UserError(f"there is no method {name}. {suggest_names(str(name), self._list_options('method'))}")
            extra = config.get("method")
            config["method"] = self._load_method_config(name)
            config["method"] |= extra if isinstance(extra, dict) and "_target_" not in extra else {}
        for key, value in local_overrides.items():
            if key.startswith("method.") and has_setting(config["method"], setting := key.removeprefix("method.")):
                config["method"][setting] = value
        config.pop("default_methods", None)
        return config

    def _to_dict(self, config: DictConfig) -> Config:
        keys = [str(key) for key in config if key != "hydra"]
        with _explain_config_errors():
            return cast(Config, OmegaConf.to_container(OmegaConf.masked_copy(config, keys), resolve=True))

    def _compose_uncached(self, name: str, overrides: tuple[str, ...]) -> DictConfig:
        file_choices = [override for override in overrides if override.startswith(("+experiment", "dataset="))]
        with _explain_config_errors(" ".join(file_choices) or name):
            _UserConfigFirst.directory = self.user_conf if self.user_conf.is_dir() else None
            try:
                with hydra.initialize_config_dir(str(self.conf), job_name="udrl", version_base="1.3"):
                    return hydra.compose(name, list(overrides), return_hydra_config=True)
            except MissingConfigException as error:
                group, _, choice = str(error.missing_cfg_file).rpartition("/")
                if group == "hydra/launcher":
                    if choice in ("submitit_slurm", "submitit_local"):
                        raise create_extra_error("that launcher", "slurm") from error
                    raise UserError(f"there is no launcher {choice}. Use submitit_slurm or submitit_local.") from error
                advice = suggest_names(choice, self._list_options(group))
                raise UserError(f"there is no {group} {choice}. {advice}") from error
            except HydraException:
                self._check_keys(overrides)
                raise
            finally:
                _UserConfigFirst.directory = None

    def _check_keys(self, overrides: Sequence[str]) -> None:
        keys = [override.partition("=")[0] for override in overrides if not override.startswith(("+", "~", "hydra"))]
        valid_keys = _list_keys(self._to_dict(self._compose(self.verb, ()))) if keys else []
        for key in keys:
            if ".".join(key.split(".")[:2]) not in valid_keys:
                raise UserError(f"`udrl {self.verb}` has no setting {key}. {suggest_names(key, valid_keys)}")


def _list_combinations(swept: dict[str, list[str]]) -> Iterator[list[str]]:
    """The whole grid, except that several sources go in step with as many environments or references."""
    count = len(swept.get("dataset.source", ()))
    paired = [key for key in _ZIPPED_KEYS if key in swept and len(swept[key]) == count]
    axes = [
        list(zip(*(swept[name] for name in (paired if key == "dataset.source" else [key])), strict=True))
        for key in swept
        if key == "dataset.source" or key not in paired
    ]
    return (list(itertools.chain(*point)) for point in itertools.product(*axes))


def _expand_override(argument: str) -> tuple[str, list[str]]:
    """`a=1,2` -> ("a", ["a=1", "a=2"])."""
    key, equals, value = argument.partition("=")
    if not equals:
        raise UserError(f"{argument!r} is not a setting. Write key=value, such as dataset.source={argument}.")
    if key.lstrip("+") == "experiment":
        key = "+experiment@_global_"  # whether or not the file's first line says so
    elif key.lstrip("+").startswith("method."):
        key = key.lstrip("+")
    elif key in _TEXT_KEYS and value != "null" and not re.match(r"(['\"]).*\1$", value):
        splits = key in ("dataset", "dataset.source") and not (len(value) < 250 and Path(value).exists())
        texts = [text.strip() for text in value.split(",")] if splits else [value]
        escaped = [text.replace("${", "\\${") for text in texts]
        return key, [f"{key}={QuotedString(text, Quote.single).with_quotes()}" for text in escaped]
    elif key.lstrip("+") in ("report.labels", "report.colors"):
        value = _convert_json_mapping(value)
    override = OverridesParser.create().parse_overrides([f"{key}={value}"])[0]
    if not override.is_sweep_override():
        return key, [f"{key}={value}"]
    if not override.is_discrete_sweep():
        raise UserError(f"{argument} cannot be swept. List its values, as {key}=1,2,3.")
    return key, [f"{key}={choice}" for choice in itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)]


def _convert_json_mapping(value: str) -> str:
    """Rewrite a JSON object in Hydra's grammar, which has no quoted keys. Any other `value` is returned as it is."""
    try:
        items = json.loads(value).items()
    except (ValueError, AttributeError):
        return value
    entries = []
    for key, text in items:
        # Hydra's keys cannot hold the other characters, so those become the wildcard `?` of a pattern.
        escaped_key = re.sub(
            r"[\\()\[\]{}:=, ]", r"\\\g<0>", re.sub(r"[^\w/+.$%*@?|\\()\[\]{}:=, -]", "?", key, flags=re.ASCII)
        )
        entries.append(escaped_key + ":" + QuotedString(str(text).replace("${", "\\${"), Quote.single).with_quotes())
    return "{" + ",".join(entries) + "}"


def _parse_override(override: str) -> tuple[str, Any]:
    return override.partition("=")[0], OverridesParser.create().parse_overrides([override])[0].value()


def _join_values(value: Any) -> str:
    return str(value) if isinstance(value, str | int | float) else ",".join(map(str, value))


def _list_keys(config: Config) -> list[str]:
    nested_keys = [f"{key}.{inner}" for key, value in config.items() if isinstance(value, dict) for inner in value]
    return [*nested_keys, *config]


@contextlib.contextmanager
def _explain_config_errors(what: str = "the configuration") -> Iterator[None]:
    what = what.replace("@_global_", "")
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(f"the YAML file for {what} is not UTF-8 text. Save it again with that encoding.") from error
    except OverrideParseException as error:
        raise UserError(
            f"cannot parse {error.override}. Put text in quotes, as key=\"'a b'\", and lists in brackets."
        ) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError, OSError) as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise UserError(f"cannot read {what}: {' '.join(f'{error}{cause}'.split())}") from error
