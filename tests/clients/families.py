"""Sweeps the model families of transformers, each in a tiny form, through stage 3, tensor and expert parallelism.

    python tests/clients/families.py [FAMILY...]

A family passes if one step of SGD on two ranks gives the loss and the weights of plain PyTorch. The whole list takes
about a quarter of an hour, so the test suite runs only a few.
"""

import collections
import inspect
import math
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist
import transformers as hf
from ranks import RankFailed, run_ranks
from transformers.integrations import HfDeepSpeedConfig

import deepspeed
from deepspeed.module_inject.layers import GatherReplacedLayerParams

VOCABULARY = 64
IMAGE_SIZE = 96
MOST_PARAMETERS = 3_000_000
TEXT_KINDS = (hf.AutoModelForSeq2SeqLM, hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM)
KINDS = (
    hf.AutoModelForSpeechSeq2Seq,
    *TEXT_KINDS,
    hf.AutoModelForImageTextToText,
    hf.AutoModelForImageClassification,
    hf.AutoModelForAudioClassification,
)
# The value that each of these settings gets, in any config that has it.
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size projection_dim word_embed_proj_dim "
    "out_hidden_size lru_width mamba_d_ssm codebook_dim",
    IMAGE_SIZE: "image_size",
    24: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff "
    "intermediate_size_mlp dense_intermediate_size",
    8: "head_dim d_kv d_head kv_channels v_head_dim kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "linear_key_head_dim linear_value_head_dim global_head_dim hidden_size_per_layer_input patch_size num_mel_bins "
    "max_source_positions state_size mamba_d_state chunk_size mamba_chunk_size mamba_n_heads",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts rotary_dim num_conv_pos_embeddings num_conv_pos_embedding_groups",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configs leave these unset, although their models cannot do without.
_NEEDED = ("num_experts_per_tok", "num_key_value_heads", "n_routed_experts", "n_group", "topk_group")


def _shrunk(config):
    """The arguments that make a small config of this kind, for a model that draws nothing at random."""
    arguments = {}
    for name, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            arguments[name] = {"model_type": value.model_type, **_shrunk(value)}
        elif name in SIZES and (type(value) is int or (value is None and name in _NEEDED)):
            arguments[name] = SIZES[name]
        elif type(value) is int and name.endswith(("_token_id", "_token_index")):
            arguments[name] = min(value, 2 if name.startswith(("pad", "bos", "eos", "decoder")) else VOCABULARY - 1)
        elif type(value) is float and any(word in name for word in ("drop", "jitter", "mask_time_prob")):
            arguments[name] = 0.0
        elif name in ("conv_dim", "hidden_sizes", "depths") and value:
            arguments[name] = [1 if name == "depths" else 32] * len(value)
        elif name == "use_cache":
            arguments[name] = False
        elif name == "rope_parameters" and value and "rope_theta" in value and _has_three_axes(config):
            arguments[name] = {**value, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    return arguments


def _source_has(config_class, text):
    folder = Path(inspect.getfile(config_class)).parent
    return any(text in path.read_text(encoding="utf-8") for path in folder.glob("modeling_*.py"))


def _has_three_axes(config):
    """Whether its rotary table is divided among time, height and width, in sections that must fit the head's size."""
    return _source_has(type(config), "mrope_section")


def _batch(kind, config):
    draw = torch.Generator().manual_seed(0)
    ids = torch.randint(3, VOCABULARY - 1, (2, 8), generator=draw)
    if kind is hf.AutoModelForImageClassification:
        return {"pixel_values": torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE, generator=draw), "labels": ids[:, 0] % 2}
    if kind is hf.AutoModelForAudioClassification:
        return {"input_values": torch.randn(2, 800, generator=draw), "labels": ids[:, 0] % 2}
    if kind is hf.AutoModelForSpeechSeq2Seq:
        return {"input_features": torch.randn(2, 8, 16, generator=draw), "labels": ids, "decoder_input_ids": ids}
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    decoder = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    return {"input_ids": ids, "attention_mask": mask, "labels": ids, **decoder}


def kind_of(family):
    """The first of KINDS that has the family, or None."""
    return next((kind for kind in KINDS if family in kind._model_mapping._model_mapping), None)


def reference(family, folder):
    """Saves a tiny model. Returns its loss, its weights before and after a step, and the names of the frozen ones."""
    kind = kind_of(family)
    config = hf.AutoConfig.for_model(family, **_shrunk(hf.AutoConfig.for_model(family)))
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    made = kind.from_config(config, dtype=torch.float32)
    made.save_pretrained(folder)
    frozen = {name for name, param in made.named_parameters() if not param.requires_grad}
    model = _loaded(kind, folder, frozen)
    before = _weights(model)
    torch.manual_seed(0)
    loss = model(**_batch(kind, config)).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    after = _weights(model)
    if not all(value.isfinite().all() for value in after.values()):
        raise ValueError("its gradients are not finite")
    return loss.item(), before, after, frozen


def _loaded(kind, folder, frozen):
    """Without ZeRO, transformers unfreezes what it loads."""
    model = kind.from_pretrained(folder).train()
    for name, param in model.named_parameters():
        param.requires_grad_(name not in frozen)
    return model


def _weights(model):
    with GatherReplacedLayerParams(model.parameters()):
        return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def check(family, folder, expected, tensor_parallel, expert_parallel=False):
    """On every rank: load the model, take the reference's step, and compare. Returns the model."""
    kind = kind_of(family)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}
    if tensor_parallel:
        config["tensor_parallel"] = {"autotp_size": dist.get_world_size()}
    else:
        nothing_kept = ("param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
        config["zero_optimization"] = {"stage": 3, **{f"stage3_{key}": 0 for key in nothing_kept}}
    if expert_parallel:
        config["expert_parallel"] = {"enabled": True, "autoep_size": dist.get_world_size()}
    _switch = HfDeepSpeedConfig(config)
    loss, before, after, frozen = expected
    model = _loaded(kind, folder, frozen)
    torch.testing.assert_close(_weights(model), before, rtol=0, atol=0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    assert not expert_parallel or any(hasattr(param, "group_name") for param in model.parameters())
    torch.manual_seed(0)
    found = engine(**{key: value.to(engine.device) for key, value in _batch(kind, model.config).items()}).loss
    engine.backward(found)
    engine.step()
    assert math.isclose(found.item(), loss, rel_tol=1e-4), f"the loss is {found.item()}, not {loss}"
    steps = {name: (after[name] - before[name]).norm() for name in after}
    for name, value in _weights(model).items():
        error = (value - after[name]).norm()
        assert error <= 1e-2 * steps[name] + 1e-5 * max(steps.values()), f"{name} is off by {error / steps[name]:.0%}"
    return model


def _outcome(*arguments):
    """A word for what `check` does on this rank, and the cause."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check(*arguments)
        except ValueError as error:
            if "cannot split" not in str(error):
                raise
            return "refused", str(error)
    gathers = [str(each.message) for each in caught if "whole activations" in str(each.message)]
    return ("passes, gathering", gathers[0]) if gathers else ("passes", "")


def _last_line(error):
    lines = str(error).splitlines()
    return next((line for line in reversed(lines) if "Error" in line.partition(":")[0]), lines[-1])[:200]


def sweep(family):
    """Yields the name of each check, its outcome and the cause."""
    kind = kind_of(family)
    with tempfile.TemporaryDirectory() as folder:
        try:
            expected = reference(family, folder)  # In this process, so that the ranks inherit what it imports.
        except Exception:
            yield "plain PyTorch", "has no tiny form", _last_line(traceback.format_exc())
            return
        checks = {"stage 3": (False, False)}
        if kind in TEXT_KINDS:
            checks["tensor parallelism"] = (True, False)
        has_stacks = any("experts." in name and value.dim() == 3 for name, value in expected[1].items())
        if has_stacks and _source_has(hf.CONFIG_MAPPING[family], "@use_experts_implementation"):
            checks["expert parallelism"] = (False, True)
        for name, switches in checks.items():
            try:
                outcome = run_ranks(_outcome, family, folder, expected, *switches, timeout=60)[0]
            except RankFailed as error:
                outcome = "fails", _last_line(error)
            yield name, *outcome


def main():
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    found = collections.defaultdict(list)
    for family in sys.argv[1:] or filter(kind_of, sorted(hf.CONFIG_MAPPING.keys())):
        for name, outcome, cause in sweep(family):
            print(family, name, outcome, cause, sep=" | ", flush=True)
            found[name, outcome].append(family)
    for (name, outcome), families in sorted(found.items()):
        print(f"\n{name}, {outcome}: {len(families)}\n{' '.join(families)}")


if __name__ == "__main__":
    main()
