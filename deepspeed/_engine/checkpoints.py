"""The engine's methods that save and load. docs/checkpoints.md describes them, and checkpoint/ does the work."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from deepspeed._sharding import GatheredParameters
from deepspeed._utils.logging import warn_once
from deepspeed._utils.signals import signals_held_back
from deepspeed._utils.turns import in_turn
from deepspeed._version import __version__
from deepspeed.checkpoint import consolidate, loading, saving
from deepspeed.checkpoint.state import COUNTERS
from deepspeed.checkpoint.training_state import TrainingState
from deepspeed.checkpoint.upstream.names import model_file

from .checkpoint_engine import CheckpointEngine, TorchCheckpointEngine
from .dataloader import position_of
from .queries import Queries

Path = str | os.PathLike


class Checkpoints(Queries):
    """The part of the engine that saves and loads."""

    _checkpoint_engine: CheckpointEngine
    config: dict[str, Any]
    dp_world_size: int
    lr_scheduler: Any
    mp_world_size: int
    pipeline_parallelism: bool
    training_dataloader: Any

    def _training_state(self) -> TrainingState:
        model_parallel_rank = None
        if self.mpu is not None:
            grid = self._grid
            model_parallel_rank = grid.get_tensor_model_parallel_rank() if grid.pipe else self.get_model_parallel_rank()
        position = position_of(self.training_dataloader)
        return TrainingState(
            module=self.module,
            sharding=self._sharding,
            scheduler=self.lr_scheduler,
            counters={name: int(getattr(self, name)) for name in COUNTERS},
            config=self._config,
            client_config=self.config,
            grid=self._grid,
            model_parallel_rank=model_parallel_rank,
            is_tensor_parallel=self.autotp_size() > 1,
            owner=self,
            loader=position.saved() if position else None,
        )

    @in_turn
    def save_checkpoint(
        self,
        save_dir: Path,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. Save all that a run needs to go on, in a form that loads at any stage and number of ranks.

        A save that fails leaves earlier checkpoints as they were. Handlers of stop signals run once it is over, so they
        may save too.

        Args:
            save_dir: The folder that holds the run's checkpoints.
            tag: The name of this one's folder in it; by default "global_step" and the number of updates.
            client_state: The program's own values, which `load_checkpoint` returns.
            save_latest: Write the tag to the file `latest`, where a load without a tag looks.
            exclude_frozen_parameters: Leave out the parameters that need no gradient.

        Returns:
            True. A failure raises.
        """
        with signals_held_back():
            state = self._training_state()
            return saving.save_checkpoint(state, save_dir, tag, client_state, save_latest, exclude_frozen_parameters)

    # SwissArmyTransformer saves through the next two, which it calls on the first data-parallel rank alone.

    def _create_checkpoint_file(self, save_dir: Path, tag: Any, zero_checkpoint: bool) -> bool:
        os.makedirs(os.path.join(save_dir, str(tag)), exist_ok=True)
        return True

    @in_turn
    def _save_checkpoint(
        self,
        save_dir: Path,
        tag: Any,
        client_state: dict[str, Any] | None = None,
        exclude_frozen_parameters: bool = False,
    ) -> None:
        """Write upstream's model file and nothing else, with no help from other ranks."""
        if self.get_data_parallel_rank():
            return
        state = self._training_state()
        state.check_whole()
        content = {
            "module": self.module_state_dict(exclude_frozen_parameters=exclude_frozen_parameters),
            "lr_scheduler": self.lr_scheduler.state_dict() if hasattr(self.lr_scheduler, "state_dict") else None,
            **state.counters,
            "dp_world_size": self.dp_world_size,
            "mp_world_size": self.mp_world_size,
            "ds_version": __version__,
            **(client_state or {}),
        }
        path = os.path.join(save_dir, str(tag), model_file(self.get_model_parallel_rank(), None))
        TorchCheckpointEngine().save(content, path)

    @in_turn
    def load_checkpoint(
        self,
        load_dir: Path,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        load_client_state: bool = True,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Collective. Go on from a checkpoint that this package or upstream saved.

        Args:
            load_dir: The folder that was given to `save_checkpoint`.
            tag: Which checkpoint in it; by default the latest.
            load_module_strict: Raise if the checkpoint's names and the model's differ.
            load_optimizer_states: Restore the optimizer too.
            load_lr_scheduler_states: Restore the scheduler too.
            load_module_only: Restore the weights and nothing else.
            custom_load_fn: Is called as `custom_load_fn(src=state_dict, dst=module)`, and loads the weights itself.
            load_client_state: Read the values that the program saved.

        Returns:
            The checkpoint's path and its client state, or (None, None) if the folder has no checkpoint.
        """
        with signals_held_back():
            state = self._training_state()
            loaded = loading.load_checkpoint(
                state,
                load_dir,
                tag,
                load_module_strict,
                load_optimizer_states,
                load_lr_scheduler_states,
                load_module_only,
                custom_load_fn,
                load_client_state,
            )
            for name, count in state.counters.items():
                setattr(self, name, count)
            if load_module_only and loaded[0] is not None:
                self._sharding.clear_after_failure()
            position = position_of(self.training_dataloader)
            if position is not None and loaded[0] is not None and not load_module_only:
                # A pipeline takes a whole window's batches before its step. So may a program with a resized window.
                takes_window = self.pipeline_parallelism or state.window_was_resized
                position.load(state.loader, self.gradient_accumulation_steps() if takes_window else 1)
        return loaded

    @in_turn
    def save_16bit_model(
        self, save_dir: Path, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        """Collective. Write the whole weights, in the dtype in which they train, to one file.

        Args:
            save_dir: The folder, which is made if need be.
            save_filename: The file's name in it.
            exclude_frozen_parameters: Leave out the parameters that need no gradient.

        Returns:
            Whether the file was written.
        """
        with signals_held_back():
            state = self._training_state()
            return consolidate.save_16bit_model(state, save_dir, save_filename, exclude_frozen_parameters)

    save_fp16_model = save_16bit_model

    @in_turn
    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        return consolidate.consolidated_state_dict(self._training_state(), exclude_frozen_parameters)

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        return self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The module's own `state_dict()`, with this rank's part of whatever is divided among ranks.

        Args:
            destination, prefix, keep_vars: As in torch.
            exclude_frozen_parameters: Leave out the parameters that need no gradient.
        """
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, param in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    @in_turn
    def load_module_state_dict(
        self,
        checkpoint: dict[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., Any] | None = None,
        fetch_z3_params: bool = False,
        z3_params_to_fetch: Iterable[nn.Parameter] | None = None,
        allowed_missing_keys: Iterable[str] | None = None,
    ) -> None:
        """Load whole weights into the module. It is collective at stage 3.

        Args:
            checkpoint: A dict with the state dict under "module".
            strict: Raise if its names and the model's differ.
            custom_load_fn: Is called as `custom_load_fn(src=state_dict, dst=module)`, and loads the weights itself.
            fetch_z3_params: At stage 3, take the first rank's values.
            z3_params_to_fetch: The same, for these parameters.
            allowed_missing_keys: Names that may be missing although `strict` is set.
        """
        if sharded := self._sharding.stage == 3:
            self._sharding.flush("load_module_state_dict()")  # Ranks that lag still read this one's shards.
        fetched = list(self.module.parameters() if fetch_z3_params else z3_params_to_fetch or ())
        if custom_load_fn is not None:
            fetched = list(self.module.parameters())
        source = 0 if fetch_z3_params or z3_params_to_fetch else None
        with GatheredParameters(fetched, source, enabled=sharded):
            if custom_load_fn is not None:
                custom_load_fn(src=checkpoint["module"], dst=self.module)
                return
            excused = set(allowed_missing_keys or ())
            found = self.module.load_state_dict(checkpoint["module"], strict=strict and not excused)
        if strict and excused:
            missing = [name for name in found.missing_keys if name not in excused]
            if missing or found.unexpected_keys:
                raise RuntimeError(f"the state dict lacks {missing}, and has the unknown {found.unexpected_keys}")

    @property
    def checkpoint_engine(self) -> CheckpointEngine:
        """Saves and loads files of the program's own. The engine's checkpoints do not go through it."""
        return self._checkpoint_engine

    @checkpoint_engine.setter
    def checkpoint_engine(self, given: CheckpointEngine) -> None:
        if type(given) is not TorchCheckpointEngine:
            warn_once(f"save_checkpoint() writes its own files, and will not call the {type(given).__name__}")
        self._checkpoint_engine = given
