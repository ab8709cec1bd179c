"""Where a leaf of `materialize` goes: by its own sharding, or by the axis names in its Flax box."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shardinit import _rules
from shardinit.jax import _trees


class _Annotation(NamedTuple):
    """What a box says of its value's axes."""

    names: tuple[Any, ...]
    mesh: Mesh | AbstractMesh | None
    rules: Any
    """The box's own logical axis rules, if it has any."""


def sharding_of(value: Any, box: Any, is_stacked: bool) -> Any:
    """The leaf's sharding, whose mesh may be abstract. None if nothing places it.

    Raises:
        ValueError: The box has axis names that do not come to a sharding.
    """
    own: Any = getattr(value, "sharding", None)
    if _is_abstract(own) and own.mesh.empty:
        own = None
    metadata = _trees.nnx_metadata(box)
    # NNX applies its names by default, and linen never does.
    has_applied_names = metadata is not None and metadata.get("eager_sharding", True)
    if own is not None and (has_applied_names or not _is_jaxs_default(own, value)):
        is_from_names = metadata and metadata.get("out_sharding") and hasattr(own, "spec")
        if is_from_names and not isinstance(value, jax.Array):  # `nnx.eval_shape` has copied them.
            _check_enough_names(tuple(own.spec), tuple(value.shape), is_stacked)
        return own
    annotation = _of_linen(box) if metadata is None else _of_nnx(metadata)
    if annotation is None or not _axis_names(annotation.names):
        return own
    mesh = annotation.mesh or jax.sharding.get_abstract_mesh()
    if mesh.empty and jax.device_count() == 1:
        return None  # There is only one place for it.
    if mesh.empty:
        raise ValueError(
            f"it has the axis names {annotation.names}, and no mesh is set: call under "
            "jax.set_mesh(mesh), which `with mesh:` does not replace, or give the leaf a sharding"
        )
    if len(annotation.names) > len(value.shape):
        raise ValueError(
            f"it has the axis names {annotation.names}, which are too many for its shape "
            f"{tuple(value.shape)}: correct them, or give the leaf a sharding"
        )
    _check_enough_names(annotation.names, tuple(value.shape), is_stacked)
    spec = _linen_spec(box, annotation, mesh) if metadata is None else _nnx_spec(annotation)
    if unknown := [name for name in _axis_names(spec) if name not in mesh.axis_names]:
        raise ValueError(
            f"its axis names {annotation.names} come to {_rules.listed(unknown)}, and the mesh has "
            f"only {mesh.axis_names}: correct the names, or map them to the mesh's axes with "
            "Flax's logical_axis_rules round this call"
        )
    if len(set(used := _axis_names(spec))) < len(used):
        raise ValueError(
            f"its axis names {annotation.names} come to {spec}, which has a mesh axis twice: "
            "correct the names or the logical axis rules"
        )
    return NamedSharding(mesh, spec)


def _check_enough_names(names: tuple[Any, ...], shape: tuple[int, ...], is_stacked: bool) -> None:
    """`vmap` and `scan` add an axis and no name for it, unless asked, which shifts the others.

    A matrix that is not stacked may have a name for its rows alone, as in a `PartitionSpec`.
    """
    if _axis_names(names) and len(names) < len(shape) and (is_stacked or len(shape) > 2):
        raise ValueError(
            f"it has the axis names {names}, which are too few for its shape {shape}: give each "
            "axis a name or None. For the layers' axis, pass NNX's vmap or scan "
            "transform_metadata={nnx.PARTITION_NAME: None}"
        )


def _is_jaxs_default(sharding: Any, value: Any) -> bool:
    """Whether a leaf would have this sharding if nothing had placed it.

    That is a replicated one, from a real `init` under a mesh or from `eval_shape` on an explicit
    mesh; or that of an uncommitted array.
    """
    is_replicated = isinstance(sharding, NamedSharding) and not any(sharding.spec)
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return not value.committed or (is_replicated and sharding.memory_kind == "device")
    return is_replicated and _is_abstract(sharding)


def _is_abstract(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)


def _axis_names(entries: Any) -> list[Any]:
    """Those in a spec, where an entry is None, a name, or several names."""
    return jax.tree.leaves(list(entries))


def _of_linen(box: Any) -> _Annotation | None:
    if not hasattr(box, "get_partition_spec"):
        return None
    names = tuple(box.get_partition_spec())
    return _Annotation(names, getattr(box, "mesh", None), getattr(box, "rules", None))


def _of_nnx(metadata: Mapping[str, Any]) -> _Annotation:
    names, mesh = metadata.get("out_sharding") or (), metadata.get("mesh")
    if isinstance(names, Format):
        raise ValueError("its annotation has a layout: give the leaf that Format as its sharding")
    if isinstance(names, NamedSharding):
        mesh, names = names.mesh, names.spec
    return _Annotation(tuple(names), mesh, metadata.get("sharding_rules"))


def _linen_spec(box: Any, annotation: _Annotation, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """As linen resolves the names, but for one without a rule, which it would leave unsharded."""
    linen, names = sys.modules["flax.linen"], annotation.names
    is_logical = isinstance(box, linen.LogicallyPartitioned)
    strings = [name for name in names if isinstance(name, str)]
    if not is_logical and set(strings) <= set(mesh.axis_names):
        return PartitionSpec(*names)
    rules = linen.get_logical_axis_rules() if annotation.rules is None else annotation.rules
    spec: PartitionSpec = linen.logical_to_mesh_axes(names, rules)
    ruled = {name for name, _ in rules}
    if unruled := [name for name in strings if name not in ruled]:
        raise ValueError(
            f"no logical axis rule says where {_rules.listed(unruled)} of its axis names {names} "
            f"go on the mesh {mesh.axis_names}: call under nn.logical_axis_rules with a rule for "
            f"each, which for an axis that is not split is ({unruled[0]!r}, None)"
        )
    return spec


def _nnx_spec(annotation: _Annotation) -> PartitionSpec:
    """In NNX, a name that has no rule is an axis of the mesh."""
    active = sys.modules["flax.linen"].get_logical_axis_rules()
    rules = dict([*active, *(annotation.rules or ())])
    return PartitionSpec(*(rules.get(name, name) for name in annotation.names))


def _mesh_outside_jit() -> Mesh | None:
    """The active mesh, which may be empty. None under `jax.jit`, where JAX does not tell it."""
    try:
        return jax.sharding.get_mesh()
    except ValueError:
        return None


def with_devices(sharding: Any) -> Any:
    """The sharding on the active mesh, if it has no devices of its own."""
    mesh = _mesh_outside_jit()
    if sharding is None:
        return None if mesh is None or mesh.empty else NamedSharding(mesh, PartitionSpec())
    if not _is_abstract(sharding):
        return sharding
    if sharding.mesh != (jax.sharding.get_abstract_mesh() if mesh is None else mesh.abstract_mesh):
        raise ValueError("its sharding names no devices: call under jax.set_mesh")
    if mesh is None:
        return sharding
    return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)


@contextlib.contextmanager
def placed_by_outputs() -> Iterator[None]:
    """Lets a program's `out_shardings` alone decide where it runs.

    JAX ignores them under `disable_jit`, and refuses them if they are not on the active mesh. On
    an explicit mesh, an initializer would also make its array whole before it is split.
    """
    no_mesh = contextlib.nullcontext() if _mesh_outside_jit() is None else jax.set_mesh(None)
    with no_mesh, jax.disable_jit(False):
        yield
