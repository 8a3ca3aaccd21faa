"""At stages 1 and 2, the gather that follows an update overlaps with the next forward, and nobody can tell.

The stand-in for NCCL shows NaN in a buffer until its collective has been waited for.
"""

import copy
import io
import pickle

import pytest
import torch
import transformers
from offload import delayed
from offload.kit import needs_cpu
from oracle import Recipe, assert_same, each_mode, linear, noise, on_ranks
from torch import nn

from deepspeed.utils import safe_get_local_fp32_param

pytestmark = needs_cpu
STACK = Recipe(lambda: nn.Sequential(*(linear() for _ in range(4))), zero={"reduce_bucket_size": 50})


def gathers_in_flight(device):
    return sum(claim.writes for claim in device.claims)


def past_torch(tensor):
    """Reads a tensor as a C++ extension does, without asking its class."""
    with torch._C.DisableTorchFunction():
        return tensor.detach().clone()


@each_mode(["1", "2"])
def test_each_layer_waits_only_for_its_own_weights(mode):
    def check():
        device, seen = delayed.install(), []
        engine = STACK.train(STACK.engine(mode), [0])
        assert gathers_in_flight(device) == 4
        for layer in engine.module:
            layer.register_forward_hook(lambda *_: seen.append(gathers_in_flight(device)))
        STACK.compare(STACK.train(engine, [1, 2]))
        assert seen == [3, 2, 1, 0] * 2 and not device.faults

    on_ranks(check)


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READS = {
    "a kept parameter": lambda module, kept: kept * 1,
    "in a list": lambda module, kept: torch.cat([kept]),
    "data": lambda module, kept: kept.data,
    "an extension": lambda module, kept: past_torch(module[3].weight),
    "state_dict": lambda module, kept: module.state_dict()["3.weight"],
    "a copy": lambda module, kept: list(copy.deepcopy(module).parameters())[6],
    "a saved module": lambda module, kept: list(saved(module).parameters())[6],
    "a pickle": lambda module, kept: pickle.loads(pickle.dumps(kept)),
    "compiled": lambda module, kept: torch.compile(lambda: module[3].weight * 1, backend="eager", fullgraph=True)(),
}


@pytest.mark.parametrize("name", READS)
def test_every_way_of_reading_a_weight_waits_for_it(name):
    def check():
        device = delayed.install()
        engine = STACK.engine("2")
        kept = engine.module[3].weight
        STACK.train(engine, [0])
        assert gathers_in_flight(device) == 4
        assert (kept.shape, kept.dtype, kept.grad) == ((6, 6), torch.float32, None) and gathers_in_flight(device) == 4
        found = READS[name](engine.module, kept).detach()
        assert_same(found, STACK.plain().train([0]).module[3].weight.detach(), atol=1e-6)

    on_ranks(check)


def test_a_local_read_waits_too():
    def check():
        delayed.install()
        engine = STACK.engine("2")
        kept = engine.module[3].weight
        STACK.train(engine, [0])
        assert safe_get_local_fp32_param(kept).isfinite().all()

    on_ranks(check)


def test_a_view_that_the_program_keeps_shows_every_update_at_once():
    def check():
        delayed.install()
        engine, plain = STACK.engine("2"), STACK.plain()
        state = engine.module.state_dict()
        for step in range(3):
            STACK.train(engine, [step])
            assert_same(state, plain.train([step]).module.state_dict(), atol=1e-6)

    on_ranks(check)


@pytest.mark.parametrize("reason", ["switched off", "kept in a list", "compiled"])
def test_nothing_is_left_in_flight_where_a_use_could_go_unseen(reason):
    def check():
        device, module = delayed.install(), STACK.model()
        if reason == "kept in a list":
            module[1].weights = [module[1].weight]
        if reason == "compiled":
            torch.compile(lambda x: x + 1, backend="eager")(noise(1))
        recipe = STACK.but(zero={**STACK.zero, "overlap_comm": reason != "switched off"})
        recipe.train(recipe.engine("2", module), [0])
        assert gathers_in_flight(device) == 0

    on_ranks(check)


def test_trainers_count_of_parameters_waits_for_nothing():
    def check():
        device, shape = delayed.install(), {"n_embd": 8, "n_layer": 2, "n_head": 2, "vocab_size": 20}
        module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape))
        count, ids = module.num_parameters(exclude_embeddings=True), torch.arange(4)[None]
        engine = STACK.engine("2", module)
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
        before = gathers_in_flight(device)
        assert module.num_parameters(exclude_embeddings=True) == count
        assert gathers_in_flight(device) == before > 0
        assert copy.deepcopy(module).num_parameters(exclude_embeddings=True) == count

    on_ranks(check)
