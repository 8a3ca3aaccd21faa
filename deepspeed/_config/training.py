"""The typed config: its top-level keys, its checks and the batch-size arithmetic."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
import torch.distributed as dist
from pydantic import BeforeValidator, model_validator

from deepspeed._paths import pickled_as
from deepspeed._utils.logging import set_log_level_from_string, warn_once

from . import sections, tools
from .absent import Block, is_enabled
from .base import (
    Amount,
    Count,
    DeepSpeedConfigError,
    Dtype,
    Interval,
    Positive,
    Real,
    Size,
    hint,
    lower,
    refused,
    speedup,
    works,
)
from .expert_parallel import ExpertParallelConfig
from .files import read_config
from .hybrid import HybridEngineConfig
from .pipeline import PipelineConfig
from .spelling import meant
from .tensor_parallel import TensorParallelConfig
from .validation import MOST_EXPLAINED, unknown_key, validate_into
from .views import ConfigViews
from .zero import DeepSpeedZeroConfig

# No client has this many settings of its own. Such a file is something else, a vocabulary for instance.
_MOST_FOREIGN_KEYS = 1000

ADAGRAD_OPTIMIZER = "adagrad"
ADAM_OPTIMIZER = "adam"
ADAMW_OPTIMIZER = "adamw"
LAMB_OPTIMIZER = "lamb"
LION_OPTIMIZER = "lion"
MUADAM_OPTIMIZER = "muadam"
MUADAMW_OPTIMIZER = "muadamw"
MUON_OPTIMIZER = "muon"
MUSGD_OPTIMIZER = "musgd"
DEEPSPEED_OPTIMIZERS = [
    ADAGRAD_OPTIMIZER,
    ADAM_OPTIMIZER,
    ADAMW_OPTIMIZER,
    LAMB_OPTIMIZER,
    MUADAM_OPTIMIZER,
    MUADAMW_OPTIMIZER,
    MUSGD_OPTIMIZER,
    LION_OPTIMIZER,
    MUON_OPTIMIZER,
]
TORCH_ADAM_PARAM = "torch_adam"
ADAM_W_MODE = "adam_w_mode"
ADAM_W_MODE_DEFAULT = True

LogLevel = Annotated[Literal["debug", "info", "warning", "error", "critical"] | None, BeforeValidator(lower)]


def _retired(feature: str, remedy: str = "") -> Any:
    return refused(None, f"{feature}, which upstream has retired too{remedy}.", on=is_enabled)


class ParsedConfig(ConfigViews):
    """Every key under its JSON name, checked and typed. Made by `parse_config`."""

    train_batch_size: Positive | None = works(None, "Samples in one update, over all ranks.")
    train_micro_batch_size_per_gpu: Positive | None = works(None, "Samples in one forward pass on one rank.")
    gradient_accumulation_steps: Positive | None = works(None, "Micro-batches in one update.")
    gradient_clipping: Real = works(1.0, "Largest global gradient norm; 0 switches clipping off.")
    communication_data_type: Dtype = works(None, 'The dtype in which gradients are reduced: "fp32", "fp16" or "bf16".')
    steps_per_print: Interval = works(None, "Log progress every so many updates; 0 and infinity mean never.")
    log_level: LogLevel = works(None, 'The level of the package\'s logger, from "debug" to "critical".')
    dataloader_drop_last: bool = works(False, "The engine's data loader drops a last, short batch.")
    zero_allow_untested_optimizer: bool = works(False, "Accept an optimizer about which a trial says nothing.")

    optimizer: sections.OptimizerConfig | None = works(None, "The optimizer, unless `initialize` is given one.")
    scheduler: sections.SchedulerConfig | None = works(None, "The LR schedule, unless `initialize` is given one.")
    fp16: sections.FP16Config = works(sections.FP16Config, "")
    bf16: sections.BF16Config = works(sections.BF16Config, "", "bfloat16")
    torch_autocast: sections.TorchAutocastConfig = works(sections.TorchAutocastConfig, "")
    data_types: sections.DataTypesConfig = works(sections.DataTypesConfig, "")
    zero_optimization: DeepSpeedZeroConfig = works(DeepSpeedZeroConfig, "Sizes count elements. `true` means stage 1.")
    tensor_parallel: TensorParallelConfig = works(TensorParallelConfig, "See [parallelism](parallelism.md).")
    sequence_parallel_size: Count = works(1, "Ranks that share each sequence. Their gradients are summed.")
    seq_parallel_communication_data_type: Dtype = works(
        torch.float32, "Under sequence parallelism, the default of `communication_data_type`."
    )
    data_parallel_size: Count | None = works(None, "Checked against the number of ranks and the other sizes.")
    checkpoint: sections.CheckpointConfig = works(sections.CheckpointConfig, "")
    activation_checkpointing: sections.ActivationCheckpointingConfig = works(
        sections.ActivationCheckpointingConfig, "Read by `deepspeed.checkpointing.configure(deepspeed_config=...)`."
    )
    aio: sections.AioConfig = works(sections.AioConfig, "Disk I/O of NVMe offload.")
    compile: sections.CompileConfig = works(sections.CompileConfig, "")

    zero_force_ds_cpu_optimizer: bool = hint(True, "Offload works with the client's own optimizer too.")
    prescale_gradients: bool = hint(False)
    gradient_predivide_factor: Amount = hint(1.0)
    sparse_gradients: bool = hint(False)
    disable_allgather: bool = hint(False)
    allgather_size: Size = hint(500_000_000)
    disable_python_gc: bool = hint(False)
    graph_harvesting: bool = hint(False)
    vocabulary_size: Count | None = hint(None)
    timers: sections.TimersConfig = hint(sections.TimersConfig)

    wall_clock_breakdown: bool = works(
        False, "After each update, print where the time went and the peak memory, with [advice](slow.md)."
    )
    memory_breakdown: bool = works(False, "After each update, print the memory in use after each of those.")
    dump_state: bool = works(False, "At start-up, print the value of every key that has an effect.")

    managed_gradient_accumulation: bool = works(
        True, "If false, every `step()` updates, after as many backward passes as the program has run."
    )
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], BeforeValidator(lower)] = works(
        "mean", 'How the data-parallel ranks\' gradients are joined: "mean" or "sum".'
    )
    deterministic_mode: bool = refused(False, "Deterministic kernels; call `torch.use_deterministic_algorithms`.")
    use_data_before_expert_parallelism: bool = works(
        False, "Neighbouring ranks hold the same [experts](experts.md), and not different ones."
    )
    pipeline: PipelineConfig = works(PipelineConfig, "For a `PipelineModule`; see [pipeline](pipeline.md).")
    hybrid_engine: HybridEngineConfig = works(HybridEngineConfig, "See [inference](inference.md).")
    tensorboard: tools.TensorBoardConfig = works(tools.TensorBoardConfig, "")
    csv_monitor: tools.CSVConfig = works(tools.CSVConfig, "")
    wandb: tools.WandbConfig = works(tools.WandbConfig, "")
    comet: tools.CometConfig = works(tools.CometConfig, "")
    flops_profiler: tools.FlopsProfilerConfig = works(tools.FlopsProfilerConfig, "")
    comms_logger: tools.CommsLoggerConfig = works(tools.CommsLoggerConfig, "")
    expert_parallel: ExpertParallelConfig = works(ExpertParallelConfig, "See [experts](experts.md).")
    data_efficiency: Block = refused(None, "Curriculum learning and token dropping.", on=is_enabled)
    autotuning: Block = refused(None, "The autotuner.", on=is_enabled)
    quantization: Block = refused(None, "Quantized matrix products.", on=is_enabled)
    weight_quantization: Block = refused(None, "Quantized weights for inference.", on=bool)
    datastates_ckpt: Block = speedup(
        None, "DataStates; see `checkpoint.async_save`.", on=lambda block: block not in (None, False)
    )
    sparse_attention: Block = refused(None, "Sparse attention, which upstream has retired too.", on=bool)
    amp: Block = _retired("Apex mixed precision", "; use `fp16`, `bf16` or `torch_autocast`")
    nebula: Block = _retired("Nebula", "; see `checkpoint.async_save`")
    elasticity: Block = _retired("Elastic batch sizes")
    curriculum_learning: Block = _retired("The older curriculum learning")
    compression_training: Block = _retired("Compression")
    quantize_training: Block = _retired("Quantization during training")
    eigenvalue: Block = _retired("Quantization by eigenvalue")
    progressive_layer_drop: Block = _retired("Layer dropping")

    _zero_enabled: bool | None = None

    @model_validator(mode="after")
    def _check_and_normalize(self) -> "ParsedConfig":
        if self.fp16.enabled and self.bf16.enabled:
            raise ValueError("fp16.enabled and bf16.enabled are both true; choose one")
        actual = self.dtype or torch.float32
        stated = self.data_types.param_dtype
        if stated not in (None, actual):
            raise ValueError(f"data_types.param_dtype is {stated}, but fp16.enabled and bf16.enabled give {actual}")
        if not self.zero_optimization.stage and (lean := list(filter(None, self.lean_keys))):
            raise ValueError(f"{lean[0]} needs zero_optimization.stage 1, 2 or 3, on a single device too")
        if self.gradient_clipping < 0:
            warn_once(f"gradient_clipping is negative ({self.gradient_clipping}), so gradients are not clipped")
        if not 0 < self.gradient_clipping < math.inf:
            self.gradient_clipping = 0.0
        if self.optimizer and not self.optimizer.type:
            self.optimizer = None
        if self.scheduler and not self.scheduler.type:
            self.scheduler = None
        return self

    @property
    def raw(self) -> dict[str, Any]:
        """The client's own dict, or the contents of its file."""
        return self._raw

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype to which parameters are cast, or None if they keep their own."""
        if self.fp16.enabled:
            return torch.float16
        return torch.bfloat16 if self.bf16.enabled else None

    @property
    def lean_keys(self) -> tuple[str, str, str]:
        """The keys that ask for 16-bit masters, bf16 moments and 8-bit moments. Each is empty unless it is in force."""
        masters = bf16_moments = quantized_moments = ""
        if self.fp16.enabled and self.fp16.fp16_master_weights_and_grads:
            masters = "fp16.fp16_master_weights_and_grads"
        if self.bf16.enabled and self.bf16.bf16_master_weights_and_grads:
            masters = "bf16.bf16_master_weights_and_grads"
        if self.bf16.enabled and self.bf16.bf16_optimizer_states:
            bf16_moments = "bf16.bf16_optimizer_states"
        if self.data_types.quantized_optimizer_states:
            quantized_moments = "data_types.quantized_optimizer_states"
        return masters, bf16_moments, quantized_moments

    @property
    def zero_config(self) -> DeepSpeedZeroConfig:
        """The `zero_optimization` section."""
        return self.zero_optimization

    @property
    def optimizer_name(self) -> str | None:
        """The optimizer's `type` in lower case, or None if the config names no optimizer."""
        return self.optimizer.type.lower() if self.optimizer else None

    @property
    def optimizer_params(self) -> dict[str, Any] | None:
        """The optimizer's `params`, or None if the config names no optimizer."""
        return self.optimizer.params if self.optimizer else None

    @property
    def scheduler_name(self) -> str | None:
        """The scheduler's `type`, or None if the config names no scheduler."""
        return self.scheduler.type if self.scheduler else None

    @property
    def scheduler_params(self) -> dict[str, Any] | None:
        """The scheduler's `params`, or None if the config names no scheduler."""
        return self.scheduler.params if self.scheduler else None

    @property
    def monitor_config(self) -> tools.DeepSpeedMonitorConfig:
        """The sections of all four monitors."""
        return tools.DeepSpeedMonitorConfig.of(self)

    @property
    def zero_optimization_stage(self) -> int:
        """The ZeRO stage, from 0 to 3."""
        return self.zero_optimization.stage

    @property
    def zero_enabled(self) -> bool:
        """Whether the stage is above 0, unless the program has assigned another answer."""
        return self.zero_optimization.stage > 0 if self._zero_enabled is None else self._zero_enabled

    @zero_enabled.setter
    def zero_enabled(self, enabled: bool) -> None:  # Megatron-DeepSpeed clears it while it loads a checkpoint.
        self._zero_enabled = enabled

    def _load(self, config: Any) -> None:
        raw = config.raw if isinstance(config, ParsedConfig) else read_config(config)
        values, problems = _top_level(raw)
        problems += validate_into(self, values, advice="docs/config.md lists them all")
        if problems:
            source = f" in {config}" if isinstance(config, (str, os.PathLike)) and os.path.exists(config) else ""
            raise DeepSpeedConfigError("\n  ".join([f"Bad DeepSpeed config{source}:", *problems]))
        self._raw = raw


def _top_level(raw: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the known top-level keys, and a message for each key that looks like a typo.

    Clients keep settings of their own at the top level, so any other unknown key only draws a warning.
    """
    known = ParsedConfig.spellings()
    values = {key: value for key, value in raw.items() if key in known}
    problems = []
    foreign = []
    unknown = [key for key in raw if key not in known and "." not in str(key) and not str(key).startswith("_")]
    if len(unknown) > _MOST_FOREIGN_KEYS:
        first = ", ".join(f"{key!s:.80}" for key in unknown[:3])
        problems.append(f"{len(unknown):,} top-level keys are unknown ({first}, ...); is this a DeepSpeed config?")
        unknown = []
    for key in unknown:
        if len(problems) == MOST_EXPLAINED:
            problems.append("and perhaps more: the remaining top-level keys were not checked")
            break
        if meant(ParsedConfig, (key,), raw[key]):
            problems.append(unknown_key(ParsedConfig, (key,), raw[key]))
        else:
            foreign.append(str(key))
    if foreign:
        warn_once(f"These config keys are unknown and have no effect: {', '.join(foreign)}")
    if isinstance(zero := values.get("zero_optimization"), bool):
        values["zero_optimization"] = {"stage": int(zero)}
    # Accelerate adds a bf16 section without looking for the older name, and upstream then reads only that one.
    if "bf16" in values and values.pop("bfloat16", values["bf16"]) != values["bf16"]:
        warn_once("The config has both bf16 and bfloat16, and they differ; bf16 is used")
    return values, problems


def parse_config(config: Any) -> ParsedConfig:
    """Read and check a config that need not have batch sizes. An earlier result is returned as it is."""
    if type(config) is ParsedConfig:
        return config
    parsed = ParsedConfig.__new__(ParsedConfig)
    parsed._load(config)
    return parsed


@pickled_as("deepspeed.runtime.config")
class DeepSpeedConfig(ParsedConfig):
    """A checked config, with all three batch sizes worked out. Each key of docs/config.md is an attribute.

    Args:
        config: A dict, the path of a JSON or Hjson file, or such a file's contents in base64.
        mpu: The program's process groups, which give the data-parallel size.
        mesh_device: A device mesh that gives it otherwise.
        world_size: The data-parallel size itself. With none of the three, it follows from the whole job's ranks.
    """

    # These three are never None once the constructor has run.
    train_batch_size: Positive = works(None, "")
    train_micro_batch_size_per_gpu: Positive = works(None, "")
    gradient_accumulation_steps: Positive = works(None, "")

    _world_size: int = 1

    def __init__(self, config: Any, mpu: Any = None, mesh_device: Any = None, *, world_size: int | None = None) -> None:
        if type(config) is ParsedConfig:
            # The config has been checked already. Its sections are taken over, and are shared from here on.
            self.__setstate__(config.model_copy().__getstate__())
        else:
            self._load(config)
        ranks_per_batch = max(self.tensor_parallel.autotp_size, 1) * max(self.sequence_parallel_size, 1)
        self._world_size = world_size or _data_parallel_size(mpu, mesh_device, ranks_per_batch)
        # Without an mpu, clients count every rank of a tensor-parallel group, although those share one batch.
        self._resolve_batch_sizes(counts_all_ranks=mpu is None)
        if self.log_level:
            set_log_level_from_string(self.log_level)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: dict[str, Any]) -> dict[str, Any]:
        batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        return {key: value for key, value in values.items() if value is not None or key not in batch}

    @property
    def world_size(self) -> int:
        """The data-parallel size for which the batch sizes were worked out."""
        return self._world_size

    def _resolve_batch_sizes(self, counts_all_ranks: bool) -> None:
        total = self.train_batch_size
        micro = self.train_micro_batch_size_per_gpu
        steps = self.gradient_accumulation_steps
        world = self.world_size
        if not total and not micro:
            raise DeepSpeedConfigError(
                'The config needs a number for train_batch_size or train_micro_batch_size_per_gpu ("auto" is none)'
            )
        factors = {
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": steps,
            "the data-parallel world size": world,
        }
        relation = "is not equal to" if micro and steps else "is not a multiple of"
        copies = self.tensor_parallel.autotp_size
        if total and copies > 1:
            smallest = (micro or 1) * (steps or 1) * world * copies
            if micro and steps:
                # Nothing is derived from the total, so it may count either way.
                total = total // copies if total == smallest else total
            elif counts_all_ranks and total % smallest == 0:
                total //= copies
            elif counts_all_ranks:
                warn_once(
                    f"under tensor parallelism train_batch_size counts all ranks, but {total} is no multiple of "
                    f"{smallest}. It is taken to count data-parallel ranks only"
                )
        if not steps:
            steps = total // (micro * world) if total and micro else 1
        micro = micro or total // (steps * world)
        if total and total != micro * steps * world:
            product = " * ".join(f"{name} ({value})" for name, value in factors.items() if value)
            raise DeepSpeedConfigError(f"train_batch_size ({total}) {relation} {product}")
        self.train_batch_size = micro * steps * world
        self.train_micro_batch_size_per_gpu = micro
        self.gradient_accumulation_steps = steps


def _data_parallel_size(mpu: Any, mesh: Any, ranks_per_batch: int) -> int:
    if hasattr(mpu, "get_data_parallel_world_size"):
        return mpu.get_data_parallel_world_size()
    if mpu is None and mesh is not None:
        return mesh["data_parallel"].size()
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if mpu is None:
        return max(world // ranks_per_batch, 1)
    return world // mpu.get_sequence_parallel_world_size()
