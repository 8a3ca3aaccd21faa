"""transformers' Trainer."""

import pytest
import torch
import torch.distributed as dist
import transformers
from clients.common import (
    ADAM,
    BATCH,
    CONFIGS,
    MICRO,
    RANKS,
    TIGHT,
    VOCABULARY,
    alone,
    arguments,
    assert_same,
    assert_trained_alike,
    auto_config,
    examples,
    language_loss,
    load,
    logged,
    model_class,
    outcome,
    plain_steps,
    plain_training,
    saved_weights,
    tokens,
    weights,
)
from ranks import run_ranks
from transformers import Trainer

ROWS, HELD_OUT = tokens(4 * BATCH), tokens(2 * MICRO * RANKS, seed=1)


def make_trainer(source, folder, config, rows=ROWS, **settings):
    args = arguments(folder, config, **settings)
    model = load(source)
    assert hasattr(next(model.parameters()), "ds_id") == (config["zero_optimization"]["stage"] == 3)
    trainer = Trainer(model, args, train_dataset=examples(rows), eval_dataset=examples(HELD_OUT))
    # T5 takes the count of tokens and ignores it, so Trainer would not divide its loss, with or without DeepSpeed.
    trainer.model_accepts_loss_kwargs = not model.config.is_encoder_decoder
    return trainer


@alone
def held_out_losses(source, history):
    model = load(source)
    return [(model.load_state_dict(state, strict=False), language_loss(model, HELD_OUT).item())[1] for state in history]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_trains_evaluates_and_saves(pretrained, tmp_path, stage):
    rows = ROWS[: -MICRO * RANKS]  # The epoch ends in the middle of an accumulation window.

    def rank():
        settings = {"eval_strategy": "steps", "eval_steps": 1, "lr_scheduler_type": "linear"}
        trainer = make_trainer(pretrained / "llama", tmp_path, auto_config(stage), rows, **settings)
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return outcome(trainer) | {"eval_loss": logged(trainer, "eval_loss")}

    results = run_ranks(rank)
    expected = plain_training(pretrained / "llama", rows.split(BATCH), rate=lambda step: 1 - step / 4)
    assert_trained_alike(results, expected)
    assert_same(results[0]["eval_loss"], held_out_losses(pretrained / "llama", expected["weights"]))
    assert_same(saved_weights(tmp_path / "final"), expected["weights"][-1])


@pytest.mark.parametrize("stage", [1, 3])
def test_optimizer_and_schedule_from_the_config(pretrained, tmp_path, stage):
    config = auto_config(
        stage,
        optimizer={"type": "AdamW", "params": dict.fromkeys(ADAM, "auto")},
        scheduler={
            "type": "WarmupDecayLR",
            "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
            | {"warmup_type": "linear"},
        },
    )

    def rank():
        trainer = make_trainer(pretrained / "llama", tmp_path, config, warmup_steps=2, weight_decay=0.1)
        trainer.train()
        return outcome(trainer)

    @alone
    def plain():
        model = load(pretrained / "llama")
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM | {"weight_decay": 0.1})
        return plain_steps(model, ROWS.split(BATCH), rate=[0, 0, 0.5, 1, 0].__getitem__, optimizer=optimizer)

    assert_trained_alike(run_ranks(rank), plain())


@pytest.mark.parametrize("stage, zero, reentrant", [(2, {}, True), (3, {}, True), (3, TIGHT, False)])
def test_gradient_checkpointing(pretrained, tmp_path, stage, zero, reentrant):
    def rank():
        settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        trainer = make_trainer(pretrained / "llama", tmp_path, auto_config(stage, zero=zero), **settings)
        calls = []
        trainer.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
        trainer.train()
        assert len(calls) == 2 * len(ROWS) // (MICRO * RANKS)
        return outcome(trainer)

    assert_trained_alike(run_ranks(rank), plain_training(pretrained / "llama", ROWS.split(BATCH)))


@pytest.mark.parametrize("name, stage, zero", [("mixtral", 2, {}), ("mixtral", 3, TIGHT), ("t5", 3, TIGHT)])
def test_experts_and_encoder_decoder(pretrained, tmp_path, name, stage, zero):
    def rank():
        trainer = make_trainer(pretrained / name, tmp_path, auto_config(stage, zero=zero))
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return outcome(trainer)

    expected = plain_training(pretrained / name, ROWS.split(BATCH))
    assert_trained_alike(run_ranks(rank), expected)
    assert_same(saved_weights(tmp_path / "final"), expected["weights"][-1])


@pytest.mark.parametrize("saved_at, resumed_at", [(2, 2), (3, 2)])
def test_resumes(pretrained, tmp_path, saved_at, resumed_at):
    def rank(stage, checkpoint):
        settings = {"save_strategy": "steps", "save_steps": 2, "lr_scheduler_type": "linear"}
        trainer = make_trainer(pretrained / "llama", tmp_path, auto_config(stage), **settings)
        forwards = []
        trainer.model.register_forward_pre_hook(lambda *_: forwards.append(None))
        trainer.train(resume_from_checkpoint=checkpoint)
        return outcome(trainer) | {"forwards": len(forwards)}

    whole = run_ranks(rank, saved_at, None)
    resumed = run_ranks(rank, resumed_at, str(tmp_path / "checkpoint-2"))
    assert 2 * resumed[0]["forwards"] == whole[0]["forwards"]
    expected = plain_training(pretrained / "llama", ROWS.split(BATCH), rate=lambda step: 1 - step / 4)
    assert_trained_alike(whole + resumed, expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_loads_the_best_model_at_the_end(pretrained, tmp_path, stage):
    def rank():
        settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
        settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 1}
        trainer = make_trainer(pretrained / "llama", tmp_path, auto_config(stage), **settings)
        trainer.compute_metrics = lambda _: {"score": float(trainer.state.global_step == 2)}
        trainer.train()
        return weights(trainer.model), trainer.evaluate()["eval_loss"]

    best = plain_training(pretrained / "llama", ROWS.split(BATCH))["weights"][1]
    assert_same(run_ranks(rank), 2 * [(best, *held_out_losses(pretrained / "llama", [best]))])


@pytest.mark.parametrize("name, mean_resizing", [("llama", True), ("mixtral", True), ("t5", False)])
def test_resizes_the_embeddings(pretrained, tmp_path, name, mean_resizing):
    rows = ROWS.clone()
    rows[:, 3] = VOCABULARY + 2

    def rank():
        trainer = make_trainer(pretrained / name, tmp_path, auto_config(3), rows)
        torch.manual_seed(dist.get_rank())
        trainer.model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=mean_resizing)
        start = weights(trainer.model)
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return outcome(trainer) | {"start": start}

    @alone
    def plain(start):
        model = load(pretrained / name)
        model.resize_token_embeddings(VOCABULARY + 4)
        with torch.no_grad():
            for key, param in model.named_parameters():
                if len(param) == VOCABULARY + 4:  # The new rows are random; all else must be as it was.
                    param[VOCABULARY:] = start[key][VOCABULARY:]
        return plain_steps(model, rows.split(BATCH))

    results = run_ranks(rank)
    expected = plain(results[0]["start"])
    assert_trained_alike(results, expected)
    assert_same(saved_weights(tmp_path / "final"), expected["weights"][-1])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_new_model_is_initialised_under_zero_init(tmp_path, name):
    config = CONFIGS[name]

    def build():
        return weights(model_class(config).from_config(config))

    def rank():
        _args = arguments(tmp_path, auto_config(3))
        torch.manual_seed(dist.get_rank())
        return build()

    (first, second), plain = run_ranks(rank), alone(build)()
    assert_same(first, second, 0)
    assert first.keys() == plain.keys()
    for key, values in plain.items():
        assert first[key].norm().item() == pytest.approx(values.norm().item(), rel=0.5), key


@pytest.mark.parametrize("stage, precision", [(2, "bf16"), (3, "fp16")])
def test_16_bits_with_offload(pretrained, tmp_path, stage, precision):
    def rank():
        config = auto_config(stage, zero={"offload_optimizer": {"device": "cpu"}})
        config["fp16"]["initial_scale_power"] = 8
        trainer = make_trainer(pretrained / "llama", tmp_path, config, lr_scheduler_type="linear", **{precision: True})
        trainer.train()
        assert type(trainer.model_wrapped.basic_optimizer).__name__ == "DeepSpeedCPUAdam"
        assert trainer.model.model.rotary_emb.inv_freq.dtype == torch.float32
        return outcome(trainer)

    expected = plain_training(pretrained / "llama", ROWS.split(BATCH), rate=lambda step: 1 - step / 4)
    start = saved_weights(pretrained / "llama")
    for result in run_ranks(rank):
        assert {w.dtype for w in result["weights"].values()} == {torch.half if precision == "fp16" else torch.bfloat16}
        assert distance(result["weights"], expected["weights"][-1]) < 0.1 * distance(start, expected["weights"][-1])


def distance(first, second):
    return torch.cat([(first[name] - second[name]).flatten() for name in second]).norm()


def test_saves_shards_when_gathering_is_switched_off(pretrained, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    def rank():
        config = auto_config(3, zero={"stage3_gather_16bit_weights_on_model_save": False})
        trainer = make_trainer(pretrained / "llama", tmp_path, config)
        trainer.train()
        trainer.save_model(tmp_path / "final")

    run_ranks(rank)
    expected = plain_training(pretrained / "llama", ROWS.split(BATCH))["weights"][-1]
    saved = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "final")
    assert_same({name: saved[name] for name in expected}, expected)


def test_evaluates_before_and_after_training(pretrained, tmp_path):
    def rank():
        trainer = make_trainer(pretrained / "llama", tmp_path, auto_config(3))
        before = trainer.evaluate()["eval_loss"]
        trainer.model_wrapped = trainer.model  # Or else Trainer would try to train with its evaluation engine.
        trainer.train()
        return outcome(trainer) | {"eval_loss": [before, trainer.evaluate()["eval_loss"]]}

    results, expected = run_ranks(rank), plain_training(pretrained / "llama", ROWS.split(BATCH))
    assert_trained_alike(results, expected)
    assert_same(results[0]["eval_loss"], held_out_losses(pretrained / "llama", [{}, expected["weights"][-1]]))


def test_predicts_by_generating(pretrained, tmp_path):
    def rank():
        kind = transformers.Seq2SeqTrainingArguments
        args = arguments(tmp_path, auto_config(3), kind, predict_with_generate=True, generation_max_length=20)
        return transformers.Seq2SeqTrainer(load(pretrained / "t5"), args).predict(examples(HELD_OUT)).predictions

    expected = alone(lambda: load(pretrained / "t5").generate(HELD_OUT, max_length=20))()
    for predictions in run_ranks(rank):
        assert predictions.tolist() == expected.tolist()
