"""Ulysses against one process that sees each document whole, and alone."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import (
    STAGES,
    Recipe,
    Turn,
    assert_same,
    device,
    labelled,
    logged,
    loss_of,
    noise,
    on_ranks,
)
from parallel.kit import check, language_model, language_recipe, tokens
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from deepspeed.sequence.layer import DistributedAttention
from deepspeed.utils import groups

# The documents of each of two rows of 11 tokens. A negative length is padding.
LAYOUTS = {
    "plain": [[11], [11]],
    "packed": [[3, 1, 7], [6, 5]],
    "padded last": [[4, -7], [11]],
    "padded first": [[-6, 5], [-1, 4, 5, -1]],
}


def documents(layout):
    for row, sizes in enumerate(layout):
        edges = itertools.pairwise([0, *itertools.accumulate(map(abs, sizes))])
        yield from ((row, slice(*edge)) for edge, size in zip(edges, sizes, strict=True) if size > 0)


def batch_of(layout, turn):
    ids = tokens(turn)
    positions, mask, labels = torch.zeros_like(ids), torch.zeros_like(ids), torch.full_like(ids, -100)
    for row, span in documents(layout):
        positions[row, span], mask[row, span] = torch.arange(span.stop - span.start), 1
        labels[row, span.start + 1 : span.stop] = ids[row, span.start + 1 : span.stop]
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    return batch if mask.all() else batch | {"attention_mask": mask}


def sequence_recipe(name, layout, **changes):
    def micro(net, backward, turn):
        if isinstance(net, deepspeed.DeepSpeedEngine):
            group = groups._get_sequence_parallel_group()
            [share, *_] = UlyssesSPDataLoaderAdapter(
                [batch_of(layout, turn)], group.rank(), group, group.size(), device()
            )
            labels = share.pop("shift_labels")
            total = F.cross_entropy(net(**share).logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        else:
            alone = [tokens(turn)[row, span] for row, span in documents(layout)]
            total = sum(
                F.cross_entropy(net(ids[None]).logits[0, :-1].float(), ids[1:], reduction="sum") for ids in alone
            )
        backward(total / 20)

    return language_recipe(name, micro=micro, **changes)


def register(model, size, **options):
    return UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size, 2, **options)


def check_sequence(recipe, mode, size):
    plain, model = recipe.plain(dist.get_world_size() // size), recipe.model()
    plain.module.set_attn_implementation("eager")
    engine = recipe.engine(mode, model, mpu=register(model, size))
    assert (engine.dp_world_size, engine.train_batch_size()) == (plain.world, 4 * recipe.gas * plain.world)
    return check(recipe, mode, recipe.train(engine), plain.train())


def test_combines_with_every_stage():
    def one():
        for mode, name in zip(STAGES, ["gpt2", "llama", "qwen2", "llama"], strict=True):
            with labelled((mode, name)):
                check_sequence(sequence_recipe(name, LAYOUTS["packed"], gas=2), mode, 2)

    on_ranks(one, world=4)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_any_size_family_and_layout(size):
    def one():
        # The two that differ in their masks meet every layout. The others differ in how their heads divide.
        cases = [*itertools.product(["llama", "mistral"], LAYOUTS), ("qwen3", "packed"), ("gpt2", "padded first")]
        for name, layout in cases:
            with labelled((name, layout)):
                check_sequence(sequence_recipe(name, LAYOUTS[layout], steps=1), "1", size)

    on_ranks(one, world=size)


def test_recomputation_and_16_bits():
    def checkpointed(reentrant):
        model = language_model("llama")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    variants = {
        "reentrant": {"build": lambda: checkpointed(True)},
        "non-reentrant": {"build": lambda: checkpointed(False)},
        "fp16": {"dtype": torch.float16},
    }

    def one():
        for variant, changes in variants.items():
            with labelled(variant):
                check_sequence(sequence_recipe("llama", LAYOUTS["packed"], **changes), "3 tight", 2)

    on_ranks(one)


def flash_stand_in(module, query, key, value, mask, cu_seq_lens_q=None, max_length_q=None, **_):
    """Has the interface of flash attention in transformers, which needs a GPU."""
    assert mask is None and (cu_seq_lens_q is None or (len(query), cu_seq_lens_q.diff().max()) == (1, max_length_q))
    edges = [0, query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    parts = [[each[:, :, low:high] for each in (query, key, value)] for low, high in itertools.pairwise(edges)]
    outputs = [F.scaled_dot_product_attention(*three, is_causal=True, enable_gqa=True) for three in parts]
    return torch.cat(outputs, 2).transpose(1, 2), None


@pytest.mark.parametrize("name", LAYOUTS)
def test_flash_attention_gets_the_edges_of_whole_documents(name):
    def one():
        batch, own = batch_of(LAYOUTS[name], Turn(0, 0, 0)), [slice(0, 4), slice(4, 11)][dist.get_rank()]
        three = [noise(2, heads, 11, 4, seed=seed) for seed, heads in enumerate((6, 2, 2))]
        attention = UlyssesSPAttentionHF(flash_stand_in, 2, 6, 4, 2, 1, dist.group.WORLD)
        mask = batch["attention_mask"][:, own] if "attention_mask" in batch else None
        local = {"position_ids": batch["position_ids"][:, own], "cu_seq_lens_q": torch.tensor([0, 1])}
        found = attention(nn.Module(), *(each[:, :, own] for each in three), mask, **local)[0]
        expected = torch.full((2, 11, 6, 4), torch.nan, device=device())
        for row, span in documents(LAYOUTS[name]):
            expected[row, span] = flash_stand_in(None, *(each[row : row + 1, :, span] for each in three), None)[0][0]
        real = ~expected[:, own].isnan()
        assert_same(found[real], expected[:, own][real], atol=1e-5)

    on_ranks(one)


@pytest.mark.parametrize("batch_dim", [0, 1])
def test_distributed_attention(batch_dim):
    def attend(query, key, value, scale):
        three = (each.movedim(batch_dim, 0).transpose(1, 2) for each in (query, key, value))
        output = F.scaled_dot_product_attention(*three, is_causal=True, enable_gqa=True, scale=scale)
        output = output.transpose(1, 2).movedim(0, batch_dim)
        return output.flatten(2) if batch_dim else output

    def main():
        def own(tensor):
            return tensor.tensor_split(3, 1 - batch_dim)[dist.get_rank()]

        angles = noise(7, 1, 1, 1)
        whole = [noise(7, 2, n, 4, seed=s).movedim(1, batch_dim).requires_grad_() for s, n in enumerate((8, 2, 2))]
        local = [own(each).detach().requires_grad_() for each in whole]
        tables = tuple(table.expand(7, 1, 1, 2) for table in (angles.cos(), angles.sin()))
        found = DistributedAttention(attend, dist.group.WORLD)(*local, batch_dim, tables, scale=0.3)

        def turned(tensor):
            pair = torch.view_as_complex(tensor[..., :2].contiguous()) * (1j * angles[..., 0]).exp().movedim(
                1, batch_dim
            )
            return torch.cat([torch.view_as_real(pair), tensor[..., 2:]], -1)

        expected = attend(turned(whole[0]), turned(whole[1]), whole[2], 0.3)
        for output in (found, expected):
            output.square().sum().backward()
        assert_same([found, *(t.grad for t in local)], [own(expected), *(own(t.grad) for t in whole)], atol=1e-4)

    run_ranks(main, world=3)


@pytest.mark.parametrize("way, mode", [("config", "3 tight"), ("mesh_param", "0"), ("module", "2")])
def test_gradients_are_summed_over_the_sequence_and_averaged_over_the_data(mode, way):
    def micro(net, backward, turn):
        if isinstance(net, deepspeed.DeepSpeedEngine):  # A plain backward gets the same factor.
            loss = loss_of(net(turn.x.chunk(2)[groups._get_sequence_parallel_rank()])) / 2
            loss.backward() if turn.step else backward(loss)
        else:
            backward(loss_of(net(turn.x)))

    def one():
        recipe = Recipe(micro=micro, gas=2, config={"sequence_parallel_size": 2} if way == "config" else {})
        if way == "module":
            parallel_state_sp.initialize_sequence_parallel(2)
        arguments = {"mesh_param": {"mesh_param": (2, 2)}, "module": {"mpu": parallel_state_sp}}.get(way, {})
        check(recipe, mode, recipe.train(recipe.engine(mode, **arguments)))
        with pytest.raises(ValueError, match="data_parallel_size is 3"):
            recipe.engine(mode, mesh_param=(3, 2))

    on_ranks(one, world=4)


@pytest.mark.parametrize(
    "keys, expected",
    [
        ({}, torch.float32),
        ({"seq_parallel_communication_data_type": "bf16"}, torch.bfloat16),
        ({"seq_parallel_communication_data_type": "bf16", "communication_data_type": "fp16"}, torch.float16),
    ],
    ids=["default", "own key", "both keys"],
)
def test_gradients_travel_in_the_dtype_asked_for(keys, expected):
    def one():
        recipe = Recipe(dtype=torch.bfloat16, config={"sequence_parallel_size": 2, **keys}, steps=1)
        engine, seen = recipe.engine("2"), set()
        transport = engine.sharding.coordinator.transport
        transport.reduce_scatter = lambda buffer, *more, **named: (
            seen.add(buffer.dtype) or type(transport).reduce_scatter(transport, buffer, *more, **named)
        )
        recipe.train(engine)
        assert seen == {expected}

    on_ranks(one)


def test_the_loader_shares_every_ranks_batches():
    def main():
        rank = dist.get_rank()
        rows = [torch.arange(5 + rank + step)[None] + 10 * rank for step in range(2 - rank)]
        batches = [{"input_ids": ids, "labels": ids, "source": rank} for ids in rows]
        loader = UlyssesSPDataLoaderAdapter(batches, rank, dist.group.WORLD, 2, "cpu")
        for bad, words in ([torch.ones(1, 4)], "be a dict"), ([{"input_ids": torch.ones(1, 1)}], "1 token"):
            with pytest.raises((TypeError, ValueError), match=words):
                next(UlyssesSPDataLoaderAdapter(bad, rank, dist.group.WORLD, 2, "cpu"))
        packed = [{"input_ids": torch.ones(1, 4), "cu_seq_lens_q": torch.tensor([0, 3, 4])}]
        share = next(UlyssesSPDataLoaderAdapter(packed, rank, dist.group.WORLD, 2, "cpu"))
        assert share["position_ids"].tolist() == [[[0, 1]], [[2, 0]]][rank]
        return list(loader)

    shares = list(zip(*run_ranks(main), strict=True))
    assert [first["source"] for first, _ in shares] == [0, 1, 0] and "labels" not in shares[0][0]
    for (first, second), ids in zip(shares, (range(5), range(10, 16), range(6)), strict=True):
        whole = {key: torch.cat([first[key], second[key]], 1)[0].tolist() for key in first.keys() - {"source"}}
        assert whole == {"input_ids": [*ids], "position_ids": [*range(len(ids))], "shift_labels": [*ids[1:], -100]}


def test_a_second_model_a_window_in_the_mask_and_unshared_batches():
    def main():
        rank, ids, teacher = dist.get_rank(), tokens(Turn(0, 0, 0), 12), language_model("phimoe").to(device()).eval()
        own, mask = slice(6 * rank, 6 * rank + 6), (torch.arange(12, device=device()) >= 7 * rank).expand(2, 12)
        mask = mask & (torch.arange(12, device=device()) < 4 + 8 * rank)
        expected, padded = teacher(ids).logits, teacher(ids, attention_mask=mask).logits
        register(language_model("llama"), 2)
        found = teacher(ids[:, own], position_ids=torch.arange(12, device=device())[None, own]).logits
        assert_same(found, expected[:, own], atol=1e-4)
        assert_same(teacher(ids, attention_mask=mask).logits[mask], padded[mask], atol=1e-4)  # As Trainer evaluates.

    run_ranks(main)


def test_evaluation_can_go_without_it_and_misuse_is_named():
    def main():
        model, ids = language_model("llama").to(device()), tokens(Turn(0, 0, 0))
        expected = model.eval()(ids).logits
        assert register(model, 1) is None
        with pytest.raises(ValueError, match="not 'eager'"):
            UlyssesSPAttentionHF.register_with_transformers(model, "eager", 2, 1)
        with pytest.raises(ValueError, match="1 attention head"):
            register(language_model("llama", num_attention_heads=1, num_key_value_heads=1), 2)
        mpu = register(model, 2, disable_in_eval=True)
        with pytest.raises(ValueError, match="registered for the attention 'sdpa', but the model uses {'eager'}"):
            Recipe().engine("0", language_model("llama", _attn_implementation="eager"), mpu=mpu)
        if dist.get_rank():  # It does not wait for the other rank.
            assert_same(model(ids).logits, expected)
            with pytest.warns(UserWarning, match="one rank's share"):
                model(ids, position_ids=torch.arange(11, 22, device=device())[None])
        with logged() as messages:
            model.train()(ids)
        assert dist.get_rank() or "position_ids start at 0" in messages[0]
        growing = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        longer = language_model("llama", rope_parameters=growing, max_position_embeddings=16).to(device())
        with pytest.raises(NotImplementedError, match="Beyond 16 positions"):
            longer(ids, position_ids=torch.arange(11, device=device())[None] + 11 * dist.get_rank())
        with pytest.raises(NotImplementedError, match="cached keys"):
            model.generate(ids, max_new_tokens=2, use_cache=True, min_new_tokens=2)

    run_ranks(main)
