"""Lends memory for pieces again and again. The allocator would hand it back to the system, and
faulting it in anew takes half as long as drawing into it."""

import math
import mmap
import weakref

import numpy as np
import torch

_LEAST_BYTES = 2**20
_BLOCK_BYTES = 2**24  # Only the pages that are written take memory.


class Buffers:
    """For any thread."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Its memory comes back when the last view of it is gone."""
        count = math.prod(shape) * dtype.itemsize
        if not _LEAST_BYTES <= count <= _BLOCK_BYTES:
            return torch.empty(shape, dtype=dtype)
        try:
            block = self._free.pop()
        except IndexError:
            block = mmap.mmap(-1, _BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
        lent = np.frombuffer(block, np.uint8, count)
        weakref.finalize(lent, self._free.append, block)
        return torch.from_numpy(lent).view(dtype).view(shape)
