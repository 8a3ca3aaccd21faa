"""Chooses the address at which the other ranks can reach this one, with no setting of its own.

In order: the interface that the user has named for NCCL or gloo, the one that leads to torch's store, and the one that
NCCL would choose. The host's name is never resolved, since Debian and Ubuntu map it to 127.0.1.1.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from deepspeed._utils.torch_internals import default_store

# This address means the store's host, under whichever name each rank knows that.
STORE_HOST = ""
SETTINGS = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
# With neither a setting nor a store on the network, these are tried in turn. They are in NCCL's notation.
_FALLBACKS = ("ib", "^docker,lo,virbr", "lo")


def own_address() -> str:
    if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == dist.get_world_size():
        return "127.0.0.1"
    for setting in SETTINGS:
        if address := interface_address(os.environ.get(setting, "")):
            return address
    if host := store_host():
        family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # This sends nothing. It only makes the kernel choose a route.
            address = probe.getsockname()[0]
        return STORE_HOST if ipaddress.ip_address(address).is_loopback else address
    return next(filter(None, map(interface_address, _FALLBACKS)))


def interface_address(names: str) -> str | None:
    """The address of the first live interface that `names` selects.

    `names` is a list of prefixes with commas between. A leading `^` excludes them, and `=` makes them whole names.
    """
    excludes = names.startswith("^")
    names = names.removeprefix("^")
    exact = names.startswith("=")
    wanted = [name.split(":")[0] for name in names.removeprefix("=").split(",") if name]
    if not wanted:
        return None
    states = psutil.net_if_stats()
    found = []
    for interface, entries in psutil.net_if_addrs().items():
        matches = interface in wanted if exact else interface.startswith(tuple(wanted))
        if matches != excludes and interface in states and states[interface].isup:
            found += [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
    # A link-local IPv6 address names its interface after a `%`, and means nothing on another host.
    usable = [ipaddress.ip_address(address) for address in found if "%" not in address]
    usable.sort(key=lambda address: (address.is_loopback, address.version))
    return str(usable[0]) if usable else None


def store_host() -> str | None:
    """The name under which this rank reaches torch's store, if that is on the network."""
    store = default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None
