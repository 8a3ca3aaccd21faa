"""Start an RLHF critic from a pretrained language model under ZeRO-3, and fit its values. Needs transformers.

deepspeed --num_gpus 2 examples/critic.py --model distilbert/distilgpt2

No rank initialises the backbone or holds it whole: each reads its own ranges from the weight files. Passages of
Python's documentation stand in for a policy's rollouts, and the reward is a penalty for each repeated token.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from torch import nn
from tqdm import trange
from transformers import AutoConfig, AutoModel, AutoTokenizer, PretrainedConfig

import deepspeed
from deepspeed import comm

BATCH, LENGTH, DISCOUNT = 4, 32, 0.8
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
    "zero_optimization": {"stage": 3},
}


class Critic(nn.Module):
    def __init__(self, architecture: PretrainedConfig) -> None:
        super().__init__()
        self.backbone = AutoModel.from_config(architecture, dtype=torch.float32)
        self.value_head = nn.Linear(architecture.hidden_size, 1, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.value_head(self.backbone(ids, use_cache=False).last_hidden_state).squeeze(-1)


def load_critic(folder: str) -> Critic:
    with deepspeed.zero.Init(config_dict_or_path=CONFIG, skip_init=True):
        critic = Critic(AutoConfig.from_pretrained(folder))
    # Not strict, since the files also hold the language model's head. A weight left unloaded raises at its first use.
    deepspeed.zero.load_pretrained(critic.backbone, folder, strict=False)
    with deepspeed.zero.GatheredParameters(critic.value_head.weight, modifier_rank=0):
        nn.init.zeros_(critic.value_head.weight)
    return critic


def discounted_returns(ids: torch.Tensor) -> torch.Tensor:
    rewards = -(ids[:, :, None] == ids[:, None, :]).tril(-1).any(-1).float()
    steps = torch.arange(ids.shape[1], device=ids.device)
    return rewards @ (DISCOUNT ** (steps[:, None] - steps)).tril()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--output", type=Path, default="output/critic", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    args = parser.parse_args()
    too_few_gpus = torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    deepspeed.init_distributed("gloo" if too_few_gpus else None)  # NCCL needs a GPU for each rank.
    rank = comm.get_rank()

    try:
        tokenizer, folder = AutoTokenizer.from_pretrained(args.model), args.model
        if not os.path.isdir(folder):
            folder = snapshot_download(args.model, allow_patterns=["config.json", "model*.safetensors*"])
        start = time.perf_counter()
        critic = load_critic(folder)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {args.model}: {error}")
    if rank == 0:
        print(f"Built and loaded the critic in {time.perf_counter() - start:.1f} s")
    engine, *_ = deepspeed.initialize(model=critic, config=CONFIG)

    rollouts = torch.tensor(tokenizer(topics["types"], verbose=False).input_ids).unfold(0, LENGTH, LENGTH)
    generator = torch.Generator().manual_seed(rank)
    for step in (bar := trange(args.steps, disable=rank > 0)):
        ids = rollouts[torch.randint(len(rollouts), (BATCH,), generator=generator)].to(engine.device)
        loss = nn.functional.mse_loss(engine(ids), discounted_returns(ids))
        engine.backward(loss)
        engine.step()
        if rank == 0:
            bar.write(f"step {step + 1}: value loss {loss.item():.4f}")

    engine.save_checkpoint(args.output)
    if rank == 0:
        print(f"Saved. Look at it with: ds_checkpoint inspect {args.output}")
    comm.destroy_process_group()


if __name__ == "__main__":
    main()
