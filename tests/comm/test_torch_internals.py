"""What the package assumes of torch's private interface. After an upgrade of torch, look here first."""

import datetime
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch.utils.checkpoint import checkpoint

from deepspeed._utils import torch_internals as internals


def apart(test):
    """A backward pass may start threads, and the process that forks the ranks must have none."""

    def run():
        run_ranks(test, world=1, start=False)

    return run


class Guarded(torch.Tensor):
    data = property(lambda self: 1 / 0, lambda self, value: 1 / 0)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise PermissionError


def leaf():
    return torch.ones(3, requires_grad=True)


def test_plain_tensor_ops_and_the_data_accessors_get_past_a_subclass():
    tensor = torch.ones(3).as_subclass(Guarded)
    with pytest.raises(PermissionError):
        tensor.sum()
    with internals.plain_tensor_ops():
        internals.set_data(tensor, torch.arange(2.0))
        assert internals.get_data(tensor).tolist() == [0, 1] and tensor.sum().item() == 1


def test_make_subclass_shares_memory_and_no_torch_function_gives_plain_results():
    class Quiet(torch.Tensor):
        __torch_function__ = internals.no_torch_function

    plain = torch.ones(3)
    quiet = internals.make_subclass(Quiet, plain)
    assert type(quiet) is Quiet and quiet.data_ptr() == plain.data_ptr() and type(quiet + 1) is torch.Tensor


@apart
def test_without_dynamo_keeps_a_function_out_of_the_graph():
    traced = internals.without_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert (
        torch.compile(lambda x: x + traced() + 2 * torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 2
    )


def test_tensors_on_counts_views_and_what_autograd_holds():
    tensor = torch.ones(4)
    storage, view = tensor.untyped_storage(), tensor[1:]
    assert internals.tensors_on(storage) == 2 == internals._read_use_count(storage._cdata) - 1
    product = tensor * torch.ones((), requires_grad=True)
    del tensor, view
    assert internals.tensors_on(storage) == 1
    del product
    assert internals.tensors_on(storage) == 0


@apart
def test_a_differentiable_alias_keeps_its_memory_and_version_and_passes_its_gradient_on():
    param = leaf()
    with torch.inference_mode(), internals.making_aliases():
        alias = internals.differentiable_alias(param)
    assert alias.data_ptr() == param.data_ptr() and alias._base is None
    assert internals.cast_from_alias_of(alias.double()) is param
    assert internals.cast_from_alias_of(param.double()) is None
    total = alias.square().sum()
    with torch.no_grad():
        internals.set_data(param, torch.zeros(3))
        param.add_(5)
    total.backward()
    assert param.grad.tolist() == [2] * 3


def test_a_storage_of_its_own_shares_the_memory_and_dies_with_its_last_view():
    memory = torch.arange(8, dtype=torch.int8)
    own = internals.own_storage(memory[2:6].view(2, 2).t())
    storage, view = weakref.ref(own.untyped_storage()), own[1]
    assert own.untyped_storage().nbytes() == 4 and own.tolist() == [[2, 4], [3, 5]]
    del own
    view.zero_()
    assert storage() is not None and memory.tolist() == [0, 1, 2, 0, 4, 0, 6, 7]
    del view
    assert storage() is None


def test_become_changes_an_object_for_all_who_hold_it():
    class Marked(torch.Tensor):
        pass

    holder = [torch.zeros(0).as_subclass(Marked)]
    holder[0].note = "gone"
    internals.become(holder[0], torch.arange(3))
    assert type(holder[0]) is torch.Tensor and holder[0].tolist() == [0, 1, 2] and not vars(holder[0])


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot")
def test_move_to_own_memory_parts_all_views_from_borrowed_memory():
    memory = torch.ones(4)
    borrower = internals.own_storage(memory)
    view = borrower[1:]
    internals.move_to_own_memory(borrower.untyped_storage())
    memory.zero_()
    assert borrower.tolist() == [1] * 4 and view.tolist() == [1] * 3


@apart
def test_the_compiler_announces_itself_and_passes_over_what_it_is_told_to():
    calls = []

    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    @torch.compiler.disable(recursive=False)
    def outside_the_graph():
        return is_traced()

    internals.never_compile(is_traced)
    announce = lambda *_: calls.append("start")
    for _ in range(2):
        internals.before_compiling(announce)
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.zeros(())) == 1
    assert internals.has_compiled() and calls == ["start"]
    assert torch.compile(lambda x: x + outside_the_graph(), backend="eager")(torch.zeros(())) == 0


@apart
def test_in_backward_and_in_custom_backward():
    seen = []
    note = lambda *_: seen.append((internals.in_backward(), internals.in_custom_backward()))

    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: note() or grad)

    total = Custom.apply(leaf()).sum()
    total.grad_fn.register_prehook(note)
    note()
    total.backward()
    assert seen == [(False, False), (True, False), (True, True)]


@apart
def test_after_backward_waits_for_the_outermost_pass():
    for depth in range(3):
        events, first, inner = [], leaf(), leaf()
        first.register_post_accumulate_grad_hook(lambda _, events=events: events.append("last gradient"))
        inner.register_hook(lambda _, events=events: internals.after_backward(lambda: events.append("callback")))
        function = lambda x, inner=inner: x * inner
        for _ in range(depth):
            function = lambda x, nested=function: checkpoint(nested, x, use_reentrant=True)
        function(first.sin()).sum().backward()
        assert events == ["last gradient", "callback"], depth


@apart
def test_saved_tensor_hooks_are_pushed_seen_and_popped():
    pack, unpack = lambda tensor: "token", lambda token: torch.zeros(3)
    assert internals.active_saved_tensor_hooks() is None
    internals.push_saved_tensor_hooks(pack, unpack)
    if hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        assert tuple(internals.active_saved_tensor_hooks()) == (pack, unpack)
    param = leaf()
    total = param.sin().sum()
    internals.pop_saved_tensor_hooks()
    assert internals.active_saved_tensor_hooks() is None
    total.backward()
    assert param.grad.tolist() == [1] * 3  # The cosine of what was unpacked.
    with torch.autograd.graph.disable_saved_tensors_hooks("off"), pytest.raises(LookupError):
        internals.active_saved_tensor_hooks()


def test_default_store_is_shared_and_group_timeout_is_each_groups_own():
    def main():
        internals.default_store().set(f"from {dist.get_rank()}", "hello")
        group = dist.new_group(timeout=datetime.timedelta(seconds=44))
        timeouts = [internals.group_timeout(each).total_seconds() for each in (dist.group.WORLD, group)]
        return internals.default_store().get(f"from {1 - dist.get_rank()}"), timeouts

    assert run_ranks(main, timeout=33) == [(b"hello", [33, 44])] * 2


def test_a_witness_follows_the_version_of_a_view_and_holds_no_memory():
    values = torch.ones(4)
    [witness] = internals.version_witnesses([values])
    before = internals.version_of(witness)
    values[1:].detach().mul_(2)
    assert (internals.version_of(witness), witness.untyped_storage().nbytes()) == (before + 1, 0)


def test_replacing_a_functions_code_reaches_its_other_names():
    def scaled(value, factor=2, *, shift=1):
        return value * factor + shift

    imported_earlier = scaled
    internals.replace_code(scaled, lambda original, *args, **kwargs: -original(*args, **kwargs))
    assert (imported_earlier(3), imported_earlier(3, 4, shift=0)) == (-7, -12)


@apart
def test_every_kind_of_operator_asks_for_an_unreadable_operand():
    values = torch.arange(6.0).view(2, 3)
    unreadable = torch.full((), torch.nan).expand(2, 3)
    internals.mark_unreadable(unreadable, "no address")
    _kernels = internals.before_unreadable_operands(lambda each, _: values if each is unreadable else each)
    for read in (torch.sum, torch.clone, torch.flatten, torch.t, lambda each: each[:, 1:]):
        assert torch.equal(read(unreadable), read(values))
    with pytest.raises(RuntimeError, match=r"no address|Cannot access data pointer"):
        unreadable.data_ptr()
