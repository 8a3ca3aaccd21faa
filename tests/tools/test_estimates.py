"""The estimators against the bytes that ranks really hold, on the device, on the host and on disk."""

import gc
import re

import pytest
import torch
from offload import delayed
from offload.kit import needs_cpu
from ranks import run_ranks
from storages import live_bytes
from torch import nn

import deepspeed
from deepspeed._planning.estimates import FORMS, Choice, Counts, model_states
from deepspeed._sharding.offload.swap import is_swapped
from deepspeed._utils.torch_internals import plain_tensor_ops
from deepspeed.runtime.zero import stage3, stage_1_and_2

SIDE = 320  # A matrix is above the size that stage 3 keeps whole, and nothing needs padding.
GIB = 2**30
zero2, zero3 = stage_1_and_2.estimate_zero2_model_states_mem_needs, stage3.estimate_zero3_model_states_mem_needs


def build():
    model = nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(4)))
    model[1].requires_grad_(False)
    model[3].weight = model[2].weight
    return model


def trained(choice, dtype, folder):
    """An engine after an update and one more backward."""
    zero = {"stage": choice.stage, "reduce_bucket_size": SIDE * SIDE + SIDE}
    for key, device in (("offload_optimizer", choice.optimizer), ("offload_param", choice.params)):
        zero[key] = {"device": device, "nvme_path": str(folder)}
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
    masters, bits = choice.form
    lean = {"bf16_master_weights_and_grads": masters, "bf16_optimizer_states": bits == 16}
    config |= {"bf16": {"enabled": dtype == torch.bfloat16, **lean}}
    config |= {"data_types": {"quantized_optimizer_states": bits == 8}}
    engine = deepspeed.initialize(model=build(), config=config)[0]
    for step in (True, False):
        engine.backward(engine(torch.ones(1, SIDE, dtype=dtype)).sum())
        if step:
            engine.step()
    return engine


def bytes_where(chosen):
    with plain_tensor_ops():
        tensors = [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor) and not thing.is_meta]
        return sum(
            {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if chosen(t)}.values()
        )


@needs_cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_states_are_the_bytes_that_a_rank_holds(dtype, tmp_path):
    """The stand-in for a GPU has a host apart from the device, and knows the host memory that is copied to and from."""
    offloads = [Choice(2, "cpu"), Choice(3, "cpu"), Choice(3, "cpu", "cpu"), Choice(3, "nvme", "nvme")]
    choices = [*map(Choice, range(4)), *offloads, Choice(3, "nvme", "cpu"), Choice(3, "none", "cpu")]
    choices += [Choice(3, "nvme", "nvme", FORMS["8bit"])]
    if dtype == torch.bfloat16:
        choices += [Choice(1, form=FORMS["masters"]), Choice(2, "cpu", form=FORMS["16bit"])]
        choices += [Choice(3, "none", "cpu", FORMS["8bit"])]

    def rank():
        device = delayed.install()
        counts = Counts.of(build())

        def held():
            copied = bytes_where(lambda tensor: tensor.untyped_storage() in device.host_memory)
            return torch.tensor([live_bytes(), copied, bytes_where(is_swapped)]).tolist()

        trained(Choice(0), dtype, tmp_path)  # The first engine also makes the buffers that serve the whole process.
        for choice in choices:
            gc.collect()
            gc.freeze()  # What earlier engines left is not counted.
            engine = trained(choice, dtype, tmp_path)
            engine.empty_partition_cache()
            everything, copied, disk = held()
            expected = model_states(counts, choice, 2, dtype.itemsize)
            updated = choice.form.nbytes(dtype.itemsize) * counts.trained // 2 if choice.optimizer == "cpu" else 0
            found = (everything - copied - disk - updated, copied + updated, disk)
            slack = 16384 if choice.optimizer != "none" else 256  # Whole pages of the swap file; scalars.
            assert found == pytest.approx(tuple(expected), abs=slack), choice

    run_ranks(rank)


def test_the_figures_for_a_billion_parameters():
    n, layer = 10**9, 10**7
    assert zero2(n, 8, 1, cpu_offload=False) == (1.5 * 8 * 4 * n, 2 * n + 14 * n / 8)
    assert zero2(1e9, 2, 1, additional_buffer_factor=1) == (16 * n, 2 * n)
    assert zero3(n, layer, 4, 2, cpu_offload=False) == (0, 16 * n / 8 + 6 * layer, 6 * layer)
    assert zero3(n, layer, 4, 2) == (1.5 * 16 * n / 2, 6 * layer, 6 * layer)
    assert zero3(n, layer, 8, zero_init=False)[0] == 1.5 * 8 * 4 * n
    assert zero3(n, layer, 8, cpu_offload_params=False)[1] == 4 * n / 8 + 6 * layer  # zero.Init casts last.
    for state, nbytes in {"masters": 12, "16bit": 8, "8bit": 6.25}.items():
        assert zero2(n, 8, cpu_offload=False, optimizer_state=state)[1] == 2 * n + (nbytes - 2) * n / 8
        assert zero3(n, layer, 8, optimizer_state=state)[0] == 1.5 * nbytes * n
    with pytest.raises(ValueError, match="optimizer_state must be one of"):
        zero2(n, optimizer_state="4bit")


def rows(text):
    return [(float(host), float(gpu)) for host, gpu in re.findall(r"([\d.]+) GiB \| +([\d.]+) GiB", text)]


def test_the_tables_show_those_figures_and_a_live_model_is_counted_once(capsys):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(50_000, 8192), *(nn.Linear(8192, 8192, bias=False) for _ in range(9)))
        model.append(nn.Linear(8192, 50_000, bias=False))[-1].weight = model[0].weight
    largest = 50_000 * 8192
    total = largest + 9 * 8192**2
    kinds = [(True, True), (True, False), (False, False)]
    expected = [zero2(total, 4, 2, offload) for offload in (True, False)]
    expected += [zero3(total, largest, 4, 2, *kind, init)[:2] for kind in kinds for init in (True, False)]

    stage_1_and_2.estimate_zero2_model_states_mem_needs_all_cold(float(total), 4, 2)
    stage3.estimate_zero3_model_states_mem_needs_all_cold(total, largest, num_gpus_per_node=4, num_nodes=2)
    cold = capsys.readouterr().out
    assert rows(cold) == [(round(host / GIB, 2), round(gpu / GIB, 2)) for host, gpu in expected]
    stage_1_and_2.estimate_zero2_model_states_mem_needs_all_live(model, 4, 2)
    stage3.estimate_zero3_model_states_mem_needs_all_live(model, 4, 2)
    assert capsys.readouterr().out == cold

    stage_1_and_2.estimate_zero2_model_states_mem_needs_all_live(model.requires_grad_(False), 4, 2)
    assert rows(capsys.readouterr().out)[1][1] == round(2 * total / GIB, 2)


def test_a_sharded_model_has_its_true_size():
    def rank():
        with deepspeed.zero.Init():
            model = build()
        return Counts.of(model)

    assert run_ranks(rank)[0] == Counts(2 * SIDE**2 + 3 * SIDE, SIDE**2 + SIDE, 3 * SIDE, SIDE, SIDE**2 + SIDE)


@pytest.mark.parametrize(
    "arguments, name",
    [
        (("7B", 1), "total_params"),
        ((float("nan"), 1), "total_params"),
        ((7, 1e8), "largest_layer_params"),
        ((1e9, 1e7, 0), "num_gpus_per_node"),
        ((1e9, 1e7, 1, 1.5), "num_nodes"),
        ((1e9, 1e7, 1, 1, -1), "additional_buffer_factor"),
    ],
)
def test_a_bad_argument_is_named(arguments, name, capsys):
    with pytest.raises((TypeError, ValueError), match=name):
        stage3.estimate_zero3_model_states_mem_needs_all_cold(*arguments)
    assert not capsys.readouterr().out
