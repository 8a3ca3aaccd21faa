"""Upstream's import paths. Most of the code behind them is in `deepspeed._utils`."""

from deepspeed._lazy import lazy_names

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "..runtime.dataloader": "RepeatingLoader",
        ".init_on_device": "OnDevice",
        ".groups": """get_data_parallel_group get_data_parallel_rank get_data_parallel_world_size
            get_model_parallel_group get_model_parallel_rank get_model_parallel_world_size
            get_tensor_model_parallel_group get_tensor_model_parallel_rank get_tensor_model_parallel_world_size""",
        ".logging": "log_dist logger set_log_level_from_string",
        ".module_utils": "recursive_getattr recursive_setattr",
        ".nvtx": "instrument_w_nvtx",
        ".tensor_fragment": """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state
            safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state safe_set_full_fp32_param
            safe_set_full_grad safe_set_full_optimizer_state safe_set_local_fp32_param safe_set_local_grad
            safe_set_local_optimizer_state safe_update_full_grad_vectorized""",
        "deepspeed._utils.leaf_modules": """get_z3_leaf_modules set_z3_leaf_module set_z3_leaf_modules
            set_z3_leaf_modules_by_name set_z3_leaf_modules_by_suffix unset_z3_leaf_modules z3_leaf_module""",
    },
)
