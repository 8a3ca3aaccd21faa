"""Upstream's path for Muon's variants. They are alike here, since it is the engine that shares out the work."""

from deepspeed.ops.muon import Muon, MuonWithAuxAdam

SingleDeviceMuon, SingleDeviceMuonWithAuxAdam = Muon, MuonWithAuxAdam

__all__ = ["Muon", "MuonWithAuxAdam", "SingleDeviceMuon", "SingleDeviceMuonWithAuxAdam"]
