"""What every device runs in place of a partitioned fill, as the text of a StableHLO module."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardinit.jax._primitive import _ffi, _hooks
from shardinit.jax._primitive._filling import Span

# The origin of a device that does not take part in a call.
_ELSEWHERE = 2**64 - 1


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


class _Value(NamedTuple):
    name: str
    type: str
    rank: int


def as_words(indices: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return np.stack([indices, indices >> np.uint64(32)], axis=-1).astype(np.uint32)


def blocks_of(
    spans: Sequence[Span], shape: Sequence[int], tiles: Sequence[int]
) -> dict[tuple[tuple[int, int], ...], NDArray[np.uint64]]:
    """Each block that a piece covers in some tile, as a start and an extent along each axis, with
    its origin in every tile. A call's block is fixed, so a tile skips the calls for other blocks.
    """
    blocks: dict[Any, Any] = {(): np.zeros((), np.uint64)}
    for span, size, count in zip(spans, shape, tiles, strict=True):
        local = -(-size // count)
        parts: Any = defaultdict(functools.partial(np.full, count, _ELSEWHERE, np.uint64))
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


def device_grid(sharding: Any, rank: int) -> NDArray[np.int64] | None:
    """The partition ids by tile, with one last axis for replicas. None if nothing is tiled."""
    if sharding is None or not sharding.is_tiled():
        return None
    tiles = sharding.tile_assignment_dimensions()[:rank]
    return np.array(sharding.tile_assignment_devices(), np.int64).reshape(*tiles, -1)


def _keys_sharding(grid: NDArray[np.int64] | None, axes: Sequence[int]) -> Any:
    """The sharding of keys that run along these axes of an array that is tiled as `grid`."""
    if grid is not None:
        grid = np.moveaxis(grid, axes, range(len(axes)))
        grid = grid.reshape(*grid.shape[: len(axes)], 1, -1)
    return _hooks.tiled_sharding(grid)


def _tensor(shape: Sequence[int], element: str = "ui32") -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


class LocalProgram:
    def __init__(self, operands: Sequence[Any]) -> None:
        self._shapes = [operand.dimensions() for operand in operands]
        self.shardings: list[Any] = [None] * len(operands)
        self._lines: list[str] = []
        self._results: dict[int, _Value] = {}
        self._origins: dict[bytes, str] = {}

    def add_arrays(
        self,
        arrays: Sequence[Sequence[PieceText]],
        results: Sequence[Any],
        shardings: Sequence[Any],
    ) -> None:
        """Arrays that differ in their keys alone share a call, since XLA is slow on each."""
        alike: dict[Any, list[int]] = defaultdict(list)
        for i, (first, *_) in enumerate(arrays):
            kind = (first._replace(row=None), results[i].numpy_dtype(), shardings[i])
            alike[kind if first.may_share and first.row is not None else i].append(i)
        for members in alike.values():
            pieces, result, sharding = (each[members[0]] for each in (arrays, results, shardings))
            written: list[_Value] = []
            for piece in pieces:
                rows = [arrays[i][0].row for i in members] if piece.may_share else [piece.row]
                written = self._write(piece, rows, result, sharding, written)
            self._results.update(zip(members, written, strict=True))

    def text(self) -> bytes:
        partition = "stablehlo.partition_id : tensor<ui32>"
        if self.shardings and self.shardings[-1] is None:
            # In a partial shard_map the sharding counts within a group and partition_id does not.
            # XLA hands each device its own element of an arange, which counts as the sharding does.
            (lanes,), self._shapes[-1] = self._shapes[-1], [1]
            self.shardings[-1] = _hooks.tiled_sharding(np.arange(lanes).reshape(lanes, 1))
            lane = f"%operand{len(self._shapes) - 1}"
            partition = f"stablehlo.reshape {lane} : (tensor<1xui32>) -> tensor<ui32>"
        arguments = (f"%operand{i}: {_tensor(shape)}" for i, shape in enumerate(self._shapes))
        results = [self._results[i] for i in range(len(self._results))]
        names, types, _ = zip(*results, strict=True)
        return f"""module @shard {{
          func.func public @main({", ".join(arguments)}) -> ({", ".join(types)}) {{
            %partition = {partition}
            %zero = stablehlo.constant dense<0> : tensor<ui32>
            %zeros = stablehlo.constant dense<0> : tensor<2xui32>
            {" ".join(self._lines)}
            return {", ".join(names)} : {", ".join(types)}
        }} }}""".encode()

    def _write(
        self, piece: PieceText, rows: list[Any], result: Any, sharding: Any, written: list[_Value]
    ) -> list[_Value]:
        """Writes a piece into the buffer in `written`, or else into a new one for each row."""
        shape = result.dimensions()
        grid = device_grid(sharding, len(shape))
        tiles = (1,) * len(shape) if grid is None else grid.shape[:-1]
        local = [-(-size // count) for size, count in zip(shape, tiles, strict=True)]
        out = _tensor(local, _ffi.ELEMENT_TYPES[result.numpy_dtype().name])
        keys = _Value("%zeros", _tensor([2]), 1)
        if (position := piece.operand) is not None:
            axes = [axis for axis, span in enumerate(piece.spans) if span.of_keys]
            sizes = [*(local[axis] for axis in axes), *self._shapes[position][len(axes) :]]
            self._shapes[position], self.shardings[position] = sizes, _keys_sharding(grid, axes)
            keys = _Value(f"%operand{position}", _tensor(sizes), len(sizes))
        for block, firsts in blocks_of(piece.spans, shape, tiles).items():
            attributes = piece.attributes
            if piece.row is not None:
                attributes += f", rows = {_array(rows)}"
            if [extent for _, extent in block] != local:
                starts, extents = map(_array, zip(*block, strict=True))
                attributes += f", start = {starts}, extent = {extents}"
            operands = [keys, _Value(self._origin(grid, firsts), _tensor([2]), 1), *written]
            name = self._call(operands, attributes, [out] * len(rows), len(shape))
            written = [_Value(f"{name}#{i}", out, len(shape)) for i in range(len(rows))]
        return written

    def _emit(self, operation: str, results: int = 1) -> str:
        name = f"%{len(self._lines)}"
        self._lines.append(f"{name}:{results} = {operation}\n")
        return name

    def _origin(self, grid: NDArray[np.int64] | None, firsts: NDArray[np.uint64]) -> str:
        if grid is None or not firsts.any():
            return "%zeros"
        table = np.zeros((grid.size, 2), np.uint32)  # Row p is partition p's origin.
        table[grid] = as_words(firsts)[..., None, :]
        if (content := table.tobytes()) not in self._origins:
            kind = _tensor(table.shape)
            rows = self._emit(f"stablehlo.constant dense<{table.tolist()}> : {kind}")
            row = self._emit(
                f"stablehlo.dynamic_slice {rows}, %partition, %zero, sizes = [1, 2] "
                f": ({kind}, tensor<ui32>, tensor<ui32>) -> tensor<1x2xui32>"
            )
            self._origins[content] = self._emit(
                f"stablehlo.reshape {row} : (tensor<1x2xui32>) -> tensor<2xui32>"
            )
        return self._origins[content]

    def _call(self, operands: Sequence[_Value], attributes: str, outs: list[str], rank: int) -> str:
        names, types, ranks = zip(*operands, strict=True)
        aliases = f"output_operand_aliases = {_ffi.IN_PLACE}, " if len(operands) > 2 else ""
        return self._emit(
            f"stablehlo.custom_call @{_ffi.FILL_SHARD}({', '.join(names)}) {{"
            f"api_version = 4 : i32, backend_config = {{{attributes}}}, {aliases}"
            f"operand_layouts = [{', '.join(map(_ffi.row_major, ranks))}], "
            f"result_layouts = [{', '.join([_ffi.row_major(rank)] * len(outs))}]}} "
            f": ({', '.join(types)}) -> ({', '.join(outs)})",
            len(outs),
        )


def _array(sizes: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, sizes))}>"
