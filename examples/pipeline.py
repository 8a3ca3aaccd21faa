"""Train a small language model as a pipeline, with a tied embedding. Any --stages gives the same losses.

deepspeed --num_gpus 2 examples/pipeline.py --stages 2
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import deepspeed
from deepspeed import comm
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

WIDTH, LENGTH = 64, 64
TEXT = torch.tensor(list(" ".join(topics.values()).encode()))


class Block(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device), is_causal=True)


def logits(embedding: nn.Embedding, x: Tensor) -> Tensor:
    return F.linear(x, embedding.weight) / WIDTH**0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, default=2, help="the other ranks are data-parallel")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    stages = parser.parse_args().stages
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        os.environ.setdefault("DS_ACCELERATOR", "cpu")

    layers = [
        TiedLayerSpec("embedding", nn.Embedding, 256, WIDTH),
        *(LayerSpec(Block) for _ in range(4)),
        LayerSpec(nn.LayerNorm, WIDTH),
        TiedLayerSpec("embedding", nn.Embedding, 256, WIDTH, forward_fn=logits),
    ]
    loss = lambda output, labels: F.cross_entropy(output.flatten(0, 1), labels.flatten())
    model = PipelineModule(layers, stages, loss_fn=loss, seed_layers=True)
    config = {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "zero_optimization": {"stage": 1},
    }
    data = [(row[:-1], row[1:]) for row in TEXT.unfold(0, LENGTH + 1, LENGTH)]
    engine, *_ = deepspeed.initialize(model=model, config=config, training_data=data)
    for step in range(1, 11):
        mean = engine.train_batch()
        if comm.get_rank() == 0:
            print(f"step {step}: loss {mean.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
