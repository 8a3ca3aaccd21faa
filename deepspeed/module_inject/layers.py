"""The path from which clients import it."""

from deepspeed._parallel.tensor.gathering import GatherReplacedLayerParams

__all__ = ["GatherReplacedLayerParams"]
