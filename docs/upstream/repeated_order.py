"""The engine's data loader has the same order, and the same batches, in every epoch

The program trains for three epochs on the loader of `deepspeed_io`, which is the kind that `initialize` returns, and
counts the different orders.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 repeated_order.py
Expected: 3 order(s) in 3 epochs
Actual: 1 order(s) in 3 epochs

Fault: `DeepSpeedDataLoader.__iter__` in `deepspeed/runtime/dataloader.py` never calls `set_epoch` on the
`DistributedSampler` that the loader has made, so that always shuffles with the seed of epoch 0.

Fix: Count the passes in the loader, and give the count to a sampler of its own making.
"""

import sys

import torch

import deepspeed

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
config = {"train_micro_batch_size_per_gpu": 8}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
loader = engine.deepspeed_io(torch.utils.data.TensorDataset(torch.arange(16.0)[:, None]), num_local_io_workers=0)
orders = set()
for _ in range(3):
    order = []
    for (batch,) in loader:
        engine.backward(engine(batch).sum())
        engine.step()
        order += batch.flatten().tolist()
    orders.add(tuple(order))
actual = f"{len(orders)} order(s) in 3 epochs"
expected = "3 order(s) in 3 epochs"
print(f"expected: {expected}\nactual: {actual}")
sys.exit(actual != expected)
