"""The config's smaller sections. ZeRO's are in zero.py, and those of absent features in absent.py."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, model_validator

from .base import (
    Amount,
    Arguments,
    Count,
    Dtype,
    Integer,
    Names,
    Section,
    Size,
    hint,
    idle,
    lower,
    refused,
    speedup,
    works,
)

ClassName = Annotated[str, BeforeValidator(lambda name: name.strip() if isinstance(name, str) else name or "")]


class _Recipe(Section):
    """Names a class, and the arguments with which to build it."""

    type: ClassName = works("", "The class, by name.")
    params: Arguments = works(dict, "Its keyword arguments.")

    @model_validator(mode="after")
    def _has_type(self) -> "_Recipe":
        if self.params and not self.type:
            raise ValueError("has params but no type")
        return self


class OptimizerConfig(_Recipe):
    type: ClassName = works("", "The optimizer's name, such as `AdamW`.")
    legacy_fusion: bool = hint(False)


class SchedulerConfig(_Recipe):
    type: ClassName = works("", "One of the five schedules, or a class of `torch.optim.lr_scheduler`.")


class FP16Config(Section):
    enabled: bool = works(False, "Train in fp16, with fp32 master weights and loss scaling.")
    auto_cast: bool = works(False, "Cast the floating-point inputs of `forward` to fp16.")
    loss_scale: Amount = works(0.0, "A fixed loss scale; 0 makes it dynamic.")
    initial_scale_power: Annotated[Integer, Field(ge=-126, le=127)] = works(
        16, "The dynamic scale starts at 2 to this power."
    )
    loss_scale_window: Count = works(1000, "Updates without overflow after which the scale doubles.")
    hysteresis: Count = works(2, "Overflows that it takes to halve the scale.")
    consecutive_hysteresis: bool = works(False, "Count only overflows in a row.")
    min_loss_scale: Amount = works(1.0, "The dynamic scale's floor.")
    fp16_master_weights_and_grads: bool = works(False, "Keep no fp32 masters: round the weights stochastically.")

    @model_validator(mode="after")
    def _has_window(self) -> "FP16Config":
        if self.enabled and not self.loss_scale and not self.loss_scale_window:
            raise ValueError("loss_scale_window must be above 0 for dynamic loss scaling")
        return self


class BF16Config(Section):
    enabled: bool = works(False, "Train in bf16, with fp32 master weights.")
    check_grad_overflow: bool = hint(True, "An update with non-finite gradients is always skipped.")
    immediate_grad_update: bool = hint(False)
    bf16_master_weights_and_grads: bool = works(False, "Keep no fp32 masters: round the weights stochastically.")
    bf16_optimizer_states: bool = works(False, "Keep the optimizer's moments in bf16, rounded stochastically.")


class TorchAutocastConfig(Section):
    enabled: bool = works(False, "Run `forward` under `torch.autocast`.")
    dtype: Dtype = works(None, '"bf16" or "fp16"; by default torch\'s choice for the device.')
    lower_precision_safe_modules: list[str] | None = hint(None, "`communication_data_type` holds for all modules.")

    @model_validator(mode="after")
    def _is_16_bit(self) -> "TorchAutocastConfig":
        if self.enabled and self.dtype is torch.float32:
            raise ValueError('dtype must be "bf16" or "fp16"')
        return self


class DataTypesConfig(Section):
    grad_accum_dtype: Dtype = works(None, "The dtype in which gradients add up over micro-batches.")
    param_dtype: Dtype = works(None, "Checked against `fp16.enabled` and `bf16.enabled`, which decide it.")
    quantized_optimizer_states: bool = works(
        False, "Keep the optimizer's moments in 8 bits, rounded stochastically. Upstream has no such key."
    )
    buffer_dtype: Dtype = works(None, "Cast floating-point buffers to this. By default they keep their own dtype.")
    keep_in_fp32_modules: Names | None = works(
        None,
        "Parameters and buffers with one of these patterns in their name stay in fp32 in a 16-bit model. By default, "
        'or with "auto", those that a transformers model names. `[]` keeps none.',
    )


class ParallelWriteConfig(Section):
    pipeline_stage: bool = hint(False)


class CheckpointConfig(Section):
    tag_validation: Annotated[Literal["warn", "ignore", "fail"], BeforeValidator(lower)] = works(
        "warn", 'What to do when ranks save under different tags: "warn", "ignore" or "fail".'
    )
    load_universal: bool = works(False, "Load a checkpoint in the universal format.")
    use_node_local_storage: bool = works(False, "Each node has a checkpoint folder of its own.")
    async_save: bool = works(False, "Write in the background while training goes on. Upstream has no such key.")
    model_states: bool = works(True, "Also write the `*model_states.pt` that scripts open. Upstream has no such key.")
    parallel_write: ParallelWriteConfig = hint(ParallelWriteConfig, "Every rank always writes its own part.")
    checkpoint_serialization: bool = refused(True, "Saving in torch's format from before 1.6.")
    writer: dict[str, Any] | None = speedup(None, "Choosing a writer; see `async_save`.")


class ActivationCheckpointingConfig(Section):
    cpu_checkpointing: bool = works(False, "Keep the inputs of checkpointed calls on the host.")
    profile: bool = works(False, "Print the time of each checkpointed call, and of its recomputation.")
    partition_activations: bool = works(False, "Each tensor-parallel rank keeps only its share of those inputs.")
    contiguous_memory_optimization: bool = hint(False)
    number_checkpoints: Count | None = hint(None)
    synchronize_checkpoint_boundary: bool = hint(False)


class CompileConfig(Section):
    disable: bool = hint(False, "The model is compiled only when `engine.compile()` is called.")
    backend: str = hint("inductor", "`engine.compile()` takes the backend as an argument.")
    deepcompile: bool = speedup(False, "DeepCompile; `engine.compile()` works without it.")
    passes: list[str] | None = refused(
        None, 'The pass "autosp", which splits sequences; use Ulysses.', on=lambda passes: "autosp" in (passes or ())
    )
    autoep_non_moe: bool = idle(False)
    free_activation: bool = idle(False)
    free_activation_threshold: Size = idle(10 << 20)
    offload_activation: bool = idle(False)
    offload_activation_pin_memory: bool = idle(True)
    offload_opt_states: bool = idle(False)
    offload_parameters: bool = idle(False)
    double_buffer: bool = idle(True)
    symmetric_memory: bool = idle(False)
    debug_log: bool = idle(False)
    sync_before_reduce: bool = idle(False)
    sync_after_reduce: bool = idle(False)
    sync_before_allgather: bool = idle(False)
    sync_after_allgather: bool = idle(False)
    keep_int_input_tensors: bool = idle(True)
    keep_all_input_tensors: bool = idle(False)


class AioConfig(Section):
    block_size: Size = works(1 << 20, "Bytes in one read or write, rounded up to whole pages.")
    queue_depth: Count = works(8, "Reads and writes in flight for each unit of `intra_op_parallelism`, up to 32.")
    intra_op_parallelism: Count = works(1, "Multiplies `queue_depth`.")
    thread_count: Count = works(1, "Older name of `intra_op_parallelism`; the larger counts.")
    single_submit: bool = hint(False)
    overlap_events: bool = hint(True)
    use_gds: bool = speedup(False, "GPUDirect Storage; data passes through host memory.")


class ThroughputTimerConfig(Section):
    enabled: bool = hint(True)
    synchronized: bool = hint(True)


class TimersConfig(Section):
    throughput: ThroughputTimerConfig = hint(ThroughputTimerConfig)
