"""A small model with every awkward kind of state, its data, and plain PyTorch as the oracle.

Upstream runs this file too, so it uses only what both packages offer.
"""

import contextlib
import logging
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import deepspeed
from deepspeed import initialize  # Loaded here, so that not every forked rank has to.

ROWS = 12  # In the whole batch, which one to four ranks share evenly.
STEPS = 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.up = nn.Linear(5, 9)
        self.down = nn.Linear(9, 5)
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(5))
        self.register_buffer("order", torch.randperm(5))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)

    def forward(self, tokens):
        tokens = tokens.to(self.order.device)
        x = self.frozen(self.embed(tokens))
        x = (x + self.shift.to(x.dtype))[:, self.order]
        logits = self.head(self.down(self.up(x).tanh()))
        return nn.functional.cross_entropy(logits.float(), (tokens + 1) % 7)


def batch(step):
    return torch.randint(7, (ROWS,), generator=torch.Generator().manual_seed(step))


def adamw(model, kind=torch.optim.AdamW):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = [p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1]
    others = [p for p in trained if all(p is not matrix for matrix in matrices)]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 0.01}]
    return kind(groups, lr=0.02, eps=1e-2, weight_decay=0.1)


def schedule(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


def config(stage, dtype="fp32", zero=None, **top):
    zero = {"stage": stage, **({"stage3_param_persistence_threshold": 6} if stage == 3 else {}), **(zero or {})}
    return {
        "train_micro_batch_size_per_gpu": ROWS // dist.get_world_size(),
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == "bf16"},
        "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 4, "loss_scale_window": 3},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
        **top,
    }


def make_engine(stage, dtype="fp32", seed=0, model=Net, optimizer=adamw, mpu=None, **options):
    torch.manual_seed(seed)
    net = model()
    inner = optimizer(net) if optimizer else None
    return initialize(
        model=net,
        optimizer=inner,
        lr_scheduler=schedule(inner) if inner else None,
        mpu=mpu,
        config=config(stage, dtype, **options),
    )[0]


def train(engine, until):
    while engine.global_steps < until:
        rows = batch(engine.global_steps).chunk(dist.get_world_size())[dist.get_rank()]
        engine.backward(engine(rows.to(engine.device)))
        engine.step()
    return engine


def weights(engine):
    """The module's whole state, by the names of its parameters and buffers."""
    module = engine.module
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
        return {name: tensor.detach().cpu().clone() for name, tensor in named if name != "scratch"}


def oracle(steps=STEPS, optimizer=adamw):
    torch.manual_seed(0)
    model = Net()
    inner = optimizer(model)
    scheduler = schedule(inner)
    for step in range(steps):
        model(batch(step)).backward()
        inner.step()
        scheduler.step()
        inner.zero_grad()
    return dict(model.state_dict())


def assert_same(got, want):
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


def assert_near(got, want, dtype="fp32"):
    rtol, atol = (0, 1e-5) if dtype == "fp32" else (2**-7, 1e-2)
    torch.testing.assert_close(dict(got), dict(want), rtol=rtol, atol=atol, check_dtype=False)


@contextlib.contextmanager
def warnings():
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    deepspeed.utils.logger.addHandler(handler)
    yield texts
    deepspeed.utils.logger.removeHandler(handler)


def memory(field):
    """The bytes in one line of this process's status. Linux only."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def peak_growth():
    """Afterwards the list holds how many bytes the resident memory rose by, at its peak. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    growth, before = [], memory("VmRSS")
    yield growth
    growth.append(memory("VmHWM") - before)


def everything(engine):
    """All that a resumed run must get back, as this rank holds it."""
    inner = engine.optimizer.optimizer if hasattr(engine.optimizer, "optimizer") else engine.optimizer
    tensors = [p for group in inner.param_groups for p in group["params"]]
    return {
        "weights": weights(engine),
        "masters": [tensor.detach().clone() for tensor in tensors if tensor.requires_grad],
        "state": [{key: torch.as_tensor(v).clone() for key, v in inner.state.get(t, {}).items()} for t in tensors],
        "rates": [group["lr"] for group in inner.param_groups],
        "epoch": engine.lr_scheduler.last_epoch,
        "counters": [engine.global_steps, engine.global_samples, engine.micro_steps, engine.skipped_steps],
    }


def named_engine(kind, stage):
    """With the optimizer that a config names."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 24), torch.nn.Tanh(), torch.nn.Linear(24, 8))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0,
        "optimizer": {"type": kind, "params": {"lr": 0.02, "betas": [0.9, 0.95], "eps": 1e-8}},
        "zero_optimization": {"stage": stage, "reduce_scatter": False},
    }
    return deepspeed.initialize(model=net, model_parameters=list(net.parameters()), config=config)[0]


def named_losses(engine, steps):
    losses = []
    for _ in range(steps):
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * engine.global_steps + engine.global_rank))
        engine.backward(loss := (engine(x := x.to(engine.device)) - x).square().mean())
        engine.step()
        losses.append(loss.item())
    return losses
