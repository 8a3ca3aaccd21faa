"""The CUDA kernels, as one library. CUDA's runtime is linked in, so nvcc's version need not be that of torch."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

from . import builder
from .builder import CSRC, OpBuilder
from .cpu import CPUKernelsBuilder
from .toolchain import BuildError, find_nvcc

# With no fused multiply-adds, and exact division and roots, a GPU gives the same bits as a CPU.
_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "-Xcompiler=-fPIC", "--no-device-link"]
_EVERY_GPU = "all-major"  # machine code for each generation that nvcc knows, and PTX for later ones


class CUDAKernelsBuilder(OpBuilder):
    """A variant is an architecture of nvcc's, such as sm_90. What follows a dot only tells builds apart."""

    NAME = LIBRARY = "cuda_kernels"

    def sources(self) -> list[Path]:
        return [CSRC / "cuda" / name for name in ("optimizers.cu", "lean.cu", "norm.cu")]

    def load(self, verbose: bool = False) -> ctypes.CDLL:
        """The library for the current device."""
        import torch

        if torch.version.cuda is None or not torch.cuda.is_available():
            raise BuildError("torch sees no NVIDIA GPU")
        library = super().load(verbose)
        library.ds_check_device.restype = ctypes.c_char_p
        if error := library.ds_check_device(torch.cuda.current_device()):
            raise BuildError(f"{error.decode()}; build with an nvcc that suits this GPU and its driver, by CUDA_HOME")
        return library

    def _compiler(self) -> list[str]:
        if nvcc := find_nvcc():
            return nvcc
        raise BuildError("nvcc was not found (install the CUDA toolkit, or set CUDA_HOME)")

    def _variant(self) -> str:
        import torch

        # A build by an nvcc that is too new for the driver must not be found again once another nvcc is chosen.
        try:
            version = subprocess.run([*self._compiler(), "--version"], capture_output=True).stdout
        except OSError as error:
            raise BuildError(f"nvcc cannot be run: {error}") from error
        major, minor = torch.cuda.get_device_capability()
        return f"sm_{major}{minor}.{hashlib.sha256(version).hexdigest()[:8]}"

    def _prebuilt_variants(self) -> list[str]:
        return [_EVERY_GPU]

    def _prebuilt(self) -> Path:
        return builder.PREBUILT / self._file_name(_EVERY_GPU)

    def _is_cached(self) -> bool:
        return False  # Finding a build takes nvcc anyway, and asking for the device would start CUDA.

    def _flags(self, variant: str) -> list[str]:
        return [*_FLAGS, f"-arch={variant.partition('.')[0]}"]


class _FusedBuilder(OpBuilder):
    """The kernels that the Fused optimizers use on this machine: those for its GPUs, if it has any."""

    def _chosen(self) -> OpBuilder:
        import torch

        return (CUDAKernelsBuilder if torch.cuda.device_count() else CPUKernelsBuilder)(self.name)

    def sources(self) -> list[Path]:
        return self._chosen().sources()

    def is_installed(self) -> bool:
        return self._chosen().is_installed()

    def is_compatible(self, verbose: bool = False) -> bool:
        return self._chosen().is_compatible(verbose)

    def load(self, verbose: bool = False) -> ctypes.CDLL:
        return self._chosen().load(verbose)


class FusedAdamBuilder(_FusedBuilder):
    """Builds the kernel of `FusedAdam`, for the accelerator that is in use."""

    NAME = "fused_adam"


class FusedLionBuilder(_FusedBuilder):
    """Builds the kernel of `FusedLion`, for the accelerator that is in use."""

    NAME = "fused_lion"


class FusedLambBuilder(_FusedBuilder):
    """LAMB is written in torch's operations and needs no build. This loads the library of the other optimizers."""

    NAME = "fused_lamb"
