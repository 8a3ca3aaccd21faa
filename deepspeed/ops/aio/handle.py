"""The interface of upstream's `async_io` op. Where that returns -1, this raises."""

import contextlib
import os
import weakref

import torch

from deepspeed._comm.streams import streams_for

from .files import ALIGNMENT, File, Queue, Request, bytes_of

Path = str | os.PathLike


class aio_handle:
    """Moves tensors to and from files, in several threads. A failure raises. A write never shortens a file.

    Args:
        block_size: The most bytes in one request to the disk.
        queue_depth: The most requests in flight.
        single_submit: A hint without effect.
        overlap_events: A hint without effect.
        intra_op_parallelism: It multiplies `queue_depth`.
    """

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        if min(block_size, queue_depth, intra_op_parallelism) < 1:
            raise ValueError("block_size, queue_depth and intra_op_parallelism must be 1 or more")
        self.get_block_size = lambda: block_size
        self.get_queue_depth = lambda: queue_depth
        self.get_single_submit = lambda: single_submit
        self.get_overlap_events = lambda: overlap_events
        self.get_intra_op_parallelism = lambda: intra_op_parallelism
        self.get_alignment = lambda: ALIGNMENT
        self._queue = Queue(block_size, queue_depth * intra_op_parallelism)
        self._open: list[_Operation] = []
        self._locked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def read(self, buffer: torch.Tensor, filename: Path, validate: bool = False, file_offset: int = 0) -> int:
        """Read from a file, and wait for that. Returns 0.

        Args:
            buffer: The tensor to fill. Its size says how much is read.
            filename: The file's path.
            validate: Read the file afterwards, and raise if it differs from the buffer.
            file_offset: The byte of the file at which to begin.
        """
        _Operation(self._queue, False, buffer, filename, file_offset, validate).finish()
        return 0

    def write(self, buffer: torch.Tensor, filename: Path, validate: bool = False, file_offset: int = 0) -> int:
        """Write to a file, and wait for that. Returns 0.

        Args:
            buffer: The tensor to write.
            filename: The file's path.
            validate: Read the file afterwards, and raise if it differs from the buffer.
            file_offset: The byte of the file at which to begin.
        """
        _Operation(self._queue, True, buffer, filename, file_offset, validate).finish()
        return 0

    def pread(self, buffer: torch.Tensor, filename: Path, validate: bool, *rest: int, **named: int) -> int:
        """`async_pread` or `sync_pread`, as `async` says.

        Args:
            buffer: The tensor to fill. Its size says how much is read.
            filename: The file's path.
            validate: Read the file afterwards, and raise if it differs from the buffer.
            *rest: `async`, which says not to wait, and then `file_offset`.
            **named: The same two, by name.
        """
        return self._start(False, buffer, filename, validate, *rest, **_spelt(named))

    def pwrite(self, buffer: torch.Tensor, filename: Path, validate: bool, *rest: int, **named: int) -> int:
        """`async_pwrite` or `sync_pwrite`, as `async` says.

        Args:
            buffer: The tensor to write.
            filename: The file's path.
            validate: Read the file afterwards, and raise if it differs from the buffer.
            *rest: `async`, which says not to wait, and then `file_offset`.
            **named: The same two, by name.
        """
        return self._start(True, buffer, filename, validate, *rest, **_spelt(named))

    def sync_pread(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        """Read from a file, and `wait`. Returns the number of operations that this finished.

        Args:
            buffer: The tensor to fill. Its size says how much is read.
            filename: The file's path.
            file_offset: The byte of the file at which to begin.
        """
        return self._start(False, buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        """Write to a file, and `wait`. Returns the number of operations that this finished.

        Args:
            buffer: The tensor to write.
            filename: The file's path.
            file_offset: The byte of the file at which to begin.
        """
        return self._start(True, buffer, filename, False, False, file_offset)

    def async_pread(self, buffer: torch.Tensor, filename: Path, file_offset: int = 0) -> int:
        """Start a read, and return 0. The buffer is filled once `wait` has returned.

        Args:
            buffer: The tensor to fill. Its size says how much is read.
            filename: The file's path.
            file_offset: The byte of the file at which to begin.
        """
        return self._start(False, buffer, filename, False, True, file_offset)

    def async_pwrite(self, buffer: torch.Tensor, filename: Path | int, file_offset: int = 0) -> int:
        """Start a write, and return 0. Leave the buffer as it is until `wait` has returned.

        Args:
            buffer: The tensor to write.
            filename: The file's path, or an open descriptor.
            file_offset: The byte of the file at which to begin.
        """
        path = f"/dev/fd/{filename}" if isinstance(filename, int) else filename
        return self._start(True, buffer, path, False, True, file_offset)

    def _start(
        self, writing: bool, buffer: torch.Tensor, path: Path, validate: bool, async_: int, file_offset: int = 0
    ) -> int:
        self._open.append(_Operation(self._queue, writing, buffer, path, file_offset, validate))
        return 0 if async_ else self.wait()

    def wait(self) -> int:
        """Finish every operation, even if one fails. Returns their number."""
        operations = self._open
        self._open = []
        with contextlib.ExitStack() as stack:
            for operation in reversed(operations):
                stack.callback(operation.finish)
        return len(operations)

    def new_cpu_locked_tensor(self, num_elem: int, example_tensor: torch.Tensor) -> torch.Tensor:
        """An empty host tensor that is aligned for direct I/O, and pinned where there is a GPU.

        Args:
            num_elem: Its number of elements.
            example_tensor: A tensor of the wanted dtype.
        """
        nbytes = num_elem * example_tensor.element_size()
        tensor = streams_for().pages(max(nbytes, ALIGNMENT), pinned=True).view(example_tensor.dtype)[:num_elem]
        self._locked.add(tensor.untyped_storage())
        return tensor

    def free_cpu_locked_tensor(self, tensor: torch.Tensor) -> bool:
        """Forget a tensor, and return whether this handle made it. The memory itself goes with its last tensor.

        Args:
            tensor: What `new_cpu_locked_tensor` returned.
        """
        known = tensor.untyped_storage() in self._locked
        self._locked.discard(tensor.untyped_storage())
        return known

    def is_pinned(self, buffer: torch.Tensor) -> bool:
        """Whether a tensor is pinned, or comes from `new_cpu_locked_tensor`.

        Args:
            buffer: Any tensor.
        """
        return buffer.untyped_storage() in self._locked or buffer.is_pinned()


def _spelt(named: dict[str, int]) -> dict[str, int]:
    return {"async_" if name == "async" else name: value for name, value in named.items()}


class _Operation:
    def __init__(
        self, queue: Queue, writing: bool, buffer: torch.Tensor, path: Path, offset: int, validate: bool
    ) -> None:
        if offset < 0:
            raise ValueError(f"file_offset must be 0 or more, not {offset}")
        self._file = File(path, os.O_RDWR | os.O_CREAT if writing else os.O_RDONLY)
        if not writing and (size := os.fstat(self._file.buffered).st_size) < offset + buffer.nbytes:
            raise ValueError(f"{path} has {size:,} bytes, too few to read {buffer.nbytes:,} from offset {offset:,}")
        self._writing = writing
        self._offset = offset
        self._validate = validate
        self._buffer = self._host = buffer.detach()
        if not (buffer.is_cpu and buffer.is_contiguous()):
            self._host = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
            if writing:
                self._host.copy_(self._buffer)
        self._request: Request = queue.submit(writing, self._host, self._file, offset)

    def finish(self) -> None:
        self._request.wait()
        if self._validate:
            stored = bytearray(self._host.nbytes)
            self._file.move(False, memoryview(stored), self._offset, direct=False)
            if stored != bytes_of(self._host):
                raise OSError(f"{self._file.name} differs from the buffer")
        if not self._writing and self._host is not self._buffer:
            self._buffer.copy_(self._host)


def aio_read(
    buffer: torch.Tensor,
    filename: Path,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    """Read from a file with a handle of its own. Returns 0.

    Args:
        buffer: The tensor to fill. Its size says how much is read.
        filename: The file's path.
        block_size: The most bytes in one request to the disk.
        queue_depth: The most requests in flight.
        single_submit: A hint without effect.
        overlap_events: A hint without effect.
        validate: Read the file afterwards, and raise if it differs from the buffer.
    """
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).read(buffer, filename, validate)


def aio_write(
    buffer: torch.Tensor,
    filename: Path,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    """Write to a file with a handle of its own. Returns 0.

    Args:
        buffer: The tensor to write.
        filename: The file's path.
        block_size: The most bytes in one request to the disk.
        queue_depth: The most requests in flight.
        single_submit: A hint without effect.
        overlap_events: A hint without effect.
        validate: Read the file afterwards, and raise if it differs from the buffer.
    """
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).write(buffer, filename, validate)
