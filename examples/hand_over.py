"""Stream a model's weights to an inference server while it trains, a bucket at a time, as RL trainers do for vLLM.

deepspeed --num_gpus 2 examples/hand_over.py --stage 3

The server is a process with a plain copy of the model. No rank holds more than one bucket of whole weights, and on a
GPU the server reads each bucket in place. The model learns to add two digits.
"""

import argparse
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch
from torch import nn

import deepspeed
from deepspeed import comm

WIDTH = 128
BUCKET_BYTES = 100_000  # For a real model, some hundreds of megabytes.
QUESTIONS = torch.cartesian_prod(torch.arange(10), torch.arange(10))
SUMS = QUESTIONS.sum(1)


def build() -> nn.Module:
    hidden = [nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return nn.Sequential(nn.Embedding(10, WIDTH), nn.Flatten(), *hidden, nn.Linear(WIDTH, 19))


@torch.no_grad()
def serve(trainer: Connection, device: torch.device) -> None:
    """The server. It needs no deepspeed, and belongs to no process group."""
    model = build().to(device)
    while (request := trainer.recv()) is not None:
        if isinstance(request, dict):
            for name in list(request):
                model.get_parameter(name).copy_(request.pop(name))
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            trainer.send("loaded")
        else:
            trainer.send(model(torch.tensor(request, device=device)).tolist())


def buckets(model: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """The parameters by name, in runs of at most BUCKET_BYTES. A larger parameter is a bucket of its own."""
    bucket: dict[str, nn.Parameter] = {}
    size = 0
    for name, param in model.named_parameters():
        nbytes = getattr(param, "ds_numel", param.numel()) * param.element_size()  # A sharded one's numel() is 0.
        if bucket and size + nbytes > BUCKET_BYTES:
            yield bucket
            bucket = {}
            size = 0
        bucket[name] = param
        size += nbytes
    yield bucket


def hand_over(model: nn.Module, server: Connection | None) -> None:
    """Every rank calls this, since all take part in a gather. Only the first has a `server`."""
    for bucket in buckets(model):
        with deepspeed.zero.GatheredParameters(bucket.values()):  # Below stage 3 this does nothing.
            if server:
                server.send({name: param.detach() for name, param in bucket.items()})
                server.recv()  # The weights must not change until the server has copied them.


def start_server(device: torch.device) -> Connection:
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs, device), daemon=True).start()
    theirs.close()
    return ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="default: %(default)s")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # The launcher passes it.
    args = parser.parse_args()

    config = {
        "train_micro_batch_size_per_gpu": 64,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
        # At the default threshold, nothing in so small a model would be sharded.
        "zero_optimization": {"stage": args.stage, "stage3_param_persistence_threshold": 0},
    }
    torch.manual_seed(0)
    engine = deepspeed.initialize(model=build(), config=config)[0]
    server = start_server(engine.device) if comm.get_rank() == 0 else None
    questions = QUESTIONS.to(engine.device)
    sums = SUMS.to(engine.device)
    torch.manual_seed(1 + comm.get_rank())

    for step in range(1, 61):
        rows = torch.randint(len(questions), (engine.train_micro_batch_size_per_gpu(),))
        engine.backward(nn.functional.cross_entropy(engine(questions[rows]), sums[rows]))
        engine.step()
        if step % 20:
            continue
        hand_over(engine.module, server)
        with torch.no_grad():
            trained = engine(questions).cpu()
        if server:
            server.send(QUESTIONS.tolist())
            served = torch.tensor(server.recv())
            right = (served.argmax(1) == SUMS).sum()
            gap = (served - trained).abs().max()
            print(f"step {step}: the server gets {right} of 100 sums right, and is {gap:.1e} from the trainer")
    if server:
        server.send(None)
    comm.destroy_process_group()


if __name__ == "__main__":
    main()
