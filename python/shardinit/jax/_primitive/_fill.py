"""The fill primitive: threefry2x32 keys to the arrays that fillings describe."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Var
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from shardinit.jax import _jaxprs
from shardinit.jax._jaxprs import Atom, Equation
from shardinit.jax._primitive import _define, _ffi, _hooks, _lowering, _partitioner, _portable
from shardinit.jax._primitive._child_keys import fold_in_p
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Filling, Piece, share_keys
from shardinit.jax._primitive._hooks import Value

OutSharding = NamedSharding | PartitionSpec | None

# Shardy's work on one call grows faster than its results.
MOST_IN_GROUP = 128


def _abstract_eval(*keys: ShapedArray, fillings: tuple[Filling, ...]) -> list[ShapedArray]:
    results = []
    for filling, own in zip(fillings, share_keys(fillings, keys), strict=True):
        like = own[0] if own else ShapedArray((), filling.dtype)
        batch_spec = tuple(like.sharding.spec)[: len(filling.shape)]
        sharding = filling.sharding or like.sharding.update(spec=PartitionSpec(*batch_spec))
        results.append(like.update(shape=filling.shape, dtype=filling.dtype, sharding=sharding))
    return results


def _batch(
    keys: Sequence[jax.Array], axes: Sequence[int | None], *, fillings: tuple[Filling, ...]
) -> tuple[list[jax.Array], list[int | None]]:
    operands: list[jax.Array] = []
    mapped: list[Filling] = []
    result_axes: list[int | None] = []
    pairs = list(zip(keys, axes, strict=True))
    for filling, own in zip(fillings, share_keys(fillings, pairs), strict=True):
        moved = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in own]
        first = next((x for x, (_, axis) in zip(moved, own, strict=True) if axis is not None), None)
        result_axes.append(None if first is None else 0)
        if first is not None:
            size, entry = len(first), (*jax.typeof(first).sharding.spec, None)[0]
            moved = [
                jax.lax.broadcast(each, (size,)) if axis is None else each
                for each, (_, axis) in zip(moved, own, strict=True)
            ]
            sharding, filling = filling.sharding, filling.batched(size)
            if sharding is not None:
                spec = PartitionSpec(entry, *sharding.spec)
                filling = filling._replace(sharding=sharding.update(spec=spec))
        operands += moved
        mapped.append(filling)
    return fill_p.bind(*operands, fillings=tuple(mapped)), result_axes


def _without_unused(used: Sequence[bool], *others: Any) -> tuple[list[bool], Equation | None]:
    """Nothing would tell an unused array its sharding, so every device would fill all of it."""
    equation: Equation = others[-1]  # From 0.12.2 on, JAX passes the live operands before it.
    fillings = equation.params["fillings"]
    used_keys = [flag for flag, each in zip(used, fillings, strict=True) for _ in each.keyed]
    if not any(used):
        return used_keys, None
    return used_keys, equation.replace(
        invars=list(itertools.compress(equation.invars, used_keys)),
        outvars=list(itertools.compress(equation.outvars, used)),
        params={"fillings": tuple(itertools.compress(fillings, used))},
    )


def _lower(ctx: _hooks.Context, *keys: Value, fillings: tuple[Filling, ...]) -> object:
    """An exported program gets plain fills alone: they run on any mesh, and with later releases."""
    is_exporting = _hooks.is_exporting(ctx)
    if any(each.only_on_cpu for each in fillings) and (is_exporting or not _hooks.is_for_cpu(ctx)):
        return mlir.lower_fun(_portable.fill)(ctx, *keys, fillings=fillings)
    if not is_exporting or (len(fillings) == 1 and fillings[0].is_plain):
        return _lowering.lower(ctx, *keys, fillings=fillings)

    def sample(piece: Piece, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        if piece.child is not None:
            key = fold_in_p.bind(key, np.uint32(piece.child))
        return _fill_whole(key, dataclasses.replace(piece.spec, shape=shape))

    return mlir.lower_fun(lambda *keys: _portable.in_steps(sample, keys, fillings))(ctx, *keys)


# Its lowering looks at what follows each call, so JAX must not share it between calls.
fill_p = _define.define(
    "shardinit_fill",
    _abstract_eval,
    _lower,
    _portable.fill,
    multiple_results=True,
    cacheable=False,
)
batching.primitive_batchers[fill_p] = _batch
partial_eval.dce_rules[fill_p] = _without_unused


def fill_equation(
    beside: Equation, filling: Filling, keys: Sequence[Atom], result: Var
) -> Equation:
    """An equation that defines `result`, with the source and settings of `beside`."""
    sharding = _jaxprs.aval(result).sharding
    params = {"fillings": (filling._replace(sharding=None if sharding.mesh.empty else sharding),)}
    return beside.replace(
        primitive=fill_p, invars=list(keys), outvars=[result], params=params, effects=frozenset()
    )


def _fill_whole(
    key: jax.Array, fill_spec: FillSpec, typed: NamedSharding | None = None
) -> jax.Array:
    filling = Filling.of(fill_spec)._replace(sharding=typed)
    values: jax.Array = fill_p.bind(key, fillings=(filling,))[0]
    return values


# JAX dispatches an eager call of a jit in C++, in a fifth of the time that binding takes.
_jitted_fill_whole: Callable[[jax.Array, FillSpec], jax.Array] = jax.jit(
    _fill_whole, static_argnums=1, inline=True
)


def fill(key: jax.Array, fill_spec: FillSpec, out_sharding: OutSharding = None) -> jax.Array:
    """The array of one threefry2x32 key."""
    if isinstance(out_sharding, PartitionSpec):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty and any(out_sharding):
            raise ValueError(
                f"out_sharding {out_sharding} needs a mesh: call under jax.set_mesh, or pass a "
                "NamedSharding"
            )
        out_sharding = None if mesh.empty else NamedSharding(mesh, out_sharding)
    elif out_sharding is not None and not isinstance(out_sharding, NamedSharding):
        raise TypeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec, not {out_sharding!r}"
        )
    if out_sharding is None:
        # On an explicit mesh a jit pins its result's sharding, so a fill must not be in one there.
        may_jit = not isinstance(key, jax.core.Tracer) and jax.sharding.get_abstract_mesh().empty
        return (_jitted_fill_whole if may_jit else _fill_whole)(key, fill_spec)
    result: jax.Array = _fill_sharded(key, fill_spec, out_sharding)
    if _is_off_device(out_sharding):
        result = jax.device_put(result, out_sharding)
    return result


def _is_off_device(sharding: NamedSharding) -> bool:
    """A sharding constraint drops the memory kind."""
    return sharding.memory_kind not in (None, "device")


# Even an eager call needs the fill and its sharding in one program, or it would fill the whole.
@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _fill_sharded(key: jax.Array, fill_spec: FillSpec, sharding: NamedSharding) -> jax.Array:
    if not _partitioner.is_registered:
        return _fill_with_shard_map(key, fill_spec, sharding)
    explicit, auto = (_along(sharding, kind) for kind in (AxisType.Explicit, AxisType.Auto))
    if AxisType.Explicit in sharding.mesh.axis_types:
        typed = NamedSharding(sharding.mesh.abstract_mesh, explicit.spec)
        values: jax.Array = jax.sharding.reshard(_fill_whole(key, fill_spec, typed), explicit)
    else:
        values = _fill_whole(key, fill_spec)
    if any(auto.spec) or AxisType.Explicit not in sharding.mesh.axis_types:
        values = jax.lax.with_sharding_constraint(values, auto)
    return values


def _along(sharding: NamedSharding, kind: AxisType) -> NamedSharding:
    """The sharding without the mesh axes of other kinds."""
    kinds = dict(zip(sharding.mesh.axis_names, sharding.mesh.axis_types, strict=True))

    def kept(entry: Any) -> Any:
        if entry is None or entry is PartitionSpec.UNCONSTRAINED:
            return entry if kind == AxisType.Auto else None
        names = entry if isinstance(entry, tuple) else (entry,)
        return tuple(name for name in names if kinds[name] == kind) or None

    return sharding.update(spec=PartitionSpec(*map(kept, sharding.spec)))


def _fill_with_shard_map(key: jax.Array, fill_spec: FillSpec, sharding: NamedSharding) -> jax.Array:
    """For a JAX without the partitioner hook: each device looks its origin up in a table."""
    local = sharding.shard_shape(fill_spec.shape)
    tiles = [size // part if part else 1 for size, part in zip(fill_spec.shape, local, strict=True)]
    spec = (*sharding.spec, *[None] * (len(local) - len(sharding.spec)))
    call = jax.ffi.ffi_call(
        _ffi.FILL_SHARD, jax.ShapeDtypeStruct(local, fill_spec.dtype), vmap_method="sequential"
    )

    def fill_shard(key: jax.Array) -> jax.Array:
        tile = tuple(0 if axes is None else jax.lax.axis_index(axes) for axes in spec)
        origin = jax.numpy.asarray(_partitioner.origins(fill_spec.shape, tiles))[tile]
        return call(jax.random.key_data(key), origin, **fill_spec.attributes())

    return jax.shard_map(
        fill_shard,
        mesh=sharding.mesh,
        in_specs=PartitionSpec(),
        out_specs=sharding.spec,
        check_vma=False,
    )(key)
