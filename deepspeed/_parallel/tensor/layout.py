"""Turns rules into each rank's share of each layer, and checks that the model can bear it. It changes nothing.

A *region* is some column layers, the row layer that their outputs lead to, and whatever lies between. Activations
are split inside it and whole outside. Its *owner* is the smallest module that contains it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from deepspeed._sharding import shape_of
from deepspeed._utils.slices import Span, divide, divide_heads

from .rules import SCATTERED, CannotSplit, Rule, base_of, is_conv1d, is_layer

_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
Cuts = dict[torch.Tensor, tuple[int, list[list[Span]]]]  # The dimension that is split, and each rank's spans of it.


@dataclass(eq=False)
class Layer:
    name: str
    module: nn.Module
    parent: nn.Module
    rule: Rule
    shares: list[list[Span]] = field(default_factory=list)  # Of its outputs or its inputs.
    overlaps: bool = False  # Ranks share key-value heads. Its weights stay whole, and each takes its outputs.

    @property
    def base(self) -> Any:
        return base_of(self.module)

    @property
    def embeds(self) -> bool:
        return isinstance(self.base, nn.Embedding)

    @property
    def dim(self) -> int:
        """The dimension of the weight that is split."""
        return int((self.rule.kind == "column") == (self.embeds or is_conv1d(self.base)))

    @property
    def size(self) -> int:
        return shape_of(self.base.weight)[self.dim]

    def part_sizes(self) -> list[int]:
        parts = self.rule.parts or (1,)
        if any(self.size * part % sum(parts) for part in parts):
            raise CannotSplit(self.name, f"its {self.size} features do not fall into parts of {parts}")
        return [self.size * part // sum(parts) for part in parts]


@dataclass(eq=False)
class Region:
    owner: nn.Module
    name: str
    columns: list[Layer]
    row: Layer
    heads: list[Span] = field(default_factory=list)  # Each rank's, if it is attention.
    kv_heads: list[Span] = field(default_factory=list)
    originals: list[tuple[Any, str, Any]] = field(default_factory=list)  # Attributes as they were before the split.
    per_head: list[str] = field(default_factory=list)  # The owner's own parameters that are split by heads.

    @property
    def layers(self) -> list[Layer]:
        return [*self.columns, self.row]

    @property
    def guessed(self) -> bool:
        """Whether only the layers' names suggested it, so that a model that does not fit it is not at fault."""
        return all(layer.rule.origin == "name" for layer in self.layers)

    @property
    def can_dissolve(self) -> bool:
        """Whether it may fall back to whole activations. What the user has specified is done as said, or refused."""
        return not self.per_head and not any(layer.overlaps or layer.rule.origin == "spec" for layer in self.layers)

    @property
    def holders(self) -> list[nn.Module]:
        return list(dict.fromkeys(column.parent for column in self.columns))


def _end_to_end(sizes: list[int], units: list[list[Span]]) -> list[list[Span]]:
    """Each rank's spans of parts of these sizes, given each rank's run of equal units in each part."""
    shares: list[list[Span]] = [[] for _ in units[0]]
    start = 0
    for size, runs in zip(sizes, units, strict=True):
        unit = size // runs[-1][1]
        for share, (low, high) in zip(shares, runs, strict=True):
            share.append((start + low * unit, start + high * unit))
        start += size
    return shares


def _evenly(name: str, sizes: list[int], ranks: int) -> list[list[Span]]:
    if min(sizes) < ranks:
        raise CannotSplit(name, f"it has {min(sizes)} feature(s) for {ranks} ranks")
    # Where shares must be uneven anyway, they stay multiples of 8, which fast matrix products need.
    counts = [size // 8 if size % ranks and not size % 8 and size >= 8 * ranks else size for size in sizes]
    return _end_to_end(sizes, [divide(count, ranks) for count in counts])


def _number(holders: list[nn.Module], names: tuple[str, ...]) -> int | None:
    values = (vars(holder).get(name) for name in names for holder in holders)
    return next((value for value in values if type(value) is int and value > 0), None)


class Layout:
    def __init__(self, model: nn.Module, rules: dict[str, Rule], ranks: int) -> None:
        self._model = model
        self._ranks = ranks
        self.regions: list[Region] = []
        self.loners: list[Layer] = []
        self.blocks: list[nn.Module] = []  # Regions in one module, on bare parameters: fused experts.
        self.cuts: Cuts = {}
        self.summed: dict[torch.Tensor, None] = {}  # Whole parameters, of whose gradient each rank sees a part.
        self._cut_in: set[nn.Module] = set()
        self._rules = dict(rules)
        self._done = set[nn.Module]()
        self._follow_ties()
        for layer in self._pair(model, model, ""):
            self._stand_alone(layer)
        for layer in (*self.loners, *(layer for region in self.regions for layer in region.layers)):
            self._cut(layer)
        self._check_ties()

    def _follow_ties(self) -> None:
        """An embedding that is tied to a split output layer is split by its vocabulary too."""
        modules = dict(self._model.named_modules())
        columns = [modules.get(name) for name, rule in self._rules.items() if rule.kind == "column"]
        weights = {base_of(module).weight for module in columns if module is not None and is_layer(module)}
        for name, module in modules.items():
            if isinstance(module, nn.Embedding) and module.weight in weights:
                self._rules.setdefault(name.removesuffix(".base_layer"), SCATTERED)

    def _pair(self, module: nn.Module, parent: nn.Module, name: str) -> list[Layer]:
        """Make the regions of a subtree. Returns the layers that still lack a partner."""
        rule = self._rules.get(name)
        prefix = f"{name}." if name else ""
        if module in self._done:
            return []
        self._done.add(module)
        if rule:
            if not is_layer(module):
                raise CannotSplit(name, f"it is a {type(module).__name__}, not a linear layer or an embedding")
            return [Layer(name, module, parent, rule)]
        self._make_block(module, prefix)
        below = [each for key, child in module.named_children() for each in self._pair(child, module, prefix + key)]
        for layer in below:
            if layer.rule.alone or layer.embeds:
                self._stand_alone(layer)
        free = [layer for layer in below if layer not in self.loners]
        rows = [layer for layer in free if layer.rule.kind == "row"]
        if len(rows) == 1 and len(free) > 1:
            free.sort(key=rows.__contains__)  # Some modules define their row layer first.
        left: list[Layer] = []
        for layer in free:
            columns = [each for each in left if each.rule.kind == "column"]
            if layer.rule.kind == "row" and columns:
                self._make_region(Region(module, name, columns, layer))
                left = [each for each in left if each not in columns]
            elif layer.rule.kind == "row" and any(each.rule.alone and not each.embeds for each in below):
                self._stand_alone(layer)  # Its column layers have gathered their outputs.
            else:
                left.append(layer)
        if isinstance(parent, nn.ModuleList) and not isinstance(module, nn.Sequential) and len(below) > 1:
            for layer in left:  # A block's layers have no partners in the next block.
                self._stand_alone(layer)
            return []
        return left

    def _stand_alone(self, layer: Layer) -> None:
        layer.shares = _evenly(layer.name, layer.part_sizes(), self._ranks)
        layer.overlaps = False
        self.loners.append(layer)

    def _make_region(self, region: Region) -> None:
        try:
            self._share_region(region)
        except CannotSplit:
            if not region.guessed:
                raise
            for layer in region.layers:
                layer.rule = layer.rule._replace(parts=None)  # The guess of its parts may be what was wrong.
                self._stand_alone(layer)
        else:
            self.regions.append(region)
            self._cut_by_heads(region)

    def _cut_by_heads(self, region: Region) -> None:
        """A vector with a value for each head, such as attention sinks, is split as the heads are."""
        prefix = f"{region.name}." if region.name else ""
        for key, param in region.owner.named_parameters(recurse=False):
            if prefix + key in self._rules and region.heads and shape_of(param) == (region.heads[-1][1],):
                self.cuts[param] = 0, [[run] for run in region.heads]
                self._cut_in.add(region.owner)
                region.per_head.append(key)

    def _share_region(self, region: Region) -> None:
        row = region.row
        holders = region.holders
        count = _number(holders, HEAD_COUNTS)
        head = _number(holders, _HEAD_SIZES) or (count and row.size // count)
        for column in region.columns:
            if column.rule.parts is None and column.size > row.size:
                raise CannotSplit(
                    column.name,
                    f"it has {column.size} outputs where {row.name} takes {row.size}. If it is fused, give its parts "
                    "as `shape`, such as [3, -1]; [1, -1] says that each head's outputs lie together",
                )
        if head and not row.size % head:
            self._by_heads(region, head)
        else:
            for layer in region.layers:
                if set(layer.part_sizes()) != {row.size}:
                    raise CannotSplit(layer.name, f"its outputs, {layer.part_sizes()}, do not fit {row.name}")
                layer.shares = _evenly(layer.name, layer.part_sizes(), self._ranks)

    def _by_heads(self, region: Region, head: int) -> None:
        heads = region.row.size // head
        sizes = {size for layer in region.columns for size in layer.part_sizes()}
        narrow = min(sizes)
        kv_heads = narrow // head if narrow < region.row.size and not narrow % head else heads
        try:
            region.heads, region.kv_heads = divide_heads(heads, kv_heads, self._ranks)
        except ValueError as error:
            raise CannotSplit(region.name, str(error)) from None
        for layer in region.layers:
            parts = layer.part_sizes()
            units = [region.heads if size >= region.row.size else region.kv_heads for size in parts]
            if any(size % runs[-1][1] for size, runs in zip(parts, units, strict=True)):
                raise CannotSplit(layer.name, f"its outputs, {parts}, are no whole number of {heads} heads")
            layer.shares = _end_to_end(parts, units)
            layer.overlaps = kv_heads < self._ranks and min(parts) < region.row.size

    def _make_block(self, module: nn.Module, prefix: str) -> None:
        """Experts that only their names suggested stay whole, unless they have the usual form."""
        # A vector is left to the region around it, and stays whole unless that splits its heads.
        rules = {
            key: self._rules[prefix + key]
            for key, param in module.named_parameters(recurse=False)
            if prefix + key in self._rules and len(shape_of(param)) > 1
        }
        if not rules:
            return
        guessed = all(rule.origin == "name" for rule in rules.values())
        # These are the marks by which transformers' experts say that they keep their weights in another order.
        if guessed and (getattr(module, "is_transposed", False) or not getattr(module, "is_concatenated", True)):
            return
        try:
            self.cuts |= self._cuts_of_experts(module, prefix, rules)
        except CannotSplit:
            if not guessed:
                raise
        else:
            self.blocks.append(module)
            self._cut_in.add(module)

    def _cuts_of_experts(self, module: nn.Module, prefix: str, rules: dict[str, Rule]) -> Cuts:
        params = dict(module.named_parameters())
        rows = {key: rule for key, rule in rules.items() if rule.kind == "row"}
        inner = {shape_of(params[key])[-1] // len(rule.parts or (1,)) for key, rule in rows.items()}
        cuts: Cuts = {}
        for key, param in params.items():
            rule = rules.get(key)
            shape = shape_of(param)
            if rule is None or len(shape) != 3 or len(inner) != 1 or len(rules) < 2:
                raise CannotSplit(prefix + key, "bare parameters can be split only as experts' weights, with no others")
            dim = 1 if rule.kind == "column" else 2
            sizes = [min(inner)] * len(rule.parts or (1,))
            if shape[dim] != sum(sizes):
                raise CannotSplit(prefix + key, f"its shape {tuple(shape)} is not (experts, outputs, inputs)")
            cuts[param] = dim, _evenly(prefix + key, sizes, self._ranks)
        return cuts

    def _cut(self, layer: Layer) -> None:
        base = layer.base
        column = layer.rule.kind == "column"
        if type(base.weight).__name__ != "Parameter" or not base.weight.is_floating_point():
            raise CannotSplit(layer.name, "its weight is quantized, or computed from others")
        if getattr(base, "max_norm", None):
            raise CannotSplit(layer.name, "it has max_norm")
        wanted = {base.weight: layer.dim}
        if column and getattr(base, "bias", None) is not None:
            wanted[base.bias] = 0
        self._cut_in.add(base)
        for name, param in layer.module.named_parameters():
            if lora := next((side for side in "AB" if name.startswith(f"lora_{side}.") and "weight" in name), None):
                self._cut_in.add(layer.module.get_submodule(name.rpartition(".")[0]))
                if (lora == "B") == column:
                    wanted[param] = 0 if column else 1
                else:
                    self.summed[param] = None
            elif param is not base.weight and param is not getattr(base, "bias", None):
                raise CannotSplit(layer.name, f"it has the parameter {name}; of adapters, only plain LoRA is supported")
        for param, dim in wanted.items():
            if layer.overlaps:
                self.summed[param] = None
            elif self.cuts.setdefault(param, (dim, layer.shares)) != (dim, layer.shares):
                raise CannotSplit(layer.name, "its weight is tied to one that is split another way")

    def _check_ties(self) -> None:
        for name, module in self._model.named_modules():
            for key, param in module.named_parameters(recurse=False):
                if param in self.cuts and module not in self._cut_in:
                    raise CannotSplit(f"{name}.{key}", "it is tied to a weight that is split; give both a layer spec")
