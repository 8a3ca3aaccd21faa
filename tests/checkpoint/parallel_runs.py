"""Runs with each kind of parallelism, for both packages. Upstream wrote fixtures/upstream-0.20.3.tar.xz with them:

    OMP_NUM_THREADS=1 .venv-peer/bin/python -I tests/checkpoint/parallel_runs.py FOLDER [RUN...]
    tar -C FOLDER -caf tests/checkpoint/fixtures/upstream-0.20.3.tar.xz .

A layer's first weights depend only on the seed and its place, and all ranks get the same batch. So every layout
computes what one process with the whole model does.
"""

import os
import re
import sys
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

WIDTH, VOCABULARY, EXPERTS, SAVED_STEP, LAST_STEP = 6, 7, 4, 2, 4
RUNS = {
    "pipeline-0": {"kind": "pipeline", "stage": 0, "stages": 4},
    "pipeline-0-bf16": {"kind": "pipeline", "stage": 0, "stages": 2, "bf16": True},
    "pipeline-1": {"kind": "pipeline", "stage": 1, "stages": 2},
    "pipeline-1-bf16": {"kind": "pipeline", "stage": 1, "stages": 2, "bf16": True},
    "megatron-0": {"kind": "megatron", "stage": 0, "stages": 2, "slices": 2},
    "megatron-1": {"kind": "megatron", "stage": 1, "stages": 2, "slices": 2},
    "experts-0": {"kind": "experts", "stage": 0, "ep_sizes": (2, 4)},
    "experts-1": {"kind": "experts", "stage": 1, "ep_sizes": (2, 2), "data_first": True},
    "experts-2": {"kind": "experts", "stage": 2, "ep_sizes": (2, 4)},
    "experts-across-slices": {"kind": "experts", "stage": 1, "ep_sizes": (2, 2), "slices": 2},
    "staged-experts-0": {"kind": "staged-experts", "stage": 0, "stages": 2, "ep_sizes": (2, 2)},
    "staged-experts-1": {"kind": "staged-experts", "stage": 1, "stages": 2, "ep_sizes": (2, 2)},
    **{f"autotp-{stage}": {"kind": "autotp", "stage": stage, "slices": 2} for stage in (0, 2, 3)},
}
PATTERNS = {
    "universal_checkpoint_version": 0.2,
    "original_vocab_size": VOCABULARY,
    "vocabulary_parameter_patterns": [r"tied_modules\.ends\.table"],
    "pipeline_replicated_parameter_patterns": [r"tied_modules\.ends\."],
    "tp_replicated_parameter_patterns": [r".*\.gain", r"\d+\.frozen\."],
    "parameter_with_row_parallelism_patterns": [r"\d+\.down"],
    "parameter_with_2_sub_params_cat_dim_0": [r"\d+\.gate_up"],
}


def noise(label, *shape):
    return 0.5 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(label.encode())))


def filled(module, label, first_expert=lambda name: 0):
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            name = re.sub(
                r"(?<=deepspeed_experts\.)\d+", lambda found, n=name: str(int(found[0]) + first_expert(n)), name
            )
            tensor.copy_(noise(f"{label} {name}", *tensor.shape))
    return module


class Cutter:
    """A client's own tensor parallelism. It joins each weight before use, which keeps the layers short."""

    def __init__(self, slices=1):
        self.slices, self.rank, self.group = slices, 0, None
        for start in range(0, dist.get_world_size(), slices) if slices > 1 else ():
            group = dist.new_group(list(range(start, start + slices)))
            if start <= dist.get_rank() < start + slices:
                self.rank, self.group = dist.get_rank() - start, group

    def cut(self, whole, dim, sections=1):
        own = [section.chunk(self.slices, dim)[self.rank] for section in whole.chunk(sections, dim)]
        param = nn.Parameter(torch.cat(own, dim))
        param.tensor_model_parallel = self.slices > 1
        return param

    def join(self, own, dim, sections=1):
        parts = [torch.empty_like(own) for _ in range(self.slices)]
        if self.group:
            dist.all_gather(parts, own.detach(), self.group)
        parts[self.rank] = own
        return torch.cat([part.chunk(sections, dim)[index] for index in range(sections) for part in parts], dim)


class Ends(nn.Module):
    def __init__(self, label, cutter):
        super().__init__()
        padding = torch.zeros(-VOCABULARY % (3 * cutter.slices), WIDTH)
        self.cutter = cutter
        self.table = cutter.cut(torch.cat([noise(f"{label} table", VOCABULARY, WIDTH), padding]), 0)

    def forward(self, tokens):
        return self.cutter.join(self.table, 0)[tokens]

    def logits(self, x):
        return x @ self.cutter.join(self.table, 0)[:VOCABULARY].T


class Block(nn.Module):
    def __init__(self, label, cutter):
        super().__init__()
        self.cutter = cutter
        self.gain = nn.Parameter(noise(f"{label} gain", WIDTH))
        self.gate_up = cutter.cut(noise(f"{label} gate_up", 8, WIDTH), 0, sections=2)
        self.bias = cutter.cut(noise(f"{label} bias", 4), 0)
        self.down = cutter.cut(noise(f"{label} down", WIDTH, 4), 1)
        self.frozen = filled(nn.Linear(WIDTH, WIDTH, bias=False), label).requires_grad_(False)
        self.register_buffer("shift", noise(f"{label} shift", WIDTH))

    def forward(self, x):
        gate, up = (self.frozen(x) @ self.cutter.join(self.gate_up, 0, sections=2).T).chunk(2, -1)
        hidden = gate.sigmoid() * up + self.cutter.join(self.bias, 0)
        return x + self.gain * (hidden @ self.cutter.join(self.down, 1).T) + self.shift.to(x.dtype)


class Gated(nn.Module):
    """For AutoTP, whose ranks get unequal shares of it at some sizes."""

    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(WIDTH, 12), nn.Linear(6, WIDTH)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(gate.sigmoid() * up)


class Mixture(nn.Module):
    def __init__(self, label, ep_size, first_expert):
        super().__init__()
        expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        expert[0].register_buffer("unused", torch.zeros(2))
        self.moe = MoE(WIDTH, expert, EXPERTS, ep_size, capacity_factor=EXPERTS, use_rts=False)
        filled(self, label, lambda name: first_expert(ep_size))

    def forward(self, x):
        return x + self.moe(x)[0]


class Whole(nn.Module):
    """The layers in one module, under the names that a pipeline gives them."""

    def __init__(self, layers):
        super().__init__()
        self.tied_modules, self.calls = nn.ModuleDict(), []
        for index, layer in enumerate(layers):
            if isinstance(layer, TiedLayerSpec):
                if layer.key not in self.tied_modules:
                    self.tied_modules[layer.key] = layer.build()
                module, call = self.tied_modules[layer.key], layer.forward_fn or nn.Module.__call__
                layer = lambda x, module=module, call=call: call(module, x)
            elif isinstance(layer, LayerSpec):
                self.add_module(str(index), layer := layer.build())
            self.calls.append(layer)

    def forward(self, x):
        for call in self.calls:
            x = call(x)
        return x


class Built(LayerSpec):
    def __init__(self, make):
        super().__init__(nn.Identity)
        self.build = lambda log=False: make()


def layers_of(kind, seed, slices=1, ep_sizes=(1, 1), first_expert=lambda ep_size: 0):
    first = Built(lambda: filled(nn.Embedding(VOCABULARY, WIDTH), f"{seed} first"))
    last = Built(lambda: filled(nn.Linear(WIDTH, VOCABULARY), f"{seed} last"))
    if kind == "autotp":
        return [first, *(Built(lambda i=i: filled(Gated(), f"{seed} {i}")) for i in range(2)), last]
    if kind == "staged-experts":  # Upstream hangs unless all stages have equally many groups.
        return [
            first,
            Built(lambda: filled(Gated(), str(seed))),
            *layers_of("experts", seed, 1, ep_sizes, first_expert)[1:],
        ]
    if "experts" in kind:
        return [
            first,
            *(LayerSpec(Mixture, f"{seed} {i}", size, first_expert) for i, size in enumerate(ep_sizes)),
            last,
        ]
    cutter = Cutter(slices)
    ends = [
        TiedLayerSpec("ends", Ends, seed, cutter, forward_fn=call, tied_weight_attr=["table"])
        for call in (None, Ends.logits)
    ]
    blocks = [LayerSpec(Block, f"{seed} {index}", cutter) for index in range(4)]
    return [ends[0], blocks[0], blocks[1], torch.tanh, blocks[2], LayerSpec(nn.Tanh), blocks[3], ends[1]]


def batch(step):
    tokens = torch.randint(VOCABULARY, (16,), generator=torch.Generator().manual_seed(step))
    return tokens, (tokens + 1) % VOCABULARY


def loss_fn(logits, labels):
    return nn.functional.cross_entropy(logits.float(), labels)


def optimizer_for(model, splits_experts=False):
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [
        {"name": "matrices", "params": [param for param in trained if param.dim() > 1]},
        {"name": "others", "params": [param for param in trained if param.dim() == 1], "lr": 0.01},
    ]
    if splits_experts:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0.03, eps=1e-2)


class Grid:
    """An `mpu` whose tensor-parallel ranks hold the same dense layers."""

    def __init__(self, slices):
        world, rank = dist.get_world_size(), dist.get_rank()
        data = [dist.new_group(list(range(index, world, slices))) for index in range(slices)][rank % slices]
        for names, group in (["data"], data), (["model", "tensor_model"], Cutter(slices).group):
            for name in names:
                setattr(self, f"get_{name}_parallel_group", lambda group=group: group)
                setattr(self, f"get_{name}_parallel_rank", group.rank)
                setattr(self, f"get_{name}_parallel_world_size", group.size)


def make_engine(kind, stage, seed=0, stages=None, slices=1, ep_sizes=(1, 1), data_first=False, bf16=False, **top):
    ranks = dist.get_world_size() // (stages or 1)

    def first_expert(ep_size):
        rank = dist.get_rank() % ranks
        return (rank // (ranks // ep_size) if data_first else rank % ep_size) * EXPERTS // ep_size

    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
        "use_data_before_expert_parallelism": data_first,
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
        **top,
    }
    if bf16 and stage:
        config["data_types"] = {
            "grad_accum_dtype": "fp32"
        }  # Megatron's choice, for which upstream has another optimizer.
    if kind == "autotp" and slices > 1:
        specs = [
            {"patterns": [r".*\.gate_up\.weight$"], "partition_type": "column", "shape": [2, -1]},
            {"patterns": [r".*\.down\.weight$"], "partition_type": "row"},
        ]
        config["tensor_parallel"] = {
            "autotp_size": slices,
            "partition_config": {"use_default_specs": False, "layer_specs": specs},
        }
    layers = layers_of(kind, seed, slices, ep_sizes, first_expert)
    if stages:
        topology = PipeModelDataParallelTopology(stages, slices, ranks // slices) if kind == "megatron" else None
        model = PipelineModule(layers, stages, topology, loss_fn, partition_method="uniform")
    else:
        model = Whole(layers)
    mpu = Grid(slices) if kind == "experts" and slices > 1 else None
    optimizer = optimizer_for(model, splits_experts=stage > 0 and "experts" in kind)
    return deepspeed.initialize(model=model, optimizer=optimizer, mpu=mpu, config=config)[0]


def train(engine, until):
    while engine.global_steps < until:
        tokens, labels = (tensor.to(engine.device) for tensor in batch(engine.global_steps))
        if isinstance(engine.module, PipelineModule):
            engine.train_batch(iter([(tokens, labels)]))
        else:
            engine.backward(loss_fn(engine(tokens), labels))
            engine.step()
    return engine


def save(engine, folder, patterns=None):
    engine.save_checkpoint(
        folder, client_state={"epoch": 7, **({"universal_checkpoint_info": patterns} if patterns else {})}
    )


def run_in_upstream(folder, name):
    from deepspeed.checkpoint import ds_to_universal

    deepspeed.init_distributed("gloo")
    # Upstream's experts gather a tensor into a flat one, which gloo refuses.
    gather = deepspeed.comm.all_gather_into_tensor
    deepspeed.comm.all_gather_into_tensor = lambda whole, own, group: gather(whole, own.view(-1), group)
    save(train(make_engine(**RUNS[name]), SAVED_STEP), folder, PATTERNS if name.startswith("megatron") else None)
    if dist.get_rank() == 0:
        if name in ("megatron-1", "autotp-2"):
            sys.argv[1:] = ["--input_folder", f"{folder}/global_step2", "--output_folder", f"{folder}/universal"]
            sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1", "--no_strict"]
            ds_to_universal.main(ds_to_universal.parse_arguments())
        for script in Path(folder).glob("*.py"):  # These are upstream's code.
            script.unlink()
    dist.barrier()


if __name__ == "__main__":
    assert "indep" not in deepspeed.__version__
    sys.path.append(str(Path(__file__).parents[1]))
    import ranks
    import torch._dynamo

    ranks._preload = lambda: None  # It knows only our package.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # This spares a compilation.
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    for run in sys.argv[2:] or RUNS:
        ranks.run_ranks(run_in_upstream, f"{sys.argv[1]}/{run}", run, world=4, start=False)
