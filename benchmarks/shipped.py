"""Models and ZeRO configs as people ship them, scaled down: transformers' own classes, with the usual recipes' sizes.

A model is scaled down by dividing every width by one number, `shrink`. A matrix then has `shrink ** 2` times fewer
elements, so ZeRO's sizes, which count elements, are divided by as much. Otherwise a small model would fit in one
bucket and stay gathered, and stage 3 would have nothing to do.
"""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

_USUAL_LORA_RANK = 8
_HEADS = 32
_HEAD_WIDTH = 128


@dataclass(frozen=True)
class Shape:
    """A model at its full size."""

    title: str
    model_type: str
    layers: int
    width: int
    inner: int
    kv_heads: int
    vocab: int
    adapted: tuple[str, ...]  # LoRA adapts the linear layers of these names.
    experts: int = 0
    experts_per_token: int = 0


_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
SHAPES = {
    "llama": Shape("Llama-3-8B", "llama", 32, 4096, 14336, 8, 128256, _ATTENTION + _MLP),
    # The real model sends a token to 8 of 128 experts of width 768, which would shrink to less than a grouped matrix
    # product accepts. Taking four experts as one keeps the number of parameters and of operations.
    "moe": Shape("Qwen3-30B-A3B", "qwen3_moe", 48, 2048, 4 * 768, 4, 151936, _ATTENTION, 128 // 4, 8 // 4),
}
SIZES = {"auto": '`"auto"`', "axolotl": "axolotl's zeros", "unset": "none given"}


@dataclass(frozen=True)
class Case:
    """A model, the way it is trained, and how far it is scaled down."""

    model: str = "llama"
    lora: bool = False
    checkpointing: bool = False
    sizes: str = "auto"
    tokens: int = 2048  # For each rank and micro-batch, at full size.
    layers: int = 0  # With 0, the model has its full depth.
    shrink: int = 64
    compiler: str = "eager"  # This and `fullgraph` matter only where blocks are compiled.
    fullgraph: bool = False
    divided: bool = False  # DeepSpeed's engines divide the experts among all ranks.
    hybrid: bool = False  # Two nodes each shard the model, and Ethernet lies between them. Only the clock has this.
    micro: int = 1  # The micro-batches of an update.

    @classmethod
    def parse(cls, name: str) -> "Case":
        """Read a name such as `llama-lora-ckpt-axolotl` or `moe-ckpt-4096tokens-8layers`."""
        model, *words = name.split("-")
        if model not in SHAPES:
            raise ValueError(f"{name!r} must start with one of {', '.join(SHAPES)}")
        fields: dict[str, Any] = {}
        for word in words:
            unit = word.lstrip("0123456789")
            number = int(word.removesuffix(unit) or 0)
            if word in ("lora", "fullgraph", "divided", "hybrid"):
                fields[word] = True
            elif word == "ckpt":
                fields["checkpointing"] = True
            elif word == "inductor":
                fields["compiler"] = word
            elif word in SIZES:
                fields["sizes"] = word
            elif unit in ("tokens", "layers", "micro") and number:
                fields[unit] = number
            else:
                known = (
                    f"lora, ckpt, {', '.join(SIZES)}, Ntokens, Nlayers, Nmicro, fullgraph, inductor, divided, hybrid"
                )
                raise ValueError(f"{word!r} in {name!r} is not one of {known}")
        case = cls(model, **fields)
        if case.tokens % case.shrink or case.tokens == case.shrink:
            raise ValueError(f"the tokens in {name!r} must be a multiple of {case.shrink}, from {2 * case.shrink} up")
        return case

    @property
    def shape(self) -> Shape:
        return SHAPES[self.model]

    @property
    def depth(self) -> int:
        return self.layers or self.shape.layers

    @property
    def lora_rank(self) -> int:
        return max(1, _USUAL_LORA_RANK // self.shrink)

    def title(self) -> str:
        words = [self.shape.title]
        if self.layers:
            words.append(f"{self.layers} layers")
        if self.lora:
            words.append("LoRA")
        if self.checkpointing:
            words.append("checkpointing")
        if self.divided:
            words.append("divided experts")
        if self.hybrid:
            words.append("two nodes")
        if self.micro > 1:
            words.append(f"{self.micro} micro-batches")
        return ", ".join(words)


def import_libraries() -> None:
    """Import all that a model needs. This takes seconds, so a process that forks many ranks does it once for all."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import peft  # noqa: F401
    from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM  # noqa: F401


class CausalLM(nn.Module):
    """A transformers model with random weights, which is called as the benchmark's own model is."""

    def __init__(self, case: Case) -> None:
        import peft
        import transformers

        super().__init__()
        config = transformers.AutoConfig.for_model(case.shape.model_type, **_model_settings(case))
        self.model = transformers.AutoModelForCausalLM.from_config(config)
        if case.checkpointing:
            self.model.gradient_checkpointing_enable()
        if case.lora:
            adapters = peft.LoraConfig(r=case.lora_rank, target_modules=list(case.shape.adapted))
            self.model = peft.get_peft_model(self.model, adapters)

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.get_decoder().layers

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the loss. transformers makes the targets itself, by shifting the labels."""
        return self.model(input_ids=ids, labels=ids).loss


def _model_settings(case: Case) -> dict[str, Any]:
    shape = case.shape
    settings = {
        "num_hidden_layers": case.depth,
        "hidden_size": shape.width // case.shrink,
        "intermediate_size": shape.inner // case.shrink,
        "vocab_size": shape.vocab // case.shrink,
        "head_dim": _HEAD_WIDTH // case.shrink,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": shape.kv_heads,
        "use_cache": False,
    }
    if shape.experts:
        settings["moe_intermediate_size"] = shape.inner // case.shrink
        settings["num_experts"] = shape.experts
        settings["num_experts_per_tok"] = shape.experts_per_token
    return settings


def zero_section(case: Case, stage: int) -> dict[str, Any]:
    """The config's `zero_optimization`. Defaults are written out, because they too must be scaled down."""
    width = case.shape.width
    sizes = {"reduce_bucket_size": 5e8, "allgather_bucket_size": 5e8}
    if stage < 3:  # The recipes for these stages leave their buckets at the default.
        return {"stage": stage, "overlap_comm": True, **_scaled(sizes, case)}

    sizes["stage3_prefetch_bucket_size"] = 5e7
    threshold = 100_000
    if case.sizes != "unset":  # This is how transformers fills in "auto".
        sizes["reduce_bucket_size"] = width**2
        sizes["stage3_prefetch_bucket_size"] = 0.9 * width**2
        threshold = 10 * width
    for key in ("stage3_max_live_parameters", "stage3_max_reuse_distance", "sub_group_size"):
        sizes[key] = 0 if case.sizes == "axolotl" else 1e9
    # The threshold decides which norms and adapters stay whole, so it shrinks as an adapter does: in width and in rank.
    threshold = threshold * case.lora_rank // (case.shrink * _USUAL_LORA_RANK)
    return {"stage": 3, "overlap_comm": True, "stage3_param_persistence_threshold": threshold, **_scaled(sizes, case)}


def _scaled(sizes: dict[str, float], case: Case) -> dict[str, int]:
    return {key: int(size / case.shrink**2) for key, size in sizes.items()}
