"""TiledFusedLogitsLoss leaves any later factor on the loss out of the head's gradient

The loss is divided by 4 after it is computed, as gradient accumulation or a mean over tokens does. The program prints
the size of each gradient over that of the untiled computation.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu python tiled_loss_scale.py
Expected: {'input': 1.0, 'head': 1.0}
Actual: {'input': 1.0, 'head': 4.0}

Fault: `TiledFusedLogitsLoss.forward` in `deepspeed/runtime/sequence_parallel/ulysses_sp.py` runs each tile's backward
at once, which writes the head's `.grad` as if the incoming gradient were 1. Its `backward` applies the real incoming
gradient to the input's gradient only.

Fix: In forward, sum the tiles' parameter gradients in buffers of the function's own. Make the parameters inputs of the
function, and return those buffers from backward, multiplied by the incoming gradient.
"""

import sys

import torch

from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss


def summed_loss(head, hidden, labels):
    return torch.nn.functional.cross_entropy(head(hidden).view(-1, 10), labels.view(-1), reduction="sum")


def gradient_norms(tiled):
    torch.manual_seed(0)
    head = torch.nn.Linear(6, 10, bias=False)
    hidden, labels = torch.randn(1, 8, 6, requires_grad=True), torch.randint(10, (1, 8))
    if tiled:
        loss = TiledFusedLogitsLoss.apply(summed_loss, head, hidden, labels, None, 2, [head.weight], "sum")
    else:
        loss = summed_loss(head, hidden, labels)
    (loss / 4).backward()
    return {"input": hidden.grad.norm().item(), "head": head.weight.grad.norm().item()}


plain, tiled = gradient_norms(tiled=False), gradient_norms(tiled=True)
expected = dict.fromkeys(plain, 1.0)
actual = {name: round(tiled[name] / plain[name], 3) for name in plain}
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
