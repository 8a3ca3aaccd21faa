"""ds_plan's peak memory beside the peak that is measured when its configs train, on CPU ranks.

    python benchmarks/planning.py [--only Mixtral]

The measure is the most that torch's allocator has handed out on any rank, from building the model through two updates:
what `torch.cuda.max_memory_allocated` tells on a GPU. With offload it is the GPU's and the host's memory together.
"""

import argparse
import contextlib
import functools
import itertools
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", KINETO_LOG_LEVEL="6")
if __name__ == "__main__":  # It borrows the tests' ranks and their stand-in for a device.
    sys.path[0] = str(Path(__file__).resolve().parents[1] / "tests")

import torch
import transformers
import transformers.models.llama.modeling_llama  # The ranks inherit what this imports.
from ranks import run_ranks
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves, tree_map_only

import deepspeed
from deepspeed._comm import collectives
from deepspeed._comm.shared_memory import SharedMemoryTransport
from deepspeed._comm.streams import Pending, Streams, streams_for
from deepspeed._comm.transport import Transport
from deepspeed._planning.estimates import FORMS, Choice
from deepspeed._planning.job import Cluster, Job
from deepspeed._planning.models import build_model, set_checkpointing
from deepspeed._planning.peak import DTYPES
from deepspeed._planning.search import Limits, Search
from deepspeed.runtime.activation_checkpointing.offload_activations import CheckpointHiddenStatesOffload
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

_SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "num_key_value_heads": 2}
_LLAMA = {"model_type": "llama", **_SIZES, "num_hidden_layers": 6, "vocab_size": 4000}
_MIXTRAL = _LLAMA | {"model_type": "mixtral", "num_hidden_layers": 3, "num_local_experts": 4}
# A CPU fuses no dropout.
_GPT2 = {"model_type": "gpt2", "n_embd": 384, "n_head": 6, "n_layer": 4, "vocab_size": 12000, "attn_pdrop": 0.0}
_TWO = Cluster(gpus_per_node=2)
_SHORT = Job(_TWO, 1, 32)
_LONG = Job(_TWO, 2, 128, precision="fp32")
WORKLOADS = {
    "Llama, bf16, 1 x 32": (_LLAMA, _SHORT),
    "The same with `masters` state": (_LLAMA, replace(_SHORT, form=FORMS["masters"])),
    "With `16bit` state": (_LLAMA, replace(_SHORT, form=FORMS["16bit"])),
    "With `8bit` state": (_LLAMA, replace(_SHORT, form=FORMS["8bit"])),
    "With fp32 state, replicate 2 x shard 2": (_LLAMA, replace(_SHORT, cluster=Cluster(2, 2))),
    "Llama, fp32, 2 x 128": (_LLAMA, _LONG),
    "The same with checkpointing": (_LLAMA, replace(_LONG, checkpointing=True)),
    "With offloaded activations too": (_LLAMA, replace(_LONG, checkpointing=True, offloads_activations=True)),
    "With tensor 2 instead": (_LLAMA, replace(_LONG, tensor=2)),
    "With sequence 2 instead": (_LLAMA, replace(_LONG, sequence=2)),
    "GPT-2, fp32, 2 x 128, accumulation 2": (_GPT2, Job(_TWO, 2, 128, 2, "fp32")),
    "Mixtral, fp32, 1 x 128": (_MIXTRAL, Job(_TWO, 1, 128, precision="fp32")),
    "The same with expert 2": (_MIXTRAL, Job(_TWO, 1, 128, precision="fp32", expert=2)),
}


def like_a_gpu() -> None:
    """No pool of idle buffers, buffers that last until their transfer is waited for, and a host of its own."""
    reduce_scatter = SharedMemoryTransport.reduce_scatter

    def in_flight(self: Any, buffer: torch.Tensor, out: torch.Tensor, add: bool) -> Pending:
        reduce_scatter(self, buffer, out, add)
        return Pending(lambda kept=buffer: None)

    def aside(self: Any, lane: Any, job: Any, staged: bool = False) -> Pending:
        job()
        return Pending(lambda kept=job: None)

    Streams.aside = aside
    Transport.empty = SharedMemoryTransport.empty = lambda self, numel, dtype: torch.empty(numel, dtype=dtype)
    SharedMemoryTransport.reduce_scatter = in_flight
    streams_for().apart = True
    # The profiler does not see memory that is mapped directly, so offloaded activations are not counted.
    Streams.passing = lambda self, like: self.pages(like.nbytes, False).view(like.dtype).view(like.shape)


def hide_gloos_threads() -> None:
    """The profiler misses a free on another thread, so those threads get copies in memory that it never counts."""

    def uncounted(tensor: torch.Tensor) -> torch.Tensor:
        memory = torch.frombuffer(bytearray(tensor.nbytes + 8), dtype=torch.uint8)[: tensor.nbytes]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())

    def on_copies(collective: Any, output: Any, *args: Any, **kwargs: Any) -> Pending:
        copies = tree_map_only(torch.Tensor, uncounted, (output, *args))
        if work := collective(*copies, **kwargs):
            work.wait()
        for tensor, result in zip(tree_leaves(output), tree_leaves(copies[0]), strict=True):
            tensor.detach().copy_(result)
        return Pending()

    for name in ("all_gather", "all_reduce", "all_to_all_single", "broadcast", "scatter"):
        setattr(collectives, name, functools.partial(on_copies, getattr(collectives, name)))


def measure(config: Any, ds_config: dict[str, Any], job: Job) -> int:
    like_a_gpu()
    hide_gloos_threads()
    mpu = None
    length = job.seq_len // job.sequence
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as allocator:
        with deepspeed.zero.Init(config_dict_or_path=ds_config, enabled=ds_config["zero_optimization"]["stage"] == 3):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPES[job.precision])
        if job.checkpointing:
            set_checkpointing(model)
        if job.sequence > 1:
            mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", job.sequence, job.micro_batch)
        engine = deepspeed.initialize(model=model.train(), config=ds_config, mpu=mpu)[0]
        positions = torch.arange(length).repeat(job.micro_batch, 1) + length * (mpu.sequence.rank() if mpu else 0)
        torch.manual_seed(engine.get_data_parallel_rank())
        with CheckpointHiddenStatesOffload() if job.offloads_activations else contextlib.nullcontext():
            for _ in range(2 * job.accumulation):
                ids = torch.randint(config.vocab_size, (job.micro_batch, length))
                engine.backward(engine(input_ids=ids, labels=ids, position_ids=positions, use_cache=False).loss)
                engine.step()
    events = [event for event in allocator.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def compare(values: dict[str, Any], job: Job, choice: Choice) -> tuple[int, int]:
    """Predicted and measured bytes. With several nodes, each shards for itself."""
    config = transformers.AutoConfig.for_model(**values)
    planner = Search(build_model(config, DTYPES[job.precision]), Limits(0, None, False), None).planner(job)
    choice = replace(choice, form=job.form, shard_size=job.cluster.gpus_per_node if job.cluster.nodes > 1 else 0)
    peaks = run_ranks(measure, config, planner.config(choice), job, world=job.cluster.gpus, timeout=600)
    return planner.needs(choice).gpu + planner.states(choice).host, max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="the workloads whose names match this regular expression")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    deepspeed.logger.setLevel("ERROR")
    choices = [Choice(0), Choice(2), Choice(3), Choice(3, "cpu", "cpu")]
    titles = [f"Stage {choice.stage}{', offload' * (choice.optimizer != 'none')}" for choice in choices]
    print(f"| Predicted / measured MiB | {' | '.join(titles)} |\n{'| --- ' * (len(choices) + 1)}|")
    for name, (values, job) in WORKLOADS.items():
        if re.search(options.only, name):
            cells = []
            for choice in choices:
                needs_zero = job.form != FORMS["fp32"] or job.cluster.nodes > 1
                pair = compare(values, job, choice) if choice.stage or not needs_zero else ()
                cells.append(" / ".join(f"{nbytes / 2**20:.0f}" for nbytes in pair))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
