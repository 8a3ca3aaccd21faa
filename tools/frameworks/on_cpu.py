"""Runs a framework's module on a CPU rank: `on_cpu.py FRAMEWORK MODULE ARGUMENT...`.

These are all the patches. Each stands in for hardware, none changes `deepspeed`, and both packages get the same.
"""

import importlib.machinery
import runpy
import sys
from unittest import mock

import torch
import torch.distributed.device_mesh


def _absent(*names: str) -> None:
    """Let packages that need CUDA be imported. The jobs use nothing from them."""
    for name in names:
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))


def _openrlhf() -> None:
    import transformers.modeling_utils  # noqa: F401  # It looks for flash_attn now, and must not find the stand-in.

    _absent("flash_attn", "flash_attn.bert_padding", "flash_attn.utils", "flash_attn.utils.distributed")
    make_mesh = torch.distributed.device_mesh.init_device_mesh
    mock.patch(f"{make_mesh.__module__}.init_device_mesh", lambda _, *a, **k: make_mesh("cpu", *a, **k)).start()
    mock.patch.multiple(
        torch.cuda, set_device=mock.Mock(), synchronize=mock.Mock(), current_device=lambda: "cpu"
    ).start()


def _llama_factory() -> None:
    import transformers.modeling_utils  # noqa: F401  # As above, for torchaudio.

    _absent("torchaudio")


def _axolotl() -> None:
    from transformers import TrainingArguments

    finish = TrainingArguments.__post_init__

    def on_cpu_ranks(arguments: TrainingArguments) -> None:
        """Axolotl does not pass these on, and without them Accelerate counts one process."""
        arguments.use_cpu = True
        arguments.ddp_backend = "gloo"
        finish(arguments)

    mock.patch.object(TrainingArguments, "__post_init__", on_cpu_ranks).start()
    # Below stage 3 it asks for the model on the GPU that has the rank's number.
    mock.patch("transformers.modeling_utils.check_and_set_device_map", return_value=None).start()
    # One of its modules defines kernels as it is imported. No other library may take the stand-in for triton.
    names = ("triton", "triton.language")
    _absent(*names)
    importlib.import_module("axolotl.monkeypatch.trainer.utils")
    for name in names:
        del sys.modules[name]


PATCHES = {"openrlhf": _openrlhf, "llama-factory": _llama_factory, "axolotl": _axolotl}

if __name__ == "__main__":
    framework = sys.argv.pop(1)
    module = sys.argv.pop(1)
    # Upstream refuses fp16 on a processor without instructions for it. torch computes it all the same.
    torch.ops.mkldnn._is_mkldnn_fp16_supported._op = mock.Mock(return_value=True)
    if framework in PATCHES:
        PATCHES[framework]()
    if framework != "openrlhf":
        import deepspeed

        # Accelerate makes this call only if it finds a GPU, and upstream's zero.Init counts one rank without it.
        deepspeed.init_distributed("gloo")
    torch.manual_seed(0)  # Some frameworks make their adapters before they set a seed.
    runpy.run_module(module, run_name="__main__", alter_sys=True)
