"""initialize fails on a model in the channels-last format

A convolution is converted with `to(memory_format=torch.channels_last)`. The program prints how far its output is from
plain PyTorch's after one step.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 channels_last.py
Expected: {'stage 0': 0.0, 'stage 1': 0.0, 'stage 2': 0.0, 'stage 3': 0.0}
Actual: {'stage 0': 'RuntimeError', 'stage 1': 'RuntimeError', 'stage 2': 'RuntimeError', 'stage 3': 'RuntimeError'}

Fault: `view_as_uint8` in `deepspeed/runtime/utils.py` views each parameter as bytes for the first broadcast, which
torch allows only if the last dimension has stride 1.

Fix: Broadcast a contiguous copy of such a parameter, and copy the result back.
"""

import copy
import sys

import torch

import deepspeed


def error_of(stage):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 4, 2, bias=False).to(memory_format=torch.channels_last)
    plain = copy.deepcopy(model)
    batch = torch.randn(1, 3, 4, 4)
    plain(batch).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    try:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(batch).sum())
        engine.step()
    except Exception as error:
        return type(error).__name__
    return round((engine(batch) - plain(batch)).abs().max().item(), 2)


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": error_of(stage) for stage in range(4)}
expected = dict.fromkeys(actual, 0.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
