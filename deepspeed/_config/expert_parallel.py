"""The config's `expert_parallel` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from .base import Count, Positive, Real, Section, hint, lower, refused, works

Preset = Literal["deepseek_v2", "deepseek_v3", "minimax_m3", "mixtral", "qwen3_5_moe", "qwen3_moe"]
_FOUND = "The experts are found from the model."
_OWN_ROUTER = "The model's own router runs."


def _checked(what: str, default: Any = None) -> Any:
    return works(default, f"Checked against the model's {what}.")


class ExpertParallelConfig(Section):
    """Upstream builds a router from these keys. Here the model's own runs, so they are only checked against it."""

    enabled: bool = works(False, "Divide the experts of a transformers model among ranks.")
    autoep_size: Positive = works(1, "The ranks that have each expert once. It must divide the number of experts.")
    top_k: Positive | None = _checked("number of experts for a token")
    route_norm: bool | None = _checked("`norm_topk_prob`")
    route_scale: Real = _checked("`routed_scaling_factor`, unless it is 1", 1.0)
    routed_scaling_factor: Real | None = _checked("key of that name")
    num_expert_groups: Count | None = _checked("`n_group`")
    num_limited_groups: Count | None = _checked("`topk_group`")
    score_func: Literal["softmax", "sigmoid"] | None = _checked("`scoring_func`")
    preset_model: Annotated[Preset | None, BeforeValidator(lower)] = hint(None, _FOUND)
    moe_layer_pattern: str | None = hint(None, _FOUND)
    expert_pattern: str | None = hint(None)
    expert_w1: str | None = hint(None)
    expert_w2: str | None = hint(None)
    expert_w3: str | None = hint(None)
    expert_activation: str | None = hint(None, "The model's own experts run.")
    num_experts_attr: str | None = hint(None)
    router_pattern: str | None = hint(None, _OWN_ROUTER)
    top_k_attr: str | None = hint(None)
    has_shared_experts: bool | None = hint(None, "Shared experts are dense layers, which every rank runs.")
    shared_experts_pattern: str | None = hint(None)
    shared_experts_gate_pattern: str | None = hint(None)
    use_grouped_mm: bool = hint(True, "The model's `experts_implementation` chooses the products.")
    disable_triton_grouped_mm: bool = hint(False)
    combine_impl: str | None = hint(None)
    row_weighting_impl: str | None = hint(None)
    gate_up_impl: str = hint("separate")
    overlap_weight_grad: bool = hint(False)
    deferred_dw_flush_period: Count = hint(1)
    deferred_dw_rows_per_expert: Count = hint(0)
    skip_recompute_combine: bool = hint(False)
    async_split_plan: bool = hint(False)
    validate_folding_routing: bool = hint(False)
    comm_backend: Literal["comm", "deepep"] = hint("comm", "Tokens travel by torch's all-to-all.")
    comm_num_sm: Count = hint(12)
    comm_qp_margin: Count = hint(4)
    comm_max_tokens_per_rank: Count = hint(0)
    score_apply: Literal["pre", "post"] | None = refused(
        None, 'Weighting the inputs of experts ("pre"), and not their outputs.', on=lambda when: when == "pre"
    )
    expert_tensor_parallel_size: Positive = refused(1, "Splitting each expert among ranks.")
    load_balance_coeff: Real | None = refused(None, "A bias that balances the load, which upstream refuses too.")
