"""`ds_report --cluster` on ranks that pose as nodes. tests/cluster has real faults of two hosts."""

import contextlib
import io
import os
import resource
import sys
import time
from unittest import mock

import pytest
from ranks import run_ranks

import deepspeed
from deepspeed import env_report
from deepspeed._report import cluster, meeting, probes, verdicts
from deepspeed._report.problems import Problem


def report(folder, nodes, fault=lambda rank: None, seconds=60):
    """The first rank's status and report. `nodes` has each rank's node, and `fault` runs first on each rank."""

    def body():
        rank = int(os.environ["RANK"])
        os.environ["CROSS_RANK"] = nodes[rank]
        probes._MESSAGE_BYTES = {"cpu": 1024, "cuda": 1024}
        verdicts._SLOW = 0  # Times on a busy machine say nothing.
        meeting._MARGIN = seconds / 2
        if fault(rank) == "absent":
            return None
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return cluster.check_cluster(str(folder), seconds, list), output.getvalue()

    first, *others = run_ranks(body, world=len(nodes), start=False)
    assert all(other in (None, (0, "")) for other in others)
    return first


def test_a_sound_job_of_uneven_nodes_passes_and_leaves_nothing(tmp_path):
    status, text = report(tmp_path, "0012")
    assert status == 0 and text.endswith("and loaded\nNo problems found.\n"), text
    assert text.count("GB/s") == 3 and "(node 0) x 2" in text
    assert not list(tmp_path.iterdir())


def test_each_fault_of_one_node_is_laid_at_its_door(tmp_path):
    def fault(rank):
        if rank == 1:
            probes.__version__ = "0.1"
            resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
            os.environ["NCCL_SOCKET_IFNAME"] = "absent0"
            probes.write_mark = mock.Mock(side_effect=PermissionError("Permission denied"))
            timed = probes.time_all_reduce
            probes.time_all_reduce = lambda *arguments: timed(*arguments) / 0

    status, text = report(tmp_path, "012", fault)
    problems = text.partition("\nProblems\n")[2].split("  - ")[1:]
    causes = ["deepspeed is 0.1", "only 300 files", "absent0 selects no", "all-reduce", "all-reduce", "Permission"]
    assert status == 1 and len(problems) == len(causes), text
    for problem, cause in zip(problems, causes, strict=True):
        assert cause in problem and "(node 1)" in problem
        assert "(node 0)" not in problem.partition("Remedy")[2] and "(node 2)" not in problem.partition("Remedy")[2]
    assert "A small job" not in text


def test_a_rank_that_never_comes_is_named(tmp_path):
    status, text = report(tmp_path, "01", lambda rank: rank and "absent", seconds=0.5)
    assert status == 1 and "rank(s) 1 never reached 127.0.0.1:" in text


def test_a_probe_that_hangs_is_given_up():
    assert run_ranks(probes.attempt, 0.01, time.sleep, 60, world=1, start=False) == [
        {"error": "no result after 0.01 s"}
    ]


@pytest.mark.parametrize("count", [3, 4, 5, 8])
def test_the_ring_finds_its_slow_node(count):
    rounds = verdicts.neighbours(count)
    for links in rounds:
        assert len({node for link in links for node in link}) == 2 * len(links)
    ring = [link for links in rounds for link in links]
    assert sorted(ring) == [[node, (node + 1) % count] for node in range(count)]
    speeds = {(f"n{a}", f"n{b}"): [{"value": 1e9 if 1 in (a, b) else 40e9}] for a, b in ring}
    problems = [found for found in verdicts.bandwidth(speeds) if isinstance(found, Problem)]
    assert len(problems) == 2 and all("GPUs of n1, or" in problem.remedy for problem in problems)


@pytest.mark.parametrize("flags", ["--timeout 5", "--cluster --timeout nan", "--cluster --hide_errors_and_warnings"])
def test_bad_flags_are_refused(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ds_report", *flags.split()])
    with pytest.raises(SystemExit):
        env_report.cli_main()
    assert "ds_report: error: --" in capsys.readouterr().err


def test_without_a_launcher_it_says_how_to_start_it(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cluster, "set_log_level_from_string", mock.Mock())
    assert cluster.check_cluster(".", 1, list) == 1
    assert "deepspeed --hostfile hosts ds_report --cluster" in capsys.readouterr().out


def test_start_up_raises_a_low_soft_limit_on_descriptors():
    def body():
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 900))
        deepspeed.init_distributed()
        return resource.getrlimit(resource.RLIMIT_NOFILE)

    assert run_ranks(body, world=1, start=False) == [(900, 900)]
