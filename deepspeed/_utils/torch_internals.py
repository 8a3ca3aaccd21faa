"""Every use of torch's private interface, so that a new torch can break only this file."""

import contextlib
import ctypes
import datetime
import functools
import itertools
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])
SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

plain_tensor_ops = torch._C.DisableTorchFunctionSubclass
without_dynamo = torch._disable_dynamo
# These reach past any `data` property of a subclass.
get_data: Callable[[torch.Tensor], torch.Tensor] = vars(torch._C.TensorBase)["data"].__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = vars(torch._C.TensorBase)["data"].__set__
get_grad: Callable[[torch.Tensor], torch.Tensor | None] = vars(torch._C.TensorBase)["grad"].__get__
set_grad: Callable[[torch.Tensor, torch.Tensor | None], None] = vars(torch._C.TensorBase)["grad"].__set__
no_torch_function: Any = torch._C._disabled_torch_function_impl
share_storage: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
make_subclass: Any = torch.Tensor._make_subclass
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
CastNode = torch._C._functions.ToCopyBackward0  # type: ignore[attr-defined]
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
# Inside `making_aliases`, autograd passes the gradient of the result on as it is, but does not count it as a view: it
# has a version of its own, and does not refer to its source. This is the operator without its Python wrapper.
differentiable_alias: Callable[[torch.Tensor], torch.Tensor] = torch.ops.aten.alias.default._op
_UNREADABLE = torch._C.DispatchKey.Negative
_VIEW_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
# The beginnings of the names of operators that take only the geometry of a tensor, or give the same tensor again.
_NEED_NO_VALUES = ("_has_", "_new_", "alias", "detach", "empty", "full_like", "is_", "requires_grad_", "size", "stride")
version_of: Callable[[torch.Tensor], int] = vars(torch._C.TensorBase)["_version"].__get__
PICKLING_METHOD = "_reduce_ex_internal"  # The method of a tensor in which every way of pickling it ends.
END_OF_COALESCING = "_end_coalescing"  # The method of a process group that gives the one work of a batch.
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def _read_use_count(address: int) -> int:
    """torch 2.6 has its own function only in builds with CUDA. The count follows the object's virtual table."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


_storage_use_count = getattr(torch._C, "_storage_Use_Count", _read_use_count)


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors lie on a storage, counting those that only autograd or a collective holds."""
    return _storage_use_count(storage._cdata) - 1


_ALIAS_GUARDS: tuple[Callable[[], Any], ...] = (
    functools.partial(torch._C._InferenceMode, False),
    functools.partial(torch._C._ExcludeDispatchKeyGuard, _VIEW_TRACKING | torch._C.DispatchKeySet(_UNREADABLE)),
    plain_tensor_ops,
    torch._C._DisableFuncTorch,
)


class making_aliases:
    """A context for the core's own tensors. Autograd records, and no subclass or `torch.func` transform sees them.

    A view of an unreadable tensor is just that here, and fetches nothing.
    """

    def __enter__(self) -> None:
        self._guards: list[Any] = []
        for make in _ALIAS_GUARDS:  # Each is entered before the next is made, since some take effect when made.
            self._guards.append(make())
            self._guards[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


def own_storage(view: torch.Tensor) -> torch.Tensor:
    """The same memory under a storage of its own, which holds just the elements of the view."""
    if not view.numel() or view.device.type == "meta":
        return view.detach()
    first = int(view.storage_offset())
    extent = 1 + sum([(size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)])
    storage = _slice_of(view.untyped_storage(), first * view.itemsize, extent * view.itemsize)
    with torch._C._InferenceMode(False), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def _slice_of(whole: torch.UntypedStorage, start: int, nbytes: int) -> torch.UntypedStorage:
    """A part of a storage. torch.multiprocessing knows nothing of parts, so both are taught how to be sent."""
    part = whole[start : start + nbytes]
    vars(part)["_share_cuda_"] = functools.partial(_share_part_on_gpu, whole, start, nbytes)
    for method in ("_share_fd_cpu_", "_share_filename_cpu_"):
        if method not in vars(whole):
            vars(whole)[method] = functools.partial(_share_copy, weakref.ref(whole), method)
    return part


def _share_part_on_gpu(whole: torch.UntypedStorage, start: int, nbytes: int) -> tuple[Any, ...]:
    """CUDA's allocator makes a handle only for the address at which an allocation begins."""
    device, handle, _, offset, *bookkeeping = whole._share_cuda_()
    return device, handle, nbytes, offset + start, *bookkeeping


def _share_copy(reference: "weakref.ref[torch.UntypedStorage]", method: str) -> Any:
    """torch shares host memory by moving it, which would leave the parts of this storage on freed memory."""
    whole = reference()
    assert whole is not None
    copy = whole.clone()
    # torch goes on to count the receiver as a user of the memory. This also keeps the copy until it has been sent.
    vars(whole)["_shared_incref"] = copy._shared_incref
    return getattr(copy, method)()


def referent(reference: "weakref.ref[_T]") -> _T | None:
    """The tensor or storage behind a weak reference. If only C++ held it, older torches must be told that we do now."""
    found = reference()
    if found is not None and hasattr(found, "_fix_weakref"):
        found._fix_weakref()
    return found


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class carries out its operators itself, so that its own memory need not hold its values."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def cast_from_alias_of(cast: torch.Tensor) -> torch.Tensor | None:
    """For the result of a cast, the trainable leaf whose `differentiable_alias` was cast, if there is one."""
    source = cast.grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    if type(source).__name__ != "AliasBackward0":
        return None
    return getattr(source.next_functions[0][0], "variable", None)  # type: ignore[union-attr]


def _nodes_behind(tensor: torch.Tensor, stops: Container[Any] = ()) -> Iterator[Any]:
    seen = set()
    waiting = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node not in stops:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def leaves_behind(tensor: torch.Tensor, stops: Container[Any] = ()) -> list[tuple[torch.Tensor, Any]]:
    """The leaves that a gradient of the tensor would reach without passing `stops`, each with its accumulator."""
    return [(node.variable, node) for node in _nodes_behind(tensor, stops) if type(node).__name__ == "AccumulateGrad"]


def graph_clock() -> int:
    return torch._C._autograd._get_sequence_nr()


def reaches_before(tensor: torch.Tensor, moment: int) -> bool:
    """Whether the tensor's graph has an operation from before that reading of `graph_clock`."""
    return any(node._sequence_nr() < moment for node in _nodes_behind(tensor))


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    with plain_tensor_ops():
        return bool(tensor._backward_hooks)


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Turn one object into another, class and all, for everyone who holds it. `other` is spent."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__ = type(other)
    other.__class__ = type(tensor)
    vars(tensor).clear()


def move_to_own_memory(storage: torch.UntypedStorage) -> bool:
    """Let every tensor on a storage keep its values, whatever happens to the memory. False if this torch cannot."""
    if storage.device.type == "cpu" and storage.is_shared():  # It moved when it was sent to another process.
        return True
    if swap := getattr(storage, "_swap_data_ptr_", None):
        swap(storage.clone())
        vars(storage).pop("_share_cuda_", None)
    return swap is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def unrecorded(function: _F) -> _F:
    """Hide the core's own work from `torch.func` transforms, and from selective checkpointing.

    The latter needs the same operations in a forward and in its recomputation.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        modes = _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else ()
        with torch._C._DisableFuncTorch():
            if not modes or all(type(mode).__module__ != "torch.utils.checkpoint" for mode in modes):
                return function(*args, **kwargs)
            with _disable_current_modes():
                return function(*args, **kwargs)

    return call  # type: ignore[return-value]


def replace_inner_function(decorated: Any, replacement: Callable[..., Any]) -> None:
    """Change what a decorator's wrapper calls, and so reach code that has imported the wrapper by name already.

    `replacement` gets the function that it replaces as its first argument.
    """
    original = decorated.__wrapped__
    [cell] = [cell for cell in decorated.__closure__ if cell.cell_contents is original]
    cell.cell_contents = functools.partial(replacement, original)


def before_functional_collectives(callback: Callable[[dist.ProcessGroup, str], None]) -> object:
    """Call this with the group and the name ahead of each collective of DTensor or compiled code. Keep the result.

    Those are operators, which reach a group in C++. Tracing ends above the dispatch key that is taken here.
    """
    key = torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)

    def call(operator: Any, place: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not keys.has(torch._C.DispatchKey.Meta):
            group = args[place]
            if isinstance(group, str):
                group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
            # A kernel runs with autograd's keys switched off, and leaving inference mode switches them on.
            with torch.inference_mode(False), torch.no_grad():
                callback(group, operator._opname)
        return operator.redispatch(keys & below, *args, **kwargs)

    library = torch.library.Library("_c10d_functional", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "_c10d_functional" and name.startswith(("all_", "broadcast", "reduce_")):
            operator = getattr(torch.ops._c10d_functional, name).default
            place = [argument.name for argument in operator._schema.arguments].index("group_name")
            library.impl(name, functools.partial(call, operator, place), key.name, with_keyset=True)
    return library


def mark_unreadable(tensor: torch.Tensor, message: str) -> None:
    """Make operators pass it to the callback of `before_unreadable_operands`, and a request for its address raise.

    The mark is torch's bit for a negation that is still to be done, the only dispatch key that Python can set and that
    an assignment to `.data` carries along. Only builds with CUDA let us choose the error's message.
    """
    if tensor.device.type == "meta":  # It has no values to misread, and `.data` would refuse it with another key.
        return
    torch._C._set_neg(tensor, True)
    if explain := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        explain(tensor.untyped_storage()._cdata, message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)


def before_unreadable_operands(replace: Callable[[Any, str | None], Any]) -> object:
    """Operators use `replace(argument, problem)` for each argument, if one is unreadable. Keep the result.

    torch clones a negated operand, except for views and for the few operators that are registered for that key, among
    them `clone`. So those are the ones to take over. `problem` says why other memory cannot stand in, if it cannot.
    """
    below = torch._C._dispatch_keyset_full_after(_UNREADABLE)

    def call(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        problems = {id(each): "written by a kernel" for each in written_arguments(operator, args, kwargs)}
        if operator is torch.ops.aten.as_strided.default:
            problems[id(args[0])] = "read by its strides"
        # A kernel runs with autograd's keys switched off, and leaving inference mode switches them on.
        with torch.inference_mode(False), torch.no_grad():
            operands = [replace(each, problems.get(id(each))) for each in args]
        if operator is torch.ops.aten._reshape_alias.default and operands[0] is not args[0]:
            return operands[0].reshape(operands[1])  # The strides were worked out for the unreadable tensor.
        if operator is torch.ops.aten.copy_.default:
            operands[1] = torch.as_tensor(operands[1])  # A scalar has been unwrapped on its way here.
        return operator.redispatch(keys & below, *operands, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    # An assignment to `.data` calls this, and in inference mode it gets as far as our key.
    library.impl("_has_compatible_shallow_copy_type", torch.library.fallthrough_kernel, _UNREADABLE.name)
    views = [name for name in _aten_names_at("ADInplaceOrView") if _makes_a_view(name)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel is replaced.
        for name in {*_aten_names_at(_UNREADABLE.name), *views}:
            if not name.startswith(_NEED_NO_VALUES):
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, functools.partial(call, operator), _UNREADABLE.name, with_keyset=True)
    return library


def _aten_names_at(key: str) -> list[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def _makes_a_view(name: str) -> bool:
    packet, _, overload = name.partition(".")
    if packet.endswith("_") or "out" in overload:  # These write. They are the most, and a schema is slow to look up.
        return False
    first = torch._C._get_schema(f"aten::{packet}", overload).arguments[0]
    return first.alias_info is not None and not first.alias_info.is_write


def around_custom_functions(replacement: Callable[..., Any]) -> None:
    """Have `apply` of each autograd function go through `replacement(original, *args)`.

    Up to torch 2.13 `apply` calls that of a base class, so this also reaches a bound method that was taken earlier.
    """
    in_cpp = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return replacement(in_cpp.__get__(None, cls), *args, **kwargs)

    never_compile(apply)
    never_compile(replacement)
    function: Any = torch.autograd.Function
    holder = function if vars(function)["apply"] is in_cpp else function.__base__
    holder.apply = classmethod(apply)


def replace_code(function: Any, replacement: Callable[..., Any]) -> None:
    """Change a plain function itself, and so reach code that has imported it by name already.

    `replacement` gets the function that it replaces as its first argument.
    """
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__wrapped__ = original
    function.__code__ = _call_keyword.__code__
    function.__defaults__ = None
    function.__kwdefaults__ = {"_target": functools.partial(replacement, original)}


def _call_keyword(*args: Any, _target: Callable[..., Any], **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


def before_transforms(replace: Callable[[Any], Any]) -> None:
    """Have the gradient transforms of `torch.func` use `replace(value)` for each of their inputs."""
    transforms: Any = torch._functorch.eager_transforms

    def call(original: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return original(inputs if torch.compiler.is_compiling() else tree_map(replace, inputs), *args, **kwargs)

    for name in ("_slice_argnums", "_wrap_all_tensors"):
        setattr(transforms, name, functools.partial(call, getattr(transforms, name)))


def version_witnesses(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Empty tensors whose versions go on moving with those of the given ones and their views."""
    witnesses = list(map(torch.Tensor.detach, tensors))
    list(map(set_data, witnesses, itertools.repeat(_empty_on(witnesses[0].device))))
    return witnesses


@functools.cache
def _empty_on(device: torch.device) -> torch.Tensor:
    with making_aliases():
        return torch.empty(0, device=device)


def before_batches_of_messages(callback: Callable[[dist.ProcessGroup, torch.Tensor], None]) -> None:
    """Have `batch_isend_irecv` call this with its group and a tensor first, under whichever name it was imported."""
    c10d: Any = dist.distributed_c10d
    check = c10d._check_p2p_op_list

    def check_and_call(operations: Any) -> None:
        check(operations)
        callback(operations[0].group or c10d._get_default_group(), operations[0].tensor)

    c10d._check_p2p_op_list = check_and_call


def hook_entry(handle: Any) -> tuple[dict[int, Any], int]:
    """The ordered dict in which a module keeps a hook, and its key."""
    return handle.hooks_dict_ref(), handle.id


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` once when the outermost pass ends."""
    handles: list[Any] = []

    def queue(*_: Any) -> None:
        for handle in handles:
            handle.remove()
        handles.clear()
        torch.autograd.Variable._execution_engine.queue_callback(finished)

    def finished() -> None:
        # A reentrant pass ends inside a node of the outer one, whose successors have yet to run.
        outer = torch._C._current_autograd_node()
        successors = [node for node, _ in outer.next_functions if node is not None] if outer is not None else []
        handles.extend(node.register_prehook(queue) for node in successors)
        if not handles:
            callback()

    queue()


def active_saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost saved-tensor hooks. Raises LookupError if some are set but this torch cannot show them."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        raise LookupError("saved-tensor hooks are disabled")
    if hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        return torch._C._autograd._top_saved_tensors_default_hooks(False)
    try:
        torch._C._autograd._saved_tensors_hooks_disable("")  # Fails exactly when hooks are set.
    except RuntimeError as error:
        raise LookupError("saved-tensor hooks are set") from error
    finally:
        torch._C._autograd._saved_tensors_hooks_enable()
    return None


def is_checkpoint_hook(pack: object) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def hooks_may_keep_tensors() -> bool:
    """Whether this may be the forward of a custom autograd function, whose inputs go to someone else's hooks.

    Such a forward runs with both modes of differentiation off, whereas `no_grad` leaves the forward mode on. The hooks
    of `checkpoint` keep what they are given only while they recompute, and the core's own keep a handle.
    """
    if torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    try:
        hooks = active_saved_tensor_hooks()
    except LookupError:
        return True
    if hooks is None or getattr(getattr(hooks[0], "func", None), "__module__", "").startswith("deepspeed._sharding"):
        return False
    return in_backward() or not is_checkpoint_hook(hooks[0])


def never_compile(function: Callable[..., Any]) -> None:
    """Have the compiler pass over a function, at no cost for each call. It imports the compiler."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def has_compiled() -> bool:
    """Whether `torch.compile` has traced anything in this process."""
    tracer = sys.modules.get("torch._dynamo.convert_frame")
    return tracer is not None and tracer.FRAME_COUNTER > 0


def before_compiling(callback: Callable[..., None]) -> None:
    """Have the compiler call this whenever it starts to trace. A second registration changes nothing."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)


def standalone_group(backend: str, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """Collectives over "gloo" or "nccl" among the ranks that meet in `store`. It needs no default group."""
    if backend == "gloo":
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def before_destroying(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """Have `destroy_process_group` call this with each group first. Torches before 2.7 offer no place for that."""
    shutdown = getattr(dist.ProcessGroup, "shutdown", None)
    if shutdown is None:
        return

    def call_first(group: dist.ProcessGroup) -> None:
        callback(group)
        shutdown(group)

    dist.ProcessGroup.shutdown = call_first  # type: ignore[method-assign,assignment]


# Unlike `atexit`, this also runs in a child of `multiprocessing`, and early enough that threads can still be started.
before_exit: Callable[[Callable[[], None]], None] = vars(threading)["_register_atexit"]


def belongs_to_this_job(group: dist.ProcessGroup) -> bool:
    """RL trainers make groups that span two jobs. Those meet in another store, and number their ranks from 0 too."""
    entry = dist.distributed_c10d._world.pg_map.get(group)
    return entry is not None and _underlying(entry[1]) is _underlying(default_store())


def _underlying(store: Any) -> dist.Store:
    return getattr(store, "_underlying_non_prefix_store", store)


def group_timeout(group: dist.ProcessGroup) -> datetime.timedelta:
    for device in group._device_types:
        with contextlib.suppress(AttributeError, RuntimeError):
            return group._get_backend(device).options._timeout
    return dist.constants.default_pg_timeout


def in_custom_backward() -> bool:
    """Whether the running autograd node is a `torch.autograd.Function` that someone wrote by hand."""
    node = torch._C._current_autograd_node()
    return (
        isinstance(node, torch.autograd.function.BackwardCFunction)
        and type(node).__name__ != "CompiledFunctionBackward"
    )


def is_tracing() -> bool:
    """Whether a profiler is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call of one of the dispatcher's operators changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def step_is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    """Whether nobody has replaced `step` of one of torch's optimizers. A scheduler's wrapper only notes each call."""
    own = type(optimizer).step
    if "step" in vars(optimizer):
        step = vars(optimizer)["step"]
        if getattr(step, "__wrapped__", None) is not own or not _is_defined_in(step, torch.optim.lr_scheduler):
            return False
    return _is_defined_in(own, sys.modules[torch.optim.Optimizer.__module__])


def _is_defined_in(function: Any, module: Any) -> bool:
    """`functools.wraps` copies `__module__`, but not the globals."""
    return getattr(function, "__globals__", None) is vars(module)


def note_step_taken(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers warn if they are stepped before their optimizer."""
    vars(optimizer)["_opt_called"] = True


def post_hook_table(optimizer: torch.optim.Optimizer) -> dict[int, Callable[..., Any]]:
    """Where this optimizer's own post-hooks are registered. A wrapper that skips torch's constructor has none."""
    return getattr(optimizer, "_optimizer_step_post_hooks", {})


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """All that torch calls before and after this optimizer's `step`."""
    shared = vars(sys.modules[torch.optim.Optimizer.__module__])
    tables: list[Any] = [getattr(optimizer, "_optimizer_step_pre_hooks", {}), post_hook_table(optimizer)]
    tables += [shared["_global_optimizer_pre_hooks"], shared["_global_optimizer_post_hooks"]]
    return [hook for table in tables for hook in table.values()]
