"""Inputs of checkpointed calls that wait on the host, or in shares on the tensor-parallel ranks."""

import contextlib
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from offload.kit import PLACES, needs_cpu, on
from oracle import assert_same, device, noise
from parallel.kit import check, language_model, language_recipe, next_token_loss, split
from ranks import run_ranks
from storages import live_bytes
from transformers import LlamaForCausalLM  # noqa: F401  The ranks inherit the import.
from transformers.modeling_layers import GradientCheckpointingLayer

import deepspeed
from deepspeed._comm.streams import streams_for
from deepspeed._utils.torch_internals import tensors_on
from deepspeed.runtime.activation_checkpointing.offload_activations import CheckpointHiddenStatesOffload

LAYERS = 5
checkpointing = deepspeed.checkpointing


def checkpointed(reentrant=False):
    model = language_model("llama", num_hidden_layers=LAYERS)
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    return model


def hidden_states_leave():
    ids = torch.arange(24, device=device()).view(2, 12)
    nbytes = 24 * 24 * 4
    cases = [
        (False, {}, [False] * 4 + [True]),
        (True, {"keep_last_count": 2, "use_pin_memory": False}, [False] * 3 + [True] * 2),
        (False, {"keep_last_count": 0, "max_fwd_stash_count": 0}, [False] * 5),
        (False, {"min_offload_bytes": nbytes + 1}, [True] * 5),
    ]
    for reentrant, options, stay in cases:
        model = checkpointed(reentrant).to(device()).train()
        model(ids, labels=ids).loss.backward()
        expected = [param.grad for param in model.parameters()]
        model.zero_grad()
        inputs = []
        for layer in model.model.layers:
            layer.register_forward_pre_hook(
                lambda _, args, to=inputs: to.append(weakref.ref(args[0].untyped_storage()))
            )
        with CheckpointHiddenStatesOffload(**options) as context:
            loss = model(ids, labels=ids).loss
        assert [bool(each() is not None and tensors_on(each())) for each in inputs] == stay, options
        loss.backward()
        assert_same([param.grad for param in model.parameters()], expected)
        assert context.stats.offloaded_bytes == context.stats.restored_bytes == stay.count(False) * nbytes
    assert "__call__" not in vars(GradientCheckpointingLayer)


def copies_overlap_compute():
    """Each copy starts before one layer computes, and the device waits for it only afterwards."""
    events = []
    streams = streams_for()
    copy = streams.copy

    def noted(lane, *tensors):
        events.append("(")
        pending = copy(lane, *tensors)
        finish = pending._finish
        pending._finish = lambda: (events.append(")"), finish())
        return pending

    streams.copy = noted
    model = checkpointed().to(device()).train()
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: events.append("L"))
    ids = torch.arange(24, device=device()).view(2, 12)
    with CheckpointHiddenStatesOffload():
        loss = model(ids, labels=ids).loss
    assert "".join(events) == "L(L()L()L()L)"
    events.clear()
    loss.backward()
    assert "".join(events) == "(L()L()L()L)L"
    del streams.copy


def in_an_engine():
    recipe = language_recipe("llama", build=checkpointed)
    plain = recipe.plain(dist.get_world_size()).train()
    for mode in ("2", "3 tight"):
        with CheckpointHiddenStatesOffload() as context:
            check(recipe, mode, plain=plain)
        assert context.stats.restored_tensors == recipe.steps * (LAYERS - 1)


def marked_by_hand():
    leaf = noise(64, 8).requires_grad_()
    with CheckpointHiddenStatesOffload(keep_last_count=0) as context:
        context.mark(marked := (leaf * 2).t())
        unmarked = marked.sin()
        result = unmarked.cos().sum()
        with pytest.raises(RuntimeError, match="entered already"), context:
            pass
    for _ in range(2):
        assert_same(*(torch.autograd.grad(y, leaf, retain_graph=True) for y in (result, (leaf * 2).sin().cos().sum())))
    assert context.stats.offloaded_tensors == 1
    unmarked.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        result.backward()
    with pytest.raises(ValueError, match="keep_last_count"):
        CheckpointHiddenStatesOffload(keep_last_count=-1)


def test_transformers_hidden_states_wait_on_the_host():
    def rank():
        if dist.get_rank() == 0:
            hidden_states_leave()
            copies_overlap_compute()
            marked_by_hand()
        in_an_engine()

    place, world = PLACES[-1]
    run_ranks(on, place, rank, world=world)


def chain(wrap, make_input):
    """The gradient of four calls, and the bytes that the forward leaves behind."""
    leaf = noise(401, 401).requires_grad_()
    before = live_bytes()
    x = make_input(leaf)
    for _ in range(4):
        x = wrap(lambda x, scale: (x * scale).sin(), x, scale=leaf.sum().tanh())
    loss = x.sum()
    del x
    held = (live_bytes() - before) / leaf.nbytes
    loss.backward(retain_graph=True)
    loss.backward()
    return leaf.grad, held


def shares():
    size = dist.get_world_size()
    rank = dist.get_rank()
    mpu = types.SimpleNamespace(
        get_model_parallel_group=lambda: dist.group.WORLD, get_model_parallel_world_size=lambda: size
    )

    def differs_in_one_sign(leaf):
        x = leaf * 1
        x[0, 0] *= -1 if rank == size - 1 else 1
        return x

    def nested(function, *args, **kwargs):
        return checkpointing.checkpoint(checkpointing.checkpoint, function, *args, **kwargs)

    cases = [
        (checkpointing.checkpoint, lambda leaf: leaf * 1, 4 / size),
        (nested, lambda leaf: (leaf * 1).t(), 4 / size),
        (checkpointing.checkpoint, differs_in_one_sign, 4),
        (checkpointing.checkpoint, lambda leaf: leaf[rank:] * 1, 4),
    ]
    for in_cpu in (False, True):
        section = {"partition_activations": True, "cpu_checkpointing": in_cpu}
        checkpointing.configure(mpu, {"activation_checkpointing": section})
        for wrap, make_input, inputs in cases:
            grad, held = chain(wrap, make_input)
            assert_same(grad, chain(lambda function, *args, **kwargs: function(*args, **kwargs), make_input)[0])
            assert in_cpu or held == pytest.approx(inputs, abs=0.07)  # The rest is random states.


@needs_cpu
def test_each_rank_keeps_a_share_of_what_all_have_alike():
    run_ranks(on, "delayed", shares, world=3)


def test_shares_under_autotp_and_stage_3():
    def build():
        model = language_model("llama")
        model._set_gradient_checkpointing(gradient_checkpointing_func=checkpointing.non_reentrant_checkpoint)
        return model

    def micro(net, backward, turn):
        inputs = []
        with contextlib.ExitStack() as hooks:
            for layer in getattr(net, "module", net).model.layers:
                note = lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
                hooks.enter_context(layer.register_forward_pre_hook(note))
            loss = next_token_loss(net, turn)
        assert [each() is None for each in inputs] == [checkpointing.is_configured()] * 2
        backward(loss)

    def rank():
        recipe = split(language_recipe("llama", build=build, micro=micro), 2)
        plain = recipe.plain(2).train()
        checkpointing.configure(None, partition_activations=True)
        check(recipe, "3 tight", plain=plain)

    run_ranks(rank, world=4)
