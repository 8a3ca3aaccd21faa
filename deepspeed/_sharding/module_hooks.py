"""The module hooks of stage 3. They live on the modules, so calls that bypass the engine work too.

Saved modules name `_nothing`, `_inert` and `_load_own_ranges`, so those three must keep their names.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from deepspeed._utils.torch_internals import hook_entry, in_backward
from deepspeed._utils.turns import in_turn
from deepspeed._utils.wrappers import plain_parameters

from . import torch_patches
from .claims import checksum
from .coordinator import Coordinator, coordinator_of
from .dispatch import standing_for
from .group import ParameterGroup, Policy
from .parameter import ShardedParameter, State, record_of, sharded_error
from .references import remembered_ids
from .saved_weights import hide_from_compiler, start_handles, stop_handles


def _nothing(*_: Any) -> None:
    """What a hook becomes in a copy of its module, which is a plain module."""


def _inert() -> Any:
    return _nothing


class TransientHook(functools.partial):
    """A hook that is left behind when its module is copied or saved."""

    def __reduce__(self) -> Any:
        return _inert, ()


class ForwardHooks:
    """The two hooks around one module's forward. They unshard its groups, and make the outermost call a pass.

    `covered` are the hooks further down whose groups these unshard as well. They are taken off while the module runs,
    so that Python runs for each block and not for each module, and a compiled block has no hook inside it. They are
    there again for a direct call or a recomputation.

    begin_pass: opens the model's pass for a forward of the named module.
    """

    def __init__(
        self,
        name: str,
        groups: Sequence[ParameterGroup],
        covered: Sequence["ForwardHooks"],
        coordinator: Coordinator,
        policy: Policy,
        begin_pass: Callable[[str], None],
    ) -> None:
        self.is_root = False
        self._name = name
        self._groups = groups
        self._coordinator = coordinator
        self._policy = policy
        self._begin_pass = begin_pass
        # Each entry is a dict in which torch keeps a hook, the hook's key there, and whether it runs last.
        self._entries: list[tuple[Any, int, bool]] = []
        self._covered = [entry for hooks in covered for entry in hooks._entries]
        self._lifted: list[tuple[Any, int, bool, Any]] = []
        self._calls = 0
        self._owns_pass = False  # The outermost of its calls opened the pass.
        self._has_handles = False
        self._handling: BaseException | None = None

    def attach(self, module: nn.Module) -> list[Any]:
        enter, leave = _eager_methods()
        # The first must precede hooks such as weight_norm's, which read the weights. The second must also run after
        # an exception, because that is how a recomputation ends.
        before = module.register_forward_pre_hook(TransientHook(enter, self), prepend=True)
        after = module.register_forward_hook(TransientHook(leave, self), always_call=True)
        self._entries = [(*hook_entry(before), False), (*hook_entry(after), True)]
        return [before, after]

    def enter(self, *_: Any) -> None:
        coordinator = self._coordinator
        # A running module may be another thread's. Only the root waits for that, since a forward may hand a child to
        # a thread of its own.
        if self.is_root or not coordinator.usage.running:
            if in_backward():
                self._policy.join_backward()
            else:
                self._enter_outermost()
        self._calls += 1
        coordinator.calls.append(self._end_call)
        coordinator.push(self._groups)
        if self._calls == 1:
            self._lifted = [(table, key, last, table.pop(key)) for table, key, last in self._covered if key in table]

    @in_turn
    def _enter_outermost(self) -> None:
        if self._coordinator.usage.running:
            return
        self._begin_pass(self._name)
        self._owns_pass = True
        self._handling = sys.exc_info()[1]
        if torch.is_grad_enabled() and not self._policy.stays_gathered:
            self._has_handles = start_handles(self._coordinator.ledger, self._policy)

    def leave(self, *_: Any) -> None:
        if not self._calls:  # An earlier hook raised before `enter` ran, or the pass was abandoned.
            return
        coordinator = self._coordinator
        ends_pass = self._owns_pass and self._calls == 1
        failed = sys.exc_info()[1] is not self._handling
        coordinator.calls.remove(self._end_call)
        self._end_call()
        coordinator.usage.pop()
        if ends_pass:
            coordinator.leave(failed)

    def _end_call(self) -> None:
        self._calls -= 1
        if self._calls:
            return
        for table, key, last, hook in self._lifted:
            table[key] = hook
            if len(table) > 1:
                table.move_to_end(key, last=last)
        if self._has_handles:
            stop_handles()
        self._lifted = []
        self._owns_pass = False
        self._has_handles = False
        self._handling = None


@functools.cache
def _eager_methods() -> tuple[Callable[..., None], Callable[..., None]]:
    """The compiler must not look into the hooks. Telling it so imports it, which is slow, so this is done late."""
    hide_from_compiler()
    return torch.compiler.disable(ForwardHooks.enter), torch.compiler.disable(ForwardHooks.leave)


class ModelHooks:
    """The forward hooks of one model. `is_whole` says whether a module unshards its whole subtree."""

    def __init__(
        self,
        root: nn.Module,
        coordinator: Coordinator,
        policy: Policy,
        begin_pass: Callable[[str], None],
        is_whole: Callable[[nn.Module], bool],
    ) -> None:
        self._root = root
        self._is_whole = is_whole
        self._shared = (coordinator, policy, begin_pass)
        self.handles: list[Any] = []  # Clients remove these, to generate with a gathered model.

    def attach(self) -> None:
        """Hook every module that has a sharded parameter in it or below it, since any of them may be called first."""
        self.detach()
        torch_patches.install()
        torch_patches.install_for_forwards()
        remembered = remembered_ids(self._root)
        done: dict[nn.Module, tuple[list[ParameterGroup], list[ForwardHooks]]] = {}

        def visit(module: nn.Module, name: str) -> tuple[list[ParameterGroup], list[ForwardHooks]]:
            """Return the groups of a subtree, and the hooks in it that hooks above could cover."""
            if module in done:
                return done[module]
            done[module] = [], []
            below = [visit(child, f"{name}.{key}") for key, child in module.named_children()]
            _note_places(module, remembered)
            params = [*plain_parameters(module, self._is_whole(module)), *vars(module).get("_ds_external", ())]
            own = list(dict.fromkeys(record.group for record in map(record_of, params) if record and record.group))
            groups = list(dict.fromkeys([*own, *(group for groups, _ in below for group in groups)]))
            if groups:
                covers = len(groups) == 1 or len(groups) == len(own)
                covered = [hooks for _, inner in below for hooks in inner] if covers else []
                hooks = ForwardHooks(name, groups if covers else own, covered, *self._shared)
                hooks.is_root = module is self._root
                self.handles += hooks.attach(module)
                accept_full_weights(module)
                done[module] = groups, [*covered, hooks]
            return done[module]

        visit(self._root, type(self._root).__name__)

    def detach(self) -> None:
        for handle in self.handles:
            handle.remove()
        self.handles = []


def _note_places(module: nn.Module, remembered: set[int]) -> None:
    """Tell each parameter of the module where its alias goes.

    One that the model remembers stays in its module, so that it keeps its identity, and each use takes the slow path.
    """
    table = module._parameters
    for name, param in table.items():
        if record := record_of(param):
            others = [(known, key) for known, key in record.places if known is not table or key != name]
            record.places = [(known, key) for known, key in others if record_of(known.get(key)) is record]
            record.places.append((table, name))
            if id(record.param) in remembered:
                record.places = []


def accept_full_weights(module: nn.Module) -> None:
    """Let `load_state_dict` fill the module's sharded parameters."""
    if not any(getattr(hook, "hook", None) is _load_own_ranges for hook in module._load_state_dict_pre_hooks.values()):
        module.register_load_state_dict_pre_hook(_load_own_ranges)


def _load_own_ranges(module: nn.Module, state: dict, prefix: str, metadata: dict, *reports: Any) -> None:
    """Each rank takes its own range, with no communication, and leaves torch a copy that does nothing."""
    errors = reports[-1]
    for name, param in module._parameters.items():
        record = record_of(param)
        values = state.get(prefix + name)
        if record is None or record.state not in (State.SHARDED, State.PENDING) or not torch.is_tensor(values):
            continue
        if metadata.get("assign_to_params_buffers"):
            raise sharded_error(record, "replaced by load_state_dict(assign=True)")
        if standing_for(values) is not record and (error := _load(record, values)):
            errors.append(f"size mismatch for {prefix}{name}: {error}")
        state[prefix + name] = param


def _load(record: ShardedParameter, values: torch.Tensor) -> str | None:
    source = standing_for(values)
    if source and source.is_hidden:
        values = source.param.detach().clone()
    if values.shape != record.shape:
        return f"got {tuple(values.shape)}, need {tuple(record.shape)}"
    coordinator = coordinator_of(record.ledger)
    # Once the model has an engine, other ranks may still be evaluating or saving it when this one begins to load.
    coordinator.before_writing(always=record.buffer.packed and not record.ledger.loaded)
    if record.state is State.PENDING:  # The load overwrites the edit.
        coordinator.explicit.close(record)
    record.keep(values.detach())
    record.ledger.loaded[record.key] = checksum(values.to(record.dtype))
    return None
