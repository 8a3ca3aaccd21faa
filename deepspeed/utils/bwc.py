"""Asks an `mpu` for its groups, under whichever of Megatron's names it has for them."""

from typing import Any

_TENSOR = ("tensor_model", "slice", "model")
_PIPELINE = ("pipeline_model", "pipe")


def _ask(mpu: Any, axes: tuple[str, ...], what: str, without_mpu: Any) -> Any:
    if mpu is None:
        return without_mpu
    names = [f"get_{axis}_parallel_{what}" for axis in axes]
    for name in names:
        if hasattr(mpu, name):
            return getattr(mpu, name)()
    if axes is _PIPELINE and what == "world_size":
        return 1
    raise AttributeError(f"the mpu has none of {', '.join(names)}")


def bwc_tensor_model_parallel_rank(mpu: Any = None) -> int:
    """This rank's place in its tensor-parallel group.

    Args:
        mpu: An object with any of the names that Megatron has had for this getter. None stands for no model
            parallelism.
    """
    return _ask(mpu, _TENSOR, "rank", 0)


def bwc_tensor_model_parallel_world_size(mpu: Any = None) -> int:
    """The size of the tensor-parallel group.

    Args:
        mpu: An object with any of the names that Megatron has had for this getter. None stands for no model
            parallelism.
    """
    return _ask(mpu, _TENSOR, "world_size", 1)


def bwc_tensor_model_parallel_group(mpu: Any = None) -> Any:
    """The tensor-parallel group.

    Args:
        mpu: An object with any of the names that Megatron has had for this getter. None stands for no model
            parallelism.
    """
    return _ask(mpu, _TENSOR, "group", None)


def bwc_pipeline_parallel_world_size(mpu: Any = None) -> int:
    """The number of the pipeline's stages.

    Args:
        mpu: An object with any of the names that Megatron has had for this getter. None stands for no model
            parallelism.
    """
    return _ask(mpu, _PIPELINE, "world_size", 1)


def bwc_pipeline_parallel_group(mpu: Any = None) -> Any:
    """The group of the pipeline's stages.

    Args:
        mpu: An object with any of the names that Megatron has had for this getter. None stands for no model
            parallelism.
    """
    return _ask(mpu, _PIPELINE, "group", None)
