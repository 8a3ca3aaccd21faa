"""Finds a library of kernels: prebuilt in the package, in the cache, or compiled now."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .toolchain import BuildError, compile_library, find_compiler, find_ninja

CSRC = Path(__file__).resolve().parent.parent / "csrc"
PREBUILT = Path(__file__).resolve().parent / "prebuilt"

# Contraction is off so that every instruction set, vector body and scalar tail gives the same bits.
_FLAGS = ["-std=gnu11", "-O3", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
_AVX2 = ["-mavx2", "-mf16c", "-mtune=haswell"]
_X86_FLAGS = {"AVX2": _AVX2, "AVX512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]}

_loaded: dict[str, ctypes.CDLL] = {}


def instruction_sets() -> dict[str, list[str]]:
    """Compiler flags for each kind of CPU of this architecture, under torch's names. NEON needs none."""
    return {"DEFAULT": [], **(_X86_FLAGS if platform.machine() == "x86_64" else {})}


def _instruction_set() -> str:
    import torch

    name = torch.backends.cpu.get_cpu_capability()
    return name if name in instruction_sets() else "DEFAULT"


def cache_folder() -> Path:
    """Where libraries built on first use are kept. Hosts that share a home may differ in their C library."""
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root), "deepspeed", "-".join([sys.platform, *platform.libc_ver()])).absolute()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Let one process build while the others wait. The system drops the lock when its holder dies."""
    with open(path, "a") as file:
        with contextlib.suppress(OSError):  # Where a file system has no locks, each process builds; that is safe too.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _open(path: Path) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        return None


class OpBuilder:
    """A shared library of plain C functions. Ops that name the same LIBRARY share one build.

    A *variant* is a build for one kind of hardware: here, an instruction set.

    Args:
        name: The op's name in messages. By default it is the class's `NAME`.
    """

    NAME = ""
    LIBRARY = ""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def sources(self) -> list[Path]:
        """The files that are compiled."""
        raise NotImplementedError(f"{type(self).__name__} must define sources()")

    @staticmethod
    def is_rocm_pytorch() -> bool:
        """Whether torch was built for ROCm."""
        import torch

        return torch.version.hip is not None

    def is_installed(self) -> bool:
        """Whether the package came with this library, built by DS_BUILD_OPS=1."""
        return self._prebuilt().exists()

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the library is there, or the tools to build it are. Builds nothing.

        Args:
            verbose: Print what is missing.
        """
        try:
            if not (self.is_installed() or self._is_cached()):
                self._compiler()
                if not find_ninja():
                    raise BuildError("ninja was not found")
        except BuildError as error:
            if verbose:
                print(f"{self.name}: {error}")
            return False
        return True

    def load(self, verbose: bool = False) -> ctypes.CDLL:
        """The library, built first if need be. Raises BuildError when that is impossible.

        Args:
            verbose: Show the build's output.
        """
        if library := _open(self._prebuilt()):
            return library
        variant = self._variant()
        name = self._file_name(variant)
        if name not in _loaded:
            _loaded[name] = _open(cache_folder() / name) or self._build_anywhere(variant, verbose)
        return _loaded[name]

    def prebuild(self, folder: Path) -> None:
        """Build for all hardware, since a wheel may be installed on another machine.

        Args:
            folder: Where the libraries go.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for variant in self._prebuilt_variants():
            target = folder / self._file_name(variant)
            target.unlink(missing_ok=True)
            self._compile(target, variant, verbose=True)

    def _compiler(self) -> list[str]:
        if compiler := find_compiler():
            return compiler
        raise BuildError(f"no C compiler was found (looked for {os.environ.get('CC') or 'cc, gcc and clang'})")

    def _variant(self) -> str:
        return _instruction_set()

    def _prebuilt_variants(self) -> list[str]:
        return list(instruction_sets())

    def _prebuilt(self) -> Path:
        return PREBUILT / self._file_name(self._variant())

    def _is_cached(self) -> bool:
        return os.path.exists(cache_folder() / self._file_name(self._variant()))

    def _flags(self, variant: str) -> list[str]:
        return [*_FLAGS, *instruction_sets()[variant]]

    def _file_name(self, variant: str) -> str:
        digest = hashlib.sha256(" ".join(self._flags(variant)).encode())
        for path in [*self.sources(), *sorted(CSRC.rglob("*.h"))]:
            digest.update(Path(path).read_bytes())
        return f"{self.LIBRARY or self.name}-{platform.machine()}-{variant.lower()}-{digest.hexdigest()[:16]}.so"

    def _compile(self, target: Path, variant: str, verbose: bool) -> None:
        sources = [Path(path).absolute() for path in self.sources()]
        compile_library(target, self._compiler(), sources, self._flags(variant), verbose)

    def _build_in(self, folder: Path, variant: str, verbose: bool) -> ctypes.CDLL:
        target = folder / self._file_name(variant)
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(target.with_suffix(".lock")):
            if target.exists():
                if library := _open(target):
                    return library
                target.unlink(missing_ok=True)  # It is damaged.
            self._compile(target, variant, verbose)
            return ctypes.CDLL(str(target))

    def _build_anywhere(self, variant: str, verbose: bool) -> ctypes.CDLL:
        try:
            with contextlib.suppress(OSError):  # The cache may be read-only, full, or mounted noexec.
                return self._build_in(cache_folder(), variant, verbose)
            with tempfile.TemporaryDirectory(prefix="deepspeed-", ignore_cleanup_errors=True) as folder:
                return self._build_in(Path(folder), variant, verbose)
        except OSError as error:
            raise BuildError(f"neither {cache_folder()} nor a temporary folder could be used: {error}") from error
