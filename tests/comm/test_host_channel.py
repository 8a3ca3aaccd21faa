"""The host channel: what it carries, which address it uses, and what it holds."""

import datetime
import gc
import logging
import os
import pathlib
import signal
import socket
import struct
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from ranks import free_port, run_ranks

import deepspeed
from deepspeed._comm import addresses, endpoint, watchdog, wire
from deepspeed._comm.host import RanksOutOfStep, exchange_objects, host_group
from deepspeed._sharding.explicit import Edit
from deepspeed._utils.logging import logger
from deepspeed.moe.layer import MoE


def test_plain_values_come_back_as_they_were():
    value = {
        (1, "a"): [None, True, 2**70, -0.0, float("inf"), "é\udc80", b"\x00\xff", {1, 2}, frozenset(), ()],
        "records": [Edit(3, (2, 2), torch.bfloat16, False), torch.Size([1, 2]), pathlib.Path("a/b")],
    }
    assert repr(wire.decode(wire.encode(value))) == repr(value)
    tensors = [torch.randn(3, 4).bfloat16().t(), torch.tensor(True), torch.empty(0, 2), torch.randn(2) * 1j]
    for sent, got in zip(tensors, wire.decode(wire.encode(tensors)), strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
    array = np.arange(6, dtype=np.int32).reshape(2, 3).T
    np.testing.assert_array_equal(wire.decode(wire.encode(array)), array, strict=True)


def test_a_message_cannot_name_code_to_run():
    with pytest.raises(wire.NotPlain, match="SimpleNamespace"):
        wire.encode([SimpleNamespace()])
    for module, name in (("os", "getcwd"), ("deepspeed._comm.host", "HostGroup"), ("not_imported", "Thing")):
        text = f'[["record","{module}","{name}"],[]]'.encode()
        with pytest.raises(ValueError, match=f"unknown {name}"):
            wire.decode(len(text).to_bytes(8, "little") + text)


@pytest.mark.parametrize(
    ("names", "address"),
    [("eth", "10.0.0.2"), ("=eth10", "10.1.0.2"), ("^lo,docker,eth", "fd00::2"), ("ib,lo", "fd00::2"), ("eno", None)],
)
def test_interfaces_are_named_as_for_nccl(names, address):
    cards = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": "10.0.0.2", "eth10": "10.1.0.2", "eno1": "10.2.0.2"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in cards.items()}
    entries["ib0"] = [SimpleNamespace(family=socket.AF_INET6, address=each) for each in ("fe80::1%ib0", "fd00::2")]
    states = {name: SimpleNamespace(isup=name != "eno1") for name in entries}
    with mock.patch.multiple(psutil, net_if_addrs=lambda: entries, net_if_stats=lambda: states):
        assert addresses.interface_address(names) == address


def test_an_exchange_takes_few_messages_and_few_connections():
    def body():
        # With no setting and several nodes, the address comes from the route to the store.
        del os.environ["LOCAL_WORLD_SIZE"], os.environ["GLOO_SOCKET_IFNAME"]
        before = psutil.Process().num_fds()
        host = host_group()
        with mock.patch.object(host._endpoint, "send", wraps=host._endpoint.send) as sends:
            assert host.exchange(("rank", host.rank // 2)) == [("rank", rank // 2) for rank in range(7)]
        assert [each.rank for each in exchange_objects(dist.group.WORLD, SimpleNamespace(rank=host.rank))] == [
            *range(7)
        ]
        deadline = time.monotonic() + 10  # A question to a late rank has a connection for a moment.
        while psutil.Process().num_fds() - before > 7 and time.monotonic() < deadline:
            time.sleep(0.05)
        return sends.call_count, psutil.Process().num_fds() - before

    assert run_ranks(body, world=7) == [(3, 1 + 2 * 3)] * 7


def test_a_connection_without_the_secret_is_closed_unread():
    def body():
        host = host_group()
        forged = wire.encode("forged")
        with socket.create_connection(host._endpoint.locate(host._endpoint.address)) as link:
            link.sendall(bytes(16) + struct.pack("<qqq", host._number, 1 - host.rank, len(forged)) + forged)
            assert link.recv(1) == b""
        host.send("true", 1 - host.rank)
        return host.receive(1 - host.rank)

    assert run_ranks(body) == ["true", "true"]


def test_every_rank_says_which_address_cannot_be_reached():
    port = free_port()

    def body():
        made = endpoint.Endpoint.__init__

        def misaddressed(self):
            made(self)
            self.address = self.address._replace(port=port)

        if dist.get_rank() == 2:
            endpoint.Endpoint.__init__ = misaddressed
        with pytest.raises(RanksOutOfStep, match=f"to rank 2 at 127.0.0.1 port {port}.* set NCCL_SOCKET_IFNAME"):
            host_group()

    run_ranks(body, world=3)


def test_a_destroyed_process_group_leaves_no_thread_and_no_descriptor():
    ports = [free_port() for _ in range(3)]

    def body():
        held = []
        for port in ports:
            os.environ["MASTER_PORT"] = str(port)
            deepspeed.init_distributed()
            model = MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)
            zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
            config = {"train_batch_size": 2, "optimizer": {"type": "SGD"}, "zero_optimization": zero}
            config["sequence_parallel_size"] = 2 if port == ports[1] else 1
            engine = deepspeed.initialize(model=model, config=config)[0]
            engine.backward(engine(torch.ones(1, 4, device=engine.device))[0].sum())
            engine.step()
            dist.barrier()
            del engine, model
            dist.destroy_process_group()
            for _ in range(3):
                gc.collect()
            deadline = time.monotonic() + 10
            while threading.active_count() > 1 and time.monotonic() < deadline:
                time.sleep(0.05)
            held.append((threading.active_count(), psutil.Process().num_fds()))
        return held

    for held in run_ranks(body, start=False):
        assert held == [(1, held[0][1])] * 3


def warnings_after_a_moment():
    """The list that gets this rank's log from now on, in which a stall is reported after 0.4 s."""
    os.environ["DEEPSPEED_STALL_SECONDS"] = "0.4"
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    return messages


def test_a_stuck_job_logs_where_each_rank_is():
    def body():
        reports = warnings_after_a_moment()
        config = {"train_batch_size": 3, "optimizer": {"type": "SGD"}}
        engine = deepspeed.initialize(model=torch.nn.Linear(4, 4), config=config)[0]
        pair = dist.new_group([0, 2], timeout=datetime.timedelta(seconds=60), backend="gloo")

        def read_slow_data():
            while not any("read_slow_data" in each and "barrier" in each and "at empty_" in each for each in reports):
                time.sleep(0.01)

        if dist.get_rank() == 0:
            read_slow_data()
        if dist.get_rank() != 1:
            dist.barrier(pair)
        engine.empty_partition_cache()
        return [report for report in reports if "have not met" in report]

    first, *others = run_ranks(body, world=3)
    entries = dict(entry.split(f" on {socket.gethostname()}:", 1) for entry in first[-1].split("\nrank(s) ")[1:])
    assert "in read_slow_data" in entries["0"]
    assert entries["1"].startswith(" waiting at empty_partition_cache()")
    assert "in barrier" in entries["2"]
    assert others == [[], []]


def test_the_last_rank_of_a_subgroup_reports_that_its_first_has_frozen(monkeypatch):
    monkeypatch.setattr(watchdog, "_ANSWER_SECONDS", 0.5)

    def body():
        reports = warnings_after_a_moment()
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            return ""
        frozen = host_group(group).exchange(os.getpid())[0]
        if dist.get_rank() == 1:
            return ""
        os.kill(frozen, signal.SIGSTOP)
        while not any("no answer" in report for report in reports):
            time.sleep(0.01)
        os.kill(frozen, signal.SIGCONT)
        return reports[-1]

    assert "\nrank(s) 1: no answer" in run_ranks(body, world=3)[2]


def test_a_report_on_many_ranks_stays_short():
    answers = {rank: (f"node{rank // 8}", "late\n" if rank in (13, 14) else "waiting\n") for rank in range(1024)}
    lines = watchdog._report(answers, 180).splitlines()[1:]
    assert lines == ["rank(s) 13, 14 on node1: late", "rank(s) 0-12, 15-1023 on 128 hosts: waiting"]


def test_a_rank_that_is_late_for_the_start_is_reported(tmp_path):
    def body():
        warnings_after_a_moment()
        logger.addHandler(logging.FileHandler(tmp_path / "log"))
        stages = {
            f"for 2 ranks to meet at 127.0.0.1:{os.environ['MASTER_PORT']}": deepspeed.init_distributed,
            "for rank 1, which has not reached deepspeed.initialize": host_group,
        }
        for warning, call in stages.items():
            while os.environ["RANK"] == "1" and warning not in (tmp_path / "log").read_text():
                time.sleep(0.01)
            call()

    run_ranks(body, start=False)
    assert (tmp_path / "log").read_text().startswith(f"rank 0 on {socket.gethostname()} has waited 0.4 s")
