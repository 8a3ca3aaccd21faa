"""Fine-tune a Hugging Face language model under ZeRO-3, with torch's AdamW. Needs transformers and accelerate.

    deepspeed --num_gpus 2 examples/finetune.py
    deepspeed --num_gpus 2 examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data FILE

Plain PyTorch then trains on the same batches in one process, and the two runs' losses are compared. A model that you
name may be too large for one process, so with --model this needs --check.
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tqdm import tqdm, trange
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PretrainedConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

import deepspeed
from deepspeed import comm
from deepspeed.utils import RepeatingLoader

DEFAULT_MODEL = "distilbert/distilgpt2"
MAX_GRAD_NORM = 1.0
# The largest difference between two losses that --check accepts. Ranks add up their gradients in another order than
# one process does, so the runs round differently.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help=f"a name on the Hugging Face Hub, or a folder; default: {DEFAULT_MODEL}")
    parser.add_argument("--data", type=Path, help="a UTF-8 text file; default: the language reference in Python's help")
    parser.add_argument("--output", type=Path, default="output/finetune", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--batch_size", type=int, default=2, help="sequences for each rank; default: %(default)s")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence; default: %(default)s")
    parser.add_argument("--lr", type=float, default=5e-5, help="default: %(default)s")
    parser.add_argument("--bf16", action="store_true", help="train and save in bfloat16")
    parser.add_argument("--check", action=argparse.BooleanOptionalAction, help="compare the losses with PyTorch's")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    args = parser.parse_args()
    if args.check is None:
        args.check = args.model is None
    if args.model is None:
        args.model = DEFAULT_MODEL
    for name, bound in (("steps", 0), ("batch_size", 0), ("length", 1), ("lr", 0)):
        if not getattr(args, name) > bound:
            parser.error(f"--{name} must be above {bound}")
    if args.output.resolve() == Path(args.model).resolve():
        parser.error("--output is the folder of --model, whose weights would be lost")
    try:
        if args.data:
            args.text = args.data.read_text(encoding="utf-8-sig")
        else:
            args.text = "\n".join(topics.values())
        args.output.mkdir(parents=True, exist_ok=True)  # Better to fail now than after the training.
    except UnicodeDecodeError:
        parser.error(f"{args.data} is not UTF-8 text")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    args.dtype = torch.bfloat16 if args.bf16 else torch.float32
    return args


def make_config(args: argparse.Namespace, model_config: PretrainedConfig) -> dict[str, Any]:
    """The stage-3 config that most recipes ship.

    They write "auto" for the first three sizes, and transformers' Trainer fills those in from the model's width. A loop
    that has no Trainer does the same itself.
    """
    width = model_config.get_text_config().hidden_size
    return {
        "train_micro_batch_size_per_gpu": args.batch_size,
        "dataloader_drop_last": True,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": args.bf16},
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": width * width,
            "stage3_prefetch_bucket_size": int(0.9 * width * width),
            "stage3_param_persistence_threshold": 10 * width,
            "stage3_max_live_parameters": 1e9,
            "stage3_max_reuse_distance": 1e9,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }


def train(engine: deepspeed.DeepSpeedEngine, loader: Any, steps: int) -> tuple[list[float], list[torch.Tensor]]:
    """Return each step's loss, averaged over the ranks, and this rank's batches."""
    engine.eval()  # This turns dropout off, whose random masks would differ from those of a single process.
    batches = RepeatingLoader(loader)
    losses = []
    seen = []
    bar = trange(steps, disable=comm.get_rank() > 0)
    for step in bar:
        seen.append(next(batches))
        ids = seen[-1].to(engine.device)
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()

        total = loss.detach().clone()
        comm.all_reduce(total)
        losses.append(total.item() / comm.get_world_size())
        if comm.get_rank() == 0:
            bar.write(f"step {step + 1}: loss {losses[-1]:.5f}")
    return losses, seen


def whole_batches(own: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """For each step, the sequences of all ranks together."""
    stacked = torch.stack(own).to(device)
    parts = [torch.empty_like(stacked) for _ in range(comm.get_world_size())]
    comm.all_gather(parts, stacked)
    return torch.cat(parts, dim=1)


def plain_losses(args: argparse.Namespace, batches: torch.Tensor) -> list[float]:
    """Train a fresh copy of the model with PyTorch alone. As under the engine, AdamW updates fp32 weights."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(batches.device).eval()
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]  # In fp32 these share the weights' memory.
    optimizer = torch.optim.AdamW(masters, lr=args.lr)
    losses = []
    for ids in tqdm(batches, desc="Plain PyTorch"):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        for weight, master in zip(weights, masters, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        torch.nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.detach().copy_(master)
        model.zero_grad()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def compare(losses: list[float], expected: list[float], tolerance: float) -> None:
    """Print the two runs' losses side by side, and exit at the first pair that differs."""
    print(f"{'Step':>4}  {'ZeRO-3':>9}  {'PyTorch':>9}")
    largest = 0.0
    for step, (loss, plain) in enumerate(zip(losses, expected, strict=True), start=1):
        print(f"{step:4}  {loss:9.5f}  {plain:9.5f}")
        gap = abs(loss - plain)
        if not gap <= tolerance:  # This form also catches NaN.
            sys.exit(f"the loss of step {step} is {loss:.5f}, but plain PyTorch's is {plain:.5f}")
        largest = max(largest, gap)
    print(f"All {len(losses)} losses equal plain PyTorch's: the largest difference is {largest:.1e}")


def main() -> None:
    args = parse_arguments()
    too_few_gpus = torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    deepspeed.init_distributed("gloo" if too_few_gpus else None)  # NCCL needs a GPU for each rank.
    is_first_rank = comm.get_rank() == 0

    try:
        model_config = AutoConfig.from_pretrained(args.model)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {args.model}: {error}")
    longest = getattr(model_config, "max_position_embeddings", args.length)
    if args.length > longest:
        sys.exit(f"--length is {args.length}, but {args.model} takes at most {longest} tokens")
    tokens = torch.tensor(tokenizer(args.text, verbose=False).input_ids)
    needed = args.length * args.batch_size * comm.get_world_size()
    if len(tokens) < needed:
        source = args.data or "the default text"
        sys.exit(f"{source} has {len(tokens)} tokens, but one step takes {needed}; lower --length or --batch_size")
    sequences = tokens.unfold(0, args.length, args.length)

    config = make_config(args, model_config)
    _sharded_loading = HfDeepSpeedConfig(config)  # While this lives, from_pretrained shards the model as it loads.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, training_data=sequences, config=config
    )
    losses, batches = train(engine, loader, args.steps)

    engine.save_16bit_model(args.output, "model.safetensors")  # In the training dtype, whatever the name says.
    if is_first_rank:
        model.config.save_pretrained(args.output)
        model.generation_config.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        print(f"Saved. Load it with AutoModelForCausalLM.from_pretrained({str(args.output)!r})")

    if args.check:
        all_batches = whole_batches(batches, engine.device)
    comm.destroy_process_group()
    if args.check and is_first_rank:
        unset_hf_deepspeed_config()  # The second copy of the model must load whole.
        compare(losses, plain_losses(args, all_batches), TOLERANCE[args.dtype])


if __name__ == "__main__":
    main()
