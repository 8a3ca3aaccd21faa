"""A scratch folder for launchers, and a real ssh server on loopback. The other starters are in tests/cluster."""

import contextlib
import getpass
import os
import shutil
import subprocess

import pytest
from lab import Lab, until
from ranks import free_port


@pytest.fixture
def lab(tmp_path):
    # The name is awkward on purpose: it passes through every shell on the way to a node.
    with contextlib.closing(Lab(tmp_path / "it's a %h $job")) as made:
        yield made


def need(*programs):
    paths = [shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin") for program in programs]
    if not all(paths):
        pytest.skip(f"needs {' and '.join(programs)}")
    return paths[0]


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """A server with its own keys and config. Gives its port, and a client config that leads every host to it."""
    program = need("sshd", "ssh", "ssh-keygen")
    folder, port = tmp_path_factory.mktemp("sshd"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known").write_text("test-server " + (folder / "host.pub").read_text())
    (folder / "server").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        f"StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n"
        f"SetEnv HOME={folder} ARRIVED_BY_SSH=1\n"
    )
    client = (
        f"HostName 127.0.0.1\nUser {getpass.getuser()}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nHostKeyAlias test-server\nUserKnownHostsFile {folder}/known\n"
        f"GlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
    )
    (folder / "client").write_text(client + f"Port {port}\n")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # An empty folder that sshd insists on when root runs it.
    with open(folder / "log", "w") as log:
        server = subprocess.Popen([program, "-D", "-e", "-f", folder / "server"], stderr=log)
    try:
        until(lambda: "listening" in (folder / "log").read_text() or server.poll() is not None)
        assert server.poll() is None, (folder / "log").read_text()
        yield port, folder / "client"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def cluster(lab, request):
    """cluster(slots) makes a hostfile of two nodes, both this machine, and gives the flags that reach them by ssh."""

    def make(slots=(1, 1)):
        lab.write("hostfile", f"127.0.0.2 slots={slots[0]}\n127.0.0.3 slots={slots[1]}\n")
        port, config = request.getfixturevalue("sshd")
        # With this config, ssh reads none of the user's own settings and reaches no other server.
        return [
            "--master_addr",
            "127.0.0.1",
            "--launcher",
            "ssh",
            "--ssh_port",
            port,
            "--launcher_args",
            f"-F {config}",
        ]

    return make
