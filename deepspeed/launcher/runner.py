"""The `deepspeed` command: turns the command line into a job and runs it."""

import argparse
import contextlib
import dataclasses
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator, Sequence

from deepspeed._utils.logging import logger, set_log_level_from_string

from .arguments import DEFAULT_HOSTFILE, DEFAULT_PORT, parse_args
from .errors import LaunchError
from .files import read_environment_file
from .guard import run_guarded
from .hardware import DEVICE_MASKS, parse_core_list
from .job import Job, Node
from .peers import Peers
from .pools import encode_world_info as encode_world_info
from .pools import fetch_hostfile as fetch_hostfile
from .pools import parse_inclusion_exclusion as parse_inclusion_exclusion
from .pools import parse_resource_filter as parse_resource_filter
from .ranks import plan_ranks, port_is_taken
from .resources import choose_nodes
from .starters import REMOTE_SHELLS, Starters, host_address, source_line
from .supervisor import Supervisor

# Variables whose names start with one of these go to the other nodes. Clients extend the list before calling main().
EXPORT_ENVS = ["MLFLOW", "PYTHON", "MV2", "UCX", "NCCL", "TORCH_NCCL", "GLOO", "DS_", "DEEPSPEED_", "OMP_NUM_THREADS"]
DLTS_HOSTFILE = DEFAULT_HOSTFILE
DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"


def main(args: Sequence[str] | None = None) -> int:
    """Run the job. A failure raises SystemExit, since callers do not all look at the result.

    Args:
        args: The arguments of the `deepspeed` command. By default they are this process's.
    """
    parsed = parse_args(sys.argv[1:] if args is None else args)
    set_log_level_from_string(parsed.log_level)
    try:
        supervisor = _plan(parsed)
        with _pid_file() if parsed.save_pid else contextlib.nullcontext():
            status = run_guarded(supervisor)
    except LaunchError as error:
        print(f"deepspeed: error: {error}", file=sys.stderr)
        status = 1
    if status:
        raise SystemExit(status)
    return 0


def _plan(args: argparse.Namespace) -> Supervisor:
    job = _describe_job(args, choose_nodes(args))
    # The shell of salloc may run on a login node, where no rank belongs.
    off_the_allocation = (
        args.launcher == "slurm" and "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ
    )
    if args.no_ssh or (len(job.nodes) == 1 and not args.force_multi and not off_the_allocation):
        return _plan_this_node(args, job)
    return _plan_cluster(args, job)


def _describe_job(args: argparse.Namespace, nodes: list[Node]) -> Job:
    logs = args.enable_each_rank_log
    return Job(
        nodes=nodes,
        master_addr=args.master_addr or ("127.0.0.1" if len(nodes) == 1 else host_address(nodes[0].host)),
        master_port=args.master_port or DEFAULT_PORT,
        program=_program(args),
        arguments=args.user_args,
        pass_local_rank=not args.no_local_rank,
        exports=_read_environment_files(),
        folder=os.getcwd(),
        bind_cores=args.bind_cores_to_rank or args.bind_core_list is not None,
        core_list=None if args.bind_core_list is None else parse_core_list(args.bind_core_list),
        log_prefix=logs and os.path.abspath(os.path.join(logs, time.strftime("%Y%m%d%H%M%S"))),
        log_level=args.log_level,
    )


def _program(args: argparse.Namespace) -> list[str]:
    if args.user_script == "ds_report" and not os.path.isfile("ds_report"):  # It need not be on the nodes' PATH.
        return [sys.executable, "-u", "-m", "deepspeed.env_report"]
    if args.no_python:
        return [args.user_script]
    return [sys.executable, "-u", *(["-m"] if args.module else []), args.user_script]


def _read_environment_files() -> dict[str, str]:
    candidates = [os.path.join(folder, DEEPSPEED_ENVIRONMENT_NAME) for folder in (os.path.expanduser("~"), os.getcwd())]
    paths = [path for path in dict.fromkeys(candidates) if os.path.isfile(path)]
    if not paths and os.environ.get("DS_ENV_FILE"):
        logger.warning(f"DS_ENV_FILE names {DEEPSPEED_ENVIRONMENT_NAME}, but there is no such file")
    variables = {}
    for path in paths:
        logger.info(f"reading environment variables from {path}")
        variables.update(read_environment_file(path))
    return variables


def _plan_this_node(args: argparse.Namespace, job: Job) -> Supervisor:
    node_rank = args.node_rank or 0
    alone = len(job.nodes) == 1
    if node_rank >= len(job.nodes):
        raise LaunchError(f"--node_rank is {node_rank}, but the job has {len(job.nodes)} node(s), counted from 0")
    if alone and not args.master_port and port_is_taken(job.master_port):
        job = dataclasses.replace(job, master_port=_free_port())
    # The ranks inherit the launcher's environment, which is fresher than a file that another run or node wrote.
    children = plan_ranks(job, node_rank, {**job.exports, **os.environ})
    if args.venv_script:
        for child in children:
            child.command = ["bash", "-c", f"{source_line(args.venv_script)} && exec {shlex.join(child.command)}"]
    if alone and (copies := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_PTY_PORT" not in os.environ:
        logger.warning(
            f"srun has started {copies} launchers, and each runs a separate job. "
            "For one job, run `deepspeed --launcher slurm` without srun"
        )
    _log_start(job, f"{len(children)} of {job.world_size} rank(s) on this machine")
    return Supervisor(children, job.nodes[node_rank].host, peers=None if alone else Peers(job, node_rank))


def _plan_cluster(args: argparse.Namespace, job: Job) -> Supervisor:
    starters = Starters(args)
    through_shell = starters.kind in REMOTE_SHELLS
    if through_shell and len(job.nodes) > 1 and not (args.master_addr or args.no_ssh_check):
        job = dataclasses.replace(job, master_addr=starters.ask_address(job.nodes[0].host))
    exports = {name: value for name, value in os.environ.items() if name.startswith((*EXPORT_ENVS, *DEVICE_MASKS))}
    exports.update(job.exports)
    exports["PYTHONPATH"] = os.pathsep.join(filter(None, [job.folder, exports.get("PYTHONPATH")]))
    # Scripts that run under MPI or Slurm do not expect --local_rank.
    job = dataclasses.replace(job, exports=exports, pass_local_rank=job.pass_local_rank and through_shell)
    _log_start(job, f"{job.world_size} rank(s) on {len(job.nodes)} node(s) through {starters.kind}")
    return Supervisor(starters.plan(job), socket.gethostname())


def _log_start(job: Job, what: str) -> None:
    logs = f"; output goes to {job.log_prefix}_rank*.log" if job.log_prefix else ""
    logger.info(f"starting {what}; rank 0 is at {job.master_addr}:{job.master_port}{logs}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _pid_file() -> Iterator[None]:
    path = f"/tmp/{os.getpid()}.deepspeed"
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with open(path, "x") as file:  # /tmp is shared: never write through someone else's link.
            file.write(str(os.getpid()))
    except OSError as error:
        raise LaunchError(f"--save_pid: {error}") from None
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


if __name__ == "__main__":
    sys.exit(main())
