"""Finds the parameters that modules know by other means than their `_parameters`."""

from collections.abc import Iterator

from torch import Tensor, nn

from .parameter import original_of

_OWN_TABLES = ("_parameters", "_buffers", "_modules", "_ds_external")
_DEEPEST = 3  # Containers that are nested further than this are not searched.


def remembered_ids(root: nn.Module) -> set[int]:
    """The ids of the parameters that some module keeps in a container or an attribute, as themselves or as their `id`.

    Such code may compare parameters by identity, or hand one to a kernel without looking it up in its module.
    """
    known = {id(original_of(param)) for param in root.parameters()}
    found: set[int] = set()
    for module in root.modules():
        for name, value in vars(module).items():
            if name not in _OWN_TABLES:
                found.update(known.intersection(_ids_in(value, _DEEPEST)))
    return found


def _ids_in(value: object, depth: int) -> Iterator[int]:
    if isinstance(value, Tensor):
        yield id(value)
    elif type(value) is int:
        yield value
    elif depth and isinstance(value, list | tuple | set | frozenset | dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        for item in items:
            yield from _ids_in(item, depth - 1)
