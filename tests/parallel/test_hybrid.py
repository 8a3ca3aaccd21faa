"""shard_size, on two nodes of two ranks."""

import collections

import pytest
import torch
import torch.distributed as dist
from oracle import (
    Recipe,
    assert_ranks_agree,
    assert_same,
    each_mode,
    labelled,
    loss_of,
    on_ranks,
    one_pass,
    pass_with_turn,
    whole_weights,
)
from parallel.test_hierarchy import experts, shrink
from safetensors.torch import load_file
from torch.nn.utils import clip_grad_norm_

from deepspeed._comm.transport import Transport
from deepspeed.utils import safe_get_full_grad
from deepspeed.zero import GatheredParameters

NODES = {"shard_size": 2}


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, eps=0.05)


def edit_on_the_last_rank(module, optimizer, step):
    with GatheredParameters(module[0].weight, modifier_rank=3):
        if dist.get_rank() == 3 or not hasattr(module[0].weight, "_ds_record"):
            module[0].weight.data.mul_(0.9)
    module[2].bias.data.add_(0.1)


def with_a_look_between(net, backward, turn):
    """The sum across the nodes is made early, and more is added to it."""
    one_pass(net, backward, turn)
    if hasattr(net, "module"):
        safe_get_full_grad(net.module[0].weight)
        clip_grad_norm_(net.parameters(), 1e9)
    backward(loss_of(net(-turn.x)))


RECIPES = {
    "clipping": Recipe(gas=2, clip=0.1, optimizer=adamw),
    "loads": Recipe(before_step=shrink),
    "edits": Recipe(before_step=edit_on_the_last_rank),
    "ranks that differ": Recipe(build=experts, micro=pass_with_turn, gas=2),
    "more after the sum": Recipe(micro=with_a_look_between, gas=2, steps=2),
    "a part outside the optimizer": Recipe(trained=lambda module: list(module[2:].parameters()), clip=0.1),
    "offload": Recipe(zero={"offload_optimizer": {"device": "cpu"}}, dtype=torch.bfloat16, under_init=True, gas=2),
}


@each_mode(["1", "2", "3 tight", "3 mixed"])
def test_computes_what_plain_pytorch_does(mode):
    def check():
        for name, recipe in RECIPES.items():
            with labelled(name):
                recipe.but(zero=recipe.zero | NODES).check(mode)

    on_ranks(check, world=4)


def count_collectives(patch):
    """Counts each transport's calls by their name and the ranks that take part."""
    counts = collections.Counter()
    for kind in (Transport, *Transport.__subclasses__(), *Transport.__subclasses__()[0].__subclasses__()):
        for name in {"all_gather", "reduce_scatter", "all_reduce"} & set(vars(kind)):
            real = vars(kind)[name]

            def counted(self, buffer, *args, real=real, name=name, **kwargs):
                counts[name, tuple(self.host.ranks)] += buffer.numel() > 1
                return real(self, buffer, *args, **kwargs)

            patch.setattr(kind, name, counted)
    return counts


def test_only_scattered_gradients_cross_nodes_and_only_in_the_last_backward(monkeypatch):
    def check():
        rank = dist.get_rank()
        node, across = ((0, 1), (2, 3))[rank // 2], ((0, 2), (1, 3))[rank % 2]
        recipe = Recipe(gas=3, zero={"mics_shard_size": 2})
        engine = recipe.train(recipe.engine("3 tight"), [0])
        assert sum(param.ds_tensor.numel() for param in engine.parameters()) > 50
        counts = count_collectives(monkeypatch)
        for micro in range(3):
            counts.clear()
            one_pass(engine, engine.backward, recipe.turn(engine, 1, micro))
            crossings = counts.pop(("all_reduce", across), 0)
            assert crossings == (counts["reduce_scatter", node] if micro == 2 else 0)
            assert set(counts) == {("all_gather", node), ("reduce_scatter", node)}
            counts.clear()
            engine.step()
            assert not +counts
        with pytest.raises(ValueError, match="shard_size is 3, which does not divide the 4"):
            Recipe(zero={"shard_size": 3}).engine("2")

    on_ranks(check, world=4)


def test_a_model_within_its_limits_gathers_trained_weights_once_an_update_and_frozen_ones_once(monkeypatch):
    def build():
        module = Recipe().build()
        module[2].requires_grad_(False)
        return module

    def halve(module, optimizer, step):
        if step == 3:
            module[2].weight.data.mul_(0.5)

    def check():
        recipe = Recipe(build, before_step=halve, gas=3, steps=5)
        engine = recipe.engine("3")
        counts = count_collectives(monkeypatch)
        gathers = []
        for step in range(recipe.steps):
            counts.clear()
            recipe.train(engine, [step])
            gathers.append(counts["all_gather", (0, 1)])
        assert [*gathers[:3], gathers[4]] == [2, 1, 1, 1]
        recipe.compare(engine)

    on_ranks(check)


@pytest.mark.parametrize(
    ("saved", "resumed"), [(("3", 2), ("2", -1)), (("1", -1), ("3 mixed", 2)), (("2", 2), ("3", 1))]
)
def test_a_checkpoint_resumes_at_another_size_and_holds_each_value_once(saved, resumed, tmp_path):
    def check():
        recipe = Recipe(optimizer=adamw, steps=4)
        first = recipe.train(recipe.but(zero={"shard_size": saved[1]}).engine(saved[0]), [0, 1])
        first.save_checkpoint(tmp_path, "tag")
        second = recipe.but(zero={"shard_size": resumed[1]}).engine(resumed[0])
        second.load_checkpoint(tmp_path)
        assert_same(whole_weights(second), whole_weights(first))
        recipe.compare(recipe.train(second, [2, 3]))

    on_ranks(check, world=4)
    files = [load_file(path) for path in (tmp_path / "tag").glob("rank*.safetensors")]
    stored = sum(value.numel() for file in files for key, value in file.items() if key.startswith("weight/"))
    assert stored == sum(param.numel() for param in Recipe().model().parameters())


def test_replicas_draw_the_same_noise_in_an_update():
    class Langevin(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.add_(torch.randn_like(param), alpha=0.01)

    def check():
        recipe = Recipe(optimizer=Langevin, zero={"shard_size": 1})
        engine = recipe.engine("2")
        torch.manual_seed(dist.get_rank())
        weights = [whole_weights(engine), *(whole_weights(recipe.train(engine, [0])) for _ in range(2))]
        assert_ranks_agree(weights[-1], engine.data_parallel_group)
        start, first, second = (each["0.weight"] for each in weights)
        assert not torch.allclose(first - start, second - first, atol=1e-3)

    on_ranks(check)
