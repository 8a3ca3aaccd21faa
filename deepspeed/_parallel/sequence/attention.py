"""Ulysses as an attention function of transformers."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deepspeed._comm import groups
from deepspeed._comm.collectives import init_distributed
from deepspeed._comm.grid import Grid, neighbours
from deepspeed._utils.module_utils import Overlay
from deepspeed._utils.slices import divide_heads, width
from deepspeed._utils.torch_internals import in_backward, without_dynamo

from .architectures import check_config, check_rotary, in_windows, window_of
from .documents import Documents, find_documents
from .exchange import Exchange

# A collator describes packing in these arguments. They are dropped, and worked out anew from the whole sequence.
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class _Known(NamedTuple):
    """The documents of the current forward or recomputation, and what tells when they are out of date."""

    documents: Documents
    positions: Tensor | None
    backward: bool
    seen: set[int]  # The attention modules that have used it.


class UlyssesSPAttentionHF(nn.Module):
    """Runs an attention function of transformers on the whole sequence and this rank's share of the heads.

    Args:
        attn: That function.
        batch_size, attn_head_size, num_hidden_layers: Hints. Sizes are read from the tensors.
        attn_head_count: The number of query heads, which is checked against the number of ranks.
        kv_head_count: The number of key and value heads, likewise.
        process_group: The ranks that share each sequence.
        seq_length_is_variable, local_seq_length, global_seq_length: Hints. Lengths may always vary.
        disable_in_eval: In evaluation mode, each rank attends over its own input alone, as generation needs.
    """

    def __init__(
        self,
        attn: Callable[..., Any],
        batch_size: int,
        attn_head_count: int,
        attn_head_size: int,
        kv_head_count: int,
        num_hidden_layers: int,
        process_group: dist.ProcessGroup,
        seq_length_is_variable: bool = False,
        local_seq_length: int | None = None,
        global_seq_length: int | None = None,
        disable_in_eval: bool = False,
    ) -> None:
        super().__init__()
        divide_heads(attn_head_count, kv_head_count, process_group.size())
        self.attn = attn
        self.process_group = process_group
        self.disable_in_eval = disable_in_eval
        self._flash = "flash" in getattr(attn, "__name__", "")
        self._known: _Known | None = None

    def forward(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """From (batch, heads, tokens, features) to (batch, tokens, heads, features), for this rank's tokens.

        Args:
            module: The attention layer that calls.
            query, key, value: Those of this rank's tokens, with all heads.
            attention_mask: The mask that transformers passes, or None.
            *args, **kwargs: They go to `attn`. `position_ids` among them show where packed documents begin.
        """
        if self.disable_in_eval and not module.training:
            positions = kwargs.get("position_ids")
            first = not getattr(module, "layer_idx", 0)
            if first and positions is not None and key.shape[2] == query.shape[2] and positions.min() > 1:
                warnings.warn("disable_in_eval is on, yet this looks like one rank's share of a sequence", stacklevel=1)
            return self.attn(module, query, key, value, attention_mask, *args, **kwargs)
        if key.shape[2] != query.shape[2] or kwargs.get("position_bias") is not None:
            raise NotImplementedError(
                "Ulysses does not support cached keys, cross-attention or a position bias. To generate, register it "
                "with disable_in_eval=True and call model.eval()"
            )
        causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        documents = self._documents(module, kwargs.pop("position_ids", None), attention_mask, causal, query)
        exchange = Exchange(self.process_group, documents.lengths, query.shape[1], key.shape[1])
        inputs = exchange.to_heads(*(each.permute(2, 0, 1, 3) for each in (query, key, value)))
        options = {name: option for name, option in kwargs.items() if name not in _PACKING}
        if options.get("s_aux") is not None:
            options["s_aux"] = options["s_aux"][exchange.own_heads]
        seen_as = Overlay(module, num_key_value_groups=inputs[0].shape[2] // inputs[1].shape[2])
        window = None if self._flash else window_of(module, options)

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **more: Any) -> Tensor:
            """The inputs and the output are (batch, tokens, heads, features)."""
            if window and mask is None and query.shape[1] > window:
                return in_windows(attend, [query, key, value], window, causal)
            three = (each.transpose(1, 2) for each in (query, key, value))
            return self.attn(seen_as, *three, mask, *args, **options, **more)[0]

        output = self._by_document(attend, documents, [each.transpose(0, 1) for each in inputs])
        return exchange.to_tokens(output.transpose(0, 1)).transpose(0, 1).contiguous(), None

    def _documents(
        self, module: nn.Module, positions: Tensor | None, mask: Tensor | None, causal: bool, query: Tensor
    ) -> Documents:
        """Find the documents once for all layers of a forward. A layer's second call marks a new forward."""
        known = self._known
        if (
            known is None
            or known.positions is not positions
            or known.backward != in_backward()
            or id(module) in known.seen
        ):
            documents = find_documents(self.process_group, positions, mask, causal, query)
            check_rotary(getattr(module, "config", None), documents.reaches)
            known = self._known = _Known(documents, positions, in_backward(), set())
        known.seen.add(id(module))
        return known.documents

    def _by_document(self, attend: Callable[..., Tensor], documents: Documents, inputs: list[Tensor]) -> Tensor:
        """Attend within each document, without a mask, which would grow with the square of the length."""
        if documents.tokens is None:
            return attend(*inputs)
        rows, length = inputs[0].shape[:2]
        packed = [each.flatten(0, 1).index_select(0, documents.tokens)[None] for each in inputs]
        if self._flash:
            edges = torch.tensor(documents.edges, dtype=torch.int32).to(packed[0].device)
            longest = max(documents.sizes)
            output = attend(*packed, **dict(zip(_PACKING, (edges, edges, longest, longest), strict=True)))[0]
        else:
            output = torch.cat(list(map(attend, *(each.split(documents.sizes, 1) for each in packed))), 1)[0]
        whole = output.new_zeros(rows * length, *output.shape[1:]).index_copy(0, documents.tokens, output)
        return whole.unflatten(0, (rows, length))

    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str,
        sequence_parallel_size: int,
        micro_batch_size: int,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
        *,
        tensor_parallel_size: int = 1,
    ) -> Grid | None:
        """Collective. Put Ulysses around one of transformers' attention functions, for all models in the process.

        Returns the `mpu` for `initialize`, or None at size 1.

        Args:
            model_name_or_path: A model, or what `AutoConfig.from_pretrained` takes.
            core_attn_implementation: "sdpa", or the name of a flash attention.
            sequence_parallel_size: The number of ranks that share each sequence.
            micro_batch_size, seq_length, seq_length_is_variable, max_length: Hints. Sizes are read from the tensors.
            disable_in_eval: In evaluation mode, each rank attends over its own input alone, as generation needs.
            tensor_parallel_size: The config's `autotp_size`, with which the groups must be laid out.
        """
        if sequence_parallel_size == 1:
            return None
        from transformers import AutoConfig
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        whole = getattr(model_name_or_path, "config", None) or AutoConfig.from_pretrained(model_name_or_path)
        config = whole.get_text_config()
        name = core_attn_implementation
        if name not in ALL_ATTENTION_FUNCTIONS or not (name == "sdpa" or "flash" in name):
            raise ValueError(f"Ulysses works with sdpa and flash attention, not {name!r}")
        if hasattr(model_name_or_path, "config") and config._attn_implementation != name:
            raise ValueError(f"the model uses the attention {config._attn_implementation!r}, not {name!r}")
        check_config(config)
        init_distributed()
        model = neighbours(tensor_parallel_size, "tensor_parallel_size") if tensor_parallel_size != 1 else None
        grid = dataclasses.replace(Grid.splitting(model, sequence_parallel_size), attention=name)
        row = grid.get_sequence_parallel_group()
        heads = config.num_attention_heads
        before = ALL_ATTENTION_FUNCTIONS[name]
        core = getattr(before, "ulysses_core", before)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        # Every share is checked on every rank, since a rank that failed alone would leave the others waiting.
        for queries, keys in zip(*divide_heads(heads, kv_heads, tensor_parallel_size), strict=True):
            divide_heads(width([queries]), width([keys]), sequence_parallel_size)
        layers = config.num_hidden_layers
        ulysses = cls(core, micro_batch_size, heads, 0, kv_heads, layers, row, disable_in_eval=disable_in_eval)
        parts = (getattr(whole, key, None) for key in getattr(whole, "sub_configs", ()))
        towers = {part.model_type for part in parts if part is not None} - {config.model_type}

        @functools.wraps(core)
        def route(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            """A vision tower's attention bypasses Ulysses, because every rank gives it whole images."""
            kind = getattr(getattr(module, "config", config), "model_type", None)
            return (core if kind in towers else ulysses)(module, *args, **kwargs)

        vars(route)["ulysses_core"] = core
        ALL_ATTENTION_FUNCTIONS[name] = without_dynamo(route)
        groups._remember(grid, grid)
        return grid
