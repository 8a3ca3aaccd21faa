"""What the runner tells every node."""

import base64
import dataclasses
import json
import zlib

JOB_VARIABLE = "DS_LAUNCHER_JOB"


@dataclasses.dataclass(frozen=True)
class Node:
    host: str
    slots: list[int]
    # True if the user chose the slots by number: they are then GPU ids, not places among the visible GPUs.
    named: bool = False


@dataclasses.dataclass(frozen=True)
class Job:
    nodes: list[Node]
    master_addr: str
    master_port: int
    program: list[str]  # The part of a rank's command that comes before --local_rank.
    arguments: list[str]
    pass_local_rank: bool
    exports: dict[str, str]
    folder: str
    bind_cores: bool
    core_list: list[int] | None
    log_prefix: str | None
    log_level: str

    @property
    def world_size(self) -> int:
        return sum(len(node.slots) for node in self.nodes)

    def ranks_of(self, node_rank: int) -> range:
        first = sum(len(node.slots) for node in self.nodes[:node_rank])
        return range(first, first + len(self.nodes[node_rank].slots))

    def encode(self) -> str:
        """One word in which no shell, pdsh or MPI finds anything to interpret."""
        return base64.urlsafe_b64encode(zlib.compress(json.dumps(dataclasses.asdict(self)).encode())).decode()

    @classmethod
    def decode(cls, word: str) -> "Job":
        fields = json.loads(zlib.decompress(base64.urlsafe_b64decode(word)))
        return cls(**{**fields, "nodes": [Node(**node) for node in fields["nodes"]]})
