"""Checkpoints of the optimizers that upstream builds from its config resume here, with upstream's losses.

Its FusedAdam counts steps on one parameter only, and its Muon has a layout of its own at stages 1 and 2. Upstream takes
minutes to compile those two, so the files of upstream 0.20.3 are a fixture. `save_fixture` shows how it is made.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch.distributed as dist
from checkpoint import kit, peer
from ranks import run_ranks

from deepspeed.checkpoint import CheckpointError
from deepspeed.checkpoint.reading import open_checkpoint
from deepspeed.checkpoint.state import Reader
from deepspeed.checkpoint.upstream.export import to_upstream

FIXTURE = Path(__file__).parent / "fixtures/upstream-0.20.3-optimizers.tar.xz"
CASES = {
    f"{kind}{stage}": {"kind": kind, "stage": stage}
    for kind, stage in [("Adam", 0), ("Muon", 0), ("Muon", 2), ("Muon", 3)]
}


def save_fixture(scratch):
    losses = peer.run_jobs(scratch, {name: ("named", {"folder": name, **case}) for name, case in CASES.items()})
    (scratch / "losses.json").write_text(json.dumps(losses))
    with tarfile.open(FIXTURE, "w:xz") as archive:
        for name in "losses.json", *CASES:  # The script that upstream puts in each folder is its own code.
            archive.add(scratch / name, name, filter=lambda member: None if member.name.endswith(".py") else member)


def test_optimizers_that_upstream_built_from_its_config(tmp_path):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(tmp_path, filter="data")
    upstreams = json.loads((tmp_path / "losses.json").read_text())

    def rank():
        for name, case in CASES.items():
            engine = kit.named_engine(**case)
            if name == "Muon2":
                with pytest.raises(CheckpointError, match="Muon at stages 1 and 2"):
                    engine.load_checkpoint(tmp_path / name)
                engine.load_checkpoint(tmp_path / name, load_optimizer_states=False)
                kit.named_losses(engine, 1)
                engine.save_checkpoint(tmp_path / "ours")
                continue
            engine.load_checkpoint(tmp_path / name)
            losses = kit.named_losses(engine, 4)
            tolerance = 1e-5 if name == "Adam0" else 5e-3  # Upstream's Muon iterates in 16 bits.
            assert dist.get_rank() or losses == pytest.approx(upstreams[name], rel=tolerance), name

    run_ranks(rank)
    with pytest.raises(CheckpointError, match="export for stage 0 or 3"):
        to_upstream(open_checkpoint(tmp_path / "ours/global_step5", Reader()), tmp_path / "out")
