"""The swap file: its life, its failures, and the agreement of its mapping with direct I/O."""

import errno
import fcntl
import gc
import os
import resource
import signal
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from offload.kit import Job, Plain, build, groups
from ranks import run_ranks

import deepspeed
from deepspeed._sharding.offload.swap import Staged, Swap, SwapError, is_swapped
from deepspeed.ops.aio import files
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.utils import ZeRORuntimeException

AIO = types.SimpleNamespace(block_size=8192, queue_depth=3, intra_op_parallelism=1, thread_count=1)
JOB = Job(3, "nvme", "nvme", dtype=torch.bfloat16)
PAGE = os.sysconf("SC_PAGESIZE") // 4


def bytes_held(folder):
    """By this process's open files in `folder`, which have no names."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    files = {link.stat().st_ino: link.stat() for link in links if os.readlink(link).startswith(str(folder))}
    return sum(512 * status.st_blocks for status in files.values())


def interleave(folder):
    moves = st.tuples(st.sampled_from(["mapped", "direct"]), st.integers(0, 8), st.integers(1, 9), st.booleans())

    @settings(max_examples=25)
    @given(st.lists(moves, max_size=12))
    def check(moves):
        swap = Swap(folder, AIO, pinned=False)
        neighbour, tensor = swap.empty(5, torch.float32).fill_(7), swap.empty(9 * PAGE - 3, torch.float32).zero_()
        expected = torch.zeros(len(tensor))
        for number, (way, first, pages, writes) in enumerate(moves):
            span = slice(first * PAGE, (first + pages) * PAGE)
            staged = Staged(tensor[span]) if way == "direct" else None
            values = staged.wait() if staged else tensor[span]
            assert torch.equal(values, expected[span])
            if writes:
                values += number + 1
                expected[span] += number + 1
                if staged:
                    staged.store()
                    staged.wait()
        assert torch.equal(tensor, expected) and neighbour.eq(7).all()

    check()


def test_the_mapping_and_direct_io_see_each_others_writes(tmp_path):
    run_ranks(interleave, tmp_path, world=1)


def live_and_end(folder):
    folder.mkdir()
    stale, foreign = folder / f"deepspeed-swap-{'0' * 16}", folder / "deepspeed-swap-notes.txt"
    for path in (stale, foreign):
        path.touch()
        os.utime(path, (0, 0))
    engine = JOB.train(JOB.engine(folder), range(2))
    assert list(folder.iterdir()) == [foreign]

    tensors = [engine.module.layers[0].weight.ds_tensor, *engine.updater.masters.values()]
    tensors += [state[key] for state in engine.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    assert all(map(is_swapped, tensors)) and bytes_held(folder) >= sum(tensor.nbytes for tensor in tensors)

    if not (child := os.fork()):  # As a data loader's worker: it must not free its parent's space.
        try:
            del tensors
            engine.updater.close()
            gc.collect()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    Plain(JOB).train(range(3)).check(JOB.train(engine, [2]))

    before = bytes_held(folder)
    del tensors
    engine.destroy()
    gc.collect()
    assert 0 < bytes_held(folder) < before / 3  # The weights remain.
    os.kill(os.getpid(), signal.SIGKILL)


def test_state_is_in_the_file_and_nothing_outlives_the_process(tmp_path):
    assert run_ranks(live_and_end, tmp_path / "swap", world=1, may_die=True) == [None]
    assert [path.name for path in (tmp_path / "swap").iterdir()] == ["deepspeed-swap-notes.txt"]


def watch_requests(folder):
    engine = JOB.train(JOB.engine(folder), [0, 1])
    unwaited, seen, submit, wait = {}, [], files.Queue.submit, files.Request.wait

    def submitted(queue, writing, *rest):
        unwaited[request := submit(queue, writing, *rest)] = writing
        return request

    files.Queue.submit, files.Request.wait = submitted, lambda request: (unwaited.pop(request), wait(request))
    engine.module.frozen.register_forward_hook(lambda *_: seen.append(("forward", set(unwaited.values()))))
    engine.basic_optimizer.register_step_pre_hook(lambda *_: seen.append(("update", set(unwaited.values()))))
    JOB.train(engine, [3])
    assert ("forward", {False}) in seen and ("update", {False, True}) in seen and not unwaited


def test_reads_run_ahead_and_writes_behind(tmp_path):
    run_ranks(watch_requests, tmp_path, world=1)


def fail(folder):
    (folder / "file").touch()
    with pytest.raises(SwapError, match="nvme_path .*file/below cannot hold"):
        JOB.engine(folder / "file" / "below")
    with pytest.raises(DeepSpeedConfigError, match="needs nvme_path"):
        config = {"train_batch_size": 1, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}
        deepspeed.initialize(model=build(), config=config)

    class KeepsATable(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                self.state[param]["scales"] = torch.ones(2, 2)
            super().step()

    model = build()
    engine = deepspeed.initialize(model=model, optimizer=KeepsATable(groups(model)), config=JOB.config(folder))[0]
    with pytest.raises(ZeRORuntimeException, match="KeepsATable keeps 'scales'"):
        JOB.train(engine, [0])

    def broken(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    engine, os.pwritev = JOB.engine(folder), broken
    with pytest.raises(SwapError, match="Input/output error.*Resume from a checkpoint"):
        JOB.train(engine, [0])

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # Room for the masters, but not for the moments.
    with pytest.raises(SwapError, match=f"nvme_path {folder} has no room for"):
        JOB.engine(folder)


def test_failures_name_their_cause(tmp_path):
    run_ranks(fail, tmp_path, world=1)


def train_without_direct_io(folder, refusing):
    call = getattr(os, refusing)

    def refuse(first, second, *rest, **named):
        if (second if refusing == "open" else fcntl.fcntl(first, fcntl.F_GETFL)) & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return call(first, second, *rest, **named)

    setattr(os, refusing, refuse)
    engine = JOB.train(JOB.engine(folder), range(2))
    assert engine.sharding.optimizer_offload.swap.file.direct is None
    Plain(JOB).train(range(2)).check(engine)


@pytest.mark.parametrize("refusing", ["open", "preadv"])
def test_a_file_system_that_refuses_direct_io(tmp_path, refusing):
    run_ranks(train_without_direct_io, tmp_path, refusing, world=1)
