"""The format is a promise: these fixtures must open in every release. Never save one again; add one beside it.

`save_fixture` made each on two ranks. The model here is its own, so that no change to the other tests can alter it.
"""

import collections
import itertools
import json
import math
import shutil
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
from deepspeed.checkpoint import CheckpointError, runs, values
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

FIXTURES = [Path(__file__).parent / "fixtures" / name for name in ("version1", "version2")]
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
def test_every_version_resumes(stage, world):
    def resume(fixture):
        engine = make_engine(stage, phase=1)
        _, client_state = engine.load_checkpoint(fixture)
        assert client_state["rank"] == engine.module.rank == dist.get_rank()
        assert (engine.global_steps, engine.global_samples, engine.module.extra) == (2, 4, EXTRA)
        return train(engine, 5)._consolidated_16bit_state_dict()

    states = run_ranks(lambda: [resume(fixture) for fixture in FIXTURES], world=world)[0]
    want = oracle(5)
    for got in states:
        torch.testing.assert_close({name: got[name] for name in want}, want)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_every_version_opens_in_the_tools_and_can_be_overwritten(fixture, tmp_path):
    ds_checkpoint(["verify", str(fixture)])
    got, want = get_fp32_state_dict_from_zero_checkpoint(fixture), oracle(2)
    torch.testing.assert_close({name: got[name] for name in want}, want)
    folder = shutil.copytree(fixture, tmp_path / "copy")
    run_ranks(lambda: make_engine(2, phase=1).save_checkpoint(folder, "global_step2"), world=1)
    assert {path.name for path in folder.glob("*/*")} & {path.name for path in fixture.glob("*/*")} == {"manifest.json"}


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 2)), max_size=14), st.integers(0, 30), st.integers(0, 9))
def test_runs_say_which_rank_has_each_element_however_they_were_joined(ranks, start, length):
    pieces, rank, edge = [], 0, 0
    for size, distance in ranks:
        rank += distance
        pieces += [(edge, edge + size, rank)] * bool(size)
        edge += size
    found = joined_along_a_tree(pieces)
    assert list(runs.pieces(found)) == pieces and runs.covered(found) == edge
    wanted = [piece for piece in pieces if max(piece[0], start) < min(piece[1], start + length)]
    assert list(runs.pieces(found, start, start + length)) == wanted


def joined_along_a_tree(pieces):
    if len(pieces) < 2:
        return [runs.single(*piece) for piece in pieces]
    left = joined_along_a_tree(pieces[: len(pieces) // 2])
    runs.extend(left, joined_along_a_tree(pieces[len(pieces) // 2 :]))
    return left


def test_a_parameter_in_a_flat_buffer_takes_two_runs_on_any_number_of_ranks():
    edges = [0, *range(3, 5000, 5), 5001]
    pieces = [(start, stop, 8 * rank) for rank, (start, stop) in enumerate(itertools.pairwise(edges))]
    assert joined_along_a_tree(pieces) == [(0, 3, 3, 0, 0), (3, 5001, 5, 8, 8)]


def test_the_manifest_grows_with_the_ranks_plus_the_tensors(tmp_path):
    def save(layers):
        model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(layers)))
        model.register_buffer("own", torch.full((layers,), dist.get_rank()))
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 256}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
        engine.backward(engine(torch.ones(1, 16, device=engine.device)).sum())
        engine.step()
        engine.save_checkpoint(tmp_path, "tag")
        return (tmp_path / "tag/manifest.json").stat().st_size

    (few, many), (few_on_4, many_on_4) = (run_ranks(lambda: [save(2), save(20)], world=world)[0] for world in (2, 4))
    assert many > 4 * few and abs((many_on_4 - many) - (few_on_4 - few)) < 100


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
    content = document["content"]
    tensor = content["parts"][0]["parameters"]["weight"]["tensor"]
    for first, last, width, rank, step in tensor["runs"]:
        for number, start in enumerate(range(first, last, width)):
            file = f"rank{rank + number * step:05}-gen{content['generation']}.safetensors"
            whole, record = (tmp_path / "tag" / file).read_bytes(), content["files"][file]
            index = whole[-record["index"][0] :]
            assert record["index"][1] == xxhash.xxh3_64_hexdigest(index)
            own_start, stop, offset, sums = json.loads(index)["places"][tensor["key"]]
            assert (own_start, stop) == (start, min(start + width, last))
            data = bytearray(whole[record["head"] + offset :][: 4 * (stop - start)])
            assert sums == [xxhash.xxh3_64_hexdigest(data[at : at + 2**22]) for at in (0, 2**22)]
            got[start:stop] = torch.frombuffer(data, dtype=torch.float32)
    assert torch.equal(got, weight)
    with open(tmp_path / "tag" / file, "r+b") as last:
        last.seek(-1 - len(index), 2)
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
