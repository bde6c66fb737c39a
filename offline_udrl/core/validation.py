"""Frozen dataclasses that validate their fields, so that the command line and Python give the same messages."""

import dataclasses
import functools
import inspect
import pkgutil
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from offline_udrl.core.errors import UserError, suggest_names


def _parse_number(value: Any) -> Any:
    """Take "5" and "1e5" as people type them, but not `true`."""
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return float(value) if isinstance(value, str) else value


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_parse_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_parse_number)]
PositiveOrInfinite = Annotated[float, Field(gt=0), BeforeValidator(_parse_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_parse_number)]
UnitInterval = Annotated[float, Field(ge=0, le=1), BeforeValidator(_parse_number)]
Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_parse_number)]
Natural = Annotated[int, Field(ge=0, le=2**32), BeforeValidator(_parse_number)]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_parse_number)]
SmallCount = Annotated[int, Field(ge=1, le=100_000), BeforeValidator(_parse_number)]
Width = Annotated[int, Field(ge=1, le=16_384), BeforeValidator(_parse_number)]

_CONFIG = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


def _resolve_name(value: Any) -> Any:
    """A class or a function, which a config gives by its full name. `nn.GELU` is short for `torch.nn.GELU`."""
    if not isinstance(value, str):
        return value
    try:
        return pkgutil.resolve_name(re.sub(r"^nn\.", "torch.nn.", value))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError("input should be the full name of a class or a function, such as torch.nn.GELU") from error


def _is_code_type(hint: Any) -> bool:
    if (origin := typing.get_origin(hint) or hint) in (typing.Union, types.UnionType):
        return str not in typing.get_args(hint) and any(map(_is_code_type, typing.get_args(hint)))
    return origin in (type, Callable)


def find_declaring_class(cls: type, field_name: str) -> type:
    """Return the dataclass in the MRO of `cls` that declared the field, without evaluating any annotation."""
    field = cls.__dataclass_fields__[field_name]  # type: ignore[attr-defined]
    return next(
        base for base in cls.__mro__[::-1] if vars(base).get("__dataclass_fields__", {}).get(field_name) is field
    )


def validate_setting(name: str, value: Any, hint: Any) -> Any:
    """Return `value` converted to the type `hint`, or raise `UserError` with the setting's full `name`."""
    return _apply_adapter(name, value, TypeAdapter(hint, config=_CONFIG))


def _apply_adapter(name: str, value: Any, adapter: TypeAdapter[Any]) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("valid tuple", "list, as [1,2]")
        raise UserError(f"{name}={value!r}: {reason[0].lower()}{reason[1:]}.") from None


@functools.cache
def _build_adapters(cls: type) -> dict[str, TypeAdapter[Any]]:
    adapters = {}
    for field in dataclasses.fields(cls):
        owner = find_declaring_class(cls, field.name)
        try:
            holder = types.SimpleNamespace(__annotations__={"hint": field.type})
            scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
            hint = typing.get_type_hints(holder, scope, include_extras=True)["hint"]
        except NameError:  # a type that was imported only for a type checker
            hint = Any
        # People annotate a class with its base, as in `activation: nn.Module = nn.GELU`, so the type is not enforced.
        if _is_code_type(hint) or inspect.isclass(field.default) or inspect.isroutine(field.default):
            hint = Annotated[Any, BeforeValidator(_resolve_name)]
        adapters[field.name] = TypeAdapter(hint, config=None if dataclasses.is_dataclass(hint) else _CONFIG)
    return adapters


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidatedSettings:
    """Base of all settings. `section` is the prefix of its keys on the command line.

    It validates in `__post_init__`, since `pydantic.dataclasses` would not validate a plain `@dataclass` subclass.
    """

    section: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for name, adapter in _build_adapters(type(self)).items():  # type: ignore[arg-type]
            object.__setattr__(self, name, _apply_adapter(self.section + name, getattr(self, name), adapter))

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Build from a section of a config, naming any key that does not belong or is missing."""
        if not isinstance(values, Mapping):
            raise UserError(f"{cls.section.rstrip('.')} should hold keys with values, not {values!r}.")
        adapters = _build_adapters(cls)  # type: ignore[arg-type]
        for key in values:
            if key not in adapters:
                raise UserError(f"there is no setting {cls.section}{key}. {suggest_names(str(key), adapters)}")
        for field in dataclasses.fields(cls):
            if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
                raise UserError(f"{cls.section}{field.name} needs a value.")
        return cls(**values)
