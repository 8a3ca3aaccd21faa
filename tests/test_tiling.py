"""Tiled layers against the whole nn.Linear."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.runtime.zero.tiling import TiledLinear, TiledLinearReturnBias


def assembled(tiled, part):
    return torch.cat([torch.cat([part(tile.weight) for tile in row], dim=1) for row in tiled.linears])


@given(st.integers(1, 7), st.integers(1, 5), st.booleans(), st.booleans())
def test_outputs_and_gradients(in_splits, out_splits, bias, in_pieces):
    torch.manual_seed(0)
    whole, x = nn.Linear(7, 5, bias), torch.randn(2, 3, 7)
    tiled = TiledLinear(7, 5, bias, in_splits, out_splits, in_pieces, not in_pieces, init_linear=whole)
    result = torch.cat(tiled(x.tensor_split(in_splits, -1)), -1) if in_pieces else tiled(x)
    torch.testing.assert_close(result, whole(x))
    (result.square().sum() + whole(x).square().sum()).backward()
    torch.testing.assert_close(assembled(tiled, lambda weight: weight.grad), whole.weight.grad)


class BiasApart(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight), self.bias


@pytest.mark.parametrize("bias", [True, False])
def test_the_bias_can_come_apart(bias):
    whole, x = BiasApart(7, 5, bias), torch.randn(3, 7)
    tiled = TiledLinearReturnBias(7, 5, bias, 3, 2, linear_cls=BiasApart, init_linear=whole)
    torch.testing.assert_close(tiled(x), whole(x), allow_subclasses=True)


def test_faults_are_named():
    with pytest.raises(RuntimeError, match="out_splits"):
        TiledLinear(4, 2, out_splits=3)
    with pytest.raises(ValueError, match="shape"):
        TiledLinear(4, 2, init_linear=nn.Linear(2, 4))
    with pytest.raises(ValueError, match="bias"):
        TiledLinear(4, 2, init_linear=nn.Linear(4, 2, bias=False))
    with pytest.raises(ValueError, match="1 pieces"):
        TiledLinear(4, 2, in_splits=2, input_is_already_split=True)([torch.ones(4)])


def _train_sharded():
    zero = {"stage": 3, "param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0, "zero_optimization": zero}
    torch.manual_seed(0)
    whole, x = nn.Linear(7, 5), torch.randn(3, 7)
    with deepspeed.zero.Init(config_dict_or_path=config):
        tiled = TiledLinear(7, 5, in_splits=2, out_splits=3, init_linear=whole)
    config["zero_allow_untested_optimizer"] = True
    engine = deepspeed.initialize(model=tiled, optimizer=torch.optim.SGD(tiled.parameters(), 0.1), config=config)[0]
    engine.backward(engine(x.to(engine.device)).square().mean())
    engine.step()
    whole(x).square().mean().backward()
    torch.optim.SGD(whole.parameters(), 0.1).step()
    torch.testing.assert_close(engine(x.to(engine.device)).cpu(), whole(x))


def test_training_at_stage_3():
    run_ranks(_train_sharded)
