"""Loading a checkpoint under another ZeRO stage fails with errors that do not say why

Each checkpoint is loaded under a stage other than the one that saved it.

Kind: crash or hang
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 other_stage.py
Expected: {'2 to 3': 'loads or explains', '3 to 2': 'loads or explains', '2 to 0': 'loads or explains'}
Actual: {'2 to 3': 'AssertionError in check_ckpt_list', '3 to 2': 'AssertionError in check_ckpt_list', '2 to 0':
    'AttributeError in load_state_dict'}

Fault: `DeepSpeedEngine._load_checkpoint` in `deepspeed/runtime/engine.py` assumes that the checkpoint has the engine's
stage. Stage 3 names its files differently, so it finds none; and at stage 0 it hands the optimizer the None that a ZeRO
checkpoint keeps in place of the optimizer's state.

Fix: Record each parameter's ranges in the checkpoint, so that any stage can read the part that it needs. Short of that,
find the saved stage first, and raise an error that names both stages and the conversion to use.
"""

import sys
import tempfile
import traceback

import torch

import deepspeed


def new_engine(stage):
    model = torch.nn.Linear(4, 4)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def outcome(saved, loaded):
    first, second = new_engine(saved), new_engine(loaded)
    with tempfile.TemporaryDirectory() as folder:
        first.save_checkpoint(folder)
        try:
            second.load_checkpoint(folder)
        except Exception as error:
            if "stage" in str(error).lower():
                return "loads or explains"
            return f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}"
    return "loads or explains" if torch.equal(first(torch.eye(4)), second(torch.eye(4))) else "other weights"


deepspeed.init_distributed("gloo")
actual = {f"{saved} to {loaded}": outcome(saved, loaded) for saved, loaded in [(2, 3), (3, 2), (2, 0)]}
expected = dict.fromkeys(actual, "loads or explains")
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
