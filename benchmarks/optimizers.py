"""Time the optimizer and norm kernels beside a copy of as many bytes, and beside torch's own operations.

    python benchmarks/optimizers.py [--device cuda] [--threads 1] [--elements N] [--tensors N]

The limit is a copy that reads and writes, in all, as many bytes as the kernel must. On a CPU it is done in place, as
the kernels' writes are: a write to fresh memory would cost a hidden read.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from deepspeed.ops import native
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lion import FusedLion
from deepspeed.ops.moments import QuantizedMoment
from deepspeed.ops.norm import sum_of_squares

Call = Callable[[], object]


def _on_cpu(call: Call) -> float:
    """One thread is timed by its own clock, which other processes disturb less."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    call()
    return 1000 * (clock() - start)


def _on_gpu(call: Call, calls: int = 3) -> float:
    """The pace of calls in a row: that of the device, or of the host if that is slower."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(calls):
        call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / calls


def milliseconds(call: Call, device: torch.device) -> float:
    """The median of 7 timings, after 2 to warm up."""
    timings = [(_on_gpu if device.type == "cuda" else _on_cpu)(call) for _ in range(9)]
    return statistics.median(timings[2:])


class Workload:
    """Each case gives the bytes it moves for an element, our call, and torch's way to the same result, if any."""

    def __init__(self, device: torch.device, elements: int, tensors: int) -> None:
        self.device, self.count = device, tensors
        self.size = elements // tensors // 16 * 16 + 8  # Aligned as in the engine's flat buffers, and no better.

    def tensors(self, dtype: torch.dtype) -> list[Tensor]:
        return list(torch.randn(self.count, self.size, dtype=dtype, device=self.device))

    def copy(self, bytes_moved: int) -> Call:
        source = torch.randn(self.count * self.size * bytes_moved // 8, device=self.device)
        if self.device.type == "cpu":
            return source.neg_
        target = torch.empty_like(source)
        return lambda: target.copy_(source)

    def adam(self) -> tuple[int, Call, Call]:
        params = self.tensors(torch.float32)
        for param, grad in zip(params, self.tensors(torch.float32), strict=True):
            param.grad = grad
        return 28, FusedAdam(params, weight_decay=0.01).step, torch.optim.AdamW(params, fused=True).step

    def _mixed(self, optimizer: Callable[..., FusedAdam | FusedLion]) -> tuple[Call, list[list[Tensor]]]:
        masters, grads, weights = map(self.tensors, (torch.float32, torch.bfloat16, torch.bfloat16))
        instance = optimizer(masters, weight_decay=0.01)
        by_master = [dict(zip(masters, column, strict=True)) for column in (grads, weights)]
        step = lambda: instance.step(grads=by_master[0], weights=by_master[1], grad_factor=0.5)
        return step, [masters, grads, weights]

    def mixed_adam(self) -> tuple[int, Call, Call]:
        ours, (masters, grads, weights) = self._mixed(FusedAdam)
        optimizer, wide = torch.optim.AdamW(masters, fused=True), self.tensors(torch.float32)
        for master, grad in zip(masters, wide, strict=True):
            master.grad = grad

        def theirs() -> None:
            torch._foreach_copy_(wide, grads)
            torch._foreach_mul_(wide, 0.5)
            optimizer.step()
            torch._foreach_copy_(weights, masters)

        return 30, ours, theirs

    def lean_adam(self, dtype: torch.dtype, moments: torch.dtype) -> tuple[int, Call, None]:
        """The weights are their own masters. Moments of `torch.uint8` stand for those in 8 bits."""
        params = self.tensors(dtype)
        grads = dict(zip(params, self.tensors(dtype), strict=True))
        optimizer = FusedAdam(params, weight_decay=0.01)
        for param in params:
            for key in optimizer.STATES:
                if moments is torch.uint8:
                    empty = lambda length, dtype: torch.empty(length, dtype=dtype, device=self.device)
                    optimizer.state[param][key] = QuantizedMoment.zeros(self.size, key, empty)
                else:
                    optimizer.state[param][key] = torch.zeros_like(param, dtype=moments)
        counters = {param: index * self.size for index, param in enumerate(params)}
        return 6 + 4 * moments.itemsize, lambda: optimizer.step(grads=grads, grad_factor=0.5, counters=counters), None

    def mixed_lion(self) -> tuple[int, Call, None]:
        return 22, self._mixed(FusedLion)[0], None

    def norm(self, dtype: torch.dtype) -> tuple[int, Call, Call]:
        grads = self.tensors(dtype)
        theirs = lambda: torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).square().sum()
        return dtype.itemsize, lambda: sum_of_squares(grads), theirs


def report(work: Workload) -> None:
    cases: dict[str, Callable[[], tuple[int, Call, Call | None]]] = {
        "AdamW, fp32": work.adam,
        "AdamW, bf16 with fp32 masters": work.mixed_adam,
        "AdamW, bf16 masters": lambda: work.lean_adam(torch.bfloat16, torch.float32),
        "AdamW, fp16 masters": lambda: work.lean_adam(torch.float16, torch.float32),
        "AdamW, bf16 masters and moments": lambda: work.lean_adam(torch.bfloat16, torch.bfloat16),
        "AdamW, bf16 masters and 8-bit moments": lambda: work.lean_adam(torch.bfloat16, torch.uint8),
        "Lion, bf16 with fp32 masters": work.mixed_lion,
        "Norm, fp32": lambda: work.norm(torch.float32),
        "Norm, bf16": lambda: work.norm(torch.bfloat16),
    }
    print("| Step | Kernel, ms | Copy, ms | Kernel / copy | torch, ms |\n| --- | --- | --- | --- | --- |")
    for name, case in cases.items():
        bytes_moved, ours, theirs = case()
        kernel = milliseconds(ours, work.device)
        peer = f"{milliseconds(theirs, work.device):.2f}" if theirs else ""
        del ours, theirs
        limit = milliseconds(work.copy(bytes_moved), work.device)
        print(f"| {name} | {kernel:.2f} | {limit:.2f} | {kernel / limit:.2f} | {peer} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default: 1)")
    parser.add_argument("--elements", type=int, help="in all tensors together (default: 2^26 on a CPU, 2^29 on a GPU)")
    parser.add_argument("--tensors", type=int, default=128, help="how many share the elements (default: 128)")
    args = parser.parse_args()
    device, on_gpu = torch.device(args.device), args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    elements = args.elements or (2**29 if on_gpu else 2**26)
    if not 0 < args.tensors <= elements or args.threads < 1:
        parser.error("there must be at least one thread, one tensor, and one element for each tensor")
    torch.set_num_threads(args.threads)
    hardware = torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU, {args.threads} thread(s)"
    compiled = native.library() and (not on_gpu or native.cuda_library(0))
    print(f"{hardware}, torch {torch.__version__}, {elements:,} elements in {args.tensors} tensors")
    print("" if compiled else "The kernels cannot be built here: these are the times of their twins.\n")
    report(Workload(device, elements, args.tensors))


if __name__ == "__main__":
    main()
