"""The settings classes as sections of a verb's config. Their defaults and help texts stand only in those classes."""

import dataclasses
import json
import pkgutil
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
import yaml

from offline_udrl.core.errors import UserError, suggest_names
from offline_udrl.core.user_code import CONF
from offline_udrl.core.validation import Natural, Number, ValidatedSettings, validate_setting

_SECTION_CLASSES = {  # a class is imported only for the verbs that have its section
    "dataset": "offline_udrl.core.settings:Source",
    "train": "offline_udrl.core.settings:Train",
    "eval": "offline_udrl.core.settings:Eval",
    "compute": "offline_udrl.core.settings:Compute",
    "report": "offline_udrl.core.settings:Style",
    "tune": "offline_udrl.core.settings:Tune",
    "online": "offline_udrl.online.settings:Online",
    "collect": "offline_udrl.sources.collection.collect:Collect",
    "mdp": "offline_udrl.tabular.analysis:Problem",
    "tabular": "offline_udrl.tabular.analysis:Analysis",
}
_OPTION_TYPES: dict[str, Any] = {  # the top-level settings that need no more than their type
    "format": Literal["text", "json"],
    "replay": Annotated[Natural, pydantic.BeforeValidator(lambda value: 5 if value is True else value or 0)],
    "pack": bool,
    "video": Number | None,
    "imports": tuple[str, ...],
    "datasets": tuple[str, ...],
}


def _read_config_text(verb: str) -> str:
    return (CONF / f"{verb}.yaml").read_text(encoding="utf-8")


def load_section_classes(verb: str) -> dict[str, type[ValidatedSettings]]:
    """Return the class of each section that the config of `verb` lists as `sections/NAME`."""
    names = re.findall(r"- sections/(\w+)", _read_config_text(verb))
    return {name: pkgutil.resolve_name(_SECTION_CLASSES[name]) for name in names}


def get_defaults(cls: type[ValidatedSettings]) -> dict[str, Any]:
    """Return the default of each field of `cls`, as JSON values."""
    return dict(json.loads(json.dumps(dataclasses.asdict(cls()))))


def parse_sections(verb: str, config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with each section of `verb` as an instance of its class, and with its options validated.

    Raises:
        UserError: For a wrong value, a missing key, or a key that the YAML file of `verb` does not have.
    """
    classes, declared = load_section_classes(verb), yaml.safe_load(_read_config_text(verb))
    groups = [group for entry in declared.pop("defaults") if isinstance(entry, dict) for group in entry]
    valid_keys = sorted({*declared, *groups, *classes} - {"default_methods"})
    for key in config:
        if key not in valid_keys:
            nesting_advice = "Indent nested keys in YAML, one on each line."
            advice = nesting_advice if "." in str(key) else suggest_names(str(key), valid_keys)
            raise UserError(f"there is no setting {key}. {advice}")
    for key in valid_keys:
        if key not in config:
            raise UserError(f"the setting {key} cannot be removed.")
    sections = {name: cls.parse(config[name]) for name, cls in classes.items()}
    options = {key: validate_setting(key, config[key], hint) for key, hint in _OPTION_TYPES.items() if key in config}
    return config | sections | options


def format_help(verb: str) -> str:
    """Return the settings of `verb` as YAML, each with its default and its help text, and the choices in each group."""
    text = _read_config_text(verb)
    defaults_list = re.search(r"^defaults:\n(  - .*\n)+", text, re.MULTILINE)
    assert defaults_list
    parts = [text.replace(defaults_list[0], "")]
    parts += ["\n".join([f"\n{name}:", *_format_fields(cls), ""]) for name, cls in load_section_classes(verb).items()]
    for group in re.findall(r"- (\w+): ", defaults_list[0]) + ["+experiment"] * (verb in ("run", "tune")):
        choices = sorted(path.stem for path in (CONF / group.lstrip("+")).glob("*.yaml"))
        parts.append(f"# {group}= {', '.join(choices)}{', or a preset' * (group == 'dataset')}\n")
    return "".join(parts).rstrip()


def _format_fields(cls: type[ValidatedSettings]) -> Iterator[str]:
    documented: Any = pydantic.dataclasses.dataclass(cls, frozen=True, config={"use_attribute_docstrings": True})
    for name, default in get_defaults(cls).items():
        line = f"  {name}: {default if isinstance(default, str) else json.dumps(default)}"
        help_text = documented.__pydantic_fields__[name].description
        yield f"{line:<26}# {help_text}" if help_text else line
