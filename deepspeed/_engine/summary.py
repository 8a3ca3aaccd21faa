"""The one message that `initialize` logs."""

import torch

from deepspeed._comm.grid import Grid
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._sharding import Sharding, autocast_dtype, numel_of


def _amount(value: float, base: int, units: tuple[str, ...]) -> str:
    power = next((p for p in reversed(range(len(units))) if value >= base**p), 0)
    return f"{value / base**power:.{1 if power else 0}f}{units[power]}"


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def describe(sharding: Sharding, config: DeepSpeedConfig, grid: Grid, device: torch.device) -> str:
    params = list(sharding.model.module.parameters())
    precision = "/".join(sorted({_name(param.dtype) for param in params if param.is_floating_point()}))
    if config.torch_autocast.enabled:
        precision += f" with autocast to {_name(autocast_dtype(config))}"
    count = _amount(sum(map(numel_of, params)), 1000, ("", "K", "M", "B"))
    ranks = grid.data.size()
    text = f"ZeRO stage {sharding.stage}, {count} parameters in {precision}, {ranks} x {device.type}"
    sizes = {
        "tensor": config.tensor_parallel.autotp_size,
        "sequence": grid.get_sequence_parallel_world_size(),
        "pipe": grid.pipe.size() if grid.pipe else 1,
    }
    for kind, size in sizes.items():
        if size > 1:
            text += f" x {size} {kind}-parallel"
    if sharding.updater is None:
        return f"{text}; no optimizer"
    weights, gradients, masters = (_amount(size, 1024, (" B", " KiB", " MiB", " GiB")) for size in sharding.nbytes())
    return (
        f"{text}; batch {config.train_batch_size} = {config.train_micro_batch_size_per_gpu} x "
        f"{config.gradient_accumulation_steps} micro-batches x {ranks} ranks; "
        f"clipping {config.gradient_clipping or 'off'}; {type(sharding.updater.optimizer).__name__}"
        f"{' on the host' if sharding.optimizer_offload else ''}; memory per rank: weights {weights}, "
        f"gradients {gradients}, {masters} for {'masters' if any(config.lean_keys) else 'each fp32 optimizer state'}"
    )
