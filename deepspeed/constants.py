"""The defaults of `init_distributed`, and the names of the variables that the launcher sets."""

from deepspeed._utils.timeouts import default_timeout as _default_timeout

TORCH_DISTRIBUTED_DEFAULT_PORT = 29500
default_pg_timeout = _default_timeout()

LOCAL_RANK = "LOCAL_RANK"
CROSS_RANK = "CROSS_RANK"  # The node's place among the nodes.
CROSS_SIZE = "CROSS_SIZE"

INFERENCE_GENERIC_MODE = "generic"
INFERENCE_SPECIALIZED_MODE = "specialized"
