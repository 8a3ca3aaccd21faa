"""The format is a promise: fixtures/version1 must open in every release. Never save it again; add one beside it.

`save_fixture` made it on two ranks. The model here is its own, so that no change to the other tests can alter it.
"""

import collections
import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.checkpoint import CheckpointError, values
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

FIXTURE = Path(__file__).parent / "fixtures/version1"
EXTRA = {
    "plain": [None, True, 1, 2.5, "text", -math.inf, b"bytes", torch.bfloat16, torch.Size([2]), {"$": 1}],
    "containers": ({1}, frozenset({2}), collections.OrderedDict(a=1), collections.Counter("aa"), {3: 4}),
    "stored": bytes(range(256)) * 2,
}


class Tiny(nn.Module):
    def __init__(self, phase):
        super().__init__()
        self.first, self.frozen, self.last = nn.Linear(5, 5), nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 5)
        self.last.weight, self.extra = self.first.weight, EXTRA if phase == 0 else None
        self.register_buffer("rank", torch.tensor(-1))
        for index, param in enumerate(self.parameters()):
            param.data = (torch.arange(param.numel()) + index + phase).sin().view(param.shape)

    def forward(self, x):
        return self.last(self.frozen(self.first(x)).tanh()).square().mean()

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def parts(phase):
    model = Tiny(phase)
    groups = [{"params": [model.first.weight]}, {"params": [model.first.bias, model.last.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.05, eps=1e-2)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def make_engine(stage, phase):
    model, optimizer, scheduler = parts(phase)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def batch(step):
    return (torch.arange(10.0) * (step + 1)).cos().view(2, 5)


def train(engine, until):
    while engine.global_steps < until:
        engine.backward(engine(batch(engine.global_steps).to(engine.device)))
        engine.step()
    return engine


def save_fixture(folder):
    engine = train(make_engine(3, phase=0), 2)
    engine.module.rank.fill_(dist.get_rank())
    engine.save_checkpoint(folder, client_state={"rank": dist.get_rank()})


def oracle(steps):
    model, optimizer, scheduler = parts(phase=0)
    for step in range(steps):
        model(batch(step)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return {name: param.detach() for name, param in model.named_parameters(remove_duplicate=False)}


@pytest.mark.parametrize("stage, world", [(3, 2), (0, 1)])
def test_version_1_resumes(stage, world):
    def body():
        engine = make_engine(stage, phase=1)
        _, client_state = engine.load_checkpoint(FIXTURE)
        assert client_state["rank"] == engine.module.rank == dist.get_rank()
        assert (engine.global_steps, engine.global_samples, engine.module.extra) == (2, 4, EXTRA)
        return train(engine, 5)._consolidated_16bit_state_dict()

    got, want = run_ranks(body, world=world)[0], oracle(5)
    torch.testing.assert_close({name: got[name] for name in want}, want)


def test_version_1_opens_in_the_tools():
    ds_checkpoint(["verify", str(FIXTURE)])
    got, want = get_fp32_state_dict_from_zero_checkpoint(FIXTURE), oracle(2)
    torch.testing.assert_close({name: got[name] for name in want}, want)


def test_a_reader_written_from_the_docs_agrees_with_what_is_saved_now(tmp_path):
    """The tensor spans several checksum blocks on each rank, and another world size cuts through them."""
    weight = torch.arange(3_000_001.0)

    def wrap(stage, initial):
        model = nn.ParameterDict({"weight": initial.clone()})
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        return deepspeed.initialize(model=model, config=config)[0]

    def load():
        engine = wrap(3, -weight)
        engine.load_checkpoint(tmp_path)
        state = engine._consolidated_16bit_state_dict()
        assert dist.get_rank() or torch.equal(state["weight"], weight)

    run_ranks(lambda: wrap(3, weight).save_checkpoint(tmp_path, "tag"))
    run_ranks(load, world=3)
    text = (tmp_path / "tag/manifest.json").read_bytes()
    document, got = json.loads(text), torch.zeros_like(weight)
    assert document["checksum"] == xxhash.xxh3_64_hexdigest(text.partition(b"\n")[2])
    for start, stop, file, offset, sums in document["content"]["parts"][0]["parameters"]["weight"]["tensor"]["pieces"]:
        data = bytearray((tmp_path / "tag" / file).read_bytes()[offset : offset + 4 * (stop - start)])
        assert sums == [xxhash.xxh3_64_hexdigest(data[at : at + 2**22]) for at in (0, 2**22)]
        got[start:stop] = torch.frombuffer(data, dtype=torch.float32)
    assert torch.equal(got, weight)
    with open(tmp_path / "tag" / file, "r+b") as last:
        last.seek(-1, 2)
        last.write(b"?")
    with pytest.raises(CheckpointError, match=f"{file} is damaged"):
        get_fp32_state_dict_from_zero_checkpoint(tmp_path)


ATOMS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("a\n\0é\ud800")
    | st.binary()
    | st.just("$")
)


def containers(inner):
    return st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner, max_size=3)


@given(st.recursive(ATOMS, containers, max_leaves=8))
def test_values_survive_json(value):
    assert repr(values.decode(json.loads(json.dumps(values.encode(value), allow_nan=False)))) == repr(value)
