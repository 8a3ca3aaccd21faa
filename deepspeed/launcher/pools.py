"""The hostfile and the filters as plain dicts, for programs that plan a launch of their own."""

import base64
import collections
import json
import os
from collections.abc import Mapping, Sequence

from deepspeed._utils.logging import logger

from .errors import LaunchError
from .files import read_hostfile
from .job import Node
from .resources import _filter, _parse_filter

Slots = dict[str, list[int]]


def fetch_hostfile(hostfile_path: str) -> dict[str, int] | None:
    """The number of slots of each host, or None if there is no such file. A bad file raises ValueError."""
    if not os.path.isfile(hostfile_path):
        logger.warning(f"there is no hostfile at {hostfile_path}")
        return None
    try:
        return collections.OrderedDict(read_hostfile(hostfile_path))
    except LaunchError as error:
        raise ValueError(str(error)) from None


def parse_resource_filter(
    host_info: Mapping[str, Sequence[int]], include_str: str = "", exclude_str: str = ""
) -> Slots:
    """The slots of each host that `--include` or `--exclude` leaves. A bad filter raises ValueError."""
    if include_str and exclude_str:
        raise ValueError("--include and --exclude cannot be used together")
    nodes = [Node(host, list(slots)) for host, slots in host_info.items()]
    flag = "--include" if include_str else "--exclude"
    if spec := include_str or exclude_str:
        try:
            nodes = _filter(nodes, flag, _parse_filter(flag, spec))
        except LaunchError as error:
            raise ValueError(str(error)) from None
    return collections.OrderedDict((node.host, sorted(node.slots)) for node in nodes)


def parse_inclusion_exclusion(resource_pool: Mapping[str, int], inclusion: str, exclusion: str) -> Slots:
    """`parse_resource_filter`, for the result of `fetch_hostfile`."""
    return parse_resource_filter({host: range(count) for host, count in resource_pool.items()}, inclusion, exclusion)


def encode_world_info(world_info: Mapping[str, Sequence[int]]) -> str:
    """The slots of each host, as the `--world_info` of `deepspeed.launcher.launch`."""
    return base64.urlsafe_b64encode(json.dumps(world_info).encode()).decode()
