"""A file for each layer of a pipeline, under upstream's names, for programs that bring or take weights that way."""

import glob
import os
from collections.abc import Iterator
from typing import Any

from torch import nn

from deepspeed.checkpoint.utils import clone_tensors_for_torch_save

from .topology import PipelineParallelGrid


class LayerFiles:
    """A part of `PipelineModule`. The engine's own checkpoints do not use it."""

    _grid: PipelineParallelGrid
    _local_start: int
    forward_funcs: list[Any]

    def _layers(self) -> Iterator[tuple[int, nn.Module]]:
        for local, layer in enumerate(self.forward_funcs):
            if isinstance(layer, nn.Module):
                yield local, layer
            elif (tied := getattr(layer, "args", None)) and isinstance(tied[0], nn.Module):  # It has a `forward_fn`.
                yield local, tied[0]

    def ckpt_prefix(self, checkpoints_path: str, tag: Any) -> str:
        """The start of the names of this rank's files in a tag folder, from its place on every axis but the data's.

        Args:
            checkpoints_path: The folder that holds the tags.
            tag: The checkpoint's tag.
        """
        place = self._grid.topology().get_rank_repr(self._grid.global_rank, omit_axes=["data"])
        return os.path.join(checkpoints_path, str(tag), "-".join(filter(None, ["module", place])))

    def ckpt_layer_path(self, ckpt_dir: str, local_layer_idx: int) -> str:
        """This rank's file for a layer.

        Args:
            ckpt_dir: The tag folder.
            local_layer_idx: The layer's place, counted from the start of this stage.
        """
        place = self._grid.topology().get_rank_repr(self._grid.global_rank)
        parts = [f"layer_{self._local_start + local_layer_idx:02}", place, "model_states.pt"]
        return os.path.join(ckpt_dir, "-".join(filter(None, parts)))

    def ckpt_layer_path_list(self, ckpt_dir: str, local_layer_idx: int) -> list[str]:
        """The files that exist for a layer, one for each tensor-parallel rank.

        Args:
            ckpt_dir: The tag folder.
            local_layer_idx: The layer's place, counted from the start of this stage.
        """
        start = os.path.join(ckpt_dir, f"layer_{self._local_start + local_layer_idx:02}-")
        return sorted(glob.glob(f"{glob.escape(start)}*model_states.pt"))

    def save_state_dict(self, save_dir: str, checkpoint_engine: Any, exclude_frozen_params: bool = False) -> None:
        """Write a file for each of this stage's layers. The first data-parallel rank does the writing.

        Args:
            save_dir: The tag folder.
            checkpoint_engine: What writes a file, such as a `TorchCheckpointEngine`.
            exclude_frozen_params: Leave out the parameters that require no gradient.
        """
        if self._grid.data_parallel_id:
            return
        checkpoint_engine.makedirs(save_dir, exist_ok=True)
        for local, layer in self._layers():
            state = layer.state_dict()
            for name, param in layer.named_parameters(remove_duplicate=False):
                if exclude_frozen_params and not param.requires_grad:
                    state.pop(name, None)
            checkpoint_engine.save(clone_tensors_for_torch_save(state), self.ckpt_layer_path(save_dir, local))

    def load_state_dir(self, load_dir: str, checkpoint_engine: Any, strict: bool = True) -> None:
        """Read this stage's layers from files of the same tensor-parallel size.

        Args:
            load_dir: The tag folder.
            checkpoint_engine: What reads a file, such as a `TorchCheckpointEngine`.
            strict: As in torch's `load_state_dict`. If false, a layer may also have no file.
        """
        slices = self._grid.slice_parallel_size
        for local, layer in self._layers():
            files = self.ckpt_layer_path_list(load_dir, local)
            if not files and not (strict and layer.state_dict()):
                continue
            if len(files) != slices:
                raise FileNotFoundError(
                    f"{load_dir} has {len(files)} file(s) for layer {self._local_start + local}, but this pipeline "
                    f"needs {slices}, such as {self.ckpt_layer_path(load_dir, local)}"
                )
            state = checkpoint_engine.load(files[self._grid.get_slice_parallel_rank()], map_location="cpu")
            layer.load_state_dict(state, strict=strict)
