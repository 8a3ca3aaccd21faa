"""ds_plan's peak memory beside the peak that is measured when its configs train, on CPU ranks.

    python benchmarks/planning.py --ranks 2

The measure is the most that torch's allocator has handed out on any rank, from building the model through two updates:
what `torch.cuda.max_memory_allocated` tells on a GPU. With offload it is the GPU's and the host's memory together.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", KINETO_LOG_LEVEL="6")
if __name__ == "__main__":  # It borrows the tests' ranks and their stand-in for a device.
    sys.path[0] = str(Path(__file__).resolve().parents[1] / "tests")

import torch
import transformers
from ranks import run_ranks
from torch.profiler import ProfilerActivity, profile

import deepspeed
from deepspeed._comm.shared_memory import SharedMemoryTransport
from deepspeed._comm.streams import Pending, streams_for
from deepspeed._planning.estimates import Choice, model_states
from deepspeed._planning.models import build_model, set_checkpointing
from deepspeed._planning.peak import CHOICES, DTYPES, Job, Planner
from deepspeed._planning.trace import trace

_LLAMA = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_key_value_heads": 2}
_LLAMA |= {"num_hidden_layers": 6, "vocab_size": 4000}
_GPT2 = {"n_embd": 384, "n_head": 6, "n_layer": 4, "vocab_size": 12000, "attn_pdrop": 0.0}  # A CPU fuses no dropout.
# The type of model, its config, precision, micro-batch, sequence length, accumulation, and gradient checkpointing.
WORKLOADS = {
    "Llama, bf16, 1 x 32": ("llama", _LLAMA, "bf16", 1, 32, 1, False),
    "Llama, fp32, 4 x 256": ("llama", _LLAMA, "fp32", 4, 256, 1, False),
    "Llama, fp32, 4 x 256, checkpointing": ("llama", _LLAMA, "fp32", 4, 256, 1, True),
    "GPT-2, fp32, 2 x 128, accumulation 2": ("gpt2", _GPT2, "fp32", 2, 128, 2, False),
    "Mixtral, fp32, 1 x 128": (
        "mixtral",
        _LLAMA | {"num_hidden_layers": 3, "num_local_experts": 4},
        "fp32",
        1,
        128,
        1,
        False,
    ),
}


def like_a_gpu() -> None:
    """No pool of idle buffers, a bucket that lasts until its reduction is waited for, and a host of its own."""
    reduce_scatter = SharedMemoryTransport.reduce_scatter

    def in_flight(self: Any, buffer: torch.Tensor, out: torch.Tensor, add: bool) -> Pending:
        reduce_scatter(self, buffer, out, add)
        return Pending(lambda kept=buffer: None)

    SharedMemoryTransport.empty = lambda self, numel, dtype: torch.empty(numel, dtype=dtype)
    SharedMemoryTransport.reduce_scatter = in_flight
    streams_for().apart = True


def measure(config: Any, ds_config: dict[str, Any], job: Job, seq_len: int, checkpointing: bool) -> int:
    like_a_gpu()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as allocator:
        with deepspeed.zero.Init(config_dict_or_path=ds_config, enabled=ds_config["zero_optimization"]["stage"] == 3):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[job.precision])
        if checkpointing:
            set_checkpointing(model)
        engine = deepspeed.initialize(model=model.train(), config=ds_config)[0]
        for _ in range(2 * job.accumulation):
            ids = torch.randint(config.vocab_size, (job.micro_batch, seq_len))
            engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
            engine.step()
    events = [event for event in allocator.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def compare(workload: tuple, choices: list[Choice], ranks: int) -> list[tuple[int, int]]:
    """Predicted and measured bytes."""
    kind, values, precision, micro_batch, seq_len, accumulation, checkpointing = workload
    config = transformers.AutoConfig.for_model(kind, **values)
    job = Job(ranks, 1, micro_batch, accumulation, precision)
    model = build_model(config, DTYPES[precision])
    if checkpointing:
        set_checkpointing(model)
    planner, pairs = Planner(model, trace(model, micro_batch, seq_len), job), []
    for choice in choices:
        host = model_states(planner.counts, choice, ranks, DTYPES[precision].itemsize).host
        peaks = run_ranks(measure, config, planner.config(choice), job, seq_len, checkpointing, world=ranks)
        pairs.append((planner.needs(choice).gpu + host, max(peaks)))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, choices=range(2, 17), default=2, metavar="N")
    parser.add_argument("--only", default="", help="the workloads with this text in their names")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    deepspeed.logger.setLevel("ERROR")
    choices = [*CHOICES[:4], Choice(2, "cpu"), Choice(3, "cpu", "cpu")]
    titles = [f"Stage {choice.stage}{', offload' * (choice.optimizer != 'none')}" for choice in choices]
    print(f"| Predicted / measured MiB | {' | '.join(titles)} |\n{'| --- ' * (len(choices) + 1)}|")
    for name, workload in WORKLOADS.items():
        if options.only in name:
            pairs = compare(workload, choices, options.ranks)
            print(f"| {name} | {' | '.join(f'{a / 2**20:.0f} / {b / 2**20:.0f}' for a, b in pairs)} |", flush=True)


if __name__ == "__main__":
    main()
