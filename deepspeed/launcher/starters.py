"""The ssh, pdsh, mpirun and srun commands that run `node` on other machines."""

import argparse
import dataclasses
import functools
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
from .reports import Contact, signal_name

REMOTE_SHELLS = ("ssh", "pdsh")

# A guard has no terminal to ask for a password on, and must notice a node that has gone silent.
_SSH_OPTIONS = ["-o", "BatchMode=yes", "-o", "ServerAliveInterval=30", "-o", "ServerAliveCountMax=10"]
# What the node's Python needs before it can read the job.
_BOOTSTRAP = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH")
# The variables from which each starter takes more arguments for ssh. OpenMPI renamed its own in version 5.
_SSH_ARGUMENTS = {
    "pdsh": ["PDSH_SSH_ARGS_APPEND"],
    "openmpi": ["OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"],
    "mpich": ["HYDRA_LAUNCHER_EXTRA_ARGS"],
    "mvapich": ["HYDRA_LAUNCHER_EXTRA_ARGS"],
    "impi": ["I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"],
}
_RANK_VARIABLES = {"openmpi": "OMPI_COMM_WORLD_RANK", "slurm": "SLURM_PROCID"}  # Hydra's is PMI_RANK.
# srun takes these for its own options. They describe the allocation's tasks, which are often one a node, so with one
# task a rank they would ask for more than there is. Without them, the ranks of a node share all that it was given.
_SLURM_PER_TASK = re.compile(r"(SLURM|SRUN)_(NTASKS_PER_\w+|\w+_PER_TASK|TRES_BIND|GPU_BIND)")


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
        self._rank_variable = _RANK_VARIABLES.get(self.kind, "PMI_RANK")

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
        starter = self._for_each_rank(job, self._extra, self._node_script(job, self._rank_variable))
        starter.messenger = functools.partial(self._task_messenger, job)
        starter.tasks = job.world_size
        starter.ends_its_tasks = True
        return [starter]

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
        if self.kind == "slurm":
            env = {name: value for name, value in env.items() if not _SLURM_PER_TASK.fullmatch(name)}
        if options:
            for variable in _SSH_ARGUMENTS.get(self.kind, []):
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
        command = [*self._shell(host), script]
        starter = Child(f"{self.kind} to {host}", command, self._environment(), is_starter=True, feed=feed, tasks=1)
        starter.messenger = functools.partial(self._shell_messenger, host)
        return starter

    def _shell_messenger(self, host: str, number: int, contacts: list[Contact]) -> Child:
        command = [*self._shell(host), _kill_line(number, contacts[0])]
        return Child("the messenger", command, self._environment(), log=os.devnull, is_starter=True)

    def _task_messenger(self, job: Job, number: int, contacts: list[Contact]) -> Child:
        """It is laid out as the job is, so each of its tasks runs on the node of the job's task of that number."""
        cases = " ".join(f"{contact.task}) {_kill_line(number, contact)};;" for contact in contacts)
        options = self._extra
        if self.kind == "slurm":  # The user's options could ask for another allocation, or for a container.
            options = [f"--jobid={contacts[0].slurm_job}", "--overlap", "--overcommit"]
        messenger = self._for_each_rank(job, options, f"case ${self._rank_variable} in {cases} esac")
        return dataclasses.replace(messenger, log=os.devnull)

    def _node_script(self, job: Job, argument: str, *settings: str) -> str:
        bootstrap = [f"{name}={job.exports[name]}" for name in _BOOTSTRAP if name in job.exports]
        node = ["exec", "env", *bootstrap, *settings, sys.executable, "-m", "deepspeed.launcher.node", argument]
        venv = [source_line(self._venv_script)] if self._venv_script else []
        return " && ".join([f"cd {shlex.quote(job.folder)}", *venv, shlex.join(node)])

    def _for_each_rank(self, job: Job, options: list[str], script: str) -> Child:
        """The mpirun or srun that runs a shell script once for each rank, unbound, in the hostfile's order."""
        hosts = [f"{node.host}:{len(node.slots)}" for node in job.nodes]
        tasks = ",".join(node.host for node in job.nodes for _ in node.slots)
        feed = b""
        if self.kind == "openmpi":  # Any other mapping of OpenMPI 4 begins on this machine, wherever it is in the list.
            placement = ["--host", tasks, "--map-by", "seq", "--bind-to", "none", "-x", JOB_VARIABLE]
        elif self.kind == "slurm":  # From 23.11 on, srun refuses --nodes beside this distribution.
            placement = [f"--nodelist={tasks}", "--distribution=arbitrary", "--cpu-bind=none"]
            placement += ["--kill-on-bad-exit=1", "--wait=0", "--export=ALL"]
        elif self.kind == "impi":  # Intel's Hydra takes the hosts' counts only from a file.
            placement = ["-machinefile", "/dev/stdin", "-genv", "I_MPI_PIN", "0"]
            feed = "\n".join([*hosts, ""]).encode()
            script = f"exec < /dev/null; {script}"
        else:
            placement = ["-hosts", ",".join(hosts)]
        command = [self._program, "-n", str(job.world_size), *placement, *options, "bash", "-c", script]
        env = {**self._environment(), JOB_VARIABLE: job.encode()}
        return Child(os.path.basename(self._program), command, env, is_starter=True, feed=feed)


def _kill_line(number: int, contact: Contact) -> str:
    """It succeeds even if the task has just ended."""
    return f"kill -s {signal_name(number).removeprefix('SIG')} {contact.pid} || true"


def host_address(host: str) -> str:
    """The name under which other machines know a hostfile's host."""
    name = host.rpartition("@")[2]
    return socket.gethostname() if name == "localhost" else name
