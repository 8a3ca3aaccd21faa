"""A model as the sharding core sees it: which parameters lie in which flats, kept true as the model changes."""

import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed._comm.experts import divided_experts, fences
from deepspeed._comm.transport import Transport
from deepspeed._config.training import DeepSpeedConfig
from deepspeed._utils.logging import warn_once
from deepspeed._utils.torch_internals import in_backward, in_module_call, plain_tensor_ops, set_data

from .flat import Flat, Placement
from .loans import check_loaded
from .offload import Offload
from .packing import group_by_module
from .parameter import released_class
from .parking import Parking
from .plan import Plan
from .reduction import Reducer
from .schedule import Pass, Schedule, schedule_for
from .slot import Slot, replicas, shape_of, slot_of
from .window import Window

if TYPE_CHECKING:
    from .intercepts import Intercepts
    from .update import Updater

_LAYOUT_KEYS = (
    *("stage", "reduce_bucket_size", "allgather_bucket_size", "prefetch_bucket_size", "max_live_parameters"),
    *("max_reuse_distance", "param_persistence_threshold", "model_persistence_threshold", "zero_hpz_partition_size"),
    "max_block_parameters",
)


class _Registrations:
    """Counts changes to any module tree, so that a step need not walk its own to learn that nothing has changed."""

    count = 0
    modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # Those of the engines' trees.
    _watching = False

    @classmethod
    def watch(cls) -> int:
        if not cls._watching:
            cls._watching = True
            nn.modules.module.register_module_parameter_registration_hook(cls._note)
            nn.modules.module.register_module_module_registration_hook(cls._note)
        return cls.count

    @classmethod
    def _note(cls, module: nn.Module, name: str, value: Any) -> None:
        """Slicing a ModuleList registers its layers anew, but in a list that is in no tree."""
        if module in cls.modules and value is not module._modules.get(name, module._parameters.get(name)):
            cls.count += 1


class ShardedModel:
    """Stages 0 to 2 as it stands: trained parameters go into resident flats, and frozen ones stay as they are.

    Stage 3 overrides what it decides differently. A model that does not train reduces nothing, and leaves alone
    the parameters that another engine has packed.
    """

    def __init__(self, module: nn.Module, config: DeepSpeedConfig, schedule: Schedule, trains: bool) -> None:
        self.module, self.config, self.schedule, self.trains = module, config, schedule, trains
        self.key = schedule.register(self)
        self.stage = config.zero_config.stage
        self.optimizer_offload = Offload.of(config, "offload_optimizer") if self.stage and trains else None
        self.parking = Parking(self)
        self.window = Window(config)
        self.reducer = Reducer(self)
        self.names: dict[Slot, str] = {}
        self.flats: list[Flat] = []
        self.updater: Updater | None = None
        self.intercepts: Intercepts | None = None
        self.retired = False
        # Gradients that wait in `param.grad` add up in the parameter's dtype, which may not be the one asked for.
        self.reduces_every_backward = self.stage >= 2 or config.data_types.grad_accum_dtype not in (
            None,
            config.dtype or torch.float32,
        )
        self.experts: dict[torch.Tensor, Transport] = {}  # The parameters that only some of the ranks have.
        self.fenced = False  # Gradients are reduced at the layers of experts, and not by a plan.
        self._outside: dict[torch.Tensor, str] = {}
        self._seen: dict[torch.Tensor, Flat | None] = {}
        self._frozen: list[torch.Tensor] = []
        self._registrations = -1
        self._plans: dict[Pass, Plan] = {}

    # Passes.

    def plan(self, kind: Pass) -> Plan:
        if kind not in self._plans:
            # With nothing to gather, a guess at the order costs nothing and spares the first backward its votes.
            guess = self.reducer.buckets[::-1] if kind.backward and self.stage < 3 and not self.fenced else []
            self._plans[kind] = Plan(guess, kind.backward, backward_follows=not kind.backward and bool(kind.variant))
        return self._plans[kind]

    @staticmethod
    def backward_pass(reducing: bool) -> Pass:
        return Pass("backward", True, reducing)

    def join_backward(self) -> None:
        self.schedule.join_backward(self, self.backward_pass(self.trains and self.window.reduces_now(True)))

    def recover(self) -> None:
        if not in_backward():
            self.reducer.recover()
            self.schedule.recover()

    def resume(self) -> None:
        """`recover`, also from a KeyboardInterrupt in a forward that bypassed the engine."""
        self.recover()
        if self.schedule.depth and not in_backward() and not in_module_call():
            self.interrupted()

    def interrupted(self) -> None:
        """The forward was left by an exception that no hook sees."""

    def settle(self, place: str = "a checkpoint") -> None:
        """Collective. Afterwards the shards hold every edit."""
        self.recover()
        self.refresh()
        self.schedule.settle(place)
        self.reclaim()

    def free_idle_buffers(self) -> None:
        for transport in {self.schedule.transport, *self.experts.values()}:
            transport.pool.clear()

    def reclaim(self) -> None:
        """Take back resident parameters whose `.data` the program has replaced."""
        for flat in self.flats:
            for slot in flat.slots if flat.whole is not None else ():
                if slot.flat is flat and slot.was_replaced():
                    self._reclaim(slot)

    def notice_conversion(self) -> None:
        """`module.to(...)` and back replaces every parameter, so one of them tells."""
        if self.reducer.buckets and torch.is_grad_enabled():
            slot = self.reducer.buckets[0].slots[0]
            if slot.whole is not None and not slot.loan and slot.was_replaced():
                self.reclaim()

    def note_edits(self) -> None:
        """Have the next vote check that edits of resident weights were not made on some ranks only."""
        for flat in self.flats:
            for slot in flat.slots if flat.placement is Placement.RESIDENT else ():
                if slot.param._version != slot.version:
                    slot.version = slot.param._version
                    self.schedule.loans.loaded.append(slot.key)

    def _reclaim(self, slot: Slot) -> None:
        values = slot.values()
        if (values.shape, values.dtype, values.device) != (slot.shape, slot.dtype, self.schedule.device):
            raise RuntimeError(
                f"{slot.name} became {tuple(values.shape)} {values.dtype} on {values.device} after initialize(), where "
                f"it was {tuple(slot.shape)} {slot.dtype} on {self.schedule.device}; change it before that call"
            )
        assert slot.whole is not None
        slot.keep(values)
        slot.bind(slot.whole.view(slot.shape))
        if slot.bucket and slot.accumulator is not None:
            slot.bucket.model.reducer.hook(slot)  # Another dtype or device, even for a moment, resets the accumulator.

    def publish(self, flats: Iterable[Flat] | None = None) -> None:
        """Collective. Bring every rank's resident weights up to date with their owners'."""
        chosen = set(self.flats if flats is None else flats)  # The optimizer's order may differ between ranks.
        for pending in [flat.publish() for flat in self.flats if flat in chosen]:
            pending.wait()

    # Packing.

    def include(self, params: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Note parameters that the optimizer has, in case the module does not."""
        for name, param in params:
            if param not in self._seen:
                self._outside[param], self._registrations = name, -1

    def needs_refresh(self) -> bool:
        """Whether a parameter has been added, replaced or thawed. Quick when none has."""
        with plain_tensor_ops():
            if any(param.requires_grad for param in self._frozen):
                return True
        if self._registrations != (_Registrations.watch() + self.schedule.loans.reshaped):
            if self._unpacked():
                return True
            self._registrations = _Registrations.count + self.schedule.loans.reshaped
        return False

    def _named(self) -> dict[torch.Tensor, str]:
        _Registrations.modules.update(self.module.modules())
        with plain_tensor_ops():
            named: dict[torch.Tensor, str] = {param: name for name, param in self.module.named_parameters()}
            return named | {param: name for param, name in self._outside.items() if param not in named}

    def _unpacked(self) -> dict[torch.Tensor, str]:
        def is_packed(param: torch.Tensor) -> bool:
            slot = slot_of(param)
            if param not in self._seen or self._seen[param] is not (slot and slot.flat):
                return False
            return not (self.trains and param.requires_grad) or bool(slot and slot.bucket)

        with plain_tensor_ops():
            return {param: name for param, name in self._named().items() if not is_packed(param)}

    def refresh(self) -> None:
        """Collective if anything has changed. Trained parameters never move again, so neither does optimizer state."""
        if not self.needs_refresh():
            return
        self.parking.reload()
        params = self._unpacked()
        self._check(params)
        self.schedule.settle("the packing of new or thawed parameters")
        self.schedule.compare("config and parameters", self._describe(params))
        self._find_experts()
        with torch.inference_mode(False), torch.no_grad():
            self._pack(params)
        named = self._named()
        self.names = {slot: name for param, name in named.items() if (slot := slot_of(param))}
        for slot, name in self.names.items():
            slot.name = name
        self._seen = {param: slot.flat if (slot := slot_of(param)) else None for param in named}
        self._frozen = [param for param in named if self.trains and not ((slot := slot_of(param)) and slot.bucket)]
        self._registrations = _Registrations.count + self.schedule.loans.reshaped
        self._plans.clear()
        self._packed()

    def _find_experts(self) -> None:
        self.experts = {}
        for _, experts, groups in divided_experts(self.module):
            transport = schedule_for(groups.replicas, self.schedule.device).transport
            with plain_tensor_ops():
                self.experts |= dict.fromkeys(experts.parameters(), transport)
            if self.trains and self.stage < 3:  # Stage 3 needs its plan, to prefetch.
                self.fenced, fences[experts] = True, weakref.WeakMethod(self.reducer.fence)

    def _check(self, params: dict[torch.Tensor, str]) -> None:
        slots = [slot for slot in map(slot_of, params) if slot]
        check_loaded([slot for slot in slots if self.stage < 3 or slot.schedule is not self.schedule])
        starts: dict[int, str] = {}
        for param, name in params.items():
            slot = slot_of(param)
            if param.is_meta or nn.parameter.is_lazy(param):
                raise ValueError(f"{name} has no values (it is on the meta device, or lazy); give it some first")
            start = not slot and type(param) is nn.Parameter and param.requires_grad and param.data_ptr()
            if start and param.numel() and (other := starts.setdefault(start, name)) != name:
                warn_once(f"{other} and {name} share memory but will be trained apart; tie them as one Parameter")
            if slot and slot.loan and slot.loan.pins:
                raise RuntimeError(f"{name} is inside GatheredParameters; leave the block before the engine packs it")
            if slot and slot.bucket in self.reducer.buckets:
                raise RuntimeError(f"{name} changed its shape or dtype after initialize(); change it before that call")

    def _describe(self, params: dict[torch.Tensor, str]) -> list[str]:
        """All that decides the layout."""
        config, zero = self.config, self.config.zero_config
        lines = [f"{key} = {getattr(zero, key)}" for key in _LAYOUT_KEYS]
        lines.append(f"dtypes {config.dtype}, {config.communication_data_type}, {config.data_types.grad_accum_dtype}")
        for param, name in params.items():
            shape = tuple(shape_of(param))
            lines.append(f"{name}: {shape}, {self._dtype(param)}, {'trainable' if param.requires_grad else 'frozen'}")
        return lines

    def _pack(self, params: dict[torch.Tensor, str]) -> None:
        if self.trains:
            for bucket in {slot.bucket for slot in map(slot_of, params) if slot and slot.bucket}:
                bucket.model.retire()
        params = {param: name for param, name in params.items() if self.trains or not _is_packed(param)}
        made = len(self.flats)
        self._place(params)
        self.reducer.add([flat for flat in self.flats[made:] if self.trains and flat.slots[0].requires_grad])
        self.flats = [flat for flat in self.flats if any(slot.flat is flat for slot in flat.slots)]

    def _place(self, params: dict[torch.Tensor, str]) -> None:
        trained = {param: name for param, name in params.items() if self.trains and param.requires_grad}
        for param in params:
            if param not in trained:
                self._keep_plain(param)
        zero = self.config.zero_config
        limit = min(zero.reduce_bucket_size, zero.allgather_bucket_size or zero.reduce_bucket_size)
        self._make_resident(trained, limit, Placement.RESIDENT if self.stage else Placement.REPLICATED)

    def _make_resident(self, params: dict[torch.Tensor, str], limit: int, placement: Placement) -> None:
        for group in group_by_module(self.module, {param: numel(param) for param in params}, limit, lambda _: False):
            self._make_flats({param: params[param] for param in group}, placement)

    def _keep_plain(self, param: torch.Tensor) -> None:
        slot, [values] = slot_of(param), whole_values([param])
        if slot:
            slot.bind(values)
            slot.forget()
        values = values.to(self.schedule.device, self._dtype(param))
        transport = self._transport(param)
        if slot is None and transport.size > 1:
            values = values.contiguous()
            transport.broadcast(values, 0).wait()
        set_data(param, values)
        replicas[param] = self.schedule, self.schedule.register(None), transport

    def _transport(self, param: torch.Tensor) -> Transport:
        return self.experts.get(param, self.schedule.transport)

    def _dtype(self, param: torch.Tensor) -> torch.dtype:
        # Below 16 bits a float is a quantized weight, which only its own module can interpret.
        cast = param.is_floating_point() and param.element_size() > 1 and not hasattr(param, "quant_state")
        return self.config.dtype if cast and self.config.dtype else param.dtype

    def _make_flats(
        self, params: dict[torch.Tensor, str], placement: Placement, offload: Offload | None = None
    ) -> list[Flat]:
        """One flat for each dtype and group of ranks, with trained parameters apart from frozen ones."""
        kinds: dict[tuple[torch.dtype, bool, Transport], list[torch.Tensor]] = {}
        for param in params:
            kind = (self._dtype(param), self.trains and param.requires_grad, self._transport(param))
            kinds.setdefault(kind, []).append(param)
        flats = []
        for (dtype, *_), members in kinds.items():
            values = whole_values(members)
            known = [slot_of(param) for param in members]
            slots = [self._slot(param, params[param], value, dtype) for param, value in zip(members, values)]  # noqa: B905
            flat = Flat(slots, placement, offload)
            flat.fill(values, from_first_rank=not all(known))
            for slot in slots:
                self._install(slot)
            flats.append(flat)
        self.flats += flats
        return flats

    def _slot(self, param: torch.Tensor, name: str, values: torch.Tensor, dtype: torch.dtype) -> Slot:
        slot = slot_of(param)
        if slot:
            slot.bind(values)
        if slot and (slot.schedule is not self.schedule or self.stage < 3):
            slot.forget()
            slot = None
        slot = slot or Slot(param, self.schedule, name)
        slot.transport = self._transport(param)
        slot.describe(torch.empty(values.shape, dtype=dtype, device="meta"))
        return slot

    def _install(self, slot: Slot) -> None:
        grad, slot.param.grad, slot.version = slot.param.grad, None, slot.param._version
        if self.stage == 3:
            slot.expose()
        if slot.whole is None:
            slot.release(released_class(slot.own_class))
        else:
            slot.bind(slot.whole.view(slot.shape))
        if grad is not None:
            slot.param.grad = grad.to(self.schedule.device, slot.dtype)

    def _packed(self) -> None:
        """Called after each packing."""

    def retire(self) -> None:
        """Stop training. The weights stay usable, and another engine may take them."""
        self.parking.before_forward()
        self.retired, self.trains = True, False
        self.reducer.close()
        if self.intercepts:
            self.intercepts.remove()
        if self.updater:
            self.updater.close()
        self._frozen, self._outside = [], {}
        self._plans.clear()


def numel(param: torch.Tensor) -> int:
    return shape_of(param).numel()


def _is_packed(param: torch.Tensor) -> bool:
    slot = slot_of(param)
    return bool(slot and not slot.flat.lone)


def whole_values(params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Collective for those that are released."""
    released: dict[Flat, list[Slot]] = {}
    for slot in map(slot_of, params):
        if slot and not slot.bound:
            released.setdefault(slot.flat, []).append(slot)
    read = {s.param: v for flat, slots in released.items() for s, v in zip(slots, flat.read(slots), strict=True)}
    return [read[param] if param in read else param.data for param in params]  # noqa: SIM401
