import torch

from deepspeed._comm.pool import Pool

SIZE = 100_000


def test_a_block_is_reused_once_nothing_lies_on_it():
    pool = Pool()
    address = pool.empty(SIZE, torch.float32).data_ptr()
    ballast = torch.empty(SIZE)  # It would get the address if the pool had let the block go.
    assert pool.empty(SIZE, torch.bfloat16).data_ptr() == address != ballast.data_ptr()


def test_a_block_is_not_reused_under_a_view_an_array_or_a_graph():
    for hold in (lambda t: t[5:], torch.Tensor.numpy, lambda t: t * torch.ones((), requires_grad=True)):
        pool = Pool()
        buffer = pool.empty(SIZE, torch.float32)
        address, held = buffer.data_ptr(), hold(buffer)
        del buffer
        assert pool.empty(SIZE, torch.float32).data_ptr() != address
        del held


def test_buffers_stay_apart_however_many_are_in_use():
    pool = Pool()
    buffers = [pool.empty(SIZE + index, torch.int8).fill_(index) for index in range(50)]
    assert [(len(b), b.unique().tolist()) for b in buffers] == [(SIZE + index, [index]) for index in range(50)]
