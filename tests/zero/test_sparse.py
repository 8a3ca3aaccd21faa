"""Stage 0 keeps sparse gradients sparse."""

import torch
import torch.distributed as dist
from oracle import WIDTH, Net, Recipe, Turn, assert_same, device, labelled, loss_of, on_ranks, pass_with_turn
from torch import nn

from deepspeed.utils import safe_get_full_grad, safe_set_full_grad


def look_up(self, x, turn):
    """The ranks look up different numbers of rows, and in the second step one of them none."""
    rows = torch.arange(turn.rank + 2, device=device()) * 2 + turn.step + turn.micro
    if turn[:3] == (1, 0, 1):
        return x.requires_grad_()
    # The last row's gradient is zero, yet SparseAdam must go on moving it.
    result = self.table(rows)[:-1].sum(0) * x
    if self.is_tied and turn.step == 2 and turn.rank == 0:
        return result + self.table.weight.mean(0)
    return result


def recipe_for(is_tied=False, **options):
    build = lambda: Net(look_up, table=nn.Embedding(12, WIDTH, sparse=True), is_tied=is_tied)
    return Recipe(build, pass_with_turn, steps=4, **options)


def test_sparse_adam_moves_the_rows_that_any_rank_looked_up():
    def check():
        sparse_adam = lambda params: torch.optim.SparseAdam(params, lr=0.05, eps=0.01)
        wider = {"dtype": torch.bfloat16, "config": {"data_types": {"grad_accum_dtype": "fp32"}}}
        for options in ({}, {"gas": 2}, {"dtype": torch.bfloat16}, {**wider, "gas": 2}):
            with labelled(options):
                recipe = recipe_for(optimizer=sparse_adam, **options)
                plain = recipe.but(dtype=torch.float32).plain()
                for step in range(recipe.steps):
                    for micro in range(recipe.gas):
                        for rank in range(2):
                            pass_with_turn(plain.module, plain.backward, Turn(step, micro, rank))
                    plain.optimizer.step()
                    plain.optimizer.zero_grad()
                plain.module.to(recipe.dtype)
                recipe.compare(recipe.train(recipe.engine("0")), plain)

    on_ranks(check)


def test_sparse_gradients_mix_with_dense_ones_and_are_clipped_and_read():
    def check():
        for config in ({}, {"data_types": {"grad_accum_dtype": "fp16"}}):
            recipe_for(is_tied=True, clip=0.1, config=config, tolerance=5e-3).check("0")
        recipe = recipe_for()
        engine, plain = recipe.engine("0"), recipe.plain()
        engine.backward(loss_of(engine(Turn(0, 0, dist.get_rank()).x, Turn(0, 0, dist.get_rank()))))
        for rank in range(2):
            pass_with_turn(plain.module, plain.backward, Turn(0, 0, rank))
        table, expected = engine.module.table.weight, plain.module.table.weight.grad.to_dense()
        safe_set_full_grad(table, 2 * safe_get_full_grad(table))
        assert table.grad.is_sparse
        assert_same(table.grad.to_dense(), 2 * expected, atol=1e-6)

    on_ranks(check)
