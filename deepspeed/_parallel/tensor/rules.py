"""What is asked for each layer: by the user's patterns, else by the model's own plan, else by well-known names."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import nn

from deepspeed._config.tensor_parallel import LayerSpec, TensorParallelConfig
from deepspeed._sharding import shape_of


class Rule(NamedTuple):
    """A column layer has its outputs split and a row layer its inputs."""

    kind: Literal["column", "row", "skip"]
    alone: bool = False  # Its input and output are whole, so it needs no partner.
    parts: tuple[int, ...] | None = None  # The proportions of a fused weight. None if nobody has said.
    # Where it comes from: the user's layer spec, the model's own plan, or a guess from the layer's name.
    origin: Literal["spec", "plan", "name"] = "spec"


COLUMN = Rule("column", parts=(1,))
ROW = Rule("row")
SKIP = Rule("skip")
GATHERED = COLUMN._replace(alone=True)
SCATTERED = ROW._replace(alone=True)
_STYLES = {
    **dict.fromkeys(("colwise", "unit_colwise"), COLUMN),  # Attention is always split by whole heads here.
    **dict.fromkeys(("rowwise", "unit_rowwise"), ROW),
    "packed_colwise": Rule("column", parts=(1, 1)),
    "packed_rowwise": Rule("row", parts=(1, 1)),
    "replicate": SKIP,
    "replicated_with_grad_allreduce": SKIP,  # The first forward shows which whole parameters need that.
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_colwise"), GATHERED),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), SCATTERED),
    # What becomes of these modules follows from the rules of their own parameters.
    **dict.fromkeys(("moe_tp_experts", "local_params"), SKIP),
}
_KNOWN_NAMES = {
    r"(q|k|v|gate|up)_proj|mlp\.c_fc|attn\.q_attn": COLUMN,
    r"(o|down)_proj|(attn|mlp)\.c_proj": ROW,
    r"attn\.c_attn": Rule("column", parts=(1, 1, 1)),
    r"gate_up_proj": Rule("column", parts=(1, 1)),
    r"qkv_proj": GATHERED,
}
# Column layers and then their row layer, whose names are too common to count unless one module has them all.
_KNOWN_REGIONS = (
    "q_proj k_proj v_proj out_proj",
    "q_lin k_lin v_lin out_lin",
    "q k v o",
    "query key value dense",
    "query_proj key_proj value_proj out_proj",
    "project_q project_k project_v attention_out",
    "Wq Wk Wv dense",
    "Wqkv Wo",
    "Wqkv out_proj",
    "self.query self.key self.value output.dense",
    "query_key_value dense",
    "intermediate.dense output.dense",
    "dense_h_to_4h dense_4h_to_h",
    "fc1 fc2",
    "fc_in fc_out",
    "ffn ffn_output",
    "lin1 lin2",
    "layer_1 layer_2",
    "linear_1 linear_2",
    "w1 w3 w2",
    "wi wo",
    "wi_0 wi_1 wo",
    "Wi Wo",
)
# Those of their column layers that are fused.
_KNOWN_PARTS = {"Wqkv": (1, 1, 1), "Wi": (1, 1)}


class CannotSplit(ValueError):
    def __init__(self, layer: str, reason: str) -> None:
        super().__init__(f"Tensor parallelism cannot split {layer or 'the model'}: {reason}. See docs/parallelism.md")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def base_of(module: nn.Module) -> nn.Module:
    """The layer inside PEFT's wrapper."""
    return base_of(module.base_layer) if "base_layer" in module._modules else module  # type: ignore[arg-type]


def is_layer(module: nn.Module) -> bool:
    return isinstance(base_of(module), (nn.Linear, nn.Embedding)) or is_conv1d(base_of(module))


def _targets(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """Modules and parameters that a rule can name. A layer stands for all that is in it."""
    yield name, module
    if not is_layer(module):
        prefix = f"{name}." if name else ""
        yield from module.named_parameters(name, recurse=False)
        for key, child in module.named_children():
            yield from _targets(child, prefix + key)


def _own_plan(model: nn.Module) -> dict[str, str]:
    """Styles by regular expression. The transformers models may lie deep inside a client's wrapper."""
    plan: dict[str, str] = {}
    for name, module in model.named_modules():
        entries = vars(module).get("_tp_plan") or getattr(type(module), "_tp_plan", None) or vars(module).get("tp_plan")
        for key, style in (entries or {}).items():
            pattern = re.escape(f"{name}.{key}" if name else key).replace(r"\*", r"[^.]+")
            plan.setdefault(pattern, style)
    return plan


def _parts(spec: LayerSpec, name: str) -> tuple[int, ...] | None:
    """`shape` is (parts, -1), or has the parts' sizes in a list. Other entries only restate the weight's shape."""
    if spec.shape is None:
        return None
    sizes = next((entry for entry in spec.shape if isinstance(entry, list)), None)
    if sizes is None and len(spec.shape) == 2 and spec.shape.count(-1) == 1 and spec.partition_dim is None:
        sizes = [1] * max(entry for entry in spec.shape if isinstance(entry, int))
    if sizes is None:
        dim = spec.partition_dim if spec.partition_dim is not None else 0
        if not 0 <= dim < len(spec.shape):
            raise CannotSplit(name, f"partition_dim {dim} is outside the shape {spec.shape}")
        count = spec.shape[dim] if len(spec.shape) == 2 else spec.shape[dim - 1] if dim else 1
        sizes = [1] * (1 if count == -1 else count)  # type: ignore[operator]
    if not sizes or min(sizes) < 1:
        raise CannotSplit(name, f"the shape {spec.shape} gives no parts")
    return tuple(sizes)


def _from_specs(specs: list[LayerSpec], name: str, target: Any) -> Rule | None:
    for spec in specs:
        if any(re.match(pattern, each) for pattern in spec.patterns for each in (name, f"{name}.weight")):
            if spec.partition_type == "skip" or spec.grad_allreduce:
                return SKIP
            if is_layer(target) if isinstance(target, nn.Module) else len(shape_of(target)) == 3:
                return Rule(spec.partition_type, spec.gather_output, _parts(spec, name))
    return None


def _from_plan(plan: dict[str, str], name: str) -> Rule | None:
    style = next((style for pattern, style in plan.items() if re.fullmatch(pattern, name)), None)
    if style is not None and style not in _STYLES:
        raise CannotSplit(name, f"its tp_plan asks for {style!r}, which is not supported; give it a layer spec")
    return None if style is None else _STYLES[style]._replace(origin="plan")


def _from_names(name: str, target: Any) -> Rule | None:
    if isinstance(target, nn.Module) and not is_layer(target):
        return None
    if name.endswith(".sinks"):  # GPT-OSS and its kind learn one more attention logit for each head.
        return COLUMN
    return next((rule for pattern, rule in _KNOWN_NAMES.items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), None)


def _known_regions(model: nn.Module) -> dict[str, Rule]:
    targets = dict(_targets(model))
    layers = {name for name, target in targets.items() if isinstance(target, nn.Module) and is_layer(target)}
    rules: dict[str, Rule] = {}
    for owner, region in itertools.product(targets, _KNOWN_REGIONS):
        prefix = f"{owner}." if owner else ""
        *columns, row = region.split()
        if all(prefix + name in layers for name in (*columns, row)):
            rules |= {prefix + name: Rule("column", parts=_KNOWN_PARTS.get(name, (1,))) for name in columns}
            rules[prefix + row] = ROW
    return rules


def _ends(model: nn.Module, getter: str) -> list[nn.Module]:
    """The embeddings or the output layers of the transformers models in it."""
    found = []
    for module in model.modules():
        if hasattr(type(module), getter):
            try:
                found.append(getattr(module, getter)())
            except NotImplementedError:
                continue
    return found


def _covers_blocks(plan: dict[str, str], model: nn.Module, ends: list[nn.Module]) -> bool:
    """Whether the plan names a row layer that this model has, apart from its embedding and its output layer.

    A family has one plan, which may name only layers that a config leaves out, such as dense MLPs among experts.
    """
    rows = [pattern for pattern, style in plan.items() if "rowwise" in style and "embedding" not in style]
    names = (name for name, target in _targets(model) if not any(target is each for each in ends))
    return any(re.fullmatch(pattern, name) for name in names for pattern in rows)


def rules_for(model: nn.Module, config: TensorParallelConfig) -> dict[str, Rule]:
    """By the name of a module or of a bare parameter, in the model's order."""
    given = config.partition_config
    kinds = {getattr(vars(module).get("config"), "model_type", None) for module in model.modules()}
    specs = [spec for spec in given.layer_specs if not spec.model_types or kinds.intersection(spec.model_types)]
    plan = {} if config.preset_model else _own_plan(model)
    heads = _ends(model, "get_output_embeddings")
    inputs = _ends(model, "get_input_embeddings")
    by_name = not _covers_blocks(plan, model, [*heads, *inputs])
    # In latent attention all heads share a part of one layer's output, so that attention stays whole.
    latent = [pattern.rpartition(r"\.")[0] for pattern, style in plan.items() if style == "mla_kv_a_proj"]
    weights = [[getattr(each, "weight", None) for each in ends if each is not None] for ends in (heads, inputs)]
    splits_head = config.vocab_parallel_lm_head
    if splits_head is None and config.vocab_parallel_embedding and set(weights[0]) & set(weights[1]):
        splits_head = True
    known = _known_regions(model)
    rules: dict[str, Rule] = {}
    for name, target in _targets(model):
        rule = _from_specs(specs, name, target)
        is_head = name.rpartition(".")[2] == "lm_head" or any(target is each for each in heads)
        if rule is None and given.use_default_specs:
            # Losses and PEFT reach past these two, to the weight.
            if is_head or any(target is each for each in inputs):
                rule = SKIP if is_head else SCATTERED if config.vocab_parallel_embedding else None
            elif any(re.match(rf"{pattern}\.", name) for pattern in latent):
                rule = SKIP
            else:
                rule = _from_plan(plan, name)
                if rule is None and by_name and (guess := known.get(name) or _from_names(name, target)):
                    rule = guess._replace(origin="name")
        if is_head and splits_head is not None:
            rule = GATHERED if splits_head else SKIP
        linear = isinstance(target, nn.Module) and is_layer(target) and not isinstance(base_of(target), nn.Embedding)
        if rule is None and linear and given.strict_mode:
            raise CannotSplit(name, "no layer spec matches it, and strict_mode is on")
        if rule and rule.kind != "skip":
            rules[name] = rule
    if not rules:
        raise CannotSplit(
            type(model).__name__,
            "neither a tp_plan nor a layer spec matches any of its layers; list them in partition_config.layer_specs",
        )
    return rules
