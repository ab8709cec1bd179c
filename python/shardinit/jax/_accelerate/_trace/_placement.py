"""Follows where JAX's eager operations would have put each result."""

from typing import NamedTuple

import jax
from jax.extend.core import Var
from jax.sharding import Mesh, NamedSharding, Sharding

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._jaxprs import Equation

Devices = tuple[jax.Device, ...]


class Destination(NamedTuple):
    devices: Devices
    """Empty for an uncommitted value."""
    sharding: Sharding | None
    """If it is known before the program has run."""


class Placement:
    """Where each variable of an eager call will lie."""

    def __init__(self) -> None:
        self.shardings: dict[Var, Sharding] = {}
        """Those that are known before the program has run, as after `device_put`."""
        self.context = _hooks.device_context()
        """The mesh and default device under which the waiting operations were called."""
        self._places: dict[Var, Devices] = {}

    def note_array(self, variable: Var, value: object) -> None:
        if isinstance(value, jax.Array) and value.committed:
            self._places[variable] = _devices_of(value.sharding)
        else:
            self._places[variable] = ()

    def note_equation(self, equation: Equation) -> None:
        candidates = [
            *(self._places[atom] for atom in _jaxprs.variables(equation.invars)),
            *(_devices_of(x) for each in _jaxprs.walk([equation]) for x in each.params.values()),
            _devices_of(self.context.mesh),
        ]
        devices = next(filter(None, candidates), ())
        self._places.update(dict.fromkeys(equation.outvars, devices))

    def note_alike(self, variable: Var, model: Var) -> None:
        self._places[variable] = self._places[model]

    def destination(self, variable: Var) -> Destination:
        return Destination(self._places[variable], self.shardings.get(variable))

    def is_committed(self, variable: Var) -> bool:
        return bool(self._places[variable])

    def can_make_in(self, variable: Var, sharding: object) -> bool:
        """Whether a variable's program can write it straight into this sharding."""
        devices = _devices_of(sharding)
        is_simple = isinstance(sharding, NamedSharding) or len(devices) == 1
        return is_simple and bool(devices) and self._places[variable] in ((), devices)


def _devices_of(value: object) -> Devices:
    """The devices that a value, or one in a tuple, commits an operation to."""
    if type(value) is tuple:
        return next(filter(None, map(_devices_of, value)), ())
    if isinstance(value, NamedSharding):
        value = value.mesh
    if isinstance(value, Mesh):
        return () if value.empty else tuple(value.devices.flat)
    if isinstance(value, Sharding):
        return tuple(sorted(value.device_set, key=lambda device: device.id))
    return ()
