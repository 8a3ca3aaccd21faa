"""Tiled compute against the same functions on all tokens at once."""

import pytest
import torch
import torch.nn.functional as F
from oracle import STAGES, WIDTH, Net, Recipe, assert_same, each_mode, linear, mlp, noise, on_ranks
from parallel.kit import check, language_recipe, split, tokens
from ranks import run_ranks
from torch import nn

from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP, sequence_tiled_compute


def head_loss(head, x, y, mask=None):
    losses = F.cross_entropy(head(x).float().flatten(0, -2), y.flatten(), reduction="none")
    return (losses if mask is None else losses * mask.flatten()).sum()


def forward(self, x, tiled):
    x = self.first(x).view(2, 2, WIDTH).repeat(1, 4, 1)[:, :7] + noise(7, WIDTH).to(x.dtype)
    y, mask = noise(2, 7, 5).argmax(-1), noise(2, 7) > -1
    if not tiled:
        return head_loss(self.head, x := self.mlp(x), y, mask) + head_loss(self.head, x, y) / 2
    x = TiledMLP.apply(
        lambda module, tile: module(tile.view(-1, WIDTH)).view(tile.shape), self.mlp, x, 3, list(self.mlp.parameters())
    )
    listed = list(self.head.parameters())[: self.listed]
    fused = TiledFusedLogitsLoss.apply(head_loss, self.head, x, y, mask, 4, listed, "sum")
    return fused + sequence_tiled_compute(head_loss, 7, 2, {"x": x, "y": y}, {"head": self.head}, "x", listed, 0)


def micro(net, backward, turn):
    backward(net(turn.x, hasattr(net, "global_steps")) / (9 + turn.rank))


def build(listed=2, frozen=False):
    return Net(forward, first=linear().requires_grad_(not frozen), mlp=mlp(), head=nn.Linear(WIDTH, 5), listed=listed)


@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"build": lambda: build(listed=1, frozen=True)}],
    ids=["fp32", "bf16", "fp16", "frozen input and an unlisted bias"],
)
@each_mode([*STAGES, "3"])
def test_every_factor_on_the_loss_reaches_every_parameter(mode, changes):
    recipe = Recipe(build=build, micro=micro, gas=2).but(**changes)
    on_ranks(lambda: check(recipe, mode))


@each_mode(["2", "3 tight"])
def test_the_loss_outside_the_engines_forward_on_a_tied_or_split_head(mode):
    def outside(net, backward, turn):
        ids, head = tokens(turn), net.lm_head
        x = net.model(ids).last_hidden_state
        if hasattr(net, "global_steps"):
            backward(TiledFusedLogitsLoss.apply(head_loss, head, x, ids, None, 2, [head.weight], "mean") / 10)
        else:
            backward(head_loss(head, x, ids) / 20)

    recipe = language_recipe("qwen2", micro=outside)
    on_ranks(lambda: [check(each, mode) for each in (recipe, split(recipe, 2))])


def test_a_weight_that_was_computed_ahead_of_the_tiles():
    def main():
        weight, x, y = torch.randn(5, 4, requires_grad=True), torch.randn(2, 6, 4), torch.randint(5, (2, 6))
        expected = torch.autograd.grad(head_loss(lambda h: h @ weight.tanh().T, x, y), weight)[0]
        bounded = weight.tanh()
        TiledFusedLogitsLoss.apply(head_loss, lambda h: h @ bounded.T, x, y, None, 3, [weight], "sum").backward()
        assert_same(weight.grad, expected, atol=1e-5)

    run_ranks(main, world=1, start=False)


def test_nothing_as_wide_as_the_logits_is_kept_and_no_tile_runs_twice():
    def main():
        head, wide = nn.Linear(4, 64), nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 4))
        x, y, calls, kept = torch.randn(1, 200, 4, requires_grad=True), torch.randint(64, (1, 200)), [], []
        head.register_forward_hook(lambda _, args, output: calls.append(len(output)))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            torch.manual_seed(0)
            hidden = TiledMLP.apply(nn.Module.__call__, wide, x, 4)
        TiledFusedLogitsLoss.apply(head_loss, head, hidden, y, None, 4, head.parameters(), "sum").backward()
        assert calls == [50] * 4 and sum(kept) <= x.numel()
        torch.manual_seed(0)  # The recomputation dropped the same elements.
        expected = head_loss(head, torch.cat([wide(tile) for tile in x.chunk(4, 1)], 1), y)
        assert_same(x.grad, torch.autograd.grad(expected, x)[0], atol=1e-5)
        for call, words in (
            (lambda: TiledMLP.apply(nn.Module.__call__, wide, x, 0), "shards must be"),
            (lambda: TiledFusedLogitsLoss.apply(head_loss, head, x, y[:, 1:], None, 2), "must share"),
            (lambda: TiledFusedLogitsLoss.apply(head_loss, head, x, y, None, 2, None, "max"), "output_reduction"),
            (lambda: sequence_tiled_compute(head_loss, 7, 2, {"x": x}, {}, "x"), "seqlen is 7"),
        ):
            with pytest.raises(ValueError, match=words):
                call()

    run_ranks(main, world=1, start=False)
