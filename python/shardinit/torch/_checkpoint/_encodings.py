"""How a tensor's values become a checkpoint's bytes: as they are, or quantized by the C++ kernel.

docs/values.md defines the quantized bits, which are frozen. None depends on the size of a piece.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch

from shardinit import _core
from shardinit.torch._checkpoint._safetensors import Pieces, Stored
from shardinit.torch._fill._kernels import dtype_name
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, row_major

Read = Callable[[Layout], torch.Tensor]
"""Gives a tensor's values at some row-major indices."""

PIECE_ELEMENTS = 2**21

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


class Values:
    """The values of a checkpoint's tensors before they are encoded."""

    def __init__(self, reader_of: Callable[[str], Read]) -> None:
        self.reader_of = reader_of
        self._greatest: dict[str, float] = {}

    def in_pieces(self, tensor: Stored) -> Iterator[torch.Tensor]:
        read = self.reader_of(tensor.name)
        for (index,) in _layouts.chunks((row_major(tensor.shape),), PIECE_ELEMENTS):
            yield read(index)

    def greatest_magnitude(self, matrix: Stored) -> float:
        """The matrix is computed for this alone, since keeping it would take its size in memory."""
        if matrix.name not in self._greatest:
            found = [_core.greatest_magnitude(_exported(piece)) for piece in self.in_pieces(matrix)]
            if not all(map(math.isfinite, found)):
                raise _not_finite(matrix)
            self._greatest[matrix.name] = max(found)
        return self._greatest[matrix.name]


class Encoding(Protocol):
    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        """What a file has for this tensor. Raises if it cannot be encoded."""

    def pieces(self, tensor: Stored, values: Values) -> Pieces:
        """The bytes of those."""


@dataclass(frozen=True)
class Unquantized:
    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        return (tensor,)

    def pieces(self, tensor: Stored, values: Values) -> Pieces:
        return ((tensor.name, piece) for piece in values.in_pieces(tensor))


class Format(NamedTuple):
    """All that decides the bits, with a tensor's scale. The kernel's header describes it."""

    element: Literal["e4m3", "e2m1", "int4"]
    block: tuple[int, int]
    scale: torch.dtype | None

    def quantize(
        self, tensor: Stored, piece: torch.Tensor, tensor_scale: float = 1, transposes: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The bytes of the codes and of the scales."""
        scale = self.scale and dtype_name(self.scale)
        matrix = _exported(piece)
        result = _core.quantize(matrix, self.element, scale, self.block, tensor_scale, transposes)
        if result is None:
            raise _not_finite(tensor)
        return torch.from_numpy(result[0]), torch.from_numpy(result[1])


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

    def pieces(self, tensor: Stored, values: Values) -> Pieces:
        parts, tensor_scale = self.stored(tensor), 1.0
        if self.tensor_scale:
            tensor_scale = self._tensor_scale(tensor, values, self.tensor_scale.dtype)
            written = 1 / tensor_scale if self.tensor_scale.is_reciprocal else tensor_scale
            yield parts[-1].name, torch.tensor(written, dtype=parts[-1].dtype, device="cpu")
        read, (rows, columns) = values.reader_of(tensor.name), tensor.shape
        step = self.format.block[0] * max(1, PIECE_ELEMENTS // (self.format.block[0] * columns))
        for start in range(0, rows, step):
            piece = read(row_major(tensor.shape).narrow(0, start, min(start + step, rows)))
            codes, scales = self.format.quantize(tensor, piece, tensor_scale)
            yield parts[0].name, codes
            if self.format.scale:
                yield parts[1].name, scales.view(self.format.scale).to(parts[1].dtype)

    def _tensor_scale(self, tensor: Stored, values: Values, dtype: torch.dtype) -> float:
        """The scale of one block that holds what must fit e4m3: the greatest element, or in NVFP4
        the greatest block's scale. There it is a power of two, so that its reciprocal is exact."""
        greatest = max(map(values.greatest_magnitude, (tensor, *self.peers)))
        if self.format == NVFP4:
            greatest, dtype = greatest / _LARGEST_E2M1, torch.float8_e8m0fnu
        block = torch.tensor([[greatest]], dtype=torch.float32, device="cpu")
        _, scale = Format("e4m3", (1, 1), dtype).quantize(tensor, block)
        return float(scale.view(dtype).float())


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

    def pieces(self, tensor: Stored, values: Values) -> Pieces:
        names, read = [part.name for part in self.stored(tensor)], values.reader_of(tensor.name)
        down_columns = MXFP4._replace(block=MXFP4.block[::-1])
        experts, inputs, outputs = tensor.shape
        step = max(1, PIECE_ELEMENTS // inputs)
        for expert in range(experts):
            for start in range(0, outputs, step):
                ranges = range(expert, expert + 1), range(inputs), range(outputs)[start:][:step]
                piece = read(_layouts.block(tensor.shape, ranges))[0]
                parts = down_columns.quantize(tensor, piece, transposes=True)
                yield from zip(names, parts, strict=True)


@dataclass(frozen=True)
class WithConstants:
    """An encoding, and small tensors beside it that the weights do not decide."""

    inner: Encoding
    constants: tuple[tuple[Stored, tuple[float, ...]], ...]

    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        return (*self.inner.stored(tensor), *(constant for constant, _ in self.constants))

    def pieces(self, tensor: Stored, values: Values) -> Pieces:
        yield from self.inner.pieces(tensor, values)
        for constant, elements in self.constants:
            yield constant.name, torch.tensor(elements, dtype=constant.dtype, device="cpu")


def _exported(matrix: torch.Tensor) -> object:
    """The kernel reads bfloat16 and float32."""
    readable = matrix if matrix.dtype == torch.bfloat16 else matrix.float()
    return torch.utils.dlpack.to_dlpack(readable.contiguous())


def _check_inputs(tensor: Stored, inputs: int, multiple: int) -> None:
    if inputs % multiple or not inputs:
        raise UnquantizableError(
            f"{tensor.name!r} has {inputs} inputs, and its format needs a multiple of {multiple}: "
            "choose other sizes, or spare that layer"
        )


def _not_finite(tensor: Stored) -> UnquantizableError:
    return UnquantizableError(f"{tensor.name!r} has NaN or infinity, which no scale can fit")
