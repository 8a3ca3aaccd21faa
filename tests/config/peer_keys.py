"""Run by upstream's Python: writes every key that its config looks up or models, with the default."""

import json
import sys

import pydantic

from deepspeed.runtime import config as upstream
from deepspeed.runtime.zero import offload_config

found = {}


class Spy(dict):
    """A section that notes what is asked of it."""

    def __init__(self, prefix, values=()):
        super().__init__(values)
        self.prefix = prefix

    def get(self, key, default=None):
        found[self.prefix + key] = default if not isinstance(default, dict) else "unchecked"
        return super().get(key, default)

    def __contains__(self, key):
        found.setdefault(self.prefix + key, "unchecked")
        return super().__contains__(key)

    def keys(self):
        return self

    def __copy__(self):
        return self


def note_model(prefix, model):
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        for key in {name, field.alias or name}:
            found[prefix + key] = "unchecked" if isinstance(value, pydantic.BaseModel) else value
        if isinstance(value, pydantic.BaseModel):
            note_model(f"{prefix}{field.alias or name}.", value)


by_hand = ["activation_checkpointing", "aio", "checkpoint", "data_types", "flops_profiler", "torch_autocast"]
top = Spy("", {name: Spy(f"{name}.") for name in by_hand} | {"train_batch_size": 1})
config = upstream.DeepSpeedConfig(top)
models = {
    "zero_optimization.": config.zero_config,
    "zero_optimization.offload_param.": offload_config.DeepSpeedZeroOffloadParamConfig(),
    "zero_optimization.offload_optimizer.": offload_config.DeepSpeedZeroOffloadOptimizerConfig(),
    "fp16.": config.float16_config,
    "bf16.": config.bfloat16_config,
    "compile.": config.compile_config,
    "hybrid_engine.": config.hybrid_engine,
    "tensor_parallel.": config.tensor_parallel_config,
    "timers.throughput.": config.timers_config,
    "comms_logger.": sys.modules["deepspeed.comm.config"].CommsLoggerConfig(),
    "": config.monitor_config,
}
for prefix, model in models.items():
    note_model(prefix, model)
found |= {f"pipeline.{key}": value for key, value in config.pipeline.items()}
found["zero_optimization.overlap_comm"] = "unchecked"  # Filled in from the stage.
found["seq_parallel_communication_data_type"] = config.seq_parallel_communication_data_type
found["datastates_ckpt"] = config.datastates_config.config
with open(sys.argv[1], "w") as file:
    json.dump(found, file, default=str)
