"""The keys of a package's config, each with its default.

Upstream has no list of its keys. It looks some up by hand, and passes whole sections to pydantic models. So its config
is built once for each key found so far, with a spy in that key's place, until no new key turns up.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, get_args
from unittest import mock

from pydantic import BaseModel

UNKNOWN: Any = object()  # The default of a section, or of a key that is only tested for.
MARK = "spied_section"
DEPTH = 3

Keys = dict[str, Any]


class Spy(dict):
    """A section that notes what is asked of it. Its one key survives `Model(**section)`, and tells where it was."""

    def __init__(self, prefix: str, found: Keys) -> None:
        super().__init__({MARK: prefix})
        self.prefix, self.found = prefix, found

    def get(self, key: str, default: Any = None) -> Any:
        if self.found.get(self.prefix + key, UNKNOWN) is UNKNOWN:
            self.found[self.prefix + key] = UNKNOWN if isinstance(default, dict) else default
        return super().get(key, default)

    def __contains__(self, key: Any) -> bool:
        self.found.setdefault(self.prefix + key, UNKNOWN)
        return super().__contains__(key)

    def keys(self) -> Any:
        return self

    def __copy__(self) -> "Spy":
        return self


def model_keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every spelling of every field, in the model and in those below it."""
    ours: dict[str, str] = getattr(model, "spellings", dict)()  # Our models keep their aliases there.
    for name, field in model.model_fields.items():
        inner = _section(field.annotation)
        default = UNKNOWN if inner or field.is_required() else field.get_default(call_default_factory=True)
        for key in {name, field.alias or name, *(key for key in ours if ours[key] == name)}:
            yield prefix + key, default
            if inner:
                yield from model_keys(inner, f"{prefix}{key}.")


def _section(annotation: Any) -> type[BaseModel] | None:
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type(BaseModel)) and issubclass(kind, BaseModel)), None)


def _spies(path: list[str], found: Keys) -> Spy:
    """A config that has a spy at each step of the path."""
    top = section = Spy("", found)
    top["train_batch_size"] = 1
    for key in path:
        section[key] = section = Spy(f"{section.prefix}{key}.", found)
    return top


def config_keys(config_class: Any) -> Keys:
    if issubclass(config_class, BaseModel):
        return dict(model_keys(config_class))
    found: Keys = {}
    modelled: Keys = {}

    def note_model(model: BaseModel, /, **given: Any) -> None:
        if MARK in given:
            modelled.update(model_keys(type(model), given[MARK]))
        for name, value in given.items():  # A model of several sections, such as the monitors'.
            field = type(model).model_fields.get(name)
            if field and (inner := _section(field.annotation)) and isinstance(value, dict) and MARK in value:
                modelled.update(model_keys(inner, value[MARK]))
        construct(model, **given)

    # A section that is merged into a dict of defaults, such as the pipeline's, shows only in the result.
    for name, value in vars(config_class(_spies([], found))).items():
        if name in found and type(value) is dict:
            modelled |= {f"{name}.{key}": default for key, default in value.items()}
    construct, tried = BaseModel.__init__, set[str]()
    with mock.patch.object(BaseModel, "__init__", note_model):
        while untried := sorted(key for key in found if key not in tried and key.count(".") < DEPTH - 1):
            tried.update(untried)
            for key in untried:
                with contextlib.suppress(Exception):  # Most keys are no sections, and models reject the mark.
                    config_class(_spies(key.split("."), found))
    return {key: default for key, default in (found | modelled).items() if not key.endswith(MARK)}
