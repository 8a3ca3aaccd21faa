"""The profiler: hooks that follow which modules are running, and the figures that result."""

import collections
import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from deepspeed._utils.timer import milliseconds
from deepspeed._utils.torch_internals import in_backward, without_dynamo

from . import report
from .counter import counting
from .units import duration_to_string, flops_to_string, macs_to_string, number_to_string, params_to_string

__all__ = [
    "FlopsProfiler",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]

_WHOLE = 0  # The account of everything. A module's is its id, since modules may define equality.


class FlopsProfiler:
    """Adds up the forward passes between `start_profile` and `stop_profile`. Backward and recomputation do not count.

    Args:
        model: The model to watch.
        ds_engine: It adds its sizes and the times of its last update to the report.
        recompute_fwd_factor: The share of forward that backward repeats, for the report's figures of backward.
    """

    def __init__(self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0) -> None:
        self.model = model
        self.ds_engine = ds_engine
        self.recompute_fwd_factor = recompute_fwd_factor
        self._undo = contextlib.ExitStack()
        self._ignored: Collection[type] = ()
        self._running: list[int] = []
        self._starts: list[float] = []
        self._counts: dict[Any, dict[Any, int]] = {}  # The running counter's.
        self._flops: collections.Counter[int] = collections.Counter()  # Those of the counters before it.
        self._seconds: dict[int, float] = collections.defaultdict(float)
        self.started = False

    def start_profile(self, ignore_list: Collection[type] | None = None) -> None:
        """Start counting from zero.

        Args:
            ignore_list: Modules of these classes get no figures of their own. Their work is their parent's.
        """
        self.stop_profile()
        self.reset_profile()
        self._ignored = ignore_list or ()
        self.resume_profile()

    @without_dynamo
    def resume_profile(self) -> None:
        """Go on after `stop_profile`, adding to the figures."""
        self.stop_profile()
        for module in self.model.modules():
            if type(module) not in self._ignored and not isinstance(module, torch.jit.ScriptModule):
                self._undo.enter_context(module.register_forward_pre_hook(self._enter))
                self._undo.enter_context(module.register_forward_hook(self._leave, always_call=True))
        self._counts = self._undo.enter_context(counting(self._running))
        self.started = True

    @without_dynamo
    def stop_profile(self) -> None:
        """Take the hooks off. The figures last until the next start or reset."""
        self._undo.close()
        self._flops.update({account: sum(counts.values()) for account, counts in self._counts.items()})
        self._counts = {}
        self.started = False
        self._running.clear()
        self._starts.clear()

    end_profile = stop_profile

    def reset_profile(self) -> None:
        """Set all figures to zero."""
        for figures in (self._counts, self._flops, self._seconds):
            figures.clear()

    def _enter(self, module: nn.Module, args: Any) -> None:
        if not in_backward():
            accounts = [id(module)] if self._running else [_WHOLE, id(module)]
            self._running += accounts
            self._starts += [milliseconds()] * len(accounts)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running[-1:] == [id(module)] and not in_backward():  # An earlier hook may have raised.
            now = milliseconds()
            for _ in range(2 if len(self._running) == 2 else 1):
                account = self._running.pop()
                start = self._starts.pop()
                if account not in self._running:
                    self._seconds[account] += (now - start) / 1000

    def _flops_of(self, account: int) -> int:
        return self._flops[account] + sum(self._counts.get(account, {}).values())

    def get_total_flops(self, as_string: bool = False) -> Any:
        """The floating-point operations so far.

        Args:
            as_string: Return text with a unit, and not a number.
        """
        return number_to_string(self._flops_of(_WHOLE)) if as_string else self._flops_of(_WHOLE)

    def get_total_macs(self, as_string: bool = False) -> Any:
        """The multiply-accumulates so far, taken as half of the operations.

        Args:
            as_string: Return text with a unit, and not a number.
        """
        macs = self.get_total_flops() // 2
        return macs_to_string(macs) if as_string else macs

    def get_total_duration(self, as_string: bool = False) -> Any:
        """The seconds that the forward passes have taken.

        Args:
            as_string: Return text with a unit, and not a number.
        """
        seconds = self._seconds.get(_WHOLE, 0.0)
        return duration_to_string(seconds) if as_string else seconds

    def get_total_params(self, as_string: bool = False) -> Any:
        """The number of elements in the model's parameters.

        Args:
            as_string: Return text with a unit, and not a number.
        """
        return params_to_string(_params(self.model)) if as_string else _params(self.model)

    def _tree(self, name: str, module: nn.Module, seen: set[int]) -> report.Node:
        """A module that is never called, such as a list, has its children's sums. A shared one appears once."""
        seen.add(id(module))
        children = [self._tree(key, child, seen) for key, child in module.named_children() if id(child) not in seen]
        flops = sum(child.flops for child in children)
        seconds = sum(child.seconds for child in children)
        if id(module) in self._seconds:
            flops = self._flops_of(id(module))
            seconds = self._seconds[id(module)]
        return report.Node(name, type(module).__name__, _params(module), flops, seconds, children)

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: str | os.PathLike | None = None,
    ) -> None:
        """Print the totals, and the costliest classes of modules.

        Args:
            profile_step: The step that the report names.
            module_depth: How deep in the module tree to list the costliest classes, or -1 for all depths.
            top_modules: How many classes to list at each depth.
            detailed: Also list every module.
            output_file: Write the report to this file, and not to stdout.
        """
        root = self._tree("model", self.model, set())
        root = root._replace(flops=self.get_total_flops(), seconds=self.get_total_duration())
        parts = [report.totals(root, profile_step, self.ds_engine, self.recompute_fwd_factor)]
        parts += [report.costliest(root, module_depth, top_modules), *([report.modules(root)] if detailed else [])]
        if not output_file:
            print(*parts, sep="\n\n", flush=True)
            return
        os.makedirs(os.path.dirname(os.path.abspath(output_file)), exist_ok=True)
        with open(output_file, "w") as file:
            print(*parts, sep="\n\n", file=file)

    def print_model_aggregated_profile(self, module_depth: int = -1, top_modules: int = 1) -> None:
        """Print only the costliest classes of modules.

        Args:
            module_depth: How deep in the module tree to list the costliest classes, or -1 for all depths.
            top_modules: How many classes to list at each depth.
        """
        print(report.costliest(self._tree("model", self.model, set()), module_depth, top_modules), flush=True)


def _params(module: nn.Module) -> int:
    return sum(param.ds_numel if hasattr(param, "ds_numel") else param.numel() for param in module.parameters())


def get_model_profile(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | os.PathLike | None = None,
    ignore_modules: Collection[type] | None = None,
    mode: str = "forward",
) -> tuple[Any, Any, Any]:
    """The FLOPs, MACs and parameters of one evaluation of a model.

    Args:
        model: It runs in evaluation mode, and gets its own mode back.
        input_shape: The shape of a tensor of zeros to run it on, in place of `args`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        print_profile: Print the report too.
        detailed: Also list every module.
        module_depth: How deep in the module tree to list the costliest classes, or -1 for all depths.
        top_modules: How many classes to list at each depth.
        warm_up: How often to run it before counting.
        as_string: Return text with a unit, and not a number.
        output_file: Write the report to this file, and not to stdout.
        ignore_modules: Modules of these classes get no figures of their own.
        mode: Call the model ("forward"), or its "generate".
    """
    if mode not in ("forward", "generate"):
        raise ValueError(f'mode must be "forward" or "generate", not {mode!r}')
    if input_shape is not None and args:
        raise ValueError("input_shape stands for the positional arguments, so it cannot be given with args")
    if input_shape is not None:
        like = next(model.parameters(), torch.empty(0))
        args = [torch.zeros(tuple(input_shape), dtype=like.dtype, device=like.device)]
    if not args and not kwargs:
        raise ValueError("get_model_profile needs the model's inputs: give input_shape, args or kwargs")
    run: Any = model if mode == "forward" else model.generate
    profiler = FlopsProfiler(model)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            for _ in range(warm_up):
                run(*args, **(kwargs or {}))
            profiler.start_profile(ignore_modules)
            run(*args, **(kwargs or {}))
    finally:
        profiler.stop_profile()
        for module, training in modes:  # Parents come first, and `train` may do more than set the flag.
            module.train(training)
    if print_profile:
        profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
    return profiler.get_total_flops(as_string), profiler.get_total_macs(as_string), profiler.get_total_params(as_string)
