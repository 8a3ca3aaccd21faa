"""Generation between updates at stage 3: the hybrid engine against the plain one. Needs transformers.

deepspeed --num_gpus 2 benchmarks/generation.py

"plain, fits" has the default limits, within which a small model stays gathered from token to token. "plain, tight" may
keep a quarter of the model, as one that is larger than `stage3_max_live_parameters` does. Each time is that of the
slowest rank, with the gather; the table gives the median. An update comes before each, so no weights are left over.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import deepspeed
from deepspeed import comm

VOCABULARY = 4096


def measure(args: argparse.Namespace, hybrid: bool, tight: bool) -> tuple[float, torch.Tensor]:
    """The median seconds of a `generate`, and the tokens of the last."""
    torch.manual_seed(0)
    sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_hidden_layers": args.layers}
    heads = max(args.width // 64, 1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=heads, eos_token_id=None, **sizes))
    zero: dict[str, Any] = {"stage": 3, "stage3_param_persistence_threshold": 2 * args.width}
    if tight:
        zero["stage3_max_live_parameters"] = zero["stage3_max_reuse_distance"] = model.num_parameters() // 4
    config = {
        "train_micro_batch_size_per_gpu": args.batch,
        "bf16": {"enabled": args.bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.0}},  # All rows then have the same weights, to the bit.
        "zero_optimization": zero,
        "hybrid_engine": {"enabled": hybrid},
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    torch.manual_seed(comm.get_rank())
    prompts, times = torch.randint(VOCABULARY, (args.batch, args.prompt)).to(engine.device), []
    for _ in range(1 + args.repeats):
        engine.backward(engine.train()(prompts, labels=prompts).loss)
        engine.step()
        engine.eval()
        deepspeed.get_accelerator().synchronize()
        comm.barrier()
        start = time.perf_counter()
        tokens = engine.module.generate(prompts, max_new_tokens=args.tokens, do_sample=False, synced_gpus=True).cpu()
        comm.all_reduce(took := torch.tensor(time.perf_counter() - start, device=engine.device), comm.ReduceOp.MAX)
        times.append(took.item())
    engine.destroy()
    return statistics.median(times[1:]), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"width": 512, "layers": 8, "batch": 4, "prompt": 16, "tokens": 32, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    args = parser.parse_args()
    rows = {
        "plain, fits": measure(args, hybrid=False, tight=False),
        "plain, tight": measure(args, hybrid=False, tight=True),
        "hybrid": measure(args, hybrid=True, tight=True),
    }
    best, expected = rows["hybrid"]
    if wrong := [name for name, (_, tokens) in rows.items() if not torch.equal(tokens, expected)]:
        sys.exit(f"{wrong[0]} and hybrid generated different tokens")
    if comm.get_rank() == 0:
        print("| Engine | ms a token | Against hybrid |\n| --- | --- | --- |")
        for name, (seconds, _) in rows.items():
            print(f"| {name} | {1000 * seconds / args.tokens:.1f} | {seconds / best:.2f} |")
    comm.destroy_process_group()


if __name__ == "__main__":
    main()
