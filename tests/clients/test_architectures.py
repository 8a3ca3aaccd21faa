"""Models of transformers that treat their weights in unusual ways, loaded and trained with nothing left gathered."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from clients.common import ADAM, CLIP, TIGHT, VOCABULARY, alone, assert_same, plain_steps, tokens, weights
from ranks import run_ranks
from transformers.integrations import HfDeepSpeedConfig

import deepspeed

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
HEADS = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
SEQ2SEQ = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
SEQ2SEQ |= {"d_model": 16, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 0}
SEQ2SEQ |= {key: value for key, value in TEXT.items() if key not in SMALL}
WAVES = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}


def text(rows):
    return {"input_ids": rows, "labels": rows}


def signal(name, *shape, labels):
    return lambda rows: {
        name: (rows[:, :1] * torch.arange(torch.Size(shape).numel())).sin().view(-1, *shape),
        "labels": rows[:, labels],
    }


MODELS = {
    "gpt2": (hf.AutoModelForCausalLM, {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": VOCABULARY}, text),
    "bert": (hf.AutoModelForMaskedLM, TEXT, text),
    "deberta-v2": (hf.AutoModelForMaskedLM, TEXT | {"relative_attention": True, "pos_att_type": ["c2p"]}, text),
    "gemma3_text": (hf.AutoModelForCausalLM, HEADS, text),
    "qwen3_moe": (
        hf.AutoModelForCausalLM,
        HEADS | {"num_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 8},
        text,
    ),
    "gpt_oss": (hf.AutoModelForCausalLM, HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2}, text),
    "mamba": (hf.AutoModelForCausalLM, {"hidden_size": 16, "num_hidden_layers": 2, "vocab_size": VOCABULARY}, text),
    "bart": (hf.AutoModelForSeq2SeqLM, SEQ2SEQ, text),
    "wav2vec2": (
        hf.AutoModelForAudioClassification,
        SMALL | WAVES | {"num_labels": VOCABULARY, "mask_time_prob": 0.0},
        signal("input_values", 40, labels=1),
    ),
    "vit": (
        hf.AutoModelForImageClassification,
        SMALL | {"image_size": 8, "patch_size": 4, "num_labels": VOCABULARY},
        signal("pixel_values", 3, 8, 8, labels=1),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_trains_as_in_one_process(tmp_path, name):
    kind, sizes, inputs = MODELS[name]
    batches = tokens(12).split(4)

    @alone
    def plain():
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(name, **sizes)
        config.update({key: 0.0 for key, value in vars(config).items() if "drop" in key and isinstance(value, float)})
        kind.from_config(config).save_pretrained(tmp_path)
        return plain_steps(kind.from_pretrained(tmp_path), batches, lambda model, rows: model(**inputs(rows)).loss)

    def rank():
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, **TIGHT}
        config = {"train_batch_size": 4, "gradient_clipping": CLIP, "zero_optimization": zero}
        _switch = HfDeepSpeedConfig(config)
        model = kind.from_pretrained(tmp_path).train()
        assert all(param.numel() == 0 for param in model.parameters())
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for rows in batches:
            mine = inputs(rows.chunk(2)[dist.get_rank()])
            engine.backward(engine(**{key: value.to(engine.device).contiguous() for key, value in mine.items()}).loss)
            engine.step()
        return weights(model)

    expected = plain()["weights"][-1]
    assert_same(run_ranks(rank), [expected, expected], 1e-4)
