"""Pipelines against one process that runs the whole model."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from moe.kit import PlainMoE, own_share, real_moe
from oracle import (
    STAGES,
    WIDTH,
    Net,
    Turn,
    assert_same,
    device,
    each_mode,
    linear,
    noise,
    on_ranks,
    whole_weights,
)
from pipe.kit import Chain, Pipeline, blocks, loss_fn, pair, tied
from ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepspeed
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.module import PipelineError

ZERO = STAGES[:3]


def check(pipeline, mode, stages=2, world=2):
    on_ranks(pipeline.check, mode, stages, world=world)


@pytest.mark.parametrize("layers", [blocks, tied])
@pytest.mark.parametrize("stages, world, gas", [(1, 2, 2), (2, 4, 3), (3, 3, 1), (4, 4, 6)])
@each_mode(ZERO)
def test_any_number_of_stages(mode, layers, stages, world, gas):
    check(Pipeline(layers=layers, gas=gas), mode, stages, world)


@pytest.mark.parametrize("dtype, accumulate", [(torch.bfloat16, None), (torch.bfloat16, "fp32"), (torch.float16, None)])
@each_mode(ZERO)
def test_16_bits(mode, dtype, accumulate, transport):
    config = {"data_types": {"grad_accum_dtype": accumulate}}
    check(Pipeline(layers=tied, dtype=dtype, clip=0.5, config=config), mode, world=4)


@each_mode(ZERO)
def test_an_overflow_in_one_stage_skips_the_step_in_all(mode):
    def rank():
        pipeline = Pipeline(dtype=torch.float16)
        engine = pipeline.engine(mode, 2)
        before = whole_weights(engine)
        if engine.is_first_stage():
            next(engine.parameters()).register_hook(lambda grad: grad + torch.inf)
        assert pipeline.train(engine, [0, 1]).skipped_steps == 2 and engine.optimizer.cur_scale < 256
        assert_same(whole_weights(engine), before)

    on_ranks(rank)


@dataclasses.dataclass
class Carried:
    hidden: torch.Tensor
    unused: torch.Tensor
    more: tuple


@each_mode(ZERO)
def test_activations_of_any_kind_and_changing_shape(mode):
    def start(net, inputs):
        ids, mask = inputs
        hidden = net.table(ids)
        more = (ids, mask, None, "x" * 3000, hidden, hidden[:0], hidden.sum(), hidden.detach().t(), ids.half())
        return Carried(hidden, net.idle(hidden), more)

    def middle(net, carried):
        assert carried.more[4] is carried.hidden
        return dataclasses.replace(carried, hidden=net.layer(carried.hidden) * carried.more[1][:, None])

    def end(carried):
        ids, _, nothing, text, hidden, empty, total, constant, half = carried.more
        assert (nothing, len(text), empty.shape, constant.requires_grad) == (None, 3000, (0, WIDTH), False)
        return carried.hidden + hidden * total / 9 + constant.t() + (ids - half)[:, None]

    def item(turn):
        x, labels = (each[: 1 + (turn.step + turn.micro + turn.rank) % 4] for each in pair(turn))
        return (x.argmax(1), x[:, 0] > 0), labels

    layers = lambda: [Net(start, table=nn.Embedding(WIDTH, WIDTH), idle=linear()), Net(middle, layer=linear()), end]
    check(Pipeline(layers=layers, item=item), mode, 3, 3)


@each_mode(ZERO)
def test_stages_that_are_frozen_or_empty(mode):
    layers = lambda: [linear().requires_grad_(False), linear(), torch.tanh]
    check(Pipeline(layers=layers, trained=lambda net: [p for p in net.parameters() if p.requires_grad]), mode, 4, 4)


@each_mode(ZERO)
def test_modules_that_share_a_parameter_stay_tied(mode):
    def layers():
        made = [linear() for _ in range(4)]
        made[3].weight, made[2].bias = made[0].weight, made[1].bias
        return [*made, made[0]]

    check(Pipeline(layers=layers), mode, 3, 3)


def test_a_parameter_that_is_shared_through_a_spec_stays_tied():
    def in_a_spec():
        first = linear()
        return [first, linear(), LayerSpec(Net, lambda net, x: x @ net.other.weight, other=first)]

    check(Pipeline(layers=in_a_spec), "2", 3, 3)


@each_mode(ZERO)
def test_a_parameter_that_is_shared_through_a_closure_is_refused(mode):
    def in_a_closure():
        first = linear()
        return [first, lambda x: x @ first.weight]

    with pytest.raises(AssertionError, match=r"uses the parameter 0\.weight"):
        check(Pipeline(layers=in_a_closure), mode)


@pytest.mark.parametrize("stages", [1, 2])
def test_tied_specs_of_different_classes_share_only_the_named_weight(stages):
    def plain():
        table, head = (torch.manual_seed(seed) and kind(WIDTH, WIDTH) for seed, kind in enumerate(kinds, 1234))
        head.weight = table.weight
        return [table, head]

    def rank():
        pipeline = Pipeline(layers=plain, item=lambda turn: (turn.x.argmax(1), turn.x))
        engine = pipeline.but(layers=lambda: [TiedLayerSpec("t", kind, WIDTH, WIDTH) for kind in kinds]).engine(
            "1", stages
        )
        oracle = pipeline.plain(engine.dp_world_size).train()
        oracle.module.tied_modules["t"] = oracle.module.get_submodule("0")
        pipeline.compare(pipeline.train(engine), oracle)

    kinds = nn.Embedding, nn.Linear
    run_ranks(rank)


@pytest.mark.parametrize("function", [None, functools.partial(checkpoint, use_reentrant=True)])
@each_mode(["0", "2"])
def test_recomputation(mode, function):
    def rank():
        calls = []

        def counted(net, x):
            calls.append(1)
            return (net.layer(x[0]).tanh(),)

        layers = lambda: [linear(), lambda x: (x,), *(Net(counted, layer=linear()) for _ in range(3)), lambda x: x[0]]
        options = {"activation_checkpoint_func": function} if function else {}
        pipeline = Pipeline(layers=layers, options=options, config={"pipeline": {"activation_checkpoint_interval": 2}})
        engine = pipeline.train(pipeline.engine(mode, 2))
        assert len(calls) == 2 * 9 * (1 + engine.stage_id)
        pipeline.compare(engine)

    on_ranks(rank)


def test_seeded_dropout_does_not_depend_on_stages_or_recomputation():
    def rank():
        pipeline = Pipeline(
            layers=lambda: [linear(), nn.Dropout(), linear(), nn.Dropout()], item=lambda t: pair(t._replace(rank=0))
        )
        again = pipeline.but(options={"activation_checkpoint_interval": 2})
        assert_same(pipeline.train(pipeline.engine("0", 1)).losses, again.train(again.engine("0", 2)).losses, atol=1e-6)

    run_ranks(rank)


@each_mode(ZERO)
def test_experts_in_one_stage(mode, tmp_path):
    def layers(make):
        return [linear(), linear(), Net(lambda net, x: x + net.moe(x)[0], moe=make()), linear()]

    def rank():
        pipeline = Pipeline(layers=lambda: layers(PlainMoE))
        plain, real = pipeline.plain(2), pipeline.but(layers=lambda: layers(lambda: real_moe(2)))
        engine = real.engine(mode, 2)
        engine.module.load_state_dict(own_share(plain.module.state_dict(), engine.module))
        real.train(engine).save_checkpoint(tmp_path)
        whole = pipeline.but(layers=lambda: layers(lambda: real_moe(1))).engine(mode, 1)
        whole.load_checkpoint(tmp_path)
        assert_same(whole.module.state_dict(), plain.train().module.state_dict(), atol=1e-6)
        assert_same(engine.get_global_grad_norm(), plain.norms[-1], rtol=1e-5)

    on_ranks(rank, world=4)


def test_muon_takes_both_copies_of_a_tie_alike_and_a_stage_with_no_parameters():
    def rank():
        layers = lambda: [
            TiedLayerSpec("embed", nn.Embedding, WIDTH, WIDTH),
            linear(),
            TiedLayerSpec("embed", nn.Linear, WIDTH, WIDTH),
            torch.tanh,
        ]
        item = lambda turn: (turn._replace(rank=0).x.argmax(1), turn._replace(rank=0).x)
        pipeline = Pipeline(
            layers=layers, item=item, optimizer=None, config={"optimizer": {"type": "Muon", "params": {"lr": 0.02}}}
        )
        assert_same(*(pipeline.train(pipeline.engine("1", stages)).losses for stages in (1, 4)), atol=1e-5)

    run_ranks(rank, world=4)


def test_evaluation():
    def rank():
        pipeline = Pipeline()
        engine, plain = pipeline.engine("1", 2), pipeline.plain(2).module
        items = [[pair(Turn(0, micro, rank)) for micro in range(3)] for rank in range(2)]
        mine, last = items[engine.get_data_parallel_rank()], engine.is_last_stage()
        losses = torch.stack([loss_fn(plain(x), y) for each in items for x, y in each]).view(2, 3).detach()
        engine.set_dataiterator(pipeline.batches(engine, range(3)))
        assert_same(engine.eval_batch(iter(mine)), losses.mean(), atol=1e-6)
        loss, logits = engine.eval_batch(iter(mine), return_logits=True, bcast_loss=False, num_micro_batches=2)
        assert_same([loss, logits], [losses[:, :2].mean(), plain(mine[1][0])] if last else [None, None], atol=1e-6)
        each = engine.eval_batch(iter(mine), reduce_output=None)
        assert_same(torch.stack(each), losses[engine.get_data_parallel_rank()], atol=1e-6)
        outputs = engine.eval_batch(((x,) for x, _ in mine), compute_loss=False, reduce_output=None)
        assert_same(outputs, [plain(x) for x, _ in mine] if last else None, atol=1e-6)
        engine.losses = {step: engine.train_batch().item() for step in range(3)}
        pipeline.compare(engine)
        assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (3, 9, 72)

    run_ranks(rank, world=4)


@each_mode(ZERO)
def test_data_that_runs_out_stops_every_stage_and_loses_only_that_batch(mode):
    def rank():
        pipeline = Pipeline(layers=tied)
        engine = pipeline.engine(mode, 3)
        for count in range(3):
            with pytest.raises(StopIteration, match=f"after {count} of a batch's 3"):
                engine.train_batch(iter([pair(Turn(9, 0, 0))] * count))
        with pytest.raises(StopIteration):
            engine.eval_batch(iter([pair(Turn(9, 0, 0))]))
        pipeline.compare(pipeline.train(engine))

    on_ranks(rank, world=3)


@each_mode(ZERO)
def test_data_that_runs_out_in_one_replica_stops_all(mode):
    def rank():
        engine = (pipeline := Pipeline()).engine(mode, 2)
        with pytest.raises(StopIteration, match="after 2 of"):
            engine.train_batch(iter([pair(Turn(9, 0, 0))] * (2 + engine.get_data_parallel_rank())))
        pipeline.compare(pipeline.train(engine))

    on_ranks(rank, world=4)


def test_training_data_batch_fn_a_new_batch_size_and_additional_losses():
    class Reporting(PipelineModule):
        def get_additional_losses(self):
            return {"first label": seen[-1]}

    def loss(output, labels):
        seen.append(labels[0, 0])
        return loss_fn(output, labels)

    def rank():
        dataset = [{"x": noise(WIDTH).cpu(), "y": torch.full((WIDTH,), float(index))} for index in range(8)]
        module = Reporting(blocks(), 2, loss_fn=loss)
        engine = Pipeline(gas=1).engine("0", module=module, training_data=dataset)
        engine.set_batch_fn(lambda item: (item["x"], item["y"]))
        engine.train_batch()
        engine.set_train_batch_size(12)
        engine.reset_activation_shape()
        engine.train_batch()
        assert seen == ([0, 4, 0, 4] if engine.is_last_stage() else [])
        assert_same(engine.get_additional_losses()["first label"].item(), 8 / 3, rtol=1e-6)

    seen = []
    run_ranks(rank)


def test_a_stage_builds_its_own_layers_and_one_of_each_kind_to_count():
    class Noted(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)
            built.append(width)

    def rank():
        widths = [9, 2, 2, 2]
        layers = [LayerSpec(Noted, width) for width in widths] + [linear(), torch.tanh]
        for method, cut, counted in ("parameters", 1, [9, 2]), ("uniform", 3, []), ("type:^noted", 2, []):
            built.clear()
            module = PipelineModule(layers, 2, partition_method=method)
            assert module.partitions() == [0, cut, 6] and module.stage_owner(cut) == 1
            assert built == counted + (widths[cut:] if dist.get_rank() else widths[:cut])

    built = []
    run_ranks(rank)


def test_seeding_layers_leaves_a_shuffling_loader_in_step():
    def rank():
        rows = torch.arange(8.0)[:, None]
        pipeline = Pipeline(
            layers=lambda: [nn.Identity()] * 2, loss=lambda output, labels: (output - labels).abs().sum()
        )
        engine = pipeline.engine("0", 2)
        loader = deepspeed.utils.RepeatingLoader(
            torch.utils.data.DataLoader(list(zip(rows, rows, strict=True)), 2, True)
        )
        assert engine.eval_batch(loader, num_micro_batches=12) == 0

    run_ranks(rank)


def test_layers_that_change_a_dict_or_reuse_their_output():
    def update(net, values):
        values["hidden"] = net.layer(values["hidden"]).tanh()
        return values

    def layers():
        count = torch.zeros((), device=device())
        middle = [Net(update, layer=linear()) for _ in range(4)]
        start = lambda x: {"hidden": x, "count": count.add_(1)}
        return [start, dict.copy, dict.copy, *middle, dict.copy, lambda values: values["hidden"] + values["count"] / 9]

    check(Pipeline(layers=layers, options={"activation_checkpoint_interval": 1}), "1", 3, 3)


def test_mistakes_are_named():
    def rank():
        pipeline = Pipeline()
        engine, alone = pipeline.engine("0", 2), pipeline.engine("0", 1)
        x, uneven = noise(4, WIDTH), lambda params: torch.optim.SGD(params, lr=dist.get_rank())
        mistakes = {
            "num_stages or a topology": lambda: PipelineModule(blocks()),
            "does not divide the 2": lambda: PipelineModule(blocks(), 3),
            "layer 0 must be": lambda: PipelineModule([nn.Tanh], 2),
            "matches none of": lambda: pipeline.module(2, partition_method="type:conv"),
            "partition_method is 'best'": lambda: pipeline.module(2, partition_method="best"),
            "must give the same layers": lambda: PipelineModule([torch.tanh] * (2 + dist.get_rank()), 2),
            "tied_weight_attr": lambda: PipelineModule([TiedLayerSpec("t", nn.Tanh), TiedLayerSpec("t", nn.ReLU)], 2),
            "differ in shape": lambda: PipelineModule([TiedLayerSpec("t", nn.Linear, 2, n) for n in (2, 3)], 2),
            "works with stages 0, 1 and 2": lambda: pipeline.engine("3", 2),
            "pipeline.stages is 1": lambda: pipeline.but(config={"pipeline": {"stages": 1}}).engine("0", 2),
            "not a PipelineModule": lambda: pipeline.but(config={"pipeline": {"stages": 2}}).engine(
                "0", module=Chain(blocks())
            ),
            "would drift apart": lambda: pipeline.train(pipeline.but(layers=tied, optimizer=uneven).engine("1", 2)),
            "call train_batch": lambda: engine(x),
            r"pass iter\(loader\)": lambda: engine.train_batch([(x, x)]),
            "there is no data": alone.train_batch,
            r"must be \(inputs, labels\)": lambda: alone.train_batch(iter([{"x": x}])),
            "switched off": torch.no_grad()(engine.train_batch),
        }
        for message, mistake in mistakes.items():
            with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
                mistake()
        with pytest.raises(PipelineError, match="loss must be one number"):
            pipeline.but(loss=None).engine("0", 1).train_batch(iter([(x, x)] * 3))
        pipeline.compare(pipeline.train(engine))

    run_ranks(rank)
