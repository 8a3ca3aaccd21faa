"""`offload_states` and `reload_states`."""

import pytest
import torch
from offload.kit import ON_GPU, PLACES, WIDTH, Job, Plain, batch, on
from ranks import run_ranks

from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as Kind

BF16 = torch.bfloat16


def park_everywhere(folder):
    jobs = [Job(0), Job(0, dtype=BF16), Job(1, optimizer="torch adam"), Job(2, "cpu", ratio=0.5, dtype=BF16)]
    for job in [*jobs, Job(3, dtype=BF16), Job(3, "none", "cpu", dtype=BF16)]:
        engine = job.engine(folder)
        engine.offload_states()
        engine.reload_states()
        job.train(engine, [0])
        engine.offload_states(pin_memory=False, non_blocking=True)
        engine.empty_partition_cache()
        engine.save_checkpoint(folder, "parked")
        job.train(engine, [5])  # Without a reload.
        engine.offload_states()
        engine.load_checkpoint(folder, "parked")
        engine.reload_states(non_blocking=True)
        for micro in range(job.accumulation):  # In the middle of a window.
            engine.backward(engine(batch(1, micro, torch.distributed.get_rank(), job.dtype), 1))
            engine.offload_states([Kind.lp_grads, "hp_params", Kind.contiguous_grad_buffer], OffloadDeviceEnum.cpu)
            engine.step()
        Plain(job).train(range(3)).check(job.train(engine, [2]))


@pytest.mark.parametrize("place, world", PLACES)
def test_parking_changes_no_result(place, world, tmp_path):
    run_ranks(on, place, park_everywhere, tmp_path, world=world)


def on_device(engine):
    """Bytes of each kind. The stand-in for a GPU knows which memory is the host's."""
    streams, updater = engine.sharding.coordinator.transport.streams, engine.updater
    held = {
        Kind.optim_states: [state["exp_avg"] for state in updater.optimizer.state.values()],
        Kind.hp_params: list(updater.masters.values()),
        Kind.lp_params: [record.shard for record in engine.sharding.model.names],
        Kind.lp_grads: [bucket.total for bucket in engine.sharding.reducer.buckets if bucket.total is not None],
    }
    there = (lambda t: t.is_cuda) if ON_GPU else (lambda t: t.untyped_storage() not in streams._cuda.host_memory)
    return {kind: sum(t.nbytes for t in tensors if there(t)) for kind, tensors in held.items()}


def move_each_kind(folder, stage):
    job = Job(stage, dtype=BF16)
    engine = job.train(job.engine(folder), [0, 1])
    engine.backward(engine(batch(2, 0, 0, BF16), 1))
    before = on_device(engine)
    assert min(before.values()) > WIDTH**2
    for kind in before:
        allocated = torch.cuda.memory_allocated() if ON_GPU else 0
        engine.optimizer.offload_states(include=[kind])
        assert on_device(engine) == {**before, kind: 0}
        assert not ON_GPU or torch.cuda.memory_allocated() <= allocated - before[kind], kind
        engine.reload_states()
        assert on_device(engine) == before

    with pytest.raises(ValueError, match="'weights'.*lp_params"):
        engine.offload_states(["weights"])
    with pytest.raises(ValueError, match="nvme"):
        engine.offload_states(device=OffloadDeviceEnum.nvme)
    engine.offload_states(device=OffloadDeviceEnum.none)
    assert on_device(engine) == before


@pytest.mark.parametrize("place, world", PLACES[-1:])
@pytest.mark.parametrize("stage", [2, 3])
def test_each_kind_leaves_the_device_and_returns(stage, place, world, tmp_path):
    run_ranks(on, place, move_each_kind, tmp_path, stage, world=world)


def park_by_assignment(folder):
    job = Job(3, dtype=BF16)
    engine = job.train(job.engine(folder), [0])
    for step in (1, 2):
        before = on_device(engine)
        for param in engine.parameters():
            param.ds_tensor.data = param.ds_tensor.data.to("cpu", copy=True)
        assert on_device(engine) == {**before, Kind.lp_params: 0}
        if step == 1 and ON_GPU:  # The stand-in's tensors all say that they are on the CPU.
            for param in engine.parameters():
                param.ds_tensor.data = param.ds_tensor.data.to(engine.device)
            assert on_device(engine) == before
        job.train(engine, [step])
    Plain(job).train(range(3)).check(engine)


@pytest.mark.parametrize("place, world", PLACES[-1:])
def test_assigning_host_copies_of_all_shards_frees_the_device(place, world, tmp_path):
    run_ranks(on, place, park_by_assignment, tmp_path, world=world)
