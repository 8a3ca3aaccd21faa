"""The next step undoes load_state_dict, and edits made under GatheredParameters

A weight starts at 1 and is set to 5 after `initialize`, inside `GatheredParameters(modifier_rank=0)`. The program
prints it after one SGD step of size 1.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 undone_edit.py
Expected: {'stage 0': 4.0, 'stage 1': 4.0, 'stage 2': 4.0, 'stage 3, bf16': 4.0}
Actual: {'stage 0': 4.0, 'stage 1': 0.0, 'stage 2': 0.0, 'stage 3, bf16': 0.0}

Fault: `DeepSpeedZeroOptimizer.step` in `deepspeed/runtime/zero/stage_1_and_2.py` and
`DeepSpeedZeroOptimizer_Stage3._reassign_or_swap_out_partitioned_parameters` in `deepspeed/runtime/zero/stage3.py`
overwrite the weights with their fp32 masters. Neither `load_state_dict` nor leaving `GatheredParameters` updates those.

Fix: Copy an edited parameter into its master when `GatheredParameters` ends, and from a hook after `load_state_dict`.
A parameter's version counter shows other in-place edits, and can be checked before the step.
"""

import sys

import torch

import deepspeed


def weight_after_edit(stage, dtype=torch.float32):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    with deepspeed.zero.GatheredParameters([model.weight], modifier_rank=0):
        model.load_state_dict({"weight": torch.tensor([[5.0]])})
    one = torch.ones(1, 1, dtype=dtype)
    output = engine(one)
    assert output.item() == 5, "the edit did not reach the forward pass"
    engine.backward(output.sum())
    engine.step()
    return engine(one).item()


deepspeed.init_distributed("gloo")
actual = {f"stage {stage}": weight_after_edit(stage) for stage in (0, 1, 2)}
actual["stage 3, bf16"] = weight_after_edit(3, torch.bfloat16)
expected = dict.fromkeys(actual, 4.0)
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
