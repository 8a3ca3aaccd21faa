"""Finds a transformers config, and builds its model on the meta device."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from deepspeed._config.files import read_config
from deepspeed._utils.init_on_device import OnDevice

# For a config that names no class of transformers. The first that knows its model type is taken.
_KINDS = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModel",
)


class PlanError(Exception):
    """The command's input is at fault."""


def cause(error: Exception) -> str:
    """On one line. Some of transformers' errors go on to list every model that it knows."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}{'...' if len(text) > 400 else ''}"


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise PlanError(f"ds_plan needs transformers (pip install transformers): {error}") from error
    return transformers


def load_config(source: str, trust_remote_code: bool = False) -> Any:
    """From a file, a folder with a config.json, or a name on the hub."""
    path = Path(os.path.expanduser(source))
    if not path.exists():
        if source.startswith((".", "/", "~")) or source.lower().endswith(".json") or source.count("/") > 1:
            raise PlanError(f"{source} does not exist")
        return _parse(source, trust_remote_code, f"{source} is no file or folder, and cannot be had from the hub")
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        adapter = "; it holds an adapter, so name the base model" if (path / "adapter_config.json").exists() else ""
        raise PlanError(f"{source} has no config.json{adapter}")
    values = read_config(file)
    if not isinstance(values.get("model_type"), str):
        raise PlanError(f'{file} has no "model_type", so it is not the config of a transformers model')
    failure = f"transformers cannot use {file}"
    if trust_remote_code and "auto_map" in values:  # The code lies beside the file.
        return _parse(str(file.parent), True, failure, _configuration_file=file.name)
    with tempfile.TemporaryDirectory() as folder:  # transformers reads only strict JSON in UTF-8.
        Path(folder, "config.json").write_text(json.dumps(values))
        return _parse(folder, False, failure)


def _parse(source: str, trust_remote_code: bool, failure: str, **options: Any) -> Any:
    transformers = _transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code, **options)
        # Some configs, T5's among them, tie the head whatever the file says, and leave it to the weights to part it.
        saved, _ = transformers.PretrainedConfig.get_config_dict(source, **options)
        config.has_own_head = saved.get("tie_word_embeddings") is False
        return config
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise PlanError("this model comes with its own code; to run that, pass --trust_remote_code") from error
        raise PlanError(f"{failure}. {cause(error)}") from error


def build_model(config: Any, dtype: torch.dtype, attention: str | None = None, trust_remote_code: bool = False) -> Any:
    """The model of a config, on the meta device."""
    if config._attn_implementation not in (None, "eager", "sdpa"):  # It need not be installed here: sdpa stands in.
        config._attn_implementation = None
    text = config.get_text_config()
    if isinstance(layers := getattr(text, "num_hidden_layers", None), int) and layers < 1:
        raise PlanError(f"the config gives {layers} as the number of layers")
    if getattr(text, "pad_token_id", 0) is None:  # A classifier needs one, which programs take from the tokenizer.
        text.pad_token_id = 0
    model = _construct(config, dtype, attention, trust_remote_code).to(dtype)
    if getattr(config, "has_own_head", False) and isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    return model


def _construct(config: Any, dtype: torch.dtype, attention: str | None, trust_remote_code: bool) -> Any:
    """The class that the config names, or else the language model of its type."""
    transformers = _transformers()
    options = {"attn_implementation": attention} if attention else {}
    remote = [kind for kind in _KINDS if trust_remote_code and kind in getattr(config, "auto_map", {})]
    try:
        with OnDevice(dtype):
            if remote:
                return getattr(transformers, remote[0]).from_config(config, trust_remote_code=True, **options)
            for name in config.architectures or ():
                if hasattr(transformers, name):
                    return getattr(transformers, name)._from_config(config, **options)
            for auto in (getattr(transformers, kind) for kind in _KINDS if hasattr(transformers, kind)):
                if type(config) in auto._model_mapping:
                    return auto.from_config(config, trust_remote_code=False, **options)
    except Exception as error:
        raise PlanError(f"transformers cannot build a model from this config. {cause(error)}") from error
    raise PlanError(f'transformers has no model for the type {config.model_type!r}; name its class in "architectures"')


def set_checkpointing(model: Any) -> None:
    """Switch on transformers' gradient checkpointing, under either of its names."""
    if not model.supports_gradient_checkpointing:
        raise PlanError(f"{type(model).__name__} has no gradient checkpointing")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
