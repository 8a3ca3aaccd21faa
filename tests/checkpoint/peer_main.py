"""Run by upstream's interpreter, once for each rank: python peer_main.py JOBS.json

A job trains to step 2 and saves, or loads; either way it then trains to the end and records the weights.
"""

import json
import sys
from pathlib import Path

import forms
import kit
import torch
import torch.distributed as dist

import deepspeed
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


def save(folder, engine, universal=False, step=2):
    engine = kit.train(kit.make_engine(**engine), step)
    engine.save_checkpoint(folder, client_state={"epoch": 7})
    if universal and dist.get_rank() == 0:
        sys.argv[1:] = ["--input_folder", f"{folder}/global_step2", "--output_folder", f"{folder}/universal"]
        sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1", "--inject_missing_state"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()
    return finish(engine)


def load(folder, engine):
    engine = kit.make_engine(**engine)
    _, client_state = engine.load_checkpoint(folder)
    return {"epoch": client_state.get("epoch"), **finish(engine)}


def named(folder, kind, stage):
    kit.named_losses(engine := kit.named_engine(kind, stage), 4)
    engine.save_checkpoint(folder)
    return kit.named_losses(engine, 4)


def to_fp32(folder):
    return get_fp32_state_dict_from_zero_checkpoint(folder)


def finish(engine):
    record = {"step": engine.global_steps, "before": kit.weights(engine)}
    record["after"] = kit.weights(kit.train(engine, kit.STEPS))
    return {**record, "scale": engine.optimizer.loss_scale if engine.fp16_enabled() else None}


if __name__ == "__main__":
    assert "indep" not in deepspeed.__version__
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Its compilation takes minutes, and gloo will do.
    deepspeed.init_distributed("gloo")
    # Upstream's experts gather a tensor into a flat one, which gloo refuses.
    gather = deepspeed.comm.all_gather_into_tensor
    deepspeed.comm.all_gather_into_tensor = lambda whole, own, *rest, **more: gather(whole, own.view(-1), *rest, **more)
    jobs = Path(sys.argv[1])
    actions = {"save": save, "load": load, "named": named, "to_fp32": to_fp32, "form": forms.save_and_go_on}
    records = {}
    for name, (action, arguments) in json.loads(jobs.read_text()).items():
        print(f"job {name}", flush=True)
        records[name] = actions[action](**arguments)
    if dist.get_rank() == 0:
        torch.save(records, jobs.with_suffix(".pt"))
    dist.barrier()
