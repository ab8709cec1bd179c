"""Turns a fill of a whole array into each device's fill of its own shard.

XLA calls this once it has decided the result's sharding, which the initializer was never told. The
callbacks must not raise: under GSPMD an exception aborts the process.
"""

import json
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardinit.jax._primitive import _ffi, _hooks, _local_program
from shardinit.jax._primitive._filling import Filling, Span
from shardinit.jax._primitive._hooks import HloShape, HloSharding
from shardinit.jax._primitive._local_program import PieceText, Tiling, as_words, blocks_of

_Partitioned = tuple[bytes, list[HloSharding], HloSharding]
"""A device's module, and the shardings of the call's operands and of its result."""


def origins(shape: Sequence[int], tiles: Sequence[int]) -> NDArray[np.uint32]:
    """The global index at which each tile starts: u32[*tiles, 2], low word first."""
    (piece,) = _whole_piece("", shape, 0)
    ((_, first),) = blocks_of(piece.spans, shape, tiles).items()
    return as_words(first)


def _whole_piece(attributes: str, shape: Sequence[int], batch_rank: int) -> list[PieceText]:
    spans = [Span(0, n, math.prod(shape[i + 1 :]), i < batch_rank) for i, n in enumerate(shape)]
    return [PieceText(attributes, tuple(spans), 0)]


def sharding_rule(
    fillings: Sequence[Filling], positions: Sequence[int], shapes: Sequence[Sequence[int]]
) -> str | None:
    """Shardy's rule for the call. A draw's factors belong to its result alone, so their sharding
    comes back from its users. None if the rule's int32 sizes cannot express a shape.

    `positions` has each piece's operand, and `shapes` each operand's shape.
    """
    sizes: list[int] = []

    def factors(size: int) -> str:
        parts = _int32_factors(size)
        names = [_factor_name(len(sizes) + i) for i in range(len(parts))]
        sizes.extend(parts)
        return "".join(names)

    def listed(tensors: list[list[str]]) -> str:
        return ", ".join(f"[{', '.join(each)}]" for each in tensors)

    results = [[factors(size) for size in filling.shape] for filling in fillings]
    operands: list[list[str]] = [[] for _ in shapes]
    keyed = (
        (x, result) for each, result in zip(fillings, results, strict=True) for x in each.keyed
    )
    for position, (piece, result) in zip(positions, keyed, strict=True):
        operands[position] = [result[axis] for axis in piece.key_axes]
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


def _partition(
    arrays: Sequence[Sequence[PieceText]],
    operands: Sequence[HloShape],
    result: HloShape,
    sharding: HloSharding,
) -> _Partitioned:
    shapes = result.tuple_shapes() if result.is_tuple() else [result]
    shardings = sharding.tuple_elements() or [sharding] * len(shapes)
    results = list(map(Tiling, shapes, shardings))
    return *_local_program.for_fills(arrays, operands, results), sharding


def _partition_one(
    operands: Sequence[HloShape], _: object, result: HloShape, sharding: HloSharding, config: bytes
) -> _Partitioned:
    batch_rank = len(operands[0].dimensions()) - 1
    pieces = _whole_piece(config.decode(), result.dimensions(), batch_rank)
    return _partition([pieces], operands, result, sharding)


def _partition_many(
    operands: Sequence[HloShape], _: object, result: HloShape, sharding: HloSharding, config: bytes
) -> _Partitioned:
    arrays = [
        [PieceText(text, tuple(map(Span._make, spans)), *rest) for text, spans, *rest in pieces]
        for pieces in json.loads(config)
    ]
    return _partition(arrays, operands, result, sharding)


def _partition_wait(
    operands: Sequence[HloShape],
    shardings: Sequence[HloSharding],
    _result: HloShape,
    sharding: HloSharding,
    _config: bytes,
) -> _Partitioned:
    """The operands stay where they are."""
    module = _local_program.for_wait(list(map(Tiling, operands, shardings)))
    return module, list(shardings), sharding


def _infer_one(
    operands: Sequence[HloShape],
    shardings: Sequence[HloSharding | None],
    result: HloShape,
    _config: bytes,
) -> HloSharding:
    """GSPMD's forward rule: the result's batch is tiled as the keys' is."""
    batch_rank = len(operands[0].dimensions()) - 1
    manual = shardings[0] is not None and shardings[0].subgroup_types()
    grid = None if manual else _local_program.device_grid(shardings[0], batch_rank)
    if grid is not None:
        grid = grid.reshape(*grid.shape[:-1], *[1] * (len(result.dimensions()) - batch_rank), -1)
    return _hooks.tiled_sharding(grid)


def _infer_replicated(*_: object) -> HloSharding:
    return _hooks.tiled_sharding(None)


is_registered = _hooks.register_partitioners(
    {
        _ffi.FILL: (_partition_one, _infer_one),
        _ffi.FILL_MANY: (_partition_many, _infer_replicated),
        _ffi.WAIT: (_partition_wait, _infer_replicated),
    }
)
