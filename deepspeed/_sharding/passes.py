"""The forward and backward passes of one model, and the plan of each kind."""

from collections.abc import Sequence

import torch

from deepspeed._utils.torch_internals import in_backward

from .coordinator import Coordinator
from .parameter import ShardedParameter, check_loaded
from .plan import Plan, Task
from .reports import Pass
from .window import Window


class Passes:
    def __init__(self, coordinator: Coordinator, window: Window, trains: bool) -> None:
        self.coordinator = coordinator
        self.window = window
        self.trains = trains
        self.key = coordinator.ledger.register(self)
        coordinator.fence_collectives()
        self._plans: dict[Pass, Plan] = {}
        self._first_backward: Sequence[Task] = ()
        self._unchecked: Sequence[ShardedParameter] = ()

    def reset(self, records: Sequence[ShardedParameter], first_backward: Sequence[Task]) -> None:
        """Forget the plans, because the model's groups or buckets have changed.

        first_backward: a guess at the order of the first backward, which spares it its agreements if it is right.
        """
        self._plans.clear()
        self._first_backward = first_backward
        self._unchecked = records

    def backward(self, reducing: bool, is_last: bool = False) -> Pass:
        return Pass("backward", backward=True, trains=reducing, is_last=is_last or self.window.at_boundary())

    def plan(self, kind: Pass) -> Plan:
        kind = kind._replace(is_last=False)
        if kind not in self._plans:
            if kind.backward:
                self._plans[kind] = Plan(self._first_backward, is_backward=True)
            else:
                self._plans[kind] = Plan(backward_follows=kind.trains)
        return self._plans[kind]

    def begin_forward(self, name: str) -> None:
        """Open the pass for a forward of the named module. Each module that is called first has a plan of its own."""
        self.coordinator.recover()
        check_loaded(self._unchecked)
        self._unchecked = ()
        self.coordinator.enter(self, Pass(f"forward of {name}", backward=False, trains=torch.is_grad_enabled()))

    def join_backward(self) -> None:
        """From inside autograd, be in this model's backward pass until the running backward ends."""
        if not self.coordinator.ledger.depth:
            self.coordinator.join_backward(
                self, self.backward(self.trains and self.window.reduces_now(True), not self.trains)
            )

    def end_forward(self) -> None:
        """Leave a forward that is still open when the program calls for a backward or an update.

        Either a KeyboardInterrupt has ended it unseen, or the model trains inside it. In that case the rest of the
        forward gathers what it uses as any code outside a pass does.
        """
        if self.coordinator.calls and not in_backward():
            self.coordinator.abandon()
