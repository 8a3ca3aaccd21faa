"""A tensor-parallel model on four ranks. The data-parallel groups are {0, 2} and {1, 3}."""

import functools

import torch
import torch.distributed as dist
from oracle import WIDTH, Net, linear
from torch import nn


class Grid:
    def __init__(self):
        rank = dist.get_rank()
        self._data = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
        self._model = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]

    @staticmethod
    @functools.cache
    def shared():
        return Grid()

    def get_data_parallel_group(self):
        return self._data

    def get_data_parallel_world_size(self):
        return 2

    def get_data_parallel_rank(self):
        return self._data.rank()

    def get_model_parallel_group(self):
        return self._model

    def get_model_parallel_world_size(self):
        return 2

    def get_model_parallel_rank(self):
        return self._model.rank()


class _SumOverSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def _net(hidden, join):
    forward = lambda self, x: self.last(join(self.down(self.up(x).tanh())))
    return Net(forward, up=nn.Linear(WIDTH, hidden, False), down=nn.Linear(hidden, WIDTH, False), last=linear())


def whole_model():
    return _net(8, lambda x: x)


@torch.no_grad()
def split_model(whole, grid):
    part, index = _net(4, lambda x: _SumOverSlices.apply(x, grid.get_model_parallel_group())), dist.get_rank() % 2
    part.up.weight.copy_(whole.up.weight.chunk(2, 0)[index])
    part.down.weight.copy_(whole.down.weight.chunk(2, 1)[index])
    part.last.load_state_dict(whole.last.state_dict())
    part.up.weight.tensor_model_parallel = part.down.weight.tensor_model_parallel = True
    return part
