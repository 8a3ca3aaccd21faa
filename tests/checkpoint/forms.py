"""Models whose state dicts or optimizer groups are not the plain ones, and the runs of them that upstream saves.

Upstream runs this file too. All ranks get the same batch, so every layout has the same losses.
"""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

WIDTH, VOCABULARY, LENGTH = 6, 7, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.frozen = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, x):
        return self.frozen(self.mix(x).tanh()) + self.shift


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(VOCABULARY, WIDTH), Block()
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


class Wrapped(Plain):
    def __init__(self):
        super().__init__()
        self.block, self.head = checkpoint_wrapper(self.block), checkpoint_wrapper(self.head)


class Prefixed(Plain):
    def state_dict(self, *args, **options):
        return {f"model.{key}": value for key, value in super().state_dict(*args, **options).items()}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key.removeprefix("model."): value for key, value in state.items()}, strict)


class Nested(Plain):
    """As Megatron's models without a pipeline, it is saved through a replaced `state_dict`."""

    def state_dict_for_save_checkpoint(self, *args, **options):
        return {"language_model": {"encoder": nn.Module.state_dict(self, *args, **options)}}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state["language_model"]["encoder"], strict)


class OnlyTrained(Plain):
    def state_dict(self, *args, **options):
        return {key: value for key, value in super().state_dict(*args, **options).items() if "frozen" not in key}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict=False)


class Mixture(nn.Module):
    def __init__(self, ep_size=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))
        self.moe = MoE(WIDTH, expert, 4, ep_size, capacity_factor=4, min_capacity=0, use_rts=False)

    def forward(self, tokens):
        return self.head(self.moe(self.embed(tokens))[0])


class Ends(nn.Module):
    """Only the words are the tied weight. The first stage alone trains the positions, and the last the bias."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, x):
        return x @ self.weight.T + self.bias if x.is_floating_point() else self.weight[x] + self.positions


def pipeline(stages=2):
    layers = [TiedLayerSpec("ends", Ends), LayerSpec(Block), LayerSpec(Block), TiedLayerSpec("ends", Ends)]
    return PipelineModule(layers, stages, loss_fn=nn.functional.cross_entropy, partition_method="uniform")


MODELS = {each.__name__: each for each in (Plain, Wrapped, Prefixed, Nested, OnlyTrained, Mixture, pipeline)}
# Upstream keeps a pipeline's groups of ranks for the rest of the process, so those runs come last.
RUNS = {
    **{
        f"{model}-{stage}": {"model": model, "stage": stage} for model in ("Wrapped", "Prefixed") for stage in (1, 2, 3)
    },
    **{f"Nested-{stage}": {"model": "Nested", "stage": stage} for stage in (0, 2, 3)},
    **{f"OnlyTrained-{stage}": {"model": "OnlyTrained", "stage": stage} for stage in (2, 3)},
    **{f"config-{stage}": {"model": "Mixture", "stage": stage, "groups": "config"} for stage in (0, 2)},
    **{f"cut-{stage}": {"model": "Mixture", "stage": stage, "groups": "split", "group_size": 70} for stage in (0, 2)},
    **{f"pipeline-{stage}": {"model": "pipeline", "stage": stage} for stage in (0, 1)},
}


def make_engine(model, stage, seed=0, groups="one", group_size=None, **options):
    """groups: "one", "split" by the helper for experts, or left to the "config"."""
    torch.manual_seed(seed)
    net = MODELS[model](**options)
    config = {
        "train_micro_batch_size_per_gpu": LENGTH,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    trained = [param for param in net.parameters() if param.requires_grad]
    settings = {"lr": 0.05, "eps": 1e-2}
    if groups == "config":
        config["optimizer"] = {"type": "AdamW", "params": {**settings, "torch_adam": True}}
        given = {"model_parameters": trained}
    elif groups == "split":
        by_kind = [
            {"name": "matrices", "params": [param for param in trained if param.dim() > 1]},
            {"name": "others", "params": [param for param in trained if param.dim() == 1], "lr": 0.02},
        ]
        limit = {"max_group_size": group_size} if group_size else {}
        split = split_params_into_different_moe_groups_for_optimizer(by_kind, **limit)
        given = {"optimizer": torch.optim.AdamW(split, **settings)}
    else:
        given = {"optimizer": torch.optim.AdamW(trained, **settings)}

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)

    return deepspeed.initialize(model=net, config=config, lr_scheduler=schedule, **given)[0]


def losses(engine, steps=3):
    found = []
    for _ in range(steps):
        generator = torch.Generator().manual_seed(engine.global_steps)
        tokens = torch.randint(VOCABULARY, (LENGTH,), generator=generator).to(engine.device)
        labels = (tokens + 1) % VOCABULARY
        if isinstance(engine.module, PipelineModule):
            loss = engine.train_batch(iter([(tokens, labels)]))
        else:
            engine.backward(loss := nn.functional.cross_entropy(engine(tokens), labels))
            engine.step()
        found.append(loss.item())
    return found


def save_and_go_on(folder, **run):
    """Returns the losses after the save."""
    engine = make_engine(**run)
    losses(engine)
    if isinstance(engine.module, Nested):
        engine.module.state_dict = engine.module.state_dict_for_save_checkpoint
    engine.save_checkpoint(folder)
    torch.distributed.barrier()
    return losses(engine)
