"""What upstream calls its files and keys."""

UNIVERSAL_FOLDER = "zero"
UNIVERSAL_OPTIMIZER = "optimizer_state.pt"
MASTER = "fp32"
TIED = "tied_modules."  # The beginning of the names in a pipeline's tied layers.
EXPERT_KEY = r"(.*deepspeed_experts\.)(\d+)\."  # The beginning of a key of an expert: its list, and its number.
# These match the names of files, and capture the numbers in them.
LAYER_FILE = r"layer_(\d+)(?:-(.+))?-model_states\.pt"
EXPERT_FILE = r"layer_(\d+)_expert_(\d+)_mp_rank_(\d+)_model_states\.pt"
EXPERT_OPTIMIZER_FILE = r"expp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt"

# The keys of a model file that are the engine's. All others are the client's.
ENGINE_KEYS = frozenset(
    """module buffer_names optimizer param_shapes frozen_param_shapes frozen_param_fragments shared_params lr_scheduler
    data_sampler random_ltd sparse_tensor_module_names csr_tensor_module_names skipped_steps global_steps global_samples
    dp_world_size mp_world_size checkpoint_parallel_dimensions ds_config ds_version""".split()  # noqa: SIM905
)


def model_file(part: int, stage3_rank: int | None = None) -> str:
    prefix = "" if stage3_rank is None else f"zero_pp_rank_{stage3_rank}_"
    return f"{prefix}mp_rank_{part:02}_model_states.pt"


def optimizer_file(part: int, rank: int, bf16: bool) -> str:
    return f"{'bf16_' if bf16 else ''}zero_pp_rank_{rank}_mp_rank_{part:02}_optim_states.pt"


def layer_file(index: int, suffix: str) -> str:
    """suffix: the rank's place on the axes of the topology other than the pipe and the data, such as "model_01"."""
    return f"layer_{index:02}{'-' if suffix else ''}{suffix}-model_states.pt"


def expert_file(layer: int, expert: int, part: int) -> str:
    return f"layer_{layer}_expert_{expert}_mp_rank_{part:02}_model_states.pt"
