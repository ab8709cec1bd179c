"""Rules that are functions `f(key, shape, dtype)`, and the checks of what they give."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from shardinit import VarianceScaling
from shardinit.jax import _jaxprs, _keys, _shardings
from shardinit.jax._jaxprs import Program
from shardinit.jax._primitive._fill import fill_p
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._stock_calls import StockCalls

Function = Callable[[jax.Array, tuple[int, ...], Any], Any]


@dataclass(eq=False)
class InitializerRule:
    """A function, for one call of `materialize`.

    It is equal only to itself. So no program is kept from an earlier call, when the function may
    have read other values from its surroundings.
    """

    function: Function
    _calls: dict[Any, StockCalls] = field(default_factory=dict, repr=False)
    _numbers: dict[Any, list[bytes | int]] = field(default_factory=dict, repr=False)

    def check(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        """Raises unless it gives such a tensor from the key."""
        if (shape, dtype) in self._calls:
            return
        calls = StockCalls(shape)
        program = self._trace(shape, dtype, calls)
        if _numbers_of(program) != self.numbers(shape, dtype):
            raise ValueError(
                "its initializer gives other values at each call, so they do not follow the key: "
                "draw from the key that it is given, and not with NumPy's or Python's generator"
            )
        for value, wanted in calls.constants:
            if wanted is not None and (values := _on_host(value)) is not None:
                _check_constant(values, np.dtype(wanted))
        if not _uses_key(program) and not calls.constants:
            _check_no_table(program)
        self._calls[shape, dtype] = calls

    def scalings(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[VarianceScaling]:
        """The modes and the axes with which `check` has seen it take fans of the shape."""
        return self._calls[shape, dtype].scalings

    def numbers(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> list[bytes | int]:
        """The constants that it computes with, in a form to compare."""
        if (shape, dtype) not in self._numbers:
            self._numbers[shape, dtype] = _numbers_of(self._trace(shape, dtype))
        return self._numbers[shape, dtype]

    def _trace(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], calls: StockCalls | None = None
    ) -> Program:
        def array(words: jax.Array) -> Any:
            try:
                # A jitted function would not run again if JAX had its trace from an earlier call.
                with jax.disable_jit(), calls.watching() if calls else contextlib.nullcontext():
                    result = self.function(_keys.wrap(words), shape, dtype)
            except OverflowError as error:
                raise ValueError(
                    f"{dtype} cannot hold a number of its initializer ({error}): give a value that "
                    "it holds, or another dtype"
                ) from error
            except Exception as error:
                error.add_note(
                    f"The rule {self.function!r} was called as f(key, {shape}, {dtype}), under "
                    "jax.jit and with no mesh set, since the leaf's own sharding places it."
                )
                raise
            _check_result(result, shape, dtype)
            return result

        with _shardings.placed_by_outputs():
            program = jax.make_jaxpr(array)(jax.ShapeDtypeStruct((2,), np.uint32))
        program = _jaxprs.pruned(program, [True])
        _check_steps(program)
        return program


def _check_result(result: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if callable(result):
        raise TypeError(
            "its rule returns a function, and not an array: call it to make the initializer, as "
            "in lecun_normal()"
        )
    if not isinstance(result, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"its initializer returns a {type(result).__name__}: return a plain array, since the "
            "leaf already has its box and its sharding"
        )
    if (result.shape, jax.dtypes.canonicalize_dtype(result.dtype)) != (shape, dtype):
        raise ValueError(
            f"its initializer returns {result.dtype}{list(result.shape)}, when asked for "
            f"{dtype}{list(shape)}: use the shape and the dtype that it is given"
        )


def _check_constant(values: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> None:
    """As for a `Constant`: a float may be rounded, and an integer must be exact."""
    with np.errstate(all="ignore"):
        held = values.astype(dtype)
    if jnp.issubdtype(dtype, np.inexact):
        lost = np.isfinite(values) & ~np.isfinite(held) if held.any() else values != 0
    else:
        lost = held.astype(np.float64) != values.astype(np.float64)
    if lost.any():
        raise ValueError(
            f"{dtype} cannot hold the constant {values[lost].flat[0]} of its initializer, which "
            f"would become {held[lost].flat[0]}: give a value that it holds, or another dtype"
        )


def _uses_key(program: Program) -> bool:
    body = _jaxprs.body_of(program)
    return body.invars[0] in set(_jaxprs.operands_of(body.eqns))


def _check_steps(program: Program) -> None:
    equations = _jaxprs.body_of(program).eqns
    if not _uses_key(program) and any(map(_jaxprs.is_random, equations)):
        raise ValueError(
            "its initializer draws from another key than the one that it is given, so every leaf "
            "and every seed would get the same values: draw from its first argument"
        )
    for equation in _jaxprs.walk(equations):
        if equation.primitive.name in ("pure_callback", "io_callback"):
            raise ValueError(
                "its initializer takes values from a callback, which may not follow the key: "
                "compute them with JAX's operations"
            )
        # JAX's normals and its variance scaling take these steps in the dtype that is asked for.
        is_fragile = equation.primitive.name in ("erf_inv", "sqrt")
        if is_fragile and _jaxprs.aval(equation.outvars[0]).dtype.itemsize == 1:
            raise ValueError(
                "its initializer computes in float8, which gives zeros or NaN: use a distribution, "
                "or shardinit.jax.initializers, or compute in float32 and cast the result"
            )


def _check_no_table(program: Program) -> None:
    """What a seeded NumPy generator has drawn cannot be told from any other table of numbers."""
    for values in map(_on_host, _constants(program)):
        if values is None or not _is_one_value(values):
            raise ValueError(
                "its initializer ignores its key and holds a table of numbers, which every leaf "
                "and every seed would get: draw from the key with jax.random, and not with NumPy's "
                "or Python's generator. If the table is meant, use "
                "jax.nn.initializers.constant(table)"
            )


def _is_one_value(values: np.ndarray[Any, Any]) -> bool:
    raw = _bytes_of(values)
    return np.array_equal(raw[values.itemsize :], raw[: -values.itemsize])


def _bytes_of(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return values.ravel().view(np.uint8)


def _on_host(constant: Any) -> np.ndarray[Any, Any] | None:
    """None for an array that is traced, or on other processes' devices."""
    if isinstance(constant, jax.Array):
        if isinstance(constant, jax.core.Tracer) or not constant.is_fully_addressable:
            return None
        if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
    return np.asarray(constant)


def _fills(program: Program) -> Iterator[FillSpec]:
    for equation in _jaxprs.walk(_jaxprs.body_of(program).eqns):
        if equation.primitive is fill_p:
            for filling in equation.params["fillings"]:
                yield from (piece.spec for piece in filling.pieces)


def _constants(program: Program) -> Iterator[Any]:
    body = _jaxprs.body_of(program)
    yield from _jaxprs.constants_of(program).values()
    operands = [atom for equation in body.eqns for atom in equation.invars]
    yield from (atom.val for atom in [*operands, *body.outvars] if isinstance(atom, Literal))
    for equation in body.eqns:
        for nested in _jaxprs.programs_in(equation):
            yield from _constants(nested)


def _numbers_of(program: Program) -> list[bytes | int]:
    """A digest of each constant. One that cannot be read counts by its identity."""
    return [
        id(constant)
        if (values := _on_host(constant)) is None
        else hashlib.sha256(_bytes_of(values).data).digest()
        for constant in [*_constants(program), *(spec.resolved for spec in _fills(program))]
    ]
