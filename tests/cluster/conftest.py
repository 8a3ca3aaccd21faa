"""Tests on two hosts, with the real ssh, pdsh, MPIs and Slurm. `make cluster` installs those and runs these."""

import contextlib
import os
import shlex
import sys

import psutil
import pytest
from cluster.hosts import ADDRESSES, PATH, PROGRAMS, SSH_PORT, start_hosts
from lab import Lab, Launch, alive, until

# For each installation that is tested: its name for --launcher, and what it needs in --launcher_args.
STARTERS = {
    "ssh": ("ssh", ""),
    "pdsh": ("pdsh", ""),
    "openmpi4": ("openmpi", "--allow-run-as-root"),
    "openmpi5": ("openmpi", "--allow-run-as-root"),
    "mpich": ("mpich", ""),
    "mvapich": ("mvapich", ""),
    "impi": ("impi", ""),
    "slurm": ("slurm", ""),
}


class Cluster(Lab):
    """A lab whose commands run on node1, unless another host is named."""

    def __init__(self, folder, hosts):
        super().__init__(folder)
        self.hosts = hosts
        self.env["PATH"] = f"{folder / 'bin'}:{PATH}"
        self.env["HOME"] = "/run/home"
        self.env["PYTHONDONTWRITEBYTECODE"] = "1"
        # OpenMPI's daemons would try the card that leads nowhere first, for two minutes.
        self.env["OMPI_MCA_oob_tcp_if_include"] = self.env["PRTE_MCA_prte_if_include"] = "eth0"
        del self.env["GLOO_SOCKET_IFNAME"]
        self.mock("deepspeed", "from deepspeed.launcher.runner import main; sys.exit(main())")
        self.mock("ds_report", "from deepspeed.env_report import cli_main; cli_main()")
        self.write("bin/python", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (folder / "bin/python").chmod(0o755)

    def use(self, starter):
        """Put an installation of MPI on PATH."""
        if (PROGRAMS / starter).is_dir():
            self.env["PATH"] = f"{PROGRAMS / starter / 'bin'}:{self.env['PATH']}"

    def flags(self, starter, slots=(2, 1)):
        """Write a hostfile, and give the flags that reach its nodes. Rank 0 is not on the launcher's host."""
        self.write("hostfile", f"node2 slots={slots[0]}\nnode1 slots={slots[1]}\n")
        self.use(starter)
        kind, arguments = STARTERS[starter]
        port = [] if kind == "slurm" else ["--ssh_port", SSH_PORT]
        return ["--launcher", kind, "--launcher_args", arguments, *port]

    def let_ssh_find_the_port(self):
        """For commands that have no --ssh_port."""
        self.hosts["node1"].run(f"mkdir -p ~/.ssh; echo Port {SSH_PORT} > ~/.ssh/config")

    def resolve_names_as_debian_does(self):
        for host in self.hosts.values():
            host.resolve_own_name("127.0.1.1")

    def spawn(self, *command, host="node1", **options):
        return super().spawn(*self.hosts[host].enter(self.folder), *command, **options)

    def program(self, launch: Launch):
        """The process that `spawn` started on the host. `launch` itself is the nsenter that waits for it."""
        return until(psutil.Process(launch.pid).children)[0]

    def await_records(self, count):
        until(lambda: len(self.records("*")) == count or any(launch.poll() for launch in self._launches))
        assert len(self.records("*")) == count, [launch.log.read_text() for launch in self._launches]

    def survivors(self):
        """Whatever still runs in the lab's folder, on either host."""
        inside = psutil.process_iter(["cwd"])
        return [process for process in inside if process.info["cwd"] == str(self.folder) and alive(process)]

    def await_quiet(self):
        until(lambda: not self.survivors())
        until(lambda: not self.hosts["node1"].run("squeue --noheader"))

    def close(self):
        self.hosts["node1"].run("scancel --user root; rm -rf ~/.ssh")
        for name, host in self.hosts.items():
            host.resolve_own_name(ADDRESSES[name])
        super().close()
        self.await_quiet()


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    assert os.geteuid() == 0 and PROGRAMS.is_dir(), "these tests need root and their programs: run `make cluster`"
    with contextlib.ExitStack() as stack:
        yield start_hosts(tmp_path_factory.mktemp("settings"), stack)


@pytest.fixture
def lab(tmp_path, hosts):
    # The name is awkward on purpose: it passes through every shell on the way to a node.
    with contextlib.closing(Cluster(tmp_path / "it's a %h $job", hosts)) as made:
        yield made


@pytest.fixture(params=list(STARTERS))
def starter(request):
    return request.param
