"""Spares XLA the work that it would do for every draw when it compiles a model."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Var
from numpy.typing import NDArray

from shardinit.jax import _jaxprs, _keys
from shardinit.jax._accelerate._passes._constants import Constants
from shardinit.jax._jaxprs import Atom, Equation
from shardinit.jax._primitive._child_keys import fold_in_p, split_p
from shardinit.jax._primitive._fill import MOST_IN_GROUP, fill_p

_MOST_CHILDREN = 2**20


class _Children(NamedTuple):
    """An array of one key's children, as keys or as their words."""

    parent: Var
    numbers: NDArray[np.uint32]
    are_words: bool = False


def with_children_folded_in(equations: Sequence[Equation]) -> list[Equation]:
    """Turns `split(key, n)[i]` into `fold_in(key, i)`. XLA compiles a kernel for each slice."""
    children: dict[Var, _Children] = {}
    result: list[Equation] = []
    for equation in equations:
        operand = next(_jaxprs.variables(equation.invars), None)
        if (
            equation.primitive is split_p
            and operand is not None
            and _jaxprs.aval(operand).shape == ()
        ):
            shape = _jaxprs.aval(equation.outvars[0]).shape
            if all(isinstance(size, int) for size in shape) and np.prod(shape) <= _MOST_CHILDREN:
                numbers = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
                children[equation.outvars[0]] = _Children(operand, numbers)
        elif operand in children and (parts := _selected(equation, children[operand])):
            children.update(zip(equation.outvars, parts, strict=True))
            if not parts[0].are_words and parts[0].numbers.shape == ():
                result += map(_fold_in, [equation] * len(parts), parts, equation.outvars)
                continue
        result.append(equation)
    return result


def _fold_in(beside: Equation, child: _Children, result: Var) -> Equation:
    number = Literal(np.uint32(child.numbers), jax.core.ShapedArray((), np.uint32))
    operands: list[Atom] = [child.parent, number]
    return beside.replace(primitive=fold_in_p, invars=operands, outvars=[result], params={})


def _selected(equation: Equation, given: _Children) -> list[_Children]:
    """The children in each of an equation's results. None at all if it does more than select."""
    name, params, numbers = equation.primitive.name, equation.params, given.numbers
    if name not in ("random_unwrap", "random_wrap", "slice", "squeeze", "unstack"):
        return []
    aval = _jaxprs.aval(equation.outvars[0])
    if name == "random_unwrap":
        return [given._replace(are_words=True)]
    if name == "random_wrap":
        return [given._replace(are_words=False)] if _keys.is_threefry(aval.dtype) else []
    if name == "unstack":
        axis = params["axis"]
        parts = list(np.moveaxis(numbers, axis, 0)) if axis < numbers.ndim else []
    elif given.are_words and aval.shape[-1:] != (2,):
        parts = []
    elif name == "squeeze":
        parts = [numbers.squeeze(params["dimensions"])]
    else:
        strides = params["strides"] or [1] * aval.ndim
        slices = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
        parts = [numbers[slices[: numbers.ndim]]]
    return [given._replace(numbers=np.asarray(part)) for part in parts]


def children_in(
    equations: Sequence[Equation], constants: Constants
) -> dict[Atom, tuple[Atom, int]]:
    """For each key that is another with a known number folded in, those two."""
    children: dict[Atom, tuple[Atom, int]] = {}
    for equation in equations:
        if equation.primitive is fold_in_p:
            (parent, atom), (child,) = equation.invars, equation.outvars
            number = constants.plain(atom)
            if number is not None and parent.aval == child.aval:
                children[child] = parent, int(number)
    return children


def from_parents(equation: Equation, children: dict[Atom, tuple[Atom, int]]) -> Equation:
    """A fill that derives its own keys, where they are such children."""
    (filling,) = equation.params["fillings"]
    keys, pieces, operands = iter(equation.invars), [], []
    for piece in filling.pieces:
        if not piece.spec.is_constant:
            key = next(keys)
            if isinstance(key, Var) and key in children and piece.child is None:
                key, number = children[key]
                piece = piece._replace(child=number)
            operands.append(key)
        pieces.append(piece)
    params = {"fillings": (filling._replace(pieces=tuple(pieces)),)}
    return equation.replace(invars=operands, params=params)


def _kind(fill: Equation) -> object:
    """Only fills of one kind can share a call."""
    return fill.ctx, any(filling.only_on_cpu for filling in fill.params["fillings"])


def with_fills_grouped(equations: Sequence[Equation]) -> list[Equation]:
    """Gathers fills into calls with many results. What reads them waits until their call."""
    result: list[Equation] = []
    fills: list[Equation] = []
    waiting: list[Equation] = []
    pending: set[Var] = set()

    def close_group() -> None:
        if fills:
            merged = fills[0].replace(
                invars=[key for each in fills for key in each.invars],
                outvars=[out for each in fills for out in each.outvars],
                params={
                    "fillings": tuple(one for each in fills for one in each.params["fillings"])
                },
            )
            result.extend([merged, *waiting])
        for each in (fills, waiting, pending):
            each.clear()

    for equation in equations:
        must_wait = not pending.isdisjoint(_jaxprs.variables(equation.invars))
        if equation.primitive is fill_p:
            if (
                must_wait
                or len(fills) == MOST_IN_GROUP
                or (fills and _kind(fills[0]) != _kind(equation))
            ):
                close_group()
            fills.append(equation)
        elif must_wait and not equation.effects:
            waiting.append(equation)
        else:
            if equation.effects:
                close_group()
            result.append(equation)
            continue
        pending.update(equation.outvars)
    close_group()
    return result
