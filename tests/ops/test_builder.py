"""Building, caching and doing without the kernels, and every variant of them that this CPU can run."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ops.checks import LEAN_FORMS, check_conversions, check_smallest_edits, stepped_lean
from ranks import run_ranks

import deepspeed.ops
from deepspeed.ops import native
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.norm import sum_of_squares
from deepspeed.ops.op_builder import BuildError, CPUAdamBuilder, OpBuilder, builder
from deepspeed.utils.logging import logger, warn_once


class Answer(OpBuilder):
    NAME = "answer"

    def __init__(self, folder, body):
        super().__init__()
        self.source = folder / "answer.c"
        self.source.write_text(f"int answer(void) {{ {body} }}")

    def sources(self):
        return [self.source]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, under a name that needs quoting, in a process that has loaded nothing."""
    folder = tmp_path / "it's a $b: c"
    folder.mkdir()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(folder))
    monkeypatch.setattr(builder, "PREBUILT", tmp_path / "none")
    monkeypatch.setattr(builder, "_loaded", {})
    return folder


def test_ranks_share_one_build_which_then_needs_no_compiler(kernels, folder, tmp_path, monkeypatch):
    compiler, log = tmp_path / "counting-cc", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho "$*" >> {log}\nexec {builder.find_compiler()[0]} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    op = Answer(folder, "return 42;")
    assert run_ranks(lambda: op.load().answer(), world=3, start=False) == [42] * 3
    assert log.read_text().count("-shared") == 1
    compiler.unlink()
    assert op.is_compatible() and op.load().answer() == 42


def test_a_changed_source_is_rebuilt(kernels, folder):
    assert [Answer(folder, f"return {value};").load().answer() for value in (1, 2)] == [1, 2]


def test_a_damaged_cache_is_rebuilt(kernels, folder):
    op = Answer(folder, "return 3;")
    run_ranks(lambda: op.load().answer(), world=1, start=False)
    (library,) = folder.rglob("*.so")
    library.write_bytes(b"")
    assert op.load().answer() == 3


def test_a_library_that_another_host_has_built_meanwhile_is_not_replaced(kernels, folder):
    op = Answer(folder, "return 5;")
    op.load()
    (library,) = folder.rglob("*.so")
    in_use = library.stat().st_ino
    op._compile(library, op._variant(), verbose=False)
    assert library.stat().st_ino == in_use


def test_an_unusable_cache_is_done_without(kernels, folder):
    (folder / "deepspeed").write_text("a file in the way")
    assert Answer(folder, "return 4;").load().answer() == 4


def test_a_failed_build_shows_the_compilers_words(kernels, folder):
    with pytest.raises(BuildError, match="error.*no_such_name"):
        Answer(folder, "return no_such_name;").load()
    assert not list(folder.rglob("*.so"))


def _train_and_collect_warnings():
    native.library.cache_clear()
    warn_once.cache_clear()
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logger.addHandler(handler)
    param = torch.ones(4)
    for _ in range(2):
        DeepSpeedCPUAdam([param], lr=0.25).step(grads={param: torch.ones(4)})
    assert sum_of_squares([param]).item() == pytest.approx(1.0)
    return warnings


def test_without_a_compiler_everything_runs_with_one_warning(folder, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert deepspeed.ops.__compatible_ops__["cpu_adam"] is False
    (warning,), others = run_ranks(_train_and_collect_warnings, start=False)
    assert "no-such-compiler" in warning and not others


def _results():
    torch.manual_seed(0)
    param = torch.randn(1001)
    optimizer = DeepSpeedCPUAdam([param], lr=0.1, weight_decay=0.1)
    for _ in range(3):
        optimizer.step(grads={param: torch.randn(1001).half()})
    lean = [stepped_lean(DeepSpeedCPUAdam, "cpu", *form).tolist() for form in LEAN_FORMS]
    return param.tolist(), sum_of_squares([param]).item(), lean


@pytest.mark.parametrize("isa", builder.instruction_sets())
def test_every_instruction_set_rounds_alike(isa, kernels, monkeypatch):
    names = list(builder.instruction_sets())
    if names.index(isa) > names.index(builder._instruction_set()):
        pytest.skip(f"this CPU lacks {isa}")
    expected = _results()
    monkeypatch.setattr(builder, "_instruction_set", lambda: isa)
    monkeypatch.setattr(native, "library", CPUAdamBuilder().load)
    assert _results() == expected
    for half in (torch.bfloat16, torch.float16):
        check_conversions(half)
        check_smallest_edits(half)


THREADS = """
import os, signal, torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.norm import sum_of_squares

def stepped(threads):
    torch.set_num_threads(threads)
    param = start.clone()
    DeepSpeedCPUAdam([param]).step(grads={param: start.flip(0)})
    return param

signal.alarm(200)
start = torch.randn(10**6)
param = stepped(3)
total = sum_of_squares([param]).item()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(sum_of_squares([param]).item() != total)
assert os.wait()[1] == 0
assert torch.equal(stepped(1), param)
assert sum_of_squares([param]).item() == total
"""


def test_torchs_threads_are_shared_and_a_fork_after_them_does_not_hang(kernels):
    root = Path(deepspeed.__file__).parent.parent
    subprocess.run([sys.executable, "-c", THREADS], cwd=root, env={**os.environ, "OMP_NUM_THREADS": "3"}, check=True)


def _check_git_version_info():
    from deepspeed import _version, git_version_info

    assert git_version_info.version == _version.__version__
    assert {*git_version_info.installed_ops, "async_io"} == deepspeed.ops.__compatible_ops__.keys()
    assert torch.__version__.startswith(git_version_info.torch_info["version"] + ".")
    assert git_version_info.accelerator_name == os.environ["DS_ACCELERATOR"]
    assert OpBuilder.is_rocm_pytorch() is (torch.version.hip is not None)


def test_git_version_info():
    run_ranks(_check_git_version_info, world=1, start=False)  # It may start CUDA.
