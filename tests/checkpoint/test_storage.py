"""The promise of a save, old or new and whole, on storage with the habits of real clusters. See habits.py."""

import contextlib
import itertools
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from checkpoint import kit
from checkpoint.habits import mounted
from checkpoint.test_atomic import ASYNC, assert_tidy, hold_background_writes
from ranks import run_ranks

import deepspeed
from deepspeed.checkpoint import CheckpointError, claims, loading, stored
from deepspeed.checkpoint.cli import main as ds_checkpoint
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


@contextlib.contextmanager
def two_nodes(tmp_path, *habits):
    store = tmp_path / "store"
    with mounted(store, tmp_path / "node0", *habits) as first, mounted(store, tmp_path / "node1", *habits) as second:
        yield first, second


def weights_in(folder):
    return torch.load(folder / "mp_rank_00_model_states.pt")["module"]


@pytest.mark.parametrize(
    "habits", ["", "keeps_folders", "small_renames", "objects", "objects no_overwrite", "objects no_delete"]
)
def test_two_nodes_save_overwrite_load_and_export(tmp_path, habits):
    """Each node remembers for ten minutes what it did not find, and the program looks before it saves."""

    def body():
        folder = nodes[dist.get_rank()] / "run"
        engine, other = kit.make_engine(2), kit.make_engine(3, seed=1)
        assert not folder.exists() and other.load_checkpoint(folder) == (None, None)
        for step, tag in enumerate(["a", "a", "b/c"], 1):
            with kit.warnings() as warnings:
                kit.train(engine, step).save_checkpoint(folder, tag)
            assert all("deleting" in text for text in warnings)
            other.load_checkpoint(folder)
            kit.assert_same(kit.weights(other), kit.weights(engine))
            kit.assert_same(weights_in(tmp_path / "store/run" / tag), kit.weights(engine))
        engine.save_16bit_model(folder.parent)

    with two_nodes(tmp_path, "forgets=600", *habits.split()) as nodes:
        run_ranks(body, timeout=30)
        for target in "safetensors", "upstream":
            ds_checkpoint(["convert", str(nodes[0] / "run"), str(nodes[0] / target), "--to", target])
    store = tmp_path / "store"
    kit.assert_near(torch.load(store / "pytorch_model.bin"), kit.oracle(3))
    kit.assert_near(get_fp32_state_dict_from_zero_checkpoint(store / "upstream"), kit.oracle(3))
    assert (store / "run/latest").read_text() == "b/c"
    if "no_delete" not in habits:
        assert not list(store.rglob(".*")) and len(list(store.glob("run/a/rank*"))) == 2


@pytest.mark.parametrize(
    "habits, tag", [("objects", "step1"), ("objects no_overwrite", "step1"), ("objects", "step10")]
)
def test_a_crash_after_every_change_on_storage_without_rename(tmp_path, habits, tag):
    """The new tag's name begins with the old one's, so that a `latest` that is cut short looks whole."""
    film = tmp_path / "film"

    def body():
        engine = kit.train(kit.make_engine(2), 1)
        engine.save_checkpoint(node, "step1")
        states = {1: kit.everything(engine), 2: kit.everything(kit.train(engine, 2))}
        film.mkdir()
        engine.save_checkpoint(node, tag)
        os.fsync = lambda descriptor: None
        claims.SILENT_SECONDS = -1  # The next job runs elsewhere, and much later.
        steps = []
        for crashed in sorted(film.iterdir()):
            engine.load_checkpoint(crashed)
            steps.append(engine.global_steps)
            kit.assert_same(kit.everything(engine), states[engine.global_steps])
            engine.save_checkpoint(crashed, "next", save_latest=False)
            assert_tidy(crashed)
            # The tidying has left the same state, in files that scripts can open by themselves.
            kit.assert_same(weights_in(crashed / (crashed / "latest").read_text()), states[steps[-1]]["weights"])
        return steps

    with mounted(tmp_path / "store", tmp_path / "node", f"films={film}", *habits.split()) as node:
        (steps,) = run_ranks(body, world=1)
    assert len(steps) > 15 and set(steps) == {1, 2} and steps == sorted(steps)


def test_a_load_waits_for_a_tag_that_its_node_remembers_as_absent(tmp_path):
    def body():
        folder = nodes[dist.get_rank()]
        engine = kit.train(kit.make_engine(3), 1)
        assert not (folder / "tag").exists()
        engine.save_checkpoint(folder, "tag")
        was_hidden = not (folder / "tag").exists()
        kit.train(engine, 2).load_checkpoint(folder)
        return was_hidden, engine.global_steps

    with two_nodes(tmp_path, "forgets=3") as nodes:
        first, second = run_ranks(body)
    assert (first, second[1]) == ((False, 1), 1)
    if not second[0]:
        pytest.skip("the save took longer than the node remembers")


@pytest.mark.parametrize("habits", ["", "objects"])
def test_a_save_leaves_alone_another_nodes_running_save(tmp_path, habits):
    def body():
        slow, quick = kit.train(kit.make_engine(2, **ASYNC), 1), kit.train(kit.make_engine(2), 2)
        quick.save_checkpoint(nodes[1], "same")
        release = hold_background_writes()
        slow.save_checkpoint(nodes[0], "same")
        for tag in "other", "same":
            quick.save_checkpoint(nodes[1], tag)
        release.set()
        deepspeed.checkpoint.wait_for_saves()
        quick.load_checkpoint(nodes[1])
        kit.assert_same(kit.everything(quick), kit.everything(slow))

        # A save that was silent for too long has been taken for dead. It says so, and replaces nothing.
        release = hold_background_writes()
        kit.train(slow, 3).save_checkpoint(nodes[0], "same")
        while threading.active_count() > 1 and len(list(nodes[1].glob("same/rank*"))) < 3:
            time.sleep(0.01)
        claims.SILENT_SECONDS = -1
        quick.save_checkpoint(nodes[1], "other", save_latest=False)
        release.set()
        with pytest.raises(CheckpointError, match="was removed during the save"):
            deepspeed.checkpoint.wait_for_saves()
        quick.load_checkpoint(nodes[1])
        assert quick.global_steps == 1

    with two_nodes(tmp_path, *habits.split()) as nodes:
        run_ranks(body, world=1)
    assert_tidy(tmp_path / "store")


def test_tags_that_link_to_another_disk(tmp_path):
    def body():
        engine = kit.make_engine(2)
        for step, tag in enumerate(["best", "best", "runs/new"], 1):
            kit.train(engine, step).save_checkpoint(tmp_path / "root", tag)
            kit.assert_near(get_fp32_state_dict_from_zero_checkpoint(tmp_path / "root"), kit.oracle(step))
        with pytest.raises(CheckpointError, match="broken link"):
            engine.save_checkpoint(tmp_path / "root", "gone")

    (tmp_path / "root").mkdir()
    with mounted(tmp_path / "store", tmp_path / "disk") as disk:
        for name in "best", "runs", "gone":
            (tmp_path / "root" / name).symlink_to(disk / name)
        for name in "best", "runs":
            (disk / name).mkdir()
        run_ranks(body)
    kit.assert_near(weights_in(tmp_path / "store/best"), kit.oracle(2))
    assert (tmp_path / "root/best").is_symlink()


@pytest.mark.parametrize("keeps_files", [True, False], ids=["a disk", "an object store"])
def test_a_load_that_an_overwrite_overtakes_ends_whole(tmp_path, keeps_files):
    """The other job's save is played back between the steps of the load. An object store keeps no deleted file."""

    def body():
        engine, states, folders = kit.make_engine(3), {}, itertools.count()
        for step in 1, 2:
            kit.train(engine, step).save_checkpoint(tmp_path, step)
            states[step] = kit.everything(engine)
        if not keeps_files:
            stored._KEPT_FILES = 0

        def load_overtaken(moment, successor):
            folder, real = tmp_path / f"tag{next(folders)}", getattr(loading._Load, moment)

            def put(step):
                dist.barrier()
                if dist.get_rank() == 0:
                    folder.mkdir(exist_ok=True)
                    for path in folder.iterdir():
                        path.unlink()
                    for path in (tmp_path / str(step)).glob("*"):
                        os.link(path, folder / path.name)
                dist.barrier()

            def overtaken(*arguments):
                setattr(loading._Load, moment, real)
                put(successor)
                return real(*arguments)

            put(1)
            setattr(loading._Load, moment, overtaken)
            kit.train(engine, 3).load_checkpoint(folder)
            kit.assert_same(kit.everything(engine), states[engine.global_steps])
            return engine.global_steps

        steps = [load_overtaken(moment, 2) for moment in ("open", "write_parameters", "write_progress")]
        assert steps == ([2, 1, 1] if keeps_files else [2, 2, 2])
        if not keeps_files:
            with pytest.raises(CheckpointError, match="is missing.*now holds a part"):
                load_overtaken("write_progress", "nothing")

    run_ranks(body)
