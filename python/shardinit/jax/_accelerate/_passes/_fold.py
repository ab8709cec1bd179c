"""Folds what follows a draw into its fill: arithmetic, casts, transposes, reshapes and joins.

The program must be pruned, since a step is folded only where nothing else reads its operand.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Var, unmapped_aval
from jax.extend.core.primitives import copy_p

from shardinit import Constant
from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._accelerate._passes import _constraints, _grouping, _turns
from shardinit.jax._accelerate._passes._constants import Constants, Known, Number
from shardinit.jax._accelerate._passes._temporaries import has_fill
from shardinit.jax._jaxprs import Atom, Equation, Program
from shardinit.jax._primitive._fill import fill_equation, fill_p
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import (
    MOST_AXES,
    Filling,
    common_refinement,
    concatenated,
    share_keys,
)
from shardinit.jax._primitive._waiting import done_p, wait_p

# For each operation with a constant, the method of a Filling that rounds as it does.
_ARITHMETIC = {
    **dict.fromkeys(["add", "sub"], "plus"),
    **dict.fromkeys(["mul", "div"], "times"),
    **dict.fromkeys(["max", "min", "clamp"], "clamped"),
    "neg": "negated",
}
_STEPS = {**_ARITHMETIC, "convert_element_type": "cast"}
_MOVES = _jaxprs.TRANSPARENT | {"transpose", "reshape", "squeeze", "broadcast_in_dim"}


class _Drawn(NamedTuple):
    """How one fill, and then steps that move no byte, can make a variable."""

    filling: Filling
    keys: tuple[Atom, ...]
    maker: Equation
    """The equation whose settings, and whose result's type, the fill takes."""
    tail: _constraints.Tail = ()
    """Sharding constraints, and reshapes that a filling cannot express."""

    def equations(self, result: Var) -> list[Equation]:
        avals = [_jaxprs.aval(each.outvars[0]) for each in (self.maker, *self.tail)]
        values = [
            *(Var(aval.update(dtype=_jaxprs.aval(result).dtype)) for aval in avals[:-1]),
            result,
        ]
        steps = zip(self.tail, values, values[1:], strict=False)
        return [
            fill_equation(self.maker, self.filling, self.keys, values[0]),
            *(step.replace(invars=[operand], outvars=[out]) for step, operand, out in steps),
        ]


def fold(program: Program, arguments: Sequence[Known | None] = ()) -> Program:
    folder = _Folder(program, arguments)
    return folder.program_for(folder.results)


def fold_bodies(program: Program) -> Program:
    """Folds only within the programs that this one calls."""
    constants = Constants(program)
    equations = [_with_bodies_folded(each, constants) for each in _jaxprs.body_of(program).eqns]
    return _jaxprs.with_equations(program, equations)


def _with_bodies_folded(equation: Equation, constants: Constants) -> Equation:
    if not has_fill(equation) or _is_constrained_branch(equation) or _is_looping_sampler(equation):
        return equation
    return _jaxprs.with_programs(equation, lambda x: fold(x, constants.arguments(equation, x)))


def _is_constrained_branch(equation: Equation) -> bool:
    """Folding could move a constraint to a branch's end, and XLA refuses branches that end in
    different shardings."""
    inner = (each.primitive.name for each in _jaxprs.walk([equation]))
    return equation.primitive.name == "cond" and "sharding_constraint" in inner


def _is_looping_sampler(equation: Equation) -> bool:
    """`poisson` selects the result of one of two loops, and XLA drops the other if it can. A turn
    that waited for that loop would keep it."""
    inner = (step.primitive.name for step in _jaxprs.walk([equation]))
    return _hooks.is_from_jax_random(equation) and "while" in inner


def _only_clips(program: Program) -> bool:
    """As the body of `jnp.clip` does."""
    names = {each.primitive.name for each in _jaxprs.body_of(program).eqns}
    return names - {"convert_element_type"} in ({"max"}, {"min"}, {"max", "min"})


def _opened(equations: Sequence[Equation]) -> list[Equation]:
    """The equations with one result to a fill, and the bodies of calls that fill or clip."""
    opened = []
    for equation in equations:
        name, params = equation.primitive.name, equation.params
        is_jit = name == "jit" and _hooks.is_unconstrained_jit(params)
        is_jit = is_jit and not _is_looping_sampler(equation)
        is_call = is_jit or (name in _jaxprs.REMATS and not params["differentiated"])
        if equation.primitive is fill_p:
            fillings = params["fillings"]
            parts = zip(
                fillings, share_keys(fillings, equation.invars), equation.outvars, strict=True
            )
            opened += [fill_equation(equation, *part) for part in parts]
        elif equation.primitive in (done_p, wait_p):  # An inner call's turns are taken anew.
            opened.append(equation.replace(primitive=copy_p, params={}))
        elif (
            is_call
            and _jaxprs.can_inline(params["jaxpr"])
            and (has_fill(equation) or _only_clips(params["jaxpr"]))
        ):
            body, results = _jaxprs.inlined(params["jaxpr"], equation.invars)
            opened += _opened(body)
            opened += [
                equation.replace(primitive=copy_p, invars=[inner], outvars=[outer], params={})
                for inner, outer in zip(results, equation.outvars, strict=True)
            ]
        else:
            opened.append(equation)
    return opened


class _Folder:
    def __init__(self, program: Program, arguments: Sequence[Known | None]) -> None:
        self._program = _jaxprs.with_equations(program, _opened(_jaxprs.body_of(program).eqns))
        body = _jaxprs.body_of(self._program)
        self.results = list(body.outvars)
        self.drawn: dict[Var, _Drawn] = {}
        self.equations: list[Equation] = []
        self._constants = Constants(self._program, arguments)
        self._uses = Counter(_jaxprs.operands_of(body.eqns))
        self._uses.update(_jaxprs.variables(body.outvars))
        self._users = _jaxprs.sole_users(body)
        self._folded: set[Var] = set()
        for equation in body.eqns:
            if equation.primitive.name == "scan" and has_fill(equation):
                steps = self._scan(equation)
            else:
                steps = [_with_bodies_folded(equation, self._constants)]
            for each in steps:
                self.equations.append(each)
                self._follow(each)

    def program_for(self, results: Sequence[Atom]) -> Program:
        """The program for these results, with a fill in place of each last folded step."""
        equations = []
        for equation in _grouping.with_children_folded_in(self.equations):
            if self._folded.isdisjoint(equation.outvars):
                equations.append(equation)
            else:
                equations += self.drawn[equation.outvars[0]].equations(equation.outvars[0])
        children = _grouping.children_in(equations, self._constants)
        equations = [
            _grouping.from_parents(each, children) if each.primitive is fill_p else each
            for each in equations
        ]
        turns, results = _turns.in_turns(_jaxprs.needed(equations, results), results)
        equations = [each for turn in turns for each in _grouping.with_fills_grouped(turn)]
        return _jaxprs.with_equations(self._program, equations, outvars=results)

    def _scan(self, equation: Equation) -> list[Equation]:
        """A scan that stacks draws stacks their keys instead, and one fill follows it."""
        program, length = equation.params["jaxpr"], equation.params["length"]
        body = _Folder(program, self._constants.arguments(equation, program))
        inner, outer, after = list(body.results), list(equation.outvars), []
        for i, (layer, stack) in enumerate(zip(body.results, equation.outvars, strict=True)):
            drawn = body.drawn.get(layer) if isinstance(layer, Var) else None
            if (
                drawn is None
                or _jaxprs.aval(stack).ndim == _jaxprs.aval(layer).ndim
                or not _is_size(length)
            ):
                continue
            tail = _constraints.stacked(drawn.tail, 0, equation, stack)
            if tail is None or not drawn.keys:
                continue
            packing, (inner[i],) = _jaxprs.traced(_packed, drawn.keys, equation)
            body.equations += packing
            outer[i] = Var(unmapped_aval(length, 0, inner[i].aval))
            sizes = [_jaxprs.aval(key).size for key in drawn.keys]
            unpacking, keys = _jaxprs.traced(
                lambda packed, sizes=sizes: _unpacked(packed, sizes), [outer[i]], equation
            )
            maker = equation.replace(outvars=[stack])
            stacked = _Drawn(drawn.filling.batched(length), tuple(keys), maker, tail)
            steps = stacked.equations(stack)
            self._uses.update(step.outvars[0] for step in steps[:-1])
            after += [*unpacking, *steps]
        params = {**equation.params, "jaxpr": body.program_for(inner)}
        return [equation.replace(params=params, outvars=outer), *after]

    def _follow(self, equation: Equation) -> None:
        name = equation.primitive.name
        if equation.primitive is fill_p:
            (filling,) = equation.params["fillings"]
            if 0 not in filling.shape:
                self.drawn[equation.outvars[0]] = _Drawn(filling, tuple(equation.invars), equation)
            return
        parts = [
            self.drawn.get(atom) if isinstance(atom, Var) and self._uses[atom] == 1 else None
            for atom in equation.invars
        ]
        if (
            not any(parts)
            or len(equation.outvars) != 1
            or _jaxprs.aval(equation.outvars[0]).weak_type
        ):
            return
        if name in _ARITHMETIC:
            # XLA does these in place, so they are folded only along with a later step.
            drawn, is_worthwhile = self._arithmetic(equation, parts), False
        elif name in ("concatenate", "stack"):
            drawn, is_worthwhile = self._joined(equation, parts), True
        elif parts[0] is not None and len(parts) == 1:
            drawn = _rearranged(equation, parts[0])
            is_worthwhile = name not in _jaxprs.TRANSPARENT
        else:
            return
        if drawn is not None:
            self.drawn[equation.outvars[0]] = drawn
            if is_worthwhile:
                self._folded.add(equation.outvars[0])

    def _arithmetic(self, equation: Equation, parts: Sequence[_Drawn | None]) -> _Drawn | None:
        position, drawn = next((i, part) for i, part in enumerate(parts) if part is not None)
        (result,), operands = equation.outvars, equation.invars
        if operands[position].aval != result.aval:
            return None
        others = [self._constants.get(atom) for i, atom in enumerate(operands) if i != position]
        constants = [each.value for each in others if each is not None]
        if len(constants) < len(others):
            return None
        filling = _with_operation(drawn.filling, equation.primitive.name, position, constants)
        if filling is None:
            return None
        following = self._next_step(result)
        if filling != drawn.filling and following and filling.may_merge_with(following):
            return None
        return drawn._replace(filling=filling)

    def _next_step(self, value: Var) -> str | None:
        """What is done with a value, once it has been moved, as a method of a Filling."""
        while (user := self._users.get(value)) is not None and user.primitive.name in _MOVES:
            value = user.outvars[0]
        return None if user is None else _STEPS.get(user.primitive.name)

    def _joined(self, equation: Equation, parts: Sequence[_Drawn | None]) -> _Drawn | None:
        (result,), is_stack = equation.outvars, equation.primitive.name == "stack"
        axis = equation.params["axis" if is_stack else "dimension"]
        fillings = []
        for atom, part in zip(equation.invars, parts, strict=True):
            if 0 in _jaxprs.aval(atom).shape:
                continue
            filling = self._constant(atom) if part is None else part.filling
            if filling is not None and is_stack:
                filling = filling.reshaped(
                    (*_jaxprs.aval(atom).shape[:axis], 1, *_jaxprs.aval(atom).shape[axis:])
                )
            if filling is None:
                return None
            fillings.append(filling)
        drawn = [part for part in parts if part is not None]
        move = _constraints.stacked if is_stack else _constraints.concatenated
        tail = _constraints.shared([move(part.tail, axis, equation, result) for part in drawn])
        if tail is None:
            return None
        keys = tuple(key for part in drawn for key in part.keys)
        return _Drawn(concatenated(fillings, axis), keys, equation, tail)

    def _constant(self, atom: Atom) -> Filling | None:
        known = self._constants.get(atom)
        with np.errstate(all="ignore"):
            if (
                known is None
                or np.float32(known.value) != known.value
                or _jaxprs.aval(atom).dtype.kind == "u"
            ):
                return None
        if _jaxprs.aval(atom).ndim > MOST_AXES:
            return None
        constant = Constant(float(known.value))
        return Filling.of(
            FillSpec.of(constant, _jaxprs.aval(atom).shape, _jaxprs.aval(atom).dtype, "philox")
        )


def _with_operation(
    filling: Filling, name: str, position: int, constants: Sequence[Number]
) -> Filling | None:
    """After an operation that takes the filling at `position`, and otherwise NumPy scalars."""
    match name, position, [float(each) for each in constants]:
        case "neg", _, []:
            return filling.negated()
        case "mul", _, [factor]:
            return filling.times(factor)
        case "div", 0, [_]:
            # XLA multiplies by a constant's reciprocal, which for bfloat16 it keeps in float32.
            dtype = np.float16 if filling.dtype == np.float16 else np.float32
            with np.errstate(all="ignore"):
                return filling.times(float(1 / dtype(constants[0])))
        case "add", _, [addend]:
            return filling.plus(addend)
        case "sub", 0, [subtrahend]:
            return filling.plus(-subtrahend)
        case "sub", 1, [minuend] if minuend != 0:
            negated = filling.negated()
            return negated and negated.plus(minuend)
        case "max", _, [low]:
            return filling.clamped(low, math.inf)
        case "min", _, [high]:
            return filling.clamped(-math.inf, high)
        case "clamp", 1, [low, high]:
            return filling.clamped(low, high)
    return None


def _rearranged(equation: Equation, drawn: _Drawn) -> _Drawn | None:
    """What a step of one operand makes of a fill."""
    name, (operand,), (result,) = equation.primitive.name, equation.invars, equation.outvars
    if name == "copy":
        return drawn
    if name in ("sharding_constraint", "reshard", "mesh_cast"):
        return drawn._replace(tail=(*drawn.tail, equation))
    if (
        name == "convert_element_type"
        and _jaxprs.aval(operand).sharding == _jaxprs.aval(result).sharding
    ):
        filling = drawn.filling.cast(_jaxprs.aval(result).dtype)
        return filling and drawn._replace(filling=filling)
    if name == "transpose":
        order = equation.params["permutation"]
        tail = _constraints.transposed(drawn.tail, order, equation, result)
        if tail is None:
            return None
        return _Drawn(drawn.filling.transposed(order), drawn.keys, equation, tail)
    keeps_order = name != "reshape" or equation.params["dimensions"] is None
    if name in ("reshape", "squeeze", "broadcast_in_dim") and keeps_order:
        if (
            not all(map(_is_size, _jaxprs.aval(result).shape))
            or _jaxprs.aval(result).size != _jaxprs.aval(operand).size
        ):
            return None
        axes = list(equation.params.get("broadcast_dimensions", ()))
        if axes != sorted(axes):
            return None
        return _reshaped(equation, drawn)
    return None


def _reshaped(equation: Equation, drawn: _Drawn) -> _Drawn:
    old, (result,) = _jaxprs.aval(equation.invars[0]), equation.outvars
    tail = _constraints.reshaped(drawn.tail, old.shape, equation, result)
    if tail is not None and (filling := drawn.filling.reshaped(_jaxprs.aval(result).shape)):
        return _Drawn(filling, drawn.keys, equation, tail)
    # XLA merges axes in place. The fill can still split them, which XLA does by communicating.
    shape = common_refinement(old.shape, _jaxprs.aval(result).shape)
    is_free = not drawn.tail and not any((*old.sharding.spec, *_jaxprs.aval(result).sharding.spec))
    if shape and is_free and (filling := drawn.filling.reshaped(shape)):
        split = old.update(shape=shape, sharding=old.sharding.update(spec=jax.P()))
        return _Drawn(filling, drawn.keys, equation.replace(outvars=[Var(split)]), (equation,))
    return drawn._replace(tail=(*drawn.tail, equation))


def _is_size(size: object) -> bool:
    """Neither zero nor symbolic."""
    return isinstance(size, int | np.integer) and int(size) > 0


def _packed(*keys: jax.Array) -> jax.Array:
    return keys[0] if len(keys) == 1 else jax.numpy.concatenate([key.ravel() for key in keys])


def _unpacked(packed: jax.Array, sizes: Sequence[int]) -> Sequence[jax.Array]:
    return [packed] if len(sizes) == 1 else jax.lax.split(packed, sizes, axis=1)
