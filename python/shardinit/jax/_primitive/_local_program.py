"""What every device runs in place of a partitioned call, as a StableHLO module."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from numpy.typing import DTypeLike, NDArray

from shardinit import Constant
from shardinit.jax._primitive import _ffi, _hooks
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Span
from shardinit.jax._primitive._hooks import HloShape, HloSharding, Value

# The origin of a device that does not take part in a call.
_ELSEWHERE = 2**64 - 1

Grid = NDArray[np.int64] | None
"""The partition ids by tile, with one last axis for replicas. None if nothing is tiled."""

Block = tuple[tuple[int, int], ...]
"""A start and an extent along each axis."""


class PieceText(NamedTuple):
    """A piece as a call's text describes it, so that a stored program needs no Python object."""

    attributes: str
    spans: tuple[Span, ...]
    operand: int | None
    """The position of its keys. A constant has none."""
    row: int | None = None
    """Its one key, if the operand is a list of them."""
    may_share: bool = False
    """Whether it is a whole array that outlives the program, and so can be written at any time."""


class Tiling:
    """How XLA has divided an array among the devices."""

    def __init__(self, shape: HloShape, sharding: HloSharding | None) -> None:
        self.shape, self.dtype, self.sharding = shape.dimensions(), shape.numpy_dtype(), sharding
        self.grid = device_grid(sharding, len(self.shape))
        self.tiles = (1,) * len(self.shape) if self.grid is None else self.grid.shape[:-1]
        self.local = [-(-size // count) for size, count in zip(self.shape, self.tiles, strict=True)]


def as_words(indices: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return np.stack([indices, indices >> np.uint64(32)], axis=-1).astype(np.uint32)


def blocks_of(
    spans: Sequence[Span], shape: Sequence[int], tiles: Sequence[int]
) -> dict[Block, NDArray[np.uint64]]:
    """Each block that a piece covers in some tile, with its origin in every tile.

    A call's block is fixed, so a tile skips the calls for other blocks.
    """
    blocks: dict[Block, NDArray[np.uint64]] = {(): np.zeros((), np.uint64)}
    for span, size, count in zip(spans, shape, tiles, strict=True):
        local = -(-size // count)
        parts: dict[tuple[int, int], NDArray[np.uint64]]
        parts = defaultdict(functools.partial(np.full, count, _ELSEWHERE, np.uint64))
        for tile, corner in enumerate(range(0, local * count, local)):
            start = max(corner, span.start)
            # XLA drops a last tile's padding, so a piece that spans the axis may fill that too.
            end = corner + local if span.extent == size else span.start + span.extent
            if (extent := min(corner + local, end) - start) > 0:
                step = 0 if span.of_keys else span.stride
                parts[start - corner, extent][tile] = (start - span.start) * step
        blocks = {
            (*block, part): _sum_of(outer[..., None], inner)
            for block, outer in blocks.items()
            for part, inner in parts.items()
        }
    return blocks


def _sum_of(outer: NDArray[np.uint64], inner: NDArray[np.uint64]) -> NDArray[np.uint64]:
    elsewhere = np.uint64(_ELSEWHERE)
    return np.where((outer == elsewhere) | (inner == elsewhere), elsewhere, outer + inner)


def device_grid(sharding: HloSharding | None, rank: int) -> Grid:
    if sharding is None or not sharding.is_tiled():
        return None
    tiles = sharding.tile_assignment_dimensions()[:rank]
    return np.array(sharding.tile_assignment_devices(), np.int64).reshape(*tiles, -1)


def _keys_sharding(grid: Grid, axes: Sequence[int]) -> HloSharding:
    """The sharding of keys that run along these axes of an array that is tiled as `grid`."""
    if grid is not None:
        grid = np.moveaxis(grid, axes, range(len(axes)))
        grid = grid.reshape(*grid.shape[: len(axes)], 1, -1)
    return _hooks.tiled_sharding(grid)


def _module(
    arguments: Sequence[tuple[Sequence[int], DTypeLike]], body: Callable[..., list[Value]]
) -> bytes:
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        types = [_ffi.tensor_type(shape, dtype) for shape, dtype in arguments]
        with ir.InsertionPoint(module.body):
            func.FuncOp.from_py_func(*types, name="main")(body)  # type: ignore[attr-defined]
        return mlir.module_to_bytecode(module)


def zero_after(values: Sequence[Value]) -> Value:
    """A float32 zero, from a fill that takes these values as operands and ignores them."""
    spec = FillSpec.of(Constant(0), (), np.float32, "philox")
    zeros = _ffi.constant(np.zeros(2, np.uint32))
    result = _ffi.tensor_type((), np.float32)
    operands = [zeros, zeros, *values]
    (zero,) = _ffi.call(_ffi.FILL_SHARD, [result], operands, spec.attributes(), any_layout=True)
    return zero


def for_wait(operands: Sequence[Tiling]) -> bytes:
    """Each device waits for its own shards alone."""
    arguments = [(each.local, each.dtype) for each in operands]
    return _module(arguments, lambda *shards: [zero_after(shards)])


def for_fills(
    arrays: Sequence[Sequence[PieceText]], operands: Sequence[HloShape], results: Sequence[Tiling]
) -> tuple[bytes, list[HloSharding]]:
    """The module, and the sharding that it needs of each operand."""
    shapes = [list(operand.dimensions()) for operand in operands]
    shardings: dict[int, HloSharding] = {}
    for pieces, result in zip(arrays, results, strict=True):
        for piece in pieces:
            if piece.operand is not None:
                axes = [axis for axis, span in enumerate(piece.spans) if span.of_keys]
                shapes[piece.operand][: len(axes)] = [result.local[axis] for axis in axes]
                shardings[piece.operand] = _keys_sharding(result.grid, axes)

    # In a partial shard_map the sharding counts within a group and partition_id does not. There XLA
    # hands each device its own element of a last operand, an arange, which counts as it should.
    has_lanes = len(shardings) < len(operands)
    if has_lanes:
        (lanes,), shapes[-1] = shapes[-1], [1]
        shardings[len(operands) - 1] = _hooks.tiled_sharding(np.arange(lanes).reshape(lanes, 1))

    def main(*arguments: Value) -> list[Value]:
        scalar = _ffi.tensor_type((), np.uint32)
        device = stablehlo.reshape(scalar, arguments[-1]) if has_lanes else stablehlo.partition_id()
        return _Writer(arguments, device).arrays(arrays, results)

    module = _module([(shape, np.uint32) for shape in shapes], main)
    return module, [shardings[i] for i in range(len(operands))]


class _Writer:
    """Emits one device's fills."""

    def __init__(self, keys: Sequence[Value], device: Value) -> None:
        self._keys, self._device = keys, device
        self._zeros = _ffi.constant(np.zeros(2, np.uint32))
        self._origins: dict[bytes, Value] = {}

    def arrays(
        self, arrays: Sequence[Sequence[PieceText]], results: Sequence[Tiling]
    ) -> list[Value]:
        """Arrays that differ in their keys alone share a call, since XLA is slow on each."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for i, (first, *_) in enumerate(arrays):
            kind = (first._replace(row=None), results[i].dtype, results[i].sharding)
            alike[kind if first.may_share and first.row is not None else i].append(i)
        made: dict[int, Value] = {}
        for members in alike.values():
            written: list[Value] = []
            for piece in arrays[members[0]]:
                rows = [arrays[i][0].row for i in members] if piece.may_share else [piece.row]
                written = self._piece(piece, rows, results[members[0]], written)
            made.update(zip(members, written, strict=True))
        return [made[i] for i in range(len(arrays))]

    def _piece(
        self, piece: PieceText, rows: list[int | None], result: Tiling, written: list[Value]
    ) -> list[Value]:
        """Writes a piece into the buffer in `written`, or else into a new one for each row."""
        types = [_ffi.tensor_type(result.local, result.dtype)] * len(rows)
        keys = self._zeros if piece.operand is None else self._keys[piece.operand]
        for block, firsts in blocks_of(piece.spans, result.shape, result.tiles).items():
            attributes = _ffi.parse_attributes(piece.attributes)
            if piece.row is not None:
                attributes["rows"] = np.array(rows, np.int64)
            if [extent for _, extent in block] != result.local:
                attributes["start"], attributes["extent"] = np.array(block, np.int64).T
            origin = self._origin(result.grid, firsts)
            written = _ffi.fill_shard(types, keys, origin, written, attributes)
        return written

    def _origin(self, grid: Grid, firsts: NDArray[np.uint64]) -> Value:
        if grid is None or not firsts.any():
            return self._zeros
        table = np.zeros((grid.size, 2), np.uint32)  # Row p is partition p's origin.
        table[grid] = as_words(firsts)[..., None, :]
        if (content := table.tobytes()) not in self._origins:
            corner = [self._device, _ffi.constant(np.uint32(0))]
            row = stablehlo.dynamic_slice(
                _ffi.constant(table), corner, mlir.dense_int_array([1, 2])
            )
            self._origins[content] = stablehlo.reshape(self._zeros.type, row)
        return self._origins[content]
