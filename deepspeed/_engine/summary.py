"""The one message that `initialize` logs."""

from typing import TYPE_CHECKING

from deepspeed._sharding.model import numel

if TYPE_CHECKING:
    from .engine import DeepSpeedEngine


def _amount(value: float, base: int, units: tuple[str, ...]) -> str:
    power = next((p for p in reversed(range(len(units))) if value >= base**p), 0)
    return f"{value / base**power:.{1 if power else 0}f}{units[power]}"


def describe(engine: "DeepSpeedEngine") -> str:
    config, model, params = engine._config, engine.sharding, list(engine.module.parameters())
    precision = "/".join(sorted({str(p.dtype).removeprefix("torch.") for p in params if p.is_floating_point()}))
    if config.torch_autocast.enabled:
        precision += f" with autocast to {str(engine.torch_autocast_dtype()).removeprefix('torch.')}"
    count = _amount(sum(map(numel, params)), 1000, ("", "K", "M", "B"))
    text = f"ZeRO stage {model.stage}, {count} parameters in {precision}, {engine.dp_world_size} x {engine.device.type}"
    stages = engine.grid.pipe.size() if engine.grid.pipe else 1
    for size, kind in ((engine.autotp_size(), "tensor"), (engine.sequence_parallel_size, "sequence"), (stages, "pipe")):
        text += f" x {size} {kind}-parallel" if size > 1 else ""
    if engine.updater is None:
        return f"{text}; no optimizer"
    weights = sum((flat.shard if flat.whole is None else flat.whole).nbytes for flat in model.flats)
    weights += sum(param.nbytes for param in params if not hasattr(param, "_ds_slot"))
    gradients = sum((b.width if model.stage >= 2 else b.numel) * b.dtype.itemsize for b in model.reducer.buckets)
    masters = sum(master.nbytes for master in engine.updater.masters.values())
    weights_size, gradients_size, masters_size = (
        _amount(size, 1024, (" B", " KiB", " MiB", " GiB")) for size in (weights, gradients, masters)
    )
    return (
        f"{text}; batch {config.train_batch_size} = {config.train_micro_batch_size_per_gpu} x "
        f"{config.gradient_accumulation_steps} micro-batches x {engine.dp_world_size} ranks; "
        f"clipping {config.gradient_clipping or 'off'}; {type(engine.updater.optimizer).__name__}"
        f"{' on the host' if model.optimizer_offload else ''}; memory per rank: weights {weights_size}, "
        f"gradients {gradients_size}, {masters_size} for each fp32 optimizer state"
    )
