"""The config of `init_inference`. The model's own code always runs, so keys that choose kernels are hints."""

import os
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, model_validator

from deepspeed._paths import pickled_as
from deepspeed._utils.dtypes import find_dtype

from .base import Count, DeepSpeedConfigError, Dtype, Positive, Section, hint, idle, refused, works
from .tensor_parallel import PartitionConfig
from .validation import validate_into


def _not_quantized(value: Any) -> Any:
    if find_dtype(value) is torch.int8:
        raise ValueError("int8 asks for quantization, which is not supported; use fp16 or bf16")
    return value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _switch(value: Any) -> Any:
    return {"enabled": value} if isinstance(value, bool) else value


@pickled_as("deepspeed.inference.config")
class DeepSpeedTPConfig(Section):
    """The inference config's `tensor_parallel` section."""

    enabled: bool = works(True, "If false, the model stays whole.")
    tp_size: Positive = works(1, "Split the model among this many consecutive ranks.")
    mpu: Any = works(None, "Split among this object's model-parallel group.")
    tp_group: Any = works(None, "Split among the ranks of this process group.")
    partition_config: PartitionConfig = works(PartitionConfig, "Which layers to split, as in training.")
    tp_grain_size: Count = hint(64)


@pickled_as("deepspeed.inference.config")
class DeepSpeedMoEConfig(Section):
    """The inference config's `moe` section. Expert parallelism is refused in inference."""

    ep_size: Positive = refused(1, "Expert parallelism.")
    enabled: bool = idle(True)
    moe_experts: list = idle([1], "", "num_experts")
    type: str = idle("standard")
    ep_mp_group: Any = idle(None)
    ep_group: Any = idle(None, "", "expert_group")


@pickled_as("deepspeed.inference.config")
class BaseQuantConfig(Section):
    """The keys that the inference config's `quant` section has for each kind of tensor. They have no effect."""

    enabled: bool = idle(True)
    num_bits: Count = idle(8)
    q_type: str = idle("symmetric")
    q_groups: Count = idle(1)


@pickled_as("deepspeed.inference.config")
class WeightQuantConfig(BaseQuantConfig):
    """The inference config's `quant.weight` section. The keys that would quantize are refused."""

    quantized_initialization: dict = refused({}, "Quantization.")
    post_init_quant: dict = refused({}, "Quantization.")


@pickled_as("deepspeed.inference.config")
class QKVQuantConfig(Section):
    """The inference config's `quant.qkv` section. It has no effect."""

    enabled: bool = idle(True)


@pickled_as("deepspeed.inference.config")
class QuantizationConfig(Section):
    """`enabled` is true by default, and means nothing until the dtype is int8."""

    enabled: bool = idle(True)
    activation: BaseQuantConfig = idle(BaseQuantConfig)
    weight: WeightQuantConfig = idle(WeightQuantConfig)
    qkv: QKVQuantConfig = idle(QKVQuantConfig)


@pickled_as("deepspeed.inference.config")
class InferenceCheckpointConfig(Section):
    """The inference config's `checkpoint_config` section. Its keys are refused."""

    checkpoint_dir: str | None = refused(None, "This spelling; use `checkpoint`.")
    base_dir: str | None = refused(None, "This spelling; use `base_dir` at the top level.")
    save_mp_checkpoint_path: str | None = refused(None, "Saving split weights; whole ones load at any size.")


@pickled_as("deepspeed.inference.config")
class DeepSpeedInferenceConfig(Section):
    """The settings of `init_inference`. Bad ones raise `DeepSpeedConfigError`, which lists them all.

    Args:
        **values: The keys, which docs/inference.md describes.
    """

    dtype: Annotated[Dtype, BeforeValidator(_not_quantized)] = works(torch.float16, "None keeps the model's own.")
    tensor_parallel: DeepSpeedTPConfig = works(DeepSpeedTPConfig, "", "tp")
    mp_size: Positive = works(1, "The older name of `tensor_parallel.tp_size`.")
    mpu: Any = works(None, "The older name of `tensor_parallel.mpu`.")
    injection_policy: dict | None = works(None, "For each class of block, its row layers.", "injection_dict")
    checkpoint: Annotated[str | dict | None, BeforeValidator(_path)] = works(None, "Weights to load.")
    base_dir: Annotated[str, BeforeValidator(_path)] = works("", "Where the files that `checkpoint` lists are.")
    keep_module_on_host: bool = works(False, "Leave it to the caller to move the model to the device.")

    replace_with_kernel_inject: bool = hint(False, "", "kernel_inject")
    enable_cuda_graph: bool = hint(False)
    use_triton: bool = hint(False)
    triton_autotune: bool = hint(False)
    triangular_masking: bool = hint(True, "", "tm")
    return_tuple: bool = hint(True)
    set_empty_params: bool = hint(False)
    transposed_mode: bool = hint(False)
    replace_method: str | None = hint("auto")
    config: Any = hint(None, "", "args")
    max_out_tokens: Count = hint(1024, "The model's cache grows as it needs to.", "max_tokens")
    min_out_tokens: Count = hint(1, "", "min_tokens")
    zero: dict = hint({}, "For sharded or offloaded weights, use `initialize` at stage 3.")

    quant: QuantizationConfig = idle(QuantizationConfig)
    moe: Annotated[DeepSpeedMoEConfig, BeforeValidator(_switch)] = idle(DeepSpeedMoEConfig)
    ep_size: Positive = refused(1, "Expert parallelism.")
    ep_group: Any = idle(None, "", "expert_group")
    ep_mp_group: Any = idle(None, "", "expert_mp_group")
    moe_experts: list = idle([1])
    moe_type: str = idle("standard")
    checkpoint_config: InferenceCheckpointConfig = idle(InferenceCheckpointConfig, "", "ckpt_config")
    save_mp_checkpoint_path: str | None = refused(None, "Saving split weights; whole ones load at any size.")
    training_mp_size: Positive = refused(1, "Merging a checkpoint that Megatron has split.")
    injection_policy_tuple: Any = refused(None, "Layer names without their class; use `injection_policy`.", on=bool)

    def __init__(self, **values: Any) -> None:
        if problems := validate_into(self, values):
            raise DeepSpeedConfigError("\n  ".join(["Bad DeepSpeed inference config:", *problems]))

    @model_validator(mode="after")
    def _older_names(self) -> "DeepSpeedInferenceConfig":
        section = self.tensor_parallel
        sizes = {self.mp_size, section.tp_size, section.partition_config.tp_size or 1} - {1}
        if len(sizes) > 1:
            raise ValueError(f"mp_size and tp_size give different sizes, {sorted(sizes)}; keep one")
        if self.mpu and section.mpu and self.mpu is not section.mpu:
            raise ValueError("mpu and tensor_parallel.mpu differ; keep one")
        section.tp_size = max(sizes, default=1)
        section.mpu = section.mpu or self.mpu
        return self


def default_inference_config() -> dict[str, Any]:
    """Every key of the inference config with its default, as a dict."""
    return DeepSpeedInferenceConfig().model_dump() | {"dtype": str(torch.float16)}
