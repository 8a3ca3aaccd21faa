"""Upstream's import paths. Most of the code behind them is in `deepspeed._utils`."""

from typing import TYPE_CHECKING

from deepspeed._lazy import lazy_names

# A function and its module share this name. The function must be bound after the module is, so it cannot be lazy.
from deepspeed.utils.z3_leaf_module import z3_leaf_module as z3_leaf_module

if TYPE_CHECKING:
    from deepspeed._utils.leaf_modules import get_z3_leaf_modules as get_z3_leaf_modules
    from deepspeed._utils.leaf_modules import set_z3_leaf_module as set_z3_leaf_module
    from deepspeed._utils.leaf_modules import set_z3_leaf_modules as set_z3_leaf_modules
    from deepspeed._utils.leaf_modules import set_z3_leaf_modules_by_name as set_z3_leaf_modules_by_name
    from deepspeed._utils.leaf_modules import set_z3_leaf_modules_by_suffix as set_z3_leaf_modules_by_suffix
    from deepspeed._utils.leaf_modules import unset_z3_leaf_modules as unset_z3_leaf_modules
    from deepspeed._utils.leaf_modules import z3_leaf_parameter as z3_leaf_parameter
    from deepspeed.runtime.dataloader import RepeatingLoader as RepeatingLoader
    from deepspeed.utils.groups import get_data_parallel_group as get_data_parallel_group
    from deepspeed.utils.groups import get_data_parallel_rank as get_data_parallel_rank
    from deepspeed.utils.groups import get_data_parallel_world_size as get_data_parallel_world_size
    from deepspeed.utils.groups import get_model_parallel_group as get_model_parallel_group
    from deepspeed.utils.groups import get_model_parallel_rank as get_model_parallel_rank
    from deepspeed.utils.groups import get_model_parallel_world_size as get_model_parallel_world_size
    from deepspeed.utils.groups import get_tensor_model_parallel_group as get_tensor_model_parallel_group
    from deepspeed.utils.groups import get_tensor_model_parallel_rank as get_tensor_model_parallel_rank
    from deepspeed.utils.groups import get_tensor_model_parallel_src_rank as get_tensor_model_parallel_src_rank
    from deepspeed.utils.groups import get_tensor_model_parallel_world_size as get_tensor_model_parallel_world_size
    from deepspeed.utils.init_on_device import OnDevice as OnDevice
    from deepspeed.utils.logging import log_dist as log_dist
    from deepspeed.utils.logging import log_dist_once as log_dist_once
    from deepspeed.utils.logging import logger as logger
    from deepspeed.utils.logging import set_log_level_from_string as set_log_level_from_string
    from deepspeed.utils.module_utils import recursive_getattr as recursive_getattr
    from deepspeed.utils.module_utils import recursive_setattr as recursive_setattr
    from deepspeed.utils.nvtx import instrument_w_nvtx as instrument_w_nvtx
    from deepspeed.utils.tensor_fragment import safe_get_full_fp32_param as safe_get_full_fp32_param
    from deepspeed.utils.tensor_fragment import safe_get_full_grad as safe_get_full_grad
    from deepspeed.utils.tensor_fragment import safe_get_full_optimizer_state as safe_get_full_optimizer_state
    from deepspeed.utils.tensor_fragment import safe_get_local_fp32_param as safe_get_local_fp32_param
    from deepspeed.utils.tensor_fragment import safe_get_local_grad as safe_get_local_grad
    from deepspeed.utils.tensor_fragment import safe_get_local_optimizer_state as safe_get_local_optimizer_state
    from deepspeed.utils.tensor_fragment import safe_set_full_fp32_param as safe_set_full_fp32_param
    from deepspeed.utils.tensor_fragment import safe_set_full_grad as safe_set_full_grad
    from deepspeed.utils.tensor_fragment import safe_set_full_optimizer_state as safe_set_full_optimizer_state
    from deepspeed.utils.tensor_fragment import safe_set_local_fp32_param as safe_set_local_fp32_param
    from deepspeed.utils.tensor_fragment import safe_set_local_grad as safe_set_local_grad
    from deepspeed.utils.tensor_fragment import safe_set_local_optimizer_state as safe_set_local_optimizer_state
    from deepspeed.utils.tensor_fragment import safe_update_full_grad_vectorized as safe_update_full_grad_vectorized

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "..runtime.dataloader": "RepeatingLoader",
        ".init_on_device": "OnDevice",
        ".groups": """get_data_parallel_group get_data_parallel_rank get_data_parallel_world_size
            get_model_parallel_group get_model_parallel_rank get_model_parallel_world_size
            get_tensor_model_parallel_group get_tensor_model_parallel_rank get_tensor_model_parallel_world_size
            get_tensor_model_parallel_src_rank""",
        ".logging": "log_dist log_dist_once logger set_log_level_from_string",
        ".module_utils": "recursive_getattr recursive_setattr",
        ".nvtx": "instrument_w_nvtx",
        ".tensor_fragment": """safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state
            safe_get_local_fp32_param safe_get_local_grad safe_get_local_optimizer_state safe_set_full_fp32_param
            safe_set_full_grad safe_set_full_optimizer_state safe_set_local_fp32_param safe_set_local_grad
            safe_set_local_optimizer_state safe_update_full_grad_vectorized""",
        "deepspeed._utils.leaf_modules": """get_z3_leaf_modules set_z3_leaf_module set_z3_leaf_modules
            set_z3_leaf_modules_by_name set_z3_leaf_modules_by_suffix unset_z3_leaf_modules z3_leaf_parameter""",
    },
)
