"""Tiny models that generate, and the check that one generates what the plain model does."""

import copy

import torch
import transformers
from oracle import assert_same, device
from parallel import kit

_COMMON = {"vocab_size": kit.VOCABULARY, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
_SIZES = {**_COMMON, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
CONFIGS = {name: kit.CONFIGS[name] for name in ("llama", "qwen2", "gpt2")} | {
    "opt": transformers.OPTConfig(**_SIZES, ffn_dim=22, word_embed_proj_dim=16, max_position_embeddings=32),
    "gptj": transformers.GPTJConfig(**_SIZES, rotary_dim=2, n_positions=32),
    "bloom": transformers.BloomConfig(**_SIZES),
    "bert": transformers.BertConfig(**_SIZES, intermediate_size=22, is_decoder=True, max_position_embeddings=32),
    "t5": transformers.T5Config(
        **_COMMON, d_model=16, d_kv=4, d_ff=22, num_layers=1, num_heads=4, decoder_start_token_id=0
    ),
}


def blank(name):
    config = copy.deepcopy(CONFIGS[name])
    config.update({"use_cache": True, "eos_token_id": None})
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


def build(name):
    """The weights are large, so that tokens vary and depend on every layer."""
    model = blank(name)
    with torch.no_grad():
        for index, param in enumerate(model.parameters()):
            param.copy_(0.5 * torch.randn(param.shape, generator=torch.Generator().manual_seed(index)))
    return model.to(device())


def prompts(seed=0):
    return torch.randint(2, kit.VOCABULARY, (2, 4), generator=torch.Generator().manual_seed(seed)).to(device())


def generate(model, seed=0, length=5, **options):
    settings = {"max_new_tokens": length, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    ids = prompts(seed)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **options)
    return output.sequences, torch.stack(output.logits)


def assert_generates_alike(model, plain, seed=0, length=5, **options):
    expected = generate(plain, seed, length, **options | {"synced_gpus": False})
    assert_same(generate(model, seed, length, **options), expected, atol=2e-4)
