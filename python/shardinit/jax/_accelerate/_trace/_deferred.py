"""The placeholder for an array that a recorder has not made yet."""

import operator
import threading
from collections.abc import Callable
from typing import Any, Protocol, cast

import numpy as np
from jax.extend.core import Var

from shardinit.jax._accelerate import _hooks
from shardinit.jax._accelerate._trace._placement import Placement


class Owner(Protocol):
    """What a placeholder needs of its recorder."""

    is_eager: bool
    placement: Placement
    thread: int | None

    def value_of(self, placeholder: "Deferred") -> _hooks.Operand: ...
    def release(self, array: _hooks.Operand) -> None: ...


def _through(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls `function` on the array."""
    return lambda self, *args, **kwargs: function(self.array, *args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    return _through(lambda array, *args, **kwargs: getattr(array, name)(*args, **kwargs))


class Deferred(_hooks.Placeholder):
    """To JAX's operations it is a tracer. Whoever needs the values gets them, at that moment.

    Under a transformation the array is that transformation's tracer, and raises JAX's own errors.
    """

    __slots__ = ("model", "variable")

    def __init__(self, recorder: _hooks.Interceptor, variable: Var) -> None:
        super().__init__(recorder, variable.aval)
        self.variable = variable
        self.model: Deferred | None = None
        """After `zeros_like` and its kin, the array whose sharding this one takes."""

    @property
    def recorder(self) -> Owner:
        return cast(Owner, self.interceptor)

    @property
    def array(self) -> _hooks.Operand:
        return self.recorder.value_of(self)

    @property
    def sharding(self) -> Any:
        """NNX looks this up, and can do without it, whenever it draws a key. JAX's own tracers
        search the whole trace to word their error, which makes a model's tracing quadratic."""
        recorder = self.recorder
        if known := recorder.placement.shardings.get(self.variable):
            return known
        if not recorder.is_eager or self.ndim == 0:
            raise AttributeError("sharding")
        return self.array.sharding

    def __getattr__(self, name: str) -> Any:
        if name == "sharding":
            raise AttributeError("this value has no sharding yet: use jax.typeof(x).sharding")
        return super().__getattr__(name)

    def delete(self) -> None:
        array = self.array
        self.recorder.release(array)
        array.delete()

    def full_lower(self) -> _hooks.Operand:
        """Another thread, or a later call, operates on the array."""
        return self if self.recorder.thread == threading.get_ident() else self.array

    def to_concrete_value(self) -> _hooks.Operand:
        return self.array if self.recorder.is_eager and _hooks.needs_a_value() else None

    def __repr__(self) -> str:
        return repr(self.array) if self.recorder.is_eager else f"Deferred({self.aval})"

    def __str__(self) -> str:
        return str(self.array) if self.recorder.is_eager else repr(self)

    def __format__(self, spec: str) -> str:
        return format(self.array if self.recorder.is_eager else repr(self), spec)

    __array__ = _through(np.asarray)
    __bool__, __int__, __index__ = map(_through, (bool, int, operator.index))
    __float__, __complex__ = map(_through, (float, complex))


for _name in (
    *("item", "tolist", "tobytes", "__dlpack__", "__dlpack_device__", "__reduce__", "devices"),
    *("block_until_ready", "copy_to_host_async", "is_deleted", "addressable_data"),
    *("unsafe_buffer_pointer", "on_device_size_in_bytes"),
):
    setattr(Deferred, _name, _method(_name))
for _name in (
    *("device", "committed", "format", "addressable_shards", "global_shards"),
    *("is_fully_addressable", "is_fully_replicated"),
):
    setattr(Deferred, _name, property(_through(operator.attrgetter(_name))))
