"""Runs an optimizer's post-hooks once the update has reached the model, which is when they run in one process.

Inside the optimizer's `step` only masters have changed. A hook that clamped a weight there would be overwritten, and
one that averaged the weights would read old values.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from deepspeed._utils.torch_internals import get_grad, post_hook_table, set_grad


class LatePostHooks:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._arguments: tuple[Any, ...] | None = None  # Those that torch would have passed.
        self._grads: dict[Tensor, Tensor] = {}

    @property
    def are_due(self) -> bool:
        return self._arguments is not None

    @contextlib.contextmanager
    def held_back(self, masters: Collection[Tensor]) -> Iterator[None]:
        """The context of the calls of the optimizer in one update."""
        table = post_hook_table(self._optimizer)
        hooks = dict(table)

        def note(*arguments: Any) -> None:
            self._arguments = arguments
            self._grads |= {master: grad for master in masters if (grad := get_grad(master)) is not None}

        # The hooks keep their keys, since a handle may be removed meanwhile.
        table.update(dict.fromkeys(hooks, note))
        try:
            yield
        except BaseException:
            self._forget()
            raise
        finally:
            table.update({key: hook for key, hook in hooks.items() if key in table})

    def run(self) -> None:
        """The hooks find the gradients that the step had."""
        assert self._arguments is not None
        try:
            for master, grad in self._grads.items():
                set_grad(master, grad.to(master.device, master.dtype))
            for hook in list(post_hook_table(self._optimizer).values()):
                hook(*self._arguments)
        finally:
            self._forget()

    def _forget(self) -> None:
        for master in self._grads:
            set_grad(master, None)
        self._arguments = None
        self._grads = {}
