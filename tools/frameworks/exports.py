"""Opens what a framework exported as its user would, and measures how far two exports are apart."""

from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

Weights = dict[str, torch.Tensor]


def load(source: str) -> Weights:
    """The weights of a whole model. It raises if the files lack one."""
    return _opened(source).state_dict()


def _opened(source: str) -> transformers.PreTrainedModel:
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])
    model, report = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"{source} lacks {sorted(report['missing_keys'])}")
    return model


def load_export(export: Path, base: str) -> Weights:
    """An adapter is merged into `base`. A reward model's head comes along."""
    if not (export / "adapter_config.json").exists():
        return load(str(export))
    weights = peft.PeftModel.from_pretrained(_opened(base), export).merge_and_unload().state_dict()
    if (export / "value_head.safetensors").exists():
        weights |= load_file(export / "value_head.safetensors")
    return weights


def distance(found: Weights, expected: Weights, start: Weights) -> float:
    """The norm of their difference, as a share of how far training moved the expected weights from the start."""
    if found.keys() != expected.keys():
        raise ValueError(f"only one of the exports has {sorted(found.keys() ^ expected.keys())}")
    apart = sum(float((found[name] - expected[name]).square().sum()) for name in expected)
    moved = sum(float((start[name] - expected[name]).square().sum()) for name in start)
    if not moved:
        raise ValueError("training changed no weight")
    return (apart / moved) ** 0.5
