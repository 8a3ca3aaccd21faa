"""Schedules: what one stage does in a batch, as lists of instructions.

NCCL may run a rank's sends and receives strictly in order, and hold a send until its receive has begun. So the two ends
of a link name its messages in the same order, and no schedule here needs any of them to run ahead.
"""

import abc
from collections.abc import Iterator
from typing import Any


class PipeInstruction:
    """One thing that a stage does in a schedule.

    Args:
        **kwargs: They become its attributes.
    """

    name: str
    kwargs: dict[str, Any]

    def __init__(self, **kwargs: Any) -> None:
        vars(self).update(kwargs, name=type(self).__name__, kwargs=kwargs)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.kwargs.items())})"


class BufferOpInstruction(PipeInstruction):
    """Works on the micro-batch that one of the stage's buffers holds.

    Args:
        buffer_id: The number of that buffer.
        **kwargs: They become further attributes.
    """

    def __init__(self, buffer_id: int, **kwargs: Any) -> None:
        super().__init__(buffer_id=buffer_id, **kwargs)


class RecvActivation(BufferOpInstruction):
    """Receive the inputs from the previous stage."""


class LoadMicroBatch(BufferOpInstruction):
    """Take a micro-batch from the data: the first stage its inputs, and the last its labels."""


class ForwardPass(BufferOpInstruction):
    """Run the layers, and on the last stage the loss."""


class SendActivation(BufferOpInstruction):
    """Start sending the outputs to the next stage."""


class RecvGrad(BufferOpInstruction):
    """Start receiving the outputs' gradients from the next stage."""


class BackwardPass(BufferOpInstruction):
    """Wait for the outputs' gradients, and add the parameters'."""


class SendGrad(BufferOpInstruction):
    """Start sending the inputs' gradients to the previous stage."""


class ReduceTiedGrads(PipeInstruction):
    """Sum the gradients of tied parameters over the stages that have them."""


class ReduceGrads(PipeInstruction):
    """Finish averaging the gradients over the stage's data-parallel ranks."""


class OptimizerStep(PipeInstruction):
    """Clip, update, and clear the gradients."""


Step = list[PipeInstruction]


class PipeSchedule(abc.ABC):
    """The order in which one stage works on a batch.

    A subclass gives `steps`. Iterating over a schedule goes through them once.

    Args:
        micro_batches: The number of micro-batches in a batch.
        stages: The number of stages.
        stage_id: This stage's place among them.
    """

    def __init__(self, micro_batches: int, stages: int, stage_id: int) -> None:
        self.micro_batches = micro_batches
        self.stages = stages
        self.stage_id = stage_id
        self.prev_stage = stage_id - 1
        self.next_stage = stage_id + 1

    @abc.abstractmethod
    def steps(self) -> Iterator[Step]:
        """Yield a list of instructions for each step."""

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps())

    def num_pipe_buffers(self) -> int:
        """How many micro-batches the stage may hold at once."""
        return self.micro_batches

    stage = property(lambda self: self.stage_id, doc="This stage's place among the stages.")
    num_stages = property(lambda self: self.stages, doc="The number of stages.")
    num_micro_batches = property(lambda self: self.micro_batches, doc="The number of micro-batches in a batch.")
    is_first_stage = property(lambda self: self.stage_id == 0, doc="Whether this stage is the first.")
    is_last_stage = property(lambda self: self.stage_id == self.stages - 1, doc="Whether this stage is the last.")

    def _valid_micro_batch(self, micro_batch_id: int) -> bool:
        return micro_batch_id in range(self.micro_batches)

    def _valid_stage(self, stage_id: int) -> bool:
        return stage_id in range(self.stages)

    def _buffer_idx(self, micro_batch_id: int) -> int:
        return micro_batch_id % self.num_pipe_buffers()

    def _on(self, micro_batch_id: int, *kinds: type[BufferOpInstruction]) -> Step:
        """Those of the instructions that apply to this stage, if there is such a micro-batch."""
        first = self.is_first_stage
        last = self.is_last_stage
        idle = {RecvActivation: first, SendGrad: first, SendActivation: last, RecvGrad: last}
        idle[LoadMicroBatch] = not (first or last)
        wanted = [kind for kind in kinds if self._valid_micro_batch(micro_batch_id) and not idle.get(kind)]
        return [kind(self._buffer_idx(micro_batch_id)) for kind in wanted]


class InferenceSchedule(PipeSchedule):
    """Forward passes only, one micro-batch after another."""

    def steps(self) -> Iterator[Step]:
        for micro_batch in range(self.micro_batches):
            yield self._on(micro_batch, RecvActivation, LoadMicroBatch, ForwardPass, SendActivation)

    def num_pipe_buffers(self) -> int:
        return 2


class TrainSchedule(PipeSchedule):
    """One forward, one backward (1F1B). A stage runs ahead by one forward for each stage after it:

    stage 0   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
    stage 1      F0 F1 .. B0 F2 B1 F3 B2 .. B3
    stage 2         F0 B0 F1 B1 F2 B2 F3 B3
    """

    def steps(self) -> Iterator[Step]:
        lead = min(self.stages - 1 - self.stage_id, self.micro_batches)
        for ahead in range(self.micro_batches + lead):
            behind = ahead - lead
            yield [
                *self._on(ahead, RecvActivation),
                *self._on(behind, RecvGrad),  # It arrives during the forward.
                *self._on(ahead, LoadMicroBatch, ForwardPass, SendActivation),
                *self._on(behind, BackwardPass, SendGrad),
            ]
        yield [ReduceTiedGrads(), ReduceGrads(), OptimizerStep()]

    def num_pipe_buffers(self) -> int:
        return max(min(self.stages - self.stage_id, self.micro_batches), 2)


class DataParallelSchedule(PipeSchedule):
    """For a pipeline of one stage."""

    def steps(self) -> Iterator[Step]:
        for micro_batch in range(self.micro_batches):
            yield self._on(micro_batch, LoadMicroBatch, ForwardPass, BackwardPass)
        yield [ReduceGrads(), OptimizerStep()]

    def num_pipe_buffers(self) -> int:
        return 1
