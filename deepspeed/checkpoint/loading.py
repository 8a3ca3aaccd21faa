"""`engine.load_checkpoint`, in two phases. Every rank first checks all that it will read; only then does any write."""

import contextlib
import itertools
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple

import torch

from deepspeed._sharding import GatheredParameters
from deepspeed._utils.logging import logger
from deepspeed.checkpoint import background, expert_groups, weights
from deepspeed.checkpoint.errors import CheckpointError, NeedsPickle, agree, listed, share
from deepspeed.checkpoint.folder import PathLike, nothing_to_load
from deepspeed.checkpoint.inventory import Inventory, LiveParameter
from deepspeed.checkpoint.newest import find_newest_tag
from deepspeed.checkpoint.optimizer_state import OptimizerLoad
from deepspeed.checkpoint.placeholders import accepting_placeholders
from deepspeed.checkpoint.reading import manifest_bytes, open_with
from deepspeed.checkpoint.snapshot import group_names
from deepspeed.checkpoint.stacks import with_own_experts
from deepspeed.checkpoint.state import COUNTERS, Reader, SavedState
from deepspeed.checkpoint.stored import StoredTensor, keeping_files_open
from deepspeed.checkpoint.team import Team
from deepspeed.checkpoint.training_state import TrainingState

_MOST_ATTEMPTS = 20  # Each further one means that another save has committed during this load.


def load_checkpoint(
    training: TrainingState,
    load_dir: PathLike,
    tag: object = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
    custom_load_fn: Callable[..., Any] | None = None,
    load_client_state: bool = True,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    background.wait(training.owner)
    background.join_all()
    training.sharding.before_checkpoint("load_checkpoint()")
    team = Team(training)
    root = Path(load_dir)
    with_optimizer = load_optimizer_states and not load_module_only and training.updater is not None
    has_written = False

    def attempt(source: _Source, may_enrol: bool = True) -> _Load:
        nonlocal has_written
        load = agree(team.peers, lambda: _Load(training))
        groups = group_names(training.updater, load.parameters) if with_optimizer else None
        all_groups = load.meet_other_stages(team, groups) if team.stages > 1 else None

        def check() -> None:
            named = {name: each for each in load.parameters for name in each.keys or [each.name]}
            slices = {name: part for name, each in named.items() if (part := each.slice)}
            reader = Reader(
                rank=team.replicas.index(team.rank),
                world=len(team.replicas),
                part=team.part % team.width,
                parts=team.width,
                allow_pickle=load_client_state,
                groups=groups,
                slices=slices if training.is_tensor_parallel else None,
                stage=team.stage,
                stages=team.stages,
                shapes={name: each.shape for name, each in named.items()},
                keys_by_path=load.inventory.keys_by_path(),
                tied_layers=_tied_layers(training.module),
                groups_of_all_stages=all_groups,
            )
            load.open(open_with(source.manifest, root / source.tag, reader), reader)
            load.check_module(load_module_strict, custom_load_fn)
            load.hand_over(load_module_only, load_optimizer_states, load_lr_scheduler_states)
            if with_optimizer:
                load.check_optimizer()
            if load_lr_scheduler_states and not load_module_only:
                load.check_scheduler()

        _read_together(team, check)
        if may_enrol and any(team.peers.exchange(bool(load.optimizer and load.optimizer.frozen))):
            if load.optimizer:
                load.optimizer.enrol_frozen()
            return attempt(source, may_enrol=False)  # Those parameters have moved, so their ranges are checked anew.
        has_written = True
        if training.updater:
            training.updater.is_torn = True
        _read_together(team, load.write_parameters)
        training.sharding.publish()
        if load.custom is None:
            agree(team.peers, load.write_rest)
        else:
            load.call(load.custom)
            _read_together(team, load.restore_low_bits)
        training.sharding.flush("load_checkpoint()")
        if load.unlisted:  # After the module's loader, which may have set them from a rounded form.
            _read_together(team, load.write_unlisted)
            training.sharding.publish()
        if not load_module_only:
            _read_together(team, load.write_progress)
        return load

    source = _find(team, root, tag, training.config.checkpoint.load_universal)
    if source is None:
        if team.rank == 0:
            logger.warning(f"{nothing_to_load(root, tag)}. Nothing was loaded")
        return None, None
    for attempts in itertools.count(1):
        try:
            with keeping_files_open():
                load = attempt(source)
            break
        except _ReadFailed as failure:
            error = failure.error
        # Another job's save may have replaced the checkpoint meanwhile, and deleted its files. Then load that one.
        newer = None
        with contextlib.suppress(CheckpointError, OSError):
            newer = _find(team, root, tag, training.config.checkpoint.load_universal)
        if newer is None or newer == source or attempts == _MOST_ATTEMPTS:
            if has_written:
                raise CheckpointError(f"{error}. The engine now holds a part of that checkpoint: load again") from error
            raise error
        source = newer
    if training.updater:
        training.updater.is_torn = False
    return str(load.state.path), load.client_state


class _Source(NamedTuple):
    tag: str
    manifest: bytes | None  # None for upstream's format.


class _ReadFailed(Exception):
    """All ranks have met this error together, so they can try again together."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _find(team: Team, root: Path, tag: object, universal: bool) -> _Source | None:
    """What the first rank sees. Another node may have a cached view, or after a crash be one save ahead."""

    def look() -> tuple[str, bytes | None] | None:
        found = find_newest_tag(root, tag, universal)
        return None if found is None else (found, manifest_bytes(root / found))

    seen = share(team.peers, lambda: look() if team.rank == 0 else None)[0]
    return None if seen is None else _Source(*seen)


def _read_together(team: Team, action: Callable[[], None]) -> None:
    try:
        agree(team.peers, action)
    except (CheckpointError, OSError) as error:
        raise _ReadFailed(error) from error


def _tied_layers(module: torch.nn.Module) -> dict[int, str] | None:
    """For a pipeline: by its index, how the keys of each layer that is a shared module begin."""
    if not hasattr(module, "_layer_specs"):
        return None
    first: dict[str, Any] = {}
    specs: Any = module._layer_specs
    tied = {index: spec for index, spec in enumerate(specs) if hasattr(spec, "tied_weight_attr")}
    return {
        i: f"tied_modules.{spec.key}." for i, spec in tied.items() if spec.builds_like(first.setdefault(spec.key, spec))
    }


class _Load:
    def __init__(self, training: TrainingState) -> None:
        self.training = training
        self.masters = training.masters
        self._take_inventory()
        self.inventory.check_writable()
        self.sources: dict[LiveParameter, StoredTensor] = {}
        self.unlisted: dict[LiveParameter, StoredTensor] = {}
        self.saved_names: dict[LiveParameter, str] = {}
        self.optimizer: OptimizerLoad | None = None
        self.scheduler = None
        # If experts were grouped otherwise: the saved groups that stand for each live one, and their number.
        self.regrouping: tuple[expert_groups.Sources, int] | None = None
        self.other_stages: set[str] = set()  # The keys that only they have.

    def _take_inventory(self, whole: Container[str] = ()) -> None:
        self.inventory = Inventory(self.training.module, whole=whole)
        unlisted = self.inventory.unlisted(self.masters, self.training.sharding.model.names)
        self.parameters = self.inventory.parameters + unlisted + self.inventory.omitted_frozen(self.masters)

    def meet_other_stages(self, team: Team, groups: list[list[str]] | None) -> list[list[str]]:
        """Collective. Learn the other stages' keys. Returns the names in each of the optimizers' groups over all."""
        keys = list(self.inventory.entries)
        speaks = team.brings_names and team.part % team.width == 0
        told = team.peers.exchange((team.stage, keys, groups or []) if speaks else None)
        stages = sorted(filter(None, told), key=lambda each: each[0])
        self.other_stages = {key for _, theirs, _ in stages for key in theirs}.difference(keys)
        by_position = itertools.zip_longest(*(theirs for *_, theirs in stages), fillvalue=())
        return [list(dict.fromkeys(itertools.chain(*alike))) for alike in by_position]

    def _is_elsewhere(self, key: str) -> bool:
        return key in self.other_stages or self.inventory.is_elsewhere(key)

    def open(self, state: SavedState, reader: Reader) -> None:
        if any(key not in self.inventory.entries for key in state.extra):  # Format 1 has a quantized weight as a value.
            self._take_inventory(whole=state.extra)
        self.state = with_own_experts(state, self.parameters)
        self.is_first_replica = reader.rank == 0 and reader.part == 0
        self.speaks = self.is_first_replica and reader.stage == 0
        state.verify_files(reader.rank, reader.world)
        trained = {name: torch.Size(each.tensor.shape) for name, each in state.parameters.items() if each.trained}
        self.client_state = {
            "buffer_names": list(state.buffers),
            "param_shapes": [trained],
            "shared_params": state.aliases,
            "global_samples": state.counters.get("global_samples", 0),
            "ds_config": state.config,
            "ds_version": state.writer,
        }
        try:
            self.client_state |= state.client_state() if reader.allow_pickle else {}
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"The client_state in {state.path} needs a class that this program lacks ({error}). "
                "Pass load_client_state=False to load the rest"
            ) from error

    def hand_over(self, module_only: bool, loads_optimizer: bool, loads_scheduler: bool) -> None:
        """Add to the client's state what the engine does not take, as upstream does. The client's own keys win."""
        state = self.state
        left: dict[str, Any] = {}
        if module_only:
            left |= {name: state.counters.get(name, 0) for name in ("global_steps", "skipped_steps")}
            left |= {"dp_world_size": state.world, "mp_world_size": state.model_parallel_size}
            left |= {"data_sampler": None, "random_ltd": None}
        if not loads_optimizer and state.stage:
            left["optimizer"] = None
        if not loads_scheduler:
            # Leaving the scheduler out is also the way past one that cannot be unpickled.
            with contextlib.suppress(NeedsPickle, ImportError, AttributeError):
                left["lr_scheduler"] = state.scheduler()
        self.client_state = left | self.client_state

    def check_module(self, strict: bool, custom_load_fn: Callable[..., Any] | None) -> None:
        state = self.state
        inventory = self.inventory
        tensors = {key: tensor for key in state.keys if (tensor := state.tensor(key))}
        self.custom = custom_load_fn
        if not self.custom and state.has_clients_form and inventory.parameters:
            self.custom = lambda src, dst: dst.load_state_dict(src, strict=strict)
        resized = self._resized_tables()
        if not self.custom:
            self._check_names(tensors, strict, {key for each in resized for key in each.keys})
        for parameter in self.parameters:
            if parameter not in resized:
                self._match(parameter, tensors)
        self.nests_placeholders = state.has_clients_form and not state.placeholders.isdisjoint(state.extra)
        if self.speaks:
            self._warn_of_absent()
        for parameter, source in (self.sources | self.unlisted).items():
            source.verify(*parameter.span)
        if self.custom:
            entries = weights.lazy_state_dict(state, None, for_module=True)
            mine = {key: value for key, value in entries.items() if key not in self.other_stages}
            self.rest = weights.materialize(inventory.for_module(mine))
        else:
            wanted = inventory.buffers.keys() | inventory.extra.keys()
            self.rest = {key: tensor.read() for key, tensor in tensors.items() if key in wanted}
            self.rest |= {key: read() for key, read in state.extra.items() if key in wanted}

    def _warn_of_absent(self) -> None:
        absent = [each for each in self.parameters if each not in self.saved_names]
        trained = [each.name for each in absent if each.record in self.masters]
        folder = self.state.path.parent
        if self.nests_placeholders:  # The module's loader finds a key for each of them, so it cannot tell.
            if absent:
                logger.warning(f"Not in {folder}, so left as they are: {listed(each.name for each in absent)}")
        elif trained and not (self.custom or self.state.has_clients_form):
            logger.warning(f"Trained, but not in {folder}, so left as they are: {listed(trained)}")

    def _resized_tables(self) -> list[LiveParameter]:
        """The frozen parameters that the program makes anew, and that now have another shape."""
        state = self.state
        resized = []
        for each in self.parameters:
            if each.is_remade or (each.name in state.remade and not each.param.requires_grad):
                saved = state.parameter(each.name) or state.unlisted.get(each.name)
                if saved and saved.tensor.shape != each.shape:
                    resized.append(each)
        if resized and self.is_first_replica and not self.custom:
            logger.warning(
                "Frozen, made anew after initialize() and saved with another shape, so left as they are: "
                f"{listed(each.name for each in resized)}. To load them, give them the saved shape first"
            )
        return resized

    def _check_names(self, tensors: dict[str, StoredTensor], strict: bool, resized: set[str]) -> None:
        saved = dict.fromkeys(self.state.keys)
        live = self.inventory.entries
        absent = [key for key in live if key not in saved]
        keys = [key for each in self.inventory.parameters for key in each.keys]
        problems = {
            "Wrong shape": self.inventory.misshapen({key: t for key, t in tensors.items() if key not in resized}),
            "Not saved as plain tensors": [key for key in keys if key in saved and key not in tensors],
        }
        if strict:
            unexpected = [key for key in saved if key not in live and not self._is_elsewhere(key)]
            problems |= {"Missing keys": absent, "Unexpected keys": unexpected}
        lines = [f"{kind}: {listed(names)}." for kind, names in problems.items() if names]
        if lines and strict and set(absent) & set(self.state.excluded):
            lines.append("It was saved with exclude_frozen_parameters: pass load_module_strict=False.")
        if lines:
            raise CheckpointError(
                " ".join([f"The checkpoint {self.state.path.parent} does not fit the model.", *lines])
            )

    def _match(self, parameter: LiveParameter, tensors: dict[str, StoredTensor]) -> None:
        # Of tied names that were saved apart, the last wins, as in load_state_dict.
        if key := next((key for key in reversed(parameter.keys) if key in tensors), None):
            if tensors[key].shape == parameter.shape:
                self.sources[parameter], self.saved_names[parameter] = tensors[key], self.state.aliases.get(key, key)
            return
        saved = self.state.unlisted.get(parameter.name)
        if saved is None and not parameter.keys and parameter.name in self.inventory.entries:
            saved = self.state.parameters.get(parameter.name)  # The state dict lists a copy of it.
        if saved:
            if saved.tensor.shape != parameter.shape:
                shapes = f"{list(saved.tensor.shape)} in the checkpoint, and {list(parameter.shape)} here"
                raise CheckpointError(f"The parameter {parameter.name} has the shape {shapes}")
            self.unlisted[parameter] = saved.tensor
            self.saved_names[parameter] = parameter.name

    def check_optimizer(self) -> None:
        saved = self.state.optimizer()
        if saved is None:
            if self.speaks:
                logger.warning(f"{self.state.path.parent} holds no optimizer state, so the optimizer keeps its own")
            return
        grouped = {name for names, _ in saved.groups for name in names}
        trained = [each for each in self.parameters if each.record in self.masters]
        for each in trained:  # Upstream's stage 0 has moments even for a weight that it saves under no name.
            if each not in self.saved_names and each.name in grouped and not self.state.parameter(each.name):
                self.saved_names[each] = each.name
        used = set(self.saved_names.values())
        afresh = [each.name for each in trained if self.saved_names.get(each) not in grouped]
        unused = [name for name in saved.state if name not in used and not self._is_elsewhere(name)]
        if afresh and unused and self.is_first_replica:
            logger.warning(
                f"The optimizer starts afresh for {listed(afresh)}. {self.state.path.parent} has state for "
                f"{listed(unused)}, which no parameter here is called: if they are the same, restore those names"
            )
        saved_name = {each.name: name for each, name in self.saved_names.items()}
        groups = group_names(self.training.updater, self.parameters)
        live = [[saved_name.get(name, "") for name in names] for names in groups]
        if sources := expert_groups.find_sources(saved, live):
            self.regrouping = sources, saved.scheduled or len(saved.groups)
            saved = expert_groups.regrouped(saved, live, sources)
        self.optimizer = OptimizerLoad(self.training.updater, saved, self.saved_names)

    def check_scheduler(self) -> None:
        if self.training.scheduler is not None:
            self.scheduler = self.state.scheduler()
            if self.scheduler is None and self.speaks:
                logger.warning(f"{self.state.path.parent} holds no scheduler state, so the scheduler keeps its own")
        if self.scheduler and isinstance(self.scheduler, dict):
            own = getattr(self.training.scheduler, "state_dict", dict)()
            if isinstance(own, dict) and not own.keys() & self.scheduler.keys():
                raise CheckpointError(
                    f"{type(self.training.scheduler).__name__} cannot go on from the state of another kind of "
                    f"scheduler, which has {listed(self.scheduler, 4)}: pass load_lr_scheduler_states=False"
                )
            if self.regrouping:
                self.scheduler = expert_groups.regrouped_schedule(self.scheduler, own, *self.regrouping)
        if self.optimizer and self.optimizer.regrouped and isinstance(self.scheduler, dict):
            count = self.optimizer.saved.scheduled or len(self.optimizer.saved.groups)
            if keys := [key for key, value in self.scheduler.items() if type(value) is list and len(value) == count]:
                raise CheckpointError(
                    f"The optimizer's groups have changed, and the scheduler's {listed(keys)} know them by position. "
                    "Build the groups as they were, or pass load_lr_scheduler_states=False"
                )

    def write_parameters(self) -> None:
        for parameter, source in () if self.custom else self.sources.items():
            self._write(parameter, source)

    def write_unlisted(self) -> None:
        for parameter, source in self.unlisted.items():
            self._write(parameter, source)

    def _write(self, parameter: LiveParameter, source: StoredTensor) -> None:
        owned = parameter.owned
        master = self.masters.get(parameter.record, owned).detach() if parameter.record else owned
        source.read_into(master, parameter.span[0])
        if parameter.record:
            if master.data_ptr() != owned.data_ptr():
                owned.copy_(master.view(-1))
            parameter.record.mark_written()

    def write_rest(self) -> None:
        with self._loader_context():
            self.inventory.load_rest(self.rest)

    def _loader_context(self) -> contextlib.AbstractContextManager[None]:
        return accepting_placeholders(self.training.module) if self.nests_placeholders else contextlib.nullcontext()

    def call(self, custom_load_fn: Callable[..., Any]) -> None:
        """The client's loader gets whole tensors on both sides, on every rank, unless it is given no values."""
        module = self.training.module
        sharded = [each.param for each in self.inventory.parameters if not each.is_whole]
        gathers = bool(sharded) and not self.nests_placeholders
        with GatheredParameters(sharded) if gathers else contextlib.nullcontext(), self._loader_context():
            custom_load_fn(src=self.rest, dst=module)
        self.training.sharding.flush("load_checkpoint()")
        self.training.sharding.adopt_edits()

    def restore_low_bits(self) -> None:
        """Where the client's loader took the saved weights, the masters get them at full precision."""
        for parameter, source in self.sources.items():
            if parameter.record in self.masters:
                master = self.masters[parameter.record].detach().view(-1)
                saved = torch.empty_like(master)
                source.read_into(saved, parameter.span[0])
                taken = saved.to(parameter.dtype) == parameter.owned.to(master.device)
                master.copy_(torch.where(taken, saved, master))

    def write_progress(self) -> None:
        if self.scheduler is not None:
            self.training.scheduler.load_state_dict(self.scheduler)
        if self.optimizer is not None:
            self.optimizer.write()
        saved = self.state.counters
        counters = self.training.counters
        counters.update({name: saved.get(name, 0) for name in COUNTERS})
        self.training.loader = self.state.loader
        window = self.training.sharding.window
        # The next micro-batch opens a window, whatever was being accumulated here.
        if saved.get("gradient_accumulation_steps") != window.size:
            self.training.window_was_resized = True
            counters["micro_steps"] -= counters["micro_steps"] % window.size
        window.is_open = window.fresh_gradients = False
        if self.training.updater:
            self.training.sharding.zero_grad()
