"""Schedules, partitions and topologies: all that needs no process."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepspeed.runtime.pipe import schedule as s
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology, ProcessTopology
from deepspeed.runtime.utils import partition_balanced, partition_uniform

PARTNERS = {s.SendActivation: (1, s.RecvActivation), s.SendGrad: (-1, s.RecvGrad)}
sizes = given(st.integers(1, 9), st.integers(1, 20))


def programs(kind, stages, micro_batches):
    return [[each for step in kind(micro_batches, stages, stage) for each in step] for stage in range(stages)]


def finishes(lists):
    """The strictest order that NCCL may keep: a rank does one thing at a time, and a send waits for its receive."""
    queues, moved = [[type(each) for each in reversed(program)] for program in lists], True
    while moved:
        moved = False
        for stage, queue in enumerate(queues):
            if queue and queue[-1] in PARTNERS:
                direction, receive = PARTNERS[queue[-1]]
                if queues[stage + direction][-1:] == [receive]:
                    moved = queue.pop(), queues[stage + direction].pop()
            elif queue and queue[-1] in (s.ReduceTiedGrads, s.OptimizerStep):  # Collective over the stages.
                if all(other[-1:] == queue[-1:] for other in queues):
                    moved = [other.pop() for other in queues]
            elif queue and queue[-1] not in (s.RecvActivation, s.RecvGrad):
                moved = queue.pop()
    return not any(queues)


@sizes
def test_no_schedule_can_deadlock(stages, micro_batches):
    assert finishes(programs(s.TrainSchedule, stages, micro_batches))
    assert finishes(programs(s.InferenceSchedule, stages, micro_batches))


def test_the_model_of_nccl_finds_a_deadlock():
    first, last = programs(s.TrainSchedule, 2, 4)
    at = next(index for index, each in enumerate(first) if type(each) is s.RecvGrad)
    first.insert(at + 3, first.pop(at))  # Send, then receive: as both ends now do.
    assert type(first[at + 2]) is s.SendActivation and not finishes([first, last])


@sizes
def test_each_micro_batch_has_its_buffer_to_itself_and_few_are_alive(stages, micro_batches):
    life = [s.RecvActivation, s.LoadMicroBatch, s.ForwardPass, s.SendActivation, s.RecvGrad, s.BackwardPass, s.SendGrad]
    for stage, program in enumerate(programs(s.TrainSchedule, stages, micro_batches)):
        first, last = stage == 0, stage == stages - 1
        happens = [not first, first or last, True, not last, not last, True, not first]
        buffers = s.TrainSchedule(micro_batches, stages, stage).num_pipe_buffers()
        for buffer in range(buffers):
            found = [type(each) for each in program[:-3] if each.buffer_id == buffer]
            assert found == list(itertools.compress(life, happens)) * len(range(buffer, micro_batches, buffers))
        alive = itertools.accumulate({s.ForwardPass: 1, s.BackwardPass: -1}.get(type(each), 0) for each in program)
        assert max(alive) == min(stages - stage, micro_batches)


@sizes
def test_the_bubble_is_the_least_that_1f1b_allows(stages, micro_batches):
    costs, done = {s.ForwardPass: 1, s.BackwardPass: 2}, {}
    passes = [
        [type(each) for each in p if type(each) in costs] for p in programs(s.TrainSchedule, stages, micro_batches)
    ]
    clocks, positions = [0] * stages, [0] * stages
    while min(positions) < 2 * micro_batches:
        for stage, at in enumerate(positions):
            for kind in passes[stage][at : at + 1]:
                number, source = passes[stage][:at].count(kind), stage + (-1 if kind is s.ForwardPass else 1)
                if (ready := done.get((kind, number, source), None if source in range(stages) else 0)) is not None:
                    clocks[stage] = done[kind, number, stage] = max(clocks[stage], ready) + costs[kind]
                    positions[stage] += 1
    assert max(clocks) == 3 * (micro_batches + stages - 1)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any), st.integers(1, 5))
def test_no_cut_has_a_lighter_heaviest_stage(weights, stages):
    def heaviest(bounds):
        return max(sum(weights[start:stop]) for start, stop in itertools.pairwise(bounds))

    bounds = partition_balanced(weights, stages)
    cuts = itertools.combinations_with_replacement(range(len(weights) + 1), stages - 1)
    assert heaviest(bounds) == min(heaviest([0, *cut, len(weights)]) for cut in cuts)
    assert (len(bounds), bounds[0], bounds[-1], sorted(bounds)) == (stages + 1, 0, len(weights), bounds)
    assert len(set(bounds)) == 1 + min(stages, len(weights))


def test_partitions():
    assert partition_uniform(10, 4) == [0, 3, 6, 8, 10] and partition_uniform(2, 3) == [0, 1, 2, 2]
    assert partition_balanced([0, 1, 0, 1, 0, 1, 0, 1, 0], 2) == [0, 5, 9]
    assert partition_balanced([9, 1, 1, 1, 1], 3) == [0, 1, 3, 5]


def test_topology():
    grid = PipeModelDataParallelTopology(num_pp=2, num_mp=3, num_dp=2)
    assert (grid.world_size(), grid.get_dim("model"), grid.get_dim("other")) == (12, 3, 0)
    assert (
        grid.get_rank(pipe=1, data=0, model=2) == 8 and grid.get_coord(8) == (1, 0, 2) and grid.get_coord(8).pipe == 1
    )
    assert grid.get_axis_comm_lists("data") == [[0, 3], [1, 4], [2, 5], [6, 9], [7, 10], [8, 11]]
    assert grid.filter_match(pipe=0, model=1) == [1, 4] and grid.get_axis_list("pipe", 1) == list(range(6, 12))
    assert grid.get_rank_repr(8) == "model_02" and grid.get_rank_repr(8, ["data"]) == "pipe_01-model_02"
    for wrong in (lambda: grid.get_rank(pipe=0), lambda: grid.get_coord(12), lambda: ProcessTopology(["a"], [0])):
        with pytest.raises(ValueError):
            wrong()
