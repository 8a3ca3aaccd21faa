"""Runs a function on real ranks, forked from this process so that they start in milliseconds."""

import contextlib
import datetime
import functools
import gc
import multiprocessing
import os
import pickle
import random
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


class RankFailed(AssertionError):
    pass


def free_port():
    """Below the range from which the kernel gives ports to other connections, which could take it before we do."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 29_000)))
            return probe.getsockname()[1]


def _subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@functools.cache
def _preload():
    """Does once, ahead of the forks, the imports and the lazy set-up that every rank would otherwise repeat."""
    import pydantic
    import torch._dynamo  # Every torch optimizer imports it, which takes seconds.

    import deepspeed.zero

    _ = deepspeed.initialize
    with torch.autograd.profiler.record_function("preload"):  # The first label imports a part of the profiler.
        pass
    for model in list(_subclasses(pydantic.BaseModel)):
        if model.__module__.startswith("deepspeed."):
            model.model_rebuild()  # A section of the config builds its validator at its first use.
    gc.freeze()  # A collection in a rank would otherwise copy every page that holds an object.


def _backend_for_a_shared_gpu(rank):
    """NCCL refuses two ranks on one GPU of one host. With TEST_SHARED_NCCL=1 they pose as hosts, over loopback."""
    if os.environ.get("TEST_SHARED_NCCL") != "1":
        return "gloo"
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return "nccl"


def _rank_main(function, args, rank, world, port, pipe, start, timeout):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    parent = os.getppid()
    torch.set_num_threads(1)  # torch rebuilds a thread pool after a fork, and two threads must not both do that.
    torch._dynamo.convert_frame.FRAME_COUNTER = 0  # The package is more careful in a process that has compiled.
    try:
        if start:
            backend = "gloo"
            if os.environ["DS_ACCELERATOR"] == "cuda":
                torch.cuda.set_device(rank % torch.cuda.device_count())
                backend = "nccl" if world <= torch.cuda.device_count() else _backend_for_a_shared_gpu(rank)
            dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        outcome = pickle.dumps((True, function(*args)))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)
    while os.getppid() == parent:  # Leaving now would break a peer that is still finishing a collective.
        time.sleep(0.2)
    os._exit(0)


def run_ranks(function, *args, world=2, start=True, timeout=120, may_die=False):
    """Call function(*args) on `world` ranks and return their results.

    start: make the default process group first, with `timeout` seconds for its collectives.
    may_die: a rank that ends without a result gives None, and the others go on.
    """
    _preload()
    fork, port = multiprocessing.get_context("fork"), free_port()
    processes, pending, results = [], {}, [None] * world
    sys.stdout.flush()
    try:
        for rank in range(world):
            ours, theirs = fork.Pipe(duplex=False)
            arguments = (function, args, rank, world, port, theirs, start, timeout)
            processes.append(fork.Process(target=_rank_main, args=arguments))
            processes[-1].start()
            theirs.close()
            pending[ours] = rank
        while pending:
            for pipe in wait(list(pending)):
                rank = pending.pop(pipe)
                try:
                    succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    if may_die:
                        continue
                    processes[rank].join(5)
                    raise RankFailed(f"rank {rank} died with status {processes[rank].exitcode}") from None
                if not succeeded:
                    raise RankFailed(f"rank {rank} raised:\n{results[rank]}")
        return results
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
