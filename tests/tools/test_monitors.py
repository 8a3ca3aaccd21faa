"""Each monitor's output, read back with its own library. Weights & Biases and Comet stay offline."""

import csv
import gc
import json
import os
import struct
import sys
import threading
import zipfile

import pytest
import torch
import torch.distributed as dist
from oracle import device
from ranks import run_ranks
from torch import nn

import deepspeed
import deepspeed.runtime.engine
from deepspeed.monitor.config import get_monitor_config
from deepspeed.monitor.monitor import MonitorMaster

LOSS, RATE = "Train/Samples/train_loss", "Train/Samples/lr"

# Even offline, both libraries would report their own errors and ask a cloud's metadata service about the machine.
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_CONSOLE": "off",
    "COMET_START_ONLINE": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_AUTO_LOG_CO2": "false",
    "COMET_AUTO_LOG_GIT_METADATA": "false",
    "COMET_AUTO_LOG_GIT_PATCH": "false",
    "COMET_AUTO_LOG_OUTPUT_LOGGER": "false",
    "COMET_DISABLE_AUTO_LOGGING": "1",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "COMET_", "XDG_"))]:
        monkeypatch.delenv(name)
    for name, value in {**OFFLINE, "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def setting():
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.randn(3, 2, 2, 1, 3)


def train(**config):
    """Three updates of two micro-batches of one sample on each rank."""
    model, optimizer, scheduler, data = setting()
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    for inputs in data[:, dist.get_rank()].flatten(0, 1):
        engine.backward(engine(inputs.to(device(), model.weight.dtype)).float().square().mean())
        engine.step()
    engine.monitor.write_events([("Mine/top one", torch.tensor(0.25 + dist.get_rank()), engine.global_samples)])
    return engine


def expected(world):
    """Rank 0's events, from plain PyTorch on the whole batch."""
    model, optimizer, scheduler, data = setting()
    events = {LOSS: {}, RATE: {}, "Mine/top one": {6 * world: 0.25}}
    for step, batch in enumerate(data[:, :world]):
        losses = model(batch).square()
        losses.mean().backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        events[LOSS][2 * world * step] = losses[0].mean().item()
        events[RATE][2 * world * (step + 1)] = scheduler.get_last_lr()[0]
    return events


def close_to(events):
    return {name: pytest.approx(values, rel=1e-4) for name, values in events.items()}


def read_csv(path):
    header, *rows = csv.reader(path.read_text().splitlines())
    return header, [(int(step), float(value)) for step, value in rows]


def test_tensorboard_and_csv_on_two_ranks(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def main():
        sections = {"tensorboard": {"enabled": True, "output_path": tmp_path / "boards", "job_name": "job"}}
        train(**sections, csv_monitor={"enabled": True}, zero_optimization={"stage": 3})
        return expected(2)

    wanted = close_to(run_ranks(main)[0])
    (file,) = (tmp_path / "boards/job").iterdir()
    board = EventAccumulator(str(file)).Reload()
    assert {tag: {e.step: e.value for e in board.Scalars(tag)} for tag in board.Tags()["scalars"]} == wanted
    files = {"Train_Samples_train_loss": LOSS, "Train_Samples_lr": RATE, "Mine_top_one": "Mine/top one"}
    assert {path.stem for path in (tmp_path / "DeepSpeedJobName").iterdir()} == set(files)
    for stem, name in files.items():
        header, rows = read_csv(tmp_path / f"DeepSpeedJobName/{stem}.csv")
        assert header == ["step", name.split("/")[-1]] and dict(rows) == wanted[name] and len(rows) == len(dict(rows))


def test_loss_scale_and_times(tmp_path):
    def main():
        engine = train(
            csv_monitor={"enabled": True}, fp16={"enabled": True, "loss_scale": 8}, wall_clock_breakdown=True
        )
        assert dict(rows("train_loss")) == pytest.approx(expected(1)[LOSS], rel=0.02)
        return engine.get_wall_clock_timers()

    rows = lambda name: read_csv(tmp_path / f"DeepSpeedJobName/Train_Samples_{name}.csv")[1]
    (times,) = run_ranks(main, world=1)
    assert rows("loss_scale") == [(2, 8), (4, 8), (6, 8)]
    for phase, word in (("fwd", "forward"), ("bwd", "backward"), ("step", "step")):
        assert rows(f"elapsed_time_ms_{word}")[-1] == (6, times[phase]) and times[phase] > 0


def test_without_an_engine_and_after_a_restart(tmp_path):
    for step in (1, 2):
        MonitorMaster(get_monitor_config({"csv_monitor": {"enabled": True}})).write_events([("x", 0.5, step)])
    off = MonitorMaster(get_monitor_config({"csv_monitor": {"job_name": "off"}}))
    off.write_events([("x", 0.5, 3)])
    assert not off.enabled and os.listdir(tmp_path) == ["DeepSpeedJobName"]
    assert read_csv(tmp_path / "DeepSpeedJobName/x.csv") == (["step", "x"], [(1, 0.5), (2, 0.5)])


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "comet_ml", None)
    with pytest.raises(ImportError, match="comet.enabled needs `pip install comet_ml`"):
        MonitorMaster(get_monitor_config({"comet": {"enabled": True, "online": False}}))


def wandb_records(path):
    """The file has a header of 7 bytes, and so has each record. This one is shorter than the first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        _, length, _ = struct.unpack_from("<IHB", data)
        yield Record.FromString(data[7 : 7 + length])
        data = data[7 + length :]


def test_weights_and_biases(tmp_path):
    def main():
        import wandb

        settings = wandb.setup().settings
        assert settings.mode == "offline" and settings.x_disable_stats and settings.x_disable_machine_info
        train(wandb={"enabled": True, "project": "a", "group": "b", "team": "c"})
        wandb.teardown()
        (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        records, events = list(wandb_records(file)), {}
        assert {(r.run.project, r.run.run_group, r.run.entity) for r in records if r.HasField("run")} == {tuple("abc")}
        for record in records:
            for item in record.history.item:
                if not (name := item.key or item.nested_key[0]).startswith("_"):
                    events.setdefault(name, {})[record.history.step.num] = json.loads(item.value_json)
        assert events == close_to(expected(1))

    run_ranks(main, world=1)


def test_comet(tmp_path):
    def main():
        section = {"enabled": True, "online": False, "project": "a", "workspace": "b", "experiment_name": "c"}
        experiment = train(comet={**section, "samples_log_interval": 4}).monitor.comet_monitor.experiment
        assert not experiment.log_env_details
        experiment.end()
        (file,) = tmp_path.glob(".cometml-runs/*.zip")
        with zipfile.ZipFile(file) as archive:
            about = json.loads(archive.read("experiment.json"))
            payloads = [json.loads(line)["payload"] for line in archive.read("messages.json").splitlines()]
        assert (about["project_name"], about["workspace"], experiment.get_name()) == tuple("abc")
        events = {}
        for metric in filter(None, (payload.get("metric") for payload in payloads)):
            events.setdefault(metric["metricName"], {})[metric["step"]] = metric["metricValue"]
        every_other = {name: dict(list(values.items())[::2]) for name, values in expected(1).items()}
        assert events == close_to(every_other)

    run_ranks(main, world=1)


@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-A1", "@A1", "\t=A1"])
def test_a_formula_stays_text_in_a_csv_file(tmp_path, text):
    config = get_monitor_config({"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}})
    name = f"Mine/{text}"
    MonitorMaster(config).write_events([(name, -0.5, 1), (name, "-0.50", 2), (name, text, 3)])
    (path,) = (tmp_path / "job").iterdir()
    rows = list(csv.reader(path.read_text().splitlines()))
    assert rows == [["step", f"'{text}"], ["1", "-0.5"], ["2", "-0.50"], ["3", f"'{text}"]]


def test_tensorboards_thread_ends_with_the_engine(tmp_path):
    def body():
        before = threading.active_count()
        engine = train(tensorboard={"enabled": True, "output_path": str(tmp_path)})
        assert threading.active_count() > before
        del engine
        gc.collect()
        assert threading.active_count() == before

    run_ranks(body, world=1)
