"""Moves the sharding constraints on a draw past a step that is folded into it.

Each function takes the equations that follow a fill, the step and the step's result. It gives the
equations that must follow the new fill, or None if nothing says the same there.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from shardinit.jax._primitive._filling import axis_groups

Tail = tuple[Any, ...]
Spec = list[Any]

_OPEN = PartitionSpec.UNCONSTRAINED


def transposed(tail: Tail, order: Sequence[int], step: Any, result: Any) -> Tail | None:
    return _moved(tail, step, result, lambda spec, _: [spec[axis] for axis in order])


def stacked(tail: Tail, axis: int, step: Any, result: Any) -> Tail | None:
    return _moved(tail, step, result, lambda spec, _: [*spec[:axis], _OPEN, *spec[axis:]])


def concatenated(tail: Tail, axis: int, step: Any, result: Any) -> Tail | None:
    return _moved(tail, step, result, lambda spec, _: spec)


def reshaped(tail: Tail, old: Sequence[int], step: Any, result: Any) -> Tail | None:
    """Of axes that are split or merged, only the first may be sharded."""
    new = result.aval.shape

    def regrouped(spec: Spec, mesh: Any) -> Spec | None:
        moved = [_OPEN] * len(new)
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


def _names(entry: Any) -> tuple[str, ...]:
    if entry is None or entry is _OPEN:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def _moved(
    tail: Tail, step: Any, result: Any, change: Callable[[Spec, Any], Spec | None]
) -> Tail | None:
    moved = []
    for equation in tail:
        name, params = equation.primitive.name, equation.params
        if name in ("reshard", "mesh_cast"):
            continue  # An explicit sharding is a part of the result's type.
        if name != "sharding_constraint" or params["layout"] is not None:
            return None
        sharding, rank = params["sharding"], equation.outvars[0].aval.ndim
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
