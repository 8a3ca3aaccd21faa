"""The defaults of `init_distributed`, for programs that start their own process group."""

from deepspeed._utils.timeouts import default_timeout as _default_timeout

TORCH_DISTRIBUTED_DEFAULT_PORT = 29500
default_pg_timeout = _default_timeout()
