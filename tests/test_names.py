"""The public names: each is reached from a bare `import deepspeed`, and by importing its module."""

import ctypes
import importlib.metadata
import importlib.util
import operator
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed._absent import ABSENT
from deepspeed._engine.queries import Queries

_SAFE = [
    f"safe_{verb}_{part}_{thing}"
    for verb in ("get", "set")
    for part in ("full", "local")
    for thing in ("fp32_param", "grad", "optimizer_state")
]
PUBLIC = {
    "": """DeepSpeedConfig DeepSpeedConfigError DeepSpeedDataLoader DeepSpeedEngine OnDevice __version__
        add_config_arguments get_accelerator init_distributed initialize log_dist logger version
        DeepSpeedHybridEngine DeepSpeedInferenceConfig InferenceEngine PipelineEngine PipelineModule
        TORCH_DISTRIBUTED_DEFAULT_PORT default_inference_config init_inference""",
    "accelerator": "DeepSpeedAccelerator get_accelerator is_current_accelerator_supported",
    "accelerator.abstract_accelerator": "DeepSpeedAccelerator.device_count DeepSpeedAccelerator.memory_allocated",
    "accelerator.real_accelerator": "get_accelerator",
    "checkpoint.ds_to_universal": "main",
    "checkpoint.utils": "clone_tensors_for_torch_save get_model_ckpt_name_for_rank",
    "checkpointing": "checkpoint configure get_cuda_rng_tracker is_configured model_parallel_cuda_manual_seed reset",
    "comm": "all_gather all_reduce barrier destroy_process_group get_rank get_world_size init_distributed",
    "comm.comm": "all_reduce allgather_fn inference_all_reduce init_distributed reduce_scatter_fn",
    "compression.helper": "recursive_getattr recursive_setattr",
    "constants": "TORCH_DISTRIBUTED_DEFAULT_PORT default_pg_timeout",
    "env_report": "cli_main main",
    "git_version_info": "accelerator_name installed_ops torch_info version",
    "inference.config": "DeepSpeedInferenceConfig DeepSpeedTPConfig",
    "inference.engine": "InferenceEngine",
    "launcher.runner": "DEEPSPEED_ENVIRONMENT_NAME EXPORT_ENVS main",
    "moe.experts": "Experts",
    "moe.layer": "MoE",
    "moe.sharded_moe": "MOELayer TopKGate",
    "moe.utils": """configure_moe_param_groups has_moe_layers is_moe_param is_moe_param_group
        split_params_grads_into_shared_and_expert_params split_params_into_different_moe_groups_for_optimizer
        split_params_into_shared_and_expert_params""",
    "monitor.comet": "CometMonitor",
    "monitor.config": "DeepSpeedMonitorConfig get_monitor_config",
    "monitor.csv_monitor": "csvMonitor",
    "monitor.monitor": "Monitor MonitorMaster",
    "monitor.tensorboard": "TensorBoardMonitor",
    "monitor.wandb": "WandbMonitor",
    "ops": "__compatible_ops__",
    "ops.adagrad": "DeepSpeedCPUAdagrad",
    "ops.adagrad.cpu_adagrad": "DeepSpeedCPUAdagrad",
    "ops.adam": "DeepSpeedCPUAdam FusedAdam",
    "ops.lamb": "FusedLamb",
    "ops.lamb.fused_lamb": "FusedLamb",
    "ops.lion": "DeepSpeedCPULion FusedLion",
    "ops.lion.cpu_lion": "DeepSpeedCPULion",
    "ops.lion.fused_lion": "FusedLion",
    "ops.op_builder": "CPUAdamBuilder FusedAdamBuilder",
    "ops.op_builder.builder": "OpBuilder.is_rocm_pytorch",
    "pipe": "LayerSpec PipelineModule TiedLayerSpec",
    "profiling.flops_profiler": """FlopsProfiler duration_to_string flops_to_string get_model_profile macs_to_string
        number_to_string params_to_string""",
    "runtime.activation_checkpointing.checkpointing": "checkpoint",
    "runtime.base_optimizer": "DeepSpeedOptimizer",
    "runtime.bf16_optimizer": "BF16_Optimizer",
    "runtime.config": "ADAM_OPTIMIZER DeepSpeedConfig",
    "runtime.dataloader": "RepeatingLoader",
    "runtime.engine": "DeepSpeedEngine autocast_if_enabled",
    "runtime.fp16.fused_optimizer": "FP16_Optimizer",
    "runtime.fp16.unfused_optimizer": "FP16_UnfusedOptimizer",
    "runtime.lr_schedules": "LRRangeTest OneCycle VALID_LR_SCHEDULES WarmupCosineLR WarmupDecayLR WarmupLR",
    "runtime.pipe": "LayerSpec PipelineModule ProcessTopology TiedLayerSpec",
    "runtime.pipe.engine": "PipelineEngine",
    "runtime.pipe.schedule": "DataParallelSchedule InferenceSchedule PipeSchedule TrainSchedule",
    "runtime.pipe.topology": "PipeDataParallelTopology PipeModelDataParallelTopology PipelineParallelGrid",
    "runtime.utils": "clip_grad_norm_ get_global_norm move_to_device see_memory_usage set_random_seed",
    "runtime.zero": "GatheredParameters ZeroParamStatus unwrap_model_for_generation",
    "runtime.zero.config": """DeepSpeedZeroConfig DeepSpeedZeroOffloadOptimizerConfig DeepSpeedZeroOffloadParamConfig
        ZeroStageEnum""",
    "runtime.zero.offload_config": "OffloadDeviceEnum.cpu OffloadStateTypeEnum.optim_states",
    "runtime.zero.parameter_offload": "DeepSpeedZeRoOffload._register_deepspeed_module",
    "runtime.zero.partition_parameters": """ZeroParamStatus.INFLIGHT _orig_torch_arange get_accelerator
        zero_wrapper_for_fp_tensor_constructor""",
    "runtime.zero.partitioned_param_coordinator": "PartitionedParameterCoordinator._invalidate_trace",
    "runtime.zero.stage3": """DeepSpeedZeroOptimizer_Stage3.check_overflow unwrap_model_for_generation
        estimate_zero3_model_states_mem_needs_all_cold estimate_zero3_model_states_mem_needs_all_live""",
    "runtime.zero.stage_1_and_2": """DeepSpeedZeroOptimizer.check_overflow
        estimate_zero2_model_states_mem_needs_all_cold estimate_zero2_model_states_mem_needs_all_live""",
    "runtime.zero.tiling": "TiledLinear TiledLinearReturnBias",
    "runtime.zero.utils": "ZeRORuntimeException is_zero_param",
    "sequence": "DistributedAttention",
    "utils": f"""RepeatingLoader get_z3_leaf_modules groups logger safe_update_full_grad_vectorized
        set_log_level_from_string set_z3_leaf_modules set_z3_leaf_modules_by_name set_z3_leaf_modules_by_suffix
        get_model_parallel_group get_tensor_model_parallel_group get_tensor_model_parallel_rank
        get_tensor_model_parallel_world_size unset_z3_leaf_modules z3_leaf_module {" ".join(_SAFE)}""",
    "utils.logging": "logger print_dist warning_once",
    "utils.timer": "SynchronizedWallClockTimer.Timer ThroughputTimer",
    "utils.torch": "required_torch_version",
    "utils.zero_to_fp32": """convert_zero_checkpoint_to_fp32_state_dict get_fp32_state_dict_from_zero_checkpoint
        get_model_state_file get_optim_files load_state_dict_from_zero_checkpoint""",
    "zero": "GatheredParameters Init TiledLinear gather_rows load_pretrained register_external_parameter",
}
MISSING = [(each.feature, path, names.split()) for each in ABSENT for path, names in each.names.items()]


def test_attribute_chains_resolve_after_a_bare_import():
    program = "import operator, sys, deepspeed; operator.attrgetter(*sys.argv[1:])(deepspeed)"
    chains = ["runtime.pipe.engine", "runtime.state_dict_factory", "module_inject.layers", "PipelineEngine"]
    chains += [f"{path}.{names.split()[0]}".lstrip(".") for path, names in PUBLIC.items() if "universal" not in path]
    subprocess.run([sys.executable, "-c", program, *sorted(chains, key=lambda chain: -chain.count("."))], check=True)


def test_names_can_be_imported():
    for path, names in PUBLIC.items():
        module = importlib.import_module(f"deepspeed.{path}".rstrip("."))
        assert all(operator.attrgetter(name)(module) is not None for name in names.split())
    assert deepspeed.version == importlib.metadata.version("deepspeed") and deepspeed.version.startswith("0.20.3+")
    assert not hasattr(deepspeed, "no_such_name") and importlib.util.find_spec("deepspeed.moe.no_such_module") is None


@pytest.mark.parametrize(
    "path", ["adagrad.DeepSpeedCPUAdagrad", "lamb.FusedLamb", "lion.DeepSpeedCPULion", "lion.FusedLion"]
)
def test_pickles_that_name_an_optimizer_by_its_package_load(path):
    package, name = path.split(".")
    assert pickle.loads(f"cdeepspeed.ops.{package}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize("feature, path, names", MISSING, ids=[path for _, path, _ in MISSING])
def test_absent_features_import_and_refuse_use(feature, path, names):
    module = importlib.import_module(f"deepspeed.{path}")
    assert operator.attrgetter(path)(deepspeed) is module
    for name in names:
        absent = getattr(module, name)
        assert not isinstance(nn.Identity(), absent) and pickle.loads(pickle.dumps(absent)) is absent
        for use in (absent, absent.apply, type("Subclass", (absent, nn.Module), {})):
            with pytest.raises(NotImplementedError, match=re.escape(f"{name} belongs to {feature}")):
                use(1, option=2)


def test_a_probe_for_an_absent_module_fails_and_an_import_names_the_feature():
    for statement in ("import deepspeed.linear.config", "from deepspeed import linear"):
        with pytest.raises(ModuleNotFoundError, match="belongs to LoRA .* docs/support.md"):
            exec(statement)
    with pytest.raises(ImportError, match="belongs to data efficiency"):
        import deepspeed.runtime.data_pipeline.config as _
    with pytest.raises(AttributeError, match="belongs to LoRA"):
        _ = deepspeed.linear
    assert importlib.util.find_spec("deepspeed.linear") is None
    for statement in ("from deepspeed.comm import backend", "from deepspeed.comm.comm import cdb"):
        with pytest.raises(ImportError, match="belongs to upstream's internals"):
            exec(statement)


@pytest.mark.peer
def test_every_module_of_upstream_imports_or_says_why_not():
    roots = list(Path(__file__).parents[1].glob(".venv-peer/lib/*/site-packages/deepspeed"))
    if not roots:
        pytest.skip("upstream is not in .venv-peer")
    files = (file.relative_to(roots[0].parent).with_suffix("") for file in roots[0].rglob("*.py"))
    modules = {".".join(file.parts).removesuffix(".__init__") for file in files}
    unexplained = []
    for module in sorted(each for each in modules if "._" not in each):
        try:
            importlib.import_module(module)
        except ImportError as error:
            unexplained += [module] * ("docs/support.md" not in str(error))
    assert len(modules) > 500 and unexplained == []


def test_getters_give_the_config(tmp_path):
    def rank():
        config = {
            "train_batch_size": 12,
            "gradient_accumulation_steps": 3,
            "gradient_clipping": 0.5,
            "fp16": {"enabled": True, "initial_scale_power": 4},
            "optimizer": {"type": "AdamW", "params": {"lr": 0.25, "betas": [0.5, 0.75]}},
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e3},
        }
        engine, *_ = deepspeed.initialize(model=nn.Linear(2, 2), config=config)
        getters = vars(Queries).items()
        answers = {name: getattr(engine, name)() for name, member in getters if name[0] != "_" and callable(member)}
        expected = {
            "get_batch_info": (12, 2, 3),
            "gradient_clipping": 0.5,
            "get_lr": [0.25],
            "get_mom": [(0.5, 0.75)],
            "optimizer_name": "adamw",
            "scheduler_name": None,
            "zero_optimization_stage": 2,
            "zero_optimization_partition_gradients": True,
            "zero_optimization_partition_weights": False,
            "zero_reduce_bucket_size": 1000,
            "dynamic_loss_scale": True,
            "initial_dynamic_scale": 16,
            "get_data_parallel_rank": dist.get_rank(),
            "get_global_grad_norm": None,
            "is_gradient_accumulation_boundary": False,
            "curriculum_learning_enabled": False,
            "get_data_types": (torch.half, torch.half),
            "zero_nvme_offload_optimizer": False,
        }
        assert {name: answers[name] for name in expected} == expected
        parsed = deepspeed.DeepSpeedConfig(config | {"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 1}}})
        assert (parsed.optimizer_name, parsed.optimizer_params) == ("adamw", config["optimizer"]["params"])
        assert (parsed.scheduler_name, parsed.scheduler_params) == ("OneCycle", {"cycle_min_lr": 1})
        assert parsed.float16_config.initial_scale_power == 4 and not parsed.bfloat16_config.enabled
        assert engine.config is config and engine.communication_data_type is torch.half
        engine.optimizer.set_lr(0.5)
        assert engine.get_lr() == [engine.optimizer.get_lr()] == [0.5]
        assert not engine.optimizer.check_overflow(partition_gradients=True)
        assert engine._get_ckpt_name(tmp_path, 1) == f"{tmp_path}/1/mp_rank_00_model_states.pt"
        engine.save_checkpoint(tmp_path, 1, {"epoch": 3})
        assert torch.load(engine._get_ckpt_name(tmp_path, 1))["epoch"] == 3
        assert [param.param_idx_in_group for param in engine.module.parameters()] == [0, 1]
        engine.destroy()
        assert not hasattr(engine.module.weight, "param_idx_in_group")
        groups = deepspeed.utils.groups
        assert (groups.get_data_parallel_rank(), groups.get_data_parallel_world_size()) == (dist.get_rank(), 2)
        assert groups.get_model_parallel_world_size() == groups._get_sequence_parallel_world_size() == 1
        assert deepspeed.utils.get_tensor_model_parallel_world_size() == 1

    run_ranks(rank)


def test_the_accelerator():
    def rank():
        device = deepspeed.get_accelerator()
        device.set_device(device_index=device.current_device())
        assert device.is_available() and device.device_count() >= 1
        assert device.device_name(str(device.current_device())) == device.current_device_name()
        kinds = {"BFloat16": torch.bfloat16, "Byte": torch.uint8, "Double": torch.double, "Float": torch.float}
        for name, dtype in (kinds | {"Half": torch.half, "Int": torch.int, "Long": torch.long}).items():
            made = getattr(device, f"{name}Tensor")([1, 2])
            assert (made.dtype, made.tolist(), device.on_accelerator(made)) == (dtype, [1, 2], True)

        def draw():
            return torch.rand(3, device=device.current_device_name()).tolist()

        device.manual_seed(1)
        state, first = device.get_rng_state(), draw()
        generator = device.default_generator(device.current_device())
        for rewind in (
            lambda: device.manual_seed_all(1),
            lambda: device.set_rng_state(state),
            lambda: generator.set_state(state),
        ):
            with device.device(device.current_device()):
                device.lazy_call(rewind)
            assert draw() == first

        # The block could otherwise land in free memory that this rank inherited, which is resident already.
        trim = getattr(ctypes.CDLL(None), "malloc_trim", int)
        trim(0)
        device.reset_peak_memory_stats()
        before = device.memory_allocated()
        block = torch.ones(64 << 20, dtype=torch.uint8, device=device.current_device_name())
        device.synchronize(device_index=device.current_device())
        assert device.memory_reserved() >= device.memory_allocated() - (1 << 20) >= before + (60 << 20)
        del block
        trim(0)
        device.empty_cache()
        assert min(device.max_memory_allocated(), device.max_memory_reserved()) >= device.memory_allocated() + (
            60 << 20
        )
        assert device.get_op_builder("CPUAdamBuilder") is deepspeed.ops.op_builder.CPUAdamBuilder
        assert device.communication_backend_name() == ("gloo" if device.device_name() == "cpu" else "nccl")

        on_cpu = device.device_name() == "cpu"
        assert device.is_synchronized_device() == device.use_host_timers() == on_cpu and device.is_fp64_supported()
        assert not (on_cpu and device.is_triton_supported())
        assert not device.is_pinned(torch.ones(1)) and device.is_pinned(device.pin_memory(torch.ones(1))) != on_cpu
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for name in ("outer", "inner"):
                device.range_push(name)
            for _ in range(3):  # One too many.
                device.range_pop()
        if on_cpu:
            assert [event.cpu_parent.name for event in profile.events() if event.name == "inner"] == ["outer"]

    run_ranks(rank, world=1)


def test_small_helpers():
    model, layer = nn.Sequential(nn.Sequential(nn.Identity())), nn.Tanh()
    deepspeed.compression.helper.recursive_setattr(model, "0.0", layer)
    assert deepspeed.compression.helper.recursive_getattr(model, "0.0") is model[0][0] is layer
    moved = deepspeed.runtime.utils.move_to_device({"rows": [torch.ones(1)], "name": "a"}, "meta")
    assert moved["rows"][0].is_meta and moved["name"] == "a"
    with deepspeed.OnDevice(torch.bfloat16, "meta"):
        weight = nn.Linear(2, 2).weight
    assert weight.is_meta and weight.dtype == torch.bfloat16 and torch.ones(1).dtype == torch.float32
    required = deepspeed.utils.torch.required_torch_version
    assert required(min_version=2.6) and not required(min_version="2.0", max_version="2.5")
    repeating = deepspeed.utils.RepeatingLoader([1, 2])
    assert [next(repeating) for _ in range(5)] == [1, 2, 1, 2, 1]
    assert deepspeed.runtime.utils.get_global_norm([3, torch.tensor(4.0)]) == 5


def test_set_random_seed_seeds_all_three_generators():
    def draw(seed):
        deepspeed.runtime.utils.set_random_seed(seed)
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    assert draw(2**70 + 1) == draw(2**70 + 1) and not set(draw(1)) & set(draw(2))


def test_warning_once(monkeypatch):
    records = []
    monkeypatch.setattr(deepspeed.logger, "handle", records.append)
    for number in (1, 1, 2):
        deepspeed.utils.logging.warning_once("number %d", number)
        deepspeed.logger.warning_once("number %d", number)
    assert [record.getMessage() for record in records] == ["number 1", "number 2"]
