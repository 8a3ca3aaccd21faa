"""Packaging. It needs neither torch nor a compiler, unless DS_BUILD_OPS=1 asks for the kernels ahead of time."""

import os
import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_namespace_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from op_builder import ALL_OPS, BuildError  # noqa: E402
from op_builder.cpu import CPUKernelsBuilder  # noqa: E402
from op_builder.cuda import CUDAKernelsBuilder  # noqa: E402
from op_builder.toolchain import find_ninja, find_nvcc  # noqa: E402

# Top-level folders that are installed inside the package. In a checkout, symbolic links stand in their place.
MOVED = {"deepspeed.ops.op_builder": "op_builder", "deepspeed.ops.csrc": "csrc"}


def wanted_libraries() -> list:
    """One builder for each library that DS_BUILD_OPS, or a switch such as DS_BUILD_CPU_ADAM, asks for.

    The CUDA kernels need the CPU's too. DS_BUILD_OPS leaves them out without nvcc; an op's own switch insists.
    """
    default = os.environ.get("DS_BUILD_OPS", "0")
    cpu = cuda = False
    for name in ALL_OPS:
        variable = f"DS_BUILD_{name.upper()}"
        switch = os.environ.get(variable, default)
        if switch not in ("", "0", "1"):
            sys.exit(f"DS_BUILD_OPS and {variable} must be 0 or 1, not {switch!r}")
        if switch == "1":
            cpu = True
            cuda |= name.startswith("fused_") and (variable in os.environ or find_nvcc() is not None)
    return [builder() for builder, wanted in [(CPUKernelsBuilder, cpu), (CUDAKernelsBuilder, cuda)] if wanted]


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if not wanted_libraries():
            return
        package = ROOT if self.editable_mode else Path(self.build_lib, "deepspeed", "ops").resolve()
        folder = package / "op_builder" / "prebuilt"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            for builder in wanted_libraries():
                builder.prebuild(folder)
        except BuildError as error:
            sys.exit(f"The kernels cannot be built ahead of time: {error}")


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        """A wheel that holds kernels is tagged with its platform."""
        return bool(wanted_libraries())


def packages() -> list[str]:
    skipped = ["*.__pycache__", *(f"{name}*" for name in MOVED)]
    own = find_namespace_packages(include=["deepspeed", "deepspeed.*"], exclude=skipped)
    return [*own, *MOVED]


def requirements(name: str) -> list[str]:
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


README = ROOT / "README.md"

setup(
    name="deepspeed",
    version=runpy.run_path(str(ROOT / "deepspeed" / "_version.py"))["__version__"],
    description="An independent, drop-in implementation of DeepSpeed's training interface",
    long_description=README.read_text(encoding="utf-8") if README.exists() else "",
    long_description_content_type="text/markdown",
    license_expression="Apache-2.0",
    license_files=["LICENSE"],
    python_requires=">=3.10",
    install_requires=requirements("requirements.txt"),
    extras_require={"tensorboard": ["tensorboard"], "wandb": ["wandb"], "comet": ["comet_ml>=3.41"]},
    setup_requires=["ninja"] if wanted_libraries() and not find_ninja() else [],
    packages=packages(),
    package_dir={"deepspeed": "deepspeed", **MOVED},
    package_data={"deepspeed": ["py.typed"], "deepspeed.ops.csrc": ["**/*.c", "**/*.cu", "**/*.h"]},
    include_package_data=False,
    entry_points={
        "console_scripts": [
            "deepspeed = deepspeed.launcher.runner:main",
            "deepspeed.pt = deepspeed.launcher.runner:main",
            "ds = deepspeed.launcher.runner:main",
            "ds_checkpoint = deepspeed.checkpoint.cli:main",
            "ds_plan = deepspeed._planning.cli:main",
            "ds_report = deepspeed.env_report:cli_main",
            "ds_ssh = deepspeed.launcher.ssh_all:main",
            "dsr = deepspeed.env_report:cli_main",
        ]
    },
    cmdclass={"build_py": BuildWithKernels},
    distclass=MaybeBinary,
)
