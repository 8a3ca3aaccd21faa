"""`engine.save_checkpoint`. Each step ends in an agreement, so that a failure on one rank raises on all."""

import pickle
import secrets
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from deepspeed._utils.logging import logger, warn_once
from deepspeed._version import __version__
from deepspeed.checkpoint import background, snapshot
from deepspeed.checkpoint import manifest as schema
from deepspeed.checkpoint.commit import Staging, last_generation
from deepspeed.checkpoint.errors import CheckpointError, Peers, agree, share
from deepspeed.checkpoint.folder import PathLike, checked_new_tag, names_in
from deepspeed.checkpoint.optimizer_state import needed_state
from deepspeed.checkpoint.stored import checksum
from deepspeed.checkpoint.team import Team
from deepspeed.checkpoint.tensorfile import write_bytes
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
            background.writer_of(training.owner).start(save.snapshot.tensors, save.complete, team.peers)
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
    copies = 1 + len(needed_state(type(training.updater.optimizer).__name__))
    device = next((master.device for master in masters if not master.is_cpu), torch.device("cpu"))
    background.writer_of(training.owner).reserve([master.nbytes // sharers for master in masters] * copies, device)


def wait_for_save(owner: object) -> None:
    """At the engine's end: wait for its asynchronous save, raise its failure, and free the host copy."""
    background.close(owner)


def _agree_on_place(team: Team, save_dir: PathLike, tag: object, validation: str) -> Staging:
    def propose() -> tuple[str, str]:
        if not str(save_dir) or save_dir is None:
            raise ValueError(f"save_dir is {save_dir!r}; give the folder to save into")
        return checked_new_tag(tag), secrets.token_hex(6)

    proposals = share(team.peers, propose)
    tags = list(dict.fromkeys(proposed for proposed, _ in proposals))
    if len(tags) > 1:
        message = f"The ranks gave save_checkpoint different tags: {tags}"
        if validation.lower() == "fail":
            raise ValueError(message)
        if validation.lower() == "warn" and team.rank == 0:
            logger.warning(f"{message}. All use the first")
    return Staging(Path(save_dir).absolute(), *proposals[0])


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
        self.committing = False

    @property
    def leads(self) -> bool:
        return self.team.rank == self.neighbours[0]

    @property
    def node_local(self) -> bool:
        return len(self.neighbours) < self.team.peers.size

    def begin(self, expects_node_local: bool) -> None:
        peers = self.team.peers
        staging = self.staging
        self._lead(peers, staging.create)
        sees = share(peers, staging.files.is_dir)
        if not all(sees):  # Whoever sees the same folder shares a file system, whatever the hosts are called.
            self.neighbours = [0 if sees[self.team.rank] else self.team.rank]
            agree(peers, lambda: None if sees[self.team.rank] else staging.create())
            agree(peers, (staging.path / f"rank{self.team.rank}").touch)
            names = agree(peers, lambda: names_in(staging.path))
            self.neighbours = sorted(int(name[4:]) for name in names if name.startswith("rank"))
            if not self.leads:
                staging.release()
        if self.node_local and not expects_node_local and self.team.rank == 0:
            warn_once(
                "The ranks are saving into different folders, each of which gets only a part of the checkpoint. Keep "
                "them all. If that is meant, set checkpoint.use_node_local_storage"
            )
        # Another node's manifest may be a save ahead of the first rank's, which is the one that counts.
        self._lead(peers, lambda: staging.clear_leftovers(sweep_tags=self.team.rank == 0))
        self.generation = 1 + max(share(peers, self._last_generation))

    def _last_generation(self) -> int:
        if self.staging.target.exists() and not self.staging.target.is_dir():
            raise CheckpointError(f"{self.staging.target} is a file, so it cannot become a checkpoint's folder")
        return last_generation(self.staging.target) if self.leads else 0

    def collect(self, training: TrainingState, client_state: Mapping[str, Any] | None, exclude_frozen: bool) -> None:
        """Decide what this rank writes. What several ranks hold alike is written once on each file system."""
        team = self.team
        stage = int(training.config.zero_config.stage)
        near = [rank for rank in team.replicas if rank in self.neighbours]
        client = b""

        def take() -> tuple[Any, Any]:
            nonlocal client
            if training.updater and training.updater.is_torn:
                raise CheckpointError("An exception left the last update half done, so nothing was saved")
            if not isinstance(client_state, Mapping | None):
                raise TypeError(f"client_state must be a dict, not {type(client_state).__name__}")
            self.snapshot = snapshot.Snapshot(training, near, exclude_frozen)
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
            return (near[0], self.snapshot.replica_digest()), (near[0], checksum(client) if stage == 3 else None)

        replicas, clients = zip(*share(team.peers, take), strict=True)
        distinct = list(dict.fromkeys(replicas[rank] for rank in team.replicas))
        if _first_alike(replicas, team) == team.rank:
            self.snapshot.include_replica()
        client_file = schema.client_file(_first_alike(clients, team), self.generation)
        if _first_alike(clients, team) == team.rank:
            self.small_files[client_file] = client
        self.snapshot.part.ranks.append(schema.Rank(replica=distinct.index(replicas[team.rank]), client=client_file))

    def complete(self, peers: Peers) -> None:
        """Write and commit. Nothing here touches the engine, so it can run beside training."""
        try:
            shares = share(peers, self._write)
            files = self._lead(peers, lambda: self._prepare(shares))
            self.committing = True
            # The first rank's manifest decides what is loaded, so all other nodes must be ready before it changes.
            if self.node_local:
                self._lead(peers, lambda: self.staging.commit() if self.team.rank else None)
            self._lead(peers, lambda: None if self.team.rank else self.staging.commit())
            self._lead(peers, lambda: self.staging.finish(keep=files))
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        if self.leads and not self.committing:
            self.staging.discard()
        self.staging.release()

    def _lead(self, peers: Peers, action: Callable[[], Any]) -> Any:
        return agree(peers, lambda: action() if self.leads else None)

    def _write(self) -> bytes:
        """Returns this rank's share of the manifest. All ranks receive it, so it is packed for the few that read it."""
        name = schema.tensor_file(self.team.rank, self.generation)
        files = {name: self.snapshot.write(self.staging.files / name)}
        files |= {name: self._write_small(name, data) for name, data in self.small_files.items()}
        part = self.snapshot.part if self.team.brings_names else snapshot.only_pieces(self.snapshot.part)
        return zlib.compress(pickle.dumps((part, files)), level=1)

    def _write_small(self, name: str, data: bytes) -> schema.File:
        write_bytes(self.staging.files / name, data)
        return schema.File(size=len(data), head=len(data), checksum=checksum(data))

    def _prepare(self, packed: list[bytes]) -> list[str]:
        shares = [pickle.loads(zlib.decompress(each)) for each in packed]
        files = {name: record for _, more in shares for name, record in more.items()}
        stage_file = schema.stage_file(self.generation)
        stage = pickled({"optimizer_state_dict": {"zero_stage": self.header["stage"]}})  # For Lightning's converter.
        files[stage_file] = self._write_small(stage_file, stage)
        parts = [snapshot.merge(shares[first][0], (shares[r][0] for r in rest)) for first, *rest in self.team.parts]
        manifest = schema.Manifest.model_validate(
            {**self.header, "node_local": self.node_local, "stage_file": stage_file, "files": files, "parts": parts}
        )
        self.staging.prepare(schema.serialize(manifest), self.save_latest)
        return list(files)


def _pickled_state(client_state: Mapping[str, Any] | None) -> bytes:
    try:
        return pickled(dict(client_state or {}))
    except Exception as error:
        raise CheckpointError(f"client_state cannot be pickled, so nothing was saved: {error}") from error


def _first_alike(values: tuple[Any, ...], team: Team) -> int:
    return next(rank for rank in team.replicas if values[rank] == values[team.rank])
