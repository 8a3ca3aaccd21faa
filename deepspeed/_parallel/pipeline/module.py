"""A model as a sequence of layers, of which each rank builds and runs one stage."""

import bisect
import contextlib
import copy
import dataclasses
import functools
import operator
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_flatten, tree_unflatten

from deepspeed._activations.checkpointing import checkpoint, non_reentrant_checkpoint
from deepspeed._comm.host import RanksOutOfStep, by_rank, host_group
from deepspeed._comm.startup import init_distributed, select_device
from deepspeed._parallel.utils import set_random_seed
from deepspeed._paths import pickled_as
from deepspeed._utils.logging import log_dist

from .layer_files import LayerFiles
from .partition import partition_balanced, partition_uniform
from .specs import LayerSpec, TiedLayerSpec, given_parameters, name_of, trainable_sizes
from .ties import Finder, Ties
from .topology import PipeDataParallelTopology, PipelineParallelGrid, ProcessTopology


@pickled_as("deepspeed.runtime.pipe.module")
class PipelineError(RuntimeError):
    """A pipeline was used in a way in which only a whole model can be."""


@contextlib.contextmanager
def _keeping_host_generators() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _call_repeatably(checkpointer: Callable[..., Any], run: Callable[[Any], Any], value: Any) -> Any:
    """Call `run` under activation checkpointing, which may call it twice.

    Layers may change the containers that they are given, so each call gets fresh containers around the same tensors.
    """
    leaves, structure = tree_flatten(value)

    def call(*given: Any) -> Any:
        fresh = [copy.copy(each) if dataclasses.is_dataclass(each) else each for each in given]
        return run(tree_unflatten(fresh, structure))

    return checkpointer(call, *leaves)


@pickled_as("deepspeed.runtime.pipe.module")
class PipelineModule(LayerFiles, nn.Module):
    """A sequence of layers, cut into stages that run on different ranks. Making one is collective.

    Each layer gets the one result of the layer before it. A layer is named by its place in the whole sequence, so names
    do not depend on the stages. See docs/pipeline.md.

    Args:
        layers: Modules, functions, or `LayerSpec` objects, which only their own stage keeps.
        num_stages: It must divide the number of ranks. Give it or `topology`.
        topology: The ranks' places on the axes "pipe", "data" and "model".
        loss_fn: It takes the last layer's result and the labels. Without it, that result is the loss.
        seed_layers: Seed each layer as it is built and called, so that weights and dropout do not depend on the stages.
        seed_fn: It takes each such seed, in place of the usual seeding.
        base_seed: The number from which those seeds are derived.
        partition_method: What to balance: trainable "parameters", layers ("uniform"), or the layers whose class name
            matches "type:<regex>".
        activation_checkpoint_interval: Recompute runs of so many layers in backward, or none if it is 0.
        activation_checkpoint_func: The function that does so.
        checkpointable_layers: The names of the classes that such a run may have. By default any run with parameters
            will do.
        dynamic_shape: A hint without effect: shapes may always change.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], Any] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] = checkpoint,
        checkpointable_layers: list[str] | None = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        init_distributed()
        device = select_device()
        self._layer_specs = list(layers)
        for index, layer in enumerate(self._layer_specs):
            if isinstance(layer, type | PipelineModule) or not (callable(layer) or isinstance(layer, LayerSpec)):
                raise TypeError(f"layer {index} must be a plain module, a LayerSpec or a function, not {layer!r:.80}")
        if isinstance(checkpointable_layers, str):
            raise TypeError("checkpointable_layers must be a list of class names, not one string")
        self._grid = PipelineParallelGrid(_choose_topology(num_stages, topology))
        self.global_rank = self._grid.global_rank
        self.world_size = self._grid.world_size
        self.num_stages = self._grid.pipe_parallel_size
        self.stage_id = self._grid.stage_id
        self.seed_layers = seed_layers
        self.seed_fn = seed_fn
        self.base_seed = base_seed
        self.micro_offset = 0
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        self.set_checkpoint_interval(activation_checkpoint_interval)
        self.dynamic_shape = dynamic_shape
        self.parts = self._partition(partition_method)
        self._local_start, self._local_stop = self.parts[self.stage_id : self.stage_id + 2]
        self.tied_modules = nn.ModuleDict()
        self._tied: dict[str, tuple[TiedLayerSpec, nn.Module]] = {}  # Each key's first use in this stage.
        with self._seeding():
            self.forward_funcs = [self._build(index) for index in range(self._local_start, self._local_stop)]
        if self._grid.is_last_stage:
            self.loss_fn = loss_fn
        else:  # A loss that is a module is a part of the last stage alone.
            vars(self)["loss_fn"] = loss_fn
        self.to(device)
        self._given = given_parameters([*self._layer_specs, loss_fn])
        own = set(self.parameters())
        foreign = {param: name for param, name in self._given.items() if param not in own}
        self.ties = Ties(self._grid, [*self._ties_by_key(), *self._ties_by_identity(foreign)], foreign)
        self.ties.equalize()

    def _partition(self, method: str) -> list[int]:
        layers = self._layer_specs
        (kind, _, pattern) = method.partition(":")
        if method.lower() == "uniform":
            parts = partition_uniform(len(layers), self.num_stages)
        elif method.lower() == "parameters":
            parts = partition_balanced(trainable_sizes(layers), self.num_stages)
        elif kind.lower() == "type" and pattern:
            matches = [bool(re.search(pattern, name_of(layer), re.IGNORECASE)) for layer in layers]
            if not any(matches):
                raise ValueError(f"partition_method {method!r} matches none of {sorted(set(map(name_of, layers)))}")
            parts = partition_balanced(matches, self.num_stages)
        else:
            raise ValueError(f'partition_method is {method!r}, but must be "parameters", "uniform" or "type:<regex>"')
        found = host_group().exchange(str(parts))
        if len(set(found)) > 1:
            raise RanksOutOfStep(f"all ranks must give the same layers, but cut them at:{by_rank(enumerate(found))}")
        log_dist(f"Pipeline of {self._grid.topology()}: {len(layers)} layers, cut at {parts[1:-1]}", [0])
        return parts

    def _build(self, index: int) -> Callable[[Any], Any]:
        layer = spec = self._layer_specs[index]
        self._seed(self.base_seed + index)
        if isinstance(spec, TiedLayerSpec) and spec.builds_like(first := self._specs_of(spec.key)[0][1]):
            if spec.key not in self.tied_modules:
                self.tied_modules[spec.key] = spec.build()
            layer = self.tied_modules[spec.key]
        elif isinstance(spec, LayerSpec | nn.Module):
            layer = spec.build() if isinstance(spec, LayerSpec) else spec
            self.add_module(str(index), layer)
        if not isinstance(spec, TiedLayerSpec):
            return layer
        known = self._tied.setdefault(spec.key, (spec, layer))
        if layer is not known[1]:
            _share(layer, _named_weights(spec, layer), _named_weights(*known))
        if not all(other.builds_like(first) for _, other in self._specs_of(spec.key)):
            for attribute, weight in zip(first.tied_weight_attr, _named_weights(spec, layer), strict=False):
                vars(weight)["ds_tied_as"] = f"tied_modules.{spec.key}.{attribute}"
        return functools.partial(spec.forward_fn, layer) if spec.forward_fn else layer

    def _specs_of(self, key: str) -> list[tuple[int, TiedLayerSpec]]:
        specs = enumerate(self._layer_specs)
        return [(index, spec) for index, spec in specs if isinstance(spec, TiedLayerSpec) and spec.key == key]

    def _ties_by_key(self) -> Iterator[tuple[str, set[int], Finder]]:
        def named(key: str) -> list[Tensor]:
            return [weight for weight in _named_weights(*self._tied[key]) if weight not in self._given]

        def rest(key: str, without_named: bool) -> list[Tensor]:
            left_out = {*self._given, *(named(key) if without_named else ())}
            return [param for param in self.tied_modules[key].parameters() if param not in left_out]

        for key in dict.fromkeys(spec.key for spec in self._layer_specs if isinstance(spec, TiedLayerSpec)):
            specs = self._specs_of(key)
            alike = [index for index, spec in specs if spec.builds_like(specs[0][1])]
            if mixed := len(alike) < len(specs):
                yield repr(key), {self.stage_owner(index) for index, _ in specs}, functools.partial(named, key)
            yield repr(key), set(map(self.stage_owner, alike)), functools.partial(rest, key, mixed)

    def _ties_by_identity(self, foreign: dict[Tensor, str]) -> Iterator[tuple[str, set[int], Finder]]:
        """Tie each parameter that the program built itself and that layers of several stages hold."""
        held = host_group(self._grid.pipe).exchange([param not in foreign for param in self._given])
        for (param, name), *holders in zip(self._given.items(), *held, strict=True):
            if sum(holders) > 1:
                vars(param)["ds_tied_as"] = name
                yield name, {stage for stage, holds in enumerate(holders) if holds}, [param].copy

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or set_random_seed)(seed)

    def _seeding(self) -> contextlib.AbstractContextManager:
        """Restore the host's random generators after layers have seeded them.

        Otherwise the first and the last stage would be left with different seeds, and shuffle their data differently.
        """
        return _keeping_host_generators() if self.seed_layers else contextlib.nullcontext()

    def forward(self, forward_input: Any) -> Any:
        """Run this stage's layers on one micro-batch. The engine calls it.

        Args:
            forward_input: The inputs on the first stage, and otherwise the result of the stage before.
        """
        self.micro_offset += 1
        value = forward_input
        count = len(self.forward_funcs)
        seed = self.base_seed * (self.micro_offset + 1)
        interval = self.activation_checkpoint_interval if torch.is_grad_enabled() else 0
        stride = interval or max(count, 1)
        for start in range(0, count, stride):
            layers = range(start, min(start + stride, count))
            run = functools.partial(self._run, layers, seed)
            checkpointer = self._checkpointer(layers, value) if interval else None
            value = _call_repeatably(checkpointer, run, value) if checkpointer else run(value)
        return value

    def _run(self, layers: range, seed: int, value: Any) -> Any:
        with self._seeding():
            for local in layers:
                self.curr_layer = self._local_start + local
                self._seed(seed + self.curr_layer)
                value = self.forward_funcs[local](value)
        return value

    def _checkpointer(self, layers: range, value: Any) -> Callable[..., Any] | None:
        if not self._is_checkpointable([self.forward_funcs[local] for local in layers]):
            return None
        if self.activation_checkpoint_func in (checkpoint, non_reentrant_checkpoint):
            return non_reentrant_checkpoint  # Unlike `checkpoint`, it returns a result with its structure unchanged.
        # A client's function may be reentrant, and would then give its layers no gradient unless an input needs one.
        return self.activation_checkpoint_func if tree_any_only(Tensor, lambda t: t.requires_grad, value) else None

    def _is_checkpointable(self, funcs: list[Any]) -> bool:
        if self.checkpointable_layers is not None:
            return all(type(layer).__name__ in self.checkpointable_layers for layer in funcs)
        return any(isinstance(layer, nn.Module) and next(layer.parameters(), None) is not None for layer in funcs)

    def set_checkpoint_interval(self, interval: int) -> None:
        """Change `activation_checkpoint_interval`.

        Args:
            interval: A number of layers, or 0 to recompute nothing.
        """
        if interval < 0:
            raise ValueError(f"activation_checkpoint_interval is {interval}; give a number of layers, or 0 for none")
        self.activation_checkpoint_interval = interval

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile each layer on its own. The loop around them changes counters, which would force recompilation.

        Args:
            *args, **kwargs: Those of `torch.compile`.
        """
        for layer in self.forward_funcs:
            if isinstance(layer, nn.Module):
                layer.compile(*args, **kwargs)

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        """A subclass may report more values for the micro-batch whose loss the last stage has just computed."""
        return None

    @property
    def tied_weight_attrs(self) -> dict[str, list[str]]:
        """The names of the tied weights under each key that this stage uses."""
        return {key: spec.tied_weight_attr for key, (spec, _) in self._tied.items()}

    def get_tied_weights_and_groups(self) -> list[tuple[Tensor, dist.ProcessGroup]]:
        """Each parameter of this stage that other stages have too, with the group of those stages."""
        return self.ties.members()

    def allreduce_tied_weight_gradients(self) -> None:
        """Collective. Sum those parameters' `.grad` over their stages, in a loop with no engine. An engine does it."""
        for param, group in self.ties.members():
            if param.requires_grad:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                dist.all_reduce(param.grad, group=group)

    def stage_owner(self, layer_idx: int) -> int:
        """The stage that has a layer.

        Args:
            layer_idx: The layer's place in the whole sequence.
        """
        if not 0 <= layer_idx < len(self._layer_specs):
            raise IndexError(f"there is no layer {layer_idx} among {len(self._layer_specs)}")
        return bisect.bisect_right(self.parts, layer_idx) - 1

    def partitions(self) -> list[int]:
        """The first layer of each stage, followed by the number of layers."""
        return self.parts

    def num_pipeline_stages(self) -> int:
        """The number of stages."""
        return self.num_stages

    def topology(self) -> ProcessTopology:
        """The places of all ranks."""
        return self._grid.topology()

    def mpu(self) -> PipelineParallelGrid:
        """This rank's process groups."""
        return self._grid


def _choose_topology(stages: int | None, topology: ProcessTopology | None) -> ProcessTopology:
    if topology is not None:
        if stages not in (None, topology.get_dim("pipe") or 1):
            raise ValueError(f"num_stages is {stages}, but the topology is {topology}")
        return topology
    if stages is None:
        raise ValueError("a PipelineModule needs num_stages or a topology")
    if stages < 1 or dist.get_world_size() % stages:
        raise ValueError(f"num_stages is {stages}, which does not divide the {dist.get_world_size()} rank(s)")
    return PipeDataParallelTopology(stages, dist.get_world_size() // stages)


def _named_weights(spec: TiedLayerSpec, module: nn.Module) -> list[Tensor]:
    try:
        return [operator.attrgetter(name)(module) for name in spec.tied_weight_attr]
    except AttributeError as error:
        raise ValueError(f"tied_weight_attr of {spec.key!r} is {spec.tied_weight_attr}, but {error}") from None


def _share(module: nn.Module, own: list[Tensor], shared: list[Tensor]) -> None:
    if [weight.shape for weight in own] != [weight.shape for weight in shared]:
        raise ValueError(f"the tied weights of {type(module).__name__} differ in shape from those of its key")
    replacements = dict(zip(own, shared, strict=True))
    for part in module.modules():
        for name, param in list(part.named_parameters(recurse=False)):
            setattr(part, name, replacements.get(param, param))
