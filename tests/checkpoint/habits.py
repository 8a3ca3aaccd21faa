"""A FUSE file system with the habits of real clusters' storage: python habits.py STORE MOUNT HABIT...

It keeps its files in the folder STORE. Two mounts of one store stand for two nodes: each has its own cache of lookups,
and its own locks.

    keeps_folders    renames no folder that has files, as gcsfuse
    small_renames    renames only a folder with one file, as gcsfuse with --rename-dir-limit
    objects          renames nothing, has no modes or links, and writes a file only from its start, as Mountpoint
    no_overwrite     truncates no file
    no_delete        deletes no file
    forgets=N        remembers for N seconds that a name was absent, as NFS
    films=FOLDER     while FOLDER exists, copies the store into it after each change: all that a crash could leave
"""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess
import sys
import time


@contextlib.contextmanager
def mounted(store, mount, *habits):
    import pytest  # The server, which runs this file too, starts much sooner without it.

    store.mkdir(exist_ok=True)
    mount.mkdir()
    server = subprocess.Popen(
        [sys.executable, "-I", __file__, store, mount, *habits], stderr=subprocess.PIPE, text=True
    )
    try:
        while not os.path.ismount(mount):
            if server.poll() is not None:
                reason = server.stderr.read()
                assert "fuse" in reason.lower().splitlines()[-1] or "RuntimeError" in reason, reason
                pytest.skip(f"FUSE cannot be mounted here: {reason[-300:]}")
            time.sleep(0.02)
        yield mount
    finally:
        server.terminate()  # libfuse unmounts on this signal.
        server.communicate()


def refuse(code):
    raise OSError(code, os.strerror(code))


def serve(store, mount, habits):
    import mfusepy

    frames = itertools.count()

    def changed():
        if "films" in habits and os.path.isdir(habits["films"]):
            shutil.copytree(store, f"{habits['films']}/{next(frames):04}")

    class Habits(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            found = os.lstat(store + path) if path else os.fstat(fh)
            times = {f"st_{name}": getattr(found, f"st_{name}_ns") for name in ("atime", "mtime", "ctime")}
            return {key: getattr(found, key) for key in ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid")} | times

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(store + path)]

        def mkdir(self, path, mode):
            os.mkdir(store + path, mode)
            changed()

        def rmdir(self, path):
            os.rmdir(store + path)
            changed()

        def unlink(self, path):
            if "no_delete" in habits:
                refuse(errno.EPERM)
            os.unlink(store + path)
            changed()

        def rename(self, old, new):
            if "objects" in habits:
                refuse(errno.ENOSYS)
            count = len(os.listdir(store + old)) if os.path.isdir(store + old) else 0
            if "keeps_folders" in habits and count:
                refuse(errno.ENOTSUP)
            if "small_renames" in habits and count > 1:
                refuse(errno.EMFILE)
            os.rename(store + old, store + new)
            changed()

        def chmod(self, path, mode):
            if "objects" in habits:
                refuse(errno.EPERM)
            os.chmod(store + path, mode)

        def create(self, path, mode, flags=None):
            descriptor = os.open(store + path, os.O_RDWR | os.O_CREAT, mode)
            changed()
            return descriptor

        def open(self, path, flags):
            if flags & os.O_TRUNC and "no_overwrite" in habits:
                refuse(errno.EPERM)
            if "objects" in habits and flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_TRUNC:
                refuse(errno.EPERM)
            descriptor = os.open(store + path, flags & (os.O_ACCMODE | os.O_TRUNC))
            if flags & os.O_TRUNC:
                changed()
            return descriptor

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            if "objects" in habits and offset != os.fstat(fh).st_size:
                refuse(errno.EINVAL)
            if "-gen" not in path and ".partial-" not in path:  # A reader may look at this file while it is cut short.
                os.pwrite(fh, data[: len(data) - 1], offset)
                changed()
            os.pwrite(fh, data, offset)
            return len(data)

        def release(self, path, fh):
            os.close(fh)

    caches = {"negative_timeout": float(habits.get("forgets", 0)), "entry_timeout": 0, "attr_timeout": 0}
    mfusepy.FUSE(Habits(), mount, foreground=True, nothreads=True, **caches)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], dict(habit.partition("=")[::2] for habit in sys.argv[3:]))
