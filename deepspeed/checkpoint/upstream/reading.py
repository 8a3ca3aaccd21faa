"""Opens a checkpoint that upstream saved, at any stage and in any kind of parallelism, or its universal form."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deepspeed.checkpoint import UNIVERSAL_CHECKPOINT_INFO
from deepspeed.checkpoint.errors import CheckpointError, missing
from deepspeed.checkpoint.filesystem import names_in
from deepspeed.checkpoint.manifest import DATA_FILE, MANIFEST
from deepspeed.checkpoint.patterns import Patterns
from deepspeed.checkpoint.state import COUNTERS, Reader, SavedOptimizer, SavedParameter, SavedState
from deepspeed.checkpoint.stored import StoredTensor
from deepspeed.checkpoint.torchfile import Opaque, TorchFile
from deepspeed.checkpoint.upstream import experts, layouts, pipeline
from deepspeed.checkpoint.upstream.copies import find_copies
from deepspeed.checkpoint.upstream.layouts import Flat, Trained
from deepspeed.checkpoint.upstream.names import (
    ENGINE_KEYS,
    EXPERT_FILE,
    EXPERT_KEY,
    EXPERT_OPTIMIZER_FILE,
    LAYER_FILE,
    MASTER,
    TIED,
    UNIVERSAL_FOLDER,
    model_file,
    optimizer_file,
)
from deepspeed.checkpoint.upstream.slices import AFFINE_MAP, saved_slices
from deepspeed.checkpoint.values import decode, encode


class _Entry(NamedTuple):
    """One entry of the module's state dict."""

    content: Any  # As `TorchFile` shows it.
    read: Callable[[], Any]


class _Part(NamedTuple):
    module: dict[str, _Entry]
    trained: Trained | None


def _entries(file: TorchFile, *path: str, prefix: str = "") -> dict[str, _Entry]:
    content = functools.reduce(lambda node, key: node[key], path, file.content)
    return {prefix + key: _Entry(value, functools.partial(file.value, *path, key)) for key, value in content.items()}


def _tensors(module: dict[str, _Entry]) -> dict[str, StoredTensor]:
    return {key: entry.content for key, entry in module.items() if isinstance(entry.content, StoredTensor)}


class Upstream:
    """A `reading.Source`. A part's number is the one in the names of its files."""

    def __init__(self, folder: Path, reader: Reader) -> None:
        self.folder = folder
        self.reader = reader
        self.names = names_in(folder)
        self.files: dict[Path, TorchFile] = {}
        self._pipelines: dict[int, list[_Part]] = {}
        self.universal = (folder / UNIVERSAL_FOLDER).is_dir()
        self.sharded = model_file(0) not in self.names and any(re.match(r"zero_pp.*_model_", n) for n in self.names)
        with self._explaining():
            first = self._model_file(0).content
            # A model file of ours that was copied out by itself has the weights. Otherwise it is no substitute.
            is_ours = "+indep" in str(first.get("ds_version"))
            if is_ours and (self.sharded or any(map(DATA_FILE.fullmatch, self.names))):
                raise missing(folder / MANIFEST)
            if "offloaded_tensors" in self.names or first.get("ds_autoep_layers"):
                feature = "AutoEP" if first.get("ds_autoep_layers") else "NVMe offload"
                raise CheckpointError(f"Upstream saved {folder} with {feature}, whose layout is not supported")
            self.config = decode(encode(_without_objects(first.get("ds_config"))))
            self.world = first["dp_world_size"]
            self.parts = first.get("mp_world_size", 1)
            self.has_layer_files = first["module"] is None
            self._suffixes = sorted({found[2] or "" for found in self._matching(LAYER_FILE)}, key=_numbers_in)
            self._saved_stages = self._count_stages(first)
        self.stages = 1 if self.universal else self._saved_stages
        self.width = 1 if self.universal else self.parts // self.stages

    def open(self, reader: Reader, index: int) -> SavedState:
        with self._explaining():
            if self.universal:
                return self._state(index, self._universal())
            if self.has_layer_files:
                return self._state(index, self._pipeline(index % self.width)[index // self.width])
            module = _entries(self._own_file(index), "module") | self._experts(index)
            return self._state(index, _Part(module, self._trained(index, module)))

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, IndexError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise CheckpointError(f"{self.folder} is not laid out as upstream's checkpoints are: {error!r}") from error

    def _count_stages(self, first: dict[str, Any]) -> int:
        """Older releases do not save the sizes, but a pipeline's layers have a file for each tensor-parallel rank."""
        stages = first.get("checkpoint_parallel_dimensions", {}).get("pp_degree")
        if stages is None and self._suffixes:
            stages = self.parts // len(self._suffixes)
        return stages if stages and not self.parts % stages else 1

    # Files.

    def _matching(self, pattern: str) -> list[re.Match[str]]:
        return [found for name in self.names if (found := re.fullmatch(pattern, name))]

    def _file(self, path: Path) -> TorchFile:
        if path not in self.files:
            self.files[path] = TorchFile(path, self.reader.allow_pickle)
        return self.files[path]

    def _model_file(self, part: int, rank: int = 0) -> TorchFile:
        return self._file(self.folder / model_file(part, rank if self.sharded else None))

    def _own_file(self, part: int) -> TorchFile:
        return self._model_file(part, self.reader.saved_rank(self.world))

    def _optimizer_file(self, part: int, rank: int) -> TorchFile:
        return self._file(self.folder / optimizer_file(part, rank, self._has_bf16_files))

    @functools.cached_property
    def _has_bf16_files(self) -> bool:
        return any(name.startswith("bf16_") for name in self.names)

    def _verify_files(self, rank: int, world: int) -> None:
        """Every rank of a part has opened the same files, except for the model files of stage 3."""
        own = {path for path in self.files if self.sharded and path.name.endswith("model_states.pt")}
        shared = sorted(self.files.keys() - own)
        for path in [*own, *shared[rank + world * self.reader.stage :: world * self.reader.stages]]:
            self.files[path].verify()

    # The optimizer.

    @functools.cached_property
    def _reads_optimizer(self) -> bool:
        """Below stage 3 the model files have all the weights, and people delete the rest to save room."""
        return bool(self.sharded or self.reader.groups or any(name.endswith("optim_states.pt") for name in self.names))

    def _has_sharded_optimizer(self, part: int) -> bool:
        """A pipeline in bf16 has one even at stage 0."""
        return bool(self._model_file(part).content.get("param_shapes")) or self._has_bf16_files

    def _trained(self, part: int, module: dict[str, _Entry]) -> Trained | None:
        if not self._reads_optimizer:
            return None
        if not self._has_sharded_optimizer(part):
            return self._trained_by_position(part, module)
        files = [self._optimizer_file(part, rank) for rank in range(self.world)]
        shapes = self._model_file(part).content.get("param_shapes") or pipeline.find_shapes(files, _tensors(module))
        if self.sharded:
            return layouts.from_pieces(files, shapes)
        flats: list[Flat] = []
        own = experts.count_experts(name for members in shapes for name in members)
        for flat in (Flat(group, members, files) for group, members in enumerate(shapes)):
            if experts.count_experts(flat.shapes):
                ranks = [self._optimizer_file(p, rank) for rank in range(self.world) for p in self._sharing(part)]
                flats += self._placement(module).flats(flat, own, ranks)
            else:
                flats.append(flat)
        return layouts.from_slices(flats)

    def _trained_by_position(self, part: int, module: dict[str, _Entry]) -> Trained | None:
        """Upstream's stage 0 saves no names, so they are taken from the reader's optimizer."""
        found = [match for match in self._matching(EXPERT_OPTIMIZER_FILE) if int(match[2]) in self._sharing(part)]
        files = {int(match[1]): self._file(self.folder / match[0]) for match in found}
        files = files or {0: self._model_file(part)}
        if self.reader.groups is None or not files[0].content.get("optimizer"):
            return None
        tensors = _tensors(module)
        groups = self.reader.groups
        # The module's entries may be nested, or lack some weights. Only the reader then knows the shapes.
        stand_ins = {}
        if self.stages > 1 or self.reader.stages > 1:
            groups = self._groups_of_stage(list(tensors))
        else:
            lacking = (name for name in self.reader.shapes if name not in tensors and not re.match(EXPERT_KEY, name))
            stand_ins = {name: StoredTensor(self.reader.shapes[name], torch.float32) for name in lacking}
        placement = self._placement(module)
        own = experts.count_experts(name for names in self.reader.groups for name in names)
        ordered = [files[rank] for rank in range(len(files))]
        trained = placement.from_positions(ordered, tensors | stand_ins, groups, own)
        trained.masters = {name: each for name, each in trained.masters.items() if each is not stand_ins.get(name)}
        return trained

    def _groups_of_stage(self, names: list[str]) -> list[list[str]]:
        own = self.reader.groups or []
        whole = self.reader.groups_of_all_stages or own
        groups = pipeline.groups_of_stage(whole, names)
        return own if list(map(set, groups)) == list(map(set, own)) else groups

    # Experts.

    def _placement(self, module: dict[str, _Entry]) -> experts.Placement:
        data_first = isinstance(self.config, dict) and self.config.get("use_data_before_expert_parallelism")
        return experts.Placement(module, bool(data_first))

    def _sharing(self, part: int) -> list[int]:
        """The parts among which experts were divided. Unless they were split too, those are all of a stage's."""
        stage = range(part - part % self.width, part - part % self.width + self.width)
        held = [{match.group(1, 2) for match in self._expert_files if int(match[3]) == each} for each in stage]
        return [part] if all(each == held[0] for each in held) else list(stage)

    @functools.cached_property
    def _expert_files(self) -> list[re.Match[str]]:
        return sorted(self._matching(EXPERT_FILE), key=lambda match: _numbers_in(match[0]))

    def _experts(self, part: int) -> dict[str, _Entry]:
        entries: dict[str, _Entry] = {}
        parts = self._sharing(part)
        for match in self._expert_files:
            if int(match[3]) in parts:
                entries |= _entries(self._file(self.folder / match[0]))
        counts = list(experts.count_experts(entries).values())
        wanted = self._model_file(part).content.get("num_experts")
        if isinstance(wanted, list) and sorted(counts) != sorted(wanted):
            raise CheckpointError(
                f"{self.folder} lacks files of experts: its layers have {wanted}, and it has {counts}"
            )
        return entries

    # Pipelines.

    def _pipeline(self, column: int) -> list[_Part]:
        """The stages of one tensor-parallel rank. Each is given the layers of all."""
        if column not in self._pipelines:
            suffix = self._suffixes[column]
            found = [match for match in self._matching(LAYER_FILE) if (match[2] or "") == suffix]
            layers = {int(match[1]): self._file(self.folder / match[0]) for match in found}
            self._pipelines[column] = self._join_layers(dict(sorted(layers.items())), column)
        return self._pipelines[column]

    def _join_layers(self, layers: dict[int, TorchFile], column: int) -> list[_Part]:
        parts = range(column, self.parts, self.width)
        by_index = {k: e for index, file in layers.items() for k, e in _entries(file, prefix=f"{index}.").items()}
        has_zero = self._has_sharded_optimizer(column)
        stages = [self._trained(part, by_index) if has_zero else None for part in parts]
        module: dict[str, _Entry] = {}
        last_uses: dict[str, _Entry] = {}  # A tied layer has a file for each use, with the copy of that use's stage.
        prefixes = dict(self.reader.tied_layers or {})  # A tied layer with a `forward_fn` has no file.
        for index, file in layers.items():
            tie = pipeline.find_tie(index, file.content, [stage for stage in stages if stage])
            prefix = tie[1] if tie else f"{index}."
            if self.reader.tied_layers is not None:
                prefix = self.reader.tied_layers.get(index, f"{index}.")
            if tie and tie[1] != prefix:
                tie[0].name_again(tie[1], prefix)
            prefixes[index] = prefix
            entries = _entries(file, prefix=prefix)
            module = {**entries, **module} if prefix.startswith(TIED) else module | entries
            last_uses |= entries
        if not has_zero and self.reader.groups is not None and self._model_file(column).content.get("optimizer"):
            trained = {name for group in self.reader.groups_of_all_stages or self.reader.groups for name in group}

            def read(stage: int, names: list[str]) -> Trained:
                tensors = _tensors(last_uses if stage else module)
                return layouts.from_positions(self._model_file(parts[stage]), tensors, self._groups_of_stage(names))

            names = [name for name in module if name in trained]
            by_layer = ([name for name in names if name.startswith(prefixes[index])] for index in sorted(prefixes))
            stages = [*pipeline.find_stages(list(filter(None, by_layer)), self.stages, read)]
        # Of a parameter that several stages have, each keeps its own master, and the others take the first one's.
        masters = {name: master for stage in reversed(stages) if stage for name, master in stage.masters.items()}
        for stage in filter(None, stages):
            stage.masters = masters | stage.masters
        for name in masters.keys() - module.keys():
            if name.startswith(TIED) and any(map(name.startswith, prefixes.values())):
                module[name] = _Entry(masters[name], masters[name].read)
        return [_Part(module | last_uses if index else module, stage) for index, stage in enumerate(stages)]

    # The universal form.

    def _universal(self) -> _Part:
        folder = self.folder / UNIVERSAL_FOLDER
        shapes: layouts.Shapes = []
        for part in range(0, self.parts, self.parts // self._saved_stages):
            for group, members in enumerate(self._model_file(part).content["param_shapes"]):
                shapes += [{}] * (group == len(shapes))
                shapes[group] = shapes[group] | members
        trained = layouts.from_universal(folder, shapes, self.world, self._file)
        module = {} if self.has_layer_files else _entries(self._own_file(0), "module")
        if self.parts > 1 or self.has_layer_files:  # The model file has at most one rank's share of the weights.
            for name in names_in(folder):
                if (folder / name / f"{MASTER}.pt").is_file() and name not in trained.masters:
                    tensor = self._file(folder / name / f"{MASTER}.pt").content["param"]
                    module[name] = _Entry(tensor, tensor.read)
            module = {name: _Entry(master, master.read) for name, master in trained.masters.items()} | module
        return _Part(module, trained)

    # What the readers see.

    def _state(self, index: int, part: _Part) -> SavedState:
        content = self._model_file(index).content
        own = self._own_file(index)
        module, trained = part
        tensors = _tensors(module)
        is_buffer = self._buffer_test(index)
        masters = trained.masters if trained else {}
        buffers = {key: tensors.pop(key) for key in list(tensors) if is_buffer(key)}
        if self.sharded and not self.universal:  # A buffer whose key is not its path shows by having values.
            buffers |= {key: tensors.pop(key) for key in list(tensors) if tensors[key].numel and key not in masters}
        aliases = content.get("shared_params") or _same_storage(tensors)
        parameters = self._parameters(index, tensors, aliases, trained)
        unlisted = self._unlisted(index, module, masters)
        weights = unlisted | parameters
        aliases = {alias: name for alias, name in aliases.items() if name in weights and alias not in weights}
        extra = {key: entry.read for key, entry in module.items() if not isinstance(entry.content, StoredTensor)}
        by_path = {
            name: weights[aliases.get(name, name)].tensor for name in (*unlisted, *aliases) if name not in module
        }
        known = {*masters, *aliases, *(content.get("frozen_param_shapes") or ())}
        unknown = {key: entry.content for key, entry in module.items() if key not in known and not is_buffer(key)}
        info = content.get(UNIVERSAL_CHECKPOINT_INFO)
        shapes = {name: parameter.tensor.shape for name, parameter in weights.items()}
        slices = saved_slices(info, index % self.width, shapes) if self.width > 1 else None
        return SavedState(
            path=own.path,
            format="upstream universal" if self.universal else "upstream",
            writer=str(content.get("ds_version")),
            stage=self._stage(content),
            world=self.world,
            parts=self.width,
            model_parallel_size=self.parts,
            counters={name: content[name] for name in COUNTERS if isinstance(content.get(name), int)},
            config=self.config,
            keys=[key for key in module if any(key in kind for kind in (parameters, aliases, buffers, extra))],
            parameters=parameters,
            aliases=aliases,
            unlisted=unlisted,
            copies=lambda: find_copies(unknown, by_path),
            placeholders=frozenset(module.keys() - buffers.keys() if self.sharded else ()),
            buffers=buffers,
            extra=extra,
            slices=slices or {},
            joinable=slices is not None,
            patterns=Patterns(None if isinstance(info, dict) and AFFINE_MAP in info else info),
            optimizer=lambda: _optimizer(trained),
            scheduler=lambda: own.value("lr_scheduler"),
            client_state=lambda: {key: own.value(key) for key in own.content if key not in ENGINE_KEYS},
            verify_files=self._verify_files,
        )

    def _stage(self, content: dict[str, Any]) -> int:
        if self.sharded:
            return 3
        if not content.get("param_shapes"):
            return 0
        section = self.config.get("zero_optimization") if isinstance(self.config, dict) else None
        return 2 if isinstance(section, dict) and section.get("stage") == 2 else 1

    def _buffer_test(self, part: int) -> Callable[[str], bool]:
        """The names of experts' buffers have the numbers that they had on the first rank."""
        parts = range(part % self.width, self.parts, self.width) if self.has_layer_files else [part]
        listed = (name for each in parts for name in self._model_file(each).content.get("buffer_names", ()))
        names = set(map(experts.unnumbered, listed))
        return lambda key: experts.unnumbered(key) in names or key.endswith("_extra_state")

    def _parameters(
        self, part: int, tensors: dict[str, StoredTensor], aliases: dict[str, str], trained: Trained | None
    ) -> dict[str, SavedParameter]:
        frozen_shapes = self._model_file(part).content.get("frozen_param_shapes") or {}
        parameters = {}
        for name, tensor in tensors.items():
            if trained and name in trained.masters:
                parameters[name] = SavedParameter(trained.masters[name], tensor.dtype, True)
            elif name in aliases:
                continue
            elif name in frozen_shapes and (self.sharded or not tensor.numel):
                parameters[name] = SavedParameter(self._frozen(part, name, frozen_shapes[name]), tensor.dtype, False)
            elif not self.sharded:  # At stage 3 the entry is only a placeholder, and upstream saved no values.
                parameters[name] = SavedParameter(tensor, tensor.dtype, trained is None)
        return parameters

    def _unlisted(
        self, part: int, module: dict[str, _Entry], masters: dict[str, StoredTensor]
    ) -> dict[str, SavedParameter]:
        """The weights that were saved under a path which is no key of the module's state dict."""
        unlisted = {name: SavedParameter(t, t.dtype, True) for name, t in masters.items() if name not in module}
        content = self._model_file(part).content
        for name, shape in (content.get("frozen_param_shapes") or {}).items():
            # A frozen expert has the writer's own number here, which need not be its global one.
            if name in module or name in masters or re.match(EXPERT_KEY, name):
                continue
            tensor = self._frozen(part, name, shape) if self.sharded else content["frozen_param_fragments"][name]
            if isinstance(tensor, StoredTensor):
                unlisted[name] = SavedParameter(tensor, tensor.dtype, False)
        return unlisted

    def _frozen(self, part: int, name: str, shape: tuple[int, ...]) -> StoredTensor:
        folder = self.folder / UNIVERSAL_FOLDER
        if name in names_in(folder):
            return self._file(folder / name / f"{MASTER}.pt").content["param"]
        if not self.sharded:
            raise missing(folder / name / f"{MASTER}.pt")
        pieces = [self._model_file(part, rank).content["frozen_param_fragments"][name] for rank in range(self.world)]
        return layouts.pieces_at(0, shape)(pieces)


def _optimizer(trained: Trained | None) -> SavedOptimizer | None:
    if trained is None:
        return None
    groups = []
    for index, options in enumerate(trained.options()):
        names = [name for name, group in trained.group_of.items() if group == index]
        groups.append((names, {key: value for key, value in options.items() if key != "params"}))
    return SavedOptimizer(None, groups, trained.state, {}, trained.scaler)


def _numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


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
