"""Train a small GPT on Python's own documentation under ZeRO-3, resume it from a checkpoint, and let it write.

deepspeed --num_gpus 2 examples/train.py
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import deepspeed
from deepspeed import comm

TEXT = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
CHARACTERS, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 128, 64, 128, 4, 3, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(ids) + self.positions[: ids.shape[1]]))


def make_engine(steps: int) -> deepspeed.DeepSpeedEngine:
    schedule = {"warmup_num_steps": 20, "total_num_steps": steps, "warmup_max_lr": 6e-3}
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "optimizer": {"type": "AdamW", "params": {"betas": [0.9, 0.95], "weight_decay": 0.01}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        # The default threshold would leave every weight of so small a model whole.
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000},
    }
    with deepspeed.zero.Init(config_dict_or_path=config):  # No rank ever holds the whole model.
        model = GPT()
    engine, *_ = deepspeed.initialize(model=model, config=config)
    return engine


def train(engine: deepspeed.DeepSpeedEngine, until: int) -> None:
    rank, ranks = comm.get_rank(), comm.get_world_size()
    bar = tqdm(range(engine.global_steps, until), initial=engine.global_steps, total=until, disable=rank > 0)
    for step in bar:
        seed = torch.Generator().manual_seed(step * ranks + rank)
        starts = torch.randint(len(TEXT) - CONTEXT, (BATCH, 1), generator=seed)
        ids = TEXT[starts + torch.arange(CONTEXT + 1)].to(engine.device)

        loss = F.cross_entropy(engine(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        engine.backward(loss)
        engine.step()

        if rank == 0 and (step % 50 == 0 or step == until - 1):
            bar.write(f"step {step + 1}: loss {loss.item():.3f}")


@torch.no_grad()
def sample(engine: deepspeed.DeepSpeedEngine, prompt: str, length: int) -> str:
    """Every rank takes part, since each holds only its share of the weights."""
    ids = torch.tensor([list(prompt.encode())], device=engine.device)
    for _ in range(length):
        odds = (engine(ids[:, -CONTEXT:])[:, -1] / 0.6).softmax(-1)
        ids = torch.cat([ids, odds.multinomial(1)], dim=1)
    return bytes(ids[0].tolist()).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="output/train", help="for checkpoints; default: %(default)s")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2: one before the checkpoint and one after")
    if args.output.is_file():
        parser.error(f"--output must be a folder, but {args.output} is a file")

    too_few_gpus = torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    deepspeed.init_distributed("gloo" if too_few_gpus else None)  # NCCL needs a GPU for each rank.
    say = print if comm.get_rank() == 0 else lambda _: None
    torch.manual_seed(0)

    engine = make_engine(args.steps)
    train(engine, until=args.steps // 2)
    engine.save_checkpoint(args.output)
    engine.destroy()

    engine = make_engine(args.steps)  # A new model with random weights, as after a crash.
    path, _ = engine.load_checkpoint(args.output)
    say(f"Resumed from {path} at step {engine.global_steps}")
    train(engine, until=args.steps)
    engine.save_checkpoint(args.output)

    say(f"Sample: {sample(engine, 'The ', 200)}")
    comm.destroy_process_group()


if __name__ == "__main__":
    main()
