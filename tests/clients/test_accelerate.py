"""Training loops written with Accelerate."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import DummyOptim, DummyScheduler
from clients.common import (
    ACCUMULATION,
    ADAM,
    BATCH,
    CLIP,
    MICRO,
    RANKS,
    alone,
    assert_same,
    language_loss,
    load,
    plain_steps,
    plain_training,
    saved_weights,
    start_accelerate,
    tokens,
    weights,
)
from ranks import run_ranks
from torch.utils.data import DataLoader

ROWS = tokens(4 * BATCH)


def plugin(stage, **more):
    return DeepSpeedPlugin(
        zero_stage=stage,
        gradient_accumulation_steps=ACCUMULATION,
        gradient_clipping=CLIP,
        zero3_init_flag=stage == 3,
        zero3_save_16bit_model=True,
        **more,
    )


def decay(step):
    return 0.7**step


def train(accelerator, model, optimizer, loader, schedule=None, loss=language_loss):
    norms = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss(model, batch))
            if accelerator.sync_gradients:
                norms.append(float(accelerator.clip_grad_norm_(model.parameters(), CLIP)))
            optimizer.step()
            if schedule:
                schedule.step()
            optimizer.zero_grad()
    return norms


def engine_loss(engine, rows):
    return engine(input_ids=rows, labels=rows).loss


@pytest.mark.parametrize("stage, offload", [(0, None), (2, None), (3, "cpu")])
def test_loop_saves_and_resumes(pretrained, tmp_path, stage, offload):
    def rank(rows, resume):
        start_accelerate()
        accelerator = Accelerator(deepspeed_plugin=plugin(stage, offload_optimizer_device=offload))
        model = load(pretrained / "llama")
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        # Accelerate steps a schedule once for each rank.
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: decay(step // RANKS))
        model, *rest = accelerator.prepare(model, optimizer, DataLoader(rows, MICRO), schedule)
        if resume:
            accelerator.load_state(tmp_path / "state")
        norms = train(accelerator, model, *rest, loss=engine_loss)
        accelerator.save_state(tmp_path / "state")
        state = accelerator.get_state_dict(model)
        accelerator.unwrap_model(model).save_pretrained(
            tmp_path / "final", is_main_process=accelerator.is_main_process, state_dict=state
        )
        return norms, weights(model.module)

    first, second = run_ranks(rank, ROWS[: 2 * BATCH], False), run_ranks(rank, ROWS[2 * BATCH :], True)
    expected = plain_training(pretrained / "llama", ROWS.split(BATCH), rate=decay)
    assert_same(first, RANKS * [(expected["grad_norm"][:2], expected["weights"][1])])
    assert_same(second, RANKS * [(expected["grad_norm"][2:], expected["weights"][3])])
    assert_same(saved_weights(tmp_path / "final"), expected["weights"][3])


def test_optimizer_from_the_config_and_schedule_from_a_function(pretrained):
    def rank():
        start_accelerate()
        config = {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": ACCUMULATION,
            "gradient_clipping": CLIP,
            "optimizer": {"type": "AdamW", "params": ADAM | {"lr": "auto"}},
            "zero_optimization": {"stage": 2},
        }
        accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config)), load(pretrained / "llama")
        optimizer = DummyOptim(model.parameters(), lr=ADAM["lr"])
        schedule = DummyScheduler(
            optimizer, lr_scheduler_callable=lambda o: torch.optim.lr_scheduler.LambdaLR(o, decay)
        )
        train(accelerator, *accelerator.prepare(model, optimizer, DataLoader(ROWS, MICRO), schedule), loss=engine_loss)
        return weights(model)

    expected = plain_training(pretrained / "llama", ROWS.split(BATCH), rate=decay)["weights"][-1]
    assert_same(run_ranks(rank), RANKS * [expected])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_student_learns_from_a_sharded_teacher(pretrained, stage):
    def distil(teacher):
        def loss(student, rows):
            with torch.no_grad():
                target = teacher(input_ids=rows).logits
            return F.mse_loss(student(input_ids=rows).logits, target)

        return loss

    def rank():
        start_accelerate()
        accelerator = Accelerator(deepspeed_plugins={"student": plugin(stage), "teacher": plugin(3)})
        student = load(pretrained / "llama")
        prepared = accelerator.prepare(
            student, torch.optim.AdamW(student.parameters(), **ADAM), DataLoader(ROWS, MICRO)
        )
        accelerator.state.select_deepspeed_plugin("teacher")
        accelerator.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = MICRO
        teacher = accelerator.prepare(load(pretrained / "mixtral"))
        accelerator.state.select_deepspeed_plugin("student")
        assert teacher.module.lm_head.weight.ds_numel
        train(accelerator, *prepared, loss=distil(teacher))
        return weights(student)

    @alone
    def plain():
        return plain_steps(load(pretrained / "llama"), ROWS.split(BATCH), distil(load(pretrained / "mixtral")))

    assert_same(run_ranks(rank), RANKS * [plain()["weights"][-1]])


def test_two_models_train_side_by_side(pretrained):
    def rank():
        start_accelerate()
        first = Accelerator(deepspeed_plugins={"llama": plugin(2), "mixtral": plugin(3)})
        runs = {}
        for name, accelerator in (("llama", first), ("mixtral", Accelerator())):
            first.state.select_deepspeed_plugin(name)
            accelerator.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = MICRO
            model = load(pretrained / name)
            runs[name] = accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), **ADAM))
        for batch in ROWS.split(BATCH):
            for run in runs.values():
                train(*run, batch.to(first.device).split(MICRO)[dist.get_rank() :: RANKS], loss=engine_loss)
        return {name: weights(run[1].module) for name, run in runs.items()}

    expected = {n: plain_training(pretrained / n, ROWS.split(BATCH))["weights"][-1] for n in ("llama", "mixtral")}
    assert_same(run_ranks(rank), RANKS * [expected])


@pytest.mark.parametrize("stage", [1, 3])
def test_free_memory_lets_the_model_be_prepared_again(pretrained, stage):
    def rank():
        start_accelerate()
        accelerator, model = Accelerator(deepspeed_plugin=plugin(stage)), load(pretrained / "llama")
        for rows in ROWS.chunk(2):
            optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
            train(accelerator, *accelerator.prepare(model, optimizer, DataLoader(rows, MICRO)), loss=engine_loss)
            accelerator.free_memory()
        return weights(model)

    @alone
    def plain():
        model = load(pretrained / "llama")
        return [plain_steps(model, rows.split(BATCH)) for rows in ROWS.chunk(2)][-1]["weights"][-1]

    assert_same(run_ranks(rank), RANKS * [plain()])
