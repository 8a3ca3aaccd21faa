"""A script trains however it is started. tests/cluster has the starters of several nodes."""

import sys

from training_script import prepare


def test_two_nodes(lab, cluster):
    check = prepare(lab)
    lab.run(*cluster(), "train.py")
    check(world=2)


def test_under_torchrun(lab):
    check = prepare(lab)
    options = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", lab.port]
    lab.spawn(sys.executable, "-m", "torch.distributed.run", *options, "train.py").finish()
    check(world=2)
