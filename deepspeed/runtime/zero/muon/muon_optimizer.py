"""Upstream's path for the optimizer that the config's "Muon" builds."""

from deepspeed.ops.muon import MuonWithAuxAdam

__all__ = ["MuonWithAuxAdam"]
