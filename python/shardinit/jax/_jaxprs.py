"""Reading and building jaxprs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.experimental.layout import Layout
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval

Atom: TypeAlias = Var | Literal
Equation: TypeAlias = JaxprEqn
Program: TypeAlias = Jaxpr | ClosedJaxpr
Params: TypeAlias = Mapping[str, Any]
Order: TypeAlias = tuple[int, ...]
"""An array's axes in memory, outermost first."""

# Equations that hand their one operand's values on unchanged.
TRANSPARENT = frozenset(
    {"reshard", "sharding_constraint", "mesh_cast", "pvary", "copy", "shardinit_done"}
)

CONSTRAINTS = frozenset({"sharding_constraint", "layout_constraint"})

REMATS = frozenset({"checkpoint", "remat", "remat2"})


def aval(atom: Atom) -> ShapedArray:
    """The type of an atom that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def nbytes(atom: Atom) -> int:
    """The size of the whole array. 0 for a symbolic shape, and for what is no array."""
    if not isinstance(atom.aval, ShapedArray) or not isinstance(atom.aval.size, int | np.integer):
        return 0
    return int(atom.aval.size * atom.aval.dtype.itemsize)


def is_key(atom: Atom) -> bool:
    return isinstance(atom.aval, ShapedArray) and jax.dtypes.issubdtype(
        atom.aval.dtype, jax.dtypes.prng_key
    )


def body_of(program: Program) -> Jaxpr:
    """The part with the equations. Later JAX releases have one class for both."""
    return program if isinstance(program, Jaxpr) else program.jaxpr


def constants_of(program: Program) -> dict[Var, Any]:
    """The variables that a program closes over, with their values."""
    return dict(zip(body_of(program).constvars, getattr(program, "consts", ()), strict=False))


def with_equations(program: Program, equations: list[Equation], **changes: object) -> Program:
    body: Jaxpr = body_of(program).replace(eqns=equations, **changes)
    return body if isinstance(program, Jaxpr) else ClosedJaxpr(body, program.consts)


def programs_in(equation: Equation) -> Iterator[Program]:
    """The programs among an equation's parameters, with the constants that they close over."""
    for value in equation.params.values():
        for each in value if type(value) is tuple else (value,):
            if isinstance(each, Program):
                yield each


def with_programs(equation: Equation, change: Callable[[Program], Program]) -> Equation:
    """The equation with `change` applied to each program among its parameters."""

    def visit(value: object) -> object:
        if type(value) is tuple and any(isinstance(each, Program) for each in value):
            changed = tuple(map(visit, value))
            return value if changed == value else changed
        return change(value) if isinstance(value, Program) else value

    params = {name: visit(value) for name, value in equation.params.items()}
    unchanged = all(params[name] is value for name, value in equation.params.items())
    return equation if unchanged else equation.replace(params=params)


def closed(
    constants: Mapping[Var, object],
    inputs: Sequence[Var],
    outputs: Sequence[Atom],
    equations: Sequence[Equation],
) -> ClosedJaxpr:
    """A program from its parts."""
    effects = {effect for equation in equations for effect in equation.effects}
    info = jax.api_util.debug_info("accelerate", closed, (), {}).with_unknown_names()
    body = Jaxpr(list(constants), list(inputs), list(outputs), equations, effects, info)
    return ClosedJaxpr(body, list(constants.values()))


def needed(equations: Sequence[Equation], results: Iterable[Atom]) -> list[Equation]:
    """The equations that have effects, and those that they or the results depend on."""
    wanted = set(variables(results))
    kept = []
    for equation in reversed(equations):
        if equation.effects or not wanted.isdisjoint(equation.outvars):
            kept.append(equation)
            wanted.update(variables(equation.invars))
    return kept[::-1]


def pruned(program: Program, used: Sequence[bool]) -> ClosedJaxpr:
    """The program with only the used outputs. Unlike `needed`, JAX also trims nested programs."""
    body, constants = body_of(program), constants_of(program)
    is_open = closed({}, [*constants, *body.invars], body.outvars, body.eqns)
    body, _ = partial_eval.dce_jaxpr(body_of(is_open), used, instantiate=True)
    return closed(constants, body.invars[len(constants) :], body.outvars, body.eqns)


def variables(atoms: Iterable[Atom]) -> Iterator[Var]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def operands_of(equations: Iterable[Equation]) -> Iterator[Var]:
    """The variable of each use."""
    return variables(atom for equation in equations for atom in equation.invars)


def walk(equations: Iterable[Equation], seen: set[Jaxpr] | None = None) -> Iterator[Equation]:
    """The equations and all that are nested in them. A shared program is entered once."""
    seen = set() if seen is None else seen
    for equation in equations:
        yield equation
        for program in jaxprs_in_params(equation.params):
            if program not in seen:
                seen.add(program)
                yield from walk(program.eqns, seen)


def iterations(equation: Equation) -> int:
    """How often an equation runs its nested programs, or 1 if that is not known."""
    length = equation.params["length"] if equation.primitive.name == "scan" else 1
    return int(length) if isinstance(length, int | np.integer) else 1


def bodies(body: Jaxpr, times: int = 1) -> Iterator[tuple[Jaxpr, int]]:
    """A body and each call of a body within it, with how often it runs."""
    yield body, times
    for equation in body.eqns:
        for nested in jaxprs_in_params(equation.params):
            yield from bodies(nested, times * iterations(equation))


def leaves(equation: Equation) -> Iterator[Equation]:
    """The equations that do an equation's work, with nested programs opened."""
    nested = list(jaxprs_in_params(equation.params))
    if not nested:
        yield equation
    for program in nested:
        for inner in program.eqns:
            yield from leaves(inner)


def is_random(equation: Equation) -> bool:
    """Whether an equation, or one nested in it, draws or handles keys."""
    names = (each.primitive.name for each in walk([equation]))
    return any(name.startswith(("random_", "rng_", "shardinit_")) for name in names)


def sole_users(body: Jaxpr) -> dict[Var, Equation]:
    """For each variable that one equation uses once and nothing else uses, that equation."""
    uses = [(atom, eqn) for eqn in body.eqns for atom in variables(eqn.invars)]
    counts = Counter([*(atom for atom, _ in uses), *variables(body.outvars)])
    return {atom: eqn for atom, eqn in uses if counts[atom] == 1}


class Fate(NamedTuple):
    """What becomes of a variable."""

    order: Order | None = None
    """The order in memory that saves a copy, if a transpose or a layout follows."""
    is_returned: bool = False
    """Whether the program returns it, after sharding constraints at most."""


def fates(body: Jaxpr, result_orders: Sequence[Order | None]) -> dict[Var, Fate]:
    """For the variables that have other than the default."""
    returned = set(variables(body.outvars))
    layouts = {
        atom: order
        for atom, order in zip(body.outvars, result_orders, strict=False)
        if isinstance(atom, Var) and order and len(order) == aval(atom).ndim
    }
    transposes: dict[Var, Order] = {}
    for atom, user in reversed(sole_users(body).items()):
        if len(user.outvars) != 1:
            continue
        name, (result,) = user.primitive.name, user.outvars
        if name in TRANSPARENT and result in returned:
            returned.add(atom)
        if name == "transpose":
            transposes[atom] = tuple(user.params["permutation"])
            if result in layouts:
                layouts[atom] = tuple(transposes[atom][axis] for axis in layouts[result])
        elif name in CONSTRAINTS and isinstance(user.params.get("layout"), Layout):
            layouts[atom] = tuple(user.params["layout"].major_to_minor)
        elif (name in TRANSPARENT or name == "device_put") and result in layouts:
            layouts[atom] = layouts[result]
    orders = transposes | layouts
    return {atom: Fate(orders.get(atom), atom in returned) for atom in (*orders, *returned)}


def renamed(atoms: Iterable[Atom], names: Mapping[Var, Atom]) -> list[Atom]:
    return [atom if isinstance(atom, Literal) else names.get(atom, atom) for atom in atoms]


def inlined(program: Program, operands: Sequence[Atom]) -> tuple[list[Equation], list[Atom]]:
    """The equations and results of a program without constants or effects, on new variables."""
    body = body_of(program)
    names = dict(zip(body.invars, operands, strict=True))
    equations = []
    for equation in body.eqns:
        results = [Var(each.aval) for each in equation.outvars]
        equations.append(equation.replace(invars=renamed(equation.invars, names), outvars=results))
        names.update(zip(equation.outvars, results, strict=True))
    return equations, renamed(body.outvars, names)


def can_inline(program: Program) -> bool:
    body = body_of(program)
    return not body.constvars and not body.effects


def traced(
    fn: Callable[..., object], operands: Sequence[Atom], beside: Equation
) -> tuple[list[Equation], list[Atom]]:
    """The equations and results of `fn(*operands)`, under the settings of the equation `beside`."""
    with beside.ctx.manager:
        return inlined(jax.make_jaxpr(fn)(*(atom.aval for atom in operands)), operands)
