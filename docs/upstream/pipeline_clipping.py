"""A pipeline in fp32 at ZeRO stage 0 clips by the gradient norm of its first stage alone

The two stages' gradients are 3 and 4, so the norm is 5, and clipping to 1 should leave 0.6 and 0.8. The program prints
how far one SGD step at rate 1 moves each stage's weight.

Kind: silent wrong result
Run: DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 pipeline_clipping.py
Expected: [0.6, 0.8]
Actual: [1.0, 1.333]

Fault: `clip_grad_norm_` in `deepspeed/runtime/utils.py` counts a parameter only on model-parallel rank 0, unless it is
marked as split. A pipeline's model-parallel group spans its stages (`PipelineParallelGrid.get_model_parallel_rank` in
`deepspeed/runtime/pipe/topology.py`), so the later stages' parameters are taken for copies of the first stage's.

Fix: Tell copies by the tensor-parallel rank, not the model-parallel one, and count a tied weight on one stage only.
Then sum the squares over the whole model-parallel group, as now.
"""

import itertools
import sys

import torch

import deepspeed
from deepspeed.pipe import PipelineModule

deepspeed.init_distributed("gloo")
rank = torch.distributed.get_rank()
start = [4.0, 3.0]  # The loss is the product of the two weights, so each one's gradient is the other.
layers = [torch.nn.Linear(1, 1, bias=False) for _ in start]
for layer, value in zip(layers, start, strict=True):
    torch.nn.init.constant_(layer.weight, value)
model = PipelineModule(layers, num_stages=2, partition_method="uniform", loss_fn=lambda output, _: output.sum())
config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
engine.train_batch(itertools.repeat((torch.ones(1, 1), torch.ones(1, 1))))

expected, actual = [0.6, 0.8], [None, None]
torch.distributed.all_gather_object(actual, round(start[rank] - layers[rank].weight.item(), 3))
if rank == 0:
    print(f"expected: {expected}\nactual: {actual}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(actual != expected)
