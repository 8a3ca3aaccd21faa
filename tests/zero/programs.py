"""Generates training programs, and runs each on ranks and in plain PyTorch.

A long run:  python tests/zero/programs.py FIRST_SEED COUNT
"""

import contextlib
import copy
import dataclasses
import logging
import os
import random
import signal
import sys
from unittest import mock

if __name__ == "__main__":
    sys.path[0] = os.path.dirname(sys.path[0])
    import conftest  # noqa: F401  (sets the environment before torch loads)

import torch
import torch.distributed as dist
from ranks import RankFailed, run_ranks
from zero.generated_models import LAYERS, WIDTH, WRAPPERS, Model, linear

import deepspeed
from deepspeed._sharding.coordinator import coordinator_for
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.utils import safe_get_full_fp32_param

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ADAM = {"lr": 0.01, "eps": 0.05, "weight_decay": 0.1}  # So large an eps keeps the size of a gradient visible.
MOVES = ("one", "one", "plain", "two forwards", "two backwards", "retain", "no_sync", "coalesce", "penalty", "peek")
EVENTS = ("edit", "edit in place", "load", "thaw", "freeze", "attach", "evaluate", "nested", "read")
EVENTS += ("fail",) * 3


@dataclasses.dataclass
class Program:
    seed: int
    world: int
    transport: str
    layers: list
    calls: list
    frozen: float  # The share of parameters that start frozen.
    moves: list  # What a micro-batch may do.
    events: list  # What happens before each step.
    ranks_differ: bool
    steps_differ: bool
    accumulation: int
    steps_each_micro_batch: bool
    precision: str
    optimizer: str
    clipping: float
    init: bool
    zero: dict


def generate(rng):
    layers = [rng.choice(sorted(LAYERS)) for _ in range(rng.randint(1, 4))]
    stage = rng.choice([0, 1, 2, 3, 3, 3])
    zero = {"stage": stage, "reduce_bucket_size": rng.choice([1, 50, 200, 10**6])}
    if stage and rng.random() > 0.75:
        zero["offload_optimizer"] = {"device": "cpu"}
    if stage == 3:
        zero["stage3_param_persistence_threshold"] = rng.choice([0, 0, 11])
        zero["stage3_prefetch_bucket_size"] = rng.choice([0, 50, 200, 10**6])
        zero["stage3_max_live_parameters"] = rng.choice([0, 200, 10**9])
        zero["stage3_max_reuse_distance"] = rng.choice([0, 200, 10**9])
        if rng.random() > 0.85:
            zero["offload_param"] = {"device": "cpu"}
        if rng.random() < 0.5:
            zero["stage3_max_block_parameters"] = 0
    world = rng.choice([1, 2, 2, 2, 3, 4, 4])
    if stage and world in (2, 4):
        zero["shard_size"] = rng.choice([-1, -1, 1] if world == 2 else [-1, 2, 2])
    if stage == 3 and world == 4 and zero["shard_size"] == -1:
        zero["zero_hpz_partition_size"] = rng.choice([1, 2])
    return Program(
        seed=rng.randrange(10**6),
        world=world,
        transport=rng.choice(["auto", "torch", "collectives"]),
        layers=layers,
        calls=[(rng.randrange(len(layers)), rng.choice(WRAPPERS)) for _ in range(rng.randint(1, 5))],
        frozen=rng.choice([0, 0, 0.4]),
        moves=[rng.choice(MOVES) for _ in range(rng.randint(1, 3))],
        events=[[rng.choice(EVENTS) for _ in range(rng.choice([0, 0, 1, 2]))] for _ in range(rng.randint(2, 4))],
        ranks_differ=rng.random() > 0.3,
        steps_differ=rng.random() > 0.3,
        accumulation=rng.randint(1, 3),
        steps_each_micro_batch=rng.random() < 0.7,
        precision=rng.choice(["fp32", "fp32", "fp32", "bf16", "fp16"]),
        optimizer=rng.choice(["sgd", "adamw", "ours"]),
        clipping=rng.choice([0.0, 0.5]),
        init=stage == 3 and rng.random() > 0.6,
        zero=zero,
    )


def build(program):
    torch.manual_seed(program.seed)
    model, rng = Model(program.layers, program.calls), random.Random(program.seed)
    for param in model.layers.parameters():
        if rng.random() < program.frozen:
            param.requires_grad_(False)
    return model


def floats(module):
    return [param for param in module.parameters() if param.is_floating_point()]


def torch_optimizer(program, params):
    if program.optimizer == "sgd":
        return torch.optim.SGD(params, lr=0.02, momentum=0.5, weight_decay=0.1)
    return torch.optim.AdamW(params, **ADAM)


class OnEngine:
    """This rank's part of a program."""

    def __init__(self, program):
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": program.accumulation,
            "gradient_clipping": program.clipping,
            "bf16": {"enabled": program.precision == "bf16"},
            "fp16": {"enabled": program.precision == "fp16", "loss_scale": 16},
            "zero_optimization": program.zero,
            "zero_force_ds_cpu_optimizer": False,
        }
        with deepspeed.zero.Init(config_dict_or_path=config, enabled=program.init):
            self.model = build(program)
        if program.optimizer == "ours":
            optimizer = (DeepSpeedCPUAdam if "offload_optimizer" in program.zero else FusedAdam)(
                floats(self.model), **ADAM
            )
        else:
            optimizer = torch_optimizer(program, floats(self.model))
        self.net = deepspeed.initialize(model=self.model, optimizer=optimizer, config=config)[0]
        self.program, self.ranks, self.device, self.norms = program, [dist.get_rank()], self.net.device, []
        self.reads = []
        self.backward, self.no_sync, self.coalesce = (
            self.net.backward,
            self.net.no_sync,
            self.net.coalesce_grad_reduction,
        )
        self.gathered, self.plain_backward = deepspeed.zero.GatheredParameters, torch.Tensor.backward

    def add(self, module):
        self.net.optimizer.add_param_group({"params": floats(module)})

    def begin_micro_batch(self, last):
        if not self.program.steps_each_micro_batch:
            self.net.set_gradient_accumulation_boundary(last)

    def end_micro_batch(self, last):
        if last or self.program.steps_each_micro_batch:
            self.net.step()
        if last:
            self.norms.append(self.net.get_global_grad_norm())

    def weights(self):
        masters = {name: safe_get_full_fp32_param(param) for name, param in self.model.named_parameters()}
        with self.gathered(self.model.parameters()):
            weights = {name: param.detach().cpu().clone() for name, param in self.model.named_parameters()}
        return weights, {name: weights[name] if master is None else master.cpu() for name, master in masters.items()}


class InPlainTorch:
    """All ranks' parts, one after the other, with fp32 masters kept by hand."""

    def __init__(self, program, device):
        with torch.device(device if program.init else "cpu"):  # Each device has its own random numbers.
            self.net = self.model = build(program)
        self.program, self.ranks, self.device, self.norms = program, range(program.world), device, []
        self.no_sync = self.coalesce = contextlib.nullcontext
        self.plain_backward = self.backward
        self.reads = []
        self.masters, self.optimizer = {}, None
        self.add(self.model)

    def gathered(self, params, modifier_rank=None):
        return contextlib.nullcontext()

    def add(self, module):
        module.to(self.device, None if self.program.precision == "fp32" else DTYPES[self.program.precision])
        masters = {p: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True) for p in floats(module)}
        self.masters |= masters
        if self.optimizer:
            self.optimizer.add_param_group({"params": list(masters.values())})
        else:
            self.optimizer = torch_optimizer(self.program, list(masters.values()))

    def backward(self, loss, retain_graph=False):
        scale = 16 if self.program.precision == "fp16" else 1
        (loss * scale / self.program.accumulation).backward(retain_graph=retain_graph)
        for param, master in self.masters.items():
            if param.grad is not None:
                share = param.grad.to(master.dtype) / (scale * self.program.world)
                master.grad, param.grad = share if master.grad is None else master.grad + share, None

    def begin_micro_batch(self, last):
        pass

    @torch.no_grad()
    def end_micro_batch(self, last):
        if last:
            for param, master in self.masters.items():
                master.copy_(torch.where(param == master.to(param.dtype), master, param))
            self.norms.append(
                torch.nn.utils.clip_grad_norm_(self.masters.values(), self.program.clipping or 1e30).item()
            )
            self.optimizer.step()
            self.optimizer.zero_grad()
            for param, master in self.masters.items():
                param.copy_(master)

    def weights(self):
        named = dict(self.model.named_parameters())
        weights = {name: param.detach().cpu().clone() for name, param in named.items()}
        return weights, {name: self.masters.get(param, param).detach().cpu().clone() for name, param in named.items()}


def micro_batch(run, number, rank):
    program, net = run.program, run.net
    route = random.Random(f"{program.seed} {rank * program.ranks_differ} {number * program.steps_differ}")
    data = torch.Generator().manual_seed(100 * number + rank)

    def loss():
        return net(torch.randn(3, WIDTH, generator=data).to(run.device, DTYPES[program.precision]), route)

    move = route.choice(program.moves)
    if move == "peek":
        with torch.no_grad():
            loss()
    if move == "plain":
        run.plain_backward(loss())
    elif move == "two forwards":
        run.backward(loss() + 0.5 * loss())
    elif move == "two backwards":
        for value in [loss(), loss()]:
            run.backward(value)
    elif move == "retain":
        value = loss()
        run.backward(value, retain_graph=True)
        run.backward(0.5 * value)
    elif move == "penalty":
        run.backward(loss() + 0.1 * route.choice(floats(run.model)).float().square().sum())
    else:
        # Leaving coalesce_grad_reduction() is collective, so all ranks have to choose it.
        together = move == "coalesce" and not program.ranks_differ
        with run.coalesce() if together else run.no_sync() if move == "no_sync" else contextlib.nullcontext():
            run.backward(loss())


@contextlib.contextmanager
def fault(run, rng):
    """Fails at a random point: in a module, at a gradient, at one of the core's allocations, or by a signal."""
    kind = rng.choice(["module", "gradient", "memory", "signal"])
    countdown = [rng.randrange({"signal": 3000}.get(kind, 8))]

    def tick(*_):
        countdown[0] -= 1
        if countdown[0] == -1:
            if kind != "signal":
                raise torch.OutOfMemoryError
            signal.raise_signal(signal.SIGINT)

    def watch(module, inputs, output):
        if torch.is_tensor(output) and output.requires_grad:
            output.register_hook(tick)

    with contextlib.ExitStack() as stack:
        if kind == "signal":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(sys.setprofile, None)
            sys.setprofile(tick)
        elif kind == "memory":
            transport = transport_of(run.net)
            empty = transport.empty
            stack.enter_context(mock.patch.object(transport, "empty", lambda *size: tick() or empty(*size)))
        else:
            for module in run.model.layers.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(tick if kind == "module" else watch))
        yield
        countdown[0] = -2


def transport_of(engine):
    return coordinator_for(None, engine.device).transport


def lose_a_batch(run, rng, fails):
    """All ranks run a batch, some fail in it, and all drop it. The oracle never sees it."""
    x = torch.ones(2, WIDTH, device=run.device, dtype=DTYPES[run.program.precision])
    with torch.no_grad():
        run.net(x, random.Random(0))  # Whatever earlier events have added is packed by now.
    backward = rng.choice([run.backward, run.plain_backward])
    failure = fault(run, rng) if fails else contextlib.nullcontext()
    with contextlib.suppress(torch.OutOfMemoryError, KeyboardInterrupt), failure:
        backward(run.net(x, rng))
    dist.barrier()
    rng.choice([run.net, run.model, run.net.optimizer]).zero_grad()


def happen(run, event, rng, more_events):
    model = run.model
    chosen = rng.sample(floats(model.layers), min(2, len(floats(model.layers))))
    values = torch.Generator().manual_seed(rng.randrange(100))
    fresh = [torch.randn(getattr(param, "ds_shape", param.shape), generator=values) / 3 for param in chosen]
    if event == "edit":
        source = rng.randrange(run.program.world)
        with run.gathered(chosen, modifier_rank=source), torch.no_grad():
            if source in run.ranks:
                chosen[0].copy_(fresh[0])
    elif event == "edit in place":
        chosen[0].data.copy_(fresh[0])
    elif event == "nested":
        with run.gathered(chosen, modifier_rank=0):
            with run.gathered(chosen[:1], modifier_rank=0):
                chosen[0].data.copy_(fresh[0])
            chosen[-1].data.copy_(fresh[-1] * chosen[0].sum().sign().item())
    elif event == "load":
        torch.manual_seed(rng.randrange(100))
        model.load_state_dict(Model(run.program.layers, []).state_dict(), strict=False)
    elif event in ("thaw", "freeze"):
        for param in floats(model.layers) if event == "thaw" else chosen:
            param.requires_grad_(event == "thaw")
    elif event == "attach":
        torch.manual_seed(rng.randrange(100))
        model.added.append(linear().to(run.device, DTYPES[run.program.precision]))
        run.add(model.added[-1])
    elif event == "evaluate":
        counts = [rng.randrange(4) for _ in range(run.program.world)]
        x = torch.ones(2, WIDTH, device=run.device, dtype=DTYPES[run.program.precision])
        with torch.inference_mode() if rng.random() < 0.5 else torch.no_grad():
            for rank in run.ranks:
                for number in range(counts[rank * run.program.ranks_differ]):
                    assert run.net(x, random.Random(number + rank)).isfinite()
        if more_events and isinstance(run, OnEngine):  # No rank may edit weights that another is still using.
            dist.barrier()
    elif event == "read":
        if 0 in run.ranks:
            run.reads.append(copy.deepcopy(model.layers.state_dict()))
        if isinstance(run, OnEngine):
            dist.barrier()
    elif event == "fail":
        failing = [rng.random() < 0.6 for _ in range(run.program.world)]
        seeds = [rng.randrange(10**6) for _ in failing]
        if isinstance(run, OnEngine):
            lose_a_batch(run, random.Random(seeds[run.ranks[0]]), failing[run.ranks[0]])


def train(run):
    program, rng = run.program, random.Random(run.program.seed)
    for step, events in enumerate(program.events):
        for index, event in enumerate(events):
            happen(run, event, rng, index + 1 < len(events))
        for micro in range(program.accumulation):
            last = micro + 1 == program.accumulation
            run.begin_micro_batch(last)
            for rank in run.ranks:
                micro_batch(run, step * program.accumulation + micro, rank)
            run.end_micro_batch(last)
    return run.weights()


def check(program):
    """On every rank."""
    ours = OnEngine(program)
    weights, masters = train(ours)
    ours.net.destroy()
    everyone = [None] * program.world
    dist.all_gather_object(everyone, weights)
    for name, weight in weights.items():
        assert torch.equal(weight, everyone[0][name]), f"{name} differs between ranks"
        assert torch.equal(weight, masters[name].to(weight.dtype)), f"{name} is not its rounded master"
    if dist.get_rank() == 0:
        plain = InPlainTorch(program, ours.device)
        _, wanted = train(plain)
        # The order of a sum matters in 16 bits. A step moves a weight by about 0.005 times the norm.
        relative, absolute = {"fp32": (1e-4, 1e-5), "fp16": (1e-2, 2e-4), "bf16": (5e-2, 1e-3)}[program.precision]
        torch.testing.assert_close(ours.norms, plain.norms, rtol=relative, atol=0)
        torch.testing.assert_close(masters, wanted, rtol=0, atol=absolute * max(1, *plain.norms), check_dtype=False)
        torch.testing.assert_close(ours.reads, plain.reads, rtol=relative, atol=absolute * max(1, *plain.norms))


def check_all(programs):
    """On every rank. Engines that follow one another share a coordinator, as they do in a sweep."""
    os.environ["DS_TRANSPORT"] = programs[0].transport
    deepspeed.utils.logger.setLevel(logging.ERROR)
    for program in programs:
        try:
            check(copy.deepcopy(program))
        except Exception as error:
            raise AssertionError(f"failed: {program}") from error


def run_many(programs, batch=12):
    """Yields the text of each failure."""
    kinds = {}
    for program in programs:
        kinds.setdefault((program.world, program.transport), []).append(program)
    for (world, _), alike in kinds.items():
        while alike:
            some, alike = alike[:batch], alike[batch:]
            try:
                run_ranks(check_all, some, world=world, timeout=60)
            except RankFailed as error:
                yield str(error)
                at = next((i for i, program in enumerate(some) if str(program) in str(error)), 0)
                alike = some[at + 1 :] + alike


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failures = 0
    for failure in run_many([generate(random.Random(seed)) for seed in range(first, first + count)]):
        failures += 1
        print(failure, flush=True)
    print(f"{count} programs, {failures} failed")
    sys.exit(bool(failures))
