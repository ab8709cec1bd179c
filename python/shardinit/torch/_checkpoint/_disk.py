"""Writes a large file at the disk's speed, while the caller computes its next pieces.

Whole pages go past the page cache where the file system allows that. Filling the cache takes as
much processor time as drawing the weights, and would push out what other programs keep there.
"""

import collections
import errno
import fcntl
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from shardinit.torch._checkpoint._buffers import Buffers

Parts = Sequence[tuple[int, memoryview]]
"""What was computed together. Each part has its position in the file."""

# So much may wait for the disk, which lets the caller go on during a flush.
_MOST_WAITING_BYTES = 2**26
_MOST_WAITING_PIECES = 16
# A disk may hold writes in a cache of its own, which the final sync would wait for. So whenever
# the disk is idle and this much is unflushed, a flush starts beside the caller's work.
_FLUSHED_BYTES = 2**26
# A direct write waits for the disk, so smaller parts are better gathered in the cache.
_LEAST_DIRECT_BYTES = 2**17
_BUFFER_BYTES = 2**23


def write_file(
    path: Path, size: int, pieces: Iterable[Parts], advance: Callable[[int], object]
) -> None:
    """Returns when the disk has the file. `advance` is told the bytes of each piece."""
    waiting: collections.deque[tuple[Future[None], int]] = collections.deque()

    def await_first() -> None:
        work, count = waiting.popleft()
        work.result()
        advance(count)

    file = _File(path, size)
    # A second writer would spin on the file's lock, and take a processor from the caller.
    with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as flusher:
        try:
            flush, unflushed = flusher.submit(lambda: None), 0
            for parts in pieces:
                while waiting and waiting[0][0].done():
                    await_first()
                is_idle = len(waiting) <= 1 and flush.done()
                if is_idle and unflushed >= _FLUSHED_BYTES:
                    flush.result()  # The system reports an error only once.
                    flush, unflushed = flusher.submit(os.fdatasync, file.cached), 0
                count = sum(len(data) for _, data in parts)
                waiting.append((writer.submit(file.write, parts), count))
                unflushed += count
                while (
                    len(waiting) > _MOST_WAITING_PIECES
                    or sum(count for _, count in waiting) > _MOST_WAITING_BYTES
                ):
                    await_first()
            while waiting:
                await_first()
            flush.result()
            os.fsync(file.cached)
        finally:
            for work, _ in waiting:
                work.cancel()
            # Only the writer may close it. An interrupt can end the wait for that thread, which
            # would then write into whichever file is the next to get a freed descriptor.
            writer.submit(file.close)


class _File:
    """Each page is written through one of the two descriptors, and never through both."""

    def __init__(self, path: Path, size: int) -> None:
        self.cached = path.open("xb", buffering=0)
        self.cached.truncate(size)  # Writes that lengthen a file run one at a time.
        self._direct = path.open("r+b", buffering=0)
        self._is_direct_refused = False
        self._buffers = Buffers()

    def close(self) -> None:
        self.cached.close()
        self._direct.close()

    def write(self, parts: Parts) -> None:
        for position, data in parts:
            self._write_part(position, data)

    def _write_part(self, position: int, data: memoryview) -> None:
        start = -position % mmap.PAGESIZE
        end = len(data) - (position + len(data)) % mmap.PAGESIZE
        if end - start < _LEAST_DIRECT_BYTES:
            start = end = 0
        self._write_cached(position, data[:start])
        for first in range(start, end, _BUFFER_BYTES):
            self._write_pages(position + first, data[first : min(first + _BUFFER_BYTES, end)])
        self._write_cached(position + end, data[end:])

    def _write_pages(self, position: int, data: memoryview) -> None:
        if not self._is_direct_refused:
            try:
                fcntl.fcntl(self._direct, fcntl.F_SETFL, os.O_DIRECT)
                return _write_all(self._direct.fileno(), position, self._aligned(data))
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._is_direct_refused = True  # The file system takes no such writes.
        self._write_cached(position, data)
        # This starts the disk's work at once, which would otherwise wait for the final sync.
        os.posix_fadvise(self.cached.fileno(), position, len(data), os.POSIX_FADV_DONTNEED)

    def _write_cached(self, position: int, data: memoryview) -> None:
        _write_all(self.cached.fileno(), position, data)

    def _aligned(self, data: memoryview) -> memoryview:
        """The same bytes in memory that starts on a page, as a direct write needs."""
        source = np.frombuffer(data, np.uint8)
        if source.ctypes.data % mmap.PAGESIZE == 0:
            return data
        copy = self._buffers.bytes(_BUFFER_BYTES)[: len(data)]
        copy[:] = source  # NumPy lets other threads run meanwhile.
        return copy.data


def _write_all(descriptor: int, position: int, data: memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], position + written)
