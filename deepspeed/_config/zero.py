"""The zero_optimization section."""

import enum
import sys
from typing import Annotated, Any

from pydantic import Field, model_validator

from deepspeed._paths import pickled_as

from .base import Count, Integer, Names, Section, Size, hint, speedup, works
from .offload import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig

ZERO_OPTIMIZATION = "zero_optimization"


@pickled_as("deepspeed.runtime.zero.config")
class ZeroStageEnum(enum.IntEnum):
    """Each stage is named after what it shards in addition to the stage before."""

    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3
    max_stage = 3


def _expert_blocks() -> list[str]:
    models = {"mixtral": "Mixtral", "qwen2_moe": "Qwen2Moe", "qwen3_moe": "Qwen3Moe"}
    return [f"transformers.models.{name}.modeling_{name}.{title}SparseMoeBlock" for name, title in models.items()]


@pickled_as("deepspeed.runtime.zero.config")
class DeepSpeedZeroLeafModuleConfig(Section):
    """The config's `zero_optimization.leaf_module` section: modules that stage 3 gathers at once."""

    classes: Names = works(_expert_blocks, "By class name, bare or with its module.")
    names: Names = works(list, "By full name in `named_modules()`.")
    name_suffixes: Names = works(list, "By the end of that name.")


@pickled_as("deepspeed.runtime.zero.config")
class DeepSpeedZeroConfig(Section):
    """The config's `zero_optimization` section."""

    stage: Annotated[Integer, Field(ge=0, le=3)] = works(
        0, "What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 parameters too."
    )
    reduce_bucket_size: Annotated[Size, Field(gt=0)] = works(500_000_000, "Most elements reduced in one collective.")
    allgather_bucket_size: Size = works(500_000_000, "Most elements gathered in one collective at stages 1 and 2.")
    prefetch_bucket_size: Size = works(
        50_000_000,
        "Elements gathered ahead of their use at stage 3. The next block always is, unless this is 0.",
        "stage3_prefetch_bucket_size",
    )
    param_persistence_threshold: Size = works(
        100_000, "Parameters up to this size stay whole at stage 3.", "stage3_param_persistence_threshold"
    )
    model_persistence_threshold: Size = works(
        sys.maxsize, "Most elements that stay whole in that way.", "stage3_model_persistence_threshold"
    )
    max_live_parameters: Size = works(
        1_000_000_000,
        "Most elements kept gathered. The block in use and the next one are, whatever their size.",
        "stage3_max_live_parameters",
    )
    max_reuse_distance: Size = works(
        1_000_000_000,
        "A parameter stays gathered if it is needed again within this many elements.",
        "stage3_max_reuse_distance",
    )
    max_block_parameters: Size | None = works(
        None,
        "A repeated layer above this size is gathered in parts. By default, one above a sixteenth of the device's "
        "memory is. Upstream has no such key.",
        "stage3_max_block_parameters",
    )
    gather_16bit_weights_on_model_save: bool = works(
        False,
        "Let `save_16bit_model` gather the weights at stage 3.",
        "stage3_gather_16bit_weights_on_model_save",
        "stage3_gather_fp16_weights_on_model_save",
    )
    zero_hpz_partition_size: Count = works(
        1, "At stage 3, keep a second copy sharded among this many consecutive ranks, from which backward gathers."
    )
    shard_size: Annotated[Integer, Field(ge=-1)] = works(
        -1,
        "Shard within each run of this many consecutive ranks, and replicate across the runs. With -1 or 0, or with "
        "no more ranks than this, all ranks shard.",
        "mics_shard_size",
    )
    zero_quantized_weights: bool = works(False, "Stage 3's forward and backward gather the weights in 8 bits.")
    zero_quantized_nontrainable_weights: bool = works(False, "The same, for frozen weights only.")
    zero_quantized_gradients: bool = works(False, "From stage 1 on, gradients cross the slowest link in 6 bits.")
    leaf_module: DeepSpeedZeroLeafModuleConfig = works(
        DeepSpeedZeroLeafModuleConfig, "Modules that stage 3 gathers whole, with everything below them."
    )
    offload_optimizer: DeepSpeedZeroOffloadOptimizerConfig | None = works(
        None, "Keep the optimizer's state on the host or on NVMe, and run its update on the host."
    )
    offload_param: DeepSpeedZeroOffloadParamConfig | None = works(
        None, "Keep stage 3's parameter shards on the host or on NVMe."
    )
    sub_group_size: Size = works(
        1_000_000_000,
        "Most elements that an offloaded update takes at a time, if below the built-in size; 0 sets no limit.",
    )
    overlap_comm: bool | None = works(
        None,
        "Unless this is false, stages 1 and 2 gather the updated weights during the next forward. Reductions, and "
        "stage 3's gathers, always overlap computation.",
    )
    cpu_offload: bool | None = works(None, 'Older form of `offload_optimizer` with device "cpu".')
    cpu_offload_param: bool | None = works(None, 'Older form of `offload_param` with device "cpu".')
    cpu_offload_use_pin_memory: bool | None = works(None, "`pin_memory` for those two older forms.")

    contiguous_gradients: bool = hint(True, "Gradients are always reduced in flat buffers.")
    compute_grad_norm: bool = hint(True, "The norm is always available.")
    ignore_unused_parameters: bool = hint(True, "A parameter without a gradient is never an error.")
    elastic_checkpoint: bool = hint(False, "Every checkpoint loads at any world size.")
    load_from_fp32_weights: bool = hint(True)
    reduce_scatter: bool = hint(True)
    use_multi_rank_bucket_allreduce: bool = hint(True)
    allgather_partitions: bool = hint(True)
    retain_gpu_grad_partition_until_step: bool = hint(False)
    module_granularity_threshold: Size = hint(0, "", "stage3_module_granularity_threshold")
    use_all_reduce_for_fetch_params: bool = hint(False, "", "stage3_use_all_reduce_for_fetch_params")
    allgather_sequential: bool = hint(False, "", "stage3_allgather_sequential")
    legacy_stage1: bool = hint(False)
    round_robin_gradients: bool = hint(False)
    parameter_alignment: bool = hint(False)
    memory_efficient_linear: bool = hint(True)
    pipeline_loading_checkpoint: bool = hint(False)
    override_module_apply: bool = hint(True)
    log_trace_cache_warnings: bool = hint(False)
    enable_sanity_checks: bool = hint(False)
    save_muon_momentum_buffer_in_memory: bool = hint(False)
    mics_hierarchical_params_gather: bool = hint(False)

    zeropp_loco_param: dict[str, Any] | None = speedup(None, "LoCo error feedback, which upstream has retired too.")
    zenflow: dict[str, Any] | None = speedup(None, "ZenFlow's selective updates.")
    reflow: dict[str, Any] | None = speedup(None, "Reflow's overlap of the offloaded update.")

    @property
    def mics_shard_size(self) -> int:
        """The older name of `shard_size`."""
        return self.shard_size

    @model_validator(mode="after")
    def _normalize_offload(self) -> "DeepSpeedZeroConfig":
        """Translate the older keys, and set an offload section to None if it offloads nothing."""
        pin = self.cpu_offload_use_pin_memory is not False
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            section = getattr(self, new)
            kind = self.subsection(new)
            if getattr(self, old) and kind:
                if section and section.device != "cpu":
                    raise ValueError(f"{old} is true, but {new}.device is {section.device!r}; keep one")
                section = section or kind.model_validate({"device": "cpu", "pin_memory": pin})
            setattr(self, new, section if section and section.device != "none" else None)
        return self
