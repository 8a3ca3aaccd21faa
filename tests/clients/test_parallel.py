"""Tensor and sequence parallelism through transformers' Trainer."""

import pytest
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from clients.common import (
    BATCH,
    arguments,
    assert_same,
    assert_trained_alike,
    auto_config,
    examples,
    load,
    logged,
    plain_training,
    saved_weights,
    tokens,
    weights,
)
from ranks import run_ranks
from transformers import Trainer

from deepspeed.module_inject.layers import GatherReplacedLayerParams
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

ROWS = tokens(3 * BATCH)


def tiled(model):
    for layer in model.model.layers:
        mlp = layer.mlp
        mlp.forward = lambda x, mlp=mlp: TiledMLP.apply(type(mlp).forward, mlp, x, 3, list(mlp.parameters()))
    return model


def train(source, folder, kind, stage, resume=None, **more):
    """Every kind makes batches of BATCH rows on four ranks."""
    config, settings = auto_config(stage), {"save_strategy": "steps", "save_steps": 1}
    if kind == "tensor":
        config["tensor_parallel"] = {"autotp_size": 2}
    elif kind == "sequence":
        handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
        sizes = {"sp_size": 2, "dp_replicate_size": 2}
        settings["parallelism_config"] = ParallelismConfig(sp_backend="deepspeed", sp_handler=handler, **sizes)
    else:
        config["zero_optimization"] |= {"zero_hpz_partition_size": 2, "stage3_max_reuse_distance": 0}
        settings["gradient_accumulation_steps"] = 1
    # transformers refuses to load weights under zero.Init, which the arguments switch on, if autotp_size is set.
    early = load(source) if kind == "tensor" else None
    args = arguments(folder, config, **settings | more)
    model = early or load(source)
    trainer = Trainer(tiled(model) if kind == "tiled hpz" else model, args, train_dataset=examples(ROWS))
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    with GatherReplacedLayerParams(trainer.model.parameters(), trainer.model):
        return {key: logged(trainer, key) for key in ("loss", "grad_norm")} | {"weights": weights(trainer.model)}


@pytest.mark.parametrize("kind, stage", [("tensor", 1), ("tensor", 3), ("sequence", 3), ("tiled hpz", 3)])
def test_trains_saves_and_resumes(pretrained, tmp_path, kind, stage):
    source = pretrained / "llama"
    expected = plain_training(source, ROWS.split(BATCH))
    assert_trained_alike(run_ranks(train, source, tmp_path, kind, stage, world=4), expected)
    assert_same(saved_weights(tmp_path / "final"), expected["weights"][-1])
    resumed = run_ranks(train, source, tmp_path / "again", kind, stage, str(tmp_path / "checkpoint-1"), world=4)
    assert_trained_alike(resumed, expected)


def test_a_later_epoch_resumes_in_its_own_order(pretrained, tmp_path):
    def run(folder, resume=None):
        settings = {"num_train_epochs": 2, "train_sampling_strategy": "random"}
        return run_ranks(lambda: train(pretrained / "llama", folder, "sequence", 1, resume, **settings), world=4)[0]

    assert_same(run(tmp_path), run(tmp_path / "again", str(tmp_path / "checkpoint-4")))
