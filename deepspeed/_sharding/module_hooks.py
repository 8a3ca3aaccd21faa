"""The module hooks of stage 3. They live on the modules, so calls that bypass the engine work too."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed._utils.torch_internals import hook_entry, in_backward, without_dynamo

from .loans import check_loaded
from .parameter import Placeholder
from .residency import Unit
from .saved import start_tokens, stop_tokens
from .schedule import Pass
from .slot import sharded_error, slot_of

if TYPE_CHECKING:
    from .stage3 import Stage3Model


def _nothing(*_: Any) -> None:
    """What a hook becomes in a copy of its module, which is a plain module."""


class _Hook:
    def __init__(self, gate: "Gate") -> None:
        self._gate = gate

    def __reduce__(self) -> Any:
        return _inert, ()


def _inert() -> Any:
    return _nothing


class _Before(_Hook):
    def __call__(self, module: nn.Module, args: Any) -> None:
        (_enter_eagerly if torch.compiler.is_compiling() else Gate.enter)(self._gate)


class _After(_Hook):
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        (_leave_eagerly if torch.compiler.is_compiling() else Gate.leave)(self._gate)


class Gate:
    """Around one module's forward: binds units, and makes the outermost call a pass.

    `covered` are the gates below whose units this one binds as well. Their hooks are lifted while it runs, so that
    Python runs for each unit and not for each module. They are still there for a direct call or a recomputation.
    """

    def __init__(self, model: "Stage3Model", name: str, units: Sequence[Unit], covered: Sequence["Gate"]) -> None:
        self._model, self._name, self._units = model, name, units
        self._covered = [entry for gate in covered for entry in gate._entries]
        self._entries: list[tuple[dict[int, Any], int]] = []  # Where torch keeps this gate's hooks.
        self._lifted: list[tuple[Any, int, Any]] = []
        self._schedule, self._residency = model.schedule, model.schedule.residency
        # For each call in progress: None, or what the outermost has to undo.
        self._calls: list[tuple[bool, BaseException | None] | None] = []

    def attach(self, module: nn.Module) -> list[Any]:
        # First, since hooks such as weight_norm's read the weights. Always, since recomputation ends by raising.
        before = module.register_forward_pre_hook(_Before(self), prepend=True)
        handles = [before, module.register_forward_hook(_After(self), always_call=True)]
        self._entries = [hook_entry(handle) for handle in handles]
        return handles

    def enter(self) -> None:
        self._calls.append(None if self._residency.running else self._enter_outermost())
        self._residency.push(self._units)
        if self._covered and len(self._calls) == 1:
            self._lifted = [(hooks, key, hooks.pop(key)) for hooks, key in self._covered if key in hooks]

    def _put_back(self) -> None:
        for hooks, key, hook in self._lifted:
            hooks[key] = hook
            if len(hooks) > 1:
                hooks.move_to_end(key, last=type(hook) is _After)
        self._lifted = []

    def _enter_outermost(self) -> tuple[bool, BaseException | None] | None:
        model = self._model
        if in_backward():
            model.join_backward()
            return None
        model.recover()
        if model.may_be_unloaded:
            check_loaded(list(model.names))
            model.may_be_unloaded = False
        training = torch.is_grad_enabled()
        self._schedule.enter(model, Pass(f"forward of {self._name}", False, training))
        return training and not model.stays_gathered and start_tokens(model), sys.exc_info()[1]

    def leave(self) -> None:
        if not self._calls:  # An earlier hook raised before `enter` ran.
            return
        outermost = self._calls.pop()
        if self._lifted and not self._calls:
            self._put_back()
        self._residency.pop()
        if outermost:
            tokens, handling = outermost
            if tokens:
                stop_tokens()
            self._schedule.leave(failed=sys.exc_info()[1] is not handling)

    def unwind(self) -> None:
        """After KeyboardInterrupt, for which torch calls no hook."""
        self._put_back()
        while self._calls:
            outermost = self._calls.pop()
            if outermost and outermost[0]:
                stop_tokens()


_enter_eagerly, _leave_eagerly = without_dynamo(Gate.enter), without_dynamo(Gate.leave)


def accept_whole_weights(module: nn.Module) -> None:
    """Let `load_state_dict` fill the module's released parameters."""
    if not any(getattr(hook, "hook", None) is _load_own_ranges for hook in module._load_state_dict_pre_hooks.values()):
        module.register_load_state_dict_pre_hook(_load_own_ranges)


def _load_own_ranges(module: nn.Module, state: dict, prefix: str, metadata: dict, *reports: Any) -> None:
    """Each rank takes its own range, with no communication, and leaves torch a copy that does nothing."""
    errors = reports[-1]
    for name, param in module._parameters.items():
        slot, values = slot_of(param), state.get(prefix + name)
        if slot is None or slot.bound or not isinstance(values, torch.Tensor):
            continue
        source = values.slot if isinstance(values, Placeholder) else slot_of(values)
        if metadata.get("assign_to_params_buffers"):
            raise sharded_error(slot, "replaced by load_state_dict(assign=True)")
        if source and not source.bound and source is not slot:
            if not source.schedule.loans.building:
                raise sharded_error(source, "loaded into another module")
            values = source.param.clone()  # All ranks run the same constructor, so here it is safe to gather.
        if source is not slot and values.shape != slot.shape:
            errors.append(f"size mismatch for {prefix}{name}: got {tuple(values.shape)}, need {tuple(slot.shape)}")
        elif source is not slot:
            slot.keep(values.detach())
            slot.schedule.loans.loaded.append(slot.key)
        state[prefix + name] = param
