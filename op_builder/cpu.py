"""The CPU kernels. They compile in seconds, so they are one library under each of the names that clients know."""

from pathlib import Path

from .builder import CSRC, OpBuilder


class CPUKernelsBuilder(OpBuilder):
    NAME = LIBRARY = "cpu_kernels"

    def sources(self) -> list[Path]:
        return [CSRC / "cpu" / name for name in ("optimizers.c", "norm.c", "parallel.c", "table.c")]


class CPUAdamBuilder(CPUKernelsBuilder):
    NAME = "cpu_adam"


class CPUAdagradBuilder(CPUKernelsBuilder):
    NAME = "cpu_adagrad"


class CPULionBuilder(CPUKernelsBuilder):
    NAME = "cpu_lion"
