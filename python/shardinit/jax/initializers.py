"""`jax.nn.initializers`, with the same names, signatures and units, plus `algorithm=`.

A scale that is a plain number is applied inside the kernel. A traced or array-valued one is applied
by JAX, in a second pass over the shard. An initializer checks its dtype and its algorithm when it
is called.

Examples:
    >>> lecun_normal()(jax.random.key(0), (4, 8), "bfloat16").dtype.name
    'bfloat16'
"""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.nn.initializers import constant, delta_orthogonal, ones, orthogonal, zeros
from jax.typing import ArrayLike, DTypeLike

from shardinit import Algorithm, Distribution, Normal, Uniform, VarianceScaling
from shardinit._distributions import Axes, Base, Mode
from shardinit.jax import _complex, _samplers
from shardinit.jax._keys import KeyLike
from shardinit.jax._primitive._fill import OutSharding

# The first five are JAX's own, so that this module can stand in for JAX's.
__all__ = [  # noqa: RUF022
    "constant",
    "delta_orthogonal",
    "ones",
    "orthogonal",
    "zeros",
    "Initializer",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
]


class Initializer(Protocol):
    """What the functions of this module return, and Flax and its kin call."""

    def __call__(
        self,
        key: KeyLike,
        shape: _samplers.Shape,
        dtype: DTypeLike | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        """Draws one array.

        Args:
            key: One JAX key, a shardinit key or an integer seed.
            shape: The shape of the whole array.
            dtype: By default the one that the initializer was made with.
            out_sharding: A `NamedSharding`, or a `PartitionSpec` of the current mesh. By default
                the result's users decide.

        Returns:
            The array, of which each device writes its own shard.

        Raises:
            ValueError: The shape lacks an axis that the fans need, the shape or the algorithm is
                invalid, the algorithm cannot draw the dtype, or a `PartitionSpec` has no mesh.
            TypeError: The key is not a single key, the dtype is not supported, or `out_sharding` is
                of another kind.
        """
        ...


class _Preset(Protocol):
    def __call__(
        self,
        in_axis: Axes = -2,
        out_axis: Axes = -1,
        batch_axis: Axes = (),
        dtype: DTypeLike | None = None,
        *,
        algorithm: Algorithm = "philox",
    ) -> Initializer: ...


def _initializer(
    distribution_at: Callable[[Any], Distribution],
    scale: ArrayLike,
    dtype: DTypeLike | None,
    algorithm: Algorithm,
    factor_of: Callable[[Any], Any] = lambda scale: scale,
) -> Initializer:
    """`distribution_at(scale)` must be `distribution_at(1)` times `factor_of(scale)`."""
    static = _samplers.is_static(scale)
    dist = distribution_at(scale if static else 1.0)

    def rescale(values: jax.Array) -> jax.Array:
        return values * jnp.asarray(factor_of(scale), values.dtype)

    def init(
        key: KeyLike,
        shape: _samplers.Shape,
        dtype: DTypeLike | None = dtype,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        if dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating):
            dtype = _samplers.float_dtype(dtype)
            values = _complex.sample(key, dist, shape, dtype, out_sharding, algorithm)
            return values if static else rescale(values)
        if static:
            return _samplers.sample(key, dist, shape, dtype, out_sharding, algorithm)
        return _samplers.sample_then(rescale, key, dist, shape, dtype, out_sharding, algorithm)

    return init


def uniform(
    scale: ArrayLike = 1e-2, dtype: DTypeLike | None = None, *, algorithm: Algorithm = "philox"
) -> Initializer:
    """Uniform on [0, scale).

    Args:
        scale: The upper bound.
        dtype: The initializer's default dtype, or else JAX's.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: A plain `scale` is negative or not finite.
    """
    return _initializer(lambda high: Uniform(0, high), scale, dtype, algorithm)


def normal(
    stddev: ArrayLike = 1e-2, dtype: DTypeLike | None = None, *, algorithm: Algorithm = "philox"
) -> Initializer:
    """Normal with mean 0.

    Args:
        stddev: The standard deviation.
        dtype: The initializer's default dtype, or else JAX's.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: A plain `stddev` is negative or not finite.
    """
    return _initializer(lambda std: Normal(0, std), stddev, dtype, algorithm)


def truncated_normal(
    stddev: ArrayLike = 1e-2,
    dtype: DTypeLike | None = None,
    lower: float = -2.0,
    upper: float = 2.0,
    *,
    algorithm: Algorithm = "philox",
) -> Initializer:
    """A normal cut to [lower * stddev, upper * stddev].

    Args:
        stddev: The standard deviation before the cut.
        dtype: The initializer's default dtype, or else JAX's.
        lower: The lower bound in sigmas: one number that is known while tracing.
        upper: The upper bound, likewise.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: A plain `stddev` is negative or not finite, or the interval is empty or over 10
            sigma out.
        TypeError: A bound is traced or an array.
    """
    return _initializer(
        lambda std: _samplers.truncated(lower, upper, std), stddev, dtype, algorithm
    )


def variance_scaling(
    scale: ArrayLike,
    mode: Mode,
    distribution: Base,
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    dtype: DTypeLike | None = None,
    *,
    algorithm: Algorithm = "philox",
) -> Initializer:
    """Variance `scale / fan`, after any truncation.

    Args:
        scale: The variance times the fan.
        mode: Which fan: "fan_in", "fan_out", their mean "fan_avg", or their geometric mean
            "fan_geo_avg".
        distribution: "truncated_normal", cut at 2 sigma; "normal"; or "uniform".
        in_axis: The axis or axes of the inputs.
        out_axis: The axis or axes of the outputs.
        batch_axis: Axes that count for neither fan.
        dtype: The initializer's default dtype, or else JAX's.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: A plain `scale` is negative or not finite, or a name is unknown.
        TypeError: An axis is not an integer.
    """

    def distribution_at(scale: float) -> Distribution:
        return VarianceScaling(scale, mode, distribution, in_axis, out_axis, batch_axis)

    return _initializer(distribution_at, scale, dtype, algorithm, jnp.sqrt)


_PRESET_DOC = """
Args:
    in_axis: The axis or axes of the inputs.
    out_axis: The axis or axes of the outputs.
    batch_axis: Axes that count for neither fan.
    dtype: The initializer's default dtype, or else JAX's.
    algorithm: "philox", or "threefry" for JAX's numbers.
"""


def _preset(name: str, scale: float, mode: Mode, distribution: Base) -> _Preset:
    def preset(
        in_axis: Axes = -2,
        out_axis: Axes = -1,
        batch_axis: Axes = (),
        dtype: DTypeLike | None = None,
        *,
        algorithm: Algorithm = "philox",
    ) -> Initializer:
        return variance_scaling(
            scale, mode, distribution, in_axis, out_axis, batch_axis, dtype, algorithm=algorithm
        )

    preset.__name__ = preset.__qualname__ = name
    preset.__doc__ = f"`variance_scaling({scale}, {mode!r}, {distribution!r})`.\n{_PRESET_DOC}"
    return preset


glorot_normal = xavier_normal = _preset("glorot_normal", 1.0, "fan_avg", "truncated_normal")
glorot_uniform = xavier_uniform = _preset("glorot_uniform", 1.0, "fan_avg", "uniform")
he_normal = kaiming_normal = _preset("he_normal", 2.0, "fan_in", "truncated_normal")
he_uniform = kaiming_uniform = _preset("he_uniform", 2.0, "fan_in", "uniform")
lecun_normal = _preset("lecun_normal", 1.0, "fan_in", "truncated_normal")
lecun_uniform = _preset("lecun_uniform", 1.0, "fan_in", "uniform")
