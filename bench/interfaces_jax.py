"""The JAX interfaces, beside stock JAX: cases for `interfaces.py`.

Each case sets up and returns our call and the stock call. The first call of each compiles.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

import shardinit as si
import shardinit.jax as sj

Call = Callable[[], object]

LARGE = (4096, 4096)

OTHER_DRAWS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "bits": lambda key: jax.random.bits(key, LARGE),
    "bernoulli": lambda key: jax.random.bernoulli(key, 0.3, LARGE),
    "randint": lambda key: jax.random.randint(key, LARGE, -127, 128),
    "randint in int8": lambda key: jax.random.randint(key, LARGE, -127, 128, "int8"),
}


def _jitted(function: Callable[[jax.Array], Any], keys: jax.Array) -> Call:
    program = jax.jit(function)
    return lambda: jax.block_until_ready(program(keys))


def _accelerated(init: Callable[[jax.Array], Any]) -> tuple[Call, Call]:
    key = jax.random.key(0)
    return _jitted(sj.accelerate(init, strict=True), key), _jitted(init, key)


def _layers(key: jax.Array) -> dict[str, jax.Array]:
    init, keys = jax.nn.initializers.lecun_normal(), jax.random.split(key, 4)
    return {f"layer{i}": init(own, (2048, 2048)) for i, own in enumerate(keys)}


def _materialize() -> tuple[Call, Call]:
    key = jax.random.key(0)
    tree, rules = jax.eval_shape(_layers, key), {"*": si.TruncatedNormal(std=0.02)}
    return lambda: jax.block_until_ready(sj.materialize(tree, key, rules)), _jitted(_layers, key)


def _large_normal() -> tuple[Call, Call]:
    key = jax.random.key(0)
    ours, stock = (
        functools.partial(normal, shape=LARGE) for normal in (sj.normal, jax.random.normal)
    )
    return _jitted(ours, key), _jitted(stock, key)


def _many_keys() -> tuple[Call, Call]:
    keys = jax.random.split(jax.random.key(0), 100_000)
    return _jitted(jax.vmap(sj.normal), keys), _jitted(jax.vmap(jax.random.normal), keys)


def _eager_calls() -> tuple[Call, Call]:
    keys = list(jax.random.split(jax.random.key(0), 200))

    def calls_of(normal: Callable[..., jax.Array]) -> Call:
        return lambda: jax.block_until_ready([normal(key, (8, 8)) for key in keys])

    return calls_of(sj.normal), calls_of(jax.random.normal)


CASES: dict[str, Callable[[], tuple[Call, Call]]] = {
    "sj.normal, 4096 x 4096 / JAX": _large_normal,
    "sj.normal, 100,000 vmapped keys, one value each / JAX": _many_keys,
    "sj.normal, 200 eager calls, 8 x 8 / JAX": _eager_calls,
    "sj.materialize, 4 x 2048 x 2048 / a jitted init": _materialize,
    "accelerate, lecun_normal, 4 x 2048 x 2048 / JAX": functools.partial(_accelerated, _layers),
    **{
        f"accelerate, {name}, 4096 x 4096 / JAX": functools.partial(_accelerated, draw)
        for name, draw in OTHER_DRAWS.items()
    },
}
