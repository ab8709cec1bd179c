"""How a tensor's values become a checkpoint's bytes: as they are, or quantized.

docs/checkpoints.md defines the quantized bits, which are frozen. Every operation on their way is
exactly rounded, and no block depends on the size of a piece.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional

from shardinit.torch._checkpoint._safetensors import Stored
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, row_major

Read = Callable[[Layout], torch.Tensor]
"""Gives a tensor's values at some row-major indices."""
Pieces = Iterator[tuple[torch.Tensor, ...]]

PIECE_ELEMENTS = 2**21

_LARGEST_E4M3 = 448.0
_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEAST_EXPONENT = -126  # of a normal float32, and so of a scale
_MX_BLOCK = 32


class Encoding(Protocol):
    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        """What a file has for this tensor. Raises if it cannot be encoded."""

    def pieces(self, tensor: Stored, read: Read) -> Pieces:
        """The elements of those, in order."""


@dataclass(frozen=True)
class Unquantized:
    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        return (tensor,)

    def pieces(self, tensor: Stored, read: Read) -> Pieces:
        for (index,) in _layouts.chunks((row_major(tensor.shape),), PIECE_ELEMENTS):
            yield (read(index),)


@dataclass(frozen=True)
class BlockFp8:
    """A matrix in e4m3, with a float32 scale for each block."""

    rows: int
    columns: int
    has_power_of_two_scales: bool

    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        if len(tensor.shape) != 2 or not tensor.name.endswith(".weight"):
            raise UnquantizableError(
                f"{tensor.name!r} is saved with shape {tensor.shape}, and FP8 is written only for "
                "matrices that are saved as a layer's weight"
            )
        return (
            tensor._replace(dtype=torch.float8_e4m3fn),
            Stored(f"{tensor.name}_scale_inv", torch.float32, self.grid(tensor.shape)),
        )

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return math.ceil(shape[0] / self.rows), math.ceil(shape[1] / self.columns)

    def pieces(self, tensor: Stored, read: Read) -> Pieces:
        height, width = tensor.shape
        step = self.rows * max(1, PIECE_ELEMENTS // max(1, self.rows * width))
        for start in range(0, height if width else 0, step):
            values = read(row_major(tensor.shape).narrow(0, start, min(start + step, height)))
            down, across = self.grid(values.shape)
            margins = (0, across * self.columns - width, 0, down * self.rows - len(values))
            padded = functional.pad(values, margins).float()
            blocks = padded.view(down, self.rows, across, self.columns)
            largest = torch.maximum(blocks.amax(1), -blocks.amin(1)).amax(2)
            scales = self._scales(_finite(tensor, largest))
            blocks.div_(scales[:, None, :, None]).clamp_(-_LARGEST_E4M3, _LARGEST_E4M3)
            yield padded[: len(values), :width].to(torch.float8_e4m3fn), scales

    def _scales(self, largest: torch.Tensor) -> torch.Tensor:
        if self.has_power_of_two_scales:
            return _power_of_two(_exponent_to_fit(largest, _LARGEST_E4M3))
        # PyTorch may turn a division by one number into a product, which rounds otherwise.
        scales = largest / torch.full_like(largest, _LARGEST_E4M3)
        return torch.where(largest == 0, 1.0, scales.clamp(min=2.0**_LEAST_EXPONENT))


@dataclass(frozen=True)
class Mxfp4:
    """Experts of shape (experts, inputs, outputs) in e2m1, with an e8m0 scale for each 32 inputs.
    A file has the outputs before the inputs, and two values in a byte."""

    def stored(self, tensor: Stored) -> tuple[Stored, ...]:
        experts, inputs, outputs = tensor.shape
        if inputs % _MX_BLOCK:
            raise UnquantizableError(
                f"{tensor.name!r} has {inputs} inputs, and MXFP4 needs a multiple of {_MX_BLOCK}"
            )
        grid = (experts, outputs, inputs // _MX_BLOCK)
        return (
            Stored(f"{tensor.name}_blocks", torch.uint8, (*grid, _MX_BLOCK // 2)),
            Stored(f"{tensor.name}_scales", torch.uint8, grid),
        )

    def pieces(self, tensor: Stored, read: Read) -> Pieces:
        experts, inputs, outputs = tensor.shape
        step = max(1, PIECE_ELEMENTS // inputs)
        for expert in range(experts):
            for start in range(0, outputs, step):
                ranges = range(expert, expert + 1), range(inputs), range(outputs)[start:][:step]
                values = read(_layouts.block(tensor.shape, ranges))
                # The blocks run down the columns, so only the packed bytes need transposing.
                blocks = values.reshape(inputs // _MX_BLOCK, _MX_BLOCK, -1)
                sizes = blocks.to(torch.float32, copy=True)
                is_negative = sizes.signbit()
                sizes.abs_()
                exponents = _exponent_to_fit(_finite(tensor, sizes.amax(1)), _E2M1_SIZES[-1])
                codes = _e2m1_codes(sizes.div_(_power_of_two(exponents)[:, None]), is_negative)
                packed = codes[:, 0::2] | (codes[:, 1::2] << 4)
                yield packed.permute(2, 0, 1), (exponents + 127).to(torch.uint8).T


class UnquantizableError(ValueError):
    """The config asks for a quantization that cannot be written."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}: to write the weights unquantized, pass --no-quantization to the command, "
            "or quantization=False to save_checkpoint"
        )


def _finite(tensor: Stored, largest: torch.Tensor) -> torch.Tensor:
    if not largest.isfinite().all():
        raise UnquantizableError(f"{tensor.name!r} has NaN or infinity, which no scale can fit")
    return largest


def _exponent_to_fit(largest: torch.Tensor, limit: float) -> torch.Tensor:
    """The least e for which largest <= limit * 2^e, or 0 for a block of zeros."""
    mantissas, exponents = torch.frexp(largest)
    limit_mantissa, limit_exponent = math.frexp(limit)
    exponents = exponents - limit_exponent + (mantissas > limit_mantissa)
    return torch.where(largest == 0, 0, exponents.clamp(min=_LEAST_EXPONENT))


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return ((exponents + 127) << 23).view(torch.float32)


def _e2m1_codes(sizes: torch.Tensor, is_negative: torch.Tensor) -> torch.Tensor:
    """A size's code is the number of midpoints that it has passed, and a tie goes to the even one.
    NumPy compares several times as fast as PyTorch."""
    codes, values = is_negative.numpy().view(np.uint8) * np.uint8(8), sizes.numpy()
    for code, (lower, upper) in enumerate(itertools.pairwise(_E2M1_SIZES)):
        midpoint = (lower + upper) / 2
        codes += (values >= midpoint if code % 2 else values > midpoint).view(np.uint8)
    return torch.from_numpy(codes)
