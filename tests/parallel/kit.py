"""Tiny transformers models with awkward sizes, as recipes for the oracle."""

import copy

import torch
import torch.nn.functional as F
import transformers
from oracle import Recipe, assert_same, device

import deepspeed
from deepspeed.module_inject.layers import GatherReplacedLayerParams

VOCABULARY = 37
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": None, "eos_token_id": 1, "bos_token_id": None, "use_cache": False}


def _decoder(heads, kv_heads, **more):
    sizes = {"hidden_size": 4 * heads, "intermediate_size": 22, "num_hidden_layers": 2, "head_dim": 4}
    return {**_COMMON, **sizes, "num_attention_heads": heads, "num_key_value_heads": kv_heads, **more}


_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONFIGS = {
    "llama": transformers.LlamaConfig(**_decoder(6, 3, attention_bias=True, mlp_bias=True)),
    "qwen2": transformers.Qwen2Config(**_decoder(8, 2, tie_word_embeddings=True, pad_token_id=30)),
    "qwen3": transformers.Qwen3Config(**_decoder(4, 1)),  # A norm over each head.
    "gpt2": transformers.GPT2Config(n_embd=20, n_head=5, n_layer=2, n_positions=32, **_NO_DROPOUT, **_COMMON),
    "phi3": transformers.Phi3Config(**_decoder(8, 4)),  # Fused queries, keys and values, and fused gate and up.
    "mistral": transformers.MistralConfig(**_decoder(4, 2, sliding_window=5)),
    "phimoe": transformers.PhimoeConfig(**_decoder(4, 2, num_local_experts=2, intermediate_size=8, sliding_window=3)),
    # A learned logit for each head, and experts whose weights are interleaved.
    "gpt_oss": transformers.GptOssConfig(**_decoder(6, 3, num_local_experts=4, intermediate_size=4, sliding_window=5)),
    "mixtral": transformers.MixtralConfig(**_decoder(4, 2, num_local_experts=2, intermediate_size=8)),
}


def language_model(name, **changes):
    config = copy.deepcopy(CONFIGS[name])
    config.update(changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with deepspeed.zero.GatheredParameters(model.parameters()), torch.no_grad():
        for index, param in enumerate(model.parameters()):  # Biases start at zero, where a wrong one would not show.
            param.copy_(0.3 * torch.randn(param.shape, generator=torch.Generator().manual_seed(index), device="cpu"))
    return model


def tokens(turn, length=11):
    seed = torch.Generator().manual_seed(turn.step * 1000 + turn.micro * 50 + turn.rank)
    return torch.randint(VOCABULARY, (2, length), generator=seed, device="cpu").to(device())


def next_token_loss(net, turn):
    ids = tokens(turn)
    return F.cross_entropy(net(input_ids=ids).logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def language_recipe(name, **changes):
    settings = {"micro": lambda net, backward, turn: backward(next_token_loss(net, turn)), "clip": 0.5, "steps": 2}
    return Recipe(build=lambda: language_model(name), **settings).but(**changes)


def split(recipe, size, ends=(("vocab_parallel_lm_head", True),), **section):
    """With the output layer too, unless `ends` is empty."""
    return recipe.but(config={**recipe.config, "tensor_parallel": {"autotp_size": size, **dict(ends), **section}})


def check(recipe, mode, engine=None, plain=None):
    """Train, unless an engine is given that has. Compares the weights and the last gradient norm."""
    engine = engine or recipe.train(recipe.engine(mode))
    plain = plain or recipe.plain(engine.dp_world_size).train()
    with GatherReplacedLayerParams(engine.module.parameters(), engine.module):
        recipe.compare(engine, plain)
    assert_same(engine.get_global_grad_norm(), plain.norms[-1], rtol=1e-4 if recipe.dtype == torch.float32 else 0.03)
    return engine
