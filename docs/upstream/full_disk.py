"""A save that runs out of room does not give the system's reason

A limit on file size stands in for a full disk.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 full_disk.py
Expected: an error that says "File too large"
Actual: RuntimeError('[enforce fail at inline_container.cc:672] . unexpected pos ...

Fault: `TorchCheckpointEngine.save` in `deepspeed/runtime/checkpoint_engine/torch_checkpoint_engine.py` gives
`torch.save` a path. Torch's own writer then reports a failed write as a wrong position in the archive.

Fix: Open the file in Python and keep the first OSError of a write. Raise that, with the file's name, on every rank.
"""

import errno
import os
import resource
import sys
import tempfile

import torch

import deepspeed

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(128, 128)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

reason = os.strerror(errno.EFBIG)
expected = f'an error that says "{reason}"'
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
with tempfile.TemporaryDirectory() as folder:
    resource.setrlimit(resource.RLIMIT_FSIZE, (16384, limits[1]))
    try:
        engine.save_checkpoint(folder)
        actual = "no error"
    except (OSError, RuntimeError) as error:
        actual = expected if reason in str(error) else repr(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
