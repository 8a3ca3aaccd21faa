"""Train one small Llama in each of the ways of docs/parallelism.md. All print the same losses. Needs transformers.

deepspeed --num_gpus 2 examples/parallel.py tensor
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import deepspeed
from deepspeed import comm
from deepspeed.runtime.sequence_parallel.ulysses_sp import (
    TiledFusedLogitsLoss,
    TiledMLP,
    UlyssesSPAttentionHF,
    UlyssesSPDataLoaderAdapter,
)

ROWS, LENGTH, TILES = 8, 128, 4  # A step trains on ROWS sequences, however they are shared out.
TEXT = torch.tensor(list(" ".join(topics.values()).encode()))


def summed_loss(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(head(hidden).flatten(0, -2), labels.flatten(), reduction="sum")


class Learner(nn.Module):
    def __init__(self, tiled: bool) -> None:
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
        self.llama, self.tiled = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes)), tiled
        for mlp in (layer.mlp for layer in self.llama.model.layers) if tiled else ():
            mlp.forward = lambda x, mlp=mlp: TiledMLP.apply(type(mlp).forward, mlp, x, TILES, list(mlp.parameters()))

    def forward(self, input_ids: Tensor, shift_labels: Tensor, position_ids: Tensor | None = None) -> Tensor:
        hidden, head = self.llama.model(input_ids, position_ids=position_ids).last_hidden_state, self.llama.lm_head
        if self.tiled:
            return TiledFusedLogitsLoss.apply(
                summed_loss, head, hidden, shift_labels, None, TILES, [head.weight], "sum"
            )
        return summed_loss(head, hidden, shift_labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["zero", "tensor", "sequence", "tiled", "hierarchical"])
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    kind, ranks = parser.parse_args().kind, int(os.environ.get("WORLD_SIZE", 1))
    if ranks not in (2, 4, 8):
        parser.error("start it on 2, 4 or 8 ranks")
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        os.environ.setdefault("DS_ACCELERATOR", "cpu")

    torch.manual_seed(0)
    model, mpu = Learner(tiled=kind == "tiled"), None
    rows = ROWS // (ranks // 2 if kind == "tensor" else ranks)  # That each rank loads.
    config = {
        "train_micro_batch_size_per_gpu": rows,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    }
    if kind == "tensor":
        config["tensor_parallel"] = {"autotp_size": 2}
    elif kind == "hierarchical":
        config["zero_optimization"]["zero_hpz_partition_size"] = 2
    elif kind == "sequence":
        mpu = UlyssesSPAttentionHF.register_with_transformers(model.llama, "sdpa", 2, rows)
        config["gradient_accumulation_steps"] = 2  # The group works through the batches of both its ranks.
    engine, *_ = deepspeed.initialize(model=model, config=config, mpu=mpu)

    # The two ranks of a tensor-parallel group load the same rows.
    first = rows * (engine.get_data_parallel_rank() if kind == "tensor" else comm.get_rank())
    for step, block in enumerate(TEXT.unfold(0, LENGTH + 1, LENGTH).split(ROWS)[:10], 1):
        own = block[first : first + rows].to(engine.device)
        batches = [{"input_ids": own[:, :-1], "shift_labels": own[:, 1:]}]
        if mpu:
            group = mpu.get_sequence_parallel_group()
            batches = UlyssesSPDataLoaderAdapter(batches, group.rank(), group, group.size(), engine.device)
        total = torch.zeros((), device=engine.device)
        for batch in batches:
            total += engine.backward(engine(**batch) / (rows * LENGTH)).detach()
            engine.step()
        comm.all_reduce(total, group=engine.seq_data_parallel_group)
        if comm.get_rank() == 0:
            print(f"step {step}: loss {total.item() / engine.dp_world_size:.4f}", flush=True)


if __name__ == "__main__":
    main()
