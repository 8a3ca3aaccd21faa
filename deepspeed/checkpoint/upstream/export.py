"""Writes a checkpoint in upstream's formats, holding one output file in memory at a time."""

import contextlib
import os
import shutil
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from deepspeed._utils.logging import logger
from deepspeed.checkpoint.errors import CheckpointError, listed
from deepspeed.checkpoint.filesystem import CANNOT_RENAME, make_folder, move, names_in, replace_bytes, sync_folder
from deepspeed.checkpoint.folder import LATEST, LATEST_UNIVERSAL, UPSTREAM_FILE
from deepspeed.checkpoint.state import SavedOptimizer, SavedState
from deepspeed.checkpoint.upstream import flat, pickling
from deepspeed.checkpoint.upstream.names import (
    MASTER,
    UNIVERSAL_FOLDER,
    UNIVERSAL_OPTIMIZER,
    model_file,
    optimizer_file,
)

_PEER_VERSION = "0.20.3"


def to_upstream(state: SavedState, folder: Path, stage: int | None = None, world: int | None = None) -> None:
    """Write the tag folder that upstream would have saved at that stage and world size, and `latest` beside it."""
    stage = state.stage if stage is None else stage
    world = state.world if world is None else world
    if stage not in range(4) or world < 1:
        raise ValueError(f"Cannot export for stage {stage} on {world} ranks")
    export = _Export(state, stage, world)
    if stage in (1, 2):
        export.refuse_muon("stages 1 and 2")
    with _new_folder(folder, state, LATEST) as out:
        if stage < 3:
            pickling.save(export.model_content(), out / model_file(0))
        for rank in tqdm(range(world if stage else 0), "Writing ranks", disable=None):
            if stage == 3:
                pickling.save(export.model_content(rank), out / model_file(0, rank))
            pickling.save(export.optimizer_content(rank), out / optimizer_file(0, rank, export.dtype == torch.bfloat16))


def to_universal(state: SavedState, folder: Path) -> None:
    """Write upstream's universal layout, and `latest_universal` beside it."""
    export = _Export(state, 2, 1)
    export.refuse_muon("universal checkpoints")
    frozen = [name for name, parameter in state.parameters.items() if not parameter.trained]
    if frozen:
        logger.warning(f"Upstream does not restore frozen parameters from a universal checkpoint: {listed(frozen, 3)}")
    if len(export.optimizer.groups) > 1:
        logger.warning("At stage 3, upstream gives all groups the first group's options from a universal checkpoint")
    with _new_folder(folder, state, LATEST_UNIVERSAL) as out:
        for name, parameter in tqdm({**state.parameters, **state.unlisted}.items(), "Writing", disable=None):
            if Path(name).name != name or name == "..":
                raise CheckpointError(f"The parameter name {name!r} cannot be the name of a folder")
            own = out / UNIVERSAL_FOLDER / name
            pickling.save({"param": parameter.tensor.read(torch.float32)}, own / f"{MASTER}.pt")
            for key, value in export.flats.completed_state(name):
                pickling.save(value if key == "step" else {"param": value}, own / f"{Path(key).name}.pt")
        pickling.save(export.universal_optimizer_content(), out / UNIVERSAL_FOLDER / UNIVERSAL_OPTIMIZER)
        content = export.model_content(weights=False)
        for name in model_file(0), model_file(0, 0):  # Which of them upstream looks for depends on its stage.
            pickling.save(content, out / name)


@contextlib.contextmanager
def _new_folder(folder: Path, source: SavedState, pointer: str) -> Iterator[Path]:
    """A folder that takes its name once it is complete. It may replace an earlier export, and nothing else."""
    folder = folder.resolve()
    if folder == source.path.parent.resolve():
        raise ValueError(f"{folder} is the checkpoint that is being converted: choose another output folder")
    others = [name for name in names_in(folder) if name != UNIVERSAL_FOLDER and not UPSTREAM_FILE.fullmatch(name)]
    if others or folder.is_file():
        raise FileExistsError(f"{folder} exists, and holds more than an earlier export: {listed(others, 3)}")
    source.verify_files(0, 1)
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    shutil.rmtree(partial, ignore_errors=True)
    make_folder(partial)
    try:
        yield partial
        if folder.exists():
            shutil.rmtree(old, ignore_errors=True)
            _move_folder(folder, old)
        _move_folder(partial, folder)
        sync_folder(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    replace_bytes(folder.parent / pointer, folder.name.encode())


def _move_folder(source: Path, target: Path) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno not in CANNOT_RENAME:
            raise
        for path in sorted(filter(Path.is_file, source.rglob("*"))):
            make_folder((target / path.relative_to(source)).parent)
            move(path, target / path.relative_to(source))
        shutil.rmtree(source, ignore_errors=True)


class _Export:
    def __init__(self, state: SavedState, stage: int, world: int) -> None:
        if state.staged or any(".deepspeed_experts." in key for key in state.keys):
            raise CheckpointError(
                f"{state.path.parent} is of a pipeline or has experts, for which upstream has other layouts, so only "
                "its weights can be exported"
            )
        optimizer = state.optimizer()
        if optimizer is None:
            raise CheckpointError(
                f"{state.path.parent} has no optimizer state that is known by parameter name, so only its weights "
                "can be exported"
            )
        self.state = state
        self.stage = stage
        self.world = world
        self.optimizer: SavedOptimizer = optimizer
        self.config = state.config if isinstance(state.config, dict) else {}
        self.flats = flat.Flats(state, optimizer, stage, world, self._section("zero_optimization"))
        dtypes = [parameter.dtype for parameter in state.parameters.values() if parameter.trained]
        self.dtype = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)

    def refuse_muon(self, layout: str) -> None:
        if any(options.get("use_muon") for _, options in self.optimizer.groups):
            raise CheckpointError(f"Muon's state cannot be written for upstream's {layout}; export for stage 0 or 3")

    def model_content(self, rank: int = 0, weights: bool = True) -> dict[str, Any]:
        state = self.state
        module = self._module(weights and self.stage < 3)
        frozen = {name: parameter for name, parameter in self.flats.parameters.items() if not parameter.trained}
        has_frozen = self.stage >= 2 and bool(frozen)
        fragments = {}
        for name, each in frozen.items() if has_frozen else ():
            if self.stage == 3:
                fragments[name] = flat.piece(each.tensor, rank, self.world, each.dtype)
            elif name in state.parameters:
                fragments[name] = module[name]
            else:
                fragments[name] = each.tensor.read(each.dtype)
        return {
            "module": module,
            "buffer_names": [name for name in state.buffers if not name.endswith("_extra_state")],
            "optimizer": None if self.stage else self._unsharded_optimizer(),
            "param_shapes": self.flats.shapes() if self.stage else None,
            "frozen_param_shapes": {n: torch.Size(p.tensor.shape) for n, p in frozen.items()} if has_frozen else None,
            "frozen_param_fragments": fragments if has_frozen else None,
            "shared_params": state.aliases if self.stage else None,
            "lr_scheduler": state.scheduler(),
            "data_sampler": None,
            "random_ltd": None,
            "sparse_tensor_module_names": set(),
            **{name: state.counters.get(name, 0) for name in ("global_steps", "global_samples", "skipped_steps")},
            "dp_world_size": self.world,
            "mp_world_size": 1,
            "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
            "universal_checkpoint_info": {"universal_checkpoint_version": 0.4},
            "ds_config": state.config,
            "ds_version": _PEER_VERSION,
            **state.client_state(),
        }

    def optimizer_content(self, rank: int) -> dict[str, Any]:
        masters, inner = self.flats.of_rank(rank)
        record = {**self._scaler(), "zero_stage": self.stage}
        if self.stage == 3:
            record |= {"partition_count": self.world, "fp32_flat_groups": masters, "optimizer_state_dict": inner}
        else:
            paddings = self.flats.end_paddings(rank)
            record |= {
                "partition_count": [self.world] * len(masters),
                "single_partition_of_fp32_groups": [
                    m[: len(m) - pad] for m, pad in zip(masters, paddings, strict=True)
                ],
                "base_optimizer_state": inner,
                "group_paddings": paddings,
                "param_alignment_paddings": self.flats.alignment_paddings(),
                "param_slice_mappings": self.flats.fragments(rank),
                "ds_version": _PEER_VERSION,
            }
        return {"optimizer_state_dict": record, "ds_config": self.state.config, "ds_version": _PEER_VERSION}

    def universal_optimizer_content(self) -> dict[str, Any]:
        groups = [{**options, "params": [index]} for index, (_, options) in enumerate(self.optimizer.groups)]
        state = {index: self.flats.values(names) for index, (names, _) in enumerate(self.optimizer.groups)}
        inner = {"state": state, "param_groups": groups}
        return {**self._scaler(), "param_groups": groups, "optimizer_state_dict": inner, "ds_version": _PEER_VERSION}

    def _section(self, name: str) -> dict[str, Any]:
        section = self.config.get(name)
        return {key: value for key, value in section.items() if value != "auto"} if isinstance(section, dict) else {}

    def _module(self, weights: bool) -> dict[str, Any]:
        state = self.state
        entries = {name: read() for name, read in state.extra.items()}
        entries |= {name: tensor.read() for name, tensor in state.buffers.items()}
        named = {state.aliases.get(key, key) for key in state.keys}.difference(entries)
        for name, parameter in (state.unlisted | state.parameters).items():
            if name not in named:
                continue
            entries[name] = parameter.tensor.read(parameter.dtype) if weights else torch.empty(0, dtype=parameter.dtype)
        return OrderedDict((key, entries[state.aliases.get(key, key)]) for key in state.keys)

    def _scaler(self) -> dict[str, Any]:
        fp16 = self._section("fp16")
        dynamic = self.dtype == torch.float16 and not fp16.get("loss_scale")
        scale = float(fp16.get("loss_scale", 1)) if self.dtype == torch.float16 else 1.0
        scaler: pickling.Foreign = pickling.StaticScaler(cur_scale=scale, dynamic=False)
        if dynamic:
            saved = self.optimizer.scaler
            hysteresis = fp16.get("hysteresis", 2)
            scaler = pickling.DynamicScaler(
                cur_scale=saved.get("cur_scale", 2.0 ** fp16.get("initial_scale_power", 16)),
                cur_iter=saved.get("clean_steps", 0),
                last_overflow_iter=-1,
                cur_hysteresis=max(1, hysteresis - saved.get("overflows", 0)),
                scale_factor=2.0,
                scale_window=fp16.get("loss_scale_window", 1000),
                min_scale=fp16.get("min_loss_scale", 1),
                delayed_shift=hysteresis,
                consecutive_hysteresis=fp16.get("consecutive_hysteresis", False),
                raise_error_at_min_scale=True,
                dynamic=True,
                dtype=torch.float16,
            )
        return {"loss_scaler": scaler, "dynamic_loss_scale": dynamic, "overflow": False}

    def _unsharded_optimizer(self) -> dict[str, Any]:
        if self.dtype.itemsize > 2:
            return self.flats.by_position()
        scaler = self._scaler()
        record = {"cur_iter": 0, **vars(scaler.pop("loss_scaler")), **scaler}
        if self.optimizer.type == "FusedAdam":  # Upstream flattens the groups of this optimizer alone.
            masters, inner = self.flats.of_rank(0)
            clipping = self.config.get("gradient_clipping")
            record["clip_grad"] = clipping if isinstance(clipping, int | float) else 1.0
            return {**record, "fp32_groups_flat": masters, "optimizer_state_dict": inner}
        shaped = [[self.flats.master(name).read(torch.float32) for name in names] for names, _ in self.optimizer.groups]
        return {**record, "fp32_groups": shaped, "optimizer_state_dict": self.flats.by_position()}
