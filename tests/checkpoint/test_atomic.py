"""A crash or a failure at any file operation of a save leaves the old checkpoint or the new one."""

import errno
import fcntl
import gc
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checkpoint import kit
from ranks import free_port, run_ranks

import deepspeed
from deepspeed.checkpoint import CheckpointError, background, loading, saving

EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime", "fsync"}
ASYNC = {"checkpoint": {"async_save": True}}


class FileOperations:
    """Calls `hook` ahead of each operation of this process that writes. An audit hook is for good: use it in a rank."""

    def __init__(self, events=EVENTS):
        self.hook, self.events = None, events
        sys.addaudithook(self._notice)
        os.fsync = lambda descriptor: self._notice("fsync", ("",))  # No power is cut here, and syncing is slow.

    def _notice(self, event, arguments):
        hook = self.hook
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if hook and event in self.events and not str(arguments[0]).endswith((".pyc", "__pycache__")):
            self.hook = None
            try:
                hook(event)
            finally:
                self.hook = hook

    def during(self, hook, action):
        self.hook = hook
        try:
            action()
        finally:
            self.hook = None


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def assert_tidy(folder):
    """No claim and no spare, and in each tag the files of one save."""
    assert not list(folder.rglob(".*")) and not list(folder.rglob("*states-gen*"))
    for tag in filter(Path.is_dir, folder.iterdir()):
        generations = {path.stem.rpartition("-")[2] for path in tag.glob("*-gen*")}
        assert len(generations) == (tag / "manifest.json").exists(), listing(folder)


@pytest.mark.parametrize("tag, node_local", [("old", 0), ("new", 0), ("prepared", 0), ("old", 1), ("new", 1)])
def test_a_crash_at_every_file_operation(tmp_path, tag, node_local):
    """What a kill leaves is what is on disk at that moment, so a copy taken then stands for it."""

    def body():
        rank, moments = dist.get_rank(), itertools.count()
        node, options = f"node{rank * node_local}", {"checkpoint": {"use_node_local_storage": bool(node_local)}}
        engine, folder = kit.train(kit.make_engine(2, **options), 1), tmp_path / "live" / node
        engine.save_checkpoint(folder, "old")
        (folder / "prepared").mkdir(exist_ok=True)
        for name in "old", "prepared":
            (folder / name / "metric.txt").write_text("the client's")
        states = {1: kit.everything(engine), 2: kit.everything(kit.train(engine, 2))}

        def copy(event):
            target = tmp_path / f"crash-{rank}-{next(moments):03}"
            subprocess.run(["cp", "-r", tmp_path / "live", target], capture_output=True)

        FileOperations(EVENTS - {"fsync"}).during(copy, lambda: engine.save_checkpoint(folder, tag))
        dist.barrier()
        steps = []
        for crashed in sorted(tmp_path.glob("crash-*")):
            engine.load_checkpoint(crashed / node)
            steps.append(engine.global_steps)
            kit.assert_same(kit.everything(engine), states[engine.global_steps])
            engine.save_checkpoint(crashed / node, tag if node_local else "next")
            assert_tidy(crashed / node)
            assert len(list((crashed / node).glob("*/metric.txt"))) == 2
            for path in (crashed / node).glob("*/manifest.json"):
                content = torch.load(path.with_name("mp_rank_00_model_states.pt"))
                kit.assert_same(content["module"], states[content["global_steps"]]["weights"])
        return steps

    steps = run_ranks(body)[0]
    assert len(steps) > 12 and set(steps) == {1, 2}


@pytest.mark.parametrize("tag", ["old", "new"])
def test_a_full_disk_at_every_file_operation_of_either_rank(tmp_path, tag):
    def body():
        engine, operations, failures = kit.make_engine(3), FileOperations(EVENTS - {"os.rmdir", "os.remove"}), 0
        for victim in range(2):
            for moment in itertools.count():
                folder, count = tmp_path / f"{victim}-{moment}", itertools.count()

                def fail(event, victim=victim, moment=moment, count=count):
                    if dist.get_rank() == victim and next(count) == moment:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

                engine.save_checkpoint(folder, "old", {"which": "old"})
                try:
                    operations.during(fail, lambda f=folder: engine.save_checkpoint(f, tag, {"which": "new"}))
                    failed = False
                except OSError as error:
                    assert error.errno == errno.ENOSPC and f"No space left on device (on rank {victim})" in str(error)
                    failed, failures = True, failures + 1
                reports = [None, None]
                dist.all_gather_object(reports, (failed, next(count)))
                assert reports[0][0] == reports[1][0]
                assert engine.load_checkpoint(folder)[1]["which"] in (("old", "new") if failed else ("new",))
                engine.save_checkpoint(folder, "next")
                assert_tidy(folder)
                if reports[victim][1] <= moment:
                    break
        return failures

    assert run_ranks(body)[0] > 15


@pytest.mark.parametrize("options", [{}, ASYNC], ids=["blocking", "asynchronous"])
def test_one_ranks_write_stops_part_way(tmp_path, options):
    def body():
        engine = kit.train(kit.make_engine(3, **options), 1)
        engine.save_checkpoint(tmp_path, "tag")
        deepspeed.checkpoint.wait_for_saves()
        files, expected = listing(tmp_path), kit.everything(engine)
        kit.train(engine, 2)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        with pytest.raises(OSError, match=r"File too large \(on rank 1\).*rank00001"):
            engine.save_checkpoint(tmp_path, "tag")
            deepspeed.checkpoint.wait_for_saves()
        engine.load_checkpoint(tmp_path)
        kit.assert_same(kit.everything(engine), expected)
        assert listing(tmp_path) == files

    run_ranks(body)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_power_cut_finds_every_file_synced_before_it_is_named(tmp_path):
    def body():
        engine, synced, unsynced_folders, real_fsync = kit.make_engine(2), set(), set(), os.fsync

        def fsync(descriptor):
            real_fsync(descriptor)
            synced.add(path := os.readlink(f"/proc/self/fd/{descriptor}"))
            unsynced_folders.discard(path)

        def check(event, arguments):
            if event == "os.rename" and Path(arguments[0]).name != "trial":
                source, target = map(Path, arguments[:2])
                assert {str(path) for path in (source, *source.glob("*"))} <= synced
                assert target.name not in ("manifest.json", "zero_to_fp32.py") or not unsynced_folders
                unsynced_folders.add(str(target.parent))

        os.fsync = fsync
        sys.addaudithook(check)
        for _ in range(2):
            engine.save_checkpoint(tmp_path.resolve(), "tag")
            assert synced and not unsynced_folders

    run_ranks(body, world=1)


def test_a_load_writes_nothing_and_a_save_that_cannot_write_says_why(tmp_path):
    def body():
        engine = kit.make_engine(3)
        engine.save_checkpoint(tmp_path, "tag")

        def read_only(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event in EVENTS - {"open"}) and str(tmp_path) in str(arguments[0]):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), arguments[0])

        sys.addaudithook(read_only)
        with pytest.raises(OSError, match="Read-only file system"):
            engine.save_checkpoint(tmp_path, "tag")
        assert engine.load_checkpoint(tmp_path)[0]

    run_ranks(body)


def test_a_real_kill_just_before_an_overwrite_commits(tmp_path):
    def doomed():
        engine = kit.train(kit.make_engine(3), 1)
        engine.save_checkpoint(tmp_path, "only")
        kit.train(engine, 2)

        def kill(event):
            if event == "os.rename":
                os.kill(os.getpid(), signal.SIGKILL)

        with pytest.raises(RuntimeError, match="has died"):
            FileOperations().during(kill, lambda: engine.save_checkpoint(tmp_path, "only"))
        return "told"

    def resume():
        engine = kit.make_engine(3, seed=1)
        engine.load_checkpoint(tmp_path)
        assert engine.global_steps == 1
        engine.save_checkpoint(tmp_path)
        return kit.weights(kit.train(engine, kit.STEPS))

    assert run_ranks(doomed, may_die=True) == [None, "told"]
    assert list(tmp_path.glob(".partial-*"))
    kit.assert_near(run_ranks(resume)[0], kit.oracle())
    assert_tidy(tmp_path)


def test_a_handler_that_saves_waits_for_the_running_save_or_load(tmp_path):
    def signal_after(owner, name):
        original = getattr(owner, name)

        def once(*arguments):
            setattr(owner, name, original)
            result = original(*arguments)
            signal.raise_signal(signal.SIGTERM)
            return result

        setattr(owner, name, once)

    def body():
        engine = kit.train(kit.make_engine(3), 2)
        expected = kit.everything(engine)
        signal.signal(signal.SIGTERM, lambda *_: engine.save_checkpoint(tmp_path, "last"))
        signal_after(saving._Save, "collect")
        engine.save_checkpoint(tmp_path, "periodic")
        assert (tmp_path / "latest").read_text() == "last"
        kit.train(engine, 3)
        signal_after(loading._Load, "write_parameters")
        engine.load_checkpoint(tmp_path, "periodic")
        other = kit.make_engine(3, seed=1)
        other.load_checkpoint(tmp_path, "last")
        kit.assert_same(kit.everything(other), expected)

    run_ranks(body)


def test_a_half_finished_load_is_neither_saved_nor_exported(tmp_path):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room for the moments")

    def body():
        kit.train(kit.make_engine(2), 1).save_checkpoint(tmp_path, "last")
        engine = kit.make_engine(2, seed=1)
        files = listing(tmp_path)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="no room"):
            if dist.get_rank() == 1:
                patch.setattr(loading.OptimizerLoad, "write", out_of_memory)
            engine.load_checkpoint(tmp_path)
        for save in engine.save_checkpoint, engine.save_16bit_model:
            with pytest.raises(CheckpointError, match="half done"):
                save(tmp_path, "last")
        engine.load_checkpoint(tmp_path)
        assert listing(tmp_path) == files
        engine.save_checkpoint(tmp_path, "last")

    run_ranks(body)


def test_tags(tmp_path):
    def body():
        engine, folder, rank = kit.make_engine(1), tmp_path / "saves", dist.get_rank()
        for tag in "../out", str(tmp_path / "out"), "a/../../out", "", "latest", " padded":
            with pytest.raises(ValueError, match="tag"):
                engine.save_checkpoint(folder, tag if rank else "fine")
        with pytest.raises(ValueError, match="outside"):
            engine.load_checkpoint(folder, "../out")
        assert not os.listdir(tmp_path)
        dist.barrier()
        for tag in 7, "runs/best", f"rank{rank}":
            engine.save_checkpoint(folder, tag, {"tag": str(tag)}, save_latest=tag == 7)
        loaded = [engine.load_checkpoint(folder, tag)[1]["tag"] for tag in (None, 7, "runs/best", "rank0")]
        assert loaded == ["7", "7", "runs/best", "rank0"]
        with pytest.raises(ValueError, match="different tags"):
            kit.make_engine(1, checkpoint={"tag_validation": "Fail"}).save_checkpoint(folder, f"rank{rank}")

    run_ranks(body)


def test_a_clients_own_manifest_is_not_replaced(tmp_path):
    (tmp_path / "tag").mkdir()
    (tmp_path / "tag/manifest.json").write_text('{"mine": 1}')

    def body():
        with pytest.raises(CheckpointError, match="not ours"):
            kit.make_engine(0).save_checkpoint(tmp_path, "tag")

    run_ranks(body, world=1)
    assert listing(tmp_path) == ["tag/manifest.json"]


def hold_background_writes():
    """Until the returned event is set, other threads stop at their first fsync."""
    release, real_fsync = threading.Event(), os.fsync

    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            release.wait()
        real_fsync(descriptor)

    os.fsync = fsync
    return release


@pytest.mark.parametrize("stage", [0, 3])
def test_training_goes_on_beside_an_asynchronous_save(tmp_path, stage):
    def body():
        release = hold_background_writes()
        engine, client_state = kit.train(kit.make_engine(stage, "bf16", **ASYNC), 2), {"epoch": [2]}
        expected = kit.everything(engine)
        engine.save_checkpoint(tmp_path, "first", client_state)
        client_state["epoch"].append(3)
        kit.train(engine, 4)
        assert not (tmp_path / "latest").exists()
        other = kit.make_engine(stage, "bf16", seed=1)
        other.save_checkpoint(tmp_path, "beside", save_latest=False)  # Must not take the running save for a leftover.
        with pytest.raises(CheckpointError, match="still running"):
            other.save_checkpoint(tmp_path, "first")
        release.set()
        assert other.load_checkpoint(tmp_path)[1]["epoch"] == [2]
        kit.assert_same(kit.everything(other), expected)
        engine.save_checkpoint(tmp_path, "first")
        engine.destroy()
        other.load_checkpoint(tmp_path)
        assert other.global_steps == 4

    run_ranks(body)
    assert_tidy(tmp_path)


@pytest.mark.parametrize("stage", [0, 3])
def test_the_host_copy_is_made_ahead_and_freed_with_the_engine(stage, tmp_path):
    def body():
        allocate, sizes, blocks = background._host_memory, [], weakref.WeakSet()

        def note(size, device):
            sizes.append(size)
            blocks.add(block := allocate(size, device))
            return block

        background._host_memory = note
        engine = kit.make_engine(stage, "bf16", model=lambda: torch.nn.Linear(300, 200), **ASYNC)
        engine.module.register_buffer("late", torch.arange(99.0, device=engine.device))
        engine.backward(engine(torch.ones(1, 300, dtype=torch.bfloat16, device=engine.device)).sum())
        engine.step()
        expected = kit.everything(engine)
        for _ in range(2):
            engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        kit.assert_same(kit.everything(engine), expected)
        model_file = 120_400 if stage < 3 and dist.get_rank() == 0 else 0
        assert 350_000 < sizes[0] - model_file < 370_000  # Half of the masters and two moments.
        assert sum(sizes[1:]) < 4000
        engine.destroy()
        gc.collect()
        assert not blocks

    run_ranks(body)


def test_an_asynchronous_failure_is_raised_by_the_next_save(tmp_path):
    def body():
        engine, operations = kit.make_engine(2, **ASYNC), FileOperations()
        engine.save_checkpoint(tmp_path, "tag", {"which": "old"})
        engine.load_checkpoint(tmp_path)

        def fail(event):
            if dist.get_rank() == 1 and event == "fsync":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        operations.hook = fail
        engine.save_checkpoint(tmp_path, "tag", {"which": "new"})
        with pytest.raises(OSError, match="No space left"):
            engine.save_checkpoint(tmp_path, "tag")
        assert engine.load_checkpoint(tmp_path)[1]["which"] == "old"

    run_ranks(body)
    assert_tidy(tmp_path)


EXITING = """
import resource, signal, sys
import deepspeed, torch.distributed as dist
from checkpoint import kit
deepspeed.init_distributed("gloo")
good, bad = (kit.make_engine(2, checkpoint={"async_save": True}) for _ in range(2))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
bad.save_checkpoint(sys.argv[1], "bad", {"large": bytes(200_000)})
good.save_checkpoint(sys.argv[1], "good")
del good, bad
dist.destroy_process_group()
"""


def test_exit_waits_for_asynchronous_saves_and_reports_a_failure(tmp_path):
    tests = Path(__file__).parents[1]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = {**os.environ, **world, "PYTHONPATH": f"{tests}:{tests.parent}"}
    command = [sys.executable, "-c", EXITING, tmp_path]
    ranks = [subprocess.Popen(command, env={**env, "RANK": r, "LOCAL_RANK": r}, stderr=subprocess.PIPE) for r in "01"]
    for rank in ranks:
        assert b"last checkpoint was not saved: [Errno 27] File too large" in rank.communicate()[1]
        assert rank.returncode == 1
    assert sorted(os.listdir(tmp_path)) == ["good", "latest", "zero_to_fp32.py"]


def test_a_checkpoint_can_be_moved_and_its_tag_renamed(tmp_path):
    def body():
        engine = kit.train(kit.make_engine(2), 1)
        engine.save_checkpoint(tmp_path / "here")
        shutil.move(tmp_path / "here/global_step1", tmp_path / "best")
        kit.train(engine, 2).load_checkpoint(tmp_path / "best")
        assert engine.global_steps == 1
        path, _ = engine.load_checkpoint(tmp_path / "best", "best")
        with kit.warnings() as warnings:
            assert engine.load_checkpoint(path) == (None, None)
        assert "is a file" in warnings[0]

    run_ranks(body, world=1)


def test_saves_in_the_wrong_place(tmp_path):
    def body():
        engine = kit.make_engine(3, zero={"stage3_gather_16bit_weights_on_model_save": True})
        with kit.warnings() as warnings, deepspeed.zero.GatheredParameters(engine.module.up.weight, modifier_rank=0):
            engine.save_checkpoint(tmp_path)
        assert dist.get_rank() or "inside GatheredParameters" in warnings[0]
        with pytest.raises(RuntimeError, match=r"rank 0: at save_16bit_model.*\n.*rank 1: at save_checkpoint"):
            (engine.save_checkpoint if dist.get_rank() else engine.save_16bit_model)(tmp_path)

    run_ranks(body)


def test_a_save_goes_on_when_someone_else_has_locked_the_folder(tmp_path):
    def body():
        engine = kit.train(kit.make_engine(2), 1)
        engine.save_checkpoint(tmp_path)
        assert kit.make_engine(2).load_checkpoint(tmp_path)[0]

    (tmp_path / ".partial-dead").mkdir()
    (tmp_path / ".partial-dead/tag").write_text("killed")
    (tmp_path / ".partial-starting").mkdir()  # Another save has made it, and is about to lock it.
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        run_ranks(body, timeout=30)
    finally:
        os.close(descriptor)
    assert [path.name for path in tmp_path.glob(".*")] == [".partial-starting"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("fails", [False, True])
def test_a_dropped_engine_leaves_nothing_of_its_asynchronous_save(tmp_path, fails):
    def body():
        counts, real_fsync = [], os.fsync

        def fsync(descriptor):
            if fails and threading.current_thread() is not threading.main_thread():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real_fsync(descriptor)

        os.fsync = fsync
        for trial in range(4):
            kit.train(kit.make_engine(2, **ASYNC), 1).save_checkpoint(tmp_path, trial)
            gc.collect()  # The engine goes while its save may still be running.
            for thread in threading.enumerate():
                if thread.name == "deepspeed-checkpoint":
                    thread.join()
            gc.collect()
            dist.barrier()
            counts.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")])
        # A joined thread may stay listed for a moment, but a leak adds several with every engine.
        assert counts[-1][0] <= counts[0][0] and counts[-1][1] <= counts[0][1] + 1, counts
        if fails:
            with pytest.raises(OSError, match="No space left"):
                deepspeed.checkpoint.wait_for_saves()
        else:
            assert kit.make_engine(2).load_checkpoint(tmp_path, 3)[0]

    run_ranks(body)


@pytest.mark.skipif(sys.platform != "linux", reason="NVMe offload needs Linux")
@pytest.mark.parametrize("dtype, quantized", [("fp32", False), ("bf16", True)])
def test_a_save_leaves_nvme_state_on_the_disk(tmp_path, dtype, quantized):
    """The files hold 96 MB, or 66 MB with 16-bit weights and 8-bit moments. Their mappings must stay untouched too."""
    swap = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    options = {"model": lambda: torch.nn.Linear(2000, 4000), "zero": {"offload_optimizer": swap, "offload_param": swap}}
    options |= {"dtype": dtype, "data_types": {"quantized_optimizer_states": quantized}}

    def step(engine):
        engine.backward(engine(torch.ones(1, 2000, device=engine.device, dtype=engine.module.bias.dtype)).sum())
        engine.step()

    def body():
        release = hold_background_writes()
        engine = kit.make_engine(3, **options, **ASYNC)
        step(engine)
        mapped = kit.memory("RssFile")
        with kit.peak_growth() as growth:
            engine.save_checkpoint(tmp_path, "first")
        assert kit.memory("RssFile") - mapped < 10e6
        expected = kit.everything(engine)
        step(engine)
        assert not (tmp_path / "latest").exists()
        with kit.peak_growth() as later:
            release.set()
            deepspeed.checkpoint.wait_for_saves()
        assert max(growth + later) < 30e6
        assert sum(map(len, background.writer_of(engine)._blocks.get(None, ()))) < 1e6
        engine.load_checkpoint(tmp_path)
        kit.assert_same(kit.everything(engine), expected)

        def full(*arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        background.close(engine)
        os.posix_fallocate = full
        with kit.warnings() as warnings:
            engine.save_checkpoint(tmp_path, "second")
        assert (tmp_path / "latest").read_text() == "second" and "has no room" in warnings[0]

    run_ranks(body, world=1)
