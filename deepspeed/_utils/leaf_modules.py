"""Leaf modules: stage 3 gathers each at once, with all its submodules. This changes speed and memory, never results."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

_leaves: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Every module that was ever marked.


def z3_leaf_module(model: nn.Module) -> bool:
    """Whether a module is marked as a leaf, which stage 3 gathers at once, with all its submodules.

    Args:
        model: The module.
    """
    return vars(model).get("_z3_leaf", False)


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    """Mark one module as a leaf, or remove the mark. It changes speed and memory, and never results.

    Args:
        model: The module.
        flag: Whether it is a leaf.
    """
    vars(model)["_z3_leaf"] = flag
    _leaves.add(model)


def z3_leaf_parameter(model: nn.Parameter) -> bool:
    """Whether a parameter lies in a leaf module.

    Args:
        model: The parameter. The name is upstream's.
    """
    return any(param is model for leaf in _leaves if z3_leaf_module(leaf) for param in leaf.parameters())


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that are marked as leaves.

    Args:
        model: The model to search.
    """
    return [module for module in model.modules() if z3_leaf_module(module)]


def _is_instance(_: str, module: nn.Module, wanted: type | str) -> bool:
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    return any(wanted in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}") for cls in type(module).__mro__)


def _mark(
    model: nn.Module, patterns: Sequence[Any], matches: Callable[[str, nn.Module, Any], bool], flag: bool, strict: bool
) -> tuple[list[nn.Module], list[Any]]:
    """Set the flag on each module that matches. Returns those modules, and the patterns that matched none."""
    patterns = [patterns] if isinstance(patterns, (str, type)) else patterns
    hits = [(module, p) for name, module in model.named_modules() for p in patterns if matches(name, module, p)]
    if strict and not hits:
        raise ValueError(f"no module of {type(model).__name__} matches {list(patterns)}")
    for module, _ in hits:
        set_z3_leaf_module(module, flag)
    matched = list(dict.fromkeys(module for module, _ in hits))
    used = [pattern for _, pattern in hits]
    return matched, [pattern for pattern in patterns if pattern not in used]


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Mark modules as leaves by their class, and return them.

    Args:
        model: The model to search.
        leaf_module_classes: Classes or their names. Subclasses match too.
        raise_if_not_found: Raise a `ValueError` if no module matches.
    """
    return _mark(model, leaf_module_classes, _is_instance, True, raise_if_not_found)[0]


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Remove the marks of modules by their class, and return them.

    Args:
        model: The model to search.
        leaf_module_classes: Classes or their names. Subclasses match too.
        raise_if_not_found: Raise a `ValueError` if no module matches.
    """
    return _mark(model, leaf_module_classes, _is_instance, False, raise_if_not_found)[0]


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Mark modules as leaves by name. Returns them, and the names that matched none.

    Args:
        model: The model to search.
        module_names: Full names, as in `named_modules()`.
        flag: False removes the marks.
        raise_if_not_found: Raise a `ValueError` if no module matches.
    """
    return _mark(model, module_names, lambda name, _, wanted: name == wanted, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Mark modules as leaves by the ends of their names. Returns them, and the ends that matched none.

    Args:
        model: The model to search.
        module_name_suffixes: The ends of names in `named_modules()`.
        flag: False removes the marks.
        raise_if_not_found: Raise a `ValueError` if no module matches.
    """
    return _mark(model, module_name_suffixes, lambda name, _, end: name.endswith(end), flag, raise_if_not_found)


def mark_from_config(model: nn.Module, section: Any) -> None:
    set_z3_leaf_modules(model, section.classes, raise_if_not_found=False)
    set_z3_leaf_modules_by_name(model, section.names, raise_if_not_found=bool(section.names))
    set_z3_leaf_modules_by_suffix(model, section.name_suffixes, raise_if_not_found=bool(section.name_suffixes))
