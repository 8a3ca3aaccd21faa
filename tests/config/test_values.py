"""Keys and values: batch arithmetic, clients' habits, slips and refusals."""

import copy
import logging
import math
import pickle
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import run_ranks

import deepspeed
from deepspeed._config import spelling
from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError, ParsedConfig, parse_config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, ZeroStageEnum
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum
from deepspeed.utils.logging import logger, warn_once

BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@pytest.fixture
def warnings(caplog):
    warn_once.cache_clear()
    logger.addHandler(caplog.handler)
    yield lambda: list(dict.fromkeys(caplog.records))
    logger.removeHandler(caplog.handler)


def nested(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def complaint(config):
    with pytest.raises(DeepSpeedConfigError) as caught:
        parse_config(config)
    return str(caught.value)


def batch_of(config):
    return tuple(getattr(config, key) for key in BATCH)


@given(*[st.integers(1, 9)] * 3, st.sampled_from([None, *BATCH]), st.sampled_from([None, "auto"]))
def test_any_two_batch_values_give_the_third(micro, steps, world, left_out, blank):
    sizes = (micro * steps * world, micro, steps)
    config = {key: blank if key == left_out else size for key, size in zip(BATCH, sizes, strict=True)}
    assert batch_of(DeepSpeedConfig(config, world_size=world)) == sizes


@pytest.mark.parametrize("config", [{BATCH[0]: 12}, {BATCH[1]: 4}])
def test_one_batch_size_means_no_accumulation(config):
    assert batch_of(DeepSpeedConfig(config, world_size=3)) == (12, 4, 1)


@pytest.mark.parametrize(
    "sizes, words",
    [
        ((8, 2, 3), r"\(8\) is not equal to .*\(2\) \* .*\(3\) \* .*world size \(2\)"),
        ((9, 2, None), "not a multiple"),
        ((2, 2, None), "not a multiple"),
        ((2, None, 4), "not a multiple"),
        ((1, None, None), "not a multiple"),
        (("auto", "auto", 2), "needs a number for train_batch_size"),
    ],
)
def test_batch_sizes_that_do_not_fit(sizes, words):
    with pytest.raises(DeepSpeedConfigError, match=words):
        DeepSpeedConfig(dict(zip(BATCH, sizes, strict=True)), world_size=2)


@pytest.mark.parametrize(
    "given, mpu, expected, warns",
    [
        ((24, 2, None), None, (12, 2, 2), False),
        ((24, None, 2), None, (12, 2, 2), False),
        ((24, None, None), None, (12, 4, 1), False),
        ((24, 2, 2), None, (12, 2, 2), False),
        ((12, 2, 2), None, (12, 2, 2), False),
        ((18, 2, None), None, (18, 2, 3), True),
        ((24, 2, None), object(), (24, 2, 4), False),
    ],
)
def test_under_tensor_parallelism_the_total_counts_all_ranks(warnings, given, mpu, expected, warns):
    config = dict(zip(BATCH, given, strict=True)) | {"tensor_parallel": {"autotp_size": 2}}
    assert batch_of(DeepSpeedConfig(config, mpu, world_size=3)) == expected
    assert bool(warnings()) == warns


def _total(mpu=None):
    return DeepSpeedConfig({BATCH[1]: 1}, mpu).train_batch_size


def test_where_the_world_size_comes_from(monkeypatch):
    assert run_ranks(lambda: [monkeypatch.delenv("WORLD_SIZE"), _total()][1]) == [2, 2]
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert _total() == 6
    assert _total(types.SimpleNamespace(get_data_parallel_world_size=lambda: 2)) == 2
    assert _total(types.SimpleNamespace(get_sequence_parallel_world_size=lambda: 2)) == 3


def test_a_config_as_clients_leave_it(warnings):
    raw = {
        "train_micro_batch_size_per_gpu": "4",
        "gradient_clipping": "auto",
        "steps_per_print": math.inf,
        "zero_optimization.reduce_bucket_size": 7,
        "_comment": "mine",
        "bfloat16": {"enabled": "true"},
        "fp16": {"enabled": "auto", "_why": "unsure"},
        "communication_data_type": "FP32",
        "data_types": {"grad_accum_dtype": None},
        "optimizer": {"type": "AdamW", "params": {"lr": "1e-4", "eps": "auto", "betas": ["0.9", 0.95]}},
        "scheduler": {},
        "zero_optimization": {
            "stage": 2,
            "allgather_bucket_size": 2e8,
            "reduce_bucket_size": "auto",
            "sub_group_size": 0,
            "stage3_prefetch_bucket_size": 0.9 * 64 * 64,
            "max_live_parameters": "1e3",
            "offload_param": {"device": "none", "nvme_path": None},
            "offload_optimizer": {"device": "cpu", "nvme_path": "/local_nvme", "pin_memory": False},
            "zero_quantized_weights": False,
        },
        "compile": {"disable": False, "backend": "inductor"},
        "tensor_parallel": {"autotp_size": 1},
        "hybrid_engine": {"enabled": False, "inference_tp_size": 8},
        "data_efficiency": {"enabled": False, "data_sampling": {"enabled": True}},
        "amp": {"enabled": "auto", "opt_level": "auto"},
        "aio": {"thread_count": 1},
    }
    before = copy.deepcopy(raw)
    config = DeepSpeedConfig(raw, world_size=1)
    zero = config.zero_config
    assert (config.gradient_clipping, config.steps_per_print, config.scheduler) == (1.0, None, None)
    assert (config.dtype, config.communication_data_type) == (torch.bfloat16, torch.float32)
    assert config.optimizer.params == {"lr": 1e-4, "betas": [0.9, 0.95]}
    sizes = zero.allgather_bucket_size, zero.reduce_bucket_size, zero.prefetch_bucket_size, zero.max_live_parameters
    assert sizes == (200_000_000, 500_000_000, 3686, 1000) and {type(size) for size in sizes} == {int}
    assert zero.offload_param is None and zero.offload_optimizer.device == OffloadDeviceEnum.cpu
    assert config.zero_enabled and config.zero_optimization_stage == ZeroStageEnum.gradients
    config.optimizer.params["betas"].clear()
    assert config.raw is raw and raw == before
    assert not warnings()


def test_what_clients_assign_survives_copying():
    config = DeepSpeedConfig({BATCH[1]: 2, "zero_optimization": {"stage": 1}}, world_size=2)
    config.train_batch_size, config.zero_enabled = 40, False
    for twin in (copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert (twin.train_batch_size, twin.zero_enabled, twin.world_size) == (40, False, 2)
    assert parse_config(config).raw is config.raw


def test_older_forms():
    assert parse_config({"zero_optimization": True}).zero_optimization_stage == 1
    zero = DeepSpeedZeroConfig(
        cpu_offload=True, cpu_offload_use_pin_memory=False, stage3_gather_fp16_weights_on_model_save=True
    )
    assert (zero.offload_optimizer.device, zero.offload_optimizer.pin_memory) == ("cpu", False)
    assert zero.offload_param is None and zero.gather_16bit_weights_on_model_save


@pytest.mark.parametrize(
    "path, value, meant",
    [
        ("zero_optimisation", {"stage": 3}, "zero_optimization"),
        ("Gradient-Clipping", 1, "gradient_clipping"),
        ("bf61", {"enabled": True}, "bf16"),
        ("\u201cfp16\u201d", {"enabled": True}, "fp16"),
        ("zero", {"stage": 3}, "zero_optimization"),
        ("stage", 3, "zero_optimization.stage"),
        ("ofload_optimizer", {}, "zero_optimization.offload_optimizer"),
        ("zero_optimization.gradient_clipping", 1, "gradient_clipping"),
        ("zero_optimization.stage3_max_live_params", 1, "zero_optimization.stage3_max_live_parameters"),
        ("zero_optimization.offload_param.devise", "cpu", "zero_optimization.offload_param.device"),
        ("bf16.loss_scale", 1, "fp16.loss_scale"),
        ("optimizer.lr", 1, "optimizer.params.lr"),
        ("tensorboard.enabeld", True, "tensorboard.enabled"),
        ("autotuning.enable", True, "enabled"),
    ],
)
def test_a_slip_is_an_error_that_suggests_the_key(path, value, meant):
    assert f"{path.split('.')[-1]} is not a key; did you mean {meant}?" in complaint(nested(path, value))


def test_foreign_top_level_keys_draw_one_warning(warnings):
    for _ in range(2):
        parse_config({"comms_config": {"verbose": False}, "checkpoint_dir": "out", "seed": 1})
    (warning,) = warnings()
    assert "comms_config, checkpoint_dir, seed" in warning.getMessage()


@pytest.mark.parametrize(
    "config, words",
    [
        ({"gradient_clipping": -1}, "not clipped"),
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, "bf16 is used"),
    ],
)
def test_what_loads_with_a_warning(config, words, warnings):
    parsed = parse_config(config)
    (warning,) = warnings()
    assert words in warning.getMessage()
    assert parsed.gradient_clipping >= 0 and parsed.dtype is None


def test_log_level_is_applied():
    before = logger.level
    DeepSpeedConfig({BATCH[1]: 1, "log_level": "ERROR"})
    after, _ = logger.level, logger.setLevel(before)
    assert after == logging.ERROR


@pytest.mark.parametrize(
    "path, value",
    [
        ("gradient_clipping", math.nan),
        ("gradient_clipping", "nan"),
        ("gradient_clipping", None),
        ("train_batch_size", 0),
        ("train_batch_size", 2.5),
        ("gradient_accumulation_steps", True),
        ("steps_per_print", -1),
        ("communication_data_type", "int4"),
        ("zero_optimization.stage", 4),
        ("zero_optimization.reduce_bucket_size", 0),
        ("zero_optimization.allgather_bucket_size", -0.5),
        ("zero_optimization.max_live_parameters", math.inf),
        ("zero_optimization.offload_optimizer.device", "gpu"),
        ("fp16.loss_scale", math.inf),
        ("fp16.enabled", "maybe"),
        ("fp16", True),
        ("amp", 3),
        ("optimizer.params", {"lr": math.nan}),
        ("checkpoint.tag_validation", "strict"),
    ],
)
def test_a_bad_value_is_named(path, value):
    assert f"\n  {path}: " in complaint(nested(path, value))


@pytest.mark.parametrize(
    "config, words",
    [
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"data_types": {"param_dtype": "bf16"}}, "param_dtype"),
        ({"optimizer": {"params": {"lr": 1}}}, "no type"),
        ({"fp16": {"enabled": True, "loss_scale_window": 0}}, "loss_scale_window"),
        ({"torch_autocast": {"enabled": True, "dtype": "fp32"}}, "torch_autocast: dtype"),
        ({"zero_optimization": {"max_reuse_distance": 1, "stage3_max_reuse_distance": 2}}, "one key"),
        ({"zero_optimization": {"cpu_offload": True, "offload_optimizer": {"device": "none"}}}, "keep one"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "needs nvme_path"),
    ],
)
def test_contradictions(config, words):
    assert words in complaint(config)


@pytest.mark.parametrize(
    "path, off, on",
    [
        ("compile.passes", ["z3"], ["autosp"]),
        ("deterministic_mode", "false", "true"),
        ("amp", {"enabled": "false"}, {"enabled": True}),
        ("quantization", {"subchannel": {"enabled": False}}, {"subchannel": {"enabled": True}}),
    ],
)
def test_an_absent_feature_is_refused_only_when_on(path, off, on):
    parse_config(nested(path, off))
    assert f"{path} is " in complaint(nested(path, on))


def test_a_slip_in_a_layer_spec_is_named():
    text = complaint({"tensor_parallel": {"partition_config": {"layer_specs": [{}, {"pattern": ["up"]}]}}})
    assert "layer_specs.1.pattern is not a key; did you mean" in text and "patterns" in text


def test_all_faults_come_in_one_error():
    text = complaint({"stage": 1, "fp16": {"hysteresis": -1}, "bf16": {"enable": True}})
    assert len(text.splitlines()) == 4


KEYS = [".".join((*path, key)) for path, section in ParsedConfig.sections() for key in section.spellings()]


@pytest.mark.parametrize("value", [None, "auto", "", "x", -1, 1.5, math.nan, True, [], [1], {}, {"a": 1}, {1: 2}])
def test_no_value_under_any_key_crashes(value):
    for path in KEYS:
        try:
            parse_config(nested(path, value))
        except DeepSpeedConfigError as error:
            assert value != "auto"
            assert any(part in str(error) for part in path.split(".")) or "bfloat16" in path


@pytest.mark.parametrize("section", ["", "zero_optimization.", "fp16."])
@pytest.mark.parametrize("stem, count", [("word", 5000), ("gradient_clipping", 900)])
def test_thousands_of_unknown_keys_are_refused_after_a_few_guesses(monkeypatch, section, stem, count):
    guessed, closest = set(), spelling.closest
    monkeypatch.setattr(spelling, "closest", lambda typed, *rest: (guessed.add(typed), closest(typed, *rest))[1])
    keys = {f"{stem}{index}": 1 for index in range(count)}
    message = complaint(nested(section[:-1], keys) if section else keys)
    assert f"{stem}0" in message and len(message.splitlines()) < 60 and len(guessed) <= 50


def test_a_switch_that_only_promises_speed_draws_one_warning(monkeypatch):
    records = []
    monkeypatch.setattr(deepspeed.logger, "handle", records.append)
    warn_once.cache_clear()
    config = {"train_batch_size": 1, "compile": {"deepcompile": True}, "zero_optimization": {"zenflow": {}}}
    for _ in range(2):
        deepspeed.DeepSpeedConfig(config)
    assert [record.getMessage().split()[0] for record in records] == [
        "zero_optimization.zenflow",
        "compile.deepcompile",
    ]
