"""Complex initializers, with JAX's distributions, from two real draws."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardinit import Algorithm, Distribution, Normal, Uniform, VarianceScaling
from shardinit.jax import _keys, _samplers
from shardinit.jax._primitive._child_keys import fold_in_p
from shardinit.jax._primitive._fill import OutSharding
from shardinit.jax._primitive._fill_spec import FillSpec

# The share of a standard complex normal within modulus 2, and what JAX takes for its deviation.
_MASS_WITHIN_TWO = 1 - math.exp(-4)
_STD_WITHIN_TWO = 0.9531116438049121


def sample(
    key: _keys.KeyLike,
    dist: Distribution,
    shape: _samplers.Shape,
    dtype: np.dtype[Any],
    out_sharding: OutSharding,
    algorithm: Algorithm,
) -> jax.Array:
    real = np.finfo(dtype).dtype
    if isinstance(dist, VarianceScaling):
        base, normal = dist.distribution, dataclasses.replace(dist, distribution="normal")
        std = FillSpec.of(normal, shape, real, algorithm).resolved.scale
    elif isinstance(dist, Normal):
        base, std = "normal", dist.std
    else:
        raise TypeError(
            f"dtype {dtype} is not supported here: as in JAX, only normal and the "
            "variance-scaling initializers have complex values"
        )

    def pair(part: Distribution) -> list[jax.Array]:
        keys = (fold_in_p.bind(_keys.as_threefry(key), np.uint32(i)) for i in range(2))
        return [_samplers.sample(each, part, shape, real, out_sharding, algorithm) for each in keys]

    if base == "normal":
        return jax.lax.complex(*pair(Normal(std=std * math.sqrt(0.5))))
    mass, turn = pair(Uniform())
    if base == "uniform":
        modulus = jnp.sqrt(2 * mass) * std
    else:
        modulus = jnp.sqrt(-jnp.log1p(-_MASS_WITHIN_TWO * mass)) * (std / _STD_WITHIN_TWO)
    angle = 2 * math.pi * turn
    return jax.lax.complex(modulus * jnp.cos(angle), modulus * jnp.sin(angle))
