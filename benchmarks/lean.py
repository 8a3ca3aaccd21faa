"""Fine-tune a pretrained language model in each form of optimizer state, and plot the losses.

    python benchmarks/lean.py [--model NAME] [--steps 500] [--plot docs/images/lean-losses.svg]

The text is Python's language reference, which comes with the interpreter. Its last tenth is held out. The vocabulary
is cut to the tokens of that text, since the full one would take most of a small model's time. All runs see the same
batches, without dropout. The model may be causal or masked. The last run
is plain PyTorch in bf16, which rounds to nearest.
"""

import argparse
import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import matplotlib.figure
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.utils.logging import logger

BF16_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}
FP16 = {"enabled": True, "loss_scale": 128}
# Each form has its config, and the form with which it is compared.
FORMS: dict[str, tuple[dict[str, Any] | None, str]] = {
    "bf16, fp32 masters": ({"bf16": {"enabled": True}}, "bf16, fp32 masters"),
    "bf16 masters": ({"bf16": BF16_MASTERS}, "bf16, fp32 masters"),
    "bf16 masters and moments": ({"bf16": {**BF16_MASTERS, "bf16_optimizer_states": True}}, "bf16, fp32 masters"),
    "bf16 masters, 8-bit moments": (
        {"bf16": BF16_MASTERS, "data_types": {"quantized_optimizer_states": True}},
        "bf16, fp32 masters",
    ),
    "fp16, fp32 masters": ({"fp16": FP16}, "fp16, fp32 masters"),
    "fp16 masters": ({"fp16": {**FP16, "fp16_master_weights_and_grads": True}}, "fp16, fp32 masters"),
    "bf16, rounded to nearest": (None, "bf16, fp32 masters"),
}
MODEL = "google/bert_uncased_L-2_H-128_A-2"
BATCH = 4
LENGTH = 64
MASKED = 0.15  # The share of tokens that a masked model predicts.
WINDOW = 50  # The training loss is averaged over so many steps.


class Text(NamedTuple):
    """Rows of tokens, which count within `vocabulary`."""

    vocabulary: Tensor
    training: Tensor
    held_out: Tensor
    mask: int | None  # The token that hides another, if the model is masked.

    def loss(self, model: nn.Module, rows: Tensor, seed: int) -> Tensor:
        if self.mask is None:
            return model(rows, labels=rows).loss
        hidden = (torch.rand(rows.shape, generator=torch.Generator().manual_seed(seed)) < MASKED).to(rows.device)
        logits = model(rows.masked_fill(hidden, self.mask)).logits
        return functional.cross_entropy(logits[hidden].float(), rows[hidden])


class Result(NamedTuple):
    losses: Tensor
    held_out: float


class ProductsInFp32(TorchFunctionMode):
    """Most CPUs multiply in fp16 very slowly. This gives what a GPU gives: sums in fp32, and results in fp16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (functional.linear, functional.scaled_dot_product_attention) and args[0].dtype is torch.float16:
            return func(*(each.float() if torch.is_tensor(each) else each for each in args), **(kwargs or {})).half()
        return func(*args, **(kwargs or {}))


def read_text(model: str) -> Text:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor([token for topic in sorted(set(topics.values())) for token in tokenizer.encode(topic)])
    vocabulary = torch.cat([tokens, torch.tensor(tokenizer.all_special_ids)]).unique()
    tokens = torch.searchsorted(vocabulary, tokens)
    mask = None if tokenizer.mask_token_id is None else vocabulary.tolist().index(tokenizer.mask_token_id)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH).to(get_accelerator().current_device_name())
    return Text(vocabulary, *rows.tensor_split([len(rows) * 9 // 10]), mask)


def load_model(name: str, text: Text) -> nn.Module:
    vocabulary = text.vocabulary
    kind = AutoModelForCausalLM if text.mask is None else AutoModelForMaskedLM
    model = kind.from_pretrained(name, dtype=torch.float32)
    for table in {model.get_input_embeddings().weight, *model.get_output_embeddings().parameters()}:
        table.data[: len(vocabulary)] = table.data[vocabulary]
    model.resize_token_embeddings(len(vocabulary))
    return model.to(get_accelerator().current_device_name())


def trainer(model: nn.Module, config: dict[str, Any] | None, lr: float) -> tuple[nn.Module, Callable[[Tensor], None]]:
    """What to call for a loss, and the function that takes a step on one."""
    if config is None:
        model.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    def plain_step(loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    if config is None:
        return model, plain_step
    config = {"train_batch_size": BATCH, "gradient_clipping": 1.0, "zero_optimization": {"stage": 2}, **config}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def engine_step(loss: Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return engine, engine_step


def fine_tune(args: argparse.Namespace, text: Text, config: dict[str, Any] | None) -> Result:
    model, step = trainer(load_model(args.model, text), config, args.lr)
    model.eval()
    order = torch.randint(len(text.training), (args.steps, BATCH), generator=torch.Generator().manual_seed(0))
    losses = []
    for index, rows in enumerate(order):
        loss = text.loss(model, text.training[rows], index)
        step(loss)
        losses.append(loss.item())
    with torch.no_grad():
        batches = enumerate(text.held_out.split(16))
        held_out = sum(text.loss(model, rows, index).item() * len(rows) for index, rows in batches)
    return Result(torch.tensor(losses), held_out / len(text.held_out))


def plot(results: dict[str, Result], path: Path) -> None:
    figure = matplotlib.figure.Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    means = {name: result.losses.unfold(0, WINDOW, 5).mean(dim=1) for name, result in results.items()}
    for index, (name, mean) in enumerate(means.items()):
        steps = WINDOW + 5 * torch.arange(len(mean))
        left.plot(steps, mean, color=f"C{index}", label=name)
        if FORMS[name][1] != name:
            right.plot(steps, 100 * (mean / means[FORMS[name][1]] - 1), color=f"C{index}")
    left.set(xlabel="step", ylabel=f"training loss, mean of {WINDOW} steps")
    right.set(xlabel="step", ylabel="above the run with fp32 masters, %")
    right.axhspan(-1, 1, color="0.92", zorder=0)
    left.legend(fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a folder or a hub id (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=5e-5, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, help="an image file to write")
    args = parser.parse_args()
    if args.steps < WINDOW:
        parser.error(f"--steps must be at least {WINDOW}")
    logger.setLevel(logging.WARNING)
    text = read_text(args.model)
    print(f"{args.model}, {len(text.vocabulary):,} tokens in the vocabulary, {args.steps} steps of {BATCH} x {LENGTH}")
    print(f"\n| Form | Loss of the last {WINDOW} steps | Held-out loss | Above fp32 masters |\n|{' --- |' * 4}")
    results: dict[str, Result] = {}
    for name, (config, reference) in FORMS.items():
        with ProductsInFp32() if text.training.is_cpu and "fp16" in name else contextlib.nullcontext():
            losses, held_out = results[name] = fine_tune(args, text, config)
        excess = "" if reference == name else f"{held_out / results[reference].held_out - 1:+.2%}"
        print(f"| {name} | {losses[-WINDOW:].mean():.4f} | {held_out:.4f} | {excess} |", flush=True)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
