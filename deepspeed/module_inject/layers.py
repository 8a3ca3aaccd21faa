"""The path from which clients import it."""

from deepspeed.runtime.tensor_parallel.gathering import GatherReplacedLayerParams

__all__ = ["GatherReplacedLayerParams"]
