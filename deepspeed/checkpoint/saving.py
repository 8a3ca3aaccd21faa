"""`engine.save_checkpoint`. Each step ends in an agreement, so that a failure on one rank raises on all."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from deepspeed._sharding import swap_of
from deepspeed._utils.logging import logger, warn_once
from deepspeed._version import __version__
from deepspeed.checkpoint import UNIVERSAL_CHECKPOINT_INFO, background, merging, snapshot
from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint.claims import new_generation
from deepspeed.checkpoint.commit import Staging
from deepspeed.checkpoint.contents import agree_on_contents
from deepspeed.checkpoint.errors import CheckpointError, Peers, agree, share
from deepspeed.checkpoint.filesystem import appears, checksum, make_folder, names_in, write_bytes
from deepspeed.checkpoint.folder import PathLike, checked_new_tag
from deepspeed.checkpoint.model_files import ModelFiles
from deepspeed.checkpoint.optimizer_state import needed_state
from deepspeed.checkpoint.team import Team
from deepspeed.checkpoint.training_state import TrainingState
from deepspeed.checkpoint.values import encode, pickled


def save_checkpoint(
    training: TrainingState,
    save_dir: PathLike,
    tag: object = None,
    client_state: Mapping[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    background.wait(training.owner)
    training.sharding.before_checkpoint("save_checkpoint()")
    training.sharding.adopt_edits()
    team = Team(training)
    settings = training.config.checkpoint
    tag = f"global_step{training.counters['global_steps']}" if tag is None else tag
    save = _Save(team, _agree_on_place(team, save_dir, tag, settings.tag_validation), save_latest)
    try:
        save.begin(settings.use_node_local_storage)
        save.collect(training, client_state, exclude_frozen_parameters)
        if settings.async_save:
            agree(team.peers, save.model_files.freeze)
            tensors = [save.snapshot.tensors, save.model_files.tensors]
            if background.writer_of(training.owner).start(tensors, save.complete, team.peers):
                return True
    except BaseException:
        save.abandon()
        raise
    save.complete(team.peers)
    return True


def prepare_to_save(training: TrainingState) -> None:
    """Collective. Do ahead what would hold up the first asynchronous save. Frozen weights may never be saved."""
    if not (training.config.checkpoint.async_save and training.updater):
        return
    team = Team(training)
    masters = training.updater.masters.values()
    sharers = 1 if training.config.zero_config.stage else len(team.replicas)
    offload = training.config.zero_config.offload_optimizer
    moments = (
        0 if offload and offload.device == "nvme" else len(needed_state(type(training.updater.optimizer).__name__))
    )
    device = next((master.device for master in masters if not master.is_cpu), torch.device("cpu"))
    sizes = [master.nbytes // sharers for master in masters] * moments
    sizes += [master.nbytes // sharers for master in masters if not swap_of(master)]
    if (
        training.config.checkpoint.model_states
        and training.config.zero_config.stage < 3
        and team.rank == team.replicas[0]
    ):
        sizes += [record.shape.numel() * record.dtype.itemsize for record in training.updater.masters]
    background.writer_of(training.owner).reserve(sizes, device)


def wait_for_save(owner: object) -> None:
    """At the engine's end: wait for its asynchronous save, raise its failure, and free the host copy."""
    background.close(owner)


def _agree_on_place(team: Team, save_dir: PathLike, tag: object, validation: str) -> Staging:
    def propose() -> str:
        if not str(save_dir) or save_dir is None:
            raise ValueError(f"save_dir is {save_dir!r}; give the folder to save into")
        return checked_new_tag(tag)

    tags = list(dict.fromkeys(share(team.peers, propose)))
    if len(tags) > 1:
        message = f"The ranks gave save_checkpoint different tags: {tags}"
        if validation.lower() == "fail":
            raise ValueError(message)
        if validation.lower() == "warn" and team.rank == 0:
            logger.warning(f"{message}. All use the first")
    root = Path(save_dir).absolute()
    generations = share(team.peers, lambda: new_generation(root) if team.rank == 0 else "")
    return Staging(root, tags[0], generations[0])


def _counters(training: TrainingState) -> dict[str, int]:
    counters = dict(training.counters)
    window = training.sharding.window
    if window.is_open or window.fresh_gradients:
        warn_once("Saving in the middle of gradient accumulation: a resumed run starts that window again")
        counters["micro_steps"] -= counters["micro_steps"] % window.size
    return {**counters, "gradient_accumulation_steps": window.size}


class _Save:
    snapshot: snapshot.Snapshot

    def __init__(self, team: Team, staging: Staging, save_latest: bool) -> None:
        self.team = team
        self.staging = staging
        self.save_latest = save_latest
        self.neighbours = list(range(team.peers.size))  # The ranks on this rank's file system. The first leads.
        self.small_files: dict[str, bytes] = {}
        self.model_files = ModelFiles()

    @property
    def leads(self) -> bool:
        return self.team.rank == self.neighbours[0]

    @property
    def node_local(self) -> bool:
        return len(self.neighbours) < self.team.peers.size

    def begin(self, expects_node_local: bool) -> None:
        peers = self.team.peers
        staging = self.staging
        self._lead(peers, lambda: staging.claim.take(staging.tag))
        self._find_neighbours()
        if self.node_local:
            self._lead(peers, lambda: staging.claim.take(staging.tag) if self.team.rank else None)
        if self.node_local and not expects_node_local and self.team.rank == 0:
            warn_once(
                "The ranks are saving into different folders, each of which gets only a part of the checkpoint. Keep "
                "them all. If that is meant, set checkpoint.use_node_local_storage"
            )
        # Another node's manifest may be a save ahead of the first rank's, which is the one that counts.
        self._lead(peers, lambda: staging.clear_leftovers(sweep_tags=self.team.rank == 0))
        staging.in_place = share(peers, lambda: self.leads and staging.choose_folder())[self.neighbours[0]]

    def _find_neighbours(self) -> None:
        """Whoever sees the same claim shares a file system, whatever the hosts are called."""
        peers = self.team.peers
        claim = self.staging.claim.path

        def look() -> bool:
            make_folder(self.staging.root)  # If this node remembers the root as absent, trying to make it ends that.
            return appears(claim / "tag")

        sees = share(peers, look)
        if all(sees):
            return
        self.neighbours = [0 if sees[self.team.rank] else self.team.rank]

        def sign() -> None:
            make_folder(claim)
            write_bytes(claim / f"rank{self.team.rank}", b"")

        agree(peers, sign)
        names = agree(peers, lambda: names_in(claim))
        self.neighbours = sorted(int(name[4:]) for name in names if name.startswith("rank"))

    def collect(self, training: TrainingState, client_state: Mapping[str, Any] | None, exclude_frozen: bool) -> None:
        """Decide what this rank writes. What several ranks hold alike is written once on each file system."""
        team = self.team
        stage = int(training.config.zero_config.stage)
        neighbours = set(self.neighbours)
        near = [rank for rank in team.replicas if rank in neighbours]
        client = b""
        contents = agree_on_contents(training, team, exclude_frozen)
        if training.config.checkpoint.model_states and stage < 3:
            self.model_files.join_stacks(contents.inventory, team.rank == near[0], exclude_frozen)

        def take() -> tuple[Any, Any]:
            nonlocal client
            if not isinstance(client_state, Mapping | None):
                raise TypeError(f"client_state must be a dict, not {type(client_state).__name__}")
            self.snapshot = snapshot.Snapshot(training, contents, near, exclude_frozen)
            self.snapshot.part.remade = contents.remade
            if team.rank == team.replicas[0]:
                self.snapshot.part.patterns = encode((client_state or {}).get(UNIVERSAL_CHECKPOINT_INFO))
            self.header = {
                "writer": __version__,
                "stage": stage,
                "joinable": training.is_tensor_parallel and team.stages == 1,
                "stages": team.stages,
                "counters": _counters(training),
                "loader": training.loader,
                "config": encode(training.client_config),
            }
            # Only stage 3 gives each rank its own client state back. Below it, programs count on the first rank's.
            client = _pickled_state(client_state) if stage == 3 or team.rank == near[0] else b""
            if training.config.checkpoint.model_states:
                self.model_files.gather(
                    training, self.snapshot.inventory, team, near, self.snapshot.excluded, client_state or {}
                )
            return (near[0], self.snapshot.replica_digest()), (near[0], checksum(client) if stage == 3 else None)

        replicas, clients = zip(*share(team.peers, take), strict=True)
        replica = _first_alike(replicas, team)
        if replica == team.rank:
            self.snapshot.include_replica()
        if team.brings_names:
            self.snapshot.part.lenders = [replica]
        client_file = schema.client_file(_first_alike(clients, team), self.staging.generation)
        if _first_alike(clients, team) == team.rank:
            self.small_files[client_file] = client
        self.snapshot.part.ranks.append(schema.Rank(replica=replica, client=client_file))

    def complete(self, peers: Peers) -> None:
        """Write and commit. Nothing here touches the engine, so it can run beside training."""
        staging = self.staging
        order = [rank for ranks in self.team.parts for rank in ranks]
        try:
            written = agree(peers, self._write)
            merging.collect(peers, order, written)
            data = share(peers, lambda: self._manifest(written) if self.team.rank == order[0] else b"")[order[0]]
            record = self._lead(peers, lambda: schema.parse(data, staging.target / schema.MANIFEST))
            # The first rank's manifest decides what is loaded, so all other nodes must be ready before it changes.
            if self.node_local:
                self._lead(peers, lambda: staging.commit(data, record) if self.team.rank else None)
            self._lead(peers, lambda: None if self.team.rank else staging.commit(data, record))
            agree(peers, lambda: staging.publish(self.model_files.names))
            self._lead(peers, lambda: staging.finish(record, self.save_latest))
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        if self.leads:
            self.staging.abandon()

    def _lead(self, peers: Peers, action: Callable[[], Any]) -> Any:
        return agree(peers, lambda: action() if self.leads else None)

    def _write(self) -> merging.Share:
        staging = self.staging
        make_folder(staging.files)  # An object store shows another node no folder that is still empty.
        if self.leads:
            stage = {"optimizer_state_dict": {"zero_stage": self.header["stage"]}}  # For Lightning's converter.
            self.small_files[schema.stage_file(staging.generation)] = pickled(stage)
        name = schema.tensor_file(self.team.rank, staging.generation)
        files = {name: self.snapshot.write(staging.files / name)}
        for name, data in self.small_files.items():
            write_bytes(staging.files / name, data)
            files[name] = schema.File(size=len(data), head=len(data), checksum=checksum(data))
        sizes = self.model_files.write(staging.model_file)
        return merging.Share(parts={self.team.part: self.snapshot.part}, files=files, model_files=sizes)

    def _manifest(self, whole: merging.Share) -> bytes:
        content = {
            **self.header,
            "generation": self.staging.generation,
            "node_local": self.node_local,
            "stage_file": schema.stage_file(self.staging.generation),
            "files": whole.files,
            "model_files": whole.model_files,
            "parts": whole.finished_parts(),
        }
        return schema.serialize(schema.Manifest.model_validate(content))


def _pickled_state(client_state: Mapping[str, Any] | None) -> bytes:
    try:
        return pickled(dict(client_state or {}))
    except Exception as error:
        raise CheckpointError(f"client_state cannot be pickled, so nothing was saved: {error}") from error


def _first_alike(values: tuple[Any, ...], team: Team) -> int:
    return next(rank for rank in team.replicas if values[rank] == values[team.rank])
