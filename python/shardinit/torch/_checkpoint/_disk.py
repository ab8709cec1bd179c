"""Writes a large file at the disk's speed, while the caller computes its next pieces.

Whole pages go past the page cache where the file system allows that. Filling the cache takes as
much processor time as drawing the weights, and would push out what other programs keep there.
"""

import collections
import contextlib
import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

# With two, the disk has the next piece as soon as it has finished one.
_THREADS = 2
# So many pieces may wait for the disk while the next is computed.
_MOST_WAITING = 4
# A direct write waits for the disk, so smaller pieces are better gathered in the cache.
_LEAST_DIRECT_BYTES = 2**17
_BUFFER_BYTES = 2**22


def write_file(
    path: Path,
    size: int,
    pieces: Iterable[tuple[int, memoryview]],
    advance: Callable[[int], object],
) -> None:
    """Makes a file of pieces that each have a position, and returns when the disk has it.
    `advance` is told the bytes of each piece."""
    waiting: collections.deque[Future[int]] = collections.deque()
    with contextlib.ExitStack() as stack:
        cached = stack.enter_context(path.open("xb", buffering=0)).fileno()
        os.ftruncate(cached, size)  # Writes that lengthen a file run one at a time.
        file = _File(cached, stack.enter_context(path.open("r+b", buffering=0)).fileno())
        threads = stack.enter_context(ThreadPoolExecutor(_THREADS))
        for position, data in pieces:
            waiting.append(threads.submit(file.write, position, data))
            if len(waiting) > _MOST_WAITING:
                advance(waiting.popleft().result())
        for piece in waiting:
            advance(piece.result())
        os.fsync(cached)


class _File:
    """Each page is written through one of the two descriptors, and never through both."""

    def __init__(self, cached: int, direct: int) -> None:
        self._cached, self._direct = cached, direct
        self._is_direct_refused = False
        self._of_thread = threading.local()

    def write(self, position: int, data: memoryview) -> int:
        start = -position % mmap.PAGESIZE
        end = len(data) - (position + len(data)) % mmap.PAGESIZE
        if end - start < _LEAST_DIRECT_BYTES:
            start = end = 0
        self._write_cached(position, data[:start])
        for first in range(start, end, _BUFFER_BYTES):
            self._write_pages(position + first, data[first : min(first + _BUFFER_BYTES, end)])
        self._write_cached(position + end, data[end:])
        return len(data)

    def _write_pages(self, position: int, data: memoryview) -> None:
        if not self._is_direct_refused:
            try:
                fcntl.fcntl(self._direct, fcntl.F_SETFL, os.O_DIRECT)
                return _write_all(self._direct, position, self._aligned(data))
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._is_direct_refused = True  # The file system takes no such writes.
        self._write_cached(position, data)
        # This starts the disk's work at once, which would otherwise wait for the final sync.
        os.posix_fadvise(self._cached, position, len(data), os.POSIX_FADV_DONTNEED)

    def _write_cached(self, position: int, data: memoryview) -> None:
        _write_all(self._cached, position, data)

    def _aligned(self, data: memoryview) -> memoryview:
        """The same bytes in memory that starts on a page, as a direct write needs."""
        source = np.frombuffer(data, np.uint8)
        if source.ctypes.data % mmap.PAGESIZE == 0:
            return data
        if not hasattr(self._of_thread, "buffer"):
            memory = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
            self._of_thread.buffer = np.frombuffer(memory, np.uint8)
        copy = self._of_thread.buffer[: len(data)]
        copy[:] = source  # NumPy lets other threads run meanwhile.
        return memoryview(copy)


def _write_all(descriptor: int, position: int, data: memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], position + written)
