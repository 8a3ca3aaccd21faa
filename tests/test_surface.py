"""Every import path, name and signature that a release has offered is still there."""

import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).resolve().parents[1] / "tools" / "drift" / "released.py"


def check(*options):
    return subprocess.run([sys.executable, TOOL, "check", *options], capture_output=True, text=True)


def test_the_released_surface_stays():
    done = check()
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_loss_is_reported_and_a_compatible_change_is_not(tmp_path):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed" / "unreachable.py").touch()
    (tmp_path / "deepspeed" / "__init__.py").write_text(
        "def train(model, steps=1, *, log=None): ...\n"
        "class Engine:\n"
        "    def step(self, scale=2): ...\n"
        "    @property\n"
        "    def rank(self): ...\n"
    )
    kept = ["train (model)", "train (model steps)", "train (model * steps=1)", "Engine.step (scale=2)", "Engine class"]
    lost = [
        "gone module",
        "unreachable module",
        "gone value",
        "train class",
        "train ()",
        "train (module)",
        "train (model steps=2)",
        "train (model steps=1 log=None)",
        "train (model **kwargs)",
        "Engine.backward (loss)",
        "Engine.step value",
        "Engine.rank ()",
    ]
    (tmp_path / "list.txt").write_text("".join(f"deepspeed.{line}\n" for line in kept + lost))
    done = check("--checkout", tmp_path, "--list", tmp_path / "list.txt")
    reported = {line.partition(": ")[0].removeprefix("deepspeed.") for line in done.stdout.splitlines()}
    assert (done.returncode, reported) == (1, set(lost)), done.stderr
