"""Upstream's checkpoints of pipelines.

Each layer's weights are in a file of its own, which names neither its stage nor, for a tied layer, its key. Each stage
has its own optimizer files, in which a tied layer's parameters are `tied_modules.<key>.<name>`.
"""

import collections
import re
from collections.abc import Callable, Mapping, Sequence

import torch

from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.torchfile import TorchFile
from deepspeed.checkpoint.upstream.layouts import Misfit, Shapes, Trained
from deepspeed.checkpoint.upstream.names import TIED

_COMPARED_ELEMENTS = 4096

Layer = Mapping[str, object]  # The content of a layer's file.


def find_shapes(files: Sequence[TorchFile], weights: Mapping[str, StoredTensor]) -> Shapes:
    """The members of each group, which at stage 0 in bf16 only the fragments in the optimizer's files name."""
    shapes: Shapes = []
    for mappings in zip(*(file.content["optimizer_state_dict"]["param_slice_mappings"] for file in files), strict=True):
        sizes: collections.Counter[str] = collections.Counter()
        for mapping in mappings:
            sizes.update({name: fragment.state["numel"] for name, fragment in mapping.items()})
        shapes.append({name: _shape_of(name, numel, weights) for name, numel in sizes.items()})
    return shapes


def _shape_of(name: str, numel: int, weights: Mapping[str, StoredTensor]) -> Sequence[int]:
    if name in weights:
        return weights[name].shape
    own_name = name.split(".", 2)[-1]  # That of a tied parameter, within its layer.
    alike = (t.shape for key, t in weights.items() if key.partition(".")[2] == own_name and t.numel == numel)
    return next(alike, (numel,))


def find_tie(index: int, layer: Layer, stages: Sequence[Trained]) -> tuple[Trained, str] | None:
    """If a stage's optimizer has this layer under a tied name: that stage, and the beginning of those names."""
    if any(f"{index}.{key}" in stage.masters for stage in stages for key in layer):
        return None
    for stage in stages:
        prefixes = {found[0] for name in stage.masters if (found := re.match(rf"{re.escape(TIED)}[^.]+\.", name))}
        for prefix in sorted(prefixes):
            masters = {name[len(prefix) :]: t for name, t in stage.masters.items() if name.startswith(prefix)}
            if all(_begins_alike(master, layer.get(key)) for key, master in masters.items()):
                return stage, prefix
    return None


def _begins_alike(master: StoredTensor, weight: object) -> bool:
    if not isinstance(weight, StoredTensor) or weight.shape != master.shape:
        return False
    samples = torch.empty(2, min(weight.numel, _COMPARED_ELEMENTS), dtype=weight.dtype, device="cpu")
    master.read_into(samples[0])
    weight.read_into(samples[1])
    return torch.equal(samples[0], samples[1])


def find_stages(
    layers: list[list[str]], stages: int, read: Callable[[int, list[str]], Trained], stage: int = 0
) -> list[Trained]:
    """Without ZeRO nothing says where the stages were cut. This finds the cuts at which every optimizer fits.

    layers: the names of each layer's trained parameters, from the first layer of `stage` on.
    read: gives the optimizer of a stage that had these names, or raises `Misfit`.
    """
    is_last = stage == stages - 1
    failure = Misfit()
    for stop in [len(layers)] if is_last else range(len(layers) + 1):
        try:
            own = read(stage, list(dict.fromkeys(name for layer in layers[:stop] for name in layer)))
            return [own] if is_last else [own, *find_stages(layers[stop:], stages, read, stage + 1)]
        except Misfit as misfit:
            failure = misfit
    raise failure


def groups_of_stage(groups: list[list[str]], names: list[str]) -> list[list[str]]:
    """The whole model's groups, as a stage with these names had them. A pipeline lists its ties first."""
    tied = [name for name in names if name.startswith(TIED)]
    others = set(names).difference(tied)
    return [[name for name in tied if name in group] + [name for name in group if name in others] for group in groups]
