"""The checks of an initializer that ignores its key, from the constants in its trace."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from shardinit.jax import _jaxprs
from shardinit.jax._jaxprs import Atom, Program

Values = np.ndarray[Any, Any]

_KEEP_VALUES = ("convert_element_type", "broadcast_in_dim", "reshape", "device_put")


def on_host(constant: Any) -> Values | None:
    """None for an array that is traced, or on other processes' devices."""
    if isinstance(constant, jax.Array):
        if isinstance(constant, jax.core.Tracer) or not constant.is_fully_addressable:
            return None
        if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
    return np.asarray(constant)


def check_no_table(constants: Iterable[Any]) -> None:
    """What a seeded NumPy generator has drawn cannot be told from any other table of numbers."""
    for values in map(on_host, constants):
        if values is None or not _is_regular(values):
            raise ValueError(
                "its initializer ignores its key and holds a table of numbers, which every leaf "
                "and every seed would get: draw from the key with jax.random, and not with NumPy's "
                "or Python's generator. If the table is meant, compute it with jax.numpy, or use "
                "jax.nn.initializers.constant(table)"
            )


def _is_regular(values: Values) -> bool:
    """Whether it is one value throughout, an identity or a range."""
    flat = values.ravel()
    if flat.tobytes() == flat[:1].tobytes() * flat.size:
        return True
    if values.ndim == 2 and (values == np.eye(*values.shape)).all():
        return True
    steps = np.diff(flat.astype(np.complex128))
    # Any two numbers have even steps.
    return bool(np.allclose(steps, steps[0] if len(steps) > 1 else 1, rtol=1e-2, atol=0))


def check_casts(
    program: Program, dtype: np.dtype[Any], in_float64: Callable[[], list[Any]]
) -> None:
    """Raises if the initializer casts a constant to a dtype that cannot hold it.

    JAX and NumPy cast a number on the host before the trace sees it. So `in_float64` gives the
    initializer's constants for a dtype that loses nothing.
    """
    body, known = _jaxprs.body_of(program), _jaxprs.constants_of(program)

    def values_of(atoms: Iterable[Atom]) -> list[Values]:
        given = (atom.val if isinstance(atom, Literal) else known.get(atom) for atom in atoms)
        return _readable(constant for constant in given if constant is not None)

    equations = list(_jaxprs.walk(body.eqns))
    for equation in equations:
        if equation.primitive.name in _KEEP_VALUES:
            for values in values_of(equation.invars[:1]):
                known[equation.outvars[0]] = values
                if _jaxprs.aval(equation.outvars[0]).dtype == dtype:
                    _check_held(values, dtype)
    is_float = jnp.issubdtype(dtype, np.inexact)
    operands = [atom for equation in equations for atom in equation.invars]
    if suspects := {
        values.tobytes()
        for values in values_of([*operands, *body.outvars])
        if values.dtype == dtype and not (is_float and np.isfinite(values).all())
    }:
        for values in _readable(in_float64()):
            # An integer that is too large wraps round, where a float need not.
            forms = (values, _cast(values, np.dtype(np.int64)))
            if any(_cast(form, dtype).tobytes() in suspects for form in forms):
                _check_held(values, dtype)


def _readable(constants: Iterable[Any]) -> list[Values]:
    return [values for values in map(on_host, constants) if values is not None]


def _cast(values: Values, dtype: np.dtype[Any]) -> Values:
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def _check_held(values: Values, dtype: np.dtype[Any]) -> None:
    """As for a `Constant`: a float may be rounded, and an integer must be exact."""
    held = _cast(values, dtype)
    if jnp.issubdtype(dtype, np.inexact):
        lost = np.isfinite(values) & ~np.isfinite(held)
    else:
        lost = held.astype(np.float64) != values.astype(np.float64)
    if lost.any():
        raise ValueError(
            f"{dtype} cannot hold the constant {values[lost].flat[0]} of its initializer, which "
            f"would become {held[lost].flat[0]}: give a value that it holds, or another dtype"
        )
