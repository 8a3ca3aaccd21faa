"""A script trains however it is started, and ends with plain PyTorch's weights."""

import shutil
import sys

import pytest
import torch

SCRIPT = """
    import torch

    def build():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    def batch(step):
        return torch.randn(8, 5, generator=torch.Generator().manual_seed(step))

    if __name__ == "__main__":
        import deepspeed

        model, optimizer = build()
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = {"train_batch_size": 8, "gradient_clipping": 0, "zero_optimization": zero}
        config["zero_allow_untested_optimizer"] = True
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
        for step in range(3):
            engine.backward(engine(batch(step).chunk(world)[rank]).square().mean())
            engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            torch.save([p.detach().clone() for p in model.parameters()], f"weights{rank}.pt")
"""


@pytest.fixture
def check(lab):
    lab.write("train.py", SCRIPT)
    script = {"__name__": "oracle"}
    exec((lab.folder / "train.py").read_text(), script)
    model, optimizer = script["build"]()
    for step in range(3):
        optimizer.zero_grad()
        model(script["batch"](step)).square().mean().backward()
        optimizer.step()

    def check(world=2):
        for rank in range(world):
            torch.testing.assert_close(torch.load(lab.folder / f"weights{rank}.pt"), list(model.parameters()))

    return check


@pytest.mark.parametrize("kind", ["ssh", "pdsh", "openmpi"])
def test_two_nodes(lab, cluster, check, kind):
    lab.run(*cluster(kind), "train.py")
    check()


def test_two_nodes_without_ssh(lab, check):
    lab.write("hostfile", "127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    for launch in [lab.start("--no_ssh", "--node_rank", node, "train.py") for node in range(2)]:
        launch.finish()
    check()


def test_under_mpirun_without_the_launcher(lab, check):
    if not shutil.which("mpirun.openmpi"):
        pytest.skip("needs mpirun.openmpi")
    lab.env.update(MASTER_PORT=str(lab.port), OMP_NUM_THREADS="1")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    lab.spawn("mpirun.openmpi", *options, sys.executable, "train.py").finish()
    check()


def test_under_torchrun(lab, check):
    options = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", lab.port]
    lab.spawn(sys.executable, "-m", "torch.distributed.run", *options, "train.py").finish()
    check()


def test_plain_python_in_a_batch_script(lab, check):
    lab.env.update(SLURM_JOB_ID="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NTASKS="2")
    lab.spawn(sys.executable, "train.py").finish()
    check(world=1)
