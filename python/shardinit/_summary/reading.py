"""Summarizes what one holder has of a tensor, by sending windows of it to the CPU kernel."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardinit import _core

# This bounds the copies from another device, which are at most 32 MiB.
WINDOW_ELEMENTS = 2**21


class Block(NamedTuple):
    """Element `i` of `array[taken]` has the global row-major index `first + dot(i, strides)`."""

    array: Any
    taken: Sequence[range]
    first: int
    strides: Sequence[int]

    @classmethod
    def whole(cls, array: Any) -> "Block":
        return cls(array, list(map(range, array.shape)), 0, row_major_strides(array.shape))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.taken))

    @property
    def index_sum(self) -> int:
        steps = zip(self.taken, self.strides, strict=True)
        last = self.first + sum((len(indices) - 1) * stride for indices, stride in steps)
        return self.size * (self.first + last) // 2


class Held(NamedTuple):
    """What one rank or device has of a tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    blocks: Sequence[Block]
    holder: str = "this process"
    is_buffer: bool = False
    is_saved: bool = True


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def summarize(held: Held) -> _core.ShardSummary:
    total = _core.ShardSummary()
    for block in held.blocks:
        for window in _windows(tuple(block.taken)) if block.size else ():
            steps = zip(window, block.taken, block.strides, strict=True)
            first = block.first + sum((at.start - of.start) * stride for at, of, stride in steps)
            values = block.array[tuple(slice(at.start, at.stop) for at in window)]
            total.add(_summary_of(_on_host(values), held.dtype, first, block.strides))
    return total


def _windows(taken: tuple[range, ...]) -> Iterator[tuple[range, ...]]:
    size = math.prod(map(len, taken))
    if size <= WINDOW_ELEMENTS:
        yield taken
        return
    axis, indices = next(pair for pair in enumerate(taken) if len(pair[1]) > 1)
    rows = max(1, WINDOW_ELEMENTS // (size // len(indices)))
    for start in range(0, len(indices), rows):
        yield from _windows((*taken[:axis], indices[start : start + rows], *taken[axis + 1 :]))


def _on_host(values: Any) -> NDArray[Any]:
    """With the same bits, though perhaps as integers."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(values, torch.Tensor):
        values = values.detach().resolve_conj().resolve_neg().cpu()
        if not values.is_complex():
            values = values.view(getattr(torch, f"uint{8 * values.itemsize}"))
        values = values.numpy()
    array = np.asarray(values)
    low, high = np.lib.array_utils.byte_bounds(array)
    repeats_elements = 0 in array.strides or high - low < array.nbytes
    if repeats_elements or not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    return array


def _summary_of(
    array: NDArray[Any], dtype: str, first: int, strides: Sequence[int]
) -> _core.ShardSummary:
    if _core.can_summarize(dtype):
        return _core.summarize(array, dtype, first, strides)
    if dtype in ("complex64", "complex128"):
        pairs = array[..., None].view(array.real.dtype)
        return _summary_of(pairs, pairs.dtype.name, 2 * first, [*(2 * s for s in strides), 1])

    import ml_dtypes

    if array.itemsize != 1 or not hasattr(ml_dtypes, dtype):
        raise TypeError(f"dtype {dtype} cannot be summarized: leave it out, or view it as integers")
    # For the rarer narrow types, the values give the statistics and the bytes give the checksum.
    summary = _core.summarize(array.view(dtype).astype(np.float32), "float32", first, strides)
    width = (ml_dtypes.iinfo if "int" in dtype else ml_dtypes.finfo)(dtype).bits
    codes = np.asarray(array.view(np.uint8) & (2**width - 1))
    summary.checksum = _core.summarize(codes, "uint8", first, strides).checksum
    return summary
