"""Upstream's path for `deepspeed._comm.groups`."""

from deepspeed._comm.groups import __getattr__ as __getattr__
from deepspeed._comm.groups import mpu
from deepspeed._paths import alias

__all__ = ["mpu"]

alias(__name__, "deepspeed._comm.groups")
