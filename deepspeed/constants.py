"""The defaults of `init_distributed`, for programs that start their own process group."""

import datetime
import os

TORCH_DISTRIBUTED_DEFAULT_PORT = 29500
default_pg_timeout = datetime.timedelta(minutes=float(os.environ.get("DEEPSPEED_TIMEOUT", 30)))
