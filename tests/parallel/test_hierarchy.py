"""zero_hpz_partition_size, on two nodes of two ranks."""

import pytest
import torch
from oracle import STAGE_3, Net, Recipe, each_mode, linear, loss_of, on_ranks, pass_with_turn
from parallel.kit import check, language_recipe
from ranks import run_ranks
from torch import nn

NODES = {"zero_hpz_partition_size": 2}


def test_backward_gathers_only_within_the_node(transport):
    def main():
        recipe = Recipe(zero=NODES)
        engine, sizes = recipe.engine("3 tight"), []
        for each in (engine.sharding.coordinator.transport, engine.sharding.mesh.node):
            each.all_gather = lambda *given, each=each, real=each.all_gather: sizes.append(each.size) or real(*given)
        for step in range(recipe.steps):
            sizes.clear()
            loss = loss_of(engine(recipe.turn(engine, step).x))
            assert set(sizes) == {4}
            sizes.clear()
            engine.backward(loss)
            assert set(sizes) == {2}
            engine.step()
        check(recipe, "3 tight", engine)
        with pytest.raises(ValueError, match="zero_hpz_partition_size is 3, which does not divide the 4"):
            Recipe(zero={"zero_hpz_partition_size": 3}).engine("3")

    run_ranks(main, world=4)


def differing(self, x, turn):
    return self.last(self.experts[(turn.rank + turn.step) % 3](self.first(x)).tanh())


def shrink(module, optimizer, step):
    module.load_state_dict({"2.weight": torch.full((7, 6), 0.1 * step)}, strict=False)


def experts():
    return Net(differing, first=linear(), experts=nn.ModuleList(linear() for _ in range(3)), last=linear())


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(gas=2, before_step=shrink),
        Recipe(build=experts, micro=pass_with_turn, gas=2),
        Recipe(zero={"offload_param": {"device": "cpu"}}, dtype=torch.bfloat16, under_init=True),
        *map(language_recipe, ("llama", "qwen2", "gpt2")),
    ],
    ids=["edits", "ranks that differ", "offload", "llama", "qwen2", "gpt2"],
)
@each_mode(STAGE_3)
def test_computes_what_plain_pytorch_does(mode, recipe):
    on_ranks(lambda: check(recipe.but(zero=recipe.zero | NODES), mode), world=4)
