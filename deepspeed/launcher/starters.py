"""The ssh, pdsh, mpirun and srun commands that run `node` on other machines."""

import argparse
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

from .child import Child
from .errors import LaunchError
from .job import JOB_VARIABLE, Job
from .peers import is_loopback

REMOTE_SHELLS = ("ssh", "pdsh")

# A guard has no terminal to ask for a password on, and must notice a node that has gone silent.
_SSH_OPTIONS = ["-o", "BatchMode=yes", "-o", "ServerAliveInterval=30", "-o", "ServerAliveCountMax=10"]
# What the node's Python needs before it can read the job.
_BOOTSTRAP = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH")


def source_line(script: str) -> str:
    return f". {shlex.quote(os.path.abspath(os.path.expanduser(script)))}"


class Starters:
    def __init__(self, args: argparse.Namespace) -> None:
        self.kind: str = args.launcher or ("pdsh" if shutil.which("pdsh") else "ssh")
        self._port = args.ssh_port
        self._venv_script = args.venv_script
        if self._port and self.kind == "slurm":
            raise LaunchError("--ssh_port is refused with --launcher slurm, which does not use ssh")
        try:
            self._extra = shlex.split(args.launcher_args)
        except ValueError as error:
            raise LaunchError(f"--launcher_args: {error}") from None
        self._program = self._find_program()

    def _find_program(self) -> str:
        name = {"ssh": "ssh", "pdsh": "pdsh", "slurm": "srun"}.get(self.kind, "mpirun")
        path = shutil.which(name)
        if not path:
            raise LaunchError(f"--launcher {self.kind} needs {name}, which is not on PATH")
        if name == "mpirun":  # Where several MPIs share a folder, mpirun is only one of them.
            exact = "mpirun.openmpi" if self.kind == "openmpi" else "mpiexec.hydra"
            return shutil.which(exact, path=os.path.dirname(path)) or path
        return path

    def plan(self, job: Job) -> list[Child]:
        if self.kind in REMOTE_SHELLS:
            return [self._through_shell(job, node_rank) for node_rank in range(len(job.nodes))]
        options, rank_variable = self._task_options(job)
        command = [self._program, *options, *self._extra, "bash", "-c", self._node_script(job, rank_variable)]
        env = {**self._environment(), JOB_VARIABLE: job.encode()}
        return [Child(os.path.basename(self._program), command, env, is_starter=True)]

    def ask_address(self, host: str) -> str:
        """The host's own address. Its name in the hostfile may be an ssh alias that means nothing to the ranks."""
        question = "sh -c 'echo ADDRESSES $SSH_CONNECTION / $(hostname -I)'"
        command = [*self._shell(host), question]
        reply = subprocess.run(
            command, env=self._environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        match = re.search(r"ADDRESSES (.*)/(.*)", reply.stdout)
        if not match:
            raise LaunchError(f"cannot log in to {host} without a password: {reply.stderr.strip()}")
        addresses = match[1].split()[2:3] + match[2].split()
        return next((address for address in addresses if not is_loopback(address)), host_address(host))

    def _shell(self, host: str) -> list[str]:
        if self.kind == "pdsh":
            return [self._program, "-S", *self._extra, "-w", host]
        return [self._program, *self._extra, *self._port_option(), *_SSH_OPTIONS, host]

    def _port_option(self) -> list[str]:
        return ["-p", str(self._port)] if self._port else []

    def _environment(self) -> dict[str, str]:
        env = dict(os.environ)
        options = self._port_option()
        if self.kind == "pdsh":
            env.setdefault("PDSH_RCMD_TYPE", "ssh")
            options += _SSH_OPTIONS
        variable = {
            "pdsh": "PDSH_SSH_ARGS_APPEND",
            "openmpi": "OMPI_MCA_plm_rsh_args",
            "mpich": "HYDRA_LAUNCHER_EXTRA_ARGS",
            "mvapich": "HYDRA_LAUNCHER_EXTRA_ARGS",
            "impi": "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
        }.get(self.kind)
        if variable and options:
            env[variable] = " ".join([env.get(variable, ""), *options]).strip()
        return env

    def _through_shell(self, job: Job, node_rank: int) -> Child:
        """One starter a node, even with pdsh: its end tells at once which node is lost."""
        host = job.nodes[node_rank].host
        feed = b""
        if self.kind == "ssh":  # On standard input, the job's variables stay out of the process list.
            script = self._node_script(job, str(node_rank))
            feed = job.encode().encode()
        else:  # pdsh passes no input on, and expands % in its command.
            script = self._node_script(job, str(node_rank), f"{JOB_VARIABLE}={job.encode()}").replace("%", "%%")
        shell = self._shell(host)
        name = f"{self.kind} to {host}"
        return Child(name, [*shell, script], self._environment(), is_starter=True, feed=feed, remote_shell=shell)

    def _node_script(self, job: Job, argument: str, *settings: str) -> str:
        bootstrap = [f"{name}={job.exports[name]}" for name in _BOOTSTRAP if name in job.exports]
        node = ["exec", "env", *bootstrap, *settings, sys.executable, "-m", "deepspeed.launcher.node", argument]
        venv = [source_line(self._venv_script)] if self._venv_script else []
        return " && ".join([f"cd {shlex.quote(job.folder)}", *venv, shlex.join(node)])

    def _task_options(self, job: Job) -> tuple[list[str], str]:
        """The options for one unbound task a rank, in the hostfile's order, and the variable that holds its rank."""
        count = ["-n", str(job.world_size)]
        hosts = ",".join(f"{node.host}:{len(node.slots)}" for node in job.nodes)
        if self.kind == "openmpi":
            placement = ["--host", hosts, "--map-by", "slot", "--bind-to", "none"]
            return [*count, *placement, "-x", JOB_VARIABLE], "OMPI_COMM_WORLD_RANK"
        if self.kind == "slurm":
            tasks = ",".join(node.host for node in job.nodes for _ in node.slots)
            placement = [f"--nodes={len(job.nodes)}", f"--nodelist={tasks}", "--distribution=arbitrary"]
            return [*count, *placement, "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL"], "SLURM_PROCID"
        unbound = ["-genv", "I_MPI_PIN", "0"] if self.kind == "impi" else []
        return [*count, "-hosts", hosts, *unbound], "PMI_RANK"


def host_address(host: str) -> str:
    """The name under which other machines know a hostfile's host."""
    name = host.rpartition("@")[2]
    return socket.gethostname() if name == "localhost" else name
