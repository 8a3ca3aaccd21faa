"""Parameters that several stages have. The copies start equal and get the same gradient, so they stay equal.

Stages shard their gradients differently, so a tied gradient is kept in full, outside ZeRO, until it is summed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from deepspeed._comm import collectives as comm
from deepspeed._comm.grid import Group, group_of
from deepspeed._comm.host import by_rank, host_group

from .topology import PipelineParallelGrid

# Returns a tie's parameters on this stage. It is called each time, since an adapter may have added some.
Finder = Callable[[], list[Tensor]]


def _refuse_gradient(name: str, _: Tensor) -> None:
    raise RuntimeError(
        f"this stage uses the parameter {name}, but none of its layers has it, so its copy would never be updated. "
        "Use it in a module that holds it, or through a TiedLayerSpec"
    )


class Ties:
    def __init__(
        self, grid: PipelineParallelGrid, wanted: Sequence[tuple[str, set[int], Finder]], foreign: dict[Tensor, str]
    ) -> None:
        """Collective. Every rank lists each tie: its name, its stages, and what finds the parameters on those.

        foreign: other stages' parameters that exist in this process too, by name.
        """
        self._foreign = foreign
        self._ties = []
        self._sums: dict[Tensor, Tensor] = {}
        groups = {}
        for name, stages, find in wanted:
            key = tuple(sorted(stages))
            mine = grid.stage_id in stages
            if len(key) > 1 and key not in groups:
                groups[key] = group_of(map(grid.pp_group.__getitem__, key) if mine else grid.pp_group)
            if len(key) > 1 and mine:
                self._ties.append((name, groups[key], find))

    def __bool__(self) -> bool:
        return bool(self._ties)

    def members(self) -> list[tuple[Tensor, Group]]:
        """Each tied parameter of this stage, with the group of the stages that have it."""
        return [(param, group) for _, group, find in self._ties for param in find()]

    def equalize(self) -> None:
        """Collective. Give every copy the values of the first stage that holds the parameter."""
        for name, group, find in self._ties:
            host = host_group(group)
            params = find()
            found = host.exchange(str([(tuple(param.shape), param.dtype, param.requires_grad) for param in params]))
            if len(set(found)) > 1:
                where = by_rank(zip(host.ranks, found, strict=True))
                raise ValueError(f"the copies of {name} differ in shape, dtype or requires_grad:{where}")
            for param in params:
                values = param.detach().contiguous()
                comm.broadcast(values, host.ranks[0], group)
                param.detach().copy_(values)

    @contextlib.contextmanager
    def collecting(self, dtype: torch.dtype | None) -> Iterator[None]:
        """Collect the gradients of tied parameters during a batch. They add up in `dtype`, if one is given."""

        def take(param: Tensor) -> None:
            grad = param.grad
            param.grad = None
            if grad is not None and param in self._sums:
                self._sums[param].add_(grad)
            elif grad is not None:
                self._sums[param] = grad.to_dense().to(dtype if dtype and grad.is_floating_point() else grad.dtype)

        with contextlib.ExitStack() as stack:
            stack.callback(self._sums.clear)
            for param, name in self._foreign.items():
                if param.requires_grad:
                    stack.enter_context(param.register_hook(functools.partial(_refuse_gradient, name)))
            for _, group, find in self._ties:
                for param in find():
                    vars(param)["ds_pipe_replicated"] = group.rank() > 0  # The norm counts the first copy alone.
                    if param.requires_grad:
                        stack.enter_context(param.register_post_accumulate_grad_hook(take))
            yield

    def reduce(self, dtype: torch.dtype | None, options_of: Callable[[Tensor], str]) -> None:
        """Collective. Sum over the stages into `param.grad`, which stays None if no stage used the parameter."""
        for name, group, find in self._ties:
            host = host_group(group)
            params = find()
            reports = host.exchange([(param in self._sums, options_of(param)) for param in params])
            if len(set(map(len, reports))) > 1:
                raise ValueError(f"the copies of {name} no longer have the same parameters; change them on every stage")
            for param, *copies in zip(params, *reports, strict=True):
                used, options = zip(*copies, strict=True)
                if len(set(options)) > 1:
                    where = by_rank(zip(host.ranks, options, strict=True))
                    raise ValueError(f"the copies of {name} would drift apart, as their optimizers differ:{where}")
                if any(used):
                    wide = dtype if dtype and param.is_floating_point() else param.dtype
                    total = self._sums.pop(param) if param in self._sums else torch.zeros_like(param, dtype=wide)
                    total = total.contiguous()
                    comm.all_reduce(total, group=group)
                    param.grad = total.to(param.dtype)
