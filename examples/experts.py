"""Train a mixture of four experts to predict a byte from the eight before it. Any --ep_size gives the same losses.

deepspeed --num_gpus 2 examples/experts.py --ep_size 2
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import deepspeed
from deepspeed import comm
from deepspeed.moe.layer import MoE

WIDTH, CONTEXT, ROWS = 128, 8, 256
TEXT = torch.tensor(list(" ".join(topics.values()).encode()))


class Predictor(nn.Module):
    def __init__(self, ep_size: int) -> None:
        super().__init__()
        expert = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.embedding, self.head = nn.Embedding(256, WIDTH // CONTEXT), nn.Linear(WIDTH, 256)
        self.moe = MoE(WIDTH, expert, num_experts=4, ep_size=ep_size, k=2, drop_tokens=False)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.embedding(rows[:, :-1]).flatten(1)
        mixed, balance, counts = self.moe(x)
        return F.cross_entropy(self.head(x + mixed), rows[:, -1]), balance, counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ep_size", type=int, default=2, help="the ranks among which the experts are divided")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    ep_size = parser.parse_args().ep_size
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        os.environ.setdefault("DS_ACCELERATOR", "cpu")

    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        "zero_optimization": {"stage": 2},
    }
    data = TEXT.unfold(0, CONTEXT + 1, 1)
    engine, _, loader, _ = deepspeed.initialize(model=Predictor(ep_size), config=config, training_data=data)
    for step, rows in zip(range(1, 11), loader, strict=False):
        loss, balance, counts = engine(rows.to(engine.device))
        engine.backward(loss + 0.01 * balance)
        engine.step()
        if comm.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}, tokens for each expert {counts.tolist()}", flush=True)


if __name__ == "__main__":
    main()
