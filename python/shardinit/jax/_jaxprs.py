"""Reading and building jaxprs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval

# Equations that hand their one operand's values on unchanged.
TRANSPARENT = frozenset({"reshard", "sharding_constraint", "mesh_cast", "pvary", "copy"})

REMATS = frozenset({"checkpoint", "remat", "remat2"})


def is_program(value: object) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def body_of(program: Any) -> Any:
    """The part with the equations. Later JAX releases have one class for both."""
    return program if isinstance(program, Jaxpr) else program.jaxpr


def constants_of(program: Any) -> Iterable[tuple[Any, Any]]:
    """The variables that a program closes over, with their values."""
    return zip(body_of(program).constvars, getattr(program, "consts", ()), strict=False)


def with_equations(program: Any, equations: list[Any], **changes: Any) -> Any:
    body = body_of(program).replace(eqns=equations, **changes)
    return body if isinstance(program, Jaxpr) else program.replace(jaxpr=body)


def with_programs(equation: Any, change: Callable[[Any], Any]) -> Any:
    """The equation with `change` applied to each program among its parameters."""

    def visit(value: Any) -> Any:
        if type(value) is tuple and any(map(is_program, value)):
            return tuple(map(visit, value))
        return change(value) if is_program(value) else value

    params = {name: visit(value) for name, value in equation.params.items()}
    unchanged = all(params[name] is value for name, value in equation.params.items())
    return equation if unchanged else equation.replace(params=params)


def closed(
    constants: dict[Any, Any], inputs: Sequence[Any], outputs: Sequence[Any], equations: list[Any]
) -> Any:
    """A program from its parts."""
    effects = set().union(*(equation.effects for equation in equations))
    info = jax.api_util.debug_info("accelerate", closed, (), {}).with_unknown_names()
    body = Jaxpr(list(constants), list(inputs), list(outputs), equations, effects, info)
    return ClosedJaxpr(body, list(constants.values()))


def pruned(program: Any, used: Sequence[bool]) -> Any:
    """The program with only the used outputs, and only what they need, in nested programs too."""
    body, constants = body_of(program), dict(constants_of(program))
    is_open = closed({}, [*constants, *body.invars], body.outvars, body.eqns)
    body, _ = partial_eval.dce_jaxpr(body_of(is_open), used, instantiate=True)
    return closed(constants, body.invars[len(constants) :], body.outvars, body.eqns)


def variables(atoms: Iterable[Any]) -> Iterator[Any]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def walk(equations: Iterable[Any], seen: set[Any] | None = None) -> Iterator[Any]:
    """The equations and all that are nested in them. A shared program is entered once."""
    seen = set() if seen is None else seen
    for equation in equations:
        yield equation
        for program in jaxprs_in_params(equation.params):
            if program not in seen:
                seen.add(program)
                yield from walk(program.eqns, seen)


def leaves(equation: Any) -> Iterator[Any]:
    """The equations that do an equation's work, with nested programs opened."""
    nested = list(jaxprs_in_params(equation.params))
    if not nested:
        yield equation
    for program in nested:
        for inner in program.eqns:
            yield from leaves(inner)


def is_random(equation: Any) -> bool:
    """Whether an equation, or one nested in it, draws or handles keys."""
    names = (each.primitive.name for each in walk([equation]))
    return any(name.startswith(("random_", "rng_", "shardinit_")) for name in names)


def sole_users(body: Any) -> dict[Any, Any]:
    """For each variable that one equation uses once and nothing else uses, that equation."""
    uses = [(atom, eqn) for eqn in body.eqns for atom in variables(eqn.invars)]
    counts = Counter([*(atom for atom, _ in uses), *variables(body.outvars)])
    return {atom: eqn for atom, eqn in uses if counts[atom] == 1}


class Fate(NamedTuple):
    """What becomes of a variable."""

    transpose: tuple[int, ...] | None = None
    """The permutation, if its only use is a transpose."""
    is_returned: bool = False
    """Whether the program returns it, after sharding constraints at most."""


def fates(body: Any) -> dict[Any, Fate]:
    """For the variables that have other than the default."""
    found = dict.fromkeys(variables(body.outvars), Fate(is_returned=True))
    for atom, user in reversed(sole_users(body).items()):
        if user.primitive.name == "transpose":
            found[atom] = Fate(transpose=tuple(user.params["permutation"]))
        elif user.primitive.name in TRANSPARENT:
            found[atom] = Fate(is_returned=found.get(user.outvars[0], Fate()).is_returned)
    return found


def inlined(program: Any, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The equations and results of a program without constants or effects, on new variables."""
    body = body_of(program)
    names = dict(zip(body.invars, operands, strict=True))

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

    equations = []
    for equation in body.eqns:
        results = [Var(each.aval) for each in equation.outvars]
        equations.append(equation.replace(invars=renamed(equation.invars), outvars=results))
        names.update(zip(equation.outvars, results, strict=True))
    return equations, renamed(body.outvars)


def can_inline(program: Any) -> bool:
    body = body_of(program)
    return not body.constvars and not body.effects


def traced(
    fn: Callable[..., Any], operands: Sequence[Any], beside: Any
) -> tuple[list[Any], list[Any]]:
    """The equations and results of `fn(*operands)`, under the settings of the equation `beside`."""
    with beside.ctx.manager:
        return inlined(jax.make_jaxpr(fn)(*(atom.aval for atom in operands)), operands)
