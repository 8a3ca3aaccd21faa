"""Upstream's path for names of `deepspeed._utils.init_on_device`."""

from deepspeed._utils.init_on_device import OnDevice

__all__ = ["OnDevice"]
