"""The names by which configs, command lines and checkpoints refer to torch's dtypes."""

import torch

# The precisions in which a model can train, by their short names.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype_name(dtype: torch.dtype) -> str:
    """torch's name for a dtype, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def find_dtype(name: object) -> torch.dtype | None:
    """The dtype that a short name, one of torch's names or a dtype itself stands for. None if there is none."""
    word = str(name).strip().lower().removeprefix("torch.")
    found = DTYPES.get(word) or vars(torch).get(word)
    return found if isinstance(found, torch.dtype) else None
