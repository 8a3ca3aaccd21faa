"""What stage 3 gathers as one, and what a step costs with the sizes that frameworks fill in."""

import collections
from unittest import mock

import pytest
import torch
import transformers
from ranks import run_ranks
from torch import nn

import deepspeed
import deepspeed.runtime.engine
from benchmarks.counting import Counter
from deepspeed._sharding.packing import find_blocks
from deepspeed.zero import TiledLinear

LAYERS, HIDDEN = 6, 32
AUTO = {"reduce_bucket_size": HIDDEN**2, "stage3_prefetch_bucket_size": int(0.9 * HIDDEN**2)}
SIZES = {
    "auto": {**AUTO, "stage3_max_live_parameters": 30_000, "stage3_max_reuse_distance": 0},
    "zeros": {**AUTO, "stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0},
}


def language_model(kind="llama", **more):
    shape = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=LAYERS, vocab_size=300, **shape, **more)
    return transformers.AutoModelForCausalLM.from_config(config)


def blocks_of(model, limit=10**9):
    blocks = find_blocks(model, {param: param.numel() for param in model.parameters()}, limit)
    return [name for name, module in model.named_modules() if module in blocks]


class Layer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.attention, self.inner = nn.Linear(8, 8), inner


def test_the_layers_of_a_decoder_are_blocks():
    assert blocks_of(language_model()) == [f"model.layers.{index}" for index in range(LAYERS)]


def test_an_encoder_and_a_decoder_of_one_class_are_not_blocks_but_their_layers_are():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=3, num_heads=4)
    expected = [f"{side}.block.{index}" for side in ("encoder", "decoder") for index in range(3)]
    assert blocks_of(transformers.T5Model(config)) == expected


def test_a_layer_keeps_its_list_of_experts():
    layers = [Layer(nn.ModuleList(nn.Linear(8, 8) for _ in range(5))) for _ in range(4)]
    assert blocks_of(nn.Sequential(*layers)) == ["0", "1", "2", "3"]


def test_a_block_is_cut_for_a_tiled_layer_and_above_the_limit():
    tiled = nn.Sequential(*(Layer(TiledLinear(8, 8, out_splits=2)) for _ in range(4)))
    assert blocks_of(tiled)[:2] == ["0.inner.linears.0.0", "0.inner.linears.1.0"]
    plain = nn.Sequential(*(Layer(nn.Linear(8, 8)) for _ in range(4)))
    assert len(blocks_of(plain, limit=144)) == 4 and not blocks_of(plain, limit=143)


def settled_engine(model, zero):
    """An engine whose plans are learned, and a function that takes one step."""
    zero = {"stage": 3, "stage3_param_persistence_threshold": HIDDEN, **zero}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    ids = torch.arange(8, device=engine.device)[None]

    def step():
        engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
        engine.step()

    for _ in range(2):
        step()
    return engine, step


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_each_block_is_one_collective_and_the_next_is_on_its_way(kind, sizes, monkeypatch):
    def main():
        engine, step = settled_engine(language_model(kind), SIZES[sizes])
        issued = []
        with Counter() as counter:
            for layer in engine.module.model.layers:
                layer.register_forward_hook(lambda *_: issued.append(counter.calls["all_gather"]))
            step()
        return collections.Counter(counter.calls), issued

    monkeypatch.setenv("DS_TRANSPORT", "collectives")
    calls, issued = run_ranks(main)[0]
    assert issued == [index + 3 for index in range(LAYERS)]  # The embedding, the layers so far, and one more.
    assert calls["reduce_scatter"] == LAYERS + 3  # With the embedding, the head and one bucket of norm weights.
    assert calls["all_gather"] <= 2 * (LAYERS + 2) + 1


def test_a_step_does_not_walk_the_tree_although_the_model_slices_its_layers():
    def main():
        engine, step = settled_engine(language_model(), AUTO)
        with mock.patch.object(engine.module, "named_modules", wraps=engine.module.named_modules) as walks:
            step()
        assert walks.call_count == 0

    run_ranks(main, world=1)
