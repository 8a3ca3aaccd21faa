"""Runs one forward and backward on the meta device, and notes the bytes that its tensors hold and the work it does.

So the figures follow the model's own code: its logits and loss, its experts, and what checkpointing recomputes.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .job import GPU_MEMORY_RATE, Job

aten = torch.ops.aten

# The place of the left matrix among the arguments of each product.
_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::_grouped_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_FP32_SLOWDOWN = 12  # Products in fp32 use no tensor cores.
_ATTENTION_SLOWDOWN = 2
_INPUTS_ON_DEVICE = 2  # Of those that wait on the host: one is in use or leaving, and one is next.


class Event(NamedTuple):
    """A weight is about to be read, or its gradient is complete. That counts in `live`, and no longer afterwards."""

    param: Tensor | None  # It is None at the end of a pass.
    is_arrival: bool
    peak: int  # This and `seconds` are since the event before.
    live: int
    seconds: float


class Trace(NamedTuple):
    """One micro-batch."""

    forward: list[Event]
    backward: list[Event]
    on_host: int = 0  # The bytes of offloaded activations.

    @property
    def peak(self) -> int:
        """The most bytes that activations and fresh gradients take at once."""
        return max(event.peak for event in self.forward + self.backward)


class _Ledger(TorchDispatchMode):
    current: ClassVar["_Ledger"]

    def __init__(self, model: Any, job: Job) -> None:
        super().__init__()
        _Ledger.current = self
        self.job = job
        self.events: list[Event] = []
        self.seconds = 0.0
        self._live = 0
        self._peak = 0
        self._params = {param.untyped_storage(): param for param in model.parameters()}
        self._results: dict[Any, tuple] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype == torch.bool:
            return True  # Models ask whether all tokens are real, or all belong to one document.
        if func.is_view:
            return func(*args, **kwargs)
        inputs = _tensors_in((args, tuple(kwargs.values())))
        given = {tensor.untyped_storage(): None for tensor in inputs}
        for storage in given:
            if storage in self._params:
                self.note(self._params[storage])
        result = self._result(func, args, kwargs, given)
        outputs = _tensors_in(result)
        for storage in {tensor.untyped_storage() for tensor in outputs if tensor.is_meta} - given.keys():
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        self._charge(func.name(), args, inputs, outputs)
        return result

    def _result(self, func: Any, args: tuple, kwargs: dict[str, Any], given: dict[Any, None]) -> Any:
        """Most meta kernels are written in Python, and every layer repeats the calls of the first."""
        key = func, _signature(args), _signature(tuple(kwargs.items()))
        if key in self._results:
            shape, strides, dtype = self._results[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if func.name() == "aten::_grouped_mm":  # Its meta kernel knows only bf16. Older torch lacks it.
            left, right = (operand.to(torch.bfloat16) for operand in args[:2])
            result = func(left, right, *args[2:], **kwargs).to(args[0].dtype)
        else:
            result = func(*args, **kwargs)
        if torch.is_tensor(result) and result.is_meta and result.untyped_storage() not in given:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result

    def _charge(self, name: str, args: tuple, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """An operator takes the time of its arithmetic or that of its memory traffic, whichever is longer."""
        if "empty" in name or "_unsafe_view" in name:
            return
        if name == "aten::embedding":  # It reads only the rows that it returns.
            inputs = outputs
        seconds = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in inputs + outputs) / GPU_MEMORY_RATE
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            seconds = max(seconds, self.product_seconds(2 * left.numel() * right.shape[-1], left.dtype))
        self.seconds += seconds

    def product_seconds(self, operations: float, dtype: torch.dtype) -> float:
        return operations / self.job.cluster.flops * (_FP32_SLOWDOWN if dtype.itemsize > 2 else 1)

    def _add(self, nbytes: int) -> None:
        self._live += nbytes
        self._peak = max(self._peak, self._live)

    def note(self, param: Tensor | None, is_arrival: bool = False) -> None:
        self.events.append(Event(param, is_arrival, self._peak, self._live, self.seconds))
        if param is not None and is_arrival:
            param.grad = None
        self._peak = self._live
        self.seconds = 0.0

    def end_pass(self) -> list[Event]:
        self.note(None)
        events = self.events
        self.events = []
        return events


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _signature(value: Any) -> Any:
    """All that can decide the shape of a result. A tensor that has values equals no other."""
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    if isinstance(value, Tensor):
        has_values = not value.is_meta and value.dim()
        return object() if has_values else (value.shape, value.stride(), value.dtype, value.device)
    return type(value), value


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: float) -> Tensor:
        ctx.sent = sent
        ledger = _Ledger.current
        ledger.seconds += sent * tensor.nbytes / ledger.job.cluster.gpu_link
        return tensor.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Exchanged.apply(grad, ctx.sent), None


def exchanged(tensor: Tensor, sent: float) -> Tensor:
    """In a trace, a collective within a node. Compute waits while it sends `sent` times the tensor, in both passes."""
    return _Exchanged.apply(tensor, sent)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Keeps what a fused kernel does. On the meta device torch would keep every score.

    Under Ulysses a rank has all tokens of some heads, which are as many bytes as some tokens of all heads.
    """
    ledger = _Ledger.current
    ranks = ledger.job.sequence
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype)
    operations = 2 * query.numel() * key.shape[-2] * ranks / (2 if is_causal else 1)
    seconds = _ATTENTION_SLOWDOWN * ledger.product_seconds(operations, query.dtype)
    if ranks == 1:
        return _Attention.apply(query, key, value, attn_mask, seconds)
    sent = (ranks - 1) / ranks
    output = _Attention.apply(*(exchanged(each, sent) for each in (query, key, value)), attn_mask, seconds)
    return exchanged(output.transpose(-2, -3), sent).transpose(-2, -3)


class _Attention(torch.autograd.Function):
    """`seconds` are those of one matrix product. The forward has two, and backward five."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seconds: float) -> Tensor:
        *batch, heads, length, _ = query.shape
        output = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(query.shape[:-1], dtype=torch.float32))
        ctx.seconds = seconds
        _Ledger.current.seconds += 2 * seconds
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        _Ledger.current.seconds += 5 * ctx.seconds
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)


def _inputs(model: Any, micro_batch: int, seq_len: int) -> dict[str, Any]:
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    ids = torch.zeros(micro_batch, seq_len, dtype=torch.long, device="meta")
    inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted else {}
    if model.main_input_name == "input_ids":
        inputs["input_ids"] = ids
    elif model.main_input_name == "pixel_values" and isinstance(side := getattr(config, "image_size", None), int):
        shape = (micro_batch, getattr(config, "num_channels", 3), side, side)
        inputs["pixel_values"] = torch.zeros(shape, dtype=model.dtype, device="meta")
    else:
        raise ValueError(f"the config does not tell the shape of {model.main_input_name}")
    if "labels" in accepted and model.get_output_embeddings() is not None:
        inputs["labels"] = ids
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    return inputs


def _loss(output: Any) -> Tensor:
    """The outputs are let go before backward, as Trainer does."""
    first = next(each for each in tree_leaves(output) if torch.is_tensor(each) and each.requires_grad)
    return first.sum() if first.dim() else first


def _offloading(sizes: list[int], checkpoint: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint that lets go of its first argument, and adds its size to `sizes`."""
    first = id(args[0]) if args else None

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if id(tensor) != first:
            return tensor.detach
        sizes.append(tensor.nbytes)
        return functools.partial(torch.empty, tensor.shape, dtype=tensor.dtype, device="meta")

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
        return checkpoint(function, *args, **kwargs)


@contextlib.contextmanager
def _replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, original)


def trace(model: Any, job: Job) -> Trace:
    """For a batch without padding. The model is the first rank's part, with checkpointing as the job has it."""
    ledger = _Ledger(model, job)
    offloaded: list[int] = []
    with contextlib.ExitStack() as stack:
        arrived = functools.partial(ledger.note, is_arrival=True)
        for param in model.parameters():
            if param.requires_grad:
                stack.enter_context(param.register_post_accumulate_grad_hook(arrived))
        for module in model.modules():
            if job.offloads_activations and (checkpoint := vars(module).get("_gradient_checkpointing_func")):
                offloading = functools.partial(_offloading, offloaded, checkpoint)
                stack.enter_context(_replaced(module, "_gradient_checkpointing_func", offloading))
        # A function mode would be off while checkpointing recomputes.
        stack.enter_context(_replaced(torch.nn.functional, "scaled_dot_product_attention", _attention))
        with ledger, torch.enable_grad():
            loss = _loss(model.train()(**_inputs(model, job.micro_batch, -(-job.seq_len // job.sequence))))
            forward = ledger.end_pass()
            loss.backward()
            backward = ledger.end_pass()
    kept = _INPUTS_ON_DEVICE * max(offloaded, default=0)
    passes = ([e._replace(peak=e.peak + kept, live=e.live + kept) for e in events] for events in (forward, backward))
    pinned = sum(1 << (size - 1).bit_length() for size in offloaded)  # Its allocator rounds up to a power of two.
    return Trace(next(passes), next(passes), pinned)


def assume(model: Any, job: Job, nbytes: int) -> Trace:
    """In place of a trace: activations of a given size, and weights that each meet every token once."""
    ledger = _Ledger(model, job)
    forward = []
    backward = []
    for param in model.parameters():
        seconds = ledger.product_seconds(2 * param.numel() * job.micro_batch * job.seq_len, param.dtype)
        forward.append(Event(param, False, nbytes, nbytes, seconds))
        if param.requires_grad:
            backward.append(Event(param, True, nbytes + param.nbytes, nbytes + param.nbytes, seconds))
        backward.append(Event(param, False, nbytes, nbytes, seconds * (1 + job.checkpointing)))
    return Trace(forward, backward[::-1])
