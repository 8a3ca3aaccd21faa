"""Computes on a few tokens at a time, so that the large activations in between never exist for all at once.

Autograd adds the tiles' gradients before a parameter receives them, so ZeRO reduces each once, and whatever
multiplies the loss afterwards multiplies them too. `compute_params` is therefore only a hint.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from deepspeed._activations.checkpointing import non_reentrant_checkpoint
from deepspeed._sharding import original_of
from deepspeed._utils.torch_internals import graph_clock, has_gradient_hooks, leaves_behind, reaches_before


def _tiles(tensors: Sequence[Tensor], shards: int, dim: int) -> list[tuple[Tensor, ...]]:
    if type(shards) is not int or shards < 1:
        raise ValueError(f"shards must be a whole number above 0, not {shards!r}")
    if len(lengths := {tensor.shape[dim] for tensor in tensors}) > 1:
        raise ValueError(f"the tensors to be tiled must have one length, not {sorted(lengths)}")
    return list(zip(*(tensor.chunk(shards, dim) for tensor in tensors), strict=True))


def _reducer(name: str | None, choices: tuple[str | None, ...]) -> Callable[[Tensor], Tensor]:
    if name not in choices:
        raise ValueError(f"output_reduction must be one of {choices}, not {name!r}")
    return {"mean": torch.mean, "sum": torch.sum, None: lambda tensor: tensor}[name]  # type: ignore[return-value]


class TiledMLP:
    """Runs an MLP on one tile of tokens at a time, and again in backward. Call `apply`."""

    @staticmethod
    def apply(
        fn: Callable[[Any, Tensor], Tensor], self: Any, x: Tensor, shards: int, compute_params: Any = None
    ) -> Tensor:
        """`fn(self, x)`, computed in tiles.

        Args:
            fn: A function that treats each token alone, and returns one tensor.
            self: The first argument of `fn`, which is usually the module.
            x: The input. Tokens are its last dimension but one.
            shards: The number of tiles.
            compute_params: A hint without effect.
        """
        outputs = [
            non_reentrant_checkpoint(lambda t: fn(self, t.contiguous()), *tile) for tile in _tiles([x], shards, -2)
        ]
        if not torch.is_tensor(outputs[0]):
            raise TypeError(f"TiledMLP needs a function that returns one tensor, not a {type(outputs[0]).__name__}")
        return torch.cat(outputs, -2)


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: dict[str, Tensor],
    kwargs_to_pass: dict[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: Any = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """Call a function on tiles of the sequence, join the results, and reduce them.

    Args:
        fn: It takes keyword arguments, and returns one tensor.
        seqlen: The number of tokens, which is checked.
        shards: The number of tiles.
        kwargs_to_shard: The arguments that are cut into tiles along dimension 1.
        kwargs_to_pass: The arguments that every call gets whole.
        grad_requiring_tensor_key: One of the tiled arguments. Every input that requires a gradient gets one, not only
            this.
        compute_params: A hint without effect.
        output_unshard_dimension: The dimension along which the results are joined.
        output_reduction: "mean" or "sum" of the joined results, or None to return them.
    """
    reduce = _reducer(output_reduction, ("mean", "sum", None))
    if grad_requiring_tensor_key not in kwargs_to_shard:
        raise ValueError(f"grad_requiring_tensor_key, {grad_requiring_tensor_key!r}, is not in kwargs_to_shard")
    if (length := kwargs_to_shard[grad_requiring_tensor_key].shape[1]) != seqlen:
        raise ValueError(f"seqlen is {seqlen}, but {grad_requiring_tensor_key} has {length} tokens")
    outputs = [
        non_reentrant_checkpoint(fn, **dict(zip(kwargs_to_shard, tile, strict=True)), **kwargs_to_pass)
        for tile in _tiles(list(kwargs_to_shard.values()), shards, 1)
    ]
    return reduce(torch.cat(outputs, output_unshard_dimension) if outputs[0].dim() else torch.stack(outputs))


class SequenceTiledCompute:
    """`sequence_tiled_compute`, in the form of upstream's autograd function."""

    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        seqlen: int,
        shards: int,
        keys_to_shard: Sequence[str],
        keys_to_pass: Sequence[str],
        grad_requiring_tensor_key: str,
        compute_params: Any,
        output_unshard_dimension: int,
        output_reduction: str | None,
        *args: Any,
    ) -> Tensor:
        """`sequence_tiled_compute`, with the names of the arguments apart from their values.

        Args:
            fn: It takes keyword arguments, and returns one tensor.
            seqlen: The number of tokens, which is checked.
            shards: The number of tiles.
            keys_to_shard: The names of the arguments that are cut into tiles along dimension 1.
            keys_to_pass: The names of those that every call gets whole.
            grad_requiring_tensor_key: One of the tiled arguments. Every input that requires a gradient gets one, not
                only this.
            compute_params: A hint without effect.
            output_unshard_dimension: The dimension along which the results are joined.
            output_reduction: "mean" or "sum" of the joined results, or None to return them.
            *args: The values of `keys_to_shard`, and then those of `keys_to_pass`.
        """
        values = dict(zip([*keys_to_shard, *keys_to_pass], args, strict=True))
        to_shard = {key: values.pop(key) for key in keys_to_shard}
        joining = (output_unshard_dimension, output_reduction)
        return sequence_tiled_compute(
            fn, seqlen, shards, to_shard, values, grad_requiring_tensor_key, compute_params, *joining
        )


class _WithGradients(torch.autograd.Function):
    """A loss whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> Any:
        return None, None, *(grad * factor for grad in ctx.saved_tensors)


class TiledFusedLogitsLoss:
    """Computes a loss with the logits of only one tile of tokens in memory. Call `apply`."""

    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Iterable[Tensor] | None = None,
        output_reduction: str = "mean",
    ) -> Tensor:
        """The sum, or the mean, of `fn(self, x, y)` over tiles; with a mask, of `fn(self, x, y, mask)`.

        Args:
            fn: It returns the loss of one tile, whose first two dimensions are flattened into one.
            self: The first argument of `fn`, which is usually the module.
            x: The hidden states, as (batch, tokens, features).
            y: The labels, as (batch, tokens).
            mask: A tensor that is tiled like the labels, or None.
            shards: The number of tiles.
            compute_params: If it lists all that `fn` trains, each tile is differentiated at once, and none is computed
                twice.
            output_reduction: "mean" or "sum".
        """
        reduce = _reducer(output_reduction, ("mean", "sum"))
        given = [each for each in (x, y, mask) if each is not None]
        if x.dim() < 2 or any(each.shape[:2] != x.shape[:2] for each in given):
            raise ValueError(f"x, y and mask must share (batch, tokens), not {[tuple(t.shape) for t in given]}")
        tiles = _tiles([each.flatten(0, 1) for each in given], shards, 0)
        device = x.device.type
        # Gradients in fp16 would underflow here, before the loss scale is known.
        narrow = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        if torch.is_grad_enabled() and narrow != torch.float16 and not any(t.requires_grad for t in given[1:]):
            listed = {param for param in map(original_of, compute_params or ()) if not has_gradient_hooks(param)}
            if (found := _differentiated(lambda *tile: fn(self, *tile), tiles, x, listed)) is not None:
                total = _WithGradients.apply(*found)
                return total / len(tiles) if output_reduction == "mean" else total
        return reduce(torch.stack([non_reentrant_checkpoint(fn, self, *tile).reshape(()) for tile in tiles]))


def _differentiated(
    fn: Callable[..., Tensor], tiles: list[tuple[Tensor, ...]], x: Tensor, listed: set[Tensor]
) -> tuple[Any, ...] | None:
    """The arguments of `_WithGradients`, or None if the loss depends on something that is not listed."""
    # Made ahead: small results that lay between the tiles' large buffers would keep a CPU's heap from reusing those.
    x_grad = x.new_zeros(x.shape)
    total = None
    totals = dict[Tensor, Tensor]()
    for (first, *rest), own_grad in zip(tiles, x_grad.flatten(0, 1).split(len(tiles[0][0])), strict=True):
        tile = first.detach().requires_grad_(x.requires_grad)
        start = graph_clock()
        loss = fn(tile, *rest).reshape(())
        nodes = dict(leaves_behind(loss))
        if not nodes.keys() <= listed | {tile}:
            return None
        edges = [GradientEdge(node, 0) for node in nodes.values()]
        shared = reaches_before(loss, start)  # Then the next tile will need that part of the graph too.
        grads = dict(zip(nodes, torch.autograd.grad(loss, edges, retain_graph=shared) if edges else (), strict=True))
        total = loss.detach().to(torch.promote_types(loss.dtype, torch.float32)) + (0 if total is None else total)
        if tile in grads:
            own_grad.copy_(grads.pop(tile))
        for param, grad in grads.items():
            totals[param] = totals[param].add_(grad) if param in totals else grad.clone()
        del loss, nodes, edges, grads
    return total, [x_grad, *totals.values()], x, *totals
