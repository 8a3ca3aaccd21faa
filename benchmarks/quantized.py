"""Fine-tune a pretrained model at stage 3 with and without ZeRO++, and count the bytes that cross the network.

    unshare -rn sh -c 'ip link set lo up && DS_TRANSPORT=torch deepspeed --num_gpus 2 benchmarks/quantized.py'

The bytes are the kernel's count for the loopback interface, so the ranks need a network namespace of their own, and the
model must have been downloaded before. The text is that of lean.py.
"""

import argparse
import logging
from pathlib import Path

import torch
import torch.distributed as dist
from lean import BATCH, Text, load_model, read_text

import deepspeed
from deepspeed.utils.logging import logger

FORMS = {
    "bf16": {},
    "weights quantized": {"zero_quantized_weights": True},
    "weights and gradients quantized": {"zero_quantized_weights": True, "zero_quantized_gradients": True},
}
LAST_STEPS = 50


def bytes_sent() -> int:
    dist.barrier()
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if line.split(":")[0].strip() == "lo"]
    return int(line.split(":")[1].split()[8])


def fine_tune(args: argparse.Namespace, text: Text, keys: dict[str, bool]) -> tuple[float, float, float]:
    """The mean loss of the last steps, the held-out loss, and the bytes of a step."""
    model = load_model(args.model, text.vocabulary)
    # As for a model that is too large to stay gathered, backward gathers the weights again.
    zero = {"stage": 3, "param_persistence_threshold": 10 * model.config.hidden_size, "max_reuse_distance": 0, **keys}
    config = {"train_batch_size": BATCH, "gradient_clipping": 1.0, "bf16": {"enabled": True}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), args.lr), config=config)[
        0
    ]
    order = torch.randint(len(text.training), (args.steps, BATCH), generator=torch.Generator().manual_seed(0))
    losses = []
    before = bytes_sent()
    for rows in order:
        batch = text.training[rows.chunk(dist.get_world_size())[dist.get_rank()]]
        loss = engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    sent = bytes_sent() - before
    last = torch.stack(losses[-LAST_STEPS:]).float().mean() / dist.get_world_size()
    dist.all_reduce(last)
    with torch.no_grad(), deepspeed.zero.GatheredParameters(model.parameters()):  # These are the exact weights.
        held_out = sum(engine(batch, labels=batch).loss.item() * len(batch) for batch in text.held_out.split(16))
    return last.item(), held_out / len(text.held_out), sent / args.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilgpt2", help="a folder or a hub id (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=5e-5, help="default: %(default)s")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    logger.setLevel(logging.WARNING)
    deepspeed.init_distributed()
    text = read_text(args.model)
    results = {name: fine_tune(args, text, keys) for name, keys in FORMS.items()}
    if dist.get_rank() == 0:
        print(f"| On the wire | Loss of the last {LAST_STEPS} steps | Held-out loss | MB a step |\n|{' --- |' * 4}")
        _, plain_loss, plain_bytes = results["bf16"]
        for name, (last, held_out, sent) in results.items():
            loss = f"{held_out:.4f} ({held_out / plain_loss - 1:+.2%})"
            print(f"| {name} | {last:.4f} | {loss} | {sent / 1e6:.2f} ({sent / plain_bytes:.3f}) |")


if __name__ == "__main__":
    main()
