"""Chooses the address at which the other ranks can reach this one, with no setting of its own.

In order: the interface that the user has named for NCCL or gloo, the one that leads to torch's store, and the one that
NCCL would choose. The host's name is no guide, since Debian and Ubuntu map it to 127.0.1.1.
"""

import contextlib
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
    """The address at which this rank's end of the host channel listens."""
    return choose_address(store_host(), dist.get_world_size())


def choose_address(master: str | None, world_size: int) -> str:
    """As `own_address`, before there is a process group. `master` is the store's host, if that is on the network."""
    if _is_one_node(world_size):
        return "127.0.0.1"
    for setting in SETTINGS:
        if address := interface_address(os.environ.get(setting, "")):
            return address
    if master:
        return _route_to(master)
    return _likeliest_address()


def _is_one_node(world_size: int) -> bool:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == world_size


def _likeliest_address() -> str:
    return next(filter(None, map(interface_address, _FALLBACKS)))


def _route_to(host: str) -> str:
    """The address from which this machine reaches `host`, or STORE_HOST if it is that host.

    There, the name may stand for any of the machine's addresses, and only the others know which one they can reach.
    """
    failure = OSError(f"{host} has no address")
    for family, _, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # This sends nothing. It only makes the kernel choose a route.
                address = probe.getsockname()[0]
        except OSError as error:  # A name may have an IPv6 address where there is no route for that.
            failure = error
        else:
            return STORE_HOST if address == target[0] or ipaddress.ip_address(address).is_loopback else address
    raise failure


def interface_for_gloo(master: str, world_size: int) -> str | None:
    """A value for GLOO_SOCKET_IFNAME, where gloo by itself would listen at an address that no other node reaches."""
    if _is_one_node(world_size) or master in ("localhost", "127.0.0.1", "::1"):
        return None
    with contextlib.suppress(OSError):  # For a name with no address, gloo takes loopback too.
        if not ipaddress.ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback:
            return None
    try:
        address = choose_address(master, world_size) or _master_or_likeliest(master)
    except OSError:  # The master's name may not exist yet, for which torch's store waits.
        address = _likeliest_address()
    cards = psutil.net_if_addrs()
    return next((name for name, entries in cards.items() if any(each.address == address for each in entries)), None)


def _master_or_likeliest(master: str) -> str:
    address = str(socket.getaddrinfo(master, None)[0][4][0])
    return _likeliest_address() if ipaddress.ip_address(address).is_loopback else address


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
