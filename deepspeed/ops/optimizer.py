"""The base of the optimizers that unscale, clip, update and write back in one pass over memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from deepspeed.ops import fallback
from deepspeed.ops.moments import QuantizedMoment
from deepspeed.ops.native import ABSENT, BF16, BYTES, FLOATS, FP16, FP32, SCALES, Table
from deepspeed.ops.rounding import counter_at

Group = dict[str, Any]

# A row of the kernels' tables: parameter, gradient, 16-bit copy, first state, last state.
_COLUMNS = {
    "cpu": (FP32, FLOATS, BF16 | FP16 | ABSENT, FP32, FP32),
    "cuda": (FLOATS, FLOATS, BF16 | FP16 | ABSENT, FLOATS, FLOATS),
}
_WIDTH = len(_COLUMNS["cpu"])
# The kernels that round stochastically take each state with its scales, if it is in 8 bits, and then a counter.
_MOMENT = (FLOATS | BYTES, SCALES)
_LEAN_COLUMNS = dict.fromkeys(_COLUMNS, (FLOATS, FLOATS, BF16 | FP16 | ABSENT, *_MOMENT, *_MOMENT, ABSENT))
Counters = Mapping[Tensor, int] | None


@dataclass
class _Plan:
    """The checked work on those parameters of a group that have taken the same number of steps."""

    group: Group
    step: int
    states: list[dict[str, Any]]
    kernel: str
    table: Table
    written: list[Tensor]
    fallbacks: dict[tuple[Any, ...], list[fallback.Operands]]  # by device and dtypes


class OnePassOptimizer(torch.optim.Optimizer):
    """Parameters go to the kernel of their device if it takes them, else to its fallback in torch operations.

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
        """The kernel's fallback; see fallback.Update."""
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
        counters: Counters = None,
    ) -> Any:
        """Update the parameters that have a gradient. Bad input is refused before any of them changes.

        Args:
            closure: It computes the loss again, which is then returned.
            grads: Gradients by parameter, in place of `.grad`. They are only read.
            weights: 16-bit copies by parameter. An element that is not the rounded parameter counts as an edit, which
                the parameter adopts before the update. Afterwards the copy is the rounded result.
            grad_factor: It multiplies every gradient, to unscale and clip.
            counters: A number for each parameter, which asks for stochastic rounding of parameters and state that have
                fewer than 32 bits. A piece of a tensor gets the whole one's draws if its offset is added to the number.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.update(grads, weights, grad_factor, counters)
        return loss

    @torch.no_grad()
    def update(
        self,
        grads: Mapping[Tensor, Tensor] | None,
        weights: Mapping[Tensor, Tensor] | None,
        factor: float | Tensor,
        counters: Counters = None,
    ) -> None:
        """`step`, without the hooks that torch puts around it.

        Args:
            grads, weights, counters: As in `step`.
            factor: Its `grad_factor`.
        """
        for plan in [plan for group in self.param_groups for plan in self._plans(group, grads, weights, counters)]:
            self._run(plan, -factor if plan.group.get("maximize") else factor)

    def _plans(
        self,
        group: Group,
        grads: Mapping[Tensor, Tensor] | None,
        weights: Mapping[Tensor, Tensor] | None,
        counters: Counters,
    ) -> Iterator[_Plan]:
        self._check_options(group)
        by_step: dict[int, list[Any]] = defaultdict(list)
        all_states = self.state
        first = self.STATES[0]
        last = self.STATES[-1]
        for param in group["params"]:  # The only Python that runs for each parameter: keep it short.
            grad = param.grad if grads is None else grads.get(param)
            if grad is None:
                continue
            state = all_states[param]
            if type(state.get("step")) is not int or first not in state or last not in state:
                self._complete_state(group, param, state)
            weight = weights.get(param) if weights else None
            by_step[state["step"]] += (param, grad, weight, state[first], state[last], state)
        return self._plans_for(group, by_step, counters)

    def _plans_for(self, group: Group, by_step: Mapping[int, list[Any]], counters: Counters) -> Iterator[_Plan]:
        """by_step: for each count of steps taken, the rows of a table, each followed by its parameter's state."""
        for taken, rows in by_step.items():
            states = rows[_WIDTH :: _WIDTH + 1]
            del rows[_WIDTH :: _WIDTH + 1]
            yield self._plan(group, taken + 1, states, rows, counters)

    def _plan(
        self, group: Group, step: int, states: list[dict[str, Any]], rows: list[Any], counters: Counters
    ) -> _Plan:
        if counters is None:
            kernel = self.KERNEL
            table = Table(rows, _COLUMNS)
        else:
            kernel = f"{self.KERNEL}_lean"
            shift = counter_at(0, step)
            table = Table(_lean_rows(rows), _LEAN_COLUMNS)
            table.set_last_column([counters[param] + shift & 0xFFFFFFFF for param in rows[::_WIDTH]])
        fallbacks = defaultdict(list)
        for index in table.rejected:
            param, grad, weight = rows[index * _WIDTH : index * _WIDTH + 3]
            operands = self._operands(param, grad, weight, states[index])
            if counters is not None and param.dtype is not torch.float64:
                operands = operands._replace(counter=counter_at(counters[param], step))
            if param.numel():
                weight_dtype = None if weight is None else weight.dtype
                fallbacks[param.device, param.dtype, grad.dtype, weight_dtype].append(operands)
        written = rows[::_WIDTH] + [weight for weight in rows[2::_WIDTH] if weight is not None]
        return _Plan(group, step, states, kernel, table, written, fallbacks)

    def _operands(self, param: Tensor, grad: Tensor, weight: Tensor | None, state: dict[str, Any]) -> fallback.Operands:
        name = type(self).__name__
        if not (param.is_floating_point() and grad.is_floating_point()):
            raise TypeError(f"{name} cannot update a parameter of {param.dtype} with a gradient of {grad.dtype}")
        if grad.layout is not torch.strided:
            if not self.ACCEPTS_SPARSE:
                raise TypeError(f"{name} does not support sparse gradients")
            grad = grad.to_dense()
        if weight is not None and weight.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"{name}: the copy of a parameter in `weights` must be bf16 or fp16, not {weight.dtype}")
        return fallback.Operands(
            _shaped_like(param, param, "data"),
            _shaped_like(param, grad, "gradient"),
            None if weight is None else _shaped_like(param, weight, "16-bit copy"),
            [_shaped_like(param, state[key], key) for key in self.STATES],
        )

    def _run(self, plan: _Plan, grad_factor: float | Tensor) -> None:
        if plan.table.has_work:
            plan.table.step(plan.kernel, self._rule(plan.group, plan.step), grad_factor)
        # Autograd cannot see a kernel's writes, ours or torch's, and would run a stale graph over the new values.
        torch.autograd.graph.increment_version(plan.written)
        for operands in plan.fallbacks.values():
            fallback.run(functools.partial(self._update, plan.group, plan.step), operands, grad_factor)
        for state in plan.states:
            state["step"] = plan.step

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
        betas = group["betas"] if "betas" in self.defaults else (0, 0)
        if not (isinstance(betas, Collection) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"{name}: betas must be two numbers in [0, 1), not {betas!r}")

    def add_param_group(self, param_group: Group) -> None:
        """Check a group's options, and add it.

        Args:
            param_group: It has `params`, and the options that differ from the defaults.
        """
        options = {**self.defaults, **param_group}
        self._check_options(options)
        for key in ("lr", "eps", "weight_decay"):
            if key in self.defaults and (isinstance(options[key], str) or not options[key] >= 0):
                raise ValueError(f"{type(self).__name__}: {key} must be a number, 0 or more, not {options[key]!r}")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drop the gradients.

        Args:
            set_to_none: If false, they are filled with zeros. The default is `set_grad_none`.
        """
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's method, except that the fp32 state of a 16-bit parameter is not rounded.

        Args:
            state_dict: What `state_dict` returned.
        """
        super().load_state_dict(state_dict)
        # torch has cast the state to each parameter's dtype, which rounds the fp32 state of a 16-bit parameter.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, param in zip(saved["params"], group["params"], strict=True):
                dtype = self._state_dtype(param)
                state = state_dict["state"].get(index, {})
                if dtype != param.dtype:
                    for key in state.keys() & self.STATES:
                        self.state[param][key] = state[key].to(param.device, dtype, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        options = ("adam_w_mode", "fp32_optimizer_states", "set_grad_none")
        return {**super().__getstate__(), **{key: vars(self)[key] for key in options if key in vars(self)}}


def _lean_rows(rows: list[Any]) -> list[Any]:
    lean: list[Any] = []
    for start in range(0, len(rows), _WIDTH):
        param, grad, weight, first, last = rows[start : start + _WIDTH]
        if weight is not None and param.dtype is not torch.float32:
            raise TypeError(f"only fp32 parameters can have both `weights` and `counters`, and one is {param.dtype}")
        lean += (param, grad, weight, *_with_scales(first), *_with_scales(last), None)
    return lean


def _with_scales(state: Tensor) -> tuple[Tensor, Tensor | None]:
    return (isinstance(state, QuantizedMoment) and state.parts()) or (state, None)


def _shaped_like(param: Tensor, tensor: Tensor, role: str) -> Tensor:
    if tensor.numel() != param.numel() or tensor.device != param.device:
        raise ValueError(
            f"a parameter has shape {tuple(param.shape)} on {param.device}, "
            f"but its {role} has shape {tuple(tensor.shape)} on {tensor.device}"
        )
    if tensor.numel() and not tensor.untyped_storage().nbytes() and not isinstance(tensor, QuantizedMoment):
        raise ValueError(f"the storage of the {role} of a parameter of shape {tuple(param.shape)} has been released")
    return tensor if tensor.shape == param.shape else tensor.view(param.shape)
