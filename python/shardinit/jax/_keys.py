"""From any kind of key to a JAX threefry2x32 key, whose two words are a shardinit key."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import shardinit

KeyLike = jax.Array | np.ndarray[Any, Any] | shardinit.Key | int


def wrap(words: ArrayLike) -> jax.Array:
    key: jax.Array = jax.random.wrap_key_data(words, impl="threefry2x32")  # type: ignore[arg-type]
    return key


def is_threefry(dtype: np.dtype[Any]) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and dtype.name == "key<fry>"


def as_threefry(key: KeyLike) -> jax.Array:
    """Two words are taken as they are, and one word `w` as `(0, w)`. Four words, as in an `rbg`
    key, give the first two with the third and then the fourth folded in."""
    if isinstance(key, jax.Array) and is_threefry(key.dtype) and key.ndim == 0:
        return key
    if not isinstance(key, jax.Array | np.ndarray):
        return wrap(np.array(shardinit.key(key).words, np.uint32))
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else key
    if words.dtype != np.uint32 or words.shape not in ((1,), (2,), (4,)):
        raise TypeError(
            f"key must be a single PRNG key, not {key.dtype}{list(key.shape)}: make one with "
            "jax.random.key, and map over several with jax.vmap"
        )
    return from_words(words, jax.random.fold_in)


def from_words(words: jax.Array | np.ndarray, fold_in: Callable[..., jax.Array]) -> jax.Array:
    """Keys from one, two or four words each, along the last axis."""
    if words.shape[-1] == 4:
        return fold_in(fold_in(wrap(words[..., :2]), words[..., 2]), words[..., 3])
    if words.shape[-1] == 1:
        words = jnp.concatenate([jnp.zeros_like(words), words], axis=-1)
    return wrap(words)


def as_host_key(key: KeyLike) -> shardinit.Key:
    if not isinstance(key, jax.Array | np.ndarray):
        return shardinit.key(key)
    if isinstance(key, jax.core.Tracer):
        raise TypeError(
            "the key is traced, but names are folded into it on the host: call materialize "
            "outside jax.jit, since it compiles its own programs"
        )
    first, second = np.asarray(jax.random.key_data(as_threefry(key)))
    return shardinit.Key((first, second))
