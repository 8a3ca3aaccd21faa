"""What is planned for: the machines, and the way that the program trains on them."""

from dataclasses import dataclass

from deepspeed._planning.estimates import Form

# These rates are those that are sustained, in bytes a second and in seconds, and so are below a data sheet's.
GPU_MEMORY_RATE = 2.5e12
HOST_LINK_RATE = 25e9  # Between one GPU and its host, each way.
HOST_MEMORY_RATE = 100e9  # Of a node.
DISK_RATE = 5e9  # Of a node.
_GPU_LINK_LATENCY = 20e-6
_NETWORK_LATENCY = 100e-6
_NETWORK_SHARE = 0.88  # What a collective gets of a card's nominal rate.


@dataclass(frozen=True)
class Cluster:
    """Nodes that are all alike. The default rates are those of H100s with NVLink, on 100 Gb Ethernet."""

    gpus_per_node: int = 1
    nodes: int = 1
    gpu_memory: int | None = None  # In bytes. If it is known, blocks that are too large for it are gathered in parts.
    flops: float = 650e12  # Of one GPU, in matrix products of 16 bits.
    gpu_link: float = 320e9  # The bytes a second that one GPU sends to others of its node.
    network: float = 100e9 / 8  # The bytes a second of all of a node's cards.

    @property
    def gpus(self) -> int:
        """Those of all nodes."""
        return self.gpus_per_node * self.nodes

    def send(self, nbytes: float, ranks: int, near: int) -> tuple[str, float]:
        """The link and the seconds for gathering or scattering a buffer among `ranks`, of which a node has `near`."""
        sent = nbytes * (ranks - 1) / ranks
        if near >= ranks:
            return "gpu", _GPU_LINK_LATENCY + sent / self.gpu_link if sent else 0.0
        # A node's other groups use the cards at the same time. The ring passes through the node's own links too.
        rate = min(_NETWORK_SHARE * self.network * near / self.gpus_per_node, self.gpu_link)
        return "network", _NETWORK_LATENCY + sent / rate


@dataclass(frozen=True)
class Job:
    """All but ZeRO's stage and offload. `tensor`, `sequence` and `expert` are the sizes of those axes of the mesh."""

    cluster: Cluster = Cluster()
    micro_batch: int = 1
    seq_len: int = 2048
    accumulation: int = 1
    precision: str = "bf16"
    checkpointing: bool = False
    offloads_activations: bool = False
    form: Form = Form()
    tensor: int = 1
    sequence: int = 1
    expert: int = 1

    @property
    def replicas(self) -> int:
        """The ranks that have the same layers, among which ZeRO works."""
        return self.cluster.gpus // self.tensor

    @property
    def tokens(self) -> int:
        """Those of one update, on all ranks."""
        return self.replicas // self.sequence * self.micro_batch * self.accumulation * self.seq_len
