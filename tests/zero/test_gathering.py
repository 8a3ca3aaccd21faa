"""`GatheredParameters`, and what a sharded parameter does outside it."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from oracle import (
    STAGE_3,
    STAGES,
    WIDTH,
    Net,
    Recipe,
    Turn,
    assert_same,
    each_mode,
    labelled,
    linear,
    on_ranks,
    one_pass,
    whole_weights,
)
from torch import nn

from deepspeed._comm.host import RanksOutOfStep
from deepspeed.zero import GatheredParameters, ZeroParamStatus

pytestmark = pytest.mark.usefixtures("transport")


@each_mode(STAGE_3)
def test_it_takes_whatever_clients_pass(mode):
    def check():
        module, expected = Recipe().engine(mode).module, Recipe().model()[0].weight
        weight, everything = module[0].weight, list(module.parameters())
        for source in (None, 0):
            for params in (
                weight,
                module.parameters(),
                [None, weight, weight, torch.ones(2), nn.Parameter(torch.ones(2))],
                everything[:: 1 if dist.get_rank() else -1],
            ):
                with GatheredParameters(params, source):
                    assert weight.ds_status is ZeroParamStatus.AVAILABLE and weight.shape == (WIDTH, WIDTH)
                    assert_same(weight.detach(), expected)
                assert weight.ds_status is ZeroParamStatus.NOT_AVAILABLE and weight.numel() == 0
        for idle in (GatheredParameters([]), GatheredParameters(None), GatheredParameters(weight, enabled=False)):
            with idle:
                assert weight.numel() == 0
        with pytest.raises(ValueError, match="modifier_rank is 2"), GatheredParameters(weight, 2):
            pass

    on_ranks(check)


@each_mode(["3 mixed"])
def test_parameters_of_two_engines_gather_in_one_list(mode):
    def check():
        params = [param for _ in range(2) for param in Recipe().engine(mode).parameters()]
        with GatheredParameters(set(params)):
            assert_same(params, 2 * list(Recipe().model().parameters()))

    on_ranks(check)


@each_mode(["2", *STAGE_3])
def test_blocks_nest_and_overlap_and_the_edits_of_both_are_kept(mode):
    def check():
        for outer, inner in itertools.product((None, 0), (None, 1)):
            module, plain = Recipe().engine(mode).module, Recipe().model()
            with labelled((outer, inner)), torch.no_grad():
                with GatheredParameters(module[:3].parameters(), outer):
                    with GatheredParameters(module[2:].parameters(), inner):
                        module[2].weight.add_(inner in (None, dist.get_rank()))
                    assert module[2].weight.numel() == 42
                    module[2].weight.mul_(2 if outer in (None, dist.get_rank()) else 1)
                plain[2].weight.add_(1).mul_(2)
                assert_same(whole_weights(module), whole_weights(plain))

    on_ranks(check)


@each_mode(STAGE_3)
def test_an_exception_in_the_block_releases_the_parameters_and_training_goes_on(mode):
    def check():
        engine = Recipe().engine(mode)
        for source in (None, 0):
            with pytest.raises(KeyError), GatheredParameters(engine.parameters(), source):
                raise KeyError
            assert engine.module[0].weight.numel() == 0
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


@pytest.mark.parametrize("source", [None, 0])
@each_mode(["2", *STAGE_3])
def test_the_model_may_gather_in_its_own_forward(mode, source):
    def forward(self, x):
        with GatheredParameters(self.head.weight, source):
            gate = x @ self.head.weight.t() * self.head.weight.norm()
        return self.body(gate) * self.head(x)

    on_ranks(Recipe(lambda: Net(forward, body=linear(), head=linear())).check, mode)


@pytest.mark.parametrize("source", [None, 0])
@each_mode(["2", "3", "3 mixed"])
def test_a_step_inside_the_block_counts_or_is_refused(mode, source):
    def check():
        recipe = Recipe()
        engine = recipe.engine(mode)
        try:
            with GatheredParameters(engine.parameters(), source):
                recipe.train(engine)
        except RuntimeError as error:
            assert "GatheredParameters" in str(error)
        else:
            recipe.compare(engine)

    on_ranks(check)


@each_mode(STAGE_3)
def test_the_methods_on_a_parameter_gather_and_release(mode):
    def check():
        engine = Recipe().engine(mode)
        params = list(engine.parameters())
        params[0].all_gather(param_list=params)
        assert_same(params, list(Recipe().model().parameters()))
        params[0].partition(param_list=params)
        assert params[0].numel() == 0
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


@each_mode(STAGE_3)
def test_generation_with_the_hooks_taken_off_needs_no_other_rank(mode):
    def check():
        recipe = Recipe()
        engine = recipe.train(recipe.engine(mode), [0])
        offload, expected = engine.optimizer.parameter_offload, recipe.plain().train([0]).module
        with GatheredParameters(engine.parameters()):
            for hook in offload.forward_hooks + offload.backward_hooks:
                hook.remove()
            offload.forward_hooks, offload.backward_hooks = [], []
            for index in range(3 * dist.get_rank()):
                assert_same(engine.module(Turn(index, 0, 0).x), expected(Turn(index, 0, 0).x), atol=1e-6)
            dist.barrier()
            offload._register_deepspeed_module(offload.module)
        recipe.compare(recipe.train(engine, [1, 2]))

    on_ranks(check)


@each_mode(["3"])
def test_a_block_with_a_modifier_that_one_rank_never_enters_is_an_error_that_says_where_each_is(mode):
    def check():
        engine = Recipe().engine(mode)
        one_pass(engine, engine.backward, Recipe().turn(engine, 0))
        with pytest.raises(RanksOutOfStep, match=r"rank 0: .*GatheredParameters\n +rank 1: at step\(\)"):
            with GatheredParameters(engine.parameters(), 0, enabled=dist.get_rank() == 0):
                pass
            engine.step()

    on_ranks(check)


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_mode([*STAGES, "3 mixed"])
def test_copies_made_inside_the_block_are_plain_and_stay_as_they_were(mode):
    def check():
        recipe, x = Recipe(), Turn(9, 0, 0).x
        engine = recipe.train(recipe.engine(mode), [0])
        with GatheredParameters(engine.parameters()):
            copies, state = [copy.deepcopy(engine.module), saved(engine.module)], saved(engine.module.state_dict())
        recipe.compare(recipe.train(engine, [1, 2]))
        expected = recipe.plain().train([0]).module
        assert_same(state, expected.state_dict(), atol=1e-6)
        assert all(value.untyped_storage().nbytes() == value.nbytes for value in state.values())
        for twin in copies if dist.get_rank() else ():
            assert all(type(param) is nn.Parameter and not vars(param) for param in twin.parameters())
            assert_same(twin(x), expected(x), atol=1e-6)

    on_ranks(check)


def assigned(values):
    other = nn.Parameter(torch.zeros(WIDTH, WIDTH, device=values.device))
    other.data = values
    return other.detach()


USES = {
    "operator": lambda weight: 2 * weight + weight.T,
    "reduction": lambda weight: weight.norm(),
    "through data": lambda weight: weight.data.abs().max(),
    "in a list": lambda weight: torch.cat([weight, weight]),
    "by keyword": lambda weight: torch.add(input=weight, other=weight),
    "as a source": lambda weight: torch.zeros_like(weight).copy_(weight.data),
    "rows": lambda weight: torch.stack(list(weight)),
    "numbers": lambda weight: weight.tolist(),
    "vector": lambda weight: nn.utils.parameters_to_vector([weight]),
    "cast": lambda weight: weight.double(),
}


@pytest.mark.parametrize("name", USES)
def test_a_sharded_parameter_gathers_for_arithmetic(name):
    def check():
        engine = Recipe().engine("3")
        assert_same(USES[name](engine.module[0].weight), USES[name](Recipe().model()[0].weight))
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


COPIES = {
    "state_dict clone": lambda module: module.state_dict()["0.weight"].clone(),
    "state_dict deepcopy": lambda module: copy.deepcopy(module.state_dict())["0.weight"],
    "state_dict saved": lambda module: saved(module.state_dict())["0.weight"],
    "state_dict to the host": lambda module: module.state_dict()["0.weight"].cpu().double().float(),
    "module deepcopy": lambda module: copy.deepcopy(module)[0].weight,
    "module saved": lambda module: saved(module)[0].weight,
    "parameter saved": lambda module: saved(module[0].weight),
    "assigned as data, and saved": lambda module: saved(assigned(module[0].weight)),
    "assigned as data, and copied": lambda module: copy.deepcopy(assigned(module[0].weight)),
    "detached": lambda module: module[0].weight.detach() + 0,
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_has_the_values(name):
    def check():
        engine = Recipe().engine("3")
        assert_same(COPIES[name](engine.module).detach(), Recipe().model()[0].weight.detach())
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


def test_the_copies_that_torch_makes_of_data_without_asking_raise():
    def check():
        engine = Recipe().engine("3")
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            assigned(engine.module[0].weight.data)
        with pytest.raises(RuntimeError, match="GatheredParameters"):
            torch.tensor(engine.module[0].weight.data)
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


@each_mode(STAGE_3)
def test_one_rank_alone_may_look_at_the_model(mode):
    def check():
        engine = Recipe().engine(mode)
        if dist.get_rank() == 0:
            weight = engine.module[0].weight
            assert list(engine.module.state_dict()) == list(Recipe().model().state_dict())
            assert "0.weight" in repr(weight) and (weight.dtype, weight.device) == (torch.float32, engine.device)
        dist.barrier()
        if dist.get_rank() == 0:  # The others serve this from their next forward.
            assert_same(weight.norm(), Recipe().model()[0].weight.norm())
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)
