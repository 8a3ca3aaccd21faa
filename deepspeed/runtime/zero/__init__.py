"""Upstream's import paths. Most of the code behind them is in `deepspeed._sharding`."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".partition_parameters": "Init GatheredParameters ZeroParamStatus gather_rows register_external_parameter "
        "unwrap_model_for_generation ZeroParamType",
        ".parameter_offload": "DeepSpeedZeRoOffload",
        "deepspeed.checkpoint.pretrained": "load_pretrained",
        ".tiling": "TiledLinear TiledLinearReturnBias",
    },
)
