"""Follows where JAX's eager operations would have put each result."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.extend.core import Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._jaxprs import Equation


class Place(NamedTuple):
    """Several meshes may have the same devices."""

    devices: tuple[jax.Device, ...] = ()
    """Empty for an uncommitted value."""
    mesh: Mesh | None = None


class Destination(NamedTuple):
    place: Place
    sharding: Sharding | Format | None
    """If it is known before the program has run."""


class Placement:
    """Where each variable of an eager call will lie."""

    def __init__(self) -> None:
        self.shardings: dict[Var, Sharding] = {}
        """Those that are known before the program has run, as after `device_put`."""
        self.layouts: dict[Var, Layout] = {}
        """Those that were asked for, along with a sharding."""
        self.context = _hooks.device_context()
        """The mesh and default device under which the waiting operations were called."""
        self._places: dict[Var, Place] = {}

    def note_array(self, variable: Var, value: object) -> None:
        if isinstance(value, jax.Array) and value.committed:
            self._places[variable] = _place_of(value.sharding)
        else:
            self._places[variable] = Place()

    def note_equation(self, equation: Equation) -> None:
        candidates = [
            *(self._places[atom] for atom in _jaxprs.variables(equation.invars)),
            *places_named_in([equation]),
            _place_of(self.context.mesh),
        ]
        place = next((candidate for candidate in candidates if candidate.devices), Place())
        self._places.update(dict.fromkeys(equation.outvars, place))
        name, params = equation.primitive.name, equation.params
        if name == "jit":
            for result, sharding in zip(equation.outvars, params["out_shardings"], strict=True):
                self._note_asked(result, sharding)
        elif name in ("sharding_constraint", "reshard"):
            for value in params.values():
                self._note_asked(equation.outvars[0], value)

    def note_sharding(self, variable: Var, sharding: Sharding) -> None:
        self.shardings[variable], self._places[variable] = sharding, _place_of(sharding)

    def note_alike(self, variable: Var, model: Var) -> None:
        self._places[variable] = self._places[model]

    def destination(self, variable: Var) -> Destination:
        place, sharding = self._places[variable], self.shardings.get(variable)
        layout = self.layouts.get(variable)
        return Destination(place, sharding if layout is None else Format(layout, sharding))

    def is_committed(self, variable: Var) -> bool:
        return bool(self._places[variable].devices)

    def can_make_in(self, variable: Var, sharding: object) -> bool:
        """Whether a variable's program can write it straight into this sharding."""
        devices = _place_of(sharding).devices
        is_simple = isinstance(sharding, NamedSharding) or len(devices) == 1
        return is_simple and bool(devices) and self._places[variable].devices in ((), devices)

    def _note_asked(self, variable: Var, sharding: object) -> None:
        """A result whose sharding an operation names lies on that mesh, not on its operand's."""
        devices = self._places[variable].devices
        if not isinstance(sharding, NamedSharding) or sharding.mesh.size != len(devices):
            return
        if isinstance(mesh := sharding.mesh, AbstractMesh):
            grid = np.reshape(np.array(devices), mesh.axis_sizes)
            sharding = sharding.update(mesh=Mesh(grid, mesh.axis_names, mesh.axis_types))
        self._places[variable] = _place_of(sharding)
        if _can_hold_a_result(sharding, _jaxprs.aval(variable).shape):
            self.shardings[variable] = sharding


def places_named_in(equations: Iterable[Equation]) -> Iterator[Place]:
    places = (_place_of(x) for step in _jaxprs.walk(equations) for x in step.params.values())
    return (place for place in places if place.devices)


def _can_hold_a_result(sharding: NamedSharding, shape: tuple[int, ...]) -> bool:
    """Within a program a sharding may be uneven, or leave axes open. On a mesh with axes of
    several types, an operation names only those of one type."""
    if len(set(sharding.mesh.axis_types)) > 1:
        return False
    if sharding.memory_kind != "device" or PartitionSpec.UNCONSTRAINED in tuple(sharding.spec):
        return False
    names = ((entry,) if isinstance(entry, str) else entry or () for entry in sharding.spec)
    tiles = (math.prod(sharding.mesh.shape[name] for name in axis) for axis in names)
    return all(size % count == 0 for size, count in zip(shape, tiles, strict=False))


def _place_of(value: object) -> Place:
    """The place that a value, or one in a tuple, commits an operation to."""
    if type(value) is tuple:
        return next((place for place in map(_place_of, value) if place.devices), Place())
    if isinstance(value, NamedSharding):
        value = value.mesh
    if isinstance(value, Mesh):
        return Place() if value.empty else Place(tuple(value.devices.flat), value)
    if isinstance(value, Sharding):
        return Place(tuple(sorted(value.device_set, key=lambda device: device.id)))
    return Place()
