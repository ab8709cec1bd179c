"""The fill primitive as custom calls, on the platforms that have kernels."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from shardinit.jax._primitive import _ffi, _hooks, _partitioner
from shardinit.jax._primitive._child_keys import folded_in
from shardinit.jax._primitive._filling import Filling, Piece, share_keys
from shardinit.jax._primitive._hooks import Value
from shardinit.jax._primitive._local_program import PieceText


class _Keys(NamedTuple):
    """A piece's operand: its keys, or a table in which its one key is a row."""

    words: Value
    row: int | None = None


def lower(ctx: _hooks.Context, *keys: Value, fillings: tuple[Filling, ...]) -> list[Value]:
    # A transpose or another layout that follows costs a copy. A draw in that order of axes,
    # transposed back, cancels it.
    fates = _hooks.fates_of_results(ctx)
    orders = [fate.order for fate in fates]
    fillings = tuple(
        filling if order is None else filling.transposed(order)
        for filling, order in zip(fillings, orders, strict=True)
    )
    made, results = _emit(ctx, fillings, keys, [fate.is_returned for fate in fates]), []
    for result, order, aval in zip(made, orders, ctx.avals_out, strict=True):
        if order is not None:
            result = stablehlo.transpose(result, mlir.dense_int_array(np.argsort(order).tolist()))
        results.append(
            _hooks.pin_sharding(ctx, result, aval) if any(aval.sharding.spec) else result
        )
    return results


def _emit(
    ctx: _hooks.Context,
    fillings: Sequence[Filling],
    keys: Sequence[Value],
    returned: Sequence[bool],
) -> list[Value]:
    (is_alone, lanes), has_shardy = _hooks.devices_of(ctx), _hooks.has_shardy()
    # There is nothing to partition in a full shard_map, and GSPMD aborts in a partial one.
    is_local = lanes == 1 or (lanes and not has_shardy) or not _partitioner.is_registered

    results: dict[int, Value] = {}
    together: dict[int, list[_Keys]] = {}
    operands = share_keys(fillings, _operands(fillings, keys))
    for i, (filling, own) in enumerate(zip(fillings, operands, strict=True)):
        if 0 in filling.shape:
            results[i] = _ffi.constant(np.zeros(filling.shape, filling.dtype))
        elif is_local or (is_alone and not filling.is_plain):
            results[i] = _whole(filling, own)
        elif filling.is_plain and (is_alone or len(fillings) == 1 or not has_shardy):
            attributes = _attributes(filling.pieces[0])
            (results[i],) = _partitioned(
                _ffi.FILL, [filling], [own[0].words], [0], attributes, lanes
            )
        elif has_shardy:
            together[i] = own
        else:
            (results[i],) = _described([filling], own, [False], lanes)
    if together:
        shared = [each for own in together.values() for each in own]
        made = _described(
            [fillings[i] for i in together], shared, [returned[i] for i in together], lanes
        )
        results.update(zip(together, made, strict=True))
    return [results[i] for i in range(len(fillings))]


def _operands(fillings: Sequence[Filling], keys: Sequence[Value]) -> list[_Keys]:
    """The children of one key are derived by one call: XLA's time grows faster than its calls."""
    pieces = [(piece, filling.shape) for filling in fillings for piece in filling.keyed]
    operands: dict[int, _Keys] = {}
    siblings: dict[Value, list[int]] = defaultdict(list)
    for i, (words, (piece, shape)) in enumerate(zip(keys, pieces, strict=True)):
        if piece.child is not None and len(_ffi.shape_of(words)) == 1:
            siblings[words].append(i)
            continue
        if piece.child is not None:
            child = _ffi.constant(np.uint32(piece.child))
            words = folded_in(words, child, _ffi.shape_of(words)[:-1])
        operands[i] = _Keys(words if 0 in shape else _arranged(words, piece, shape))
    for parent, members in siblings.items():
        children = _ffi.constant(np.array([pieces[i][0].child for i in members], np.uint32))
        table = folded_in(parent, children, [len(members)])
        operands.update((i, _Keys(table, row)) for row, i in enumerate(members))
    return [operands[i] for i in range(len(pieces))]


def _arranged(words: Value, piece: Piece, shape: Sequence[int]) -> Value:
    """A piece's keys with the array's axes and sizes, so that both are sharded alike."""
    source, axes = piece.source_axes(of_keys=True), piece.key_axes
    if _ffi.shape_of(words) != (sizes := [*piece.extents(source), 2]):
        words = stablehlo.reshape(_ffi.tensor_type(sizes, np.uint32), words)
    if source != axes:
        order = [*map(source.index, axes), len(axes)]
        words = stablehlo.transpose(words, mlir.dense_int_array(order))
    before = [piece.spans[axis].start for axis in axes]
    after = [shape[axis] - piece.spans[axis].start - piece.spans[axis].extent for axis in axes]
    if any(before + after):
        padding = ([*each, 0] for each in (before, after, [0] * len(axes)))
        zero = _ffi.constant(np.uint32(0))
        words = stablehlo.pad(words, zero, *map(mlir.dense_int_array, padding))
    return words


def _attributes(piece: Piece) -> _ffi.Attributes:
    """All that the handler is told of a piece, but for its key and the block to write."""
    source = piece.source_axes(of_keys=False)
    attributes = {**piece.spec.attributes(), "shape": np.array(piece.extents(source), np.int64)}
    if (order := piece.key_axes + source) != sorted(order):
        attributes["order"] = np.array(order, np.int64)
    if piece.finish.steps:
        attributes["finish"] = piece.finish.text
    if piece.takes_first_word:
        attributes["first_word"] = True
    return attributes


def _whole(filling: Filling, keys: Sequence[_Keys]) -> Value:
    """The array on one device. Each piece writes into the buffer that the one before returns."""
    result_type = _ffi.tensor_type(filling.shape, filling.dtype)
    zeros = _ffi.constant(np.zeros(2, np.uint32))
    remaining = iter(keys)
    written: list[Value] = []
    for piece in filling.pieces:
        words, row = _Keys(zeros) if piece.spec.is_constant else next(remaining)
        attributes = _attributes(piece)
        if row is not None:
            attributes["rows"] = np.array([row], np.int64)
        attributes["start"] = np.array([span.start for span in piece.spans], np.int64)
        attributes["extent"] = np.array([span.extent for span in piece.spans], np.int64)
        written = _ffi.fill_shard([result_type], words, zeros, written, attributes)
    return written[0]


def _described(
    fillings: Sequence[Filling], keys: Sequence[_Keys], returned: Sequence[bool], lanes: int
) -> list[Value]:
    """One call for several arrays, since XLA spends milliseconds on each that it partitions."""
    operands: list[Value] = []
    positions: list[int] = []
    tables: dict[Value, int] = {}
    for words, row in keys:
        position = len(operands) if row is None else tables.setdefault(words, len(operands))
        if position == len(operands):
            operands.append(words)
        positions.append(position)

    @functools.cache
    def text(piece: Piece) -> str:
        return _ffi.attributes_text(_attributes(piece))

    sources = zip(positions, (each.row for each in keys), strict=True)
    arrays: list[list[PieceText]] = []
    for filling, is_returned in zip(fillings, returned, strict=True):
        arrays.append([])
        may_share = is_returned and len(filling.pieces) == 1
        for piece in filling.pieces:
            operand, row = (None, None) if piece.spec.is_constant else next(sources)
            attributes = text(piece._replace(child=None))
            arrays[-1].append(PieceText(attributes, piece.spans, operand, row, may_share))
    return _partitioned(_ffi.FILL_MANY, fillings, operands, positions, json.dumps(arrays), lanes)


def _partitioned(
    call_name: str,
    fillings: Sequence[Filling],
    operands: Sequence[Value],
    positions: Sequence[int],
    attributes: _ffi.Attributes | str,
    lanes: int,
) -> list[Value]:
    if lanes:
        operands = [*operands, _ffi.constant(np.arange(lanes, dtype=np.uint32))]
    types = [_ffi.tensor_type(filling.shape, filling.dtype) for filling in fillings]
    rule = _partitioner.sharding_rule(fillings, positions, list(map(_ffi.shape_of, operands)))
    extras = None if rule is None else {"sdy.sharding_rule": rule}
    return _ffi.call(call_name, types, operands, attributes, extras=extras)
