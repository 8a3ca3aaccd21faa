"""Opens a checkpoint that upstream saved, at any stage, or converted to its universal layout."""

import functools
import re
from pathlib import Path
from typing import Any

from deepspeed.checkpoint.errors import CheckpointError, missing
from deepspeed.checkpoint.filesystem import names_in
from deepspeed.checkpoint.manifest import DATA_FILE, MANIFEST
from deepspeed.checkpoint.state import COUNTERS, Reader, SavedOptimizer, SavedParameter, SavedState
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.torchfile import Opaque, TorchFile
from deepspeed.checkpoint.upstream import layouts
from deepspeed.checkpoint.upstream.names import ENGINE_KEYS, MASTER, UNIVERSAL_FOLDER, model_file, optimizer_file
from deepspeed.checkpoint.values import decode, encode

_UNSUPPORTED = {
    r"layer_\d+_expert_.*|expp_rank_.*": "mixture-of-experts layers",
    r"layer_\d+.*model_states\.pt": "a pipeline",
    "offloaded_tensors": "NVMe offload",
}


def open_upstream(folder: Path, reader: Reader) -> SavedState:
    try:
        return _Upstream(folder, reader).open()
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{folder} is not laid out as upstream's checkpoints are: {error!r}") from error


class _Upstream:
    def __init__(self, folder: Path, reader: Reader) -> None:
        self.folder = folder
        self.reader = reader
        self.names = names_in(folder)
        self.files: dict[Path, TorchFile] = {}
        for pattern, feature in _UNSUPPORTED.items():
            if any(re.fullmatch(pattern, name) for name in self.names):
                raise CheckpointError(f"Upstream saved {folder} with {feature}, whose layout is not supported")
        self.universal = (folder / UNIVERSAL_FOLDER).is_dir()
        self.sharded = model_file(0) not in self.names and any(re.match(r"zero_pp.*_model_", n) for n in self.names)
        first = self._file(folder / model_file(0, 0 if self.sharded else None)).content
        # A model file of ours that was copied out by itself has the weights. Otherwise it is no substitute.
        if "+indep" in str(first.get("ds_version")) and (self.sharded or any(map(DATA_FILE.fullmatch, self.names))):
            raise missing(folder / MANIFEST)
        self.world = first["dp_world_size"]
        self.parts = 1 if self.universal else first.get("mp_world_size", 1)
        self.part = reader.part % self.parts
        self.first = self._model_file(0)
        self.own = self._model_file(reader.saved_rank(self.world))

    def open(self) -> SavedState:
        content = self.first.content
        config = decode(encode(_without_objects(content.get("ds_config"))))
        trained = self._trained()
        module = self.own.content["module"]
        tensors = {key: value for key, value in module.items() if isinstance(value, StoredTensor)}
        buffers = {key: tensors.pop(key) for key in list(tensors) if self._is_buffer(key)}
        aliases = content.get("shared_params") or _same_storage(tensors)
        parameters = self._parameters(tensors, aliases, trained)
        aliases = {alias: name for alias, name in aliases.items() if name in parameters}
        extra = [key for key, value in module.items() if not isinstance(value, StoredTensor)]
        masters = trained.masters if trained else {}
        return SavedState(
            path=self.own.path,
            format="upstream universal" if self.universal else "upstream",
            writer=str(content.get("ds_version")),
            stage=self._stage(config),
            world=self.world,
            parts=self.parts,
            counters={name: content[name] for name in COUNTERS if isinstance(content.get(name), int)},
            config=config,
            keys=[key for key in module if any(key in kind for kind in (parameters, aliases, buffers, extra))],
            parameters=parameters,
            aliases=aliases,
            unlisted={name: SavedParameter(t, t.dtype, True) for name, t in masters.items() if name not in module},
            buffers=buffers,
            extra={key: functools.partial(self.own.value, "module", key) for key in extra},
            optimizer=lambda: self._optimizer(trained),
            scheduler=lambda: self.own.value("lr_scheduler"),
            client_state=lambda: {key: self.own.value(key) for key in self.own.content if key not in ENGINE_KEYS},
            verify_files=self._verify_files,
        )

    def _file(self, path: Path) -> TorchFile:
        if path not in self.files:
            self.files[path] = TorchFile(path, self.reader.allow_pickle)
        return self.files[path]

    def _model_file(self, rank: int) -> TorchFile:
        return self._file(self.folder / model_file(self.part, rank if self.sharded else None))

    def _optimizer_files(self) -> list[TorchFile]:
        bf16 = any(name.startswith("bf16_") for name in self.names)
        return [self._file(self.folder / optimizer_file(self.part, rank, bf16)) for rank in range(self.world)]

    def _verify_files(self, rank: int, world: int) -> None:
        shared = sorted(path for path in self.files if not path.name.endswith("model_states.pt"))
        for path in sorted({*shared[rank::world], *(self.files.keys() - shared)}):
            self.files[path].verify()

    def _stage(self, config: Any) -> int:
        if self.sharded:
            return 3
        if not self.first.content.get("param_shapes"):
            return 0
        section = config.get("zero_optimization") if isinstance(config, dict) else None
        return 2 if isinstance(section, dict) and section.get("stage") == 2 else 1

    def _is_buffer(self, key: str) -> bool:
        return key in self.first.content.get("buffer_names", ()) or key.endswith("_extra_state")

    def _trained(self) -> layouts.Trained | None:
        shapes = self.first.content.get("param_shapes")
        if self.universal:
            return layouts.from_universal(self.folder / UNIVERSAL_FOLDER, shapes, self.world, self._file)
        has_optimizer_files = any(name.endswith("optim_states.pt") for name in self.names)
        if not (self.sharded or self.reader.groups or has_optimizer_files):
            return None  # Below stage 3 the model file has all the weights, and people delete the rest to save room.
        if shapes:
            read_layout = layouts.from_pieces if self.sharded else layouts.from_slices
            return read_layout(self._optimizer_files(), shapes)
        if self.first.content.get("optimizer") and self.reader.groups is not None:
            return layouts.from_positions(self.first, self.reader.groups)
        return None

    def _optimizer(self, trained: layouts.Trained | None) -> SavedOptimizer | None:
        if trained is None:
            return None
        groups = []
        for index, options in enumerate(trained.options()):
            names = [name for name, group in trained.group_of.items() if group == index]
            groups.append((names, {key: value for key, value in options.items() if key != "params"}))
        return SavedOptimizer(None, groups, trained.state, {}, trained.scaler)

    def _parameters(
        self, tensors: dict[str, StoredTensor], aliases: dict[str, str], trained: layouts.Trained | None
    ) -> dict[str, SavedParameter]:
        frozen_shapes = self.first.content.get("frozen_param_shapes") or {}
        parameters = {}
        for name, tensor in tensors.items():
            if trained and name in trained.masters:
                parameters[name] = SavedParameter(trained.masters[name], tensor.dtype, True)
            elif name in aliases:
                continue
            elif name in frozen_shapes and (self.sharded or not tensor.numel):
                parameters[name] = SavedParameter(self._frozen(name, frozen_shapes[name]), tensor.dtype, False)
            elif not self.sharded:  # At stage 3 the entry is only a placeholder, and upstream saved no values.
                parameters[name] = SavedParameter(tensor, tensor.dtype, trained is None)
        return parameters

    def _frozen(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        folder = self.folder / UNIVERSAL_FOLDER
        if name in names_in(folder):
            return self._file(folder / name / f"{MASTER}.pt").content["param"]
        if not self.sharded:
            raise missing(folder / name / f"{MASTER}.pt")
        pieces = [self._model_file(rank).content["frozen_param_fragments"][name] for rank in range(self.world)]
        return layouts.pieces_at(0, shape)(pieces)


def _same_storage(tensors: dict[str, StoredTensor]) -> dict[str, str]:
    first: dict[Any, str] = {}
    for name, tensor in tensors.items():
        if tensor.extents:
            first.setdefault((tensor.extents[0], tensor.shape), name)
    owners = {name: first[t.extents[0], t.shape] for name, t in tensors.items() if t.extents}
    return {name: owner for name, owner in owners.items() if name != owner}


def _without_objects(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_objects(item) for key, item in value.items() if not isinstance(item, Opaque)}
    return value
