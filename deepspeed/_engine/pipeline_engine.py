"""The engine of a `PipelineModule`. It runs a whole batch at a time, by carrying out a schedule."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from deepspeed._comm import collectives as comm
from deepspeed._comm.experts import expert_parameters
from deepspeed._comm.host import exchange_objects, host_group
from deepspeed._config.training import DeepSpeedConfigError, parse_config
from deepspeed._parallel.pipeline import schedule
from deepspeed._parallel.pipeline.failures import Failures, describe, give_up
from deepspeed._parallel.pipeline.module import PipelineError, PipelineModule
from deepspeed._parallel.pipeline.p2p import Arrival, Links
from deepspeed._parallel.pipeline.topology import PipelineParallelGrid
from deepspeed._sharding import record_of
from deepspeed._utils.logging import warn_once
from deepspeed._utils.signals import signals_held_back
from deepspeed._utils.turns import in_turn

from .dataloader import RepeatingLoader
from .engine import DeepSpeedEngine


class _Missing(enum.Enum):
    """Goes down the pipeline in place of a micro-batch, so that later stages know why they get none."""

    DATA = 0  # It has run out.
    RESULT = 1  # A stage has failed. The last stage still takes its labels, so that they stay in step with the inputs.


@dataclass
class _Buffer:
    """One micro-batch on its way through this stage."""

    arrival: Arrival = field(default_factory=lambda: Arrival(None))
    labels: Any = None
    output: Any = None  # On the last stage, the loss.
    sent: list[Tensor] = field(default_factory=list)  # The outputs whose gradients will come back.
    gradients: Callable[[], dict[Tensor, Tensor]] = dict


@dataclass
class _Batch:
    size: int
    buffers: list[_Buffer]
    failures: Failures
    compute_loss: bool = True
    forwards: int = 0  # Of micro-batches that had data.
    backwards: int = 0
    position: int = 0  # Of the running instruction in the schedule.
    ended: bool = False  # All ranks have agreed that its passes are over.
    updates: bool = False  # All ranks have begun its update.
    results: list[Any] = field(default_factory=list)  # These three are the last stage's.
    additional: list[Any] = field(default_factory=list)
    logits: Any = None


class PipelineEngine(DeepSpeedEngine):
    """Trains a `PipelineModule` a whole batch at a time, with `train_batch`. `deepspeed.initialize` makes it.

    Args:
        has_bool_tensors: A hint without effect: any dtype may travel.
        model, config, args, model_parameters, training_data, **others: Those of `DeepSpeedEngine`.
        mpu: It can only be the model's own.
    """

    module: PipelineModule
    grid: PipelineParallelGrid
    _batch: _Batch
    _failure = ""

    def __init__(
        self,
        has_bool_tensors: bool = False,
        *,
        model: PipelineModule,
        config: Any,
        args: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        mpu: Any = None,
        **others: Any,
    ) -> None:
        parsed = parse_config(config)
        if parsed.zero_config.stage == 3:
            raise DeepSpeedConfigError("zero_optimization.stage is 3, but a pipeline works with stages 0, 1 and 2")
        if parsed.hybrid_engine.enabled:
            raise DeepSpeedConfigError("hybrid_engine.enabled is true, but a pipeline cannot generate")
        if mpu is not None and mpu is not model.mpu():
            raise ValueError("a PipelineModule is its own `mpu`: give it a topology, and pass none to initialize()")
        if parsed.pipeline.seed_layers and not model.seed_layers:
            warn_once("pipeline.seed_layers has no effect; give PipelineModule the argument seed_layers=True")
        if parsed.pipeline.activation_checkpoint_interval:
            model.set_checkpoint_interval(parsed.pipeline.activation_checkpoint_interval)
        model.ties.equalize()
        # A stage with nothing to train needs an optimizer all the same, to take part in the step.
        trained = list(model.parameters() if model_parameters is None else model_parameters) or [{"params": []}]
        super().__init__(args, model, model_parameters=trained, mpu=model.mpu(), config=config, **others)
        self.grid = model.mpu()
        self.stage_id = model.stage_id
        self.num_stages = model.num_stages
        self.prev_stage = self.stage_id - 1
        self.next_stage = self.stage_id + 1
        self.is_pipe_parallel = self.num_stages > 1
        self.is_data_parallel = self.dp_world_size > 1
        self.is_model_parallel = self.grid.model_parallel_size > 1
        self._links = Links(self.grid.pipe, self.device)
        groups = (self.grid.pipe, self.grid.data, self.grid.get_slice_parallel_group(), None)
        self._hosts = [host_group(group) for group in groups]  # Another rank may wait for this one on any of them.
        self._partners = self._find_partners()
        self.batch_fn: Callable[[Any], Any] | None = None
        self.data_iterator: Iterator[Any] | None = None
        self.agg_train_loss: Any = None
        self.agg_loss: Any = None  # The same.
        self.total_loss: Any = None  # On the last stage, the sum of this rank's losses in the last batch.
        self.agg_additional_losses: dict[str, Tensor] | None = None
        if training_data is not None:  # In order, as upstream's is.
            self.set_dataloader(RepeatingLoader(self.deepspeed_io(training_data, route="eval")))

    def _find_partners(self) -> list[int]:
        """Collective. The ranks whose layers may wait for this one's, or for those that this one's output reaches."""
        world = host_group()
        stages, replicas, experts = zip(
            *world.exchange((self.stage_id, self.get_data_parallel_rank(), bool(expert_parameters(self.module)))),
            strict=True,
        )
        alike = [rank for rank in world.ranks if stages[rank] == self.stage_id]
        return alike if any(experts) else [rank for rank in alike if replicas[rank] == replicas[world.rank]]

    # Batches. Both are collective.

    @in_turn
    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Collective. One update, from `gradient_accumulation_steps` items of `(inputs, labels)`.

        If any rank fails, all raise and the batch is dropped. Stop signals are handled once the batch has ended.

        Args:
            data_iter: Gives the items, on the first and the last stage. It stays for later calls that pass none.

        Returns:
            The mean loss, on every rank.
        """
        self._trainer("train_batch")
        if not torch.is_grad_enabled():
            raise PipelineError("train_batch() was called with gradients switched off; use eval_batch()")
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        self.module.train()
        self.module.micro_offset = self.micro_steps  # So that `seed_layers` draws the same after a resume.
        self._exec_schedule(schedule.TrainSchedule(self.micro_batches, self.num_stages, self.stage_id))
        return self.agg_train_loss

    @in_turn
    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Collective. Run forward passes alone.

        Args:
            data_iter: Gives the items of `(inputs, labels)`, on the first and the last stage.
            return_logits: Return a pair, whose second is the last stage's output for the last micro-batch.
            compute_loss: Give losses. Otherwise the last stage gets its outputs, and the others None.
            reduce_output: "avg" for the mean over the micro-batches and ranks, or None for a list of this rank's.
            bcast_loss: Give the losses to every stage, and not to the last alone.
            num_micro_batches: By default `gradient_accumulation_steps`.
        """
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        if count < 1:
            raise ValueError(f"num_micro_batches is {count}, but must be 1 or more")
        if reduce_output is not None and reduce_output.lower() != "avg":
            raise ValueError(f'reduce_output is {reduce_output!r}, but must be "avg" or None')
        self.module.eval()
        training = self.data_iterator
        self.data_iterator = self._checked(data_iter)
        try:
            with torch.no_grad():
                plan = schedule.InferenceSchedule(count, self.num_stages, self.stage_id)
                batch = self._exec_schedule(plan, compute_loss)
        finally:
            self.data_iterator = training
        result = batch.results or None
        if reduce_output:
            with batch.failures.kept("the means", lambda: host_group(self.grid.data).ranks):
                result = self._mean(batch.results)
            batch.failures.agree()
        if compute_loss and (bcast_loss or self.monitor.enabled):
            losses = self._from_last_stage(result)
            result = losses if bcast_loss else result
            if self.monitor.enabled and self.global_rank == 0 and isinstance(losses, Tensor):
                self.monitor.write_events([("Train/Samples/eval_loss", losses.mean().item(), self.global_samples)])
        return (result, batch.logits) if return_logits else result

    def _exec_schedule(self, plan: schedule.PipeSchedule, compute_loss: bool = True) -> _Batch:
        if self._failure:
            raise PipelineError(
                "an earlier batch has left the stages out of step, so start the job again from a checkpoint. It ended "
                f"in {self._failure}"
            )
        buffers = [_Buffer() for _ in range(plan.num_pipe_buffers())]
        batch = self._batch = _Batch(plan.micro_batches, buffers, Failures(self.stage_id), compute_loss)
        # A handler that raised between a send and its receive would leave the stages out of step for good.
        with signals_held_back():
            try:
                with self.module.ties.collecting(self._config.data_types.grad_accum_dtype):
                    for instruction in (each for step in plan for each in step):
                        if type(instruction) not in self._INSTRUCTION_MAP:
                            raise PipelineError(f"the schedule has {instruction!r}, which this engine cannot carry out")
                        batch.position += 1
                        self._INSTRUCTION_MAP[type(instruction)](self, **instruction.kwargs)
                    self._end_passes()
            except BaseException as error:
                self._drop(batch, error)
                raise
            finally:
                del self._batch
                self.set_gradient_accumulation_boundary(None)
        return batch

    def _drop(self, batch: _Batch, error: BaseException) -> None:
        """Leave a clean state after a batch that all ranks have given up together, or else end the pipeline."""
        if self.world_size > 1 and not batch.failures.agreed:
            self._failure = describe(error)
            give_up(self._hosts, error)
            return
        self._links.finish_sends()
        if batch.updates and self._updater is not None:
            # Some stages may have made the update that others have not.
            outcomes = set(host_group().exchange((self._updater.is_torn, self.global_steps)))
            self._updater.is_torn |= len(outcomes) > 1
        if batch.backwards:
            self.zero_grad()

    def _attempt(self) -> contextlib.AbstractContextManager:
        """The context of work that may fail on this rank alone. It must send nothing to another stage."""
        batch = self._batch
        return batch.failures.kept(f"instruction {batch.position}", lambda: self._partners)

    def _end_passes(self) -> None:
        batch = self._batch
        if batch.ended:
            return
        done = batch.failures.agree(batch.forwards)
        if done < batch.size:
            batch.failures.agreed = True
            raise StopIteration(
                f"the data ran out after {done} of a batch's {batch.size} micro-batches, so that batch was "
                "dropped. deepspeed.utils.RepeatingLoader starts a loader again"
            )
        self._links.finish_sends()
        batch.ended = True

    def _mean(self, results: list[Any]) -> Any:
        """Over the micro-batches of all data-parallel ranks. A result may be any tree of tensors."""

        def mean(*values: Tensor) -> Tensor:
            total = torch.stack(values).to(self.device).sum(0, dtype=torch.promote_types(values[0].dtype, torch.float))
            if self.is_data_parallel:
                comm.all_reduce(total, group=self.grid.data)
            return total / (len(values) * self.dp_world_size)

        def leaf(first: Any, *rest: Any) -> Any:
            return mean(*map(torch.as_tensor, (first, *rest))) if isinstance(first, Tensor | float | int) else first

        return tree_map(leaf, *results) if results else None

    def _from_last_stage(self, value: Any) -> Any:
        on_host = exchange_objects(self.grid.pipe, tree_map_only(Tensor, Tensor.cpu, value))[-1]
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), on_host)

    # Instructions.

    def _exec_load_micro_batch(self, buffer_id: int) -> None:
        buffer = self._batch.buffers[buffer_id]
        if self.is_first_stage() or buffer.arrival.value is not _Missing.DATA:
            with self._attempt():
                self._load(buffer)

    def _load(self, buffer: _Buffer) -> None:
        first = self.is_first_stage()
        if self.data_iterator is None and self.batch_fn is None:
            raise PipelineError("there is no data: pass an iterator, or give initialize() `training_data`")
        try:
            item = None if self.data_iterator is None else next(self.data_iterator)
            item = self.batch_fn(item) if self.batch_fn else item
        except StopIteration:
            if not first:
                raise PipelineError("the last stage's data ran out before the first's; give both the same") from None
            buffer.arrival = Arrival(_Missing.DATA)
            return
        labelled = self.is_last_stage() and self._batch.compute_loss and self.module.loss_fn is not None
        if not isinstance(item, tuple | list) or len(item) < 1 + labelled:
            raise PipelineError(f"a micro-batch must be (inputs, labels), not {item!r:.80}; see set_batch_fn()")
        if first:
            buffer.arrival = Arrival(self._placed(item[0]))
        buffer.labels = self._placed(item[1]) if labelled else None

    def _placed(self, data: Any) -> Any:
        """A copy, since a layer may work in place. Loaders turn tuples into lists, and layers expect tuples."""
        data = tuple(data) if isinstance(data, list) else data
        return tree_map_only(Tensor, lambda tensor: tensor.detach().to(self.device, copy=True), data)

    def _exec_forward_pass(self, buffer_id: int) -> None:
        batch = self._batch
        buffer = self._batch.buffers[buffer_id]
        inputs = buffer.arrival.value
        buffer.arrival.value = None
        buffer.output = _Missing.DATA if inputs is _Missing.DATA else _Missing.RESULT
        if isinstance(inputs, _Missing) or batch.failures.error is not None:
            return
        batch.forwards += 1
        with self._attempt():
            output = DeepSpeedEngine.forward(self, inputs)
            buffer.output = self._note_result(output, buffer) if self.is_last_stage() else output

    def _note_result(self, output: Any, buffer: _Buffer) -> Any:
        """On the last stage, turn the output into the loss, and keep a copy for the batch's mean."""
        batch = self._batch
        batch.logits = None if torch.is_grad_enabled() else output
        if batch.compute_loss and self.module.loss_fn is not None:
            output = self.module.loss_fn(output, buffer.labels)
            buffer.labels = None
        if torch.is_grad_enabled() and not (isinstance(output, Tensor) and output.numel() == 1):
            raise PipelineError(f"the loss must be one number, not {output!r:.80}; give PipelineModule a loss_fn")
        batch.results.append(tree_map_only(Tensor, _detached_copy, output))
        batch.additional.append(tree_map_only(Tensor, _detached_copy, self.module.get_additional_losses()))
        return output

    def _exec_backward_pass(self, buffer_id: int) -> None:
        batch = self._batch
        buffer = self._batch.buffers[buffer_id]
        loss = buffer.output
        buffer.output = None
        roots: dict[Tensor, Any] = {}
        if not self.is_last_stage():
            roots = buffer.gradients()
            buffer.sent = []
            buffer.gradients = dict
        elif not isinstance(loss, _Missing):
            roots = {self._scaled(loss / batch.size): None}
        if batch.failures.error is not None:  # An empty backward still joins the other replicas' reductions.
            roots = {}
        batch.backwards += 1
        # The last backward reduces as it goes, unless tied gradients are still to come.
        self.set_gradient_accumulation_boundary(batch.backwards == batch.size and not self.module.ties)
        with self._attempt(), self._reports.phase("bwd"), self._sharding.backward():
            torch.autograd.backward(list(roots), list(roots.values()))
        if batch.failures.error is not None:
            self._sharding.forget_failure()  # The other replicas wait at the end of this backward.

    def _exec_send_activations(self, buffer_id: int) -> None:
        buffer = self._batch.buffers[buffer_id]
        parcel = None
        with self._attempt():
            parcel = self._links.pack_activation(buffer.output)
        parcel = parcel or self._links.pack_activation(_Missing.RESULT)
        self._links.send_activation(parcel)
        buffer.sent = parcel.outputs
        buffer.output = None

    def _exec_recv_activations(self, buffer_id: int) -> None:
        batch = self._batch
        batch.buffers[buffer_id].arrival = self._links.receive_activation()

    def _exec_send_grads(self, buffer_id: int) -> None:
        buffer = self._batch.buffers[buffer_id]
        self._links.send_gradients(buffer.arrival)
        buffer.arrival = Arrival(None)

    def _exec_recv_grads(self, buffer_id: int) -> None:
        buffer = self._batch.buffers[buffer_id]
        buffer.gradients = self._links.receive_gradients(buffer.sent)

    def _exec_reduce_tied_grads(self) -> None:
        self._end_passes()
        with self._attempt():
            self.module.ties.reduce(self._config.data_types.grad_accum_dtype, self._options_of)

    def _options_of(self, param: Tensor) -> str:
        updater = self._trainer("train_batch").checked_updater()
        master = updater.optimized.get(record) if (record := record_of(param)) else None
        for group in updater.optimizer.param_groups:
            if param.requires_grad and any(each is master for each in group["params"]):
                options = {key: group.get(key) for key in getattr(updater.optimizer, "defaults", ())}
                return str(tree_map_only(Tensor, Tensor.tolist, options))
        return "not trained"

    def _exec_reduce_grads(self) -> None:
        self._end_passes()
        self._sharding.send_gradients()

    def _exec_optimizer_step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        self._end_passes()
        batch = self._batch
        self._sharding.reduce("the update of a pipeline")  # A replica that has work left needs this rank's help.
        replicas = host_group(self.grid.data).ranks
        means = None
        with batch.failures.kept("the means", lambda: replicas):
            means = self._mean(batch.results), self._mean(batch.additional)
        batch.failures.agree()
        self.agg_train_loss, self.agg_additional_losses = self._from_last_stage(means)
        self.agg_loss = self.agg_train_loss
        self.total_loss = sum(batch.results) if batch.results else None
        self._reports.note_loss(self.agg_train_loss, in_progress_line=True)
        self.set_gradient_accumulation_boundary(True)
        updater = self._sharding.checked_updater()
        was_torn = updater.is_torn
        micro_steps = self.micro_steps
        self.micro_steps += batch.size - 1
        batch.updates = True

        def partners() -> list[int]:
            """All ranks take part in the norm. Once a stage writes its weights, only its replicas wait for it."""
            return replicas if updater.is_torn and not was_torn else host_group().ranks

        with batch.failures.kept("the update", partners):
            DeepSpeedEngine.step(self, lr_kwargs)
        if batch.failures.error is not None:
            self.micro_steps = micro_steps
        batch.failures.agree()

    _INSTRUCTION_MAP: ClassVar[dict[type, Callable[..., None]]] = {
        schedule.LoadMicroBatch: _exec_load_micro_batch,
        schedule.RecvActivation: _exec_recv_activations,
        schedule.ForwardPass: _exec_forward_pass,
        schedule.SendActivation: _exec_send_activations,
        schedule.RecvGrad: _exec_recv_grads,
        schedule.BackwardPass: _exec_backward_pass,
        schedule.SendGrad: _exec_send_grads,
        schedule.ReduceTiedGrads: _exec_reduce_tied_grads,
        schedule.ReduceGrads: _exec_reduce_grads,
        schedule.OptimizerStep: _exec_optimizer_step,
    }

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise. A pipeline runs whole batches: call `train_batch` or `eval_batch`.

        Args:
            *args, **kwargs: They are not used.
        """
        raise PipelineError("a pipeline has no forward(), backward() or step(); call train_batch() or eval_batch()")

    forward = backward = step = _refuse

    # Data, and queries.

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        """Take the items of later batches from a loader.

        Args:
            loader: Each item is one micro-batch. Only the first and the last stage read it.
        """
        self.training_dataloader: Any = loader
        self.data_iterator = iter(loader) if self.is_first_stage() or self.is_last_stage() else None

    def set_dataiterator(self, iterator: Iterator[Any] | None) -> None:
        """Take the items of later batches from an iterator.

        Args:
            iterator: Each item is one micro-batch. Only the first and the last stage need one.
        """
        self.training_dataloader, self.data_iterator = None, self._checked(iterator)

    @staticmethod
    def _checked(iterator: Any) -> Iterator[Any] | None:
        if iterator is not None and not hasattr(iterator, "__next__"):
            raise TypeError(f"a pipeline needs an iterator, not a {type(iterator).__name__}; pass iter(loader)")
        return iterator

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Say how an item of the data becomes `(inputs, labels)`.

        Args:
            fn: It takes an item, or None if there is no data.
        """
        self.batch_fn = fn

    def reset_activation_shape(self) -> None:
        """There is nothing to reset: every message describes itself."""

    def set_has_attention_mask(self, value: bool) -> None:
        """A hint without effect: a tensor that needs no gradient gets none.

        Args:
            value: It is not used.
        """

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        """The last batch's means of what the module's method of this name gave."""
        return self.agg_additional_losses

    def is_first_stage(self) -> bool:
        """Whether this rank has the first layers."""
        return self.grid.is_first_stage

    def is_last_stage(self) -> bool:
        """Whether this rank has the last layers, and computes the loss."""
        return self.grid.is_last_stage

    def get_pipeline_parallel_rank(self) -> int:
        """This rank's stage."""
        return self.stage_id

    def get_tensor_parallel_rank(self) -> int:
        """This rank's place among those that share its stage's layers."""
        return self.grid.get_slice_parallel_rank()

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in a batch. It may be set."""
        return self.gradient_accumulation_steps()

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        self.set_train_batch_size(count * self.micro_batch_size * self.dp_world_size)

    micro_batch_size = property(DeepSpeedEngine.train_micro_batch_size_per_gpu)


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
