"""Two hosts on this machine, each with its own name, network and processes, and with ssh and Slurm between them.

One cable joins the two, and neither has a route to anything else. They share this machine's files, as nodes share a
file system. Debian 13's programs are laid over /usr, and each host has a private copy of /etc.
"""

import os
import subprocess
from pathlib import Path

import psutil
from lab import ROOT, until

PROGRAMS = ROOT / ".cluster"
ADDRESSES = {"node1": "192.0.2.1", "node2": "192.0.2.2"}
# Each host also has a card that leads nowhere, as a container's bridge or a firewalled network does.
DEAD_ENDS = {"node1": "198.51.100.1", "node2": "198.51.100.2"}
SSH_PORT = 2222  # Nothing listens on 22, so a starter that drops --ssh_port fails.
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# This is the host's first process. When its input closes, it ends, and the kernel ends all that ran on the host.
BOOT = """
set -e
name=$1 debian=$2 settings=$3
hostname $name
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/etc /run/work /run/sshd /run/munge /run/slurm /run/home
mount -t overlay -o "lowerdir=/etc,upperdir=/run/etc,workdir=/run/work" overlay /etc
mount -t overlay -o "lowerdir=$debian/usr:/usr" overlay /usr
rm -rf /etc/ssh /etc/slurm /etc/resolv.conf
cp -r "$settings/." /etc
cp -P "$debian"/etc/alternatives/slurm* /etc/alternatives
mknod /run/gpu0 c 1 3
mknod /run/gpu1 c 1 5
ip link set lo up
echo up
read
"""

SLURM = """
ClusterName=test
SlurmctldHost=node1(192.0.2.1)
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeAddr=192.0.2.1 CPUs=4 Gres=gpu:2
NodeName=node2 NodeAddr=192.0.2.2 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""

SSH_SERVER = f"""
Port {SSH_PORT}
HostKey /etc/ssh/key
AuthorizedKeysFile /etc/ssh/key.pub
StrictModes no
UsePAM no
PasswordAuthentication no
SetEnv ARRIVED_BY_SSH=1
"""

SSH_CLIENT = """
IdentityFile /etc/ssh/key
HostKeyAlias test-host
UserKnownHostsFile /dev/null
KexAlgorithms curve25519-sha256
"""


class Host:
    def __init__(self, name, settings):
        self.name = name
        namespaces = ["--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = ["unshare", *namespaces, "bash", "-c", BOOT, "boot", name, PROGRAMS / "debian", settings]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._boot = subprocess.Popen(command, cwd="/", env={"PATH": PATH}, text=True, **pipes)
        assert self._boot.stdout.readline() == "up\n", f"{name} did not start"
        self.pid = psutil.Process(self._boot.pid).children()[0].pid

    def enter(self, folder="/"):
        """The words to put before a command so that it runs on this host, in `folder`."""
        namespaces = ["--net", "--uts", "--ipc", "--mount", "--pid"]
        return ["/usr/bin/nsenter", f"--target={self.pid}", *namespaces, "/usr/bin/env", f"--chdir={folder}"]

    def run(self, script):
        command = [*self.enter(), "bash", "-ec", script]
        done = subprocess.run(command, env={"PATH": PATH}, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, f"{script} on {self.name}: {done.stderr}"
        return done.stdout

    def resolve_own_name(self, address):
        """Make this host's name stand for `address` here. Debian and Ubuntu install 127.0.1.1."""
        lines = [
            f"{value} {name}" for name, value in {"localhost": "127.0.0.1", **ADDRESSES, self.name: address}.items()
        ]
        Path(f"/proc/{self.pid}/root/etc/hosts").write_text("\n".join(lines) + "\n")

    def close(self):
        self._boot.communicate()


def _write_settings(folder):
    """The files of /etc that both hosts have."""
    files = {
        "passwd": "root:x:0:0::/run/home:/bin/bash\nsshd:x:100:65534::/run/sshd:/bin/false\n",
        "shadow": "root:*:19000::::::\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files\n",
        "bash.bashrc": "",
        "slurm/slurm.conf": SLURM,
        "slurm/gres.conf": "AutoDetect=off\nName=gpu File=/run/gpu[0-1] Flags=nvidia_gpu_env\n",
        "slurm/cgroup.conf": "CgroupPlugin=disabled\n",
        "ssh/sshd_config": SSH_SERVER,
        "ssh/ssh_config": SSH_CLIENT,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "slurm/munge.key").write_bytes(os.urandom(64))
    (folder / "slurm/munge.key").chmod(0o600)


def start_hosts(folder, stack):
    """Returns the hosts by name. They last until the ExitStack `stack` closes."""
    _write_settings(folder)
    hosts = {}
    for name in ADDRESSES:
        hosts[name] = Host(name, folder)
        stack.callback(hosts[name].close)
    for name, host in hosts.items():
        [other] = set(DEAD_ENDS.values()) - {DEAD_ENDS[name]}
        host.run(f"""
            ip link add docker0 type veth peer name docker-end
            ip address add {DEAD_ENDS[name]}/24 dev docker0
            ip link set docker0 up
            ip link set docker-end up
            ip neighbour add {other} lladdr 02:00:00:00:00:01 dev docker0
        """)
    first, second = hosts.values()
    cable = f"ip link add eth0 netns {first.pid} type veth peer name eth0 netns {second.pid}"
    subprocess.run(cable.split(), env={"PATH": PATH}, check=True)
    first.run(f"""
        cd {folder}/ssh
        ssh-keygen -q -t ed25519 -N '' -f key
        echo test-host $(cat key.pub) > ssh_known_hosts
    """)
    for host in hosts.values():
        host.resolve_own_name(ADDRESSES[host.name])
        host.run(f"""
            ip address add {ADDRESSES[host.name]}/24 dev eth0
            ip link set eth0 up
            cp {folder}/ssh/* /etc/ssh
            /usr/sbin/sshd
            munged --force --key-file /etc/slurm/munge.key --log-file /run/munge/log --seed-file /run/munge/seed
        """)
    first.run("slurmctld")
    for host in hosts.values():
        host.run("slurmd")
    until(lambda: first.run("sinfo --noheader --format '%D %t'").strip() == "2 idle")
    return hosts
