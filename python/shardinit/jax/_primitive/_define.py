"""What the package's primitives share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from shardinit.jax._primitive import _platforms

Rule = Callable[..., Any]


def define(
    name: str,
    abstract_eval: Rule,
    lowering: Rule,
    portable: Rule,
    *,
    multiple_results: bool = False,
    cacheable: bool = True,
) -> Primitive:
    """A primitive that is `portable`, a JAX function, on platforms that have no kernels."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(abstract_eval)
    _platforms.register_lowering(primitive, lowering, portable, cacheable)

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: object) -> Rule:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run_eagerly(*operands: jax.Array, **params: object) -> object:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    primitive.def_impl(run_eagerly)
    return primitive
