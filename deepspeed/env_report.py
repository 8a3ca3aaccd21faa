"""The `ds_report` command: versions, devices, compilers and ops, with a remedy for each problem.

It is run when something is broken. So torch is imported only inside the checks, and one that raises hides no other.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from deepspeed._report.problems import Findings, Problem, print_problems, print_section
from deepspeed._version import __version__
from deepspeed.ops.op_builder import ALL_OPS, BuildError
from deepspeed.ops.op_builder.builder import cache_folder
from deepspeed.ops.op_builder.toolchain import find_compiler, find_ninja, find_nvcc

_PACKAGE = Path(__file__).resolve().parent
_SHM = "/dev/shm"
_LEAST_SHM = 512 << 20
_CLIENTS = ("transformers", "accelerate", "peft", "trl", "lightning")
_VARIABLES = ("DS_ACCELERATOR", "DS_TRANSPORT", "CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "CC")
_TIMEOUT = 120.0
_REINSTALL = "run `pip uninstall deepspeed` until it finds nothing, delete what is left, and install this package again"


def _output(*command: str) -> str:
    """What a tool prints. Raises OSError if it fails."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} did not answer in 30 s") from None
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace").strip()
        raise OSError(f"{command[0]} ended with status {done.returncode}: {said}")
    return done.stdout.decode(errors="replace").strip()


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _installation() -> Findings:
    yield "deepspeed", f"{__version__}, an independent implementation, in {_PACKAGE}"
    yield "python", f"{platform.python_version()} at {sys.executable}"
    yield "system", platform.platform()
    yield "clients", ", ".join(f"{name} {found}" for name in _CLIENTS if (found := _version(name))) or "none"
    yield from ((name, repr(os.environ[name])) for name in _VARIABLES if name in os.environ)


def _other_copies() -> Findings:
    for other in importlib.metadata.distributions(name="deepspeed"):
        if other.version != __version__:
            where = other.locate_file("")
            yield Problem(f"deepspeed {other.version} is installed too, in {where}; clients may see that", _REINSTALL)
    for folder in dict.fromkeys(Path(entry, "deepspeed").resolve() for entry in sys.path):
        if folder != _PACKAGE and os.path.isfile(folder / "__init__.py"):
            yield Problem(f"another deepspeed lies in {folder}", "uninstall it, or take its folder off PYTHONPATH")
    if (_PACKAGE / "git_version_info_installed.py").exists():  # Only upstream's build writes this file.
        yield Problem(f"{_PACKAGE} also has files of upstream DeepSpeed", _REINSTALL)


def _requirements() -> Findings:
    from packaging.requirements import Requirement

    ours = (each for each in importlib.metadata.distributions(name="deepspeed") if each.version == __version__)
    for wanted in map(Requirement, dict.fromkeys(line for each in ours for line in each.requires or ())):
        if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
            found = _version(wanted.name)
            if found is None or not wanted.specifier.contains(found, prereleases=True):
                yield Problem(f"{wanted} is required, but {found or 'none'} is installed", f"pip install '{wanted}'")


def _torch() -> Findings:
    import torch
    import torch.distributed as dist

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "CPUs"
    yield "torch", f"{torch.__version__} for {build}, in {Path(torch.__file__).parent}"
    backends = [name for name in ("gloo", "nccl", "mpi") if dist.is_available() and dist.is_backend_available(name)]
    yield "backends", ", ".join(backends) or "none"
    if "nccl" in backends:
        yield "nccl", ".".join(map(str, torch.cuda.nccl.version()))
    if "gloo" not in backends:
        yield Problem("torch lacks the gloo backend, over which ranks agree", "install an official build of torch")


def _driver() -> str | None:
    """The newest CUDA that NVIDIA's driver runs. None if there is no driver; OSError if it is broken."""
    found = shutil.which("nvidia-smi") and re.search(r"CUDA (?:\w+ )?Version\s*: *(\d+\.\d+)", _output("nvidia-smi"))
    return found[1] if found else None


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _gpus() -> Findings:
    import torch

    try:
        driver = _driver()
    except OSError as error:
        driver = None
        yield Problem(f"NVIDIA's driver does not work: {error}", "reboot after an update of it, or reinstall it")
    yield "NVIDIA driver", f"for CUDA up to {driver}" if driver else "none found"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, sm_{gpu.major}{gpu.minor}"
        # Machine code runs within its generation, and PTX on all later ones.
        built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
        older = [
            (kind, int(major)) for kind, major, minor in built if (int(major), int(minor)) <= (gpu.major, gpu.minor)
        ]
        if built and not any(kind == "compute" or major == gpu.major for kind, major in older):
            yield Problem(f"this torch has no code for sm_{gpu.major}{gpu.minor}", "install a build that has")
    if count or not driver or os.environ.get("DS_ACCELERATOR") == "cpu":
        return
    if not torch.version.cuda:
        yield Problem(
            "there is an NVIDIA driver, but torch is built without CUDA", f"install torch for CUDA <= {driver}"
        )
    elif _major(torch.version.cuda) > _major(driver):
        what = f"torch needs CUDA {torch.version.cuda}, but the driver runs at most {driver}"
        yield Problem(what, f"update the driver, or install torch for CUDA <= {driver}")
    else:
        what = " ".join(["torch finds no GPU.", *(str(warning.message) for warning in caught)])
        yield Problem(what, "check CUDA_VISIBLE_DEVICES, and start a container with --gpus all")


def _accelerator() -> Findings:
    import torch

    from deepspeed.accelerator import get_accelerator

    yield "CPU", f"{os.cpu_count()} logical cores, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    try:
        yield "accelerator", get_accelerator().device_name()
    except (ValueError, RuntimeError) as error:
        yield Problem(str(error), "unset DS_ACCELERATOR")


def _memory() -> Findings:
    import psutil

    yield "host memory", f"{psutil.virtual_memory().total / 2**30:.1f} GiB"
    if sys.platform == "linux":
        total, _, free = shutil.disk_usage(_SHM) if os.path.isdir(_SHM) else (0, 0, 0)
        yield _SHM, f"{free >> 20:,} MiB free of {total >> 20:,}"
        if free < _LEAST_SHM:
            remedy = f"start the container with --shm-size=1g or more, or delete stale files in {_SHM}"
            yield Problem(f"{_SHM} has {free >> 20} MiB free, so NCCL and DataLoader's workers may fail", remedy)


def _compilers() -> Findings:
    ninja = find_ninja()
    for label, command in (("C compiler", find_compiler()), ("ninja", ninja and [ninja]), ("nvcc", find_nvcc())):
        try:
            lines = _output(*command, "--version").splitlines() if command else []
        except OSError as error:
            lines = str(error).splitlines()
        version = next((line for line in lines if "release" in line), lines[0] if lines else "")
        yield label, f"{command[0]}: {version}" if command else "not found"


def _cache() -> Findings:
    folder = cache_folder()
    yield "kernel cache", str(folder)
    try:
        tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if os.path.exists(each))).close()
    except OSError as error:
        what = f"{folder} cannot be written ({error.strerror}), so each process builds the kernels that it lacks"
        yield Problem(what, "set TORCH_EXTENSIONS_DIR to a folder of your own")


def _ops() -> Findings:
    """Only a real build shows that the tools work. It takes seconds, and training finds it in the cache."""
    import torch

    failures: dict[tuple[Path, ...], BuildError | None] = {}  # Several ops share a library.
    for name, builder in ALL_OPS.items():
        sources = tuple(builder.sources())
        on_gpu = sources[0].suffix == ".cu"
        if sources not in failures:
            try:
                builder.load()
                failures[sources] = None
            except BuildError as error:
                failures[sources] = error
                remedy = "install gcc or clang with the C library's headers, or name one in CC, and pip install ninja"
                if on_gpu:  # Any toolkit that suits the GPU and its driver will do, and torch's does.
                    remedy = f"install the CUDA {torch.version.cuda} toolkit, and name it in CUDA_HOME"
                    remedy = remedy if torch.version.cuda else "none is needed, as the kernels are for NVIDIA's GPUs"
                yield Problem(f"the {'CUDA' if on_gpu else 'CPU'} kernels cannot be used: {error}", remedy)
        state = f"ready, {'prebuilt' if builder.is_installed() else 'built here'} for the {'GPU' if on_gpu else 'CPU'}"
        yield name, "runs on slower torch operations" if failures[sources] else state
    yield "async_io", "ready, with nothing to build"


def _guarded(check: Callable[[], Findings]) -> Findings:
    try:
        yield from check()
    except Exception as error:
        name = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
        remedy = f"pip install {name}" if name else "repair or reinstall what that error names"
        yield Problem(f"a check could not run: {type(error).__name__}: {error}", remedy)


def _findings(checks: Iterable[Callable[[], Findings]]) -> Findings:
    for check in checks:
        yield from _guarded(check)


def main(hide_operator_status: bool = False, hide_errors_and_warnings: bool = False) -> None:
    """Print the report on this machine.

    Args:
        hide_operator_status: Leave out the ops, and so build nothing.
        hide_errors_and_warnings: Leave out the problems and their remedies.
    """
    sections: dict[str, list[Callable[[], Findings]]] = {
        "Versions": [_installation, _torch, _other_copies, _requirements],
        "Devices": [_accelerator, _gpus, _memory],
        "Compilers": [_compilers, _cache],
        **({} if hide_operator_status else {"Ops": [_ops]}),
    }
    problems: list[Problem] = []
    for title, checks in sections.items():
        problems += print_section(title, _findings(checks))
    if not hide_errors_and_warnings:
        print_problems(problems)


def _problems_of_a_node() -> list[Problem]:
    checks = [_torch, _requirements, _gpus, _memory, _cache]
    return [found for found in _findings(checks) if isinstance(found, Problem)]


def _run_on_cluster(folder: str, seconds: float) -> NoReturn:
    from deepspeed._report.cluster import check_cluster

    status = check_cluster(folder, seconds, _problems_of_a_node)
    sys.stdout.flush()
    os._exit(status)  # A probe may still hang in a collective, for which an orderly exit would wait.


def cli_main() -> None:
    """The `ds_report` command."""
    parser = argparse.ArgumentParser(prog="ds_report", description="Describe this machine and installation.")
    parser.add_argument("--hide_operator_status", action="store_true", help="leave out the ops, and so build nothing")
    parser.add_argument("--hide_errors_and_warnings", action="store_true", help="leave out the problems and remedies")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    cluster = parser.add_argument_group("a cluster", "deepspeed --hostfile hosts ds_report --cluster")
    cluster.add_argument("--cluster", action="store_true", help="try all nodes, their network and a save")
    cluster.add_argument("--output_dir", metavar="DIR", help="where the job will save (default: the working folder)")
    cluster.add_argument("--timeout", type=float, metavar="SECONDS", help=f"for each check (default: {_TIMEOUT:g})")
    args = parser.parse_args()
    if not args.cluster:
        if args.output_dir is not None or args.timeout is not None:
            parser.error("--output_dir and --timeout need --cluster")
        return main(args.hide_operator_status, args.hide_errors_and_warnings)
    if args.hide_errors_and_warnings:
        parser.error("--hide_errors_and_warnings does not go with --cluster, whose purpose is the problems")
    if args.timeout is not None and not 0 < args.timeout <= 86_400:
        parser.error("--timeout must be above 0, and at most a day")
    _run_on_cluster(args.output_dir or ".", args.timeout or _TIMEOUT)


if __name__ == "__main__":
    cli_main()
