"""Finds the draws of a folded program that need a buffer of their own."""

from collections.abc import Iterable, Sequence

from jax.extend.core import Var

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate._report import Call, call_of, in_a_scan
from shardinit.jax._jaxprs import Atom, Equation, Program
from shardinit.jax._primitive._fill import fill_p
from shardinit.jax._primitive._waiting import wait_p

# XLA makes one loop of these, which can write over its operand. A name that is missing here costs a
# needless turn, and nothing else.
_IN_PLACE = _jaxprs.TRANSPARENT | {
    *("abs", "add", "and", "clamp", "convert_element_type", "div", "eq", "ge", "gt", "le", "lt"),
    *("max", "min", "mul", "ne", "neg", "not", "or", "rem", "select_n", "sign", "sub"),
    *(
        "ceil",
        "floor",
        "round",
        "reduce_precision",
        "integer_pow",
        "pow",
        "rsqrt",
        "sqrt",
        "square",
    ),
    *("cos", "erf", "erf_inv", "exp", "expm1", "log", "log1p", "logistic", "sin", "tan", "tanh"),
    *("shift_left", "shift_right_logical", "xor"),
    *("broadcast_in_dim", "reshape", "squeeze", "stop_gradient"),
}


def has_fill(equation: Equation) -> bool:
    return any(each.primitive is fill_p for each in _jaxprs.walk([equation]))


def bytes_by_source(equations: Sequence[Equation], results: Sequence[Atom]) -> dict[Equation, int]:
    """The fills, and the calls of programs with fills, that need temporary buffers."""
    sources = list(filter(has_fill, equations))
    steps = _costly_steps(equations, results, (out for each in sources for out in each.outvars))
    sizes = {
        source: _bytes_within(source) + sum(_jaxprs.nbytes(x) for x in source.outvars if x in steps)
        for source in sources
    }
    return {source: size for source, size in sizes.items() if size}


def unfolded_steps(program: Program) -> list[Call]:
    """For the report: each step that costs a buffer, with the draw that lies in it."""
    calls = []
    for body, times in _jaxprs.bodies(_jaxprs.body_of(program)):
        draws = [out for each in body.eqns if each.primitive is fill_p for out in each.outvars]
        for draw, step in _costly_steps(body.eqns, body.outvars, draws).items():
            name = step.params["name"] if step.primitive.name == "jit" else step.primitive.name
            calls.append(in_a_scan(call_of(name, draw), times))
    return calls


def _bytes_within(equation: Equation) -> int:
    """The largest draw, if the equation's own programs take turns."""
    nested = list(_jaxprs.walk([equation]))
    if not any(each.primitive is wait_p for each in nested):
        return 0
    return max(
        _jaxprs.nbytes(x) for each in nested if each.primitive is fill_p for x in each.outvars
    )


def _costly_steps(
    equations: Sequence[Equation], results: Sequence[Atom], draws: Iterable[Var]
) -> dict[Var, Equation]:
    """For each draw that cannot be made in a result's buffer, the first step that prevents it."""
    returned = set(_jaxprs.variables(results))
    origins = {draw: draw for draw in draws if draw not in returned and not _jaxprs.is_key(draw)}
    broadcasts: set[Var] = set()  # They are never stored.
    in_a_result: set[Var] = set()
    steps: dict[Var, Equation] = {}
    last_steps: dict[Var, Equation] = {}  # for each draw, without those that do nothing to it
    for equation in equations:
        operands = list(_jaxprs.variables(equation.invars))
        used = dict.fromkeys(origins[each] for each in operands if each in origins)
        if not used:
            if equation.primitive.name in ("broadcast_in_dim", "iota"):
                broadcasts.update(equation.outvars)
            continue
        draw = next(iter(used))
        others = [each for each in operands if each not in origins and each not in broadcasts]
        if len(used) == 1 and _is_elementwise(equation, draw, others):
            (out,) = equation.outvars
            if equation.primitive.name not in _jaxprs.TRANSPARENT:
                last_steps[draw] = equation
            if out not in returned:
                origins[out] = draw
                continue
            # XLA lets a result take its operand's buffer only if the two have one dtype.
            if _jaxprs.aval(out).dtype == _jaxprs.aval(draw).dtype and draw not in in_a_result:
                in_a_result.add(draw)
                continue
            steps.setdefault(draw, last_steps.get(draw, equation))
        for each in used:
            steps.setdefault(each, equation)
    return steps


def _is_elementwise(equation: Equation, draw: Var, others: Sequence[Var]) -> bool:
    """Another operand of the draw's size may have been donated, and then holds the result."""
    if len(equation.outvars) != 1 or equation.primitive.name in ("scan", "while", "cond"):
        return False
    if any(each.primitive.name not in _IN_PLACE for each in _jaxprs.leaves(equation)):
        return False
    size, out_size = (_jaxprs.aval(each).size for each in (draw, *equation.outvars))
    return out_size == size and all(_jaxprs.aval(each).size != size for each in others)
