"""The class that a method's YAML file names, and the settings that it takes."""

import dataclasses
import sys
from typing import Any

import offline_udrl as udrl
from offline_udrl.core.errors import UserError
from offline_udrl.core.user_code import describe_exception, import_module_prefix


def create_method(config: Any) -> "udrl.Method":
    """Return an instance of the class `config["_target_"]`, with the other keys as its fields."""
    cls = _import_class(config)
    try:
        return cls.parse({key: value for key, value in config.items() if key not in ("_target_", "search")})
    except Exception as error:  # the class's own checks are the user's code too
        raise UserError(describe_exception(error)) from error


def has_setting(config: dict[str, Any], setting: str) -> bool:
    """Return whether the method of `config` has `setting`. One in the YAML file is found without importing torch."""
    return setting in config or setting in list_settings(config)


def list_settings(config: dict[str, Any]) -> set[str]:
    return {field.name for field in dataclasses.fields(_import_class(config))}


def _import_class(config: Any) -> "type[udrl.Method]":
    if not isinstance(config, dict) or "." not in str(config.get("_target_")):
        raise UserError(f"a method's YAML file needs a line `_target_: module.Class`; it has {config}.")
    module, _, name = config["_target_"].rpartition(".")
    import_module_prefix(f"{module}:{name}")
    cls = getattr(sys.modules[module], name, None)
    if not (isinstance(cls, type) and issubclass(cls, udrl.Method)):
        raise UserError(f"{module} has no subclass of offline_udrl.Method named {name}. Check the YAML's _target_.")
    return cls
