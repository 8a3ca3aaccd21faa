"""The base of the optimizers that unscale, clip, update and write back in one pass over memory."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from deepspeed.ops import native, twin

Group = dict[str, Any]

_HALF_DTYPES = {dtype: code for dtype, code in native.DTYPES.items() if dtype.itemsize == 2}
_ROW = 8  # words for each parameter in the table of csrc/cpu/optimizers.c


@dataclass
class _Plan:
    """The checked work of one group. Parameters differ in their step count when some went without a gradient."""

    group: Group
    states: list[dict[str, Any]] = field(default_factory=list)
    tables: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by step count
    twins: dict[tuple[Any, ...], list[twin.Operands]] = field(default_factory=lambda: defaultdict(list))
    written: list[Tensor] = field(default_factory=list)


class OnePassOptimizer(torch.optim.Optimizer):
    """Contiguous fp32 parameters on the CPU go to a kernel, all others to its twin in torch operations.

    Nothing is remembered about a tensor between steps, so parameters and state may be replaced or moved freely.
    """

    KERNEL: ClassVar[str]
    STATES: ClassVar[tuple[str, ...]]  # one or two tensors of the parameter's shape
    ACCEPTS_SPARSE: ClassVar[bool] = False

    fp32_optimizer_states = False
    set_grad_none = True

    def _rule(self, group: Group, step: int) -> Any:
        """The constants of one update: a named tuple that mirrors a struct of csrc/includes/rules.h."""
        raise NotImplementedError

    def _update(self, group: Group, step: int, params: list[Tensor], grads: list[Tensor], *states: Any) -> None:
        """The kernel's twin; see twin.Update."""
        raise NotImplementedError

    def _initial_state(self, group: Group) -> float:
        return 0.0

    @torch.no_grad()
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grads: Mapping[Tensor, Tensor] | None = None,
        weights: Mapping[Tensor, Tensor] | None = None,
        grad_factor: float | Tensor = 1.0,
    ) -> Any:
        """Update the parameters that have a gradient. Bad input is refused before any of them changes.

        grads: gradients by parameter, in place of `.grad`. They are only read.
        weights: 16-bit copies by parameter. An element that is not the rounded parameter counts as an edit, which
            the parameter adopts before the update. Afterwards the copy is the rounded result.
        grad_factor: multiplies every gradient, to unscale and clip.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for plan in [self._plan(group, grads, weights) for group in self.param_groups]:
            self._run(plan, -grad_factor if plan.group.get("maximize") else grad_factor)
        return loss

    def _plan(
        self, group: Group, grads: Mapping[Tensor, Tensor] | None, weights: Mapping[Tensor, Tensor] | None
    ) -> _Plan:
        self._check_options(group)
        plan, all_states = _Plan(group), self.state
        first, last = self.STATES[0], self.STATES[-1]
        for param in group["params"]:
            grad = param.grad if grads is None else grads.get(param)
            if grad is None:
                continue
            weight = weights.get(param) if weights else None
            state = all_states[param]
            if type(state.get("step")) is not int or first not in state or last not in state:
                self._complete_state(group, param, state)
            plan.states.append(state)
            row = _kernel_row(param, grad, weight, state[first], state[last])
            if row and native.library():
                plan.tables[state["step"] + 1] += row
                plan.written += (param,) if weight is None else (param, weight)
            else:
                self._plan_twin(plan, param, grad, weight)
        return plan

    def _plan_twin(self, plan: _Plan, param: Tensor, grad: Tensor, weight: Tensor | None) -> None:
        name, state = type(self).__name__, self.state[param]
        if not param.is_floating_point():
            raise TypeError(f"{name} cannot update a parameter of dtype {param.dtype}")
        if grad.layout is not torch.strided:
            if not self.ACCEPTS_SPARSE:
                raise TypeError(f"{name} does not support sparse gradients")
            grad = grad.to_dense()
        if weight is not None and weight.dtype not in _HALF_DTYPES:
            raise TypeError(f"{name}: the copy of a parameter in `weights` must be bf16 or fp16, not {weight.dtype}")
        operands = twin.Operands(
            _shaped_like(param, param, "data"),
            _shaped_like(param, grad, "gradient"),
            None if weight is None else _shaped_like(param, weight, "16-bit copy"),
            [_shaped_like(param, state[key], key) for key in self.STATES],
        )
        if param.numel():
            dtypes = (param.dtype, grad.dtype, None if weight is None else weight.dtype)
            plan.twins[state["step"] + 1, param.device, dtypes].append(operands)

    def _run(self, plan: _Plan, grad_factor: float | Tensor) -> None:
        for step, table in plan.tables.items():
            settings = array("f", [float(grad_factor), *self._rule(plan.group, step)])
            native.call(self.KERNEL, table, len(table) // _ROW, settings)
        # Autograd cannot see the kernel's writes, and would run a stale graph over the new values.
        torch.autograd.graph.increment_version(plan.written)
        for (step, *_), operands in plan.twins.items():
            twin.run(functools.partial(self._update, plan.group, step), operands, grad_factor)
        for state in plan.states:
            state["step"] += 1

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        return torch.promote_types(param.dtype, torch.float32) if self.fp32_optimizer_states else param.dtype

    def _complete_state(self, group: Group, param: Tensor, state: dict[str, Any]) -> None:
        step = int(state.get("step", 0))
        for key in self.STATES:
            if key not in state:
                if step:
                    raise ValueError(f"{type(self).__name__}: the state of a parameter at step {step} lacks {key!r}")
                state[key] = torch.full_like(param, self._initial_state(group), dtype=self._state_dtype(param))
        state["step"] = step

    def _check_options(self, group: Group) -> None:
        """Groups may come from another optimizer or a checkpoint, and schedulers write to them."""
        name = type(self).__name__
        for key, value in self.defaults.items():
            group.setdefault(key, value)
        for key in ("amsgrad", "capturable", "differentiable"):
            if group.get(key):
                raise ValueError(f"{name} does not implement {key}=True; use an optimizer of torch.optim")
        if "betas" in self.defaults and not (len(group["betas"]) == 2 and all(0 <= b < 1 for b in group["betas"])):
            raise ValueError(f"{name}: betas must be two numbers in [0, 1), not {group['betas']!r}")

    def add_param_group(self, param_group: Group) -> None:
        options = {**self.defaults, **param_group}
        self._check_options(options)
        for key in ("lr", "eps", "weight_decay"):
            if key in self.defaults and (isinstance(options[key], str) or not options[key] >= 0):
                raise ValueError(f"{type(self).__name__}: {key} must be a number, 0 or more, not {options[key]!r}")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has cast the state to each parameter's dtype, which rounds the fp32 state of a 16-bit parameter.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, param in zip(saved["params"], group["params"], strict=True):
                dtype, state = self._state_dtype(param), state_dict["state"].get(index, {})
                if dtype != param.dtype:
                    for key in state.keys() & self.STATES:
                        self.state[param][key] = state[key].to(param.device, dtype, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        options = ("adam_w_mode", "fp32_optimizer_states", "set_grad_none")
        return {**super().__getstate__(), **{key: vars(self)[key] for key in options if key in vars(self)}}


def _kernel_row(
    param: Tensor, grad: Tensor, weight: Tensor | None, first: Tensor, last: Tensor
) -> tuple[int, ...] | None:
    """The kernel's description of a parameter, or None unless the kernel can safely take every tensor.

    This runs for each parameter at each step, which is why it is written out flat.
    """
    size, grad_code = param.numel(), native.DTYPES.get(grad.dtype)
    if not (
        param.is_cpu and grad.is_cpu and first.is_cpu and last.is_cpu
        and param.dtype is first.dtype is last.dtype is torch.float32
        and grad_code is not None and grad.layout is torch.strided
        and size == grad.numel() == first.numel() == last.numel()
        and param.is_contiguous() and grad.is_contiguous() and first.is_contiguous() and last.is_contiguous()
    ):  # fmt: skip
        return None
    weight_at, weight_code = 0, 0
    if weight is not None:
        weight_at, weight_code = weight.data_ptr(), _HALF_DTYPES.get(weight.dtype, 0)
        if not (weight_code and weight.is_cpu and weight.numel() == size and weight.is_contiguous()):
            return None
    param_at, grad_at, first_at, last_at = param.data_ptr(), grad.data_ptr(), first.data_ptr(), last.data_ptr()
    # A released storage, or a tensor subclass that wraps others, has no address.
    if size and not (param_at and grad_at and first_at and last_at and (weight_at or weight is None)):
        return None
    return size, param_at, grad_at, grad_code, weight_at, weight_code, first_at, last_at


def _shaped_like(param: Tensor, tensor: Tensor, role: str) -> Tensor:
    if tensor.numel() != param.numel() or tensor.device != param.device:
        raise ValueError(
            f"a parameter has shape {tuple(param.shape)} on {param.device}, "
            f"but its {role} has shape {tuple(tensor.shape)} on {tensor.device}"
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"the storage of the {role} of a parameter of shape {tuple(param.shape)} has been released")
    return tensor if tensor.shape == param.shape else tensor.view(param.shape)
