import collections
import os

import pytest
import torch
import torch.distributed as dist
from checkpoint import kit
from ranks import run_ranks
from torch import nn

import deepspeed
from deepspeed.checkpoint import CheckpointError
from deepspeed.ops.adam import DeepSpeedCPUAdam

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def save(folder, stage, dtype="fp32", **options):
    engine = kit.train(kit.make_engine(stage, dtype, **options), 2)
    assert engine.save_checkpoint(folder) is True
    return engine


def load(folder, stage, dtype="fp32", **options):
    engine = kit.make_engine(stage, dtype, seed=1, **options)
    engine.load_checkpoint(folder)
    return engine


@pytest.mark.parametrize("stage", range(4))
def test_unchanged_layout_continues_bit_for_bit(tmp_path, stage):
    def body():
        for dtype, zero in ("fp32", None), ("bf16", None), ("fp16", None), ("bf16", OFFLOAD if stage else None):
            unbroken = save(tmp_path, stage, dtype, zero=zero)
            resumed = load(tmp_path, stage, dtype, zero=zero)
            kit.assert_same(kit.everything(resumed), kit.everything(unbroken))
            kit.assert_same(kit.everything(kit.train(resumed, 5)), kit.everything(kit.train(unbroken, 5)))
            if dtype == "fp16":
                assert resumed.optimizer.cur_scale == unbroken.optimizer.cur_scale == 32

    run_ranks(body)


@pytest.mark.parametrize("saved, loaded, kind", [(2, 3, "torch"), (3, 1, "auto"), (1, 4, "auto")])
def test_any_stage_resumes_at_any_stage_and_size(tmp_path, monkeypatch, saved, loaded, kind):
    monkeypatch.setenv("DS_TRANSPORT", kind)

    def resume():
        pairs = [(first, second) for first in range(4) for second in range(4)]
        return [kit.weights(kit.train(load(tmp_path / str(first), second), kit.STEPS)) for first, second in pairs]

    run_ranks(lambda: [bool(save(tmp_path / str(stage), stage)) for stage in range(4)], world=saved)
    for result in run_ranks(resume, world=loaded)[-1]:
        kit.assert_near(result, kit.oracle())


def test_precision_offload_and_optimizer_class_may_change(tmp_path):
    def body():
        cpu_adam = {"optimizer": lambda net: kit.adamw(net, DeepSpeedCPUAdam), "zero": OFFLOAD}
        exact = kit.weights(save(tmp_path / "torch", 2))
        save(tmp_path / "ours", 3, **cpu_adam)
        kit.assert_near(kit.weights(kit.train(load(tmp_path / "torch", 3, **cpu_adam), kit.STEPS)), kit.oracle())
        kit.assert_near(kit.weights(kit.train(load(tmp_path / "ours", 1), kit.STEPS)), kit.oracle())
        # The masters carry every bit through a 16-bit run. Frozen weights have none.
        load(tmp_path / "torch", 3, "bf16").save_checkpoint(tmp_path / "bf16")
        back = kit.weights(load(tmp_path / "bf16", 0))
        kit.assert_same(back, {n: t.bfloat16().float() if "frozen" in n else t for n, t in exact.items()})
        assert load(tmp_path / "bf16", 2, "fp16").optimizer.cur_scale == 16

    run_ranks(body)


def test_checkpoints_move_between_every_kind_of_offload(tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    kinds = [
        (2, {"offload_optimizer": nvme}),
        (3, {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}),
        (3, {"offload_optimizer": nvme, "offload_param": nvme}),
        (0, {}),
        (3, {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}),
        (1, {"offload_optimizer": nvme}),
    ]

    def body():
        for optimizer in kit.adamw, lambda net: kit.adamw(net, DeepSpeedCPUAdam):
            for step, (stage, zero) in enumerate(kinds):
                engine = kit.make_engine(stage, seed=step, optimizer=optimizer, zero=zero)
                if step:
                    engine.load_checkpoint(tmp_path)
                kit.train(engine, step + 1).save_checkpoint(tmp_path)
            kit.assert_near(kit.weights(engine), kit.oracle(len(kinds)))

    (tmp_path / "swap").mkdir()
    run_ranks(body)


OPTIMIZERS = {
    "sgd": lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.9),
    "adagrad": lambda net: torch.optim.Adagrad(net.parameters(), 0.1, lr_decay=0.3, initial_accumulator_value=0.1),
    "nadam": lambda net: torch.optim.NAdam(net.parameters(), 0.02, eps=1e-2),
    "fused": lambda net: torch.optim.Adam(net.parameters(), 0.02, eps=1e-2, amsgrad=True, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_with_frozen_parameters_in_their_groups(tmp_path, name):
    optimizer = OPTIMIZERS[name]
    run_ranks(lambda: bool(save(tmp_path, 2, optimizer=optimizer)), world=3)

    def resume():
        for stage in 0, 3:
            engine = kit.train(load(tmp_path, stage, optimizer=optimizer), kit.STEPS)
            kit.assert_near(kit.weights(engine), kit.oracle(optimizer=optimizer))

    run_ranks(resume)


def test_state_that_is_not_elementwise_resumes_at_stage_0(tmp_path):
    def adafactor(net):
        return torch.optim.Adafactor(net.parameters(), 0.05)

    run_ranks(lambda: bool(save(tmp_path, 0, optimizer=adafactor)))
    result = run_ranks(lambda: kit.weights(kit.train(load(tmp_path, 0, optimizer=adafactor), kit.STEPS)), world=3)
    kit.assert_near(result[2], kit.oracle(optimizer=adafactor))


class Blockwise(torch.optim.Optimizer):
    """Keeps what 8-bit optimizers keep: codes with a scale for each block, a table, and a scalar for each tensor."""

    def __init__(self, net):
        super().__init__([p for p in net.parameters() if p.requires_grad], {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for param in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            state, momentum = self.state[param], param.grad.clone()
            state["peak"] = max(state.get("peak", 0.0), momentum.abs().max().item())
            if param.numel() > 8:
                if "codes" in state:
                    momentum += state["table"][state["codes"].long()] * state["scales"][0]
                state["scales"], state["table"] = (
                    [momentum.abs().max()[None]],
                    torch.linspace(-1, 1, 255, device=param.device),
                )
                state["codes"] = (momentum / state["scales"][0] * 127 + 127).round().to(torch.uint8)
            param -= self.param_groups[0]["lr"] * momentum / (state["peak"] + 1)


def test_state_of_whole_tensors_resumes_at_any_stage_and_size(tmp_path):
    run_ranks(lambda: bool(save(tmp_path, 3, optimizer=Blockwise)), world=3)

    def resume():
        for stage in 0, 2:
            engine = kit.train(load(tmp_path, stage, optimizer=Blockwise), kit.STEPS)
            kit.assert_near(kit.weights(engine), kit.oracle(optimizer=Blockwise))

    run_ranks(resume)


@pytest.mark.parametrize("stage", [2, 3])
def test_state_that_belongs_to_a_range_resumes_in_the_same_layout(tmp_path, stage):
    def body():
        unbroken = kit.make_engine(stage, optimizer=Blockwise, checkpoint={"async_save": True})
        unbroken.updater.give_ranges()  # This is what earlier releases did with such an optimizer.
        kit.train(unbroken, 2).save_checkpoint(tmp_path)
        resumed = load(tmp_path, stage, optimizer=Blockwise)
        kit.assert_same(kit.weights(kit.train(resumed, 5)), kit.weights(kit.train(unbroken, 5)))
        with pytest.raises(CheckpointError, match="cannot be divided anew"):
            load(tmp_path, 0, optimizer=Blockwise)

    run_ranks(body)


def test_state_follows_its_parameter_through_reordered_and_regrouped_optimizers(tmp_path):
    def reordered(net):
        groups = [{**group, "params": group["params"][::-1], "lr": 1.0} for group in kit.adamw(net).param_groups]
        return torch.optim.AdamW(groups[::-1])

    def split(net):
        matrices, others = kit.adamw(net).param_groups
        return torch.optim.AdamW([others, *({**matrices, "params": [p], "lr": 0.01} for p in matrices["params"])])

    def body():
        want = kit.weights(kit.train(save(tmp_path, 2), 3))
        for optimizer in reordered, split:
            engine = kit.make_engine(3, seed=1, optimizer=optimizer)
            with kit.warnings() as warnings, pytest.raises(CheckpointError, match="know them by position"):
                engine.load_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path, load_lr_scheduler_states=False)
            kit.assert_near(kit.weights(kit.train(engine, 3)), want)
            assert dist.get_rank() or bool(warnings) == (optimizer is split)

    run_ranks(body)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_parameter_that_thaws_around_the_save(stage, tmp_path):
    def everything_in_one_group(net):
        return torch.optim.AdamW(net.parameters(), 0.02, eps=1e-2)

    def body():
        unbroken = save(tmp_path, stage, optimizer=everything_in_one_group)
        resumed = load(tmp_path, stage, optimizer=everything_in_one_group)
        for engine in unbroken, resumed:
            engine.module.frozen.requires_grad_(True)
            kit.train(engine, 3)
        resumed.save_checkpoint(tmp_path)
        again = kit.make_engine(4 - stage, seed=2, optimizer=everything_in_one_group)
        again.module.frozen.requires_grad_(True)
        again.load_checkpoint(tmp_path)
        kit.assert_near(kit.weights(kit.train(again, 5)), kit.weights(kit.train(unbroken, 5)))

    run_ranks(body)


def test_going_back_to_before_a_parameter_joined_the_optimizer(tmp_path):
    def body():
        running = save(tmp_path, 2)
        fresh = kit.make_engine(2, seed=1)
        for engine in running, fresh:
            engine.optimizer.param_groups[1]["params"] += engine.module.frozen.requires_grad_(True).parameters()
        kit.train(running, 4).load_checkpoint(tmp_path)
        with torch.inference_mode():  # What it makes there must still serve for training.
            fresh.load_checkpoint(tmp_path)
        kit.assert_same(kit.everything(kit.train(running, 4)), kit.everything(kit.train(fresh, 4)))

    run_ranks(body)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_layer_that_was_replaced_after_initialize(stage, tmp_path):
    def body():
        engine = kit.train(kit.make_engine(stage), 1)
        engine.module.up = nn.Linear(5, 9).to(engine.device)
        engine.optimizer.param_groups[0]["params"].append(engine.module.up.weight)
        engine.optimizer.param_groups[1]["params"].append(engine.module.up.bias)
        kit.train(engine, 2).save_checkpoint(tmp_path)
        kit.assert_near(*(kit.weights(kit.train(each, 4)) for each in (load(tmp_path, 2), engine)))

    run_ranks(body)


class Warming(torch.optim.SGD):
    """Keeps a counter and a tensor outside its `state`."""

    calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["momentum"] = 1 - 1 / (1 + self.calls)
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls, "history": torch.zeros(3)}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


def test_what_an_optimizer_adds_to_its_state_dict(tmp_path):
    def body():
        options = {"optimizer": lambda net: Warming(net.parameters(), 0.1)}
        with kit.warnings() as warnings:
            save(tmp_path, 2, **options)
        assert dist.get_rank() or "they are not saved: history" in warnings[0]
        engine = kit.make_engine(3, seed=1, **options)
        group = engine.optimizer.param_groups[0]
        engine.load_checkpoint(tmp_path)
        assert engine.basic_optimizer.param_groups[0] is group
        kit.assert_near(kit.weights(kit.train(engine, kit.STEPS)), kit.oracle(**options))

    run_ranks(body)


@pytest.mark.parametrize("stage, step", [(0, 1), (2, 3), (3, 7)])
def test_the_configs_optimizer_schedule_and_loss_scale_resume_after_an_overflow(stage, step, tmp_path):
    def build(stage, seed):
        torch.manual_seed(seed)
        config = kit.config(
            stage,
            "fp16",
            optimizer={"type": "AdamW", "params": {"lr": 0.02, "eps": 1e-2}},
            scheduler={"type": "WarmupDecayLR", "params": {"warmup_num_steps": 4, "total_num_steps": 20}},
        )
        config["fp16"]["initial_scale_power"] = 19
        return deepspeed.initialize(model=kit.Net(), config=config)[0]

    def progress(engine):
        return [engine.skipped_steps, engine.optimizer.cur_scale, engine.get_lr(), kit.weights(engine)]

    def body():
        unbroken, resumed = kit.train(build(stage, 0), step), build(stage, 1)
        unbroken.save_checkpoint(tmp_path)
        resumed.load_checkpoint(tmp_path)
        assert resumed.skipped_steps
        for until in range(step, 13):
            got, want = (progress(kit.train(engine, until)) for engine in (resumed, unbroken))
            torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert resumed.skipped_steps < 10

    run_ranks(body)


class Odd(kit.Net):
    """Scalar, empty and idle parameters, statistics that differ by rank, extra state, and a hook that renames."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()) + 1)
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.idle = nn.Linear(2, 2)
        self.norm = nn.BatchNorm1d(1, affine=False)
        self.seen = collections.Counter()
        self.register_state_dict_post_hook(rename)

    def forward(self, tokens):
        self.norm(tokens.float()[:, None])
        self.seen.update(tokens.tolist())
        return super().forward(tokens) * self.gain

    def get_extra_state(self):
        return {"seen": self.seen, "range": (1, float("inf")), "large": (torch.arange(9e3), bytes(9000))}

    def set_extra_state(self, state):
        assert state["range"] == (1, float("inf"))
        assert torch.equal(state["large"][0], torch.arange(9e3)) and state["large"][1] == bytes(9000)
        self.seen = state["seen"]


def rename(module, state, prefix, metadata):
    state["renamed"] = state.pop("up.bias")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_odd_modules_and_each_ranks_own_buffers(tmp_path, stage):
    def body():
        unbroken = save(tmp_path, stage, model=Odd)
        resumed = kit.make_engine(stage, seed=1, model=Odd)
        resumed.load_checkpoint(tmp_path, load_client_state=False)
        assert resumed.module.seen == unbroken.module.seen
        at_save = kit.weights(unbroken)
        kit.assert_same(kit.everything(kit.train(resumed, 4)), kit.everything(kit.train(unbroken, 4)))
        return at_save, kit.weights(unbroken)

    def elsewhere():
        engine = load(tmp_path, (stage + 1) % 4, model=Odd)
        return kit.weights(engine), kit.weights(kit.train(engine, 4))

    (first, last), (second, _) = run_ranks(body)
    assert (tmp_path / "global_step2/manifest.json").stat().st_size < 20_000
    assert first["norm.running_mean"] != second["norm.running_mean"]
    loaded, trained = run_ranks(elsewhere, world=3)[2]
    kit.assert_same(loaded, first)
    kit.assert_near(*({n: t for n, t in each.items() if "norm" not in n} for each in (trained, last)))


@pytest.mark.parametrize("stage", [1, 3])
def test_going_back_in_a_running_engine(tmp_path, stage):
    def body():
        engine = kit.make_engine(stage, "bf16")
        groups = list(engine.optimizer.param_groups)
        engine.save_checkpoint(tmp_path)
        expected = kit.everything(kit.train(engine, 3))
        engine.backward(engine(kit.batch(9)))
        engine.load_checkpoint(tmp_path)
        kit.assert_same(kit.everything(kit.train(engine, 3)), expected)
        assert all(a is b for a, b in zip(groups, engine.optimizer.param_groups, strict=True))

    run_ranks(body)


def test_a_resumed_run_opens_a_new_accumulation_window(tmp_path):
    def micro_batches_to_update(engine):
        start, count = engine.global_steps, 0
        while engine.global_steps == start:
            engine.backward(engine(kit.batch(0)))
            engine.step()
            count += 1
        return count

    def body():
        engine = kit.make_engine(2, gradient_accumulation_steps=3)
        micro_batches_to_update(engine)
        engine.backward(engine(kit.batch(0)))
        engine.step()
        engine.save_checkpoint(tmp_path)
        return [micro_batches_to_update(load(tmp_path, 2, gradient_accumulation_steps=steps)) for steps in (3, 2)]

    assert run_ranks(body, world=1) == [[3, 2]]


@pytest.mark.parametrize("stage", range(4))
def test_a_save_inside_an_accumulation_window_leaves_the_run_as_it_was(stage, tmp_path):
    def run(saves):
        engine = kit.make_engine(stage, "bf16", gradient_accumulation_steps=2)
        for index in range(4):
            engine.backward(engine(kit.batch(2 * index + dist.get_rank()).to(engine.device)))
            if saves:
                engine.save_checkpoint(tmp_path)
            engine.step()
        return kit.everything(engine)

    def body():
        with kit.warnings() as warnings:
            kit.assert_same(run(True), run(False))
        return warnings

    assert any("middle of gradient accumulation" in text for text in run_ranks(body)[0])


@pytest.mark.parametrize("stage", [0, 3])
def test_loading_only_a_part(tmp_path, stage):
    def body():
        saved = kit.everything(save(tmp_path, 2))

        def after(**options):
            engine = kit.make_engine(stage, seed=1)
            engine.load_checkpoint(tmp_path, **options)
            got = kit.everything(engine)
            kit.assert_same(got["weights"], saved["weights"])
            return engine.global_steps, any(got["state"]), got["epoch"]

        assert after(load_module_only=True) == (0, False, 0)
        assert after(load_optimizer_states=False) == (2, False, 2)
        assert after(load_lr_scheduler_states=False) == (2, True, 0)
        kit.assert_same(kit.weights(load(tmp_path, stage, optimizer=None)), saved["weights"])

    run_ranks(body)


@pytest.mark.parametrize("stage", [0, 3])
def test_an_engine_without_optimizer_saves(tmp_path, stage):
    def body():
        engine = kit.make_engine(stage, optimizer=None)
        engine.save_checkpoint(tmp_path)
        return kit.weights(kit.train(load(tmp_path, 2), kit.STEPS))

    kit.assert_near(run_ranks(body)[1], kit.oracle())


@pytest.mark.parametrize("stage", [1, 3])
def test_frozen_parameters_can_be_left_out(tmp_path, stage):
    def body():
        saved = kit.train(kit.make_engine(stage), 2)
        saved.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        engine = kit.make_engine(stage, seed=1)
        own = kit.weights(engine)
        with pytest.raises(CheckpointError, match="Missing keys: frozen.weight.*exclude_frozen_parameters"):
            engine.load_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path, load_module_strict=False)
        kit.assert_same(kit.weights(engine), {n: own[n] if "frozen" in n else t for n, t in kit.weights(saved).items()})

    run_ranks(body)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    def changed(**modules):
        def build():
            net = kit.Net()
            for name, value in modules.items():
                setattr(net, name, value() if value else None)
            return net

        return {"model": build}

    def refused(pattern, strict=True, **options):
        engine = kit.make_engine(3, seed=1, **options)
        before = kit.everything(engine)
        with pytest.raises(CheckpointError, match=pattern):
            engine.load_checkpoint(tmp_path, load_module_strict=strict)
        kit.assert_same(kit.everything(engine), before)

    def body():
        saved = kit.weights(save(tmp_path, 2))
        other = changed(added=lambda: nn.Linear(2, 2), down=None)
        refused("Missing keys: added.weight, added.bias. Unexpected keys: down.weight, down.bias", **other)
        refused(r"up.weight \(saved \[9, 5\], here \[5, 9\]\)", False, **changed(up=lambda: nn.Linear(9, 5)))
        refused(r"shift \(saved \[5\], here \[6\]\)", False, **changed(shift=lambda: torch.zeros(6)))
        refused("know them by position", optimizer=lambda net: torch.optim.AdamW(net.parameters()))
        refused(
            "RMSprop cannot go on from the state of AdamW", optimizer=lambda net: kit.adamw(net, torch.optim.RMSprop)
        )
        engine = kit.make_engine(3, seed=1, **other)
        with kit.warnings() as warnings:
            engine.load_checkpoint(tmp_path, load_module_strict=False)
        assert dist.get_rank() or "left as they are: added.weight, added.bias" in warnings[0]
        engine.lr_scheduler = deepspeed.runtime.lr_schedules.WarmupLR(engine.basic_optimizer)
        with pytest.raises(CheckpointError, match="WarmupLR cannot go on from the state of another kind"):
            engine.load_checkpoint(tmp_path, load_module_strict=False)
        assert torch.equal(kit.weights(engine)["up.weight"], saved["up.weight"])

    run_ranks(body)


@pytest.mark.parametrize("stage", [2, 3])
def test_custom_load_fn_gets_whole_tensors(tmp_path, stage):
    def all_but_down(src, dst):
        dst.load_state_dict({name: tensor for name, tensor in src.items() if "down" not in name}, strict=False)

    def body():
        saved = save(tmp_path, stage, "bf16")
        engine = kit.make_engine(stage, "bf16", seed=1)
        own = kit.weights(engine)
        engine.load_checkpoint(tmp_path, custom_load_fn=all_but_down)
        kit.assert_same(kit.weights(engine), {n: own[n] if "down" in n else t for n, t in kit.weights(saved).items()})
        masters = [deepspeed.utils.safe_get_full_fp32_param(each.module.up.weight) for each in (engine, saved)]
        assert torch.equal(*masters)

    run_ranks(body)


class Nested(kit.Net):
    """Like Megatron's models, it is saved through a replaced `state_dict`, and loads only that form."""

    def nested_state_dict(self, destination=None, prefix="", keep_vars=False):
        return {"language_model": nn.Module.state_dict(self, prefix=prefix, keep_vars=keep_vars)}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state["language_model"], strict)


def test_a_client_that_swaps_state_dict_while_it_saves(tmp_path):
    def body():
        unbroken = kit.train(kit.make_engine(1, "bf16", model=Nested), 2)
        unbroken.module.state_dict = unbroken.module.nested_state_dict
        unbroken.save_checkpoint(tmp_path)
        resumed = kit.make_engine(1, "bf16", seed=1, model=Nested)
        resumed.load_checkpoint(tmp_path, load_client_state=False)
        kit.assert_same(kit.everything(kit.train(resumed, 4)), kit.everything(kit.train(unbroken, 4)))

    run_ranks(body)


def test_a_trained_parameter_outside_the_module(tmp_path):
    def build(value):
        outside = nn.Parameter(torch.full((5,), value))
        engine = kit.make_engine(2, optimizer=lambda net: torch.optim.Adam([*net.parameters(), outside]))
        return engine, outside

    def step(engine, outside):
        engine.backward(engine(kit.batch(0)) * outside.square().sum())
        engine.step()

    def body():
        first, second = build(1.0), build(2.0)
        step(*first)
        first[0].save_checkpoint(tmp_path)
        second[0].load_checkpoint(tmp_path)
        step(*first)
        step(*second)
        assert torch.equal(first[1], second[1])

    run_ranks(body)


class Tripwire:
    """Unpickling one makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


@pytest.mark.parametrize("stage", [2, 3])
def test_client_state(tmp_path, stage):
    def body():
        engine, rank, wire = kit.make_engine(stage), dist.get_rank(), tmp_path / "unpickled"
        state = {"rank": rank, "global_steps": "mine", "rng": torch.arange(3), "object": Tripwire(wire)}
        engine.save_checkpoint(tmp_path, client_state=state)
        assert "rank" not in engine.load_checkpoint(tmp_path, load_client_state=False)[1]
        assert not wire.exists()
        dist.barrier()
        path, got = engine.load_checkpoint(tmp_path)
        assert wire.exists() and os.path.isfile(path)
        assert (got["rank"], got["global_steps"], got["rng"].tolist()) == (rank if stage == 3 else 0, "mine", [0, 1, 2])
        assert got["ds_config"] == engine.config and engine.global_steps == 0
        with pytest.raises(CheckpointError, match="client_state cannot be pickled"):
            engine.save_checkpoint(tmp_path, client_state={"bad": (lambda: 0) if rank == 0 else 0})
        engine.save_checkpoint(tmp_path, client_state={"class": Tripwire})
        del globals()["Tripwire"]
        with pytest.raises(CheckpointError, match="Tripwire.*load_client_state=False"):
            engine.load_checkpoint(tmp_path)

    run_ranks(body)


def test_a_scheduler_that_needs_pickle_loads_only_with_the_client_state(tmp_path):
    def body():
        engine = kit.make_engine(1)
        engine.lr_scheduler.custom = Tripwire(tmp_path / "unpickled")
        engine.save_checkpoint(tmp_path)
        with pytest.raises(CheckpointError, match="only pickle can restore"):
            engine.load_checkpoint(tmp_path, load_client_state=False)
        engine.load_checkpoint(tmp_path, load_client_state=False, load_lr_scheduler_states=False)
        assert not (tmp_path / "unpickled").exists()
        engine.load_checkpoint(tmp_path)
        assert (tmp_path / "unpickled").exists()

    run_ranks(body, world=1)


class Grid:
    """A client's model-parallel unit, whose model-parallel ranks are neighbours."""

    def __init__(self, size):
        rank, world = dist.get_rank(), dist.get_world_size()
        self.data = [dist.new_group(list(range(first, world, size))) for first in range(size)][rank % size]
        self.model = [dist.new_group(list(range(at, at + size))) for at in range(0, world, size)][rank // size]
        for kind, group in ("data", self.data), ("model", self.model):
            setattr(self, f"get_{kind}_parallel_group", lambda group=group: group)
            setattr(self, f"get_{kind}_parallel_rank", group.rank)
            setattr(self, f"get_{kind}_parallel_world_size", group.size)


def test_a_clients_model_parallel_ranks_keep_their_own_tensors(tmp_path):
    def saving():
        engine = kit.train(kit.make_engine(3, seed=dist.get_rank() % 2, mpu=Grid(2)), 2)
        engine.save_checkpoint(tmp_path, client_state={"part": dist.get_rank() % 2})
        return kit.weights(engine)

    def loading():
        with pytest.raises(CheckpointError, match="model-parallel size 2 .* size 1"):
            load(tmp_path, 1)
        engine = kit.make_engine(1, seed=5, mpu=Grid(2))
        assert engine.load_checkpoint(tmp_path)[1]["part"] == dist.get_rank()
        return kit.weights(engine)

    saved, loaded = run_ranks(saving, world=4), run_ranks(loading)
    assert not torch.equal(saved[0]["up.weight"], saved[1]["up.weight"])
    for part in range(2):
        kit.assert_same(loaded[part], saved[part])


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_node_local_storage(tmp_path, stage):
    def body():
        folder, local = tmp_path / f"node{dist.get_rank() // 2}", {"checkpoint": {"use_node_local_storage": True}}
        for place, options in (folder, local), (tmp_path / "shared", local), (folder, {}):
            with kit.warnings() as warnings:
                unbroken = save(place, stage, **options)
            assert any("different folders" in text for text in warnings) == (not options and dist.get_rank() == 0)
            kit.assert_same(kit.everything(load(place, stage, **options)), kit.everything(unbroken))

    run_ranks(body, world=3)
    assert sorted(os.listdir(tmp_path / "node1")) == ["global_step2", "latest", "zero_to_fp32.py"]
    # Brought together, the nodes' files are an ordinary checkpoint.
    for path in (tmp_path / "node1/global_step2").iterdir():
        path.replace(tmp_path / "node0/global_step2" / path.name)
    result = run_ranks(lambda: kit.weights(kit.train(load(tmp_path / "node0", 3), kit.STEPS)))
    kit.assert_near(result[0], kit.oracle())
