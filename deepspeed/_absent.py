"""The one table of upstream's features that this package lacks, and what a program gets when it reaches for one.

Programs import some names at the top of a file, or test for them with `isinstance`, and then never switch the feature
on. Those names import, and using one says what is missing. Any other path of an absent feature fails to import, so that
a probe for it gets a true answer, and the error names the feature. `_paths.py` has the finder that does both.
"""

from typing import Any, NamedTuple, NoReturn


class Absent(NamedTuple):
    """paths: modules, with all that is below them, and names in packages. names: by module, those that import."""

    feature: str
    paths: str
    names: dict[str, str] = {}


ABSENT = (
    Absent("FPDT", "", {"sequence.fpdt_layer": "FPDT_Attention FPDT_FFN FPDT_InputConstruct FPDT_LogitsLoss"}),
    Absent("the DualPipeV schedule", "", {"runtime.pipe.dualpipev": "DualPipeVEngine DualPipeVModule"}),
    Absent("merging Megatron's checkpoints", "", {"runtime.state_dict_factory": "MegatronSDLoader SDLoaderFactory"}),
    Absent(
        "data efficiency (curriculum learning and token dropping)",
        "ops.random_ltd runtime.data_pipeline",
        {
            "runtime.data_pipeline.curriculum_scheduler": "CurriculumScheduler",
            "runtime.data_pipeline.data_routing.helper": (
                "convert_to_random_ltd remove_random_ltd_state_dict save_without_random_ltd"
            ),
            "runtime.data_pipeline.data_sampling.data_analyzer": "DataAnalyzer DistributedDataAnalyzer",
            "runtime.data_pipeline.data_sampling.indexed_dataset": "MMapIndexedDataset MMapIndexedDatasetBuilder",
        },
    ),
    Absent("compression", "", {"compression.compress": "init_compression redundancy_clean student_initialization"}),
    Absent("the autotuner", "autotuning"),
    Absent("DeepCompile", "compile ops.compile"),
    Absent("LoRA and quantized linear layers", "linear"),
    Absent("Domino", "runtime.domino"),
    Absent("ZenFlow", "ops.adam.zenflow_cpu_adam ops.adam.zenflow_torch_adam runtime.zenflow"),
    Absent("Reflow", "runtime.reflow"),
    Absent("SuperOffload", "runtime.superoffload"),
    Absent("deterministic mode", "runtime.determinism"),
    Absent("GPUDirect Storage and the NVMe benchmarks", "nvme ops.gds"),
    Absent("symmetric memory and custom collectives", "comm.custom_collective comm.mori"),
    Absent("the attention stash", "runtime.activation_checkpointing.attention_stash"),
    Absent("vocabulary-parallel losses", "sequence.cross_entropy sequence.linear_cross_entropy"),
    Absent(
        "AutoSP",
        "sequence.auto_sp sequence.autosp_detector sequence.autosp_fusion sequence.autosp_vit sequence.test_autosp",
    ),
    Absent(
        "accelerators other than CUDA and CPU",
        """accelerator.hpu_accelerator accelerator.klxpu_accelerator accelerator.mlu_accelerator
        accelerator.mps_accelerator accelerator.npu_accelerator accelerator.sdaa_accelerator
        accelerator.supa_accelerator accelerator.xpu_accelerator comm.ccl""",
    ),
    Absent(
        "quantization",
        """inference.quantization ops.fp_quantizer ops.quantizer runtime.quantization runtime.weight_quantizer
        runtime.zero.weight_quantizer""",
    ),
    Absent(
        "inference v2 (FastGen) and rollouts",
        "inference.InferenceEngineV2 inference.build_hf_engine inference.v2 runtime.rollout",
    ),
    Absent(
        "kernel injection and the transformer kernels",
        """DeepSpeedTransformerConfig DeepSpeedTransformerLayer model_implementations models module_inject
        ops.module_inject ops.transformer ops.triton_ops replace_transformer_layer runtime.hybrid_engine_graph""",
    ),
    Absent(
        "the checkpoint writers (see `checkpoint.async_save`)",
        "datastates io runtime.checkpoint_engine runtime.model_checkpointing",
    ),
    Absent(
        "the classes that read and reshape upstream's files (see `ds_checkpoint`)",
        """checkpoint.DeepSpeedCheckpoint checkpoint.ZeROCheckpoint checkpoint._affine_copy_kernel
        checkpoint.affine checkpoint.affine_geometry
        checkpoint.affine_replica_policy checkpoint.affine_transfer checkpoint.affine_transfer_analysis
        checkpoint.affine_transfer_calibration checkpoint.affine_transfer_copy checkpoint.affine_transfer_cost
        checkpoint.affine_transfer_executor checkpoint.autoep_affine checkpoint.autoep_universal
        checkpoint.autoep_zero3_metadata checkpoint.deepspeed_checkpoint checkpoint.reshape_3d_utils
        checkpoint.reshape_meg_2d checkpoint.reshape_utils checkpoint.universal_checkpoint checkpoint.zero_affine
        checkpoint.zero_checkpoint""",
    ),
    Absent(
        "upstream's own router and expert layers (see `expert_parallel`)",
        """moe.ep_count moe.ep_experts moe.ep_kernels moe.ep_repack moe.ep_router moe.ep_tp_dispatch
        moe.fused_expert_layout moe.routing_replay""",
    ),
    Absent(
        "the build of upstream's kernels",
        """ops.adam.multi_tensor_apply ops.cpu_optimizer ops.lion.multi_tensor_apply ops.op_builder ops.pin_memory""",
    ),
    Absent(
        "upstream's internals",
        """accelerator.cpu_accelerator accelerator.cuda_accelerator comm.backend comm.cdb comm.config comm.constants
        comm.pg_utils comm.reduce_op comm.torch comm.utils compat git_version_info_installed launcher.constants
        launcher.launcher_helper launcher.multinode_runner monitor.utils profiling.config profiling.constants
        runtime.activation_checkpointing.config runtime.comm runtime.compiler runtime.keep_in_fp32
        runtime.precision_config runtime.python_gc runtime.sparse_tensor runtime.swap_tensor
        runtime.tensor_parallel.init_utils runtime.zero.leaf_module_config runtime.zero.partitioned_param_profiler
        utils.comms_logging utils.config utils.debug utils.exceptions utils.mixed_precision_linkage utils.numa
        utils.pin_memory utils.pin_memory_tracker utils.static_cache""",
    ),
)
_FEATURES = {f"deepspeed.{path}": each.feature for each in ABSENT for path in (*each.paths.split(), *each.names)}
_NAMES = {f"deepspeed.{module}": names.split() for each in ABSENT for module, names in each.names.items()}


def _feature_of(path: str) -> str | None:
    while path and path not in _FEATURES:
        path = path.rpartition(".")[0]
    return _FEATURES.get(path)


def _message(name: str, feature: str) -> str:
    return f"{name} belongs to {feature}, which this implementation of DeepSpeed does not have; see docs/support.md"


def why_absent(path: str) -> str | None:
    """The message for a dotted name that could not be found, if it belongs to an absent feature."""
    feature = _feature_of(path)
    return feature and _message(path, feature)


def refuse(name: str, feature: str) -> NoReturn:
    """Raise the error for a use of an absent feature."""
    raise NotImplementedError(_message(name, feature))


class _Refusing(type):
    """A class that can be subclassed and tested for. Calling it, or any of its methods, raises."""

    _absent: tuple[str, str]

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(*cls._absent)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls


def always_imports(path: str) -> bool:
    """Whether a module has names that import, or is a package above one that has."""
    return any(f"{module}.".startswith(f"{path}.") for module in _NAMES)


def stand_ins(path: str) -> dict[str, type]:
    """The contents of a module that always imports."""
    names = _NAMES.get(path, ())
    return {name: _Refusing(name, (), {"__module__": path, "_absent": (name, _FEATURES[path])}) for name in names}
