"""`fold_in` and `split` of threefry2x32 keys as custom calls.

XLA compiles the twenty rounds of each of JAX's own anew, which for a Flax model takes longer than
all the fills do.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.core.primitives import random_fold_in_p, random_split_p
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from shardinit.jax._primitive import _define, _ffi, _hooks
from shardinit.jax._primitive._hooks import Value


def _broadcast(words: Value, shape: Sequence[int], dimensions: Sequence[int]) -> Value:
    if _ffi.shape_of(words) == list(shape):
        return words
    result_type = _ffi.tensor_type(shape, np.uint32)
    return stablehlo.broadcast_in_dim(result_type, words, mlir.dense_int_array(dimensions))


def folded_in(keys: Value, numbers: Value, shape: Sequence[int]) -> Value:
    """Keys line up with the result's leading dimensions, and numbers with its trailing ones."""
    rank = len(shape)
    keys = _broadcast(keys, (*shape, 2), [*range(len(_ffi.shape_of(keys)) - 1), rank])
    numbers = _broadcast(numbers, shape, range(rank - len(_ffi.shape_of(numbers)), rank))
    return _ffi.call(_ffi.FOLD_IN, [keys.type], [keys, numbers], {})[0]


def _derive(ctx: _hooks.Context, keys: Value, numbers: Value) -> list[Value]:
    return [folded_in(keys, numbers, ctx.avals_out[0].shape)]


def _lower_split(
    ctx: _hooks.Context, keys: Value, *, shape: tuple[int, ...], out_sharding: object = None
) -> list[Value]:
    """With partitionable Threefry, child i of a split is the key with i folded in.

    Newer JAX releases pass `out_sharding`. Keys are small: each device derives them all.
    """
    counts = stablehlo.iota(_ffi.tensor_type([math.prod(shape)], np.uint32), 0)
    return _derive(ctx, keys, stablehlo.reshape(_ffi.tensor_type(shape, np.uint32), counts))


def _type_of_fold_in(keys: ShapedArray, numbers: ShapedArray) -> object:
    """Unlike JAX's, it takes a literal in a shard_map, where the keys vary and that does not."""
    if numbers.size == 1 and numbers.ndim <= keys.ndim:
        return keys
    return random_fold_in_p.abstract_eval(keys, numbers)[0]


def _type_of_split(keys: ShapedArray, **params: object) -> object:
    return random_split_p.abstract_eval(keys, **params)[0]


def _jaxs_fold_in(keys: jax.Array, numbers: jax.Array) -> jax.Array:
    shape = jax.lax.broadcast_shapes(keys.shape, numbers.shape)
    fold_in = jax.random.fold_in
    for _ in shape:
        fold_in = jax.vmap(fold_in)
    return fold_in(*(jax.numpy.broadcast_to(each, shape) for each in (keys, numbers)))


def _jaxs_split(keys: jax.Array, **params: object) -> object:
    with jax.threefry_partitionable(True):
        return random_split_p.bind(keys, **params)


def _batch(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: object,
) -> tuple[jax.Array, int]:
    """Operands have their batch dimensions first, and broadcast as JAX's elementwise ones do."""
    moved = [
        operand[None] if axis is None else jax.numpy.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    rank = max(operand.ndim for operand in moved)
    aligned = [jax.lax.expand_dims(each, range(each.ndim, rank)) for each in moved]
    return primitive.bind(*aligned, **params), 0


fold_in_p = _define.define("shardinit_fold_in", _type_of_fold_in, _derive, _jaxs_fold_in)
split_p = _define.define("shardinit_split", _type_of_split, _lower_split, _jaxs_split)
for _each in (fold_in_p, split_p):
    batching.primitive_batchers[_each] = functools.partial(_batch, _each)
