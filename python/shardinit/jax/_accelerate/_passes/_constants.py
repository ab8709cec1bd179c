"""Finds the values in a program that are one number, known before it runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import Literal, Var
from numpy.typing import ArrayLike

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._jaxprs import Atom, Equation, Program

# Exactly rounded operations. NumPy does them sooner than JAX, which would compile each.
_EXACT: dict[str, Callable[..., ArrayLike]] = {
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
MOST_ELEMENTS = 64
_MOST_STEPS = 32

Number = np.number[Any]
Value = Number | np.ndarray | jax.Array


class Known(NamedTuple):
    value: Number
    is_plain: bool
    """Whether it is a scalar that exact arithmetic makes from literals, outside loops and
    branches. Which constants are plain decides `philox` values, and so is frozen."""


class CheapValues:
    """The variables that a few cheap steps make from literals and constants."""

    def __init__(self) -> None:
        self._steps: dict[Var, int] = {}

    def __contains__(self, variable: Var) -> bool:
        return variable in self._steps

    def add(self, constant: Var) -> None:
        self._steps[constant] = 0

    def follow(self, equation: Equation) -> bool:
        """Takes in an equation's results if they are such, and says whether they are."""
        before = (self._steps.get(each, _MOST_STEPS) for each in _jaxprs.variables(equation.invars))
        steps = 1 + max(before, default=0)
        if steps > _MOST_STEPS or equation.effects or not is_cheap(equation):
            return False
        self._steps.update(dict.fromkeys(equation.outvars, steps))
        return True


class Constants:
    """Plain scalars are worked out at once, and other constants when they are asked for."""

    def __init__(self, program: Program, arguments: Sequence[Known | None] = ()) -> None:
        body = _jaxprs.body_of(program)
        self._cheap = CheapValues()
        self._plain: dict[Var, Number] = {}
        self._arrays: dict[Var, Value | None] = {}
        self._makers: dict[Var, Equation] = {}
        for variable, known in zip(body.invars, arguments, strict=False):
            if known is not None:
                self._add(variable, known.value, is_plain=known.is_plain)
        for variable, value in _jaxprs.constants_of(program).items():
            if _is_numeric(variable) and not isinstance(value, jax.core.Tracer):
                self._add(variable, value, is_plain=_is_number(variable))
        for equation in body.eqns:
            if len(equation.outvars) == 1:
                self._follow(equation)

    def __contains__(self, variable: Var) -> bool:
        return variable in self._cheap

    def plain(self, atom: Atom) -> Number | None:
        if isinstance(atom, Literal):
            return _as_typed(atom.val, atom) if _is_number(atom) else None
        return self._plain.get(atom)

    def get(self, atom: Atom) -> Known | None:
        """The number that all elements of a value are, if they are."""
        if (value := self.plain(atom)) is not None:
            return Known(value, True)
        if not isinstance(atom, Literal) and atom not in self._cheap:
            return None
        value = _sole_element(self._array(atom))
        return None if value is None else Known(value, False)

    def arguments(self, equation: Equation, program: Program) -> list[Known | None]:
        """What is known of the leading arguments of one of an equation's nested programs."""
        name, operands, params = equation.primitive.name, equation.invars, equation.params
        if name in _CALLS:
            return [self.get(atom) for atom in operands]
        if name == "scan":
            operands = operands[: _hooks.scan_constants(params)]
        elif name == "cond":
            operands = operands[1:]
        elif name == "while" and program is params["body_jaxpr"]:
            operands = operands[params["cond_nconsts"] :][: params["body_nconsts"]]
        else:
            return []
        known = (self.get(atom) for atom in operands)
        return [each and each._replace(is_plain=False) for each in known]

    def _add(self, variable: Var, value: Value, *, is_plain: bool) -> None:
        self._cheap.add(variable)
        self._arrays[variable] = value
        if is_plain:
            self._plain[variable] = _as_typed(value, variable)

    def _follow(self, equation: Equation) -> None:
        (result,) = equation.outvars
        if equation.primitive.name in _EXACT and _is_number(result):
            operands = [x for x in map(self.plain, equation.invars) if x is not None]
            if len(operands) == len(equation.invars):
                if (value := _exact_result(equation, operands)) is not None:
                    self._add(result, value, is_plain=True)
                return
        if self._cheap.follow(equation):
            self._makers[result] = equation

    def _array(self, atom: Atom) -> Value | None:
        """The value, or a scalar that stands for all its elements."""
        if isinstance(atom, Literal):
            return _as_typed(atom.val, atom)
        if (value := self.plain(atom)) is not None:
            return value
        if atom not in self._arrays:
            self._arrays[atom] = self._compute(self._makers[atom])
        return self._arrays[atom]

    def _compute(self, equation: Equation) -> Value | None:
        name = equation.primitive.name
        operands = [x for x in map(self._array, equation.invars) if x is not None]
        if len(operands) < len(equation.invars):
            return None
        elements = [x for x in map(_sole_element, operands) if x is not None]
        if len(elements) == len(operands):
            if name in _REARRANGING:
                return elements[0]
            if name in _ELEMENTWISE:
                return _run(equation, elements)
        if not _is_small(equation):
            return None
        shapes = (_jaxprs.aval(atom).shape for atom in equation.invars)
        return _run(equation, list(map(np.broadcast_to, operands, shapes)))


def is_worth_knowing(array: np.ndarray) -> bool:
    """Whether anything can be worked out from a host array. If not, it is better passed as data."""
    return array.size <= MOST_ELEMENTS or _sole_element(array) is not None


def is_cheap(equation: Equation) -> bool:
    """Whether an equation is worth working out from constants."""
    name = equation.primitive.name
    if name in _REARRANGING or name in _ELEMENTWISE:
        return _is_numeric(equation.outvars[0])
    return _is_small(equation) and not _jaxprs.is_random(equation)


def _exact_result(equation: Equation, operands: Sequence[Number]) -> Value | None:
    """By NumPy, where that gives what eager JAX gives."""
    name, (result,) = equation.primitive.name, equation.outvars
    with np.errstate(all="ignore"):
        value = _as_typed(_EXACT[name](*operands), result)
    numbers = [*operands, value]
    if all(each.dtype.kind in "iu" for each in numbers):
        is_alike = name != "div"
    elif value.dtype.kind in "iu":
        # XLA saturates and NumPy wraps.
        limits = np.iinfo(value.dtype.name)
        is_alike = limits.min <= float(operands[0]) <= limits.max
    else:
        is_alike = all(map(_is_ordinary, numbers))
    return value if is_alike else _run(equation, operands)


def _is_ordinary(number: Number) -> bool:
    """XLA flushes subnormals, and has its own casts for the narrowest dtypes."""
    is_subnormal = 0 < abs(float(number)) < np.finfo(np.float32).smallest_normal
    return number.dtype.itemsize > 1 and not is_subnormal


def _run(equation: Equation, operands: Sequence[Value]) -> Value | None:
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


def _sole_element(array: Value | None) -> Number | None:
    if array is None or (isinstance(array, jax.Array) and array.size > MOST_ELEMENTS):
        return None  # Reading a large array would copy it from its devices.
    array = np.asarray(array)
    if array.size == 0 or array.dtype.kind == "c":
        return None
    bits = array.view(f"u{array.itemsize}")
    first: Number = array.flat[0]
    # The last element mostly settles it, without a pass over the array.
    return first if bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all() else None


def _is_small(equation: Equation) -> bool:
    atoms = (*equation.invars, *equation.outvars)
    return all(_is_numeric(atom) and _jaxprs.aval(atom).size <= MOST_ELEMENTS for atom in atoms)


def _as_typed(value: ArrayLike, atom: Atom) -> Number:
    return cast(Number, np.asarray(value).astype(_jaxprs.aval(atom).dtype)[()])


def _is_numeric(atom: Atom) -> bool:
    aval = atom.aval
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(size, int | np.integer) for size in aval.shape)
        and any(jax.dtypes.issubdtype(aval.dtype, each) for each in (np.floating, np.integer, bool))
    )


def _is_number(atom: Atom) -> bool:
    return _is_numeric(atom) and _jaxprs.aval(atom).shape == () and _jaxprs.aval(atom).dtype != bool
