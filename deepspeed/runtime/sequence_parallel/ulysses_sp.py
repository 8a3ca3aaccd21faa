"""The path from which clients import these."""

from deepspeed._parallel.sequence.attention import UlyssesSPAttentionHF
from deepspeed._parallel.sequence.loader import UlyssesSPDataLoaderAdapter
from deepspeed._parallel.sequence.tiled import (
    SequenceTiledCompute,
    TiledFusedLogitsLoss,
    TiledMLP,
    sequence_tiled_compute,
)

__all__ = [
    "SequenceTiledCompute",
    "TiledFusedLogitsLoss",
    "TiledMLP",
    "UlyssesSPAttentionHF",
    "UlyssesSPDataLoaderAdapter",
    "sequence_tiled_compute",
]
