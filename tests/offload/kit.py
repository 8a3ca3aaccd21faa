"""A small training job, for the engine and for plain PyTorch on the whole batch."""

import copy
import dataclasses
import logging
import os

import pytest
import torch
import torch.distributed as dist
from offload import delayed
from torch import nn

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.launcher.hardware import visible_devices
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.lion import DeepSpeedCPULion
from deepspeed.utils import safe_get_full_fp32_param
from deepspeed.utils.logging import logger

ON_GPU = os.environ["DS_ACCELERATOR"] == "cuda"
needs_cpu = pytest.mark.skipif(ON_GPU, reason="the stand-in for a GPU runs on CPU ranks")
# On a GPU, one rank takes NCCL's path, and two that share a card take gloo's.
needs_four = pytest.mark.skipif(len(visible_devices(os.environ)) < 4, reason="needs 4 GPUs in CUDA_VISIBLE_DEVICES")
_FOUR = pytest.param("device", 4, marks=needs_four)
PLACES = [_FOUR, ("device", 1), ("device", 2)] if ON_GPU else [("device", 2), ("delayed", 2)]
WIDTH, CLIP = 72, 0.5  # A matrix is longer than the shortest slab.
ADAM = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1}  # So large an eps keeps the size of a gradient visible.


class Lion(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3})

    @torch.no_grad()
    def step(self):
        for param in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            average = self.state[param].setdefault("exp_avg", torch.zeros_like(param))
            param -= 1e-3 * average.lerp(param.grad, 0.1).sign()
            average.lerp_(param.grad, 0.01)


# Ours, and its oracle.
OPTIMIZERS = {
    "adam": (lambda p: DeepSpeedCPUAdam(p, **ADAM), lambda p: torch.optim.AdamW(p, **ADAM)),
    "adagrad": (lambda p: DeepSpeedCPUAdagrad(p, eps=0.01), lambda p: torch.optim.Adagrad(p, eps=0.01)),
    "lion": (lambda p: DeepSpeedCPULion(p, lr=1e-3, betas=(0.9, 0.99)), Lion),
    "torch adam": (lambda p: torch.optim.AdamW(p, amsgrad=True, **ADAM),) * 2,
    "torch adagrad": (lambda p: torch.optim.Adagrad(p, eps=0.01, initial_accumulator_value=0.1),) * 2,
    "torch nadam": (lambda p: torch.optim.NAdam(p, **ADAM),) * 2,
    "torch sgd": (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),) * 2,
}


class Model(nn.Module):
    wrap = staticmethod(lambda function, x: function(x))

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.sometimes, self.frozen = nn.Linear(WIDTH, 3), nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, step):
        target = x.float()
        for layer in (self.frozen, *self.layers):
            x = self.wrap(lambda x, layer=layer: x + layer(x).tanh(), x)
        extra = self.sometimes(x).float().square().mean() if step % 2 else 0
        return ((self.gain * x).float() - target).square().mean() + extra


def build():
    torch.manual_seed(0)
    return Model().to(get_accelerator().current_device_name())


def groups(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    return [{"params": trained[::2]}, {"params": trained[1::2], "weight_decay": 0.0}]


def batch(step, micro, rank, dtype):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    return torch.randn(4, WIDTH, generator=generator).to(get_accelerator().current_device_name(), dtype)


@dataclasses.dataclass(frozen=True)
class Job:
    stage: int = 3
    state: str = "none"  # Where the optimizer's state goes.
    params: str = "none"
    ratio: float = 1.0
    dtype: torch.dtype = torch.float32
    optimizer: str = "adam"
    accumulation: int = 2
    pinned: bool = True
    bucket: int = 6000

    def config(self, folder):
        place = {"nvme_path": str(folder), "pin_memory": self.pinned}
        return {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": CLIP,
            "bf16": {"enabled": self.dtype == torch.bfloat16},
            "fp16": {"enabled": self.dtype == torch.float16, "loss_scale": 64},
            "aio": {"block_size": 8192, "queue_depth": 2},
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": self.bucket,
                "sub_group_size": 1,
                "param_persistence_threshold": 10,
                "prefetch_bucket_size": 6000,
                "max_live_parameters": 12000,
                "max_reuse_distance": 0,
                "offload_optimizer": {"device": self.state, "ratio": self.ratio, **place},
                "offload_param": {"device": self.params, **place},
            },
        }

    def engine(self, folder, model=None):
        model = model or build()
        optimizer = OPTIMIZERS[self.optimizer][0](groups(model))
        return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config(folder))[0]

    def train(self, engine, steps):
        for step in steps:
            for micro in range(self.accumulation):
                engine.backward(engine(batch(step, micro, dist.get_rank(), self.dtype), step))
                engine.step()
        return engine


class Plain:
    """fp32 masters, and a copy of the model in the job's dtype that runs every rank's batch."""

    def __init__(self, job):
        self.job, self.model = job, build().to(job.dtype).float()
        self.optimizer = OPTIMIZERS[job.optimizer][1](groups(self.model))

    def train(self, steps):
        job, world = self.job, dist.get_world_size()
        for step in steps:
            for micro, rank in ((micro, rank) for micro in range(job.accumulation) for rank in range(world)):
                low = copy.deepcopy(self.model).to(job.dtype)
                low.zero_grad()
                (64 * low(batch(step, micro, rank, job.dtype), step)).backward()
                for master, param in zip(self.model.parameters(), low.parameters(), strict=True):
                    if param.grad is not None:
                        share = param.grad.float() / (64 * world * job.accumulation)
                        master.grad = share if master.grad is None else master.grad + share
            nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def check(self, engine):
        tolerance = 2e-6 if self.job.dtype == torch.float32 else 4e-4
        found = {name: safe_get_full_fp32_param(param) for name, param in engine.module.named_parameters()}
        with deepspeed.zero.GatheredParameters(engine.module.parameters()):
            weights = {name: param.detach().clone() for name, param in engine.module.named_parameters()}
        for name, expected in self.model.named_parameters():
            label = lambda text, name=name: f"{self.job}, {name}: {text}"
            master = weights[name].float() if found[name] is None else found[name]
            torch.testing.assert_close(master, expected.detach(), atol=tolerance, rtol=0, msg=label)
            assert torch.equal(weights[name].to(master.device), master.to(self.job.dtype)), label("not its master")


def on(place, function, *args):
    """The body of a rank: call `function`, on the real device or under the stand-in."""
    logger.setLevel(logging.ERROR)
    device = delayed.install() if place == "delayed" else None
    function(*args)
    assert not (device and device.faults), device.faults
