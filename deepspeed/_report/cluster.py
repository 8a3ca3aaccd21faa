"""`ds_report --cluster`: tries on every rank what a job will need, from the simplest thing to a saved checkpoint.

The ranks run probes, and only the first judges and prints. A check that needs what an earlier one found broken is
left out, so that the report shows the cause and not its consequences.
"""

import contextlib
import os
import secrets
import shutil
import socket
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from deepspeed._comm.discovery import discover_rank
from deepspeed._comm.endpoint import CONNECT_SECONDS
from deepspeed._comm.startup import allow_descriptors
from deepspeed._utils.logging import set_log_level_from_string

from . import probes, verdicts
from .meeting import Meeting
from .problems import Findings, Problem, print_problems, print_section
from .verdicts import Node, Outcome

_DEFAULT_PORT = 29500
_START = "run it as the job will run, as in `deepspeed --hostfile hosts ds_report --cluster`"


def check_cluster(folder: str, seconds: float, own_problems: Callable[[], Iterable[Problem]]) -> int:
    """Call this on every rank. Returns the exit status, which is 1 on a rank that has printed a problem.

    folder: where the job will save.
    seconds: the limit on each probe.
    own_problems: the checks of one machine.
    """
    set_log_level_from_string("error")
    joined = _join(seconds)
    if isinstance(joined, Problem):
        print_problems([joined])
        return 1
    report = _Report(joined)
    report.run(os.path.abspath(folder), own_problems)
    if joined.rank == 0:
        print_problems(report.problems)
    joined.close()
    return int(bool(report.problems))


def _join(seconds: float) -> Meeting | Problem:
    try:
        discover_rank(_DEFAULT_PORT)
    except RuntimeError as error:
        return Problem(str(error), _START)
    if unset := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR") if name not in os.environ]:
        return Problem(f"--cluster needs a launcher, and {unset[0]} is not set", _START)
    os.environ.setdefault("MASTER_PORT", str(_DEFAULT_PORT))
    allow_descriptors(2 * int(os.environ["WORLD_SIZE"]))  # A rank has up to three connections to the store here.
    try:
        return Meeting(seconds)
    except (OSError, dist.DistError) as error:
        return Problem(
            f"rank {os.environ['RANK']} on {socket.gethostname()} cannot reach the first rank at {_master()}: {error}",
            "give --master_addr an address of the first node that all nodes reach, and open that port in its firewall",
        )


def _master() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


class _Report:
    """One rank's part. Lists of outcomes, and `problems`, are empty on all ranks but the first."""

    def __init__(self, meeting: Meeting) -> None:
        self.problems: list[Problem] = []
        self._meeting = meeting
        self._nodes = [
            Node(*node) for node in meeting.announce(verdicts.find_nodes(meeting.collect(probes.identity())))
        ]
        # A rank that came too late belongs to no node, and the checks end before that matters.
        self._number = next((index for index, node in enumerate(self._nodes) if meeting.rank in node.ranks), 0)
        self._speaks = meeting.rank == self._nodes[self._number].ranks[0]

    def run(self, folder: str, own_problems: Callable[[], Iterable[Problem]]) -> None:
        if not self._judge("Job", verdicts.attendance(self._nodes, self._meeting.size, _master())):
            return
        facts = self._collect(self._attempt(probes.describe, own_problems))
        self._judge("Versions and limits", verdicts.installations(self._nodes, facts))
        # Ranks on different backends would only wait for each other.
        devices = {fact["value"]["versions"]["accelerator"] if "value" in fact else None for fact in facts}
        alike = self._meeting.announce(len(devices) == 1 and None not in devices)
        connected = self._check_addresses() and alike and self._check_links()
        scratch = os.path.join(folder, self._meeting.announce(f"ds_report-{secrets.token_hex(4)}"))
        try:
            if self._check_folder(scratch) and connected:
                self._check_training(scratch)
        finally:
            self._attempt(shutil.rmtree, scratch, True, on_each_rank=False)

    def _attempt(self, probe: Callable[..., Any], *arguments: Any, on_each_rank: bool = True) -> Outcome:
        if on_each_rank or self._speaks:
            return probes.attempt(self._meeting.seconds, probe, *arguments)
        return {}

    def _collect(self, outcome: Outcome) -> list[Outcome]:
        silent = {"error": "a rank has stopped answering"}
        return [silent if each is None else each for each in self._meeting.collect(outcome)]

    def _judge(self, title: str, findings: Findings) -> bool:
        """Whether the check has passed. `findings` is a generator, and only the first rank runs it."""
        problems = print_section(title, findings) if self._meeting.rank == 0 else []
        self.problems += problems
        return self._meeting.announce(not problems)

    def _check_addresses(self) -> bool:
        count = len(self._nodes)
        seconds = min(CONNECT_SECONDS, self._meeting.seconds / 3)
        with contextlib.ExitStack() as kept:
            ports = self._collect(self._attempt(probes.listen, kept, on_each_rank=False))
            known = self._meeting.announce(ports and [ports[node.ranks[0]].get("value") for node in self._nodes])
            tries = []
            for other in {(self._number - 1) % count, (self._number + 1) % count}:
                if self._speaks and known[other]:
                    tries.append((other, self._attempt(probes.connect, *known[other], seconds)))
            all_tries = [each or [] for each in self._meeting.collect(tries)]
            return self._judge("Addresses", verdicts.reachability(self._nodes, ports, all_tries))

    def _check_links(self) -> bool:
        if self._meeting.size == 1:
            return True
        results = {}
        for links in verdicts.neighbours(len(self._nodes)):
            members = {tuple(link): [rank for number in link for rank in self._nodes[number].ranks] for link in links}
            outcome = {}
            for link, ranks in members.items():
                if self._number in link:
                    store = dist.PrefixStore(f"link {link}", self._meeting.open_store())
                    outcome = self._attempt(probes.time_all_reduce, store, ranks.index(self._meeting.rank), len(ranks))
            if outcomes := self._collect(outcome):
                for link, ranks in members.items():
                    results[tuple(self._nodes[number].name for number in link)] = [outcomes[rank] for rank in ranks]
            self._meeting.announce(None)  # Each round has the network to itself.
        self._judge("All-reduce between neighbours (bus bandwidth, slowest first)", verdicts.bandwidth(results))
        return self._meeting.announce(all("value" in outcome for each in results.values() for outcome in each))

    def _check_folder(self, scratch: str) -> bool:
        write = self._attempt(probes.write_mark, scratch, self._number, on_each_rank=False)
        writes = self._collect(write)
        sight = {}
        if self._meeting.announce(writes and "value" in writes[0]) and "value" in write:
            sight = self._attempt(probes.sees_mark, scratch, 0, self._meeting.seconds / 2)
        findings = verdicts.storage(self._nodes, os.path.dirname(scratch), writes, self._collect(sight))
        return self._judge("Output folder", findings)

    def _check_training(self, scratch: str) -> None:
        outcomes = self._collect(self._attempt(probes.train_and_save, scratch, self._meeting.seconds))

        def findings() -> Findings:
            remedy = "a real job would fail in the same way, so follow that message"
            yield from verdicts.errors(self._nodes, outcomes, "train, save and load", remedy)
            if all("value" in outcome for outcome in outcomes):
                yield "stage 3", f"trained, saved in {outcomes[0]['value']:.2f} s, and loaded"

        self._judge("A small job on all ranks", findings())
