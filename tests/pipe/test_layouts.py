"""Pipelines with tensor parallelism, and their checkpoints in other layouts.

fixtures/version1-stages must open in every release. `save_fixture` made it on two ranks; never save it again.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import WIDTH, Net, assert_same, linear, noise
from pipe.kit import Pipeline, pair, tied
from ranks import run_ranks
from torch import nn

from deepspeed._comm.splits import fan_out, summed
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.checkpoint.errors import CheckpointError
from deepspeed.module_inject.layers import GatherReplacedLayerParams
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology, ProcessTopology
from deepspeed.runtime.utils import PartitionedTensor
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

FIXTURE = Path(__file__).parents[1] / "checkpoint/fixtures/version1-stages"


def mlp():
    forward = lambda net, x: x + net.down_proj(net.up_proj(x).tanh())
    return Net(forward, up_proj=nn.Linear(WIDTH, 8), down_proj=nn.Linear(8, WIDTH, bias=False))


def layers():
    first, *_, last = tied()
    return [first, mlp(), nn.LayerNorm(WIDTH), mlp(), linear(), last]


def two_groups(net):
    params = list(net.parameters())
    return [{"params": [p for p in params if p.dim() > 1]}, {"params": [p for p in params if p.dim() == 1], "lr": 0.03}]


RESUMING = Pipeline(
    layers=layers,
    item=lambda turn: pair(turn._replace(rank=0)),  # One oracle for any number of ranks.
    optimizer=lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3),
    trained=two_groups,
)


def engine_at(mode, stages, slices=1, pipeline=RESUMING, **arguments):
    topology = PipeModelDataParallelTopology(stages, slices, dist.get_world_size() // stages // slices)
    pipeline = pipeline.but(config={**pipeline.config, "tensor_parallel": {"autotp_size": slices}})
    return pipeline.engine(mode, module=pipeline.module(topology=topology), **arguments)


def compare(pipeline, engine, plain=None):
    with GatherReplacedLayerParams(engine.module.parameters(), engine.module):
        pipeline.compare(engine, plain)


def split_by_hand(module):
    """As Megatron's layers do it."""
    group = module.mpu().get_slice_parallel_group()
    for net in (each for each in module.children() if isinstance(each, Net)):
        for param, dim in (net.up_proj.weight, 0), (net.up_proj.bias, 0), (net.down_proj.weight, 1):
            param.data, param.tensor_model_parallel = param.data.chunk(2, dim)[group.rank()].clone(), True
        net.function = lambda net, x: x + summed(net.down_proj(net.up_proj(fan_out(x, group)).tanh()), group)
    return module


def test_pipeline_tensor_and_data_parallelism_together(tmp_path):
    def rank():
        pipeline = Pipeline(layers=layers)
        compare(pipeline, pipeline.train(engine_at("2", 2, 2, pipeline)), plain := pipeline.plain(2).train())
        topology = ProcessTopology(["model", "data", "pipe"], [2, 2, 2])
        first, second = (pipeline.engine("1", module=split_by_hand(pipeline.module(topology=topology))) for _ in "12")
        pipeline.train(first, [0]).save_checkpoint(tmp_path)
        second.load_checkpoint(tmp_path)
        assert_same(pipeline.train(second, [1, 2]).losses[2], sum(plain.losses[2]) / 6, rtol=1e-5)
        assert_same(second.get_global_grad_norm(), plain.norms[-1], rtol=1e-5)
        with pytest.raises(CheckpointError, match="saved at model-parallel size 2"):
            pipeline.engine("1", 2).load_checkpoint(tmp_path)

    run_ranks(rank, world=8)


def test_a_run_goes_on_through_any_layouts(tmp_path):
    layouts = [(4, "1", 2), (3, "2", 3), (1, "0", 1), (4, "0", 2, 2), (2, "1", 1, 2), (4, "2", 4), (4, "1", 4)]

    def leg(step, *layout):
        engine = engine_at(*layout)
        _, client = engine.load_checkpoint(tmp_path)
        assert not step or client["stage"] == (engine.stage_id if step in (4, 6) else 0)
        RESUMING.train(engine, [step]).save_checkpoint(tmp_path, client_state={"stage": engine.stage_id})
        engine.save_16bit_model(tmp_path, "whole.bin")
        compare(RESUMING, engine, plain := RESUMING.plain(1).train(range(step + 1)))
        assert_same(torch.load(tmp_path / "whole.bin"), plain.module.state_dict(), atol=1e-6)
        assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path), plain.module.state_dict(), atol=1e-6)

    for step, (world, *layout) in enumerate(layouts):
        run_ranks(leg, step, *layout, world=world)
    ds_checkpoint(["verify", str(tmp_path)])


def test_stages_with_different_optimizer_groups_resume_their_own(tmp_path):
    def groups(net):
        return [{"params": [param], "lr": 0.01 * (1 + param.numel() % 5)} for param in net.parameters()]

    def rank():
        pipeline = RESUMING.but(trained=groups)
        schedule = lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        first, second = (
            engine_at("1", 2, 1, pipeline.but(layers=lambda: layers()[:-1]), lr_scheduler=schedule) for _ in "12"
        )
        pipeline.train(first, [0, 1]).save_checkpoint(tmp_path)
        second.load_checkpoint(tmp_path)
        assert pipeline.train(second, [2, 3]).losses == pipeline.train(first, [2, 3]).losses
        whole = engine_at("1", 1, 1, pipeline.but(layers=lambda: layers()[:-1]), lr_scheduler=schedule)
        with pytest.raises(CheckpointError, match="load_lr_scheduler_states=False"):
            whole.load_checkpoint(tmp_path)
        with pytest.raises(CheckpointError, match=r"Unexpected keys: 4\.weight, 4\.bias\."):
            engine_at("1", 2, 1, pipeline.but(layers=lambda: layers()[:4])).load_checkpoint(tmp_path)

    run_ranks(rank)


def test_a_schedule_follows_its_layers_to_other_stages(tmp_path):
    def groups(net):
        rates = {name: 0.001 if name < "2" else 0.1 for name, _ in net.named_parameters()}
        return [
            {"params": [net.get_parameter(n) for n in rates if rates[n] == lr], "lr": lr}
            for lr in sorted(set(rates.values()))
        ]

    def rank():
        pipeline = RESUMING.but(layers=lambda: [linear() for _ in range(4)], trained=groups)
        schedule = lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        first, second = (engine_at("1", stages, 1, pipeline, lr_scheduler=schedule) for stages in (2, 4))
        pipeline.train(first, [0]).save_checkpoint(tmp_path)
        second.load_checkpoint(tmp_path)
        assert pipeline.train(second, [1]).get_lr() == pipeline.train(first, [1]).get_lr()

    run_ranks(rank, world=4)


def test_seeded_dropout_goes_on_after_a_resume(tmp_path):
    def rank():
        pipeline = RESUMING.but(layers=lambda: [linear(), nn.Dropout(), linear(), nn.Dropout()])
        first, second = (engine_at("1", stages, 1, pipeline) for stages in (2, 1))
        pipeline.train(first, [0]).save_checkpoint(tmp_path)
        second.load_checkpoint(tmp_path)
        assert_same(pipeline.train(second, [1, 2]).losses, pipeline.train(first, [1, 2]).losses, atol=1e-6)

    run_ranks(rank)


def save_fixture():
    RESUMING.train(engine_at("1", 2), range(2)).save_checkpoint(FIXTURE)


@pytest.mark.parametrize("stages", [1, 3])
def test_the_saved_fixture_resumes(stages):
    def rank():
        engine = engine_at("2", stages)
        engine.load_checkpoint(FIXTURE)
        RESUMING.compare(RESUMING.train(engine, [2]), RESUMING.plain(1).train(range(3)))

    run_ranks(rank, world=stages)


def test_the_grid_and_partitioned_tensors():
    def rank():
        grid, me = PipelineParallelGrid(PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)), dist.get_rank()
        assert (grid.get_stage_id(), grid.get_slice_parallel_rank()) == divmod(me, 2)
        assert (grid.get_model_parallel_rank(), grid.get_model_parallel_world_size()) == (me, 4)
        assert (grid.stage_to_global(1), grid.stage_to_global(0, model=1)) == (2 + me % 2, 1)
        assert PipelineParallelGrid().topology().dims == [2, 2]
        whole, group = noise(3, 5), grid.get_slice_parallel_group()
        part = PartitionedTensor(whole, group)
        assert part.local_size() == (8 - me % 2,)
        assert_same(PartitionedTensor.from_meta(part.to_meta(), part.data(), group).full(), whole)

    run_ranks(rank, world=4)
