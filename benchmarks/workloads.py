"""A Llama-shaped model, and the sizes at which it is measured."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from shipped import Case, CausalLM
from torch import Tensor, nn

SHARING = ("tensor", "sequence", "pipeline")  # All ranks work on one batch.


@dataclass(frozen=True)
class Workload:
    about: str
    task: str = "train"  # Or "generate"; or "adam", an optimizer step over `vocab` x `width` elements.
    layers: int = 8
    width: int = 512
    inner: int = 1408
    head: int = 32
    kv_heads: int = 0  # 0 for as many as there are query heads.
    vocab: int = 8192
    rows: int = 1  # Sequences for each rank and step.
    length: int = 64  # When generating, the number of new tokens.
    lora: int = 0  # The rank of the adapters, which are then all that trains.
    offload: bool = False
    parallel: str = ""  # One of SHARING, "hierarchical" or "experts".
    tiles: int = 0
    bf16: bool = False
    lr: float = 1e-4
    # ZeRO's limits, in elements. The defaults would keep such small models gathered, and so hide the cost of stage 3.
    bucket: int = 4_000_000
    live: int = 30_000_000
    reuse: int = 0
    persistent: int = 2048
    case: Case | None = None  # If there is one, the model and ZeRO's limits are its own, and the optimizer is torch's.


def scaled_down(case: Case, length: int, bf16: bool = True, lr: float = 1e-4) -> Workload:
    """The workload that trains a transformers model on `length` tokens for each rank."""
    return Workload(
        f"transformers' model in the proportions of {case.title()}",
        layers=case.depth,
        width=case.shape.width // case.shrink,
        vocab=case.shape.vocab // case.shrink,
        length=length,
        bf16=bf16,
        lr=lr,
        case=case,
    )


def _workloads(llama: Workload, wide: Workload, deep: Workload, **changes: dict) -> dict[str, Workload]:
    tiny = replace(deep, about="a check that everything runs", layers=2, lr=1e-3, bucket=60_000, live=200_000)
    whole = 4_000_000_000
    shared, long = replace(wide, **changes["batch"]), replace(wide, about="one long sequence", **changes["long"])
    assert llama.case
    adapted = replace(llama.case, lora=True, checkpointing=True)
    mixture = replace(llama.case, model="moe", layers=llama.case.layers // 2, divided=True)
    return {
        "llama": llama,
        "llama-lora-ckpt": scaled_down(adapted, llama.length, llama.bf16),
        "moe-divided": scaled_down(mixture, llama.length, llama.bf16),
        "wide": wide,
        "deep": deep,
        "lora": replace(wide, about="frozen weights under many small trained ones", lora=8, lr=1e-4),
        "batch": replace(wide, about="bound by matrix products", **changes["batch"]),
        "large": replace(wide, about="for peak memory", **changes["large"]),
        "offload": replace(wide, about="ZeRO's optimizer runs on the host", offload=True, **changes["offload"]),
        "generate": replace(wide, about="16 greedy tokens", task="generate", length=16, live=whole, reuse=whole),
        "adam": Workload("one AdamW step on one CPU thread", "adam", width=8192),
        "tensor": replace(shared, about="the layers are split among all ranks", parallel="tensor"),
        "sequence": replace(shared, about="the sequences are split among all ranks", parallel="sequence"),
        "hierarchical": replace(wide, about="a second copy is kept on each pair of ranks", parallel="hierarchical"),
        "pipeline": replace(shared, about="a micro-batch for each row", parallel="pipeline", rows=8, vocab=512),
        "experts": replace(shared, about="top-2 routing, with 2 experts a rank", parallel="experts", layers=4),
        "long": long,
        **{f"tiled-{tiles}": replace(long, about=f"`long` in {tiles} tiles", tiles=tiles) for tiles in (2, 8, 32)},
        "deep-x10": replace(deep, about="`deep` with ten times the layers", layers=10 * deep.layers),
        "tiny": tiny,
        "tiny-llama": scaled_down(Case(layers=2), 8, llama.bf16, lr=1e-3),
        "tiny-generate": replace(tiny, task="generate", length=4, live=whole, reuse=whole),
        "tiny-tensor": replace(tiny, parallel="tensor"),
        "tiny-sequence": replace(tiny, parallel="sequence"),
        "tiny-pipeline": replace(tiny, parallel="pipeline", rows=4),
        "tiny-experts": replace(tiny, parallel="experts"),
        "tiny-tiled": replace(tiny, tiles=2),
        "tiny-bf16": replace(tiny, bf16=True, lora=4),
    }


_WIDE, _DEEP = "bound by communication and the optimizer", "bound by Python and launches"
WORKLOADS = {
    "cpu": _workloads(
        scaled_down(Case(layers=4, shrink=8), 128, bf16=False),
        Workload(_WIDE),
        Workload(_DEEP, layers=32, width=64, inner=176, vocab=512, length=32),
        batch=dict(rows=4, length=128),
        large=dict(layers=16, width=1024, inner=2816, vocab=16384, length=32),
        offload={},
        long=dict(layers=2, width=128, inner=512, vocab=16384, length=4096),
    ),
    "cuda": _workloads(
        scaled_down(Case(layers=16, shrink=2), 2048, lr=1e-5),
        Workload(
            _WIDE,
            layers=18,
            width=2048,
            inner=5632,
            head=128,
            vocab=32000,
            length=1024,
            bf16=True,
            lr=1e-5,
            bucket=70_000_000,
            live=300_000_000,
            persistent=8192,
        ),
        Workload(_DEEP, layers=48, width=256, inner=704, head=64, length=256, bf16=True),
        batch=dict(rows=4, length=2048),
        large=dict(layers=48, length=256),
        offload=dict(layers=6),
        long=dict(layers=4, vocab=128000, length=16384),
    ),
}


class Cache:
    """One layer's keys and values so far."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.keys is not None and self.values is not None:
            keys, values = torch.cat([self.keys, keys], 1), torch.cat([self.values, values], 1)
        self.keys, self.values = keys, values
        return keys, values


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = _linear(frozen.in_features, rank), _linear(rank, frozen.out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Both ways, (rows, tokens, heads, features)."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=k.shape[1] != q.shape[1])
    return mixed.transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.head, shared = work.head, work.kv_heads * work.head or work.width
        self.attention = attend
        self.first_norm = nn.RMSNorm(work.width, eps=1e-5)
        self.query = _linear(work.width, work.width)
        self.key = _linear(work.width, shared)
        self.value = _linear(work.width, shared)
        self.mix = _linear(work.width, work.width)
        self.second_norm = nn.RMSNorm(work.width, eps=1e-5)
        self.gate = _linear(work.width, work.inner)
        self.expand = _linear(work.width, work.inner)
        self.contract = _linear(work.inner, work.width)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        x = x + self.mix(self._attend(self.first_norm(x), cache))
        return x + self.mlp(self.second_norm(x))

    def mlp(self, x: Tensor) -> Tensor:
        return self.contract(self.expand(x) * F.silu(self.gate(x)))

    def _attend(self, x: Tensor, cache: Cache | None) -> Tensor:
        rows, length, _ = x.shape
        q, k, v = (f(x).view(rows, length, -1, self.head) for f in (self.query, self.key, self.value))
        if cache:
            k, v = cache.extend(k, v)
        return self.attention(q, k, v).reshape(rows, length, -1)


class Model(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.tokens = nn.Embedding(work.vocab, work.width)
        self.layers = nn.ModuleList([Layer(work) for _ in range(work.layers)])
        self.last_norm = nn.RMSNorm(work.width, eps=1e-5)
        self.logits = _linear(work.width, work.vocab)
        if work.lora:
            self.requires_grad_(False)
            for layer in self.layers:
                for name, child in list(layer.named_children()):
                    if isinstance(child, nn.Linear):
                        setattr(layer, name, Adapted(child, work.lora))

    def forward(self, ids: Tensor, targets: Tensor | None = None, caches: list[Cache] | None = None) -> Tensor:
        """The loss if there are targets, else the logits."""
        x = self.tokens(ids)
        for index, layer in enumerate(self.layers):
            x = layer(x, caches[index] if caches else None)
        x = self.last_norm(x)
        return self.logits(x).float() if targets is None else self.loss(x, targets)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(x).float().flatten(0, 1), targets.flatten())


def build(work: Workload, device: torch.device) -> Model | CausalLM:
    """The same fp32 weights for every rank and contender. For bf16 they are rounded, so all masters start equal."""
    torch.manual_seed(0)
    with device:
        model = CausalLM(work.case) if work.case else Model(work)
    return model.bfloat16().float() if work.bf16 else model


def batch(work: Workload, rank: int, step: int, device: torch.device) -> Tensor:
    """Two batches take turns, so that the loss falls quickly, and a wrong update shows in it."""
    seed = torch.Generator().manual_seed((0 if work.parallel in SHARING else 2 * rank) + step % 2)
    return torch.randint(work.vocab, (work.rows, work.length + 1), generator=seed).to(device)
