"""One regression test for each of the faults that docs/upstream.md lists first."""

import math

import pytest
import torch
import torch.distributed as dist
from grid import Grid
from oracle import (
    STAGE_3,
    WIDTH,
    Net,
    Recipe,
    assert_same,
    each_mode,
    linear,
    loss_of,
    mlp,
    noise,
    on_ranks,
    whole_weights,
)
from ranks import run_ranks
from torch import nn
from torch.nn import functional as F

from deepspeed import zero
from deepspeed._comm.host import RanksOutOfStep

pytestmark = pytest.mark.usefixtures("transport")


def record(transport, *operations):
    """The bytes of each buffer that these operations are given from now on."""
    sizes = []
    for name in operations:

        def recorded(buffer, *arguments, real=getattr(transport, name), **options):  # noqa: B008
            sizes.append(buffer.nbytes)
            return real(buffer, *arguments, **options)

        setattr(transport, name, recorded)
    return sizes


def transport_of(module):
    return next(module.parameters())._ds_record.ledger.transport


def seeded(seed):
    torch.manual_seed(seed)
    with noise(1).device:
        return mlp()


@pytest.mark.parametrize("way", ["mpu", "data_parallel_group"])
def test_1_init_and_gathers_work_in_a_group_without_global_rank_0(way):
    def main():
        grid, rank = Grid(), dist.get_rank()
        with zero.Init(**{way: grid if way == "mpu" else grid.get_data_parallel_group()}):
            module = seeded(rank)
        assert_same(whole_weights(module), whole_weights(seeded(rank % 2)))
        for member in (0, 1):
            with zero.GatheredParameters(module.parameters(), modifier_rank=member):
                module.load_state_dict(seeded(10 + rank).state_dict())
            assert_same(whole_weights(module), whole_weights(seeded(10 + rank % 2 + 2 * member)))
        recipe = Recipe(lambda: seeded(12 + rank % 2))
        recipe.compare(recipe.train(recipe.engine("3 mixed", module, mpu=grid)))

    run_ranks(main, world=4, timeout=30)


@pytest.mark.parametrize("bucket", [4 * 64, 10 * 64])
@each_mode(STAGE_3)
def test_2_stage_3_reduces_by_the_bucket_on_every_step(mode, bucket):
    def forward(self, x):
        x = F.pad(x, (0, 2))
        for layer in self.layers:
            x = x + 0.2 * layer(x).tanh()
        return x

    def check():
        build = lambda: Net(forward, layers=nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(30)))
        recipe = Recipe(build, zero={"reduce_bucket_size": bucket}, steps=5)
        engine = recipe.engine(mode)
        sizes = record(transport_of(engine), "reduce_scatter")
        for step in range(recipe.steps):
            sizes.clear()
            recipe.train(engine, [step])
            assert len(sizes) == math.ceil(30 * 64 / bucket) and max(sizes) == 4 * bucket, step
        recipe.compare(engine)

    on_ranks(check)


class InTiles(torch.autograd.Function):
    """Differentiates a block one row at a time. Its gradients are ready only with the last."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach()
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        rows = [row.clone().requires_grad_() for row in ctx.x]
        params = list(ctx.block.parameters())
        for index, row in enumerate(rows):
            last = index == len(rows) - 1
            for param in params:
                param.ds_grad_is_ready = last
            with torch.enable_grad():
                ctx.block(row).backward(grad[index])
            assert last or all(param.grad is not None for param in params), "a gradient was not held back"
        return None, torch.stack([row.grad for row in rows])


@pytest.mark.parametrize("gas", [1, 2])
@each_mode()
def test_3_a_gradient_that_is_not_ready_is_held_back_and_reduced_once(mode, gas):
    def recipe(call):
        forward = lambda self, x: self.last(call(self.block, self.first(x)))
        return Recipe(lambda: Net(forward, first=linear(), block=mlp(), last=linear()), gas=gas)

    def check():
        volumes, untiled = [], recipe(lambda block, x: block(x))
        for variant in (untiled, recipe(InTiles.apply)):
            engine = variant.engine(mode)
            sizes = record(transport_of(engine), "all_reduce" if mode == "0" else "reduce_scatter")
            variant.train(engine)
            volumes.append(sum(sizes))
            untiled.compare(engine)
        assert volumes[0] == volumes[1] > 0

    on_ranks(check)


@each_mode()
def test_3_a_gradient_that_never_becomes_ready_still_counts(mode):
    def build():
        module = mlp()
        module[2].weight.ds_grad_is_ready = False
        return module

    on_ranks(Recipe(build).check, mode)


TOKENS = [1, 7, 38]


def add_trainable_tokens(net):
    """Learns a few rows of a frozen table that the embedding and the head share."""
    net.requires_grad_(False)
    net.rows = nn.Parameter(zero.gather_rows(net.table.weight, TOKENS))
    return net


def language_model():
    def forward(self, ids):
        table = self.table.weight.index_copy(0, torch.tensor(TOKENS, device=ids.device), self.rows)
        head = self.head.weight.index_copy(0, torch.tensor(TOKENS, device=ids.device), self.rows)
        return F.linear(self.body(F.embedding(ids, table)), head)

    net = Net(forward, table=nn.Embedding(40, WIDTH), body=mlp(), head=nn.Linear(WIDTH, 40, bias=False))
    net.head.weight = net.table.weight
    return net


@each_mode(STAGE_3)
def test_4_trainable_tokens_train_over_a_tied_sharded_table(mode):
    def check():
        micro = lambda net, backward, turn: backward(loss_of(net(7 * (turn.x[:, 0] > 0) + turn.rank)))
        recipe = Recipe(lambda: add_trainable_tokens(language_model()), micro, trained=lambda net: [net.rows])
        with zero.Init():
            module = Recipe(language_model).model()
        recipe.compare(recipe.train(recipe.engine(mode, add_trainable_tokens(module))))

    on_ranks(check, world=3)


@each_mode(["2", "3"])
def test_4_gather_rows_moves_only_those_rows(mode):
    def check():
        recipe = Recipe(lambda: nn.Embedding(500, 7), under_init=True)
        module, expected = recipe.engine(mode).module, recipe.model().weight.detach()
        moved = record(transport_of(module), "all_gather", "all_reduce", "broadcast", "scatter")
        for rows in ([499, 0, 0, -2], list(range(160, 175)), torch.tensor([[3, 4], [333, 334]]), []):
            moved.clear()
            found = zero.gather_rows(module.weight, rows)
            assert_same(found, expected[torch.as_tensor(rows, dtype=torch.long)])
            assert sum(moved) <= found.nbytes and not found.requires_grad
        with pytest.raises(IndexError, match="row 500"):
            zero.gather_rows(module.weight, [500])
        with pytest.raises(TypeError, match="integer"):
            zero.gather_rows(module.weight, [0.5])
        if mode == "3":
            with pytest.raises(RanksOutOfStep, match="gather_rows"):
                zero.gather_rows(module.weight, [dist.get_rank()])

    on_ranks(check, world=3)


@pytest.mark.parametrize("skip_init", [False, True])
def test_5_the_first_rank_fills_a_model_module_by_module(skip_init):
    def main():
        recipe = Recipe()
        with zero.Init(skip_init=skip_init):
            module = seeded(5)
        for part, source in zip(module, recipe.model(), strict=True):
            with zero.GatheredParameters(list(part.parameters()), modifier_rank=0):
                assert all(param.numel() == 0 for other in module if other is not part for param in other.parameters())
                if dist.get_rank() == 0:
                    part.load_state_dict(source.state_dict())
        assert_same(whole_weights(module), whole_weights(recipe.model()))
        recipe.compare(recipe.train(recipe.engine("3", module)))

    run_ranks(main, world=3)
