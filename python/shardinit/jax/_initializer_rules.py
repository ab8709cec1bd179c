"""Rules that are functions `f(key, shape, dtype)`, and the checks of what they give."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from shardinit import VarianceScaling
from shardinit.jax import _constant_rules, _jaxprs, _keys, _shardings
from shardinit.jax._jaxprs import Program
from shardinit.jax._primitive._fill import fill_p
from shardinit.jax._watched_shape import WatchedShape

Function = Callable[[jax.Array, tuple[int, ...], Any], Any]

# For messages. A shape alone does not tell a convolution from split heads.
FAN_AXES_OF_ALIASES = (
    "in_axis=1, out_axis=0 for PyTorch's (out, in) and its convolutions, or in_axis=2, "
    "out_axis=(0, 1) for (heads, depth, in)"
)


@dataclass(eq=False)
class InitializerRule:
    """A function, for one call of `materialize`.

    It is equal only to itself. So no program is kept from an earlier call, when the function may
    have read other values from its surroundings.
    """

    function: Function
    _checked: dict[Any, list[VarianceScaling]] = field(default_factory=dict, repr=False)

    def check(
        self, shape: tuple[int, ...], axes: tuple[int, ...], dtype: np.dtype[Any]
    ) -> list[VarianceScaling]:
        """Raises unless it gives the tensor from the key, for a leaf that has `axes` of it.

        Returns:
            The modes and the axes with which it takes fans of the shape.
        """
        if (shape, axes, dtype) in self._checked:
            return self._checked[shape, axes, dtype]
        watched = WatchedShape(shape)
        program = self._trace(watched, dtype)
        numbers = _numbers(program)
        if numbers != _numbers(self._trace(shape, dtype)):
            raise ValueError(
                "its initializer gives other values at each call, so they do not follow the key: "
                "draw from the key that it is given, and not with NumPy's or Python's generator"
            )
        if not _uses_key(program):
            if not watched.reached_constant:
                _constant_rules.check_no_table(_constants(program))
            _constant_rules.check_casts(program, dtype, lambda: self._in_float64(shape))
        leaf_shape = tuple(shape[axis] for axis in axes)
        if leaf_shape != shape and numbers != _numbers(self._trace(leaf_shape, dtype)):
            raise ValueError(
                "its initializer depends on the order of the axes, and may take the wrong fans of "
                f"its alias, whose shape is {shape} and not {leaf_shape}: use a distribution, such "
                f"as VarianceScaling with {FAN_AXES_OF_ALIASES}; or give an alias without axes, "
                "and transpose in the initializer"
            )
        self._checked[shape, axes, dtype] = watched.scalings
        return watched.scalings

    def _in_float64(self, shape: tuple[int, ...]) -> list[Any]:
        """Its constants when it is asked for float64, or none if it does not support that."""
        with jax.enable_x64(True), contextlib.suppress(Exception):
            return list(_constants(self._trace(shape, np.dtype(np.float64))))
        return []

    def _trace(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Program:
        def array(words: jax.Array) -> Any:
            try:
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


def _constants(program: Program) -> Iterator[Any]:
    body = _jaxprs.body_of(program)
    yield from _jaxprs.constants_of(program).values()
    operands = [atom for equation in body.eqns for atom in equation.invars]
    yield from (atom.val for atom in [*operands, *body.outvars] if isinstance(atom, Literal))
    for equation in body.eqns:
        if equation.primitive is fill_p:
            for filling in equation.params["fillings"]:
                yield from (piece.spec.resolved for piece in filling.pieces)
        for nested in _jaxprs.programs_in(equation):
            yield from _constants(nested)


def _numbers(program: Program) -> list[bytes | int]:
    """Its constants, to compare. One that cannot be read counts by its identity."""
    return [
        id(constant) if (values := _constant_rules.on_host(constant)) is None else values.tobytes()
        for constant in _constants(program)
    ]
