"""Moves the sharding constraints on a draw past a step that is folded into it.

Each function takes the equations that follow a fill, the step and the step's result. It gives the
equations that must follow the new fill, or None if nothing says the same there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shardinit.jax import _jaxprs
from shardinit.jax._jaxprs import Equation
from shardinit.jax._primitive._filling import axis_groups

Tail = tuple[Equation, ...]
Entry = str | tuple[str, ...] | Any  # The last is None or UNCONSTRAINED, whose type is private.
Spec = list[Entry]

_OPEN = PartitionSpec.UNCONSTRAINED


def transposed(tail: Tail, order: Sequence[int], step: Equation, result: Var) -> Tail | None:
    return _moved(tail, step, result, lambda spec, _: [spec[axis] for axis in order])


def stacked(tail: Tail, axis: int, step: Equation, result: Var) -> Tail | None:
    return _moved(tail, step, result, lambda spec, _: [*spec[:axis], _OPEN, *spec[axis:]])


def concatenated(tail: Tail, axis: int, step: Equation, result: Var) -> Tail | None:
    return _moved(tail, step, result, lambda spec, _: spec)


def reshaped(tail: Tail, old: Sequence[int], step: Equation, result: Var) -> Tail | None:
    """Of axes that are split or merged, only the first may be sharded."""
    new = _jaxprs.aval(result).shape

    def regrouped(spec: Spec, mesh: Mesh | AbstractMesh) -> Spec | None:
        moved: Spec = [_OPEN] * len(new)
        for before, after in axis_groups(old, new):
            entry, others = spec[before[0]], [spec[axis] for axis in before[1:]]
            if any(map(_names, others)):
                return None
            if new[after[0]] % math.prod(mesh.shape[name] for name in _names(entry)):
                return None
            moved[after[0]] = entry
        return moved

    return _moved(tail, step, result, regrouped)


def shared(tails: Sequence[Tail | None]) -> Tail | None:
    """The constraints of several parts, if all that have any have the same."""
    if any(tail is None for tail in tails):
        return None
    distinct = {tuple(each.params["sharding"] for each in tail): tail for tail in tails if tail}
    return next(iter(distinct.values()), ()) if len(distinct) <= 1 else None


def _names(entry: Entry) -> tuple[str, ...]:
    if entry is None or entry is _OPEN:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def _moved(
    tail: Tail,
    step: Equation,
    result: Var,
    change: Callable[[Spec, Mesh | AbstractMesh], Spec | None],
) -> Tail | None:
    # An explicit sharding is a part of the result's type.
    constraints = [each for each in tail if each.primitive.name not in ("reshard", "mesh_cast")]
    # A constraint before a reshape speaks of other axes than the step does.
    if any(each.primitive.name != "sharding_constraint" for each in constraints):
        return None
    moved = []
    for equation in constraints:
        params = equation.params
        if params["layout"] is not None:
            return None
        sharding, rank = params["sharding"], _jaxprs.aval(equation.outvars[0]).ndim
        if not isinstance(sharding, NamedSharding) or equation.ctx != step.ctx:
            return None
        spec = change([*sharding.spec, *[None] * rank][:rank], sharding.mesh)
        if spec is None:
            return None
        # The step's result was free to be sharded further than its operand, and so is the fill.
        spec = [entry or _OPEN for entry in spec]
        params = {**params, "sharding": sharding.update(spec=PartitionSpec(*spec))}
        if "unconstrained_dims" in params:  # Later JAX releases read them from the sharding.
            params["unconstrained_dims"] = frozenset(i for i, x in enumerate(spec) if x is _OPEN)
        moved.append(equation.replace(params=params, outvars=[result]))
    return tuple(moved)
