"""How a tensor's values become a checkpoint's bytes: as they are, or quantized by the C++ kernel.

docs/values.md defines the quantized bits, which are frozen. None depends on the size of a piece.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch

from shardinit import _core
from shardinit.torch._checkpoint._buffers import Buffers
from shardinit.torch._checkpoint._safetensors import Piece, Stored, Tasks
from shardinit.torch._checkpoint._values import Read, Values, exported
from shardinit.torch._checkpoint._workers import Once
from shardinit.torch._fill._kernels import dtype_name
from shardinit.torch._tape._detach import bytes_of

WHOLE = 2**62
"""As a block's side, all of the matrix's rows or columns."""

_LARGEST_E2M1 = 6


class UnquantizableError(ValueError):
    """The config asks for a quantization that cannot be written."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. To write the weights unquantized, pass --no-quantization to the command, "
            "or quantization=False to save_checkpoint"
        )


class Encoding(Protocol):
    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        """What a file has for this tensor. Raises if it cannot be encoded."""

    def tasks(self, tensor: Stored, values: Values) -> Tasks:
        """They compute the bytes of those."""


@dataclass(frozen=True)
class Unquantized:
    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        return (tensor,)

    def tasks(self, tensor: Stored, values: Values) -> Tasks:
        def piece(read: Read) -> Piece:
            return [(tensor.name, bytes_of(read()))]

        return (functools.partial(piece, read) for read in values.in_order(tensor))


class Format(NamedTuple):
    """All that decides the bits, with a tensor's scale. The kernel's header describes it."""

    element: Literal["e4m3", "e2m1", "int4"]
    block: tuple[int, int]
    scale: torch.dtype | None

    def quantize(
        self,
        tensor: Stored,
        piece: torch.Tensor,
        buffers: Buffers,
        tensor_scale: float = 1,
        transposes: bool = False,
    ) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.uint8]]:
        """The bytes of the codes and of the scales."""
        scale = None if self.scale is None else dtype_name(self.scale)
        result = _core.quantize(
            exported(piece),
            self.element,
            scale,
            self.block,
            tensor_scale,
            transposes,
            buffers.bytes,
        )
        if result is None:
            raise _not_finite(tensor)
        return result


MXFP4 = Format("e2m1", (1, 32), torch.float8_e8m0fnu)
NVFP4 = Format("e2m1", (1, 16), torch.float8_e4m3fn)
FP8_WITHOUT_BLOCKS = Format("e4m3", (1, WHOLE), None)


class BlockScales(NamedTuple):
    name: str
    dtype: torch.dtype | None = None
    """If a file has them in a wider dtype than their format."""
    is_vector: bool = False
    """Whether the scales of whole rows have one dimension, and not two."""


class TensorScale(NamedTuple):
    name: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    is_reciprocal: bool = False


@dataclass(frozen=True)
class Quantized:
    """A layer's weight in a format, and how a file holds it. The names replace "weight"."""

    format: Format
    block_scales: BlockScales | None = None
    tensor_scale: TensorScale | None = None
    codes_name: str = "weight"
    codes_dtype: torch.dtype = torch.float8_e4m3fn
    peers: tuple[Stored, ...] = ()
    """Other matrices that have the same tensor's scale."""

    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        if len(tensor.shape) != 2 or not tensor.name.endswith(".weight") or 0 in tensor.shape:
            raise UnquantizableError(
                f"{tensor.name!r} is saved with shape {tensor.shape}, and this format is written "
                "only for matrices that are saved as a layer's weight"
            )
        layer, (rows, columns) = tensor.name.removesuffix("weight"), tensor.shape
        down, across = self.format.block
        in_word = 1
        if self.format.element != "e4m3":
            in_word = 2 * self.codes_dtype.itemsize
            _check_inputs(tensor, columns, math.lcm(in_word, 1 if across == WHOLE else across))
        parts = [Stored(layer + self.codes_name, self.codes_dtype, (rows, columns // in_word))]
        if self.block_scales and self.format.scale:
            name, dtype, is_vector = self.block_scales
            grid = (rows,) if is_vector else (-(-rows // down), -(-columns // across))
            parts.append(Stored(layer + name, dtype or self.format.scale, grid))
        if scale := self.tensor_scale:
            parts.append(Stored(layer + scale.name, scale.dtype, scale.shape))
        return tuple(parts)

    def tasks(self, tensor: Stored, values: Values) -> Tasks:
        codes, *scales = self.stored(tensor)
        tensor_scale = Once(functools.partial(self._tensor_scale, tensor, values))

        def whole_scale() -> Piece:
            if (form := self.tensor_scale) is None:
                return []
            value = 1 / tensor_scale() if form.is_reciprocal else tensor_scale()
            return [(scales[-1].name, bytes_of(torch.tensor(value, dtype=form.dtype)))]

        def rows_of(read: Read) -> Piece:
            code_bytes, scale_bytes = self.format.quantize(
                tensor, read(), values.buffers, tensor_scale()
            )
            piece = [(codes.name, code_bytes.data)]
            if self.format.scale is None:
                return piece
            if scales[0].dtype == self.format.scale:
                return [*piece, (scales[0].name, scale_bytes.data)]
            widened = torch.from_numpy(scale_bytes).view(self.format.scale).to(scales[0].dtype)
            return [*piece, (scales[0].name, bytes_of(widened))]

        for matrix in (tensor, *self.peers) if self.tensor_scale else ():
            yield from values.measure(matrix)
        reads = values.in_bands(tensor, self.format.block[0])
        yield from _ending_with((functools.partial(rows_of, read) for read in reads), whole_scale)

    def _tensor_scale(self, tensor: Stored, values: Values) -> float:
        """The scale of one block that holds what must fit e4m3: the greatest element, or in NVFP4
        the greatest block's scale. There it is a power of two, so that its reciprocal is exact."""
        if self.tensor_scale is None:
            return 1.0
        dtype = self.tensor_scale.dtype
        greatest = 0.0
        for matrix in (tensor, *self.peers):
            greatest = max(greatest, values.greatest_magnitude(matrix))
            if math.isinf(greatest):
                raise _not_finite(matrix)
        if self.format == NVFP4:
            greatest, dtype = greatest / _LARGEST_E2M1, torch.float8_e8m0fnu
        block = torch.tensor([[greatest]], dtype=torch.float32)
        _, scale = Format("e4m3", (1, 1), dtype).quantize(tensor, block, values.buffers)
        return float(torch.from_numpy(scale).view(dtype).float())


@dataclass(frozen=True)
class StackedMxfp4:
    """Experts of shape (experts, inputs, outputs). A file has the outputs before the inputs."""

    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        (experts, inputs, outputs), block = tensor.shape, MXFP4.block[1]
        _check_inputs(tensor, inputs, block)
        grid = (experts, outputs, inputs // block)
        return (
            Stored(f"{tensor.name}_blocks", torch.uint8, (*grid, block // 2)),
            Stored(f"{tensor.name}_scales", torch.uint8, grid),
        )

    def tasks(self, tensor: Stored, values: Values) -> Tasks:
        names = [part.name for part in self.stored(tensor)]
        down_columns = MXFP4._replace(block=MXFP4.block[::-1])

        def outputs_of(read: Read) -> Piece:
            parts = down_columns.quantize(tensor, read()[0], values.buffers, transposes=True)
            return [(name, part.data) for name, part in zip(names, parts, strict=True)]

        return (functools.partial(outputs_of, read) for read in values.in_columns(tensor))


@dataclass(frozen=True)
class WithConstants:
    """An encoding, and small tensors beside it that the weights do not decide."""

    inner: Encoding
    constants: tuple[tuple[Stored, tuple[float, ...]], ...]

    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        return (*self.inner.stored(tensor), *(constant for constant, _ in self.constants))

    def tasks(self, tensor: Stored, values: Values) -> Tasks:
        def constants() -> Piece:
            return [
                (constant.name, bytes_of(torch.tensor(elements, dtype=constant.dtype)))
                for constant, elements in self.constants
            ]

        return _ending_with(self.inner.tasks(tensor, values), constants)


def _ending_with(tasks: Tasks, small: Callable[[], Piece]) -> Tasks:
    """Joins `small` to the last task, lest a few bytes take a large piece's place in a queue."""
    last: Callable[[], Piece] = next(tasks, list)
    for task in tasks:
        yield last
        last = task
    yield lambda: [*last(), *small()]


def _check_inputs(tensor: Stored, inputs: int, multiple: int) -> None:
    if inputs % multiple or not inputs:
        raise UnquantizableError(
            f"{tensor.name!r} has {inputs} inputs, and its format needs a multiple of {multiple}: "
            "choose other sizes, or spare that layer"
        )


def _not_finite(tensor: Stored) -> UnquantizableError:
    return UnquantizableError(f"{tensor.name!r} has NaN or infinity, which no scale can fit")
