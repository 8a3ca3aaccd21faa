"""The sdist and the wheel, built from a copy of the checkout and used away from it."""

import ast
import email
import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from deepspeed._version import __version__
from deepspeed.ops.op_builder.toolchain import find_compiler, find_nvcc

ROOT = Path(__file__).resolve().parent.parent
NO_COMPILER = {"CC": "no-such-compiler"}

# Runs the build backend as pip does, in an interpreter that cannot import torch.
BUILD = """
import sys
sys.modules["torch"] = None
from setuptools import build_meta
getattr(build_meta, "build_" + sys.argv[1])("dist")
"""

USE = """
import importlib.metadata, os, torch, deepspeed
from deepspeed.git_version_info import installed_ops
from deepspeed.ops import native
from deepspeed.ops.adam import FusedAdam

assert deepspeed.__file__.startswith(os.environ["PYTHONPATH"])
assert deepspeed.ops.op_builder.__file__.startswith(os.environ["PYTHONPATH"])
for entry in importlib.metadata.distribution("deepspeed").entry_points:
    assert callable(entry.load())
param = torch.ones(3)
FusedAdam([param], lr=0.5).step(grads={param: torch.ones(3)})
print(round(param[0].item(), 4), native.library() is not None, installed_ops["cpu_adam"])
"""


def python(*args, cwd, **env):
    done = subprocess.run([sys.executable, *args], cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout


def build(kind, source, **env):
    python("-c", BUILD, kind, cwd=source, **env)
    (built,) = (source / "dist").iterdir()
    return built


def copy_checkout(target):
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "output", "prebuilt")
    return shutil.copytree(ROOT, target, symlinks=True, ignore=left_out)


def install_and_use(wheel, folder, **env):
    site = str(folder / "site")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel, cwd=folder)
    return python("-c", USE, cwd=folder, PYTHONPATH=site, TORCH_EXTENSIONS_DIR=str(folder), **env).split()[-3:]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that both are known to be complete."""
    folder = tmp_path_factory.mktemp("build")
    shutil.unpack_archive(build("sdist", copy_checkout(folder / "checkout"), **NO_COMPILER), folder / "unpacked")
    (source,) = (folder / "unpacked").iterdir()
    return build("wheel", source, **NO_COMPILER)


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    assert wheel.name == f"deepspeed-{__version__}-py3-none-any.whl"
    info = f"deepspeed-{__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names, metadata = set(archive.namelist()), email.message_from_bytes(archive.read(f"{info}/METADATA"))
    sources = {
        str(Path(prefix, path.relative_to(ROOT)))
        for prefix, folder in [("", "deepspeed"), ("deepspeed/ops", "op_builder"), ("deepspeed/ops", "csrc")]
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and not {"__pycache__", "prebuilt"} & set(path.parts)
    }
    assert {name for name in names if not name.startswith(info)} == sources
    assert "deepspeed/version.py" not in names  # It would replace the string that clients compare.
    assert metadata["License-Expression"] == "Apache-2.0" and f"{info}/licenses/LICENSE" in names


@pytest.mark.skipif(not find_compiler(), reason="needs a C compiler")
def test_an_installed_wheel_builds_its_kernels_on_first_use(wheel, tmp_path):
    assert install_and_use(wheel, tmp_path) == ["0.5", "True", "False"]


@pytest.mark.skipif(not find_compiler(), reason="needs a C compiler")
def test_kernels_built_ahead_of_time_need_no_compiler(tmp_path):
    wheel = build("wheel", copy_checkout(tmp_path / "checkout"), DS_BUILD_OPS="1")
    assert not wheel.name.endswith("any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert any("prebuilt/cuda_kernels" in name for name in archive.namelist()) == bool(find_nvcc())
    assert install_and_use(wheel, tmp_path, **NO_COMPILER) == ["0.5", "True", "True"]


def test_building_ahead_of_time_fails_without_a_compiler(tmp_path):
    with pytest.raises(RuntimeError, match="no C compiler"):
        build("wheel", copy_checkout(tmp_path / "checkout"), DS_BUILD_CPU_ADAM="1", **NO_COMPILER)


def required():
    lines = (ROOT / "requirements" / "requirements.txt").read_text().split()
    return {canonicalize_name(Requirement(line).name) for line in lines}


def outside_imports(statements_of):
    """For each outside module that the chosen statements import, the distributions that provide it."""
    imported = set()
    for path in [*(ROOT / "deepspeed").rglob("*.py"), *(ROOT / "op_builder").glob("*.py")]:
        for node in statements_of(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    owners = importlib.metadata.packages_distributions()
    outside = imported - sys.stdlib_module_names - {"deepspeed"}
    return {name: set(map(canonicalize_name, owners.get(name, [name]))) for name in outside}


def test_what_modules_import_as_they_load_is_required():
    outside = outside_imports(lambda module: module.body)
    assert "torch" in outside
    assert not {name for name, owners in outside.items() if not required() & owners}


def test_every_requirement_is_imported():
    assert not required().difference(*outside_imports(ast.walk).values())
