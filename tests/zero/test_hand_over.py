"""Weights go to another process through torch.multiprocessing, and training goes on as if they had not."""

import os
import pickle
import re
import runpy
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import MODES, Turn, device, mlp
from ranks import run_ranks

import deepspeed
from deepspeed._utils.torch_internals import own_storage

on_the_cpu = pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="a GPU's handle needs another process")


def sent(tensor):
    """What a queue or a pipe would deliver. The receiver maps the memory afresh, as another process does."""
    message = ForkingPickler.dumps(tensor)
    torch.multiprocessing.reductions.shared_cache.clear()
    return pickle.loads(message)


def send_everything(engine, expected):
    with deepspeed.zero.GatheredParameters(engine.parameters()):
        if dist.get_rank() == 0:
            for param, values in zip(engine.parameters(), expected.parameters(), strict=True):
                for form in (param, param.detach(), param.data):
                    torch.testing.assert_close(sent(form), values)
    # These lie in the same buffers as the weights.
    ranges = [param.ds_tensor for param in engine.parameters() if hasattr(param, "ds_id")]
    for tensor in ranges + [master.detach() for master in engine.optimizer.param_groups[0]["params"]]:
        assert torch.equal(sent(tensor), tensor)


@on_the_cpu
def test_what_is_sent_is_right_and_so_is_the_training_that_follows():
    def body():
        for mode in ("0", "1", "2", "3 tight", "3 mixed"):
            torch.manual_seed(0)
            plain = mlp()
            reference = torch.optim.SGD(plain.parameters(), lr=0.1)
            model = mlp()
            model.load_state_dict(plain.state_dict())
            config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0, "zero_optimization": MODES[mode]}
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
            for step in range(4):
                engine.backward(engine(Turn(step, 0, dist.get_rank()).x).square().mean())
                if step == 2:
                    send_everything(engine, plain)
                engine.step()
                plain(torch.cat([Turn(step, 0, rank).x for rank in range(2)])).square().mean().backward()
                reference.step()
                reference.zero_grad()
                if step in (0, 3):
                    send_everything(engine, plain)

    run_ranks(body)


def test_a_gpu_weight_is_sent_as_a_range_of_its_allocation():
    def body():
        buffer = torch.zeros(100, device=device())
        # This stands in for CUDA, which finds only the buffer, 512 bytes into a segment.
        buffer.untyped_storage()._share_cuda_ = lambda: (0, b"segment", 400, 512, b"counter", 7, b"event", True)
        return own_storage(own_storage(buffer[10:30])[5:])._typed_storage()._share_cuda_()

    assert run_ranks(body, world=1) == [(0, b"segment", 60, 512 + 60, b"counter", 7, b"event", True)]


# On a GPU, only a real second process shows that a weight inside a flat buffer can be opened.
@pytest.mark.parametrize("stage", [3] if os.environ["DS_ACCELERATOR"] == "cpu" else [2, 3])
def test_the_examples_server_follows_the_trainer(stage, capfd):
    def body():
        sys.argv = [str(Path(__file__).parents[2] / "examples/hand_over.py"), "--stage", str(stage)]
        runpy.run_path(sys.argv[0], run_name="__main__")

    run_ranks(body)
    found = re.findall(r"gets (\d+) of 100 sums right, and is (\S+) from", capfd.readouterr().out)
    right, gaps = zip(*found, strict=True)
    assert len(right) == 3 and int(right[0]) < 90 < int(right[-1])
    assert max(map(float, gaps)) < 1e-4
