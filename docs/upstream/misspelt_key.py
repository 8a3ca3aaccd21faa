"""A misspelt top-level config key is ignored, and training goes on with the default

Misspelt keys inside `zero_optimization` and `bf16` are refused already. Top-level values go unchecked as well:
a number in quotes fails later, with a TypeError that does not name its key.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 misspelt_key.py
Expected: ['refused by name', 'refused by name', 'refused by name']
Actual: ['zero_optimization_stage is 0', 'gradient_clipping is 1.0', 'gradient_accumulation_steps is 1']

Fault: `DeepSpeedConfig._initialize_params` in `deepspeed/runtime/config.py` looks up each key that it knows, with a
default, and never looks at the rest.

Fix: Check the top level against a schema, as the sections are. Since clients keep keys of their own there, refuse only
an unknown key that is close to a known one, and suggest that one.
"""

import sys

import torch

import deepspeed


def outcome(key, value, setting):
    model = torch.nn.Linear(1, 1)
    config = {"train_micro_batch_size_per_gpu": 1, key: value}
    try:
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    except Exception as error:
        if key not in str(error):
            raise
        return "refused by name"
    return f"{setting} is {getattr(engine, setting)()}"


deepspeed.init_distributed("gloo")
expected = ["refused by name"] * 3
actual = [
    outcome("zero_optimisation", {"stage": 2}, "zero_optimization_stage"),
    outcome("gradient_cliping", 5.0, "gradient_clipping"),
    outcome("gradient_acumulation_steps", 8, "gradient_accumulation_steps"),
]
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
