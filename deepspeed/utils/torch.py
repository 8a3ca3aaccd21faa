"""Upstream's path for names of `deepspeed._utils.versions`."""

from deepspeed._utils.versions import required_torch_version

__all__ = ["required_torch_version"]
