"""Copies NumPy arrays when an operation takes them. It runs later, when they may have changed."""

import weakref
from typing import TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._accelerate._passes._constants import MOST_ELEMENTS
from shardinit.jax._jaxprs import Atom, Equation, Program

_Value = TypeVar("_Value")

# JAX reads a jitted function's constants once too. None stands for the program itself.
_copies: weakref.WeakKeyDictionary[Program, Program | None] = weakref.WeakKeyDictionary()
_holds_arrays: weakref.WeakKeyDictionary[Program, bool] = weakref.WeakKeyDictionary()


def of_value(value: _Value) -> _Value | np.ndarray:
    if not _can_change(value):
        return value
    return _hooks.with_type(np.array(value), jax.typeof(value))


def of_equation(equation: Equation) -> Equation:
    """With copies of its literals, and of what its programs close over."""
    equation = _jaxprs.with_programs(equation, _of_program)
    operands = list(map(_of_atom, equation.invars))
    return equation if operands == equation.invars else equation.replace(invars=operands)


def on_host(program: ClosedJaxpr) -> ClosedJaxpr:
    """A program may be kept, and the JAX scalars that it closes over may then be deleted."""
    constants = [
        _hooks.with_type(np.array(each), jax.typeof(each)) if isinstance(each, jax.Array) else each
        for each in program.consts
    ]
    return ClosedJaxpr(_jaxprs.body_of(program), constants)


def holds_arrays(program: Program) -> bool:
    """Whether keeping a program would keep a JAX array, or a large NumPy one, alive."""
    if program not in _holds_arrays:
        equations = _jaxprs.body_of(program).eqns
        values = [
            *_jaxprs.constants_of(program).values(),
            *(x.val for each in equations for x in each.invars if isinstance(x, Literal)),
        ]
        nested = (inner for each in equations for inner in _jaxprs.programs_in(each))
        _holds_arrays[program] = any(map(holds_arrays, nested)) or any(
            isinstance(each, jax.Array) or np.size(each) > MOST_ELEMENTS for each in values
        )
    return _holds_arrays[program]


def _can_change(value: object) -> bool:
    """A read-only view changes with its base, which need not be an array itself."""
    if not isinstance(value, np.ndarray):
        return False
    if value.flags.writeable or value.base is None:
        return bool(value.flags.writeable)
    return not isinstance(value.base, np.ndarray) or _can_change(value.base)


def _of_atom(atom: Atom) -> Atom:
    if isinstance(atom, Literal) and _can_change(atom.val):
        return Literal(of_value(atom.val), atom.aval)
    return atom


def _of_program(program: Program) -> Program:
    if program not in _copies:
        body, constants = _jaxprs.body_of(program), list(_jaxprs.constants_of(program).values())
        equations, results = list(map(of_equation, body.eqns)), list(map(_of_atom, body.outvars))
        copy = program
        if equations != list(body.eqns) or results != list(body.outvars):
            copy = _jaxprs.with_equations(copy, equations, outvars=results)
        if any(map(_can_change, constants)):
            copy = ClosedJaxpr(_jaxprs.body_of(copy), list(map(of_value, constants)))
        _copies[program] = None if copy is program else copy
    return _copies[program] or program
