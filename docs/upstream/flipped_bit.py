"""A checkpoint with a flipped bit loads without complaint

All weights are 1.5 when they are saved. One bit of one of them is then flipped on the disk.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 flipped_bit.py
Expected: an error that names the damaged file
Actual: loaded, and the weights begin [-1.5, 1.5, 1.5]

Fault: `TorchCheckpointEngine.load` in `deepspeed/runtime/checkpoint_engine/torch_checkpoint_engine.py` returns whatever
`torch.load` reads, and that does not verify the tensors' bytes.

Fix: Record a checksum of each file when saving. When loading, verify them before any weight changes, share the verdict
among the ranks, and raise on all of them with the file's name.
"""

import struct
import sys
import tempfile
from pathlib import Path

import torch

import deepspeed


def new_engine(value):
    model = torch.nn.Linear(64, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


deepspeed.init_distributed("gloo")
expected = "an error that names the damaged file"
with tempfile.TemporaryDirectory() as folder:
    new_engine(1.5).save_checkpoint(folder, tag="saved")
    weights = struct.pack("f", 1.5) * 64
    (path,) = (path for path in Path(folder).rglob("*") if path.is_file() and weights in path.read_bytes())
    content = bytearray(path.read_bytes())
    content[content.index(weights) + 3] ^= 0x80
    path.write_bytes(content)

    engine = new_engine(0.0)
    try:
        engine.load_checkpoint(folder)
    except Exception as error:
        actual = expected if path.name in str(error) else repr(error)
    else:
        actual = f"loaded, and the weights begin {engine(torch.eye(64)).flatten()[:3].tolist()}"
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
