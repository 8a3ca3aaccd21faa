"""The path from which clients import these."""

from .attention import UlyssesSPAttentionHF
from .loader import UlyssesSPDataLoaderAdapter
from .tiled import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute

__all__ = [
    "TiledFusedLogitsLoss",
    "TiledMLP",
    "UlyssesSPAttentionHF",
    "UlyssesSPDataLoaderAdapter",
    "sequence_tiled_compute",
]
