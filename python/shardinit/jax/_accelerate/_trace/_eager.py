"""Runs what an eager call has recorded, and compiles equal programs once.

One compiled program has one list of devices, and commits all its results to them. An eager function
may use several lists, or several meshes of one list, and leave other arrays uncommitted. So each
list and each mesh gets a program of its own.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun
from jax.extend.core.primitives import dynamic_slice_p
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._passes._constants import MOST_ELEMENTS, Constants, is_cheap
from shardinit.jax._accelerate._passes._pipeline import Rewritten
from shardinit.jax._accelerate._report import Call
from shardinit.jax._accelerate._trace import _snapshots
from shardinit.jax._accelerate._trace._placement import Destination, Place
from shardinit.jax._jaxprs import Atom, Equation

# A program with more is a whole model. It runs once, and compiles sooner with its numbers in it.
_MOST_KEY_NUMBERS = 64


class Runnable(NamedTuple):
    run: Callable[[], Sequence[jax.Array]]
    left: Sequence[Call] = ()
    """The draws that JAX will make in it."""


@dataclass(frozen=True)
class _Request:
    """All that decides what is compiled."""

    program: ClosedJaxpr = field(compare=False)
    fingerprint: Hashable
    destinations: tuple[Destination, ...]
    options: Options
    is_one_call: bool
    debugging: tuple[bool, bool]


def prepare(
    program: ClosedJaxpr,
    arguments: Sequence[object],
    destinations: Sequence[Destination],
    options: Options,
    *,
    is_one_call: bool,
) -> Runnable:
    """`is_one_call` says that the program is a `jit` which must be run as it stands."""
    body = _jaxprs.body_of(program)
    if not body.outvars and not body.effects:
        return Runnable(list)
    if all(map(_is_scalar_step, body.eqns)):  # JAX has these operations compiled already.
        return Runnable(functools.partial(jaxpr_as_fun(program), *arguments))

    program, numbers = _with_key_numbers_as_arguments(_snapshots.on_host(program))
    fingerprint = _fingerprint(program)
    debugging = jax.debug_key_reuse.value, _hooks.is_jit_disabled()
    request = _Request(program, fingerprint, tuple(destinations), options, is_one_call, debugging)
    function, left = (_compiled if fingerprint is None else _compiled_once)(request)
    return Runnable(functools.partial(function, *arguments, *numbers), left)


def _is_scalar_step(equation: Equation) -> bool:
    return is_cheap(equation) and all(_jaxprs.aval(out).ndim == 0 for out in equation.outvars)


def _compiled(request: _Request) -> tuple[Callable[..., list[jax.Array]], list[Call]]:
    rewritten, destinations = Rewritten(request.program, request.options), request.destinations
    parts = []
    for place in dict.fromkeys(each.place for each in destinations) or [Place()]:
        used = [each.place == place for each in destinations]
        positions = [i for i, is_used in enumerate(used) if is_used]
        function = jaxpr_as_fun(rewritten.part(used, keeps_calls=request.is_one_call))
        if not request.is_one_call:
            shardings = [destinations[i].sharding for i in positions]
            if place.mesh is None or all(shardings):
                function = jax.jit(function, out_shardings=shardings)
            else:
                function = jit_on_mesh(function, place.mesh, shardings)
        parts.append((positions, function))

    def run(*arguments: object) -> list[jax.Array]:
        values: dict[int, jax.Array] = {}
        with jax.disable_jit(False):  # Only a jit puts the results in their shardings.
            for positions, function in parts:
                values.update(zip(positions, function(*arguments), strict=True))
        return [values[i] for i in range(len(values))]

    return run, rewritten.left


_compiled_once = functools.lru_cache(maxsize=128)(_compiled)


def jit_on_mesh(
    function: Callable[..., list[jax.Array]], mesh: Mesh, shardings: Sequence[object] | None = None
) -> Callable[..., list[jax.Array]]:
    """A `jit` whose results have the meshes of their types, and otherwise this one.

    JAX does that only if some argument lies on a mesh. Else it describes every result by the first
    mesh in the program, or raises. So one more argument, on this mesh, passes through.
    """
    everywhere = NamedSharding(mesh, PartitionSpec())
    jitted = jax.jit(
        lambda extra, arguments: (extra, function(*arguments)),
        in_shardings=(everywhere, None),
        out_shardings=(everywhere, shardings),
    )
    return lambda *arguments: jitted(np.False_, arguments)[1]


def _with_key_numbers_as_arguments(program: ClosedJaxpr) -> tuple[ClosedJaxpr, list[np.generic]]:
    """Layers often differ only in a seed, in a number that is folded into a key, or in which key of
    an array they take. Without those numbers their programs are equal."""
    body, constants = _jaxprs.body_of(program), Constants(program)
    inputs = set(body.invars)
    numbers: dict[Var, np.generic] = {}

    def argument(number: np.generic) -> Var:
        variable = Var(ShapedArray((), number.dtype))
        numbers[variable] = number
        return variable

    def lifted(equation: Equation) -> Equation:
        name, params = equation.primitive.name, equation.params
        if name in ("random_fold_in", "random_seed"):
            *keys, last = equation.invars
            if (number := constants.plain(last)) is not None:
                return equation.replace(invars=[*keys, argument(number)])
        elif name == "slice" and _takes_a_key(equation, inputs):
            starts = [argument(np.int32(start)) for start in params["start_indices"]]
            sizes = {"slice_sizes": _jaxprs.aval(equation.outvars[0]).shape}
            operands = [*equation.invars, *starts]
            return equation.replace(primitive=dynamic_slice_p, invars=operands, params=sizes)
        return equation

    equations = list(map(lifted, body.eqns))
    if not 0 < len(numbers) <= _MOST_KEY_NUMBERS or jax.debug_key_reuse.value:
        return program, []
    # What computed the numbers goes too. All else stays, used or not, for the rewrite to see.
    others = [out for each in equations for out in each.outvars if out not in constants]
    equations = _jaxprs.needed(equations, [*body.outvars, *others])
    read = {*_jaxprs.operands_of(equations), *_jaxprs.variables(body.outvars)}
    closed_over = {name: x for name, x in _jaxprs.constants_of(program).items() if name in read}
    lifted_program = _jaxprs.closed(closed_over, [*body.invars, *numbers], body.outvars, equations)
    return lifted_program, list(numbers.values())


def _takes_a_key(equation: Equation, inputs: set[Var]) -> bool:
    """Whether a slice takes neighbours from an unsharded argument of keys or their words."""
    (keys,), strides = equation.invars, equation.params["strides"] or ()
    if isinstance(keys, Literal) or keys not in inputs or any(step != 1 for step in strides):
        return False
    aval = _jaxprs.aval(keys)
    are_words = aval.dtype == np.uint32 and aval.shape[1:] == (2,)
    return (are_words or _jaxprs.is_key(keys)) and aval.sharding.mesh.empty


def _fingerprint(program: ClosedJaxpr) -> Hashable | None:
    """Equal for equal programs. None for one that must not be kept, since it holds an array."""
    body, constants = _jaxprs.body_of(program), _jaxprs.constants_of(program)
    nested = {each for equation in body.eqns for each in _jaxprs.programs_in(equation)}
    if any(np.size(each) > MOST_ELEMENTS for each in constants.values()):
        return None
    if any(map(_snapshots.holds_arrays, nested)):
        return None
    made = (out for equation in body.eqns for out in equation.outvars)
    positions = {each: i for i, each in enumerate([*constants, *body.invars, *made])}

    def named(atoms: Sequence[Atom]) -> Hashable:
        return tuple(
            (atom.aval, np.asarray(atom.val).tobytes())
            if isinstance(atom, Literal)
            else positions[atom]
            for atom in atoms
        )

    return (
        tuple(each.aval for each in positions),
        tuple(np.asarray(each).tobytes() for each in constants.values()),
        tuple((e.primitive, named(e.invars), tuple(e.params.items()), e.ctx) for e in body.eqns),
        named(body.outvars),
    )
