"""`deepspeed.initialize`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from deepspeed._comm.collectives import init_distributed
from deepspeed._comm.startup import select_device
from deepspeed._config.training import DeepSpeedConfigError, parse_config
from deepspeed._parallel.pipeline.module import PipelineModule

from .dataloader import DeepSpeedDataLoader
from .engine import DeepSpeedEngine
from .hybrid_engine import DeepSpeedHybridEngine
from .pipeline_engine import PipelineEngine


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, DeepSpeedDataLoader | None, Any]:
    """Wrap a model for training, on every rank. Returns the engine, its optimizer, data loader and LR scheduler.

    Args:
        args: The script's parsed flags. Its `deepspeed_config` may stand for `config`.
        model: Any module. It is moved to this rank's device, and cast to the config's precision.
        optimizer: An instance, or a function of `model_parameters`. It overrides the config's.
        model_parameters: The parameters or groups for an optimizer that the config or such a function makes.
        training_data: A dataset, of which the returned loader gives each rank its share.
        lr_scheduler: An instance, or a function of the torch optimizer. The engine steps it after each update.
        distributed_port: The port at which the ranks meet, unless `MASTER_PORT` is set.
        mpu: The program's model-parallel process groups. ZeRO then works within its data-parallel group.
        dist_init_required: False makes it an error if the program has not started torch.distributed by itself.
        collate_fn: It joins samples of `training_data` into a batch.
        config: A dict or a path. docs/config.md lists its keys.
        mesh_param: The data- and the sequence-parallel size, in place of the config's.
        config_params: The older name of `config`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"deepspeed.initialize needs a torch.nn.Module as `model`, not {type(model).__name__}")
    from_args = args.get("deepspeed_config") if isinstance(args, Mapping) else getattr(args, "deepspeed_config", None)
    given = [source for source in (config, config_params, from_args) if source is not None]
    if not given:
        raise DeepSpeedConfigError("there is no config: pass `config` to initialize(), or use --deepspeed_config")
    if any(other != given[0] for other in given[1:]):
        raise DeepSpeedConfigError("give only one of `config`, `config_params` and `args.deepspeed_config`")
    if getattr(args, "device_rank", None) is not None:  # NCCL is about to connect from the current device.
        select_device(args.device_rank)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    parsed = parse_config(given[0])
    kind: Any = DeepSpeedHybridEngine if parsed.hybrid_engine.enabled else DeepSpeedEngine
    kind = PipelineEngine if isinstance(model, PipelineModule) else kind
    updating = {"optimizer": optimizer, "model_parameters": model_parameters, "lr_scheduler": lr_scheduler}
    data = {"training_data": training_data, "collate_fn": collate_fn}
    engine = kind(model=model, config=parsed, args=args, mpu=mpu, mesh_param=mesh_param, **updating, **data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
