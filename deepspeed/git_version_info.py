"""Facts about this installation, under the names that clients read."""

import torch

from deepspeed._version import __version__
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import ALL_OPS


def _major_minor(full: str | None) -> str:
    return ".".join((full or "0.0").split(".")[:2])


def _nccl_version() -> str | None:
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))


version = __version__
git_hash = git_branch = "unknown"
accelerator_name = get_accelerator().device_name()
installed_ops = {name: builder.is_installed() for name, builder in ALL_OPS.items()}

# The kernels do not link against torch, so this describes the torch that is running, not one used in a build.
torch_info = {
    "version": _major_minor(torch.__version__),
    "bf16_support": get_accelerator().is_bf16_supported(),
    "cuda_version": _major_minor(torch.version.cuda),
    "nccl_version": _major_minor(_nccl_version()),
    "hip_version": _major_minor(torch.version.hip),
}
