"""Runs a program so that its results lie where JAX's eager operations would have put them.

One compiled program has one list of devices, and commits all its results to them. An eager function
may use several lists, and leave other arrays uncommitted. So each list gets a program of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, Sharding

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks

Devices = tuple[Any, ...]


class Placement:
    """Follows where each variable of an eager call will lie."""

    def __init__(self) -> None:
        self.shardings: dict[Any, Sharding] = {}
        """Those that are known before the program has run, as after `device_put`."""
        self.context = _hooks.device_context()
        """The mesh and default device under which the waiting operations were called."""
        self._places: dict[Any, Devices] = {}  # No devices for an uncommitted value.

    def note_array(self, variable: Any, value: Any) -> None:
        is_committed = getattr(value, "committed", False)
        self._places[variable] = _devices_of(value.sharding) if is_committed else ()

    def note_equation(self, equation: Any) -> None:
        candidates = [
            *(self._places[atom] for atom in _jaxprs.variables(equation.invars)),
            *(_devices_of(x) for each in _jaxprs.walk([equation]) for x in each.params.values()),
            _devices_of(self.context[0]),
        ]
        devices = next(filter(None, candidates), ())
        self._places.update(dict.fromkeys(equation.outvars, devices))

    def note_alike(self, variable: Any, model: Any) -> None:
        self._places[variable] = self._places[model]

    def is_committed(self, variable: Any) -> bool:
        return bool(self._places[variable])

    def can_make_in(self, variable: Any, sharding: Any) -> bool:
        """Whether a variable's program can write it straight into this sharding."""
        devices = _devices_of(sharding)
        is_simple = isinstance(sharding, NamedSharding) or len(devices) == 1
        return is_simple and bool(devices) and self._places[variable] in ((), devices)

    def run(
        self, program: Any, arguments: Sequence[Any], prepare: Callable[[Any], Any]
    ) -> list[Any]:
        """`prepare` turns each pruned part into what is compiled, before any part runs."""
        results = _jaxprs.body_of(program).outvars
        groups: dict[Devices, list[Any]] = defaultdict(list)
        for result in results:
            groups[self._places[result]].append(result)
        parts = {}
        for place, members in (groups or {(): []}).items():
            used = [self._places[result] == place for result in results]
            parts[place] = members, prepare(_jaxprs.pruned(program, used))

        values: dict[Any, Any] = {}
        for members, part in parts.values():
            shardings = [self.shardings.get(member) for member in members]
            jitted = jax.jit(jaxpr_as_fun(part), out_shardings=shardings)
            values.update(zip(members, jitted(*arguments), strict=True))
        return [values[result] for result in results]


def _devices_of(value: Any) -> Devices:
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
