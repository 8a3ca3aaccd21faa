"""From stage 1 on, a parameter that was frozen during initialize never trains

The optimizer holds a weight and a frozen bias. The bias is thawed after `initialize`, as in gradual unfreezing.
The program prints the bias, at first 0, after one SGD step of size 1.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 thawed_parameter.py
Expected: {'stage 0': -1.0, 'stage 1': -1.0, 'stage 2': -1.0, 'stage 3': -1.0}
Actual: {'stage 0': -1.0, 'stage 1': 0.0, 'stage 2': 0.0, 'stage 3': 0.0}

Fault: `DeepSpeedZeroOptimizer.__init__` in `deepspeed/runtime/zero/stage_1_and_2.py` and
`DeepSpeedZeroOptimizer_Stage3._get_trainable_parameter_groups` in `deepspeed/runtime/zero/stage3.py` drop frozen
parameters from the optimizer's groups for good. Nothing looks at them again.

Fix: Remember the dropped parameters, and check them before each forward. Give one that has thawed a master, a gradient
hook and its place in its group. Short of that, raise an error that names it.
"""

import sys

import torch

import deepspeed


def bias_after_thaw(stage):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.bias).requires_grad_(False)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    model.bias.requires_grad_(True)
    engine.backward(engine(torch.ones(1, 1)).sum())
    engine.step()
    return engine(torch.zeros(1, 1)).item()


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": bias_after_thaw(stage) for stage in range(4)}
expected = dict.fromkeys(actual, -1.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
