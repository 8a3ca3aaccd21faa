"""The module hooks that make split layers compute what whole ones did. The modules keep their classes and names."""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from deepspeed._comm.splits import Split, fan_out, splits, summed
from deepspeed._comm.transport import as_bytes
from deepspeed._utils.slices import take
from deepspeed._utils.torch_internals import leaves_behind, plain_tensor_ops, unrecorded, without_dynamo

from .layout import Layer, Region
from .proof import prove
from .rules import CannotSplit


class _Hook:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __call__(self, _: nn.Module, *args: Any) -> Any:
        return (_call_eagerly if torch.compiler.is_compiling() else _call)(self._method, args)

    def __reduce__(self) -> Any:
        raise TypeError("a model that tensor parallelism has split cannot be copied or pickled; copy it before that")


def _call(method: Callable[..., Any], args: tuple) -> Any:
    return method(*args)


_call_eagerly = without_dynamo(_call)


def around(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """`after` gets None as the output of a call that raised."""
    module.register_forward_pre_hook(_Hook(before), with_kwargs=True)
    module.register_forward_hook(_Hook(lambda _, output: after(output)), always_call=True)


def _on_input(change: Callable[[Tensor], Tensor], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    key = next(iter(kwargs))
    return args, {**kwargs, key: change(kwargs[key])}


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def digest(data: Tensor) -> str:
    """A hash of all the bytes, short enough to seed a generator."""
    raw = as_bytes(data.detach().resolve_conj().contiguous()).cpu().numpy()
    return xxhash.xxh3_64_hexdigest(raw.data)[:14]


class Hooks:
    """What the hooks of one model share."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.summed: set[Tensor] = set()
        self.dissolved: dict[Any, bool] = {}  # For each kind of region that has been tried whole and split.

    def sum_gradient(self, param: Tensor) -> None:
        if param not in self.summed and param.is_floating_point():
            self.summed.add(param)
            group = self.group
            with plain_tensor_ops():
                trainable = param.requires_grad
                param.requires_grad_().register_hook(lambda grad: grad if grad is None else summed(grad, group))
                param.requires_grad_(trainable)

    def add_layer(self, layer: Layer, region: "RegionHooks | None" = None) -> None:
        kind = ColumnHooks if layer.rule.kind == "column" else VocabularyHooks if layer.embeds else RowHooks
        hooks = kind(self, layer, region)
        for module in {layer.module, layer.base}:  # PEFT discards its wrapper when it merges an adapter.
            around(module, functools.partial(hooks.open, module), functools.partial(hooks.close, module))

    def add_region(self, region: Region) -> None:
        hooks = RegionHooks(self, region)
        around(region.owner, hooks.before, hooks.after)
        for layer in region.layers:
            self.add_layer(layer, hooks)

    def add_block(self, module: nn.Module) -> None:
        def before(args: tuple, kwargs: dict) -> Any:
            return tree_map_only(Tensor, lambda tensor: fan_out(tensor, self.group), (args, kwargs))

        around(module, before, lambda output: None if output is None else summed(output, self.group))


class RegionHooks:
    """Inside the region each rank has a random stream of its own, so that its heads get their own dropout.

    A region that the user did not specify, and that fails its proof, is *dissolved*: its weights stay split, but each
    layer takes and gives whole activations, which is right whatever lies between them.
    """

    def __init__(self, shared: Hooks, region: Region) -> None:
        self._shared = shared
        self._name = region.name
        self._owner = region.owner
        self._layers = {param for layer in region.layers for param in layer.module.parameters()}
        self._others = [param for param in region.owner.parameters() if param not in self._layers]
        self._checked: list[bool] | None = None  # Which of those were trainable at the last check.
        self._region = region
        self._kind = (type(region.owner), re.sub(r"\d+(?=\.)", "", region.row.name))
        self._running = self.whole = self.dissolved = False
        self._inputs: list[tuple[Tensor, int, Tensor]] = []
        self._streams: tuple[Tensor, Tensor] | None = None  # The common stream, and the start of this rank's.

    def before(self, args: tuple, kwargs: dict) -> None:
        if self._kind not in self._shared.dissolved:
            self._try(args, kwargs)
            self._shared.dissolved[self._kind] = self.dissolved
        elif self._shared.dissolved[self._kind] and not self.dissolved:
            self._dissolve()
        self._running = True

    def _try(self, args: tuple, kwargs: dict) -> None:
        try:
            prove(self._region, self, args, kwargs)
        except CannotSplit:
            if not self._region.can_dissolve:
                raise
            self._dissolve()
            prove(self._region, self, args, kwargs)
            warnings.warn(
                f"{self._name} and its like cannot compute on split activations. Their weights are split, but they "
                "run on whole activations, which takes more communication",
                stacklevel=1,
            )

    def _dissolve(self) -> None:
        self.dissolved = True
        for holder, name, value in self._region.originals:
            if name != "nf":  # Conv1D shapes its own output by this.
                vars(holder)[name] = value

    def after(self, _: Any) -> None:
        self._close()
        self._running = False

    def enter(self, whole: Tensor) -> Tensor:
        """Column layers with one input share the sum of its gradient."""
        for known, version, inside in self._inputs:
            if known is whole and inside.requires_grad and version == whole._version:
                return inside
        inside = fan_out(whole, self._shared.group)
        if self._running:
            self._inputs.append((whole, whole._version if whole.requires_grad else 0, inside))
            if self._streams is None and self._owner.training:
                self._fork()
        return inside

    def leave(self, local: Tensor) -> None:
        if local.requires_grad and self._running:
            with plain_tensor_ops():
                trainable = [param.requires_grad for param in self._others]
            if trainable != self._checked:
                self._find_whole_parameters(local)
                self._checked = trainable
        self._close()

    def _find_whole_parameters(self, local: Tensor) -> None:
        """Those that act on split activations, such as a norm over each head, need their gradients summed."""
        entries = {inside.grad_fn for _, _, inside in self._inputs}
        leaves = [leaf for leaf, _ in leaves_behind(local, entries) if leaf not in self._layers]
        if not set(leaves) <= set(self._others):
            raise CannotSplit(self._name, "a trainable value from outside reaches its split activations directly")
        for leaf in leaves:
            if leaf not in splits:
                self._shared.sum_gradient(leaf)

    @unrecorded
    def _fork(self) -> None:
        generator = generator_of(self._shared.device)
        common = generator.get_state()
        generator.manual_seed(int(digest(common), 16) + self._shared.group.rank())
        self._streams = common, generator.get_state()

    @unrecorded
    def _close(self) -> None:
        self._inputs = []
        streams = self._streams
        self._streams = None
        if streams:
            generator = generator_of(self._shared.device)
            drew = not torch.equal(generator.get_state(), streams[1])
            generator.set_state(streams[0])
            if drew:  # Or the next region would start from the same seed.
                torch.rand(1, device=self._shared.device)


class _LayerHooks:
    before: Callable[[tuple, dict], Any]
    after: Callable[[Tensor | None], Tensor | None]

    def __init__(self, shared: Hooks, layer: Layer, region: RegionHooks | None) -> None:
        self._shared = shared
        self._within = region
        self._base = layer.base
        self._split = Split(shared.group, -1, layer.shares)
        self._overlaps = layer.overlaps
        self._outermost: nn.Module | None = None

    @property
    def _region(self) -> RegionHooks | None:
        """The region inside which this layer's activations are split."""
        return None if self._within is None or self._within.dissolved else self._within

    def open(self, module: nn.Module, args: tuple, kwargs: dict) -> Any:
        if self._outermost not in (None, module) or (self._within and self._within.whole):
            return None
        self._outermost = module
        return self.before(args, kwargs)

    def close(self, module: nn.Module, output: Tensor | None) -> Tensor | None:
        if self._outermost is not module:
            return None
        self._outermost = None
        return self.after(output)


class ColumnHooks(_LayerHooks):
    def before(self, args: tuple, kwargs: dict) -> Any:
        enter = self._region.enter if self._region else lambda whole: fan_out(whole, self._shared.group)
        return _on_input(enter, args, kwargs)

    def after(self, output: Tensor | None) -> Tensor | None:
        if output is None or (self._region and not self._overlaps):
            return None
        return take(output, -1, self._split.own) if self._region else self._split.gather(output)


class RowHooks(_LayerHooks):
    """The bias is whole. It is hidden from the layer, and added once, to the sum."""

    def before(self, args: tuple, kwargs: dict) -> Any:
        if (bias := self._base._parameters.get("bias")) is not None:
            vars(self._base)["bias"] = torch.zeros(1, dtype=bias.dtype, device=self._shared.device)
        return _on_input(self._leave if self._region else self._split.scatter, args, kwargs)

    def _leave(self, local: Tensor) -> Tensor:
        assert self._region is not None
        self._region.leave(local)
        return local

    def after(self, output: Tensor | None) -> Tensor | None:
        if (bias := self._base._parameters.get("bias")) is not None:
            with contextlib.suppress(KeyError):
                del vars(self._base)["bias"]
        if output is None:
            return None
        total = summed(output, self._shared.group)
        return total if bias is None else total + bias.to(total.dtype)


class VocabularyHooks(_LayerHooks):
    """Each rank looks up the tokens that it has, and gives zeros for the rest."""

    _elsewhere: Tensor

    def before(self, args: tuple, kwargs: dict) -> Any:
        return _on_input(self._own_rows, args, kwargs)

    def _own_rows(self, ids: Tensor) -> Tensor:
        [(low, high)] = self._split.own
        count = self._split.shares[-1][-1][1]
        self._elsewhere = (ids < low) | (ids >= high)
        # A token that no rank has stays out of range, so that all ranks raise.
        return (ids - low).masked_fill(self._elsewhere, 0).masked_fill((ids < 0) | (ids >= count), -1)

    def after(self, output: Tensor | None) -> Tensor | None:
        if output is None:
            return None
        return summed(output.masked_fill(self._elsewhere.unsqueeze(-1), 0), self._shared.group)
