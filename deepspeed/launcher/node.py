"""What a starter runs on a node.

Through ssh, its argument is the node's rank, and it starts all that node's ranks. MPI and Slurm run it once for each
rank, so that a script which asks them gets the same answer as from RANK; the argument names their rank variable.
"""

import os
import socket
import sys

from deepspeed._utils.logging import set_log_level_from_string

from .errors import LaunchError
from .guard import run_guarded
from .hardware import DEVICE_MASKS
from .job import JOB_VARIABLE, Job
from .ranks import plan_ranks
from .reports import Contact, send_report
from .supervisor import Supervisor

# What a node says about itself. Accelerate copies the first node's whole environment into .deepspeed_env.
_OWN = ("SLURM", "OMPI_", "PMI", "MPI_LOCAL", "MV2_COMM_", "HYDI_", "SSH_", "HOSTNAME", "ROCR_VIS", *DEVICE_MASKS)


def _run(argument: str) -> int:
    job = Job.decode(os.environ.pop(JOB_VARIABLE, "") or sys.stdin.read())
    set_log_level_from_string(job.log_level)
    if argument.isdecimal():
        node_rank = int(argument)
        only = None
    else:
        only = int(os.environ[argument])
        node_rank = next(index for index in range(len(job.nodes)) if only in job.ranks_of(index))
    own = {name: value for name, value in os.environ.items() if name.startswith(_OWN)}
    children = plan_ranks(job, node_rank, {**os.environ, **job.exports, **own}, only)
    contact = Contact(node_rank if only is None else only, os.getpid(), os.environ.get("SLURM_JOB_ID", ""))
    return run_guarded(Supervisor(children, job.nodes[node_rank].host, contact=contact))


def main() -> int:
    try:
        return _run(sys.argv[1])
    except LaunchError as error:
        send_report(status=1, message=f"{socket.gethostname()}: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main())
