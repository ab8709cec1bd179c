"""Divides the tensors of a checkpoint into pieces, as they are before any encoding."""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from shardinit import _core
from shardinit.torch._checkpoint._buffers import Buffers
from shardinit.torch._checkpoint._safetensors import Piece, Stored, Tasks
from shardinit.torch._checkpoint._workers import Once
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, row_major

Read = Callable[[], torch.Tensor]
"""Computes a piece, on any thread."""

PIECE_BYTES = 2**23

# Matrices that have been measured are kept up to this size, and others are computed again.
_MOST_KEPT_BYTES = 96 * 2**20


class Values:
    def __init__(self, in_parts: Callable[[str], Callable[[Layout], Read]]) -> None:
        """`in_parts` takes a tensor's name, and its result takes row-major indices."""
        self._in_parts = in_parts
        self.buffers = Buffers()
        """For what an encoding makes of the pieces."""
        self._maxima: dict[Stored, list[Once[float]]] = {}
        self._kept: dict[Stored, list[Read]] = {}

    def in_order(self, tensor: Stored) -> Iterator[Read]:
        """Each piece but the last is whole pages of a file, whatever the length of a row."""
        chunks = _layouts.chunks((row_major((math.prod(tensor.shape),)),), _in_piece(tensor))
        return map(self._in_parts(tensor.name), (index for (index,) in chunks))

    def in_bands(self, matrix: Stored, band: int) -> Iterator[Read]:
        """Whole rows, in multiples of `band`."""
        if band == 1 and (kept := self._kept.pop(matrix, None)):
            return (kept.pop(0) for _ in range(len(kept)))
        return map(self._in_parts(matrix.name), _bands(matrix, band))

    def in_columns(self, stack: Stored) -> Iterator[Read]:
        """Whole columns of one matrix at a time, with a first dimension of 1."""
        matrices, rows, columns = map(range, stack.shape)
        step = max(1, _in_piece(stack) // len(rows))
        parts = (
            _layouts.block(stack.shape, (matrices[number:][:1], rows, columns[start:][:step]))
            for number in matrices
            for start in columns[::step]
        )
        return map(self._in_parts(stack.name), parts)

    def measure(self, matrix: Stored) -> Tasks:
        """The tasks that `greatest_magnitude` waits for, unless they were given before."""
        if matrix in self._maxima:
            return
        keeps = _bytes_to_keep(matrix) <= _MOST_KEPT_BYTES
        while keeps and sum(map(_bytes_to_keep, (matrix, *self._kept))) > _MOST_KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        kept: list[Read] = []
        maxima: list[Once[float]] = []
        for read in self.in_bands(matrix, 1):
            if keeps:
                kept.append(read := Once(read))
            maxima.append(Once(functools.partial(_greatest_magnitude, read)))
            yield functools.partial(_writing_nothing, maxima[-1])
        self._maxima[matrix] = maxima
        if keeps:
            self._kept[matrix] = kept

    def greatest_magnitude(self, matrix: Stored) -> float:
        """Infinite if any element is not finite."""
        return max(maximum() for maximum in self._maxima[matrix])


def exported(matrix: torch.Tensor) -> object:
    """For the C++ kernel, which reads bfloat16 and float32."""
    readable = matrix if matrix.dtype == torch.bfloat16 else matrix.float()
    return torch.utils.dlpack.to_dlpack(readable.contiguous())


def _in_piece(tensor: Stored) -> int:
    """How many elements."""
    return PIECE_BYTES // tensor.dtype.itemsize


def _bands(matrix: Stored, band: int) -> list[Layout]:
    (rows, columns), whole = matrix.shape, row_major(matrix.shape)
    step = band * max(1, _in_piece(matrix) // (band * columns))
    return [whole.narrow(0, start, min(start + step, rows)) for start in range(0, rows, step)]


def _bytes_to_keep(matrix: Stored) -> int:
    """A small piece may hold on to the memory of a full one."""
    return math.ceil(matrix.nbytes / PIECE_BYTES) * PIECE_BYTES


def _greatest_magnitude(read: Read) -> float:
    greatest = _core.greatest_magnitude(exported(read()))
    return math.inf if math.isnan(greatest) else greatest


def _writing_nothing(task: Callable[[], object]) -> Piece:
    task()
    return []
