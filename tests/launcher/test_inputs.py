"""Flags and files, without starting anything."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeed.launcher import hardware
from deepspeed.launcher.arguments import parse_args
from deepspeed.launcher.errors import LaunchError
from deepspeed.launcher.files import read_environment_file, read_hostfile
from deepspeed.launcher.reports import ReportFilter
from deepspeed.launcher.resources import choose_nodes


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def save(text, encoding="utf-8", newline="\n"):
        (tmp_path / "file").write_bytes(text.replace("\n", newline).encode(encoding))
        return str(tmp_path / "file")

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(saved, encoding, newline):
    hosts = "b slots=2\n\n# été\n  a.example\tslots = 4  # fast\nme@c slots=1 max_slots=8\nidle slots=0"
    assert list(read_hostfile(saved(hosts, encoding, newline)).items()) == [("b", 2), ("a.example", 4), ("me@c", 1)]
    assert read_environment_file(saved("A=é\n\n# c\nB=2\n", encoding, newline)) == {"A": "é", "B": "2"}


@pytest.mark.parametrize(
    "line", ["b", "b:4", "b slots=", "b slots=-1", "b slots=2.5", "b slot=2", "-oX slots=1", "a slots=1"]
)
def test_bad_hostfile_line_is_named(saved, line):
    with pytest.raises(LaunchError, match="file, line 3"):
        read_hostfile(saved(f"a slots=1\n\n{line}\n"))


def test_unusable_hostfiles(saved, tmp_path):
    with pytest.raises(LaunchError, match="no slots"):
        read_hostfile(saved("# nothing\n"))
    with pytest.raises(LaunchError, match="cannot read"):
        read_hostfile(str(tmp_path))


@pytest.mark.parametrize(
    "text, value",
    [
        ("A=x=y", "x=y"),
        ("A=", ""),
        ("export A=1", "1"),
        (" A = 1 ", "1"),
        ("A=1\nA=2", "2"),
        ("A=$HOME/a b", "$HOME/a b"),
        ('A=" a # b "  # why', " a # b "),
        ("A='$x \"y\"'", '$x "y"'),
        ('A="a" and "b"', '"a" and "b"'),
        ('A={"k":"v"}', '{"k":"v"}'),
        ("A=eth0  # the fast one", "eth0"),
        ("A=a#b #fff", "a#b #fff"),
    ],
)
def test_environment_values(saved, text, value):
    assert read_environment_file(saved(text)) == {"A": value}


def test_bad_environment_line_is_named_but_not_shown(saved):
    with pytest.raises(LaunchError, match="line 2: expected NAME=VALUE$"):
        read_environment_file(saved("A=1\nTOKEN secret"))


def choose(hostfile, flags):
    return {node.host: node.slots for node in choose_nodes(parse_args(["-H", hostfile, *flags.split(), "x.py"]))}


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", {"a": [0, 1], "b": [0, 1, 2]}),
        ("--num_nodes -1 --num_gpus=-1", {"a": [0, 1], "b": [0, 1, 2]}),
        ("--num_nodes 1", {"a": [0, 1]}),
        ("--num_gpu 1", {"a": [0], "b": [0]}),
        ("--num_accelerators=1", {"a": [0], "b": [0]}),
        ("-i b:0,2@a", {"a": [0, 1], "b": [0, 2]}),
        ("-e a", {"b": [0, 1, 2]}),
        ("--exclude a:0,1@b:1", {"b": [0, 2]}),
    ],
)
def test_choice_of_slots(saved, flags, expected):
    assert list(choose(saved("a slots=2\nb slots=3"), flags).items()) == list(expected.items())


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("-i c", "no host c"),
        ("-e a:2", "a has no slot 2"),
        ("-i a:0-1", "'a:0-1' is not"),
        ("-i a,b", "joined with '@'"),
        ("-i a:0,0", "twice"),
        ("-e a@b", "leaves no slot"),
        ("--num_nodes 3", "only 2"),
    ],
)
def test_bad_choice_of_slots(saved, flags, cause):
    with pytest.raises(LaunchError, match=cause):
        choose(saved("a slots=2\nb slots=3"), flags)


def test_several_nodes_need_a_hostfile(tmp_path):
    with pytest.raises(LaunchError, match="needs a hostfile"):
        choose(str(tmp_path / "absent"), "--num_nodes 2")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--autotuning tune", "--autotuning is refused"),
        ("--elastic_training", "--elastic_training is refused"),
        ("--max_elastic_nodes=2", "--max_elastic_nodes is refused"),
        ("--num_gpus 0", "--num_gpus.*too small"),
        ("--master_port 70000", "--master_port.*too large"),
        ("--num_gpus 1 -i a", "--include and --num_gpus"),
        ("--module --no_python", "--module and --no_python"),
        ("--no_ssh", "needs --node_rank"),
        ("--node_rank 1", "needs --no_ssh"),
        ("--launcher pbs", "invalid choice"),
        ("--misspelt", "--misspelt"),
    ],
)
def test_bad_flags(capsys, flags, cause):
    with pytest.raises(SystemExit) as stop:
        parse_args([*flags.split(), "x.py"])
    assert stop.value.code == 2 and re.search(cause, capsys.readouterr().err)


def test_launcher_args_may_start_with_a_dash():
    assert parse_args(["--launcher_args", "--verbose", "x.py"]).launcher_args == "--verbose"


@pytest.mark.parametrize("text", ["", "a", "3-1", "0-3,2", "1,,2"])
def test_bad_core_list(text):
    with pytest.raises(LaunchError, match="--bind_core_list"):
        hardware.parse_core_list(text)


def test_shares_on_a_machine_with_hyperthreads_and_a_quota(tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(hardware, "_CPUS", tmp_path)
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert [hardware.thread_count(ranks) for ranks in (1, 2, 3, 16)] == [4, 2, 1, 1]
    assert hardware.share_cores(2, None) == [[0, 4, 1, 5], [2, 6, 3, 7]]
    assert hardware.share_cores(2, hardware.parse_core_list("1-2,7,0")) == [[1, 2], [7, 0]]
    with pytest.raises(LaunchError, match="9 ranks"):
        hardware.share_cores(9, None)
    (tmp_path / "cpu.max").write_text("200000 100000\n")
    assert hardware.thread_count(1) == 2


@given(st.lists(st.integers(1, 60)))
def test_reports_are_found_wherever_the_stream_is_cut(cuts):
    stream = b'bar\r\x1edeepspeed {"pid": 5}\nplain \x1e text\n\xff end\x1e'
    edges = sorted({0, *(cut for cut in cuts if cut < len(stream)), len(stream)})
    splitter = ReportFilter()
    parts = [splitter.feed(stream[a:b]) for a, b in zip(edges, edges[1:], strict=False)] + [splitter.feed(b"")]
    assert b"".join(output for output, _ in parts) == b"bar\rplain \x1e text\n\xff end\x1e"
    assert [report for _, reports in parts for report in reports] == [{"pid": 5}]


@pytest.mark.peer
def test_every_upstream_flag_is_known(tmp_path, capsys):
    peer = Path(__file__).resolve().parents[2] / ".venv-peer/bin/deepspeed"
    if not peer.exists():
        pytest.skip("needs upstream in .venv-peer")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    theirs = subprocess.run([peer, "--help"], cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout
    with pytest.raises(SystemExit):
        parse_args(["--help"])
    flags = lambda text: set(re.findall(r"(?:^  |, )(--?\w+)", text, re.MULTILINE))
    assert flags(theirs) - flags(capsys.readouterr().out) == {"--autotuning"}
