"""The tensor_parallel section."""

import re
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, BeforeValidator, model_validator

from deepspeed._paths import pickled_as

from .base import Count, Dtype, Integer, Names, Section, hint, lower, refused, speedup, works


def _compiles(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return patterns


Patterns = Annotated[Names, AfterValidator(_compiles)]
Kind = Annotated[Literal["column", "row", "skip"], BeforeValidator(lower)]
Preset = Annotated[Literal["llama", "qwen2", "mixtral", "phi3"] | None, BeforeValidator(lower)]


class LayerSpec(Section):
    patterns: Patterns = works(list, "Regular expressions for the start of a layer's name, or of its weight's.")
    partition_type: Kind = works("column", "Split the outputs, split the inputs, or leave the layer whole.")
    shape: list[Integer | list[Integer]] | None = works(None, "The parts of a fused weight.")
    partition_dim: Integer | None = works(None, "The entry of `shape` that is split.")
    model_types: Names = works(list, "Apply only to models whose `config.model_type` is one of these.")
    gather_output: bool = works(False, "A column layer returns its whole output.")
    grad_allreduce: bool = works(False, "Leave the layer whole. Its gradient is summed if it sees split activations.")


Specs = Annotated[list[LayerSpec], BeforeValidator(lambda given: [given] if isinstance(given, dict) else given)]


class PartitionConfig(Section):
    layer_specs: Specs = works(list, "Which layers to split, and how. The first match counts.")
    use_default_specs: bool = works(True, "Layers that no spec matches follow the model's own plan.")
    strict_mode: bool = works(False, "A linear layer that nothing matches is an error.")
    tp_size: Count | None = works(None, "The same as `autotp_size`.")
    embedding_partition_dim: Integer = hint(1, "A spec's `partition_type` decides.")
    lm_head_patterns: Names = hint(list, "The model is asked for its output layer.")


@pickled_as("deepspeed.runtime.tensor_parallel.config")
class TPConfig(Section):
    """The config's `tensor_parallel.tp` section, which says among which ranks the layers are split."""

    tp_size: Count = works(1, "The same as `autotp_size`.")
    mpu: Any = works(None, "Take the groups from this object.")
    tp_group: Any = works(None, "Split among the ranks of this process group.")
    tp_grain_size: Count = hint(1)


class TensorParallelConfig(Section):
    autotp_size: Count = works(0, "Split the model among this many consecutive ranks; 0 and 1 mean off.")
    partition_config: PartitionConfig = works(PartitionConfig, "")
    preset_model: Preset = works(None, "Go by that family's layer names, and not by the model's own plan.")
    vocab_parallel_lm_head: bool | None = works(None, "Split the output layer, and an embedding tied to it.")
    vocab_parallel_embedding: bool = works(False, "Split the input embedding, and an output layer tied to it.")
    tp: TPConfig = works(TPConfig, "", "tensor_parallel")
    dtype: Dtype = hint(torch.float16, "`fp16` and `bf16` decide the precision.")
    tp_overlap_comm: bool = speedup(False, "The overlap of a layer's collectives with its products.")
    vocab_parallel_ce_backend: str = hint("torch", "The logits are always gathered.")
    keep_module_on_host: bool = hint(False)
    injection_policy_tuple: Any = refused(None, "Inference's injection policies; use `partition_config`.", on=bool)
    replace_with_kernel_inject: bool = speedup(False, "Inference kernels.", "kernel_inject")

    @model_validator(mode="after")
    def _one_size(self) -> "TensorParallelConfig":
        sizes = {size for size in (self.autotp_size, self.tp.tp_size, self.partition_config.tp_size or 0) if size > 1}
        if len(sizes) > 1:
            raise ValueError(f"autotp_size and tp_size give different sizes, {sorted(sizes)}; keep one")
        self.autotp_size = max(sizes, default=self.autotp_size)
        return self
