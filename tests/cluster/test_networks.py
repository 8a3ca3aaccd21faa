"""The host channel, gloo and the stall report between two hosts, each of which has a second, useless card."""

import re

import pytest
from cluster.hosts import ADDRESSES, DEAD_ENDS
from training_script import prepare

# Gloo connects nothing until it is used, so this job needs no more of the network than one that has only NCCL.
HOST_CHANNEL = """
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    import torch.distributed as dist
    from deepspeed._comm.host import RanksOutOfStep, host_group

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("gloo")
    start = time.monotonic()
    try:
        host = host_group()
        said = host.exchange((os.uname().nodename, host._endpoint.address.host))
        host.unanimous(0)
    except RanksOutOfStep as error:
        said = str(error)
    with open(f"said{rank}.json", "w") as file:
        json.dump({"said": said, "seconds": time.monotonic() - start}, file)
    for other in range(3):
        wait_for(f"said{other}.json")
"""


def test_the_host_channel_needs_no_setting_on_stock_hosts(lab):
    lab.script(HOST_CHANNEL)
    lab.resolve_names_as_debian_does()
    lab.run(*lab.flags("ssh"), "--master_addr", "node2", "script.py")
    expected = [["node2", ""], ["node2", ""], ["node1", ADDRESSES["node1"]]]
    assert [each["said"] for each in lab.records("said*")] == [expected] * 3


def test_every_rank_soon_names_the_address_that_drops_its_packets(lab):
    lab.script(HOST_CHANNEL)
    lab.env["NCCL_SOCKET_IFNAME"] = "docker0"
    lab.run(*lab.flags("ssh"), "script.py")
    assert len(lab.records("said*")) == 3
    for each in lab.records("said*"):
        found = re.search(r"cannot connect to rank (\d) at (\S+) port .* set NCCL_SOCKET_IFNAME", each["said"])
        assert found and found[2] == DEAD_ENDS["node1" if found[1] == "2" else "node2"], each
        assert each["seconds"] < 60


@pytest.mark.parametrize("master", [[], ["--master_addr", "node2"]], ids=["by address", "by name"])
def test_cpu_ranks_train_on_stock_hosts(lab, master):
    check = prepare(lab)
    lab.resolve_names_as_debian_does()
    lab.run(*lab.flags("ssh", (1, 1)), *master, "train.py")
    check(world=2)


def test_a_stuck_job_shows_the_stacks_of_both_hosts(lab):
    lab.script("""
        os.environ["DEEPSPEED_STALL_SECONDS"] = "4"
        import torch, deepspeed

        def read_from_a_stale_mount():
            time.sleep(300)

        def average_the_loss():
            torch.distributed.all_reduce(torch.ones(1))

        deepspeed.initialize(model=torch.nn.Linear(2, 2), config={"train_batch_size": 3})
        record()
        read_from_a_stale_mount() if rank == 2 else average_the_loss()
    """)
    launch = lab.start(*lab.flags("ssh"), "script.py")
    pattern = r"rank\(s\) 2\b[^(]*(?:(?!rank\(s\)).)*in read_from_a_stale_mount.*rank\(s\) 0, 1\b.*in average_the_loss"
    lab.until(lambda: re.search(pattern, launch.log.read_text(), re.DOTALL), seconds=240)
    # A host that has frozen still accepts connections, and never answers.
    lab.hosts["node1"].run(f"kill -STOP {lab.records()[2]['pid']}")
    lab.until(lambda: re.search(r"rank\(s\) 2\b.*: no answer", launch.log.read_text()))
    lab.hosts["node1"].run(f"kill -KILL {lab.records()[2]['pid']}")
    assert "rank 2 on node1 failed first" in launch.finish(137).last_line
