"""What is checked around each forward of a split model."""

import functools
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepspeed._comm.host import RanksOutOfStep, by_rank, host_group
from deepspeed._comm.splits import splits
from deepspeed._utils.torch_internals import in_backward, unrecorded

from .gathering import check_none_gathered
from .hooks import around, digest, generator_of


def _describe(name: str, value: Any) -> Iterator[str]:
    if name.startswith("past_"):  # Cached keys and values are each rank's own heads.
        return
    if type(value) is Tensor and value.numel() and not value.is_sparse:
        yield f"{name} has the shape {tuple(value.shape)} and the checksum {digest(value)}"
    elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
        entries = value if isinstance(value, Mapping) else vars(value)
        for key in sorted(entries, key=str):
            yield from _describe(str(key), entries[key])
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _describe(f"{name} {index}", item)


class Watch:
    """It hooks the model and the transformers models in it, and acts around the outermost call."""

    def __init__(self, model: nn.Module, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._outermost: nn.Module | None = None
        self._head_ran = False
        for module in model.modules():
            if module is model or hasattr(type(module), "get_input_embeddings"):
                head = module._modules.get("lm_head")
                split_head = head is not None and any(param in splits for param in head.parameters())
                around(module, functools.partial(self._begin, module), functools.partial(self._end, module, split_head))
                if head is not None and split_head:
                    around(head, lambda *_: vars(self).update(_head_ran=True), lambda _: None)

    def _begin(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        if self._outermost in (None, module) and not in_backward():
            self._outermost = module
            self._head_ran = False
            check_none_gathered()
            if kwargs.get("output_attentions"):
                raise NotImplementedError("under tensor parallelism, output_attentions would give only some heads")
            self._agree([*_describe("argument", args), *_describe("", kwargs)])

    def _end(self, module: nn.Module, split_head: bool, _: Any) -> None:
        if self._outermost is module:
            self._outermost = None
        if split_head and not self._head_ran:
            warnings.warn(
                "lm_head is split, and a forward did not call it. Code that reads its weight instead, as a fused or "
                "chunked loss does, sees only a slice: remove tensor_parallel.vocab_parallel_lm_head",
                stacklevel=1,
            )

    @unrecorded
    def _agree(self, batch: list[str]) -> None:
        """The ranks must see one batch, and draw the same dropout wherever activations are whole."""
        host = host_group(self._group)
        generator = generator_of(self._device)
        state = generator.get_state()
        if host.unanimous(int(hashlib.blake2b(repr((batch, digest(state))).encode(), digest_size=7).hexdigest(), 16)):
            return
        batches, states = zip(*host.exchange((batch, state)), strict=True)
        if any(other != batches[0] for other in batches):
            common = set.intersection(*map(set, batches))
            firsts = (next((line for line in each if line not in common), "nothing more") for each in batches)
            raise RanksOutOfStep(
                "The ranks of a tensor-parallel group must be given the same batch, but they differ. Choose batches "
                f"by engine.get_data_parallel_rank().{by_rank(zip(host.ranks, firsts, strict=True))}"
            )
        generator.set_state(states[0])
