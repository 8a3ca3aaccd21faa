"""`zero.Init`, which shards a model while it is built, and the ways to get whole parameters back."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from deepspeed._comm.experts import ExpertList
from deepspeed._comm.grid import Grid
from deepspeed._comm.startup import init_distributed, select_device
from deepspeed._config.training import parse_config
from deepspeed._utils.torch_internals import in_backward

from .loans import check_loaded, shard_alone
from .module_hooks import accept_whole_weights
from .offload import Offload
from .parameter import released_class
from .schedule import Schedule, schedule_for
from .slot import Slot, replicas, shape_of, slot_of, slots_of, source_among


class Init(contextlib.ContextDecorator):
    """Shard each parameter soon after it is made, so that no rank ever holds the whole model.

    Parameters end with the values that the group's first rank gave them, in `dtype` or else the config's. With
    `skip_init` they get none: fill them with `load_pretrained`. `mem_efficient_linear`, `zero_param_parallel_group`
    and `tensor_overrides` are hints without effect.
    """

    _active: "list[Init]" = []

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_param_parallel_group: dist.ProcessGroup | None = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: dist.ProcessGroup | None = None,
        param_swapper: Any = None,
        tensor_overrides: Any = None,
        skip_init: bool = False,
    ) -> None:
        self._enabled, self._skip = enabled, skip_init
        if not enabled:
            return
        _refuse(
            zero_quantized_weights=zero_quantized_weights,
            zero_quantized_nontrainable_weights=zero_quantized_nontrainable_weights,
            param_swapper=param_swapper,
        )
        source = config if config_dict_or_path is None else config_dict_or_path
        parsed = None if source is None else parse_config(source)
        section = parsed.zero_config.offload_param if parsed else None
        self._dtype = dtype or (parsed.dtype if parsed else None)
        if remote_device == "nvme" and not (section and section.device == "nvme"):
            raise ValueError('remote_device="nvme" needs a config whose offload_param has device "nvme" and nvme_path')
        self._offload = Offload(pin_memory) if str(remote_device) == "cpu" else None
        if section:
            self._offload = Offload.of(parsed, "offload_param")
        init_distributed()
        group = data_parallel_group or sequence_data_parallel_group or Grid.of(mpu).replicas
        self._schedule = schedule_for(group, select_device())
        self._born: list[Slot] = []
        self._owner: int | None = None
        self._exits: list[contextlib.ExitStack] = []
        if module is not None:
            self._shard_existing(module)

    def _shard_existing(self, root: nn.Module) -> None:
        divided = (each for each in root.modules() if isinstance(each, ExpertList) and each.ep_size > 1)
        experts = {module for each in divided for module in each.modules()}  # Ranks have different ones.
        with self:
            for module in (module for module in root.modules() if module not in experts):
                for name, param in module.named_parameters(recurse=False):
                    self._register(module, name, param)

    def __enter__(self) -> "Init":
        if self._enabled:
            stack = contextlib.ExitStack()
            self._exits.append(stack)
            if not Init._active:
                stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(_on_registration))
            if self._schedule.device.type != "cpu":  # Random initialisation is far quicker on the device.
                stack.enter_context(self._schedule.device)
            Init._active.append(self)
            self._schedule.loans.building.append(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if not self._enabled:
            return
        born, self._born, self._owner = self._born, [], None
        try:
            if kind is None:
                self._finish(born)
            else:
                self._schedule.loans.disown(born)
        finally:
            self._schedule.loans.building.pop()
            Init._active.pop()
            self._exits.pop().close()

    def _register(self, module: nn.Module, name: str, param: nn.Parameter) -> nn.Parameter | None:
        if slot_of(param) or nn.parameter.is_lazy(param) or (param.is_meta and not self._skip):
            accept_whole_weights(module)
            return None
        if id(module) != self._owner and not self._skip:
            self._owner = id(module)  # Earlier modules are finished, and this meeting shards their parameters.
            self._schedule.meet("zero.Init")
        if param.is_meta:
            blank = torch.empty((), dtype=param.dtype, device=self._schedule.device)
            param = nn.Parameter(blank.expand(param.shape), param.requires_grad)
        accept_whole_weights(module)
        self._adopt(param, f"{type(module).__name__}.{name}")
        return param

    def adopt_copy(self, param: nn.Parameter, name: str) -> None:
        """`copy.deepcopy` registers nothing, so the copy of a sharded parameter is announced here."""
        self._adopt(param, name)
        self._owner = None
        if not self._skip:
            self._schedule.meet("zero.Init")

    def _adopt(self, param: nn.Parameter, name: str) -> None:
        slot = Slot(param, self._schedule, name)
        self._born.append(slot)
        if self._skip:
            slot.describe(torch.empty(param.shape, dtype=self.dtype_for(slot.dtype), device="meta"))
            shard_alone(slot, self._offload)
            slot.release(released_class(slot.own_class))
            slot.unloaded = slot.numel > 0
        else:
            shard_alone(slot, self._offload)
            self._schedule.loans.adopt(slot)

    @staticmethod
    def dtype_for(dtype: torch.dtype) -> torch.dtype:
        """What the innermost open block makes of a parameter's dtype."""
        wanted = Init._active[-1]._dtype if Init._active else None
        return wanted if wanted and dtype.is_floating_point and dtype.itemsize > 1 else dtype

    def _finish(self, born: list[Slot]) -> None:
        self._schedule.settle("the end of zero.Init", f"{len(born)} parameters")
        # Casting last lets every initialiser draw the numbers that it would draw outside the block.
        for slot in born:
            if slot.flat.lone and not slot.bound and slot.dtype != (dtype := self.dtype_for(slot.dtype)):
                shard = slot.shard
                slot.bind(torch.empty(0, dtype=dtype, device=self._schedule.device))
                slot.describe(torch.empty(slot.shape, dtype=dtype, device="meta"))
                shard_alone(slot, self._offload)
                slot.shard.copy_(shard)
                slot.release(released_class(slot.own_class))


def _on_registration(module: nn.Module, name: str, param: nn.Parameter) -> Any:
    return Init._active[-1]._register(module, name, param)


def _refuse(**arguments: Any) -> None:
    for name, switched_on in arguments.items():
        if switched_on:
            raise NotImplementedError(f"zero.Init does not support this value of `{name}`")


def _by_schedule(slots: Iterable[Slot]) -> list[tuple[Schedule, list[Slot]]]:
    groups: dict[Schedule, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(slot.schedule, []).append(slot)
    return sorted(groups.items(), key=lambda pair: pair[0].transport.host.ranks)


def settle(params: Iterable[torch.Tensor]) -> None:
    """Collective. Afterwards the parameters' shards hold every edit, and may be read or written."""
    for schedule, _ in _by_schedule(slots_of(params)):
        schedule.settle("a read or write of shards")


class GatheredParameters:
    """Make sharded parameters whole for the length of a `with` block. Every rank of their group must enter it.

    With `modifier_rank`, a rank within that group, all ranks end with that rank's values. Without it, an edit that
    all ranks make alike is kept, and any other raises. `fwd_module` is not needed: parameters gather where they
    are used.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [] if params is None or not enabled else [params] if isinstance(params, torch.Tensor) else list(params)
        self._params, self._source = listed, modifier_rank
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        # Below stage 3 there is nothing to gather, but one rank's edit still has to reach the others.
        slots = [slot for slot in slots_of(self._params) if slot.partitioned or self._source is not None]
        with contextlib.ExitStack() as stack:
            for schedule, members in _by_schedule(slots):
                stack.enter_context(self._gather(schedule, members))
            self._exits.append(stack.pop_all())

    def __exit__(self, *error: Any) -> None:
        self._exits.pop().__exit__(*error)
        if error[0] is None and self._source is not None:
            _broadcast_replicas(self._params, self._source)

    @contextlib.contextmanager
    def _gather(self, schedule: Schedule, slots: list[Slot]) -> Iterator[None]:
        source, loans = self._source, schedule.loans
        if source is not None and not 0 <= source < schedule.transport.size:
            raise ValueError(f"modifier_rank is {source}, but the group has {schedule.transport.size} rank(s)")
        if source is None and (schedule.depth or in_backward()):
            with loans.using([slot for slot in slots if slot.whole is None and not slot.loan]):
                yield
            return
        loans.borrow(slots, compare=source is None)
        try:
            yield
        except BaseException:
            loans.cancel(slots)
            raise
        loans.give_back(slots, source)


def _broadcast_replicas(params: Iterable[torch.Tensor | None], source: int) -> None:
    """Collective. Frozen parameters below stage 3 have no slot, yet one rank's edit has to reach the others."""
    found = {
        param: replicas[param] for param in params if param is not None and param in replicas and not slot_of(param)
    }
    for schedule in sorted({schedule for schedule, *_ in found.values()}, key=lambda s: s.transport.host.ranks):
        mine = sorted((param for param in found if found[param][0] is schedule), key=lambda param: found[param][1])
        schedule.meet("the end of GatheredParameters", (f"modifier_rank={source}", *(found[p][1] for p in mine)))
        for param in mine if schedule.transport.size > 1 else ():
            values = param.detach().to(schedule.device).contiguous()
            holders = found[param][2]
            holders.broadcast(values, source_among(source, schedule.transport, holders)).wait()
            param.detach().copy_(values)


def gather_rows(param: torch.Tensor, rows: torch.Tensor | Sequence[int]) -> torch.Tensor:
    """`param[rows]`, detached, moving only those rows. Every rank must call it with the same rows."""
    slot = slot_of(param)
    index = torch.as_tensor(rows, dtype=None if torch.is_tensor(rows) or len(rows) else torch.long, device="cpu")
    shape = shape_of(param)
    if index.is_floating_point() or index.dtype == torch.bool or not shape:
        raise TypeError("gather_rows needs integer row numbers, and a parameter with at least one dimension")
    if (outside := index[(index < -shape[0]) | (index >= shape[0])]).numel():
        raise IndexError(f"row {outside[0].item()} is out of range for a parameter with {shape[0]} rows")
    if slot is None or slot.whole is not None or (slot.loan and slot.loan.pins):
        return param.detach()[index.long().to(param.device)]
    check_loaded([slot])
    numbers = (index.flatten().long() % max(shape[0], 1)).tolist()
    slot.schedule.settle("gather_rows()", f"{slot.name}, rows with hash {hash(tuple(numbers))}")
    width = shape[1:].numel()
    result = torch.zeros(len(numbers), width, dtype=slot.dtype, device=slot.schedule.device)
    for out, row in zip(result, numbers, strict=True):
        low, high = max(row * width, slot.start), min((row + 1) * width, slot.stop)
        if low < high:
            out[low - row * width : high - row * width] = slot.shard[low - slot.start : high - slot.start]
    slot.transport.merge(result).wait()
    return result.view(*index.shape, *shape[1:])


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Keep the parameter whole in the module's forward. Only scripted functions and C++ extensions need this."""
    if not isinstance(parameter, nn.Parameter):
        raise TypeError(f"expected a torch.nn.Parameter, not {type(parameter).__name__}")
    known, slot = vars(module).setdefault("_ds_external", []), slot_of(parameter)
    if all(parameter is not other for other in known):
        known.append(parameter)
        if slot and (unit := slot.flat.unit) and unit.model.hooks and not slot.schedule.depth:
            unit.model.attach()


@contextlib.contextmanager
def unwrap_model_for_generation(model: nn.Module) -> Iterator[nn.Module]:
    """Gather the whole model, so that each rank can generate at its own pace with no communication."""
    with GatheredParameters(model.parameters()):
        yield model
