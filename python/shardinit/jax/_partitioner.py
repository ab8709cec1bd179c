"""Turns a fill of a whole array into each device's fill of its own shard.

XLA calls this once it has decided the result's sharding, which the initializer was never told. The
callbacks must not raise: under GSPMD an exception aborts the process.
"""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardinit.jax import _hooks, _targets
from shardinit.jax._filling import Filling, Span

_ELEMENT_TYPES = {
    "float32": "f32",
    "bfloat16": "bf16",
    "float16": "f16",
    "float64": "f64",
    "uint32": "ui32",
}


# The origin of a device that does not take part in a call.
_ELSEWHERE = 2**64 - 1


class PieceText(NamedTuple):
    """A piece as a call's text describes it, so that a stored program needs no Python object."""

    attributes: str
    spans: Sequence[Span]
    has_keys: bool


def _words(indices: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return np.stack([indices, indices >> np.uint64(32)], axis=-1).astype(np.uint32)


def origins(shape: Sequence[int], tiles: Sequence[int]) -> NDArray[np.uint32]:
    """The global index at which each tile starts: u32[*tiles, 2], low word first."""
    (piece,) = _whole_piece("", shape, 0)
    ((_, first),) = _blocks(piece.spans, shape, tiles).items()
    return _words(first)


def _whole_piece(attributes: str, shape: Sequence[int], batch_rank: int) -> list[PieceText]:
    spans = [Span(0, n, math.prod(shape[i + 1 :]), i < batch_rank) for i, n in enumerate(shape)]
    return [PieceText(attributes, spans, True)]


def _blocks(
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


def sharding_rule(fillings: Sequence[Filling], shapes: Sequence[Sequence[int]]) -> str | None:
    """Shardy's rule for the call. A draw's factors belong to its result alone, so their sharding
    comes back from its users. None if the rule's int32 sizes cannot express a shape."""
    sizes: list[int] = []

    def factors(size: int) -> str:
        parts = _int32_factors(size)
        names = [_factor_name(len(sizes) + i) for i in range(len(parts))]
        sizes.extend(parts)
        return "".join(names)

    def listed(tensors: list[list[str]]) -> str:
        return ", ".join(f"[{', '.join(each)}]" for each in tensors)

    results = [[factors(size) for size in filling.shape] for filling in fillings]
    operands = [
        [result[axis] for axis in piece.key_axes]
        for filling, result in zip(fillings, results, strict=True)
        for piece in filling.keyed
    ]
    operands += [[] for _ in shapes[len(operands) :]]
    whole = []
    for operand, shape in zip(operands, shapes, strict=True):
        rest = [factors(size) for size in shape[len(operand) :]]
        operand += rest
        whole += rest
    if max(sizes, default=0) >= 2**31 or not operands:
        return None
    return (
        f"#sdy.op_sharding_rule<({listed(operands)})->({listed(results)}) "
        f"{{{', '.join(f'{_factor_name(i)}={size}' for i, size in enumerate(sizes))}}} "
        f"need_replication={{{', '.join(whole)}}}, custom>"
    )


def _factor_name(position: int) -> str:
    """Shardy's names: i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + position) if position < 18 else f"z_{position - 17}"


def _int32_factors(size: int) -> list[int]:
    """Mesh axes split the leading factor, so it takes the smallest primes, as many as fit."""
    if size < 2**31:
        return [size]
    leading = 1
    for divisor in range(2, 2**16):
        while size % divisor == 0 and size > divisor and leading * divisor < 2**31:
            leading, size = leading * divisor, size // divisor
    return [size] if leading == 1 else [leading, *_int32_factors(size)]


def _device_grid(sharding: Any, rank: int) -> NDArray[np.int64] | None:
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


class _LocalProgram:
    """What every device runs in place of one call, as StableHLO."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self._shapes = (operand.dimensions() for operand in operands)
        self.shardings: list[Any] = []
        self._arguments: list[str] = []
        self._lines: list[str] = []
        self._results: list[tuple[str, str]] = []
        self._origins: dict[bytes, str] = {}

    def add_array(self, pieces: Sequence[PieceText], result: Any, sharding: Any) -> None:
        shape = result.dimensions()
        grid = _device_grid(sharding, len(shape))
        tiles = (1,) * len(shape) if grid is None else grid.shape[:-1]
        local = [-(-size // count) for size, count in zip(shape, tiles, strict=True)]
        out = _tensor(local, _ELEMENT_TYPES[result.numpy_dtype().name])
        written: list[tuple[str, str, int]] = []
        for piece in pieces:
            axes = [axis for axis, span in enumerate(piece.spans) if span.of_keys]
            keys = ("%zeros", _tensor([2]), 1)
            if piece.has_keys:
                sizes = [*(local[axis] for axis in axes), *next(self._shapes)[len(axes) :]]
                name = self._argument(_tensor(sizes), _keys_sharding(grid, axes))
                keys = (name, _tensor(sizes), len(sizes))
            for block, firsts in _blocks(piece.spans, shape, tiles).items():
                attributes = piece.attributes
                if [extent for _, extent in block] != local:
                    starts, extents = map(_array, zip(*block, strict=True))
                    attributes += f", start = {starts}, extent = {extents}"
                operands = [keys, (self._origin(grid, firsts), _tensor([2]), 1), *written]
                written = [(self._call(operands, attributes, out, len(shape)), out, len(shape))]
        self._results.append(written[0][:2])

    def text(self) -> bytes:
        partition = "stablehlo.partition_id : tensor<ui32>"
        for (lanes,) in self._shapes:
            # In a partial shard_map the sharding counts within a group and partition_id does not.
            # XLA hands each device its own element of an arange, which counts as the sharding does.
            sharding = _hooks.tiled_sharding(np.arange(lanes).reshape(lanes, 1))
            lane = self._argument("tensor<1xui32>", sharding)
            partition = f"stablehlo.reshape {lane} : (tensor<1xui32>) -> tensor<ui32>"
        names, types = (", ".join(each) for each in zip(*self._results, strict=True))
        return f"""module @shard {{
          func.func public @main({", ".join(self._arguments)}) -> ({types}) {{
            %partition = {partition}
            %zero = stablehlo.constant dense<0> : tensor<ui32>
            %zeros = stablehlo.constant dense<0> : tensor<2xui32>
            {" ".join(self._lines)}
            return {names} : {types}
        }} }}""".encode()

    def _argument(self, kind: str, sharding: Any) -> str:
        name = f"%argument{len(self._arguments)}"
        self._arguments.append(f"{name}: {kind}")
        self.shardings.append(sharding)
        return name

    def _emit(self, operation: str) -> str:
        name = f"%{len(self._lines)}"
        self._lines.append(f"{name} = {operation}\n")
        return name

    def _origin(self, grid: NDArray[np.int64] | None, firsts: NDArray[np.uint64]) -> str:
        if grid is None or not firsts.any():
            return "%zeros"
        table = np.zeros((grid.size, 2), np.uint32)  # Row p is partition p's origin.
        table[grid] = _words(firsts)[..., None, :]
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

    def _call(
        self, operands: Sequence[tuple[str, str, int]], attributes: str, out: str, rank: int
    ) -> str:
        names, types, ranks = zip(*operands, strict=True)
        aliases = f"output_operand_aliases = {_targets.IN_PLACE}, " if len(operands) > 2 else ""
        return self._emit(
            f"stablehlo.custom_call @{_targets.FILL_SHARD}({', '.join(names)}) {{"
            f"api_version = 4 : i32, backend_config = {{{attributes}}}, {aliases}"
            f"operand_layouts = [{', '.join(map(_targets.row_major, ranks))}], "
            f"result_layouts = [{_targets.row_major(rank)}]}} : ({', '.join(types)}) -> {out}"
        )


def _array(sizes: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, sizes))}>"


def _partition(
    arrays: Sequence[Sequence[PieceText]], operands: Sequence[Any], result: Any, sharding: Any
) -> tuple[bytes, list[Any], Any]:
    results = result.tuple_shapes() if result.is_tuple() else [result]
    shardings = sharding.tuple_elements() or [sharding] * len(results)
    program = _LocalProgram(operands)
    for each in zip(arrays, results, shardings, strict=True):
        program.add_array(*each)
    return program.text(), program.shardings, sharding


def _partition_one(
    operands: Sequence[Any], _: Any, result: Any, sharding: Any, attributes: bytes
) -> tuple[bytes, list[Any], Any]:
    batch_rank = len(operands[0].dimensions()) - 1
    pieces = _whole_piece(attributes.decode().strip()[1:-1], result.dimensions(), batch_rank)
    return _partition([pieces], operands, result, sharding)


def _partition_many(
    operands: Sequence[Any], _: Any, result: Any, sharding: Any, description: bytes
) -> tuple[bytes, list[Any], Any]:
    arrays = [
        [PieceText(text, [Span(*span) for span in spans], keyed) for text, spans, keyed in pieces]
        for pieces in json.loads(description)
    ]
    return _partition(arrays, operands, result, sharding)


def _infer_one(operands: Sequence[Any], shardings: Sequence[Any], result: Any, _: bytes) -> Any:
    """GSPMD's forward rule: the result's batch is tiled as the keys' is."""
    batch_rank = len(operands[0].dimensions()) - 1
    manual = shardings[0] is not None and shardings[0].subgroup_types()
    grid = None if manual else _device_grid(shardings[0], batch_rank)
    if grid is not None:
        grid = grid.reshape(*grid.shape[:-1], *[1] * (len(result.dimensions()) - batch_rank), -1)
    return _hooks.tiled_sharding(grid)


is_registered = _hooks.register_partitioners(
    {
        _targets.FILL: (_partition_one, _infer_one),
        _targets.FILL_MANY: (_partition_many, lambda *_: _hooks.tiled_sharding(None)),
    }
)
