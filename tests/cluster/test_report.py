"""`ds_report --cluster` names the host at fault. A sound cluster's report is in test_slurm_guide.py."""

from cluster.hosts import DEAD_ENDS


def problems(launch):
    return launch.output.partition("\nProblems\n")[2]


def test_a_host_with_other_versions_few_descriptors_and_a_disk_of_its_own(lab):
    lab.resolve_names_as_debian_does()
    activate = """
        if [ $(uname -n) = node1 ]; then
            ulimit -n 400
            mkdir -p /run/home/site/peft-0.1.dist-info
            printf 'Name: peft\\nVersion: 0.1\\n' > /run/home/site/peft-0.1.dist-info/METADATA
        fi
    """
    lab.write("activate", activate)
    lab.env["PYTHONPATH"] += ":/run/home/site"
    report = ["ds_report", "--cluster", "--output_dir", "/run/home/output", "--timeout", 60]
    launch = lab.run(*lab.flags("ssh", (1, 1)), "--venv_script", "activate", *report, status=1)
    assert "node2 + node1" in launch.output
    assert problems(launch).count("Remedy") == 3, launch.output
    assert "peft is 0.1 on node1" in problems(launch)
    assert "on node1, a rank may open only 400 files" in problems(launch)
    assert "/run/home/output on node1 does not show what node2 has written" in problems(launch)
    assert [host.run("ls /run/home/output") for host in lab.hosts.values()] == ["", ""]


def test_an_interface_that_leads_nowhere(lab):
    lab.env["NCCL_SOCKET_IFNAME"] = "docker0"
    launch = lab.run(*lab.flags("ssh", (1, 1)), "ds_report", "--cluster", "--timeout", 30, status=1)
    for name, address in DEAD_ENDS.items():
        assert f"{name} cannot be reached at {address} port" in problems(launch), launch.output
    assert "All-reduce" not in launch.output


def test_a_master_that_cannot_be_reached(lab):
    flags = [*lab.flags("ssh", (1, 1)), "--master_addr", DEAD_ENDS["node2"]]
    launch = lab.run(*flags, "ds_report", "--cluster", "--timeout", 10, status=1)
    assert f"rank 1 on node1 cannot reach the first rank at {DEAD_ENDS['node2']}" in problems(launch), launch.output
