"""Where the parameters of one rank of upstream's AutoTP lie in the whole ones, by the `affine_map` that it saves.

The map lists boxes of the whole tensor, each as a shape, an offset and strides. Only boxes that differ from the whole
in one dimension make a `Slice`.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from deepspeed._utils.slices import Slice

AFFINE_MAP = "affine_map"
_MAP_VERSION = 1


def saved_slices(info: Any, rank: int, shapes: Mapping[str, Sequence[int]]) -> dict[str, Slice] | None:
    """The slice of each split parameter among `shapes`. None unless the map accounts for all of them."""
    maps = info.get(AFFINE_MAP) if isinstance(info, dict) else None
    if not maps or maps.get("version") != _MAP_VERSION:
        return None
    slices = {}
    for name, shape in shapes.items():
        entry = maps["params"].get(f"^{re.escape(name)}$")
        if entry is None or any(box.get("scale", 1) != 1 for box in entry["ranks"][rank]["pieces"]):
            return None
        whole = tuple(entry["logical_shape"])
        cut = {
            dim
            for share in entry["ranks"].values()
            for dim, (own, full) in enumerate(zip(share["shard_shape"], whole, strict=True))
            if own != full
        }
        if not cut and tuple(shape) == whole:
            continue
        found = _slice(whole, min(cut), entry["ranks"][rank]["pieces"]) if len(cut) == 1 else None
        if found is None or found.local_shape != tuple(shape):
            return None
        slices[name] = found
    return slices


def _slice(whole: tuple[int, ...], dim: int, boxes: list[dict[str, Any]]) -> Slice | None:
    strides = [math.prod(whole[each + 1 :]) for each in range(len(whole))]
    spans = []
    for box in sorted(boxes, key=lambda box: box["dest"][0]):
        offset, own_strides = box["source"]
        start, rest = divmod(offset, strides[dim])
        if rest or list(own_strides) != strides:
            return None
        spans.append((start, start + box["shape"][dim]))
    return Slice(whole, dim, tuple(spans))
