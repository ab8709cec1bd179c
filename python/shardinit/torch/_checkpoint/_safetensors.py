"""Writes safetensors files piece by piece. That format's own writer needs every tensor at once."""

import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from shardinit._safetensors_dtypes import DTYPE_CODES
from shardinit.torch._checkpoint import _disk, _workers
from shardinit.torch._fill._kernels import dtype_name

# A tensor that starts on a page goes to the disk without a copy.
_PAGE = 4096
_MOST_UNPADDED_BYTES = 2**20


def dtype_code(name: str, dtype: torch.dtype) -> str:
    if dtype_name(dtype) not in DTYPE_CODES:
        raise TypeError(f"{name!r} is {dtype_name(dtype)}, which safetensors does not have")
    return DTYPE_CODES[dtype_name(dtype)]


class Stored(NamedTuple):
    """A tensor of a checkpoint."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Piece = list[tuple[str, memoryview]]
"""Some tensors' names, each with its next bytes in row-major order."""
Tasks = Iterator[Callable[[], Piece]]
"""Each computes a piece, on any thread."""


class Stream(NamedTuple):
    """Tensors that are computed together, as quantized weights and their scales are."""

    tensors: tuple[Stored, ...]
    tasks: Callable[[], Tasks]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def _alignment(tensor: Stored) -> int:
    """The format allows no gaps, so every tensor is aligned only if the greatest comes first."""
    return _PAGE if tensor.nbytes % _PAGE == 0 else tensor.dtype.itemsize


class WeightsFile:
    """A file whose every byte is decided, though none may be computed yet."""

    def __init__(self, name: str, streams: Sequence[Stream], metadata: Mapping[str, str]) -> None:
        self.name, self._streams = name, streams
        self.tensors = [tensor for stream in streams for tensor in stream.tensors]
        described: dict[str, object] = {"__metadata__": metadata}
        self._starts: dict[str, int] = {}
        end = 0
        for tensor in sorted(self.tensors, key=_alignment, reverse=True):
            start, end = end, end + tensor.nbytes
            self._starts[tensor.name] = start
            described[tensor.name] = {
                "dtype": dtype_code(tensor.name, tensor.dtype),
                "shape": tensor.shape,
                "data_offsets": (start, end),
            }
        text = json.dumps(described, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % (_PAGE if end > _MOST_UNPADDED_BYTES else 8))
        self.header = struct.pack("<Q", len(text)) + text
        self.nbytes = len(self.header) + end

    def is_at(self, path: Path) -> bool:
        """Whether that file has this one's header and length."""
        if not path.is_file() or path.stat().st_size != self.nbytes:
            return False
        with path.open("rb") as file:
            return file.read(len(self.header)) == self.header

    def is_intact_at(self, path: Path) -> bool:
        """Whether that file has every byte of this one, which is computed again to see."""
        with path.open("rb", buffering=0) as file:
            return all(
                os.pread(file.fileno(), len(data), position) == bytes(data)
                for parts in self._pieces()
                for position, data in parts
            )

    def write(self, path: Path, advance: Callable[[int], object]) -> None:
        """Returns when the disk has it. `advance` is told the bytes of each piece."""
        _disk.write_file(path, self.nbytes, self._pieces(), advance)

    def _pieces(self) -> Iterator[_disk.Parts]:
        yield [(0, memoryview(self.header))]
        done = dict.fromkeys(self._starts, 0)
        tasks = (task for stream in self._streams for task in stream.tasks())
        for piece in filter(None, _workers.results_in_order(tasks)):
            parts = []
            for name, part in piece:
                parts.append((len(self.header) + self._starts[name] + done[name], part))
                done[name] += len(part)
            yield parts
        assert done == {tensor.name: tensor.nbytes for tensor in self.tensors}
