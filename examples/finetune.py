"""Fine-tune a Hugging Face language model on a text file under ZeRO-3. Needs transformers and accelerate.

deepspeed --num_gpus 2 examples/finetune.py --model distilbert/distilgpt2 --data FILE
"""

import argparse
import os
import sys
from pathlib import Path

import torch
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations import HfDeepSpeedConfig

import deepspeed
from deepspeed import comm
from deepspeed.utils import RepeatingLoader


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--output", type=Path, default="output/finetune", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--batch_size", type=int, default=2, help="sequences for each rank; default: %(default)s")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence; default: %(default)s")
    parser.add_argument("--lr", type=float, default=5e-5, help="default: %(default)s")
    parser.add_argument("--bf16", action="store_true", help="train and save in bfloat16")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    args = parser.parse_args()
    for name, bound in (("steps", 0), ("batch_size", 0), ("length", 1), ("lr", 0)):
        if not getattr(args, name) > bound:
            parser.error(f"--{name} must be above {bound}")
    if args.output.resolve() == Path(args.model).resolve():
        parser.error("--output is the folder of --model, whose weights would be lost")
    try:
        args.text = args.data.read_text(encoding="utf-8-sig")
        args.output.mkdir(parents=True, exist_ok=True)  # Better to fail now than after the training.
    except UnicodeDecodeError:
        parser.error(f"{args.data} is not UTF-8 text")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    return args


def main() -> None:
    args = parse_arguments()
    too_few_gpus = torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    deepspeed.init_distributed("gloo" if too_few_gpus else None)  # NCCL needs a GPU for each rank.
    rank, ranks = comm.get_rank(), comm.get_world_size()

    try:
        longest = getattr(AutoConfig.from_pretrained(args.model), "max_position_embeddings", args.length)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {args.model}: {error}")
    if args.length > longest:
        sys.exit(f"--length is {args.length}, but {args.model} takes at most {longest} tokens")
    tokens = torch.tensor(tokenizer(args.text, verbose=False).input_ids)
    if len(tokens) < (needed := args.length * args.batch_size * ranks):
        sys.exit(f"{args.data} has {len(tokens)} tokens, but one step takes {needed}; lower --length or --batch_size")
    sequences = tokens.unfold(0, args.length, args.length)

    config = {
        "train_micro_batch_size_per_gpu": args.batch_size,
        "dataloader_drop_last": True,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": args.bf16},
        "optimizer": {"type": "AdamW", "params": {"lr": args.lr, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
    }
    _sharded_loading = HfDeepSpeedConfig(config)  # While this lives, from_pretrained shards the model as it loads.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if args.bf16 else torch.float32)
    engine, _, loader, _ = deepspeed.initialize(model=model, training_data=sequences, config=config)
    engine.eval()  # No dropout, so the losses are those of one plain PyTorch process on the whole batch.

    batches = RepeatingLoader(loader)
    for step in (bar := trange(args.steps, disable=rank > 0)):
        ids = next(batches).to(engine.device)
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()

        total = loss.detach().clone()
        comm.all_reduce(total)
        if rank == 0:
            bar.write(f"step {step + 1}: loss {total.item() / ranks:.5f}")

    engine.save_16bit_model(args.output, "model.safetensors")  # In the training dtype, whatever the name says.
    if rank == 0:
        model.config.save_pretrained(args.output)
        model.generation_config.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        print(f"Saved. Load it with AutoModelForCausalLM.from_pretrained({str(args.output)!r})")
    comm.destroy_process_group()


if __name__ == "__main__":
    main()
