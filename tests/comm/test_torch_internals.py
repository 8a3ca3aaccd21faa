"""What the package assumes of torch's private interface. After an upgrade of torch, look here first."""

import datetime

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch import nn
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


def test_holders_of_counts_the_accumulator_and_each_save():
    param = leaf()
    assert internals.holders_of(param) == 0
    total = param.sum()
    assert internals.holders_of(param) == 1
    sine = param.sin()
    assert internals.holders_of(param) == 2
    del total, sine
    assert internals.holders_of(param) == 0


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
    borrower = torch.from_dlpack(memory)
    view = borrower[1:]
    internals.move_to_own_memory(borrower.untyped_storage())
    memory.zero_()
    assert borrower.tolist() == [1] * 4 and view.tolist() == [1] * 3


def test_in_module_call():
    module = nn.Module()
    module.forward = internals.in_module_call
    assert module() and not module.forward()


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
