"""The CPU kernels. They compile in seconds, so they are one library under each of the names that clients know."""

from pathlib import Path

from .builder import CSRC, OpBuilder

# This is a package upstream. With a path, an import of a module below it gets the error that says why it is absent.
__path__: list[str] = []


class CPUKernelsBuilder(OpBuilder):
    NAME = LIBRARY = "cpu_kernels"

    def sources(self) -> list[Path]:
        return [CSRC / "cpu" / name for name in ("optimizers.c", "lean.c", "norm.c", "parallel.c", "table.c")]


class CPUAdamBuilder(CPUKernelsBuilder):
    """Builds the kernel of `DeepSpeedCPUAdam`. All CPU kernels share one library."""

    NAME = "cpu_adam"


class CPUAdagradBuilder(CPUKernelsBuilder):
    """Builds the kernel of `DeepSpeedCPUAdagrad`. All CPU kernels share one library."""

    NAME = "cpu_adagrad"


class CPULionBuilder(CPUKernelsBuilder):
    """Builds the kernel of `DeepSpeedCPULion`. All CPU kernels share one library."""

    NAME = "cpu_lion"
