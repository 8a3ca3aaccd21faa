"""Follows docs/slurm.md as a reader would: it writes the page's files and submits its jobs."""

import re
import runpy
import shlex

import pytest
import torch
from lab import ROOT

from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

PAGE = (ROOT / "docs/slurm.md").read_text()
CHECK, TRAIN = map(shlex.split, re.findall(r"^\$ (.*)", PAGE, re.MULTILINE))


@pytest.fixture
def lab(lab):
    for name, text in re.findall(r"Save this as `(.+?)`.*?```\w+\n(.*?)```", PAGE, re.DOTALL):
        lab.write(name, text)
    return lab


def submit(lab, command):
    """Returns the job's number, and a function that reads its log."""
    job = lab.spawn(*command).finish().last_line.split()[-1]
    log = lab.folder / f"slurm-{job}.out"
    return job, lambda: log.read_text() if log.exists() else ""


def await_line(lab, log, pattern):
    def found():
        running = lab.hosts["node1"].run("sleep 0.5; squeue --noheader")
        match = re.search(pattern, log())
        assert match or running, log()
        return match

    return lab.until(found, seconds=400)


def test_the_check_passes(lab):
    _, log = submit(lab, CHECK)
    await_line(lab, log, "No problems found")
    assert "node1 x 2, node2 x 2" in log() and "trained, saved in" in log()
    lab.await_quiet()
    assert not list((lab.folder / "checkpoints").iterdir())


def test_jobs_that_are_warned_and_cancelled_add_up_to_plain_pytorchs_run(lab):
    step = 0
    for stop in (["--batch", "--signal=USR1"], []):
        job, log = submit(lab, TRAIN)
        assert int(await_line(lab, log, r"step (\d+): loss")[1]) == step // 10 * 10 + 10
        lab.spawn("scancel", *stop, job).finish()
        step = int(await_line(lab, log, r"saved at step (\d+)\n")[1])
        lab.await_quiet()

    script = runpy.run_path(str(lab.folder / "train.py"))
    model = script["make_model"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for x, y in map(script["make_batch"], range(step)):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    saved = get_fp32_state_dict_from_zero_checkpoint(str(lab.folder / "checkpoints"))
    torch.testing.assert_close(dict(saved), dict(model.state_dict()), atol=1e-4, rtol=0)
