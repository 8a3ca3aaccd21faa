"""How a client says that it has split its tensors: Megatron-DeepSpeed's `universal_checkpoint_info`.

Each key lists regular expressions for the parameters' names. A parameter that matches none is split along dimension 0.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from deepspeed._utils.slices import Slice
from deepspeed.checkpoint.errors import CheckpointError

Shape = Sequence[int]

_REPLICATED = "tp_replicated_parameter_patterns"
_ROWS = "parameter_with_row_parallelism_patterns"
_HALVES = "parameter_with_2_sub_params_cat_dim_0"
_FUSED = "parameter_with_sub_params"
_VOCABULARY = "vocabulary_parameter_patterns"
_AVERAGED = "parameter_to_average_patterns"


class Patterns:
    """It is false if the info says nothing about any tensor."""

    def __init__(self, info: Any = None) -> None:
        self._info = info if isinstance(info, Mapping) else {}

    def __bool__(self) -> bool:
        return any(self._info.get(key) for key in (_REPLICATED, _ROWS, _HALVES, _FUSED, _VOCABULARY))

    def vocabulary(self, name: str) -> int | None:
        """If the rows of this parameter are padded to suit the number of ranks, how many of them are real."""
        return self._info.get("original_vocab_size") if self._matches(_VOCABULARY, name) else None

    def slices(self, name: str, shapes: Sequence[Shape]) -> list[Slice] | None:
        """Each rank's slice of a parameter, given the shapes that they hold. None if every rank has all of it."""
        if self._matches(_REPLICATED, name):
            return None
        if self._matches(_AVERAGED, name):
            raise CheckpointError(
                f"Each tensor-parallel rank trained its own {name}: load it at the size that saved it"
            )
        dim, shares = self._sections(name)
        if dim >= len(shapes[0]) or any(shape[dim] * share % sum(shares) for shape in shapes for share in shares):
            raise CheckpointError(f"{name} has the shape {list(shapes[0])}, which its pattern does not fit")
        spans: list[list[tuple[int, int]]] = [[] for _ in shapes]
        edge = 0
        for share in shares:
            for own, shape in zip(spans, shapes, strict=True):
                length = shape[dim] * share // sum(shares)
                own.append((edge, edge + length))
                edge += length
        whole = (*shapes[0][:dim], edge, *shapes[0][dim + 1 :])
        return [Slice(whole, dim, tuple(own)) for own in spans]

    def _sections(self, name: str) -> tuple[int, Sequence[int]]:
        """The split dimension, and the relative sizes of the sections along it, of which each rank has a part."""
        if self._matches(_HALVES, name):
            return 0, (1, 1)
        for entry in self._info.get(_FUSED) or ():
            if any(re.match(pattern, name) for pattern in entry["patterns"]):
                sizes = entry["shape"][entry["partition_dim"]]
                return entry["partition_dim"], [1] * sizes if isinstance(sizes, int) else sizes
        return (1 if self._matches(_ROWS, name) else 0), (1,)

    def _matches(self, key: str, name: str) -> bool:
        return any(re.match(pattern, name) for pattern in self._info.get(key) or ())
