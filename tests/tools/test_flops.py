"""The FLOPs profiler, against counts worked out from the shapes."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import device
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepspeed
import deepspeed.runtime.engine
from deepspeed.profiling.flops_profiler import FlopsProfiler, get_model_profile

BATCH, TOKENS, WIDTH, WORDS = 2, 5, 16, 11
ROWS = BATCH * TOKENS
PROJECTION = 2 * ROWS * WIDTH * 2 * WIDTH
BLOCK = PROJECTION + 4 * ROWS * TOKENS * WIDTH
FORWARD = 2 * BLOCK + 2 * ROWS * WIDTH * WORDS
PARAMS = WORDS * WIDTH + 2 * (WIDTH + 1) * 2 * WIDTH


class Block(nn.Module):
    """Four heads share two of keys and values."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        heads = self.qkv(x).unflatten(2, (8, -1)).transpose(1, 2).split([4, 2, 2], 1)
        return x + F.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, words):
        x = self.blocks[0](self.embed(words))
        return self.head(checkpoint(self.blocks[1], x, use_reentrant=False)).square().mean()


def words(seed):
    return torch.randint(WORDS, (BATCH, TOKENS), generator=torch.Generator().manual_seed(seed)).to(device())


def train(stage, compiled=False, **section):
    """Three updates of two micro-batches, which must give the losses of plain PyTorch."""
    model = Model().to(device())
    plain = copy.deepcopy(model)
    config = {"train_micro_batch_size_per_gpu": BATCH, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config["flops_profiler"] = {"enabled": True, **section}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.001), config=config)
    optimizer = torch.optim.SGD(plain.parameters(), 0.001)
    if compiled:
        model.blocks[1].compile(backend=compiled)
    for step in range(6):
        losses = [plain(words(2 * step + rank)) for rank in range(dist.get_world_size())]
        (torch.stack(losses).mean() / 2).backward()
        loss = engine(words(2 * step + dist.get_rank()))
        torch.testing.assert_close(loss, losses[dist.get_rank()])
        engine.backward(loss)
        engine.step()
        with torch.no_grad():  # Evaluation does not count.
            engine(words(0))
        if step % 2:
            optimizer.step(), optimizer.zero_grad()
    profiler = engine.flops_profiler
    assert (profiler.get_total_flops(), profiler.get_total_macs()) == (2 * FORWARD, FORWARD)
    assert profiler.get_total_params() == PARAMS
    assert 0 < 1000 * profiler.get_total_duration() < engine.get_wall_clock_timers()["fwd"]
    return engine


def row(text, name):
    (line,) = (line for line in text.splitlines() if line.strip().startswith(name))
    return line


@pytest.mark.parametrize("stage", [0, 3])
def test_the_engine_profiles_one_update(stage, capfd):
    run_ranks(lambda: train(stage, module_depth=1, top_modules=2).flops_profiler_top_modules())
    text = capfd.readouterr().out
    assert row(text, "DeepSpeed Flops Profiler").endswith("step 1")
    assert row(text, "fwd flops per GPU").endswith(f" {round(2 * FORWARD / 1000, 2)} K")
    assert f"{round(2 * BLOCK / 1000, 2)} KMACs ({2 * BLOCK / FORWARD:.1%})" in row(text, "blocks: ModuleList")
    assert f"{round(BLOCK / 1000, 2)} KMACs" in row(text, "1: Block") and f"{round(PARAMS / 1000, 2)} K" in row(
        text, "model:"
    )
    assert re.findall(r"(?m)^  (\d)  ", text) == ["0", "1"]
    assert re.search(r"ModuleList \S+ KMACs, Linear \S+ KMACs ", row(text, "1  "))


def test_a_file_and_recomputation(tmp_path, capfd):
    file = tmp_path / "new/profile.txt"
    section = {"output_file": file, "profile_step": 0, "detailed": False, "recompute_fwd_factor": 0.5}
    (times,) = run_ranks(lambda: train(2, **section).get_wall_clock_timers(), world=1)
    text = file.read_text()
    assert "step 0" in text and "qkv" not in text and "Profiler" not in capfd.readouterr().out
    figure, prefix = re.search(r"bwd FLOPS per GPU: +(\S+) (\w?)FLOPS", text).groups()
    speed = float(figure) * {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}[prefix]
    assert speed == pytest.approx(2.5 * 2 * FORWARD / times["bwd"] * 1000, rel=0.01)


def test_compiled_code_is_counted_and_runs_again_afterwards():
    def main():
        runs = []

        def backend(graph, _):
            return lambda *inputs: runs.append(1) or graph(*inputs)

        train(0, compiled=backend)
        return len(runs)

    assert run_ranks(main, world=1) == [4 * 2 + 6]  # Forward and recomputation in two updates, and each evaluation.


def test_by_hand(capfd):
    def main():
        model = Model().to(device())
        profiler = FlopsProfiler(model)
        for passes in (2, 1):
            profiler.start_profile(ignore_list=[Block])
            for _ in range(passes):
                model(words(0)).backward()
                torch.eye(3) @ torch.eye(3)  # Not the model's.
            assert profiler.get_total_flops() == passes * FORWARD
            profiler.stop_profile()
        model(words(0))
        assert profiler.get_total_flops() == FORWARD
        profiler.print_model_profile()
        profiler.end_profile()
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())

    run_ranks(main, world=1, start=False)
    assert f"{PROJECTION / 2000} KMACs" in row(capfd.readouterr().out, "0: Block")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_layers_and_products():
    def flops(model, *args, **kwargs):
        return get_model_profile(model, *args, **kwargs, print_profile=False, as_string=False)[0]

    def main():
        encoder = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)
        encoder.dropout.eval()
        assert flops(encoder, (3, 5, 8)) == 2 * 15 * 8 * (4 * 8 + 2 * 32 + 2 * 5)
        assert encoder.training and not encoder.dropout.training and torch.backends.mha.get_fastpath_enabled()
        assert flops(nn.Conv2d(4, 6, 3, groups=2), (1, 4, 7, 7)) == 2 * 25 * 6 * 2 * 9
        assert flops(nn.LSTM(3, 4, bidirectional=True), (5, 2, 3)) == 2 * 2 * 10 * 16 * (3 + 4)
        assert flops(nn.GRU(3, 4), (5, 2, 3)) == 2 * 10 * 12 * (3 + 4)
        assert flops(Call(torch.matmul), args=[torch.ones(3, 4), torch.ones(4)]) == 24
        grouped = {"mat_a": torch.ones(6, 8), "mat_b": torch.ones(2, 8, 4), "offs": torch.tensor([2, 6]).int()}
        assert not hasattr(F, "grouped_mm") or flops(Call(F.grouped_mm), kwargs=grouped) == 2 * 6 * 8 * 4
        model = nn.Linear(8, 8)
        model.generate = lambda x: model(model(x))
        assert flops(model, (1, 8), mode="generate") == 2 * 128
        assert get_model_profile(nn.Linear(1000, 50), (3, 1000)) == ("300 K", "150 KMACs", "50.05 K")

    run_ranks(main, world=1, start=False)


@pytest.mark.parametrize("given", [{}, {"input_shape": (1,), "mode": "train"}, {"input_shape": (1,), "args": [1]}])
def test_bad_arguments(given):
    with pytest.raises(ValueError, match="mode" if "mode" in given else "input_shape"):
        get_model_profile(nn.Linear(1, 1), **given)


def test_overlapping_profilers_restore_the_settings_in_any_order():
    profilers = [FlopsProfiler(nn.Linear(2, 2)) for _ in range(2)]
    for profiler in profilers:
        profiler.start_profile()
    for profiler in profilers:
        profiler.stop_profile()
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs
    assert torch.backends.mha.get_fastpath_enabled()
