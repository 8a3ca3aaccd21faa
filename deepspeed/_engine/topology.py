"""Which process grid an engine works on: the client's `mpu`, or the one that the config describes."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from deepspeed._comm.grid import Grid, neighbours
from deepspeed._config.tensor_parallel import TensorParallelConfig
from deepspeed._config.training import DeepSpeedConfigError, ParsedConfig


def choose_grid(config: ParsedConfig, tensor: TensorParallelConfig, mpu: Any, mesh: Sequence[int] | None) -> Grid:
    """Collective. `mesh` gives the data- and the sequence-parallel size, in place of the config."""
    if mesh is not None and not (isinstance(mesh, Sequence) and len(mesh) == 2):
        raise ValueError(f"mesh_param must be (data-parallel size, sequence-parallel size), not {mesh!r}")
    data, sequence = mesh or (config.data_parallel_size, config.sequence_parallel_size)
    grid = Grid.of(mpu)
    model = tensor.autotp_size
    if model > 1 and grid.sequence and not grid.model:
        raise DeepSpeedConfigError(
            f"tensor_parallel.autotp_size is {model}, but the groups of sequence parallelism were made without it. "
            f"Pass tensor_parallel_size={model} to register_with_transformers, or give an mpu that has both groups"
        )
    if grid.attention and grid.model and model < 2:
        raise DeepSpeedConfigError("Ulysses was registered with tensor_parallel_size, but autotp_size is not set")
    if tensor.tp.tp_group and model < 2 and tensor.tp.tp_group.size() > 1:
        raise DeepSpeedConfigError("tensor_parallel.tp.tp_group is given, but autotp_size is not; set it to its size")
    if mpu is None and max(model, sequence) > 1:
        row = (tensor.tp.tp_group or neighbours(model, "tensor_parallel.autotp_size")) if model > 1 else None
        grid = Grid.splitting(row, sequence)
    for key, asked, found in (
        ("tensor_parallel.autotp_size", model if model > 1 else None, grid.get_tensor_model_parallel_world_size()),
        ("sequence_parallel_size", sequence if sequence > 1 else None, grid.get_sequence_parallel_world_size()),
        ("pipeline.stages", config.pipeline.stages, grid.pipe.size() if grid.pipe else 1),
        ("data_parallel_size", data, grid.get_data_parallel_world_size()),
    ):
        if asked and asked != found:
            if key == "pipeline.stages" and not grid.pipe:
                raise DeepSpeedConfigError(f"{key} is {asked}, but the model is not a PipelineModule")
            source = "the given groups" if mpu or tensor.tp.tp_group else "the other sizes"
            raise DeepSpeedConfigError(
                f"{key} is {asked}, but {dist.get_world_size()} ranks and {source} make it {found}"
            )
    return grid


def check_attention(model: nn.Module, grid: Grid) -> None:
    """Refuse a model that bypasses the attention around which Ulysses was registered.

    Each rank would silently attend to its own tokens only.
    """
    if grid.attention:
        configs = (vars(module).get("config") for module in model.modules())
        used = {getattr(config, "_attn_implementation", None) for config in configs} - {None}
        if used and grid.attention not in used:
            raise ValueError(f"Ulysses was registered for the attention {grid.attention!r}, but the model uses {used}")
