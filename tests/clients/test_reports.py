"""What the package prints: nothing on import, one summary, and the reports that a config asks for."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.utils import timer

SCRIPT = """
import sys, warnings
import torch, deepspeed
import torch._dynamo
warnings.simplefilter("always")
for stage in range(4):
    config = {"train_batch_size": 12, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
    config |= {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupLR"}}
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0}
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=stage == 3):
        model = torch.nn.Linear(64, 64, bias=False)
    engine, *_ = deepspeed.initialize(model=model, config=config)
    for _ in range(6):
        engine.backward(engine(torch.ones(3, 64, dtype=torch.bfloat16, device=engine.device)).sum())
        engine.step()
    engine.save_checkpoint(sys.argv[1])
    engine.load_checkpoint(sys.argv[1])
"""


def output_of(*command):
    done = subprocess.run([sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_import_is_silent_and_loads_nothing_heavy():
    program = "import sys, deepspeed; assert not {'torch', 'pydantic'} & set(sys.modules); deepspeed.DeepSpeedEngine"
    assert output_of("-c", program) == ""


def test_a_whole_run_logs_one_summary_for_each_engine(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = ["-m", "deepspeed.launcher.runner", "-q", "--no_local_rank", "--num_gpus", "2"]
    lines = output_of(*launch, tmp_path / "train.py", tmp_path / "saved").splitlines()
    lines = [line for line in lines if not line.startswith("[Gloo]")]  # Some versions of torch announce each group.
    assert len(lines) == 4, lines
    for stage, line in enumerate(lines):
        for fact in (f"stage {stage}", "bfloat16", "batch 12 = 3 x 2 micro-batches x 2 ranks", "clipping 0.5", "Adam"):
            assert fact in line
        assert f"weights {4 if stage == 3 else 8}.0 KiB, gradients {4 if stage >= 2 else 8}.0 KiB" in line


class Clock:
    """Stands in for `time`, and moves only when told to."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def advance(self, milliseconds):
        self.now += milliseconds / 1000


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timer, "time", clock := Clock())
    return clock


def train(clock, **config):
    """Four updates of two micro-batches. A forward takes 10 ms, a backward 20 and an update 40."""
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: clock.advance(10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    optimizer.register_step_post_hook(lambda *_: clock.advance(40))
    config |= {"train_batch_size": 8, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    inputs = torch.ones(2, 2, device=engine.device)
    for _ in range(8):
        loss = engine(inputs).sum()
        loss.register_hook(lambda _: clock.advance(20))
        engine.backward(loss)
        engine.step()
        with torch.no_grad():  # Evaluation does not count.
            engine(inputs)
    engine.tput_timer.update_epoch_count()
    return engine.get_wall_clock_timers(), engine.tput_timer.avg_samples_per_sec(), engine.tput_timer.epoch_count


def test_wall_clock_breakdown(clock, capfd):
    for times, speed, epochs in run_ranks(lambda: train(clock, wall_clock_breakdown=True)):
        assert (times, speed, epochs) == (pytest.approx({"fwd": 20, "bwd": 40, "step": 40}), pytest.approx(80), 1)
    rows = [f"step {step} time (ms) | fwd: 20.00 | bwd: 40.00 | step: 40.00" for step in range(1, 5)]
    assert [line for line in capfd.readouterr().out.splitlines() if "time (ms)" in line] == rows


def test_memory_breakdown_and_dump_state(clock, capfd):
    run_ranks(lambda: train(clock, memory_breakdown=True, dump_state=True, comet={"api_key": "hidden"}))
    printed = capfd.readouterr().out
    row = r"memory \(MiB\) \| after fwd: (\S+) \| after bwd: (\S+) \| after step: (\S+) \| peak: (\S+)"
    rows = [list(map(float, figures)) for figures in re.findall(row, printed)]
    assert len(rows) == 4 and all(figures[-1] == max(figures) for figures in rows)
    for setting in ("train_micro_batch_size_per_gpu = 2", "gradient_clipping = 1.0", "zero_optimization.stage = 2"):
        assert printed.count(setting) == 1
    assert "hidden" not in printed and "time (ms)" not in printed


def test_stopwatches(clock, capfd):
    def rank():
        timers = timer.SynchronizedWallClockTimer()
        for milliseconds in (10, 30):
            timers("a").start()
            clock.advance(milliseconds)
            timers("a").stop()
        figures = [timers("a").elapsed(False), timers("a").elapsed_total(False), timers.get_mean(["a"], 2, False)["a"]]
        assert figures == pytest.approx([30, 40, 10])
        timers.log(["a", "unused"])
        assert timers("a").elapsed_total() == 0
        with pytest.raises(RuntimeError, match="'a' is not running"):
            timers("a").stop()
        deepspeed.runtime.utils.see_memory_usage("unforced")
        deepspeed.runtime.utils.see_memory_usage("forced", force=True)

    run_ranks(rank)
    lines = [line for line in capfd.readouterr().out.splitlines() if not line.startswith("[Gloo]")]
    assert len(lines) == 2 and lines[0] == "time (ms) | a: 40.00" and lines[1].startswith("forced: memory (MiB)")


def test_a_throughput_timer_of_the_programs_own(clock):
    def rank():
        lines, on, off = [], SimpleNamespace(enabled=True, synchronized=True), SimpleNamespace(enabled=False)
        timers = [timer.ThroughputTimer(config, 8, 1, 2, logging_fn=lines.append) for config in (on, off)]
        timers.append(timer.ThroughputTimer(8, 3))
        for milliseconds in (999, 100, 100, 400):
            for each in timers:
                each.start()
            clock.advance(milliseconds)
            for each in timers:
                each.stop(global_step=True)
        assert [each.avg_samples_per_sec() for each in timers] == pytest.approx([40, 0, 20])
        assert lines == ["step 2: 80.0 samples/s", "step 4: 40.0 samples/s"]

    run_ranks(rank, world=1, start=False)
