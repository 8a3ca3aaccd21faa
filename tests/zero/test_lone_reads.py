"""One rank reads sharded weights while the others are doing something else."""

import copy
import io
import multiprocessing
import os
import time
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from oracle import Net, Recipe, assert_same, each_mode, labelled, linear, noise, on_ranks, whole_weights
from ranks import free_port, run_ranks

from deepspeed._comm.host import RanksOutOfStep
from deepspeed._sharding import lone_reads
from deepspeed.zero import GatheredParameters, Init


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded_into(target, module):
    target.load_state_dict(module.state_dict())
    return target.state_dict()


READS = {
    "norms": lambda module: [[p.norm().item(), p.data.abs().max().item()] for p in module.parameters()],
    "views": lambda module: [p.data.view(-1)[1:].tolist() for p in module.parameters()],
    "numpy": lambda module: [p.detach().cpu().numpy() for p in module.parameters()],
    "shapes": lambda module: {name: value.shape for name, value in module.state_dict().items()},
    "torch.save": lambda module: reloaded(module.state_dict()),
    "safetensors": lambda module: safetensors.torch.load(safetensors.torch.save(module.state_dict())),
    "a copy of the state": lambda module: copy.deepcopy(module.state_dict()),
    "a copy of the module": lambda module: copy.deepcopy(module).state_dict(),
    "a saved module": lambda module: reloaded(module).state_dict(),
    "a load into a plain module": lambda module: loaded_into(Recipe().model(), module),
}


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.parametrize(("mode", "under_init"), [("3", True), ("3 tight", False), ("3 mixed", False)])
def test_one_rank_reads_while_the_others_wait_outside_torch(mode, under_init, tmp_path):
    def check():
        recipe = Recipe(under_init=under_init)
        engine, plain = recipe.engine(mode), recipe.plain()
        for step in range(recipe.steps):
            if dist.get_rank() == step:
                for name, read in READS.items():
                    with labelled(name):
                        assert_same(read(engine.module), read(plain.module), atol=1e-5)
                (tmp_path / str(step)).touch()
            wait_for(tmp_path / str(step))
            recipe.train(engine, [step])
            plain.train([step])
        recipe.compare(engine, plain)

    on_ranks(check, world=3)


def test_a_read_waits_for_a_slow_owners_update():
    def check():
        recipe = Recipe(steps=1)
        engine = recipe.engine("3")
        if dist.get_rank() == 1:
            engine.basic_optimizer.register_step_pre_hook(lambda *_: time.sleep(0.5))
        recipe.train(engine)
        token = torch.zeros(1, device=engine.device)
        if dist.get_rank() == 0:
            found = copy.deepcopy(engine.module.state_dict())
            assert_same(found, recipe.plain().train().module.state_dict(), atol=1e-6)
            dist.send(token, 1)
        else:
            dist.recv(token, 0)

    on_ranks(check)


@each_mode(["3", "3 mixed"])
def test_a_quick_rank_does_not_overwrite_what_a_slow_one_has_yet_to_read(mode):
    def halve_shards(module):
        for param in module.parameters():
            if param.ds_persist:
                param.data.mul_(0.5)
            else:
                param.ds_tensor.mul_(0.5)

    def halve_views(module):
        for param in module.parameters():
            param.data.view(-1).mul_(0.5)

    def load_halves(module):
        module.load_state_dict({name: value / 2 for name, value in module.state_dict().items()})

    def check():
        engine = Recipe().engine(mode)
        expected = Recipe().model().state_dict()
        for halve in (load_halves, halve_shards, halve_views):
            time.sleep(0.2 * dist.get_rank())
            assert_same(copy.deepcopy(engine.module.state_dict()), expected)
            halve(engine.module)
            expected = {name: value / 2 for name, value in expected.items()}
        assert_same(whole_weights(engine), expected)

    on_ranks(check)


def test_a_read_keeps_nothing_gathered_and_a_block_may_be_one_ranks_alone():
    def check():
        engine = Recipe().engine("3")
        expected = Recipe().model().state_dict()
        if dist.get_rank() == 0:
            views = [
                weakref.ref(param._ds_record.values().untyped_storage()) for param in map(viewed, engine.parameters())
            ]
            assert [view() for view in views[:-1]] == [None] * 5
            with GatheredParameters(engine.parameters()):
                assert_same(engine.module.state_dict(), expected)
        Recipe().compare(Recipe().train(engine))

    on_ranks(check)


def viewed(param):
    param.data.view(-1).sum()
    return param


def test_savers_find_tied_weights_without_fetching_any(monkeypatch, tmp_path):
    def tied():
        module = Net(None, a=linear(), b=linear(), c=linear())
        module.b.weight = module.a.weight
        return module

    def check():
        with Init():
            module = Recipe(tied).model()
        with monkeypatch.context() as patch:
            patch.setattr("deepspeed._sharding.access.read_alone", None)
            storages = {name: value.untyped_storage() for name, value in module.state_dict().items()}
            found = {name: (storage.data_ptr(), storage.nbytes()) for name, storage in storages.items()}
        assert found["a.weight"] == found["b.weight"] and len(set(found.values())) == 5
        assert found["c.weight"][1] == 4 * 36
        if dist.get_rank() == 1:
            safetensors.torch.save_model(module, tmp_path / "model")
            safetensors.torch.load_model(target := tied(), tmp_path / "model")
            assert_same(target.state_dict(), Recipe(tied).model().state_dict())
        dist.barrier()

    on_ranks(check)


def train_and_save_late(rank, port, path, destroy):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="3")
    dist.init_process_group("gloo")
    engine = Recipe().train(Recipe().engine("3"))
    if rank == 1:
        time.sleep(0.5)
        torch.save(engine.module.state_dict(), path)
    if destroy:
        dist.destroy_process_group()


@pytest.mark.parametrize("destroy", [False, True])
def test_ranks_that_are_done_stay_for_a_last_save(destroy, tmp_path, monkeypatch):
    def check_saved():
        assert_same(torch.load(tmp_path / "weights"), Recipe().plain(3).train().module.state_dict(), atol=1e-6)

    monkeypatch.setattr(lone_reads, "LINGERING_SECONDS", 3600)  # So the ranks end only if they find each other done.
    arguments = (free_port(), tmp_path / "weights", destroy)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train_and_save_late, args=(rank, *arguments), daemon=True) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0, 0]
    on_ranks(check_saved, world=1)


def test_a_rank_that_is_done_holds_nobody_up_and_a_late_read_names_it(tmp_path, monkeypatch):
    def check():
        engine = Recipe().engine("3")
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            os._exit(0)
        with pytest.raises(RanksOutOfStep, match="rank 1: no answer"):
            engine(noise(1, 6))
        with pytest.raises(RanksOutOfStep, match=r"4\.weight .* rank 1, .* has exited or died"):
            while True:
                time.sleep(0.5)
                engine.module[4].weight.norm()
        return True

    monkeypatch.setattr(lone_reads, "LINGERING_SECONDS", 0.2)
    assert run_ranks(check, may_die=True) == [True, None]
