"""`deepspeed.ops.aio` against Python's own file functions."""

import errno
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import run_ranks

from deepspeed.accelerator import get_accelerator
from deepspeed.ops.aio import AsyncIOBuilder

aio = AsyncIOBuilder().load()
PAGE = aio.aio_handle().get_alignment()


def raw(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(torch.uint8).numpy().tobytes()


def round_trips(path):
    sizes = st.sampled_from([0, 1, 7, PAGE, 3 * PAGE, 5 * PAGE + 2])
    kinds = st.sampled_from(["locked", "device", "strided"])

    @settings(max_examples=60)
    @given(sizes, sizes, st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]), kinds, st.booleans())
    def check(count, offset, dtype, kind, later):
        handle, values = aio.aio_handle(2 * PAGE, 2, False, True, 2), (torch.rand(count) * 200).to(dtype)
        source, target = (
            {
                "locked": lambda: handle.new_cpu_locked_tensor(count, values),
                "device": lambda: torch.empty_like(values, device=get_accelerator().current_device_name()),
                "strided": lambda: values.new_empty(count, 2)[:, 1],
            }[kind]()
            for _ in range(2)
        )
        before = os.urandom(4 * PAGE)
        path.write_bytes(before)
        assert handle.pwrite(source.copy_(values), path, True, later, offset) == (not later)
        assert handle.wait() == later
        if count:
            expected = before.ljust(offset, b"\0")[:offset] + raw(values) + before[offset + values.nbytes :]
            assert path.read_bytes() == expected
            assert handle.pread(target, str(path), True, **{"async": later, "file_offset": offset}) == (not later)
            assert handle.wait() == later and raw(target) == raw(values)
        assert handle.is_pinned(source) == handle.free_cpu_locked_tensor(source) == (kind == "locked")

    check()


def test_any_size_offset_dtype_and_buffer(tmp_path):
    run_ranks(round_trips, tmp_path / "file", world=1, start=False)


def test_every_way_to_read_and_write(tmp_path):
    handle, values = aio.aio_handle(queue_depth=4), torch.rand(6, 1000)
    paths = [tmp_path / str(index) for index in range(5)]
    assert (handle.get_block_size(), handle.get_queue_depth(), handle.get_intra_op_parallelism()) == (1 << 20, 4, 1)
    assert handle.write(values[0], paths[0], False) == 0 and handle.sync_pwrite(values[1], paths[1]) == 1
    assert aio.aio_write(values[2], paths[2], PAGE, 2, False, False, True) == 0
    with open(paths[4], "wb") as file:
        assert handle.async_pwrite(values[3], paths[3]) == handle.async_pwrite(values[4], file.fileno()) == 0
        assert handle.wait() == 2
    assert [path.read_bytes() for path in paths] == list(map(raw, values[:5]))

    back = torch.zeros(4, 1000)
    assert handle.read(back[0], paths[0], False) == 0 and handle.sync_pread(back[1], paths[1]) == 1
    assert aio.aio_read(back[2], paths[2], PAGE, 2, False, False, True) == 0
    assert handle.async_pread(back[3], paths[3]) == 0 and handle.wait() == 1
    assert torch.equal(back, values[:4])


def test_errors_name_the_file_and_spare_the_other_operations(tmp_path, monkeypatch):
    handle, values = aio.aio_handle(), torch.rand(100)
    with pytest.raises(ValueError, match="queue_depth"):
        aio.aio_handle(queue_depth=0)
    with pytest.raises(FileNotFoundError, match="absent"):
        handle.sync_pread(values, tmp_path / "absent")
    handle.sync_pwrite(values, tmp_path / "short")
    with pytest.raises(ValueError, match="short has 400 bytes"):
        handle.sync_pread(values, tmp_path / "short", 4)
    with pytest.raises(ValueError, match="file_offset"):
        handle.sync_pwrite(values, tmp_path / "short", -1)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwritev", full)
    strided = torch.zeros(100, 2)[:, 0]
    handle.async_pwrite(values, tmp_path / "full")
    handle.async_pread(strided, tmp_path / "short")
    with pytest.raises(OSError, match="No space left.*full"):
        handle.wait()
    assert torch.equal(strided, values) and handle.wait() == 0
