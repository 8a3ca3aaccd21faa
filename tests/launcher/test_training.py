"""A script trains however it is started. tests/cluster has the starters of several nodes."""

import os

from ranks import run_ranks
from training_script import prepare


def test_two_nodes(lab, cluster):
    check = prepare(lab)
    lab.run(*cluster(), "train.py")
    check(world=2)


def test_under_torchrun(lab):
    def torchrun():
        """It forks its ranks, which spares them the import of torch."""
        from torch.distributed.run import main

        os.environ.clear()
        os.environ.update(lab.env, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        os.chdir(lab.folder)
        place = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={lab.port}"]
        main([*place, "--start-method=fork", "--run-path", str(lab.folder / "train.py")])

    check = prepare(lab)
    run_ranks(torchrun, world=1, start=False)
    check(world=2)
