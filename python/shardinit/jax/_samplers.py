"""The samplers of `jax.random`, on the fill primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from shardinit import Algorithm, Bits, Distribution, Normal, TruncatedNormal, Uniform, _core
from shardinit.jax import _keys
from shardinit.jax._keys import KeyLike
from shardinit.jax._primitive._fill import OutSharding, fill
from shardinit.jax._primitive._fill_spec import FillSpec

Shape = Sequence[int] | int

_BITS, _NORMAL = Bits(), Normal()


def is_static(value: Any) -> bool:
    """Whether a parameter is one number that is known while tracing, so the kernel can apply it."""
    return not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0


def float_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """JAX's default and its narrowing without x64, with JAX's warning about that."""
    if dtype is not None and np.dtype(dtype) in (np.float64, np.complex128):
        return jax.eval_shape(lambda: jnp.zeros((), dtype)).dtype  # type: ignore[no-any-return]
    return np.dtype(jax.dtypes.canonicalize_dtype(float if dtype is None else dtype))


def _spec(dist: Distribution, shape: Shape, dtype: np.dtype[Any], algorithm: object) -> FillSpec:
    if not isinstance(algorithm, str):  # It may have no hash, and specs are cached.
        raise TypeError(f"algorithm must be 'philox' or 'threefry', not {algorithm!r}")
    return FillSpec.of(dist, shape, dtype, algorithm)


def sample(
    key: KeyLike,
    dist: Distribution,
    shape: Shape,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
    algorithm: Algorithm,
) -> jax.Array:
    spec = _spec(dist, shape, float_dtype(dtype), algorithm)
    return fill(_keys.as_threefry(key), spec, out_sharding)


def sample_then(
    adjust: Callable[[jax.Array], jax.Array],
    key: KeyLike,
    dist: Distribution,
    shape: Shape,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
    algorithm: Algorithm,
) -> jax.Array:
    """For traced or array-valued parameters: a standard draw, and `adjust` to apply them in JAX.

    `threefry` computes in the dtype, as JAX does; `philox` in float32 at least, to round once.
    """
    dtype = float_dtype(dtype)
    _spec(dist, shape, dtype, algorithm)
    working = np.float32 if algorithm == "philox" and dtype.itemsize < 4 else dtype
    standard = sample(key, dist, shape, working, out_sharding, algorithm)
    values = adjust(standard)
    if values.shape != standard.shape:
        raise ValueError(
            f"the parameters broadcast to {values.shape}, not to shape {standard.shape}"
        )
    return _rounded(values, dtype)


def _rounded(values: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """As the kernels round. XLA's cast to float8 overflows to NaN or infinity, and they do not."""
    if dtype.name in _core.saturating_dtypes:
        largest = float(jnp.finfo(dtype).max)
        values = jnp.clip(values, -largest, largest)
    return values.astype(dtype)


def bits(
    key: KeyLike,
    shape: Shape = (),
    dtype: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    algorithm: Algorithm = "philox",
) -> jax.Array:
    """`jax.random.bits`: the generator's raw words.

    Args:
        key: One JAX key, a shardinit key or an integer seed.
        shape: The shape of the whole array.
        dtype: uint32, which is the default.
        out_sharding: A `NamedSharding`, or a `PartitionSpec` of the current mesh. By default the
            result's users decide.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: The shape or the algorithm is invalid, the algorithm cannot draw the dtype, or a
            `PartitionSpec` has no mesh.
        TypeError: The key is not a single key, the dtype is not supported, or `out_sharding` is of
            another kind.
    """
    return sample(key, _BITS, shape, np.uint32 if dtype is None else dtype, out_sharding, algorithm)


def uniform(
    key: KeyLike,
    shape: Shape = (),
    dtype: DTypeLike | None = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
    *,
    out_sharding: OutSharding = None,
    algorithm: Algorithm = "philox",
) -> jax.Array:
    """`jax.random.uniform`: values in [minval, maxval).

    Traced or array-valued bounds are applied by JAX, in a second pass over the shard.

    Args:
        key: One JAX key, a shardinit key or an integer seed.
        shape: The shape of the whole array.
        dtype: A floating-point dtype. By default JAX's.
        out_sharding: A `NamedSharding`, or a `PartitionSpec` of the current mesh. By default the
            result's users decide.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: Plain bounds are reversed or not finite, array-valued ones do not broadcast to
            the shape, the shape or the algorithm is invalid, the algorithm cannot draw the dtype,
            or a `PartitionSpec` has no mesh.
        TypeError: The key is not a single key, the dtype is not supported, or `out_sharding` is of
            another kind.

    Examples:
        >>> uniform(jax.random.key(0), (2, 3), minval=-1).shape
        (2, 3)
    """
    if is_static(minval) and is_static(maxval):
        dist = Uniform(minval, maxval)  # type: ignore[arg-type]
        return sample(key, dist, shape, dtype, out_sharding, algorithm)
    dtype = float_dtype(dtype)

    def stretch(unit: jax.Array) -> jax.Array:
        low, high = jnp.asarray(minval, unit.dtype), jnp.asarray(maxval, unit.dtype)
        values: jax.Array = _between(unit, low, high)
        if algorithm == "philox":
            values = _pull_inside(_rounded(values, dtype), low, high)
        return values

    return sample_then(stretch, key, Uniform(), shape, dtype, out_sharding, algorithm)


# Jitted even in eager mode, as JAX's own is, so that XLA fuses the same multiply-add.
@jax.jit
def _between(unit: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return jnp.maximum(low, unit * (high - low) + low)


@jax.jit
def _pull_inside(values: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Rounding moves a value at most one step past a bound."""
    fixed = jax.lax.stop_gradient(values)
    wide = fixed.astype(low.dtype)
    largest = jnp.finfo(values.dtype).max
    is_over = (wide >= high) & (low < high)
    goal = jnp.where(wide < low, largest, jnp.where(is_over, -largest, fixed))
    return values + (jnp.nextafter(fixed, goal) - fixed)


def normal(
    key: KeyLike,
    shape: Shape = (),
    dtype: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    algorithm: Algorithm = "philox",
) -> jax.Array:
    """`jax.random.normal`: standard normal values.

    Args:
        key: One JAX key, a shardinit key or an integer seed.
        shape: The shape of the whole array.
        dtype: A floating-point dtype. By default JAX's.
        out_sharding: A `NamedSharding`, or a `PartitionSpec` of the current mesh. By default the
            result's users decide.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: The shape or the algorithm is invalid, the algorithm cannot draw the dtype, or a
            `PartitionSpec` has no mesh.
        TypeError: The key is not a single key, the dtype is not supported, or `out_sharding` is of
            another kind.
    """
    return sample(key, _NORMAL, shape, dtype, out_sharding, algorithm)


def truncated(lower: Any, upper: Any, std: Any = 1.0) -> TruncatedNormal:
    if not (is_static(lower) and is_static(upper)):
        raise TypeError(
            "lower and upper must be single numbers that are known while tracing, because they "
            "choose the kernel: pass Python floats (static_argnums under jit), or use "
            "jax.random.truncated_normal for traced or array-valued bounds"
        )
    return TruncatedNormal(0, std, lower, upper)


def truncated_normal(
    key: KeyLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    algorithm: Algorithm = "philox",
) -> jax.Array:
    """`jax.random.truncated_normal`: a standard normal cut to [lower, upper], in sigmas.

    Args:
        key: One JAX key, a shardinit key or an integer seed.
        lower: One number that is known while tracing. It may be infinite.
        upper: Likewise.
        shape: The shape of the whole array, () by default.
        dtype: A floating-point dtype. By default JAX's.
        out_sharding: A `NamedSharding`, or a `PartitionSpec` of the current mesh. By default the
            result's users decide.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: The interval is empty or over 10 sigma out, the shape or the algorithm is
            invalid, the algorithm cannot draw the dtype, or a `PartitionSpec` has no mesh.
        TypeError: A bound is traced or an array, the key is not a single key, the dtype is not
            supported, or `out_sharding` is of another kind.
    """
    shape = () if shape is None else shape
    return sample(key, truncated(lower, upper), shape, dtype, out_sharding, algorithm)
