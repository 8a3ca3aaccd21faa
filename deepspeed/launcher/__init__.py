"""The `deepspeed` command. Nothing here may import torch.

runner      turns the command line into a Job, and starts ranks here or starters for other nodes
starter     the ssh, pdsh, mpirun or srun process that reaches other nodes
node        what a starter runs there: it starts its share of the Job's ranks
guard       the forked half of a runner or node process; it outlives a SIGKILL of the other half to clean up
messenger   a second run of a starter, which takes a signal to the nodes
supervisor  the guard's loop: watch the children, and stop them all when one fails
"""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(__name__, {})
