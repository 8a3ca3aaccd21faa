"""Runs the C compiler, or nvcc, through ninja."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path


class BuildError(RuntimeError):
    """The kernels could not be compiled or loaded."""


def find_compiler() -> list[str] | None:
    """The command in CC, or else the first usual compiler on the PATH."""
    named = shlex.split(os.environ.get("CC", ""))
    candidates = [named] if named else [["cc"], ["gcc"], ["clang"]]
    return next((command for command in candidates if shutil.which(command[0])), None)


def find_nvcc() -> list[str] | None:
    """The nvcc of CUDA_HOME, of the PATH, or of the toolkit's usual place."""
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    candidates = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(([os.path.abspath(path)] for path in map(shutil.which, candidates) if path), None)


def find_ninja() -> str | None:
    # The package's own copy comes first: its folder is not on the PATH unless the environment was activated.
    try:
        from ninja import BIN_DIR
    except ImportError:
        return shutil.which("ninja")
    return shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")


def _command(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _ninja_file(compiler: list[str], sources: Sequence[Path], flags: Sequence[str]) -> str:
    objects = [f"{index}.o" for index in range(len(sources))]
    commands = {
        output: [*compiler, *flags, "-c", str(source), "-o", output]
        for source, output in zip(sources, objects, strict=True)
    }
    link = [*compiler, *flags, "-shared", *objects, "-lm", "-ldl", "-o", "library.so"]
    commands["library.so"] = link
    lines = ["rule run", "  command = $line"]
    for output, words in commands.items():
        lines += [f"build {output}: run {' '.join(objects) if words is link else ''}", f"  line = {_command(words)}"]
    return "\n".join(lines) + "\n"


def compile_library(
    target: Path, compiler: list[str], sources: Sequence[Path], flags: Sequence[str], verbose: bool = False
) -> None:
    """Build a shared library. `target` appears whole or not at all, even if the build is killed."""
    ninja = find_ninja()
    if ninja is None:
        raise BuildError("ninja was not found (pip install ninja)")
    with tempfile.TemporaryDirectory(prefix=".build-", dir=target.parent) as scratch:
        Path(scratch, "build.ninja").write_text(_ninja_file(compiler, sources, flags), encoding="utf-8")
        done = subprocess.run([ninja, "-v"], cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = done.stdout.decode(errors="replace")
        if done.returncode:
            raise BuildError(f"{compiler[0]} failed:\n{output}")
        if verbose:
            print(output, end="")
        with open(Path(scratch, "library.so"), "rb") as built:
            os.fsync(built.fileno())
        _publish(built.name, target)


def _publish(built: str, target: Path) -> None:
    """Keep a library that another host has put there meanwhile: on NFS, replacing it would crash those that run it."""
    try:
        os.link(built, target)
    except FileExistsError:
        pass
    except OSError:  # This file system has no hard links.
        os.replace(built, target)
