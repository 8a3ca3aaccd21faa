"""A save that fails part-way destroys the good checkpoint under the same tag

A limit on file size cuts the second save short, as a full disk would. A rank that is killed has the same effect.

Kind: lost data
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 failed_overwrite.py
Expected: the first checkpoint loads
Actual: RuntimeError('PytorchStreamReader failed reading zip archive: failed finding central directory. ...

Fault: `TorchCheckpointEngine.save` in `deepspeed/runtime/checkpoint_engine/torch_checkpoint_engine.py` writes straight
to the final path, which truncates the old file. Its `commit` does nothing.

Fix: Write the new files beside the old ones and sync them. Once every rank has finished, switch to them with a single
rename, and only then remove the old files.
"""

import resource
import sys
import tempfile

import torch

import deepspeed

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(128, 128, bias=False)
first_weight = model.weight.detach().clone()
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)

expected = "the first checkpoint loads"
with tempfile.TemporaryDirectory() as folder:
    engine.save_checkpoint(folder, tag="last")
    engine.backward(engine(torch.ones(1, 128)).sum())
    engine.step()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        engine.save_checkpoint(folder, tag="last")
    except (OSError, RuntimeError):
        pass
    else:
        sys.exit("the second save was meant to fail")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    try:
        engine.load_checkpoint(folder)
        actual = expected if torch.equal(model.weight, first_weight) else "other weights load"
    except RuntimeError as error:
        actual = repr(error)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
