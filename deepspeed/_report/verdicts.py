"""What the first rank of `ds_report --cluster` concludes. An *outcome* is a result of `probes.attempt`."""

import collections
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .problems import Findings, Problem

Outcome = dict[str, Any]
_MOST_NAMES = 8
_SLOW = 0.5  # A link is slow below this share of the median.
_NETWORK = (
    "set NCCL_SOCKET_IFNAME (for CPU ranks, GLOO_SOCKET_IFNAME) on every node to an interface over which the nodes "
    "reach each other, and let the firewall pass TCP between them on all ports"
)


class Node(NamedTuple):
    """A machine of the job. The first of its `ranks` speaks for it."""

    name: str
    ranks: list[int]


def listed(names: Iterable[object]) -> str:
    """Each name once, and only the first few of many."""
    distinct = list(dict.fromkeys(map(str, names)))
    rest = f" and {len(distinct) - _MOST_NAMES} more" if len(distinct) > _MOST_NAMES else ""
    return ", ".join(distinct[:_MOST_NAMES]) + rest


def find_nodes(identities: Sequence[Sequence[str] | None]) -> list[Node]:
    """Sort the ranks that have answered by their `probes.identity`."""
    ranks = collections.defaultdict(list)
    for rank, identity in enumerate(identities):
        if identity:
            ranks[tuple(identity)].append(rank)
    uses = collections.Counter(host for host, _ in ranks)
    return [
        Node(host if uses[host] == 1 else f"{host} (node {number})", each) for (host, number), each in ranks.items()
    ]


def attendance(nodes: Sequence[Node], size: int, master: str) -> Findings:
    """Whether all `size` ranks have reached the store at `master`."""
    yield "ranks", f"{size}, with the first at {master}"
    yield "nodes", listed(f"{node.name} x {len(node.ranks)}" for node in nodes)
    if absent := sorted(set(range(size)).difference(*(node.ranks for node in nodes))):
        what = f"rank(s) {listed(absent)} never reached {master}"
        yield Problem(what, "see their own output. If they are only slow to start, raise --timeout")


def errors(nodes: Sequence[Node], outcomes: Sequence[Outcome], doing: str, remedy: str) -> Findings:
    """One problem for each distinct error, with the nodes that had it."""
    names = collections.defaultdict(list)
    for node in nodes:
        for rank in node.ranks:
            if error := outcomes[rank].get("error"):
                names[error].append(node.name)
    for error, where in list(names.items())[:_MOST_NAMES]:
        yield Problem(f"{listed(where)} cannot {doing}: {error}", remedy)


def installations(nodes: Sequence[Node], outcomes: Sequence[Outcome]) -> Findings:
    """Compare the results of `probes.describe`. What most nodes have counts as right, or the first's in a tie."""
    yield from errors(nodes, outcomes, "be examined", "run ds_report there")
    facts = [(node.name, outcomes[rank].get("value")) for node in nodes for rank in node.ranks]
    versions = {name: fact["versions"] for name, fact in facts if fact}
    for part in dict.fromkeys(part for each in versions.values() for part in each):
        names = collections.defaultdict(list)
        for name, each in versions.items():
            names[each.get(part, "none")].append(name)
        usual = max(names, key=lambda version: len(names[version]))
        yield part, usual
        for version, where in names.items():
            if version != usual:
                what = f"{part} is {version} on {listed(where)}, but {usual} on {listed(names[usual])}"
                yield Problem(what, "give all nodes the same; --venv_script activates an environment on each")
    problems = collections.defaultdict(list)
    for name, fact in facts:
        for what, remedy in fact["problems"] if fact else []:
            problems[what, remedy].append(name)
    for (what, remedy), where in problems.items():
        yield Problem(f"on {listed(where)}, {what}", remedy)


def reachability(nodes: Sequence[Node], ports: Sequence[Outcome], tries: Sequence[Sequence[Any]]) -> Findings:
    """`ports` are the outcomes of `probes.listen`. `tries` has each rank's pairs of a node and an outcome."""
    yield from errors(nodes, ports, "open a port", _NETWORK)
    for number, node in enumerate(nodes):
        if not (port := ports[node.ranks[0]].get("value")):
            continue
        if number < _MOST_NAMES:
            yield node.name, port[0]
        failures = {
            other.name: outcome["error"]
            for other in nodes
            for target, outcome in tries[other.ranks[0]]
            if target == number and "error" in outcome
        }
        if failures:
            where = f"{node.name} cannot be reached at {port[0]} port {port[1]}"
            yield Problem(f"{where} from {listed(failures)}: {listed(failures.values())}", _NETWORK)


def neighbours(count: int) -> list[list[list[int]]]:
    """The links of a ring of nodes, in rounds in which no node has two. A single node is tried by itself."""
    if count <= 2:
        return [[list(range(count))]]
    links = [[number, (number + 1) % count] for number in range(count)]
    if count % 2:
        return [links[:-1:2], links[1::2], links[-1:]]
    return [links[::2], links[1::2]]


def bandwidth(links: dict[tuple[str, ...], list[Outcome]]) -> Findings:
    """`links` has the outcomes of `probes.time_all_reduce` for the ranks of each pair of nodes."""
    speeds = {}
    faults = {}
    for link, outcomes in links.items():
        if failures := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            faults[link] = f"failed: {failures[0]}"
        else:
            speeds[link] = min(outcome["value"] for outcome in outcomes)
    for link in sorted(speeds, key=speeds.__getitem__)[:_MOST_NAMES]:
        yield " + ".join(link), f"{speeds[link] / 1e9:.2f} GB/s"
    # Of two middle speeds the higher counts, since one bad node slows two links.
    usual = statistics.median_high(speeds.values()) if speeds else 0.0
    if len(speeds) == 3:  # In a ring of three, those are most of the links.
        usual = max(speeds.values())
    for link, speed in speeds.items():
        if speed < _SLOW * usual:
            faults[link] = f"ran at {speed / 1e9:.2f} GB/s, where others reach {usual / 1e9:.2f}"
    # A node that does well with its other neighbour is not the cause.
    sound = {name for link in links if link not in faults for name in link}
    for link, fault in list(faults.items())[:_MOST_NAMES]:
        suspects = [name for name in link if name not in sound] or link
        remedy = (
            f"check the network card, cable and GPUs of {' and '.join(suspects)}, or use --exclude. "
            "NCCL_DEBUG=INFO shows which network NCCL chose, and NCCL_SOCKET_IFNAME and NCCL_IB_HCA change it"
        )
        yield Problem(f"the all-reduce of {' and '.join(link)} {fault}", remedy)


def storage(nodes: Sequence[Node], folder: str, writes: Sequence[Outcome], sights: Sequence[Outcome]) -> Findings:
    """`writes` and `sights` are the outcomes of `probes.write_mark` and of `probes.sees_mark` for the first node."""
    yield from errors(nodes, writes, f"write to {folder}", "mount it there, or correct its permissions or quota")
    written = [node for node in nodes if "error" not in writes[node.ranks[0]]]
    if written:
        yield folder, f"{min(writes[node.ranks[0]]['value'] for node in written) / 2**30:,.1f} GiB free"
    apart = [node.name for node in written if not sights[node.ranks[0]].get("value")]
    if apart and nodes[0] in written:
        remedy = (
            "save to a file system that all nodes mount. Otherwise each node keeps only its own ranks' files, and the "
            "job can resume only on the same nodes"
        )
        yield Problem(f"{folder} on {listed(apart)} does not show what {nodes[0].name} has written there", remedy)
