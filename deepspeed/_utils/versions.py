"""Checks of torch's version."""

import torch
from packaging.version import Version


def required_torch_version(min_version: float | str | None = None, max_version: float | str | None = None) -> bool:
    """Whether torch's version lies between two, both included.

    Args:
        min_version, max_version: Either may be None. Pass "2.10" as a string: the number is 2.1.
    """
    if min_version is None and max_version is None:
        raise ValueError("give min_version, max_version or both")
    installed = Version(Version(torch.__version__).base_version)
    too_old = min_version is not None and installed < Version(str(min_version))
    return not too_old and (max_version is None or installed <= Version(str(max_version)))
