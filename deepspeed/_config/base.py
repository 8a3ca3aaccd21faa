"""What config sections are made of: the base model, the kinds of key and the value types.

A key is declared with the function that says what it does here: `works`, `hint`, `speedup`, `idle` or `refused`.
Checks, suggestions and docs/config.md all follow from that, so a feature is let in by changing `refused` to `works`.
"""

import contextlib
import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, get_args

import torch
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from deepspeed._utils.dtypes import DTYPES, find_dtype


class DeepSpeedConfigError(ValueError):
    """The config cannot be read, has a bad key or value, or asks for a feature that is not there."""


class Status(enum.Enum):
    WORKS = "works"
    HINT = "hint"  # The key cannot change results, and nothing reads it.
    SPEEDUP = "speedup"  # The key asks for a faster way that is not here. The plain way runs, with a warning.
    IDLE = "idle"  # The key belongs to a feature that is not here.
    REFUSED = "refused"


@dataclasses.dataclass(frozen=True)
class Key:
    status: Status
    aliases: tuple[str, ...] = ()
    # This tells whether a value switches the feature on. If it is None, every value but the default does.
    on: Callable[[Any], bool] | None = None


def _field(default: Any, text: str, key: Key) -> Any:
    field = Field(default_factory=default, description=text) if callable(default) else Field(default, description=text)
    field.metadata.append(key)
    return field


def works(default: Any, text: str, *aliases: str) -> Any:
    return _field(default, text, Key(Status.WORKS, aliases))


def hint(default: Any, text: str = "", *aliases: str) -> Any:
    return _field(default, text, Key(Status.HINT, aliases))


def speedup(default: Any, text: str, *aliases: str, on: Callable[[Any], bool] | None = None) -> Any:
    return _field(default, text, Key(Status.SPEEDUP, aliases, on))


def idle(default: Any, text: str = "", *aliases: str) -> Any:
    return _field(default, text, Key(Status.IDLE, aliases))


def refused(default: Any, text: str, *aliases: str, on: Callable[[Any], bool] | None = None) -> Any:
    return _field(default, text, Key(Status.REFUSED, aliases, on))


def key_of(field: FieldInfo) -> Key:
    return next(item for item in field.metadata if isinstance(item, Key))


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


class Section(BaseModel):
    """One JSON object of the config."""

    model_config = ConfigDict(
        extra="forbid", defer_build=True, arbitrary_types_allowed=True, use_enum_values=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Drop "auto" values and keys that start with "_", and resolve aliases. The client's object is not changed."""
        if given is None or is_auto(given):
            return {}
        if not isinstance(given, Mapping):
            return given
        names = cls.spellings()
        values: dict[Any, Any] = {}
        spelt: dict[Any, str] = {}
        for spelling, value in given.items():
            name = names.get(spelling, spelling)
            if str(spelling).startswith("_") or (name in names and is_auto(value)):
                continue
            if name in values and values[name] != value:
                raise ValueError(f"{spelt[name]} and {spelling} are one key, but their values differ; keep one")
            values[name] = value
            spelt[name] = spelling
        return values

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Every accepted spelling of a key, and the field that it sets."""
        return {each: name for name, field in cls.model_fields.items() for each in (name, *key_of(field).aliases)}

    @classmethod
    def subsection(cls, name: str) -> "type[Section] | None":
        """The class of a key that is a section itself, or else None.

        Args:
            name: The key.
        """
        annotation = cls.model_fields[name].annotation
        kinds = (annotation, *get_args(annotation))
        return next((kind for kind in kinds if isinstance(kind, type(Section)) and issubclass(kind, Section)), None)

    @classmethod
    def sections(cls, path: tuple[str, ...] = ()) -> "Iterator[tuple[tuple[str, ...], type[Section]]]":
        """This section and all below it, each with its path.

        Args:
            path: The keys that lead to this section.
        """
        yield path, cls
        for name in cls.model_fields:
            if inner := cls.subsection(name):
                yield from inner.sections((*path, name))

    def settings(self, status: Status, prefix: str = "") -> Iterator[tuple[str, Any, FieldInfo]]:
        """Dotted name, value and field of each key of that status, here or below.

        Args:
            status: Whether to list the keys that work, the hints, or those of another kind.
            prefix: It is put before each name.
        """
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Section):
                yield from value.settings(status, f"{prefix}{name}.")
            elif key_of(field).status is status:
                yield prefix + name, value, field

    def switched_on(self, status: Status) -> Iterator[tuple[str, Any, str]]:
        """Dotted name, value and description of each key of that status that is on.

        Args:
            status: Whether to list the keys that work, the hints, or those of another kind.
        """
        for name, value, field in self.settings(status):
            test = key_of(field).on
            is_on = test(value) if test else value != field.default
            if is_on:
                yield name, value, field.description or ""


class DeepSpeedConfigModel(BaseModel):
    """A base for a client's own config classes.

    Args:
        strict: Take "auto" as a value. Otherwise it stands for a field's default.
        **data: The fields' values.
    """

    model_config = ConfigDict(
        extra="forbid",
        defer_build=True,
        arbitrary_types_allowed=True,
        populate_by_name=True,
        protected_namespaces=(),
        use_enum_values=True,
        validate_assignment=True,
        validate_default=True,
    )

    def __init__(self, strict: bool = False, **data: Any) -> None:
        super().__init__(**{name: value for name, value in data.items() if strict or not is_auto(value)})


class EverydaySection(Section):
    """A section whose keys have everyday names, such as `project` and `debug`.

    At the top level of a config such a name is a client's own setting, so it is not reported as misplaced.
    """


def unquoted(value: Any) -> Any:
    """The number that a string spells; anything else is returned as it is."""
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
    return value


def _number(value: Any) -> Any:
    value = unquoted(value)
    if isinstance(value, bool) or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"must be a number, not {value!r}")
    return value


def _elements(value: Any) -> Any:
    # Clients compute sizes such as 0.9 * hidden**2; no result depends on the fraction.
    value = _number(value)
    return math.floor(value) if isinstance(value, float) and math.isfinite(value) else value


def _interval(value: Any) -> Any:
    value = _number(value)
    return None if value in (0, math.inf) else value


def _dtype(value: Any) -> torch.dtype | None:
    if value is None:
        return None
    dtype = find_dtype(value)
    if dtype not in DTYPES.values():
        raise ValueError(f'must be "fp32", "fp16" or "bf16", not {value!r}')
    return dtype


def _argument(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_argument(name, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_argument(name, item) for item in value)
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    value = unquoted(value)
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{name} must be a number, not nan")
    return value


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    return {name: _argument(name, value) for name, value in given.items() if not is_auto(value) and name[:1] != "_"}


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(gt=0)]
Size = Annotated[int, BeforeValidator(_elements), Field(ge=0)]
Interval = Annotated[Positive | None, BeforeValidator(_interval)]
Real = Annotated[float, BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Dtype = Annotated[torch.dtype | None, BeforeValidator(_dtype)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]
# Keyword arguments of an optimizer or a scheduler, which checks their names itself.
Arguments = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {}), AfterValidator(_arguments)]
