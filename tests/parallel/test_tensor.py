"""AutoTP against one process of plain PyTorch."""

import collections
import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    STAGES,
    WIDTH,
    Net,
    Recipe,
    Turn,
    assert_same,
    config_for,
    each_mode,
    labelled,
    linear,
    noise,
    on_ranks,
)
from parallel.kit import CONFIGS, VOCABULARY, check, language_model, language_recipe, next_token_loss, split, tokens
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed._comm.host import RanksOutOfStep
from deepspeed._sharding import shape_of
from deepspeed._utils.slices import divide_heads
from deepspeed.module_inject.layers import GatherReplacedLayerParams
from deepspeed.utils import groups

FIRST = Turn(0, 0, 0)


def specs(*entries, **more):
    listed = [{"patterns": [pattern], "partition_type": kind, **dict(*rest)} for pattern, kind, *rest in entries]
    return {"partition_config": {"layer_specs": listed, **more}}


def elements(model):
    return sum(shape_of(param).numel() for param in model.parameters())


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 12))
def test_each_query_head_has_one_rank_which_has_its_keys(kv_heads, group, ranks):
    if kv_heads * group < ranks:
        with pytest.raises(ValueError, match="cannot be divided"):
            divide_heads(kv_heads * group, kv_heads, ranks)
        return
    queries, keys = divide_heads(kv_heads * group, kv_heads, ranks)
    assert [head for run in queries for head in range(*run)] == list(range(kv_heads * group))
    for own, own_keys in zip(queries, keys, strict=True):
        needed = [head // group for head in range(*own)]
        assert needed and needed == torch.arange(*own_keys).repeat_interleave(len(needed) // len(set(needed))).tolist()


def test_combines_with_every_stage():
    """The families differ in their biases, ties and fused layers."""

    def one():
        for mode, name in [("0", "qwen2"), ("1", "gpt2"), ("2", "llama"), ("3", "llama"), ("3 tight", "gpt2")]:
            with labelled((mode, name)):
                check(split(language_recipe(name, gas=2), 2), mode)

    on_ranks(one, world=4)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_splits_each_family_at_any_size(size):
    def one(name):
        recipe = split(language_recipe(name, steps=1), size)
        engine = recipe.engine("1")
        whole = recipe.model()
        assert (engine.dp_world_size, engine.mp_world_size) == (1, size)
        assert groups.get_model_parallel_rank() == dist.get_rank()
        assert elements(engine.module) < 0.9 * elements(whole)
        assert_same(next_token_loss(engine, FIRST), next_token_loss(whole, FIRST), rtol=1e-5)
        check(recipe, "1", recipe.train(engine))

    def each():
        warnings.filterwarnings("error", ".*whole activations")
        for name in CONFIGS:
            if name != "phimoe":  # Its router draws at random.
                with labelled(name):
                    one(name)

    on_ranks(each, world=size)


def checkpointed(reentrant):
    model = language_model("qwen3")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def with_lora():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(language_model("llama"), config)


FUSED = specs(
    (".*qkv_proj", "column", {"shape": [[32, 16, 16], -1]}),
    (".*gate_up", "column", {"shape": [2, -1]}),
    (r".*(o|down)_proj\.weight$", "row"),
)
VARIANTS = {
    "zero.Init": split(language_recipe("qwen2", under_init=True), 2),
    "bf16": split(language_recipe("llama", dtype=torch.bfloat16), 2),
    "fp16": split(language_recipe("gpt2", dtype=torch.float16), 2),
    "offload": split(language_recipe("qwen3", zero={"offload_optimizer": {"device": "cpu"}}), 2),
    "reentrant": split(language_recipe("qwen3", build=lambda: checkpointed(True)), 2),
    "non-reentrant": split(language_recipe("qwen3", build=lambda: checkpointed(False)), 2),
    "lora": split(language_recipe("llama", build=with_lora), 2),
    "fused": split(language_recipe("phi3"), 2, **FUSED),
    "preset": split(language_recipe("qwen3"), 2, preset_model="llama"),
    "experts": split(language_recipe("mixtral"), 2, preset_model="mixtral"),
    "sinks": split(language_recipe("gpt_oss"), 2),
    "whole attention": split(language_recipe("qwen3"), 2, **specs((".*self_attn.*proj", "skip"))),
    "whole head": split(language_recipe("qwen2"), 2, ends=()),
    "split embedding": split(language_recipe("llama"), 2, vocab_parallel_embedding=True),
    "tied embedding": split(language_recipe("qwen2"), 2, ends=(), vocab_parallel_embedding=True),
    "constructor's state": split(language_recipe("llama", optimizer=lambda p: torch.optim.Adagrad(p, 0.1, 0, 0, 1)), 2),
}


# These do other work once stage 3 shards the weights. The rest only choose the layers, whatever the stage.
AT_EACH_STAGE = ("bf16", "fp16", "offload", "reentrant", "non-reentrant", "lora", "constructor's state")


@each_mode(["2", "3 tight"])
def test_variants(mode):
    def one():
        for variant in VARIANTS if mode == "3 tight" else AT_EACH_STAGE:
            with labelled(variant):
                check(VARIANTS[variant], mode)

    on_ranks(one, world=4)


def test_a_merged_adapter_leaves_a_model_that_is_still_split():
    def main():
        recipe = VARIANTS["lora"]
        merged = recipe.engine("0").module.merge_and_unload()
        assert_same(next_token_loss(merged, FIRST), next_token_loss(recipe.model(), FIRST), rtol=1e-5)

    run_ranks(main)


def test_patterns_split_any_module():
    def build():
        blocks = [linear(), nn.PReLU(), linear(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, 5)]
        return nn.Sequential(*blocks, nn.Linear(5, 5), nn.Softmax(-1), nn.Linear(5, WIDTH))

    layers = specs(("[04]$", "column"), ("[269]$", "row"), ("7$", "column", {"gather_output": True}))

    def one():
        for mode in STAGES:
            with labelled(mode):
                check(split(Recipe(build=build, clip=0.1), 2, **layers), mode)

    on_ranks(one, world=4)


def test_names_choose_the_layers_when_the_plan_names_none_that_the_model_has():
    def build():
        net = Net(lambda self, x: self.fc2(self.fc1(x).tanh()), fc1=nn.Linear(WIDTH, 8), fc2=nn.Linear(8, WIDTH))
        net.tp_plan = {"dense.up": "colwise", "dense.down": "rowwise"}
        return net

    def one():
        model = build()
        split(Recipe(), 2).engine("1", model)
        assert shape_of(model.fc1.weight) == (4, WIDTH)
        check(split(Recipe(build=build), 2), "1")

    run_ranks(one)


def test_tp_model_init_alone_is_enough_and_the_first_ranks_weights_win():
    def main():
        recipe = language_recipe("llama")
        model = recipe.model()
        with torch.no_grad():
            model.lm_head.weight += dist.get_rank()
            model.model.norm.weight += dist.get_rank()
        assert deepspeed.tp_model_init(model, 2, torch.float32) is model
        engine = check(recipe, "2", recipe.train(recipe.engine("2", model)))
        assert engine.autotp_size() == 2 and model.model.layers[0].mlp.up_proj.weight.shape == (11, 24)
        before = next_token_loss(engine, FIRST)
        assert_same(next_token_loss(recipe.engine("3", model), FIRST), before, rtol=1e-6)  # It is not split twice.
        config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
        engine, *_ = deepspeed.initialize(model=deepspeed.tp_model_init(recipe.model(), 2), config=config)
        assert engine.get_batch_info() == (4, 2, 2)

    run_ranks(main)


def test_different_batches_are_an_error():
    def main():
        engine = split(language_recipe("llama"), 2).engine("0")
        for ids in (tokens(Turn(0, 0, dist.get_rank())), tokens(FIRST, 4 + dist.get_rank())):
            with pytest.raises(RanksOutOfStep, match="(?s)same batch.*rank 1: input_ids"):
                engine(input_ids=ids)
            with pytest.raises(RanksOutOfStep, match="same batch"):
                engine.model(collections.UserDict(ids=ids))
        with pytest.raises(IndexError):
            split(language_recipe("qwen2"), 2).engine("0")(input_ids=torch.full((1, 2), VOCABULARY, device="cpu"))

    run_ranks(main)


def test_dropout_differs_between_heads_and_keeps_whole_activations_equal():
    def main():
        inside = []
        drop = nn.Dropout(0.5)
        drop.register_forward_hook(lambda _, args, output: inside.append(output.detach() == 0))
        net = nn.Sequential(nn.Dropout(0.5), nn.Linear(WIDTH, 64), drop, nn.Linear(64, WIDTH), nn.Dropout(0.5))
        engine = split(Recipe(), 2, **specs(("1", "column"), ("3", "row"))).engine("0", net)
        torch.manual_seed(dist.get_rank())
        return [engine(FIRST.x).detach() for _ in range(2)], inside[-2:]

    (outputs, masks), (other_outputs, other_masks) = run_ranks(main)
    assert_same(outputs, other_outputs)
    assert not torch.equal(masks[0], other_masks[0]) and not torch.equal(*masks)


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_generates_what_the_whole_model_does(name):
    def one():
        recipe, options = split(language_recipe(name), 2), {"max_new_tokens": 5, "use_cache": True, "pad_token_id": 0}
        found = recipe.engine("3").eval().generate(tokens(FIRST), **options)
        assert_same(found, recipe.model().eval().generate(tokens(FIRST), **options))

    on_ranks(one)


@each_mode(["1", "3 tight"])
def test_edits_and_whole_state_dicts_are_kept(mode):
    def one():
        recipe = split(language_recipe("gpt2"), 2)
        engine, plain = recipe.engine(mode), recipe.plain(2)
        doubled = {key: 2 * value for key, value in plain.module.state_dict().items()}
        for model in (engine.module, plain.module):
            model.load_state_dict(doubled)
            weight = model.transformer.h[0].attn.c_attn.weight
            with GatherReplacedLayerParams([weight], model), GatherReplacedLayerParams(weight, model):
                weight.data.copy_(noise(20, 60))
        check(recipe, mode, recipe.train(engine), plain.train())
        weight = engine.module.transformer.h[1].mlp.c_proj.weight
        with pytest.raises(RuntimeError, match="edited differently"), GatherReplacedLayerParams(weight, engine):
            weight.data[0] = engine.get_model_parallel_rank()
        with pytest.raises(RuntimeError, match="leave the block"), GatherReplacedLayerParams(weight, engine):
            next_token_loss(engine, FIRST)

    on_ranks(one, world=4)


def planned(**plan):
    model = language_model("llama")
    model._tp_plan = plan
    return model


PAIR = specs(("up", "column"), ("down", "row"))
IMPOSSIBLE = [
    (lambda: language_model("llama", num_attention_heads=1, num_key_value_heads=1), {}, "layers.0.self_attn: 1 att"),
    (lambda: nn.Sequential(linear()), {}, "Sequential: neither a tp_plan"),
    (lambda: planned(**{"model.norm": "ring"}), {}, "model.norm: its tp_plan asks for 'ring'"),
    (lambda: language_model("gpt2"), specs((".*c_attn", "column")), "c_attn: it has 60 outputs"),
    (lambda: language_model("gpt2"), specs((".*c_attn", "column", {"shape": [7, -1]})), "c_attn: its 60 features"),
    (lambda: language_model("gpt2"), specs(strict_mode=True, use_default_specs=False), "c_attn: no layer spec"),
    (lambda: language_model("qwen2"), specs((".*embed_tokens", "column")), "lm_head: its weight is tied"),
    (lambda: Net(None, up=nn.Linear(6, 1), down=nn.Linear(1, 6)), PAIR, "up: it has 1 feature"),
    (lambda: peft.get_peft_model(planned(), peft.LoraConfig(use_dora=True)), {}, "q_proj: it has the parameter"),
]


def test_what_cannot_be_split_is_named_and_left_whole():
    def main():
        for build, section, words in IMPOSSIBLE:
            model = build()
            before = copy.deepcopy(model.state_dict())
            with pytest.raises(ValueError, match=words):
                split(Recipe(), 2, **section).engine("1", model)
            assert_same(model.state_dict(), before)

        for between, words in ((nn.LayerNorm(8), "its forward fails"), (nn.Softmax(-1), "it computes something else")):
            net = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, 8), between, nn.Linear(8, WIDTH)))
            with pytest.raises(ValueError, match=f"cannot split 0: {words}"):
                split(Recipe(), 2, **specs(("0.0", "column"), ("0.2", "row"))).engine("3", net)(FIRST.x)
        reading = nn.Sequential(Net(lambda self, x: self.up(x) @ self.down.weight.T, up=linear(), down=linear()))
        with pytest.raises(ValueError, match="it computes something else"):
            split(Recipe(), 2, **specs((".*up", "column"), (".*down", "row"))).engine("1", reading)(FIRST.x)
        block = Net(lambda self, x, scale: self.down(self.up(x) * scale), up=linear(), down=linear())
        net = Net(lambda self, x: self.block(x, self.scale), block=block, scale=nn.Parameter(torch.ones(())))
        with pytest.raises(ValueError, match="block: a trainable value from outside"):
            split(Recipe(), 2, **specs((".*up", "column"), (".*down", "row"))).engine("1", net)(FIRST.x)

    run_ranks(main)


def test_bad_sizes_and_misuse():
    def main():
        recipe = language_recipe("llama")
        with pytest.raises(ValueError, match="autotp_size is 3, which does not divide the 2"):
            split(recipe, 3).engine("1")
        with pytest.raises(ValueError, match="tp_group is given, but autotp_size is not"):
            split(recipe, 0, tp={"tp_group": dist.group.WORLD}).engine("1")
        with pytest.raises(ValueError, match="sequence_parallel_size is 2, which does not divide the 1"):
            split(recipe.but(config={"sequence_parallel_size": 2}), 2).engine("1")
        with pytest.raises(ValueError, match="autotp_size is 4, but the model is split 2 ways"):
            deepspeed.tp_model_init(recipe.model(), 2, None, config_for("1", tensor_parallel={"autotp_size": 4}))
        model = split(recipe, 2).engine("1").module
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(model)
        model.forward = model.model.forward
        with pytest.warns(UserWarning, match="vocab_parallel_lm_head"):
            model(tokens(FIRST))
        with pytest.raises(NotImplementedError, match="output_attentions"):
            model(tokens(FIRST), output_attentions=True)

    run_ranks(main)
