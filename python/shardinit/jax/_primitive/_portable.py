"""Fills as plain JAX operations, for platforms that have no kernels.

Every element is an elementwise function of its index, so XLA partitions and fuses all of it.
`threefry` is JAX's own draw. `philox` has its exact words, and JAX's quantile function.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from shardinit import _core
from shardinit._finish import Step
from shardinit.jax._primitive._fill_spec import Family, FillSpec, ResolvedDistribution
from shardinit.jax._primitive._filling import Filling, Piece, share_keys

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)


Sampler = Callable[[Piece, tuple[int, ...], jax.Array], jax.Array]


def fill(*keys: jax.Array, fillings: tuple[Filling, ...]) -> list[jax.Array]:
    return in_steps(_sample, keys, fillings)


def in_steps(
    sample: Sampler, keys: Sequence[jax.Array], fillings: Sequence[Filling]
) -> list[jax.Array]:
    """The arrays by JAX's operations, on what `sample` draws for one key in a given shape."""
    results = []
    for filling, own in zip(fillings, share_keys(fillings, keys), strict=True):
        make = functools.partial(_array, sample, filling)
        if filling.sharding is not None and filling.sharding.mesh.explicit_axes:
            axes = filling.sharding.mesh.explicit_axes
            make = jax.sharding.auto_axes(make, axes=axes, out_sharding=filling.sharding)
        results.append(make(*own))
    return results


def _array(sample: Sampler, filling: Filling, *keys: jax.Array) -> jax.Array:
    remaining = iter(keys)
    blocks = [
        (piece, _block(sample, piece, None if piece.spec.is_constant else next(remaining)))
        for piece in filling.pieces
    ]
    return _joined(blocks)


def _joined(blocks: Sequence[tuple[Piece, jax.Array]]) -> jax.Array:
    """Pieces come from concatenations, so some axis always has a cut that crosses none."""
    if len(blocks) == 1:
        return blocks[0][1]
    for axis in range(blocks[0][1].ndim):
        parts: list[list[tuple[Piece, jax.Array]]] = []
        reached = 0
        for piece, block in sorted(blocks, key=lambda each: each[0].spans[axis].start):
            span = piece.spans[axis]
            if span.start >= reached:
                parts.append([])
            parts[-1].append((piece, block))
            reached = max(reached, span.start + span.extent)
        if len(parts) > 1:
            break
    return lax.concatenate([_joined(part) for part in parts], axis)


def _block(sample: Sampler, piece: Piece, keys: jax.Array | None) -> jax.Array:
    batch, source = piece.source_axes(of_keys=True), piece.source_axes(of_keys=False)
    spec, shape = piece.spec, piece.extents(source)
    if keys is None:
        values = jnp.full(shape, np.float32(spec.resolved.shift)).astype(spec.dtype)
    else:
        draws: Callable[[jax.Array], jax.Array] = functools.partial(sample, piece, shape)
        for _ in batch:
            draws = jax.vmap(draws)
        values = draws(keys.reshape(piece.extents(batch)))
    values = functools.reduce(_after, piece.finish.steps, values)
    return values.transpose(np.argsort(batch + source).tolist())


def _after(values: jax.Array, step: Step) -> jax.Array:
    if step.name == "cast":
        return values.astype(step.operands[0])
    if step.name == "clamped":
        return jnp.clip(values, *map(float, step.constants))
    operation = {"times": lax.mul, "plus": lax.add}[step.name]
    # The reciprocal that stands for a division of bfloat16 is a float32.
    return operation(values.astype(np.float32), *step.constants).astype(values.dtype)


def _sample(piece: Piece, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    if piece.child is not None:
        key = jax.random.fold_in(key, np.uint32(piece.child))
    if piece.takes_first_word:
        with jax.threefry_partitionable(True), jax.enable_x64(True):
            return (jax.random.bits(key, shape, np.uint64) >> 32).astype(np.uint32)
    return (_philox if piece.spec.algorithm == "philox" else _jaxs)(piece.spec, shape, key)


def _jaxs(spec: FillSpec, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    resolved, dtype = spec.resolved, spec.dtype
    with jax.threefry_partitionable(True):
        if resolved.family == Family.BITS:
            return jax.random.bits(key, shape, dtype)
        if resolved.family == Family.UNIFORM:
            values = jax.random.uniform(key, shape, dtype, resolved.lower, resolved.upper)
        elif resolved.family == Family.NORMAL:
            values = jax.random.normal(key, shape, dtype)
        else:
            values = jax.random.truncated_normal(key, resolved.lower, resolved.upper, shape, dtype)
    if resolved.scale != 1:
        values *= np.asarray(resolved.scale).astype(dtype)
    return values + resolved.shift if resolved.shift else values


def _high_word(words: jax.Array, factor: np.uint32) -> jax.Array:
    """Of the 64-bit product, from 16-bit halves: XLA cannot partition `lax.mulhi`."""
    a, b = words >> 16, words & 0xFFFF
    c, d = factor >> 16, factor & 0xFFFF
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)


def _index(shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Each element's row-major index, as its high and low word."""
    high = low = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        if size > 2**32:
            raise NotImplementedError(
                f"without shardinit's kernels an axis has at most 2^32 elements, not {size}: "
                "draw an array of two axes, which has the same values"
            )
        above, below = map(np.uint32, divmod(math.prod(shape[axis + 1 :]), 2**32))
        position = lax.broadcasted_iota(np.uint32, shape, axis)
        low += (step := position * below)
        if math.prod(shape) > 2**32:
            high += _high_word(position, below) + position * above + (low < step)
    return high, low


def philox_words(key: jax.Array, high: jax.Array, low: jax.Array) -> jax.Array:
    """The words at these indices. Each element computes its whole block and keeps one word: a
    block shared by four would tie the sharding to multiples of four."""
    words = jax.random.key_data(key)
    first, second = words[0], words[1]
    a, b = low >> 2 | high << 30, high >> 2
    c = d = jnp.zeros_like(a)
    for _ in range(10):
        a, b, c, d = (
            _high_word(c, _MULTIPLIERS[1]) ^ b ^ first,
            c * _MULTIPLIERS[1],
            _high_word(a, _MULTIPLIERS[0]) ^ d ^ second,
            a * _MULTIPLIERS[0],
        )
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return lax.select_n((low & 3).astype(np.int32), a, b, c, d)


def _philox(spec: FillSpec, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    words = philox_words(key, *_index(shape))
    return words if spec.resolved.family == Family.BITS else philox_values(words, spec)


def philox_values(words: jax.Array, spec: FillSpec) -> jax.Array:
    resolved = spec.resolved
    least, greatest = map(np.float32, _core.bounds(resolved, spec.dtype.name))
    if resolved.family == Family.UNIFORM:
        # Halves, because the width of a range may overflow where its ends do not.
        low, high = (
            bound * resolved.scale + resolved.shift for bound in (resolved.lower, resolved.upper)
        )
        centred = lax.bitcast_convert_type(words ^ np.uint32(2**31), np.int32)
        standard = centred.astype(np.float32) * 2**-31
        scale, shift = high / 2 - low / 2, high / 2 + low / 2
    else:
        standard, scale, shift = _normal_quantile(words, resolved), resolved.scale, resolved.shift
    rest = shift - float(np.float32(shift))
    values = standard * np.float32(scale) + np.float32(rest) + np.float32(shift)
    return jnp.clip(values, least, greatest).astype(spec.dtype)


def _normal_quantile(words: jax.Array, resolved: ResolvedDistribution) -> jax.Array:
    """Each side works from the mass beyond it, which keeps its digits in the tail."""

    def mass_above(z: float) -> float:
        return math.erfc(z / math.sqrt(2)) / 2

    lower, upper = (
        (resolved.lower, resolved.upper)
        if resolved.family != Family.NORMAL
        else (-math.inf, math.inf)
    )
    under, over = mass_above(-lower), mass_above(upper)
    inside = mass_above(lower) - over if lower > -upper else mass_above(-upper) - under

    def beyond(count: jax.Array, outside: float) -> jax.Array:
        step = inside * 2**-32
        return count.astype(np.float32) * np.float32(step) + np.float32(outside + step / 2)

    below, above = beyond(words, under), beyond(~words, over)
    z = ndtri(jnp.minimum(below, above))
    return jnp.where(below < above, z, -z)
