"""Lends memory for pieces again and again. The allocator would hand it back to the system, and
faulting it in anew takes half as long as drawing into it.

It is in huge pages, where the system has them. A disk takes only so many stretches of memory in one
request, so a direct write from small pages becomes many requests.
"""

import contextlib
import math
import mmap
import weakref

import numpy as np
import numpy.typing as npt
import torch

_LEAST_BYTES = 2**20
_BLOCK_BYTES = 2**24  # Only the pages that are written take memory.


class Buffers:
    """For any thread. Memory comes back when the last view of it is gone."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []

    def bytes(self, count: int) -> npt.NDArray[np.uint8]:
        if not _LEAST_BYTES <= count <= _BLOCK_BYTES:
            return np.empty(count, np.uint8)
        try:
            block = self._free.pop()
        except IndexError:
            block = mmap.mmap(-1, _BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
                block.madvise(mmap.MADV_HUGEPAGE)
        lent = np.frombuffer(block, np.uint8, count)
        weakref.finalize(lent, self._free.append, block)
        return lent

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape) * dtype.itemsize
        if not _LEAST_BYTES <= count <= _BLOCK_BYTES:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self.bytes(count), dtype=dtype).view(shape)
