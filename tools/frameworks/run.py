"""Trains with real frameworks on this package and on upstream, and prints a table of how the results differ.

Each job runs three times on two CPU ranks: here, here again from its halfway checkpoint, and on upstream.
"""

import argparse
import dataclasses
import functools
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import traceback
from pathlib import Path

import exports
import transformers
from inputs import RANKS, STEPS, download, write_inputs
from jobs import FRAMEWORKS, HALFWAY, JOBS, Job, Result, Run

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PEER = (ROOT / ".venv-peer").resolve()
OUTPUT = ROOT / "output" / "frameworks"
INPUTS = OUTPUT / "inputs"
SECONDS_PER_COMMAND = 900
# The largest relative difference in a loss, and the largest `exports.distance`, that rounding explains.
LIMITS = {"fp32": (1e-3, 0.01), "bf16": (0.01, 0.15), "fp16": (0.01, 0.15)}
SETTINGS = {
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONDONTWRITEBYTECODE": "",  # The frameworks are installed uncompiled, since they import a small part of it all.
    "HF_DATASETS_CACHE": str(OUTPUT / "datasets"),
    "MODELSCOPE_CACHE": str(OUTPUT / "modelscope"),
    # The jobs use no network: what they need of the hub is downloaded first.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
}


def environment_of(name: str) -> Path:
    """Install a framework, unless it is there. It finds torch and upstream in `.venv-peer`, through a .pth file."""
    folder = ROOT / ".venv-frameworks" / name
    package = FRAMEWORKS[name].package
    lists = [HERE / "requirements" / f"{name}.txt", ROOT / "requirements" / "requirements.txt"]
    wanted = "\n".join([package, *(path.read_text() for path in lists)])
    stamp = folder / ".installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        own, peer = (sysconfig.get_path("purelib", vars={"base": base}) for base in (folder, PEER))
        Path(own, "peer.pth").write_text(peer)
        install = [str(folder / "bin" / "python"), "-I", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *(f"--requirement={path}" for path in lists)], check=True)
        subprocess.run([*install, "--no-deps", package], check=True)
        stamp.write_text(wanted)
    return folder


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Commands:
    """Runs the commands of one training, with this checkout or upstream as `deepspeed`."""

    def __init__(self, job: Job, folder: Path, upstream: bool) -> None:
        self._framework = job.framework
        self._folder = folder
        self._python_path = str(ROOT)
        if upstream:
            self._python_path = str(HERE / "untiled") if job.untiled_upstream else ""
        # Upstream's builds are kept apart, since it repeats them whenever another installation has used the folder.
        self._builds = {"TORCH_EXTENSIONS_DIR": str(ROOT / ".venv-frameworks" / "builds")} if upstream else {}
        self._programs = environment_of(job.framework) / "bin"

    def launch(self, module: str, *arguments: str) -> None:
        """Our launcher starts the ranks, upstream's too."""
        rank = [f"PYTHONPATH={self._python_path}", f"{self._programs}/python", f"{HERE}/on_cpu.py", self._framework]
        launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--no_python", "--no_local_rank"]
        self._run(launcher, ["env", *rank, module, *arguments], str(ROOT))

    def call(self, *command: str) -> None:
        """The command takes the launcher's flags."""
        self._run(list(command), [], self._python_path)

    def _run(self, launcher: list[str], program: list[str], python_path: str) -> None:
        port = _free_port()
        command = [*launcher, f"--num_gpus={RANKS}", f"--master_port={port}", *program]
        path = os.pathsep.join([str(self._programs), str(PEER / "bin"), os.environ["PATH"]])
        variables = {**os.environ, **SETTINGS, **self._builds, "PATH": path, "PYTHONPATH": python_path}
        log = self._folder / "log.txt"
        with log.open("a") as sink:
            # `timeout` sends SIGTERM, on which a launcher stops its ranks.
            limited = ["timeout", str(SECONDS_PER_COMMAND), *command]
            status = subprocess.run(limited, cwd=self._folder, env=variables, stdout=sink, stderr=sink).returncode
        for leftover in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{port}_*"):
            leftover.unlink()  # Upstream leaves one for each rank.
        if status:
            raise RuntimeError(f"exit status {status}; see {log.relative_to(ROOT)}")


def train(job: Job, name: str) -> Result:
    """`name` is "ours", "resumed" or "upstream"."""
    folder = OUTPUT / job.label.replace(" ", "_") / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    commands = Commands(job, folder, upstream=name == "upstream")
    resumes = folder.with_name("ours") if name == "resumed" else None
    return FRAMEWORKS[job.framework].train(Run(job, INPUTS, folder, resumes, commands.launch, commands.call))


def compare(job: Job) -> tuple[list[str], bool]:
    """The cells of the job's row, and whether it passes."""
    if "/" in job.model:
        download(job.model, job.source(INPUTS))
    source = job.source(INPUTS)
    start = exports.load(source)
    weights_of = functools.partial(exports.load_export, base=source)
    ours = train(job, "ours")
    weights = weights_of(ours.export)
    second_half = train(job, "resumed")
    if list(second_half.losses) != list(range(HALFWAY + 1, STEPS + 1)):
        raise ValueError(f"the resumed run took the steps {list(second_half.losses)}")
    resumed = exports.distance(weights_of(second_half.export), weights, start)
    upstream = train(dataclasses.replace(job, stage=job.upstream_stage or job.stage), "upstream")
    if not list(ours.losses) == list(upstream.losses) == list(range(1, STEPS + 1)):
        raise ValueError(f"the steps differ: {list(ours.losses)} here, and {list(upstream.losses)} upstream")
    losses = max(abs(loss / upstream.losses[step] - 1) for step, loss in ours.losses.items())
    apart = exports.distance(weights, weights_of(upstream.export), start)
    loss_limit, weight_limit = LIMITS[job.precision]
    cells = [f"{value:.0e}" if value else "0" for value in (losses, apart, resumed)]
    return cells, losses <= loss_limit and apart <= weight_limit and resumed == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose label has all of these, such as: lora stage3")
    words = set(parser.parse_args().words)
    jobs = [job for job in JOBS if words <= set(job.label.split())]
    if not jobs:
        parser.error("no job has all of those words. The jobs are:\n" + "\n".join(job.label for job in JOBS))
    transformers.logging.disable_progress_bar()
    write_inputs(INPUTS)
    print("| Framework | Job | Stage | Precision | Losses | Weights | Resumed | Result |")
    print("| --- " * 8 + "|", flush=True)
    failures = 0
    for job in jobs:
        try:
            cells, passed = compare(job)
            verdict = "passes" if passed else "differs"
        except Exception as error:  # One framework's failure should not hide how the others fare.
            traceback.print_exc()
            cells = ["", "", ""]
            verdict = f"fails: {error}"
        failures += verdict != "passes"
        row = [FRAMEWORKS[job.framework].package.replace("==", " "), job.task, str(job.stage), job.precision]
        print("|", " | ".join([*row, *cells, verdict]), "|", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
