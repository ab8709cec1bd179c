"""Finds the values in a program that are one number, known before it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from shardinit.jax import _jaxprs

# Exactly rounded operations, for which NumPy gives what eager JAX gives.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    **dict.fromkeys([*_jaxprs.TRANSPARENT, "convert_element_type"], lambda value: value),
}

_REARRANGING = _jaxprs.TRANSPARENT | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}

# These give an array of one number from arrays of one number, so a single element stands for all.
_ELEMENTWISE = {*_EXACT, "abs", "exp", "integer_pow", "log", "max", "min", "pow", "rsqrt", "square"}

# Primitives whose operands are their body's arguments, one for one.
_CALLS = _jaxprs.REMATS | {"jit", "closed_call", "shard_map"}

# JAX computes any operation on arrays this small, in chains this short.
_MOST_ELEMENTS = 64
MOST_STEPS = 32


class Known(NamedTuple):
    value: Any
    """A NumPy scalar."""
    is_plain: bool
    """Whether it is a scalar that exact arithmetic makes from literals, outside loops and
    branches. Which constants are plain decides `philox` values, and so is frozen."""


class Constants:
    """Plain scalars are worked out at once, and other constants when they are asked for."""

    def __init__(self, program: Any, arguments: Sequence[Known | None] = ()) -> None:
        body = _jaxprs.body_of(program)
        self._plain: dict[Any, Any] = {}
        self._arrays: dict[Any, Any] = {}
        self._makers: dict[Any, Any] = {}
        self._depths: dict[Any, int] = {}
        for variable, known in zip(body.invars, arguments, strict=False):
            if known is not None:
                self._add(variable, known.value, is_plain=known.is_plain)
        for variable, value in _jaxprs.constants_of(program):
            if _is_numeric(variable) and not isinstance(value, jax.core.Tracer):
                self._add(variable, value, is_plain=_is_number(variable))
        for equation in body.eqns:
            self._follow(equation)

    def plain(self, atom: Any) -> Any:
        """A NumPy scalar, or None."""
        if isinstance(atom, Literal):
            return _as_typed(atom.val, atom) if _is_number(atom) else None
        return self._plain.get(atom)

    def get(self, atom: Any) -> Known | None:
        """The number that all elements of a value are, if they are."""
        if (value := self.plain(atom)) is not None:
            return Known(value, True)
        if not isinstance(atom, Literal) and atom not in self._depths:
            return None
        value = _sole_element(self._array(atom))
        return None if value is None else Known(value, False)

    def arguments(self, equation: Any, program: Any) -> list[Known | None]:
        """What is known of the leading arguments of one of an equation's nested programs."""
        name, operands, params = equation.primitive.name, equation.invars, equation.params
        if name in _CALLS:
            return [self.get(atom) for atom in operands]
        if name == "scan":
            operands = operands[: _scan_constants(params)]
        elif name == "cond":
            operands = operands[1:]
        elif name == "while" and program is params["body_jaxpr"]:
            operands = operands[params["cond_nconsts"] :][: params["body_nconsts"]]
        else:
            return []
        known = (self.get(atom) for atom in operands)
        return [each and each._replace(is_plain=False) for each in known]

    def _add(self, variable: Any, value: Any, *, is_plain: bool) -> None:
        self._depths[variable] = 0
        self._arrays[variable] = value
        if is_plain:
            self._plain[variable] = _as_typed(value, variable)

    def _follow(self, equation: Any) -> None:
        depths = [self._depths.get(atom) for atom in _jaxprs.variables(equation.invars)]
        if None in depths or len(equation.outvars) != 1 or equation.effects:
            return
        name, (result,) = equation.primitive.name, equation.outvars
        operands = [self.plain(atom) for atom in equation.invars]
        if name in _EXACT and _is_number(result) and all(each is not None for each in operands):
            with np.errstate(all="ignore"):
                self._add(result, _EXACT[name](*operands), is_plain=True)
            return
        depth = 1 + max(filter(None, depths), default=0)
        if depth <= MOST_STEPS and is_cheap(equation):
            self._makers[result], self._depths[result] = equation, depth

    def _array(self, atom: Any) -> Any:
        """The value, a scalar that stands for all its elements, or None."""
        if isinstance(atom, Literal):
            return _as_typed(atom.val, atom)
        if (value := self.plain(atom)) is not None:
            return value
        if atom not in self._arrays:
            self._arrays[atom] = self._compute(self._makers[atom])
        return self._arrays[atom]

    def _compute(self, equation: Any) -> Any:
        name, operands = equation.primitive.name, [self._array(atom) for atom in equation.invars]
        elements = [_sole_element(each) for each in operands]
        if all(each is not None for each in elements):
            if name in _REARRANGING:
                return elements[0]
            if name in _ELEMENTWISE:
                return _run(equation, elements)
        if any(each is None for each in operands) or not _is_small(equation):
            return None
        shapes = (atom.aval.shape for atom in equation.invars)
        return _run(
            equation, [np.broadcast_to(*pair) for pair in zip(operands, shapes, strict=True)]
        )


def is_cheap(equation: Any) -> bool:
    """Whether an equation is worth working out from constants."""
    name = equation.primitive.name
    if name in _REARRANGING or name in _ELEMENTWISE:
        return _is_numeric(equation.outvars[0])
    return _is_small(equation) and not _jaxprs.is_random(equation)


def _run(equation: Any, operands: Sequence[Any]) -> Any:
    """What eager JAX gives. None where the equation cannot run apart from its mesh."""
    primitive, params = equation.primitive, equation.params
    if primitive.name == "convert_element_type":
        params = {**params, "sharding": None}
    try:
        with jax.core.eval_context():
            result = primitive.bind(*operands, **primitive.get_bind_params(params))
            return np.asarray(result[0] if primitive.multiple_results else result)
    except Exception:  # Not knowing a constant leaves its draw with JAX, which is always right.
        return None


def _sole_element(array: Any) -> Any:
    if array is None or (isinstance(array, jax.Array) and array.size > _MOST_ELEMENTS):
        return None  # Reading a large array would copy it from its devices.
    array = np.asarray(array)
    if array.size == 0:
        return None
    bits = array.view(f"u{array.itemsize}")
    return array.flat[0] if (bits == bits.flat[0]).all() else None


def _scan_constants(params: dict[str, Any]) -> int:
    """Later JAX releases describe a scan's operands by a tree."""
    return int(params["num_consts"]) if "num_consts" in params else len(params["ft_in"].unpack()[0])


def _is_small(equation: Any) -> bool:
    atoms = (*equation.invars, *equation.outvars)
    return all(_is_numeric(atom) and atom.aval.size <= _MOST_ELEMENTS for atom in atoms)


def _as_typed(value: Any, atom: Any) -> Any:
    return np.asarray(value).astype(atom.aval.dtype)[()]


def _is_numeric(atom: Any) -> bool:
    aval = atom.aval
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(size, int | np.integer) for size in aval.shape)
        and any(jax.dtypes.issubdtype(aval.dtype, each) for each in (np.floating, np.integer, bool))
    )


def _is_number(atom: Any) -> bool:
    return _is_numeric(atom) and atom.aval.shape == () and atom.aval.dtype != bool
