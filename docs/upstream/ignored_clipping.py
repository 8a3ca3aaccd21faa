"""From stage 1 on, torch's clip_grad_norm_ clips nothing, without a warning

The loop clips a gradient of 100 to 1 between `backward` and `step`, as most PyTorch loops do. The program prints how
far one SGD step at rate 1 moves the weight. The config's `gradient_clipping` is the intended way, but nothing says so
at run time.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 ignored_clipping.py
Expected: {'stage 0': 1.0, 'stage 1': 1.0, 'stage 2': 1.0, 'stage 3': 1.0}
Actual: {'stage 0': 1.0, 'stage 1': 100.0, 'stage 2': 100.0, 'stage 3': 100.0}

Fault: `DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue` in `deepspeed/runtime/zero/stage_1_and_2.py`
leaves `param.grad` as None at the end of backward, and so does stage 3. torch's function passes over such parameters
and returns a norm of 0.

Fix: Apply the call to the partitioned gradients. Short of that, warn when it is given parameters that ZeRO manages,
and name `gradient_clipping`.
"""

import sys

import torch

import deepspeed


def movement(stage):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    engine.backward(100 * engine(torch.ones(1, 1)).sum())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    engine.step()
    return round(-engine(torch.ones(1, 1)).item(), 3)


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": movement(stage) for stage in range(4)}
expected = dict.fromkeys(actual, 1.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
