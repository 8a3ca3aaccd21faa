"""Upstream's names for the parts of a config. Each is a view of a key that has its JSON name here."""

import json
import os
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from deepspeed._utils.logging import logger

from .base import Section, Status


def _view(key: str) -> Any:
    return property(attrgetter(key), doc=f"The config's `{key}`.")


class ConfigViews(Section):
    """The base of the parsed config."""

    _raw: Any = None

    activation_checkpointing_config = _view("activation_checkpointing")
    bfloat16_config = _view("bf16")
    compile_config = _view("compile")
    float16_config = _view("fp16")
    flops_profiler_config = _view("flops_profiler")
    grad_accum_dtype = _view("data_types.grad_accum_dtype")
    buffer_dtype = _view("data_types.buffer_dtype")
    keep_in_fp32_modules = _view("data_types.keep_in_fp32_modules")
    load_universal_checkpoint = _view("checkpoint.load_universal")
    tensor_parallel_config = _view("tensor_parallel")
    torch_autocast_dtype = _view("torch_autocast.dtype")
    torch_autocast_enabled = _view("torch_autocast.enabled")
    torch_autocast_lower_precision_safe_modules = _view("torch_autocast.lower_precision_safe_modules")
    use_node_local_storage = _view("checkpoint.use_node_local_storage")

    @property
    def aio_config(self) -> dict[str, Any]:
        """The `aio` section, as a dict."""
        return vars(self)["aio"].model_dump(exclude={"thread_count"})

    @property
    def comms_config(self) -> SimpleNamespace:
        """The `comms_logger` section, and whether it is on."""
        section = vars(self)["comms_logger"]
        return SimpleNamespace(comms_logger=section, comms_logger_enabled=section.enabled)

    @property
    def global_rank(self) -> int:
        """This process's rank in the job."""
        return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))

    def describe(self, title: str) -> str:
        """The value of every key that has an effect, apart from secrets, under a title.

        Args:
            title: The first line.
        """
        lines = [f"{name} = {value!r}" for name, value, field in self.settings(Status.WORKS) if field.repr]
        return "\n  ".join([f"{title}:", *lines])

    def print(self, name: str) -> None:
        """Log the value of every key that has an effect.

        Args:
            name: The title above them.
        """
        logger.info(self.describe(name))

    def print_user_config(self) -> None:
        """Log the config as it was given, apart from secrets."""
        logger.info(json.dumps(_without_secrets(self._raw), indent=2, default=str))


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): "..." if key == "api_key" else _without_secrets(inner) for key, inner in value.items()}
