"""`accelerate`'s uses of JAX's private interfaces."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, core, literals, sharding_impls
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax._src.mesh import get_concrete_mesh

from shardinit.jax import _frames


def needs_a_value() -> bool:
    """Whether JAX, in asking a tracer for its value, would raise without one: for a size, say, or
    for a Boolean index. Mostly it asks in passing."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in ("to_concrete_value", "is_concrete"):
        frame = frame.f_back
    is_index = frame.f_globals.get("__name__") == "jax._src.numpy.indexing"
    return is_index or frame.f_code is core.concrete_or_error.__code__


def placement_of_full() -> tuple[Any, Any]:
    """While `jnp.zeros` or its like broadcasts: the sharding that it was given, and the tracer that
    it is to resemble. JAX honours both only outside a trace."""
    if not (names := _frames.locals_of(lax.full, within=12)):
        return None, None
    sharding, caller = names.get("sharding"), _frames.locals_of(lax.full_like, within=13)
    model = caller.get("x") if caller.get("shape") is None else None
    return (sharding if getattr(sharding, "_is_concrete", False) else None), model


def is_unconstrained_jit(params: Mapping[str, Any]) -> bool:
    """Whether a `jit` equation says nothing of shardings or layouts, and so only calls its body."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return all(isinstance(each, sharding_impls.UnspecifiedValue) for each in shardings) and not any(
        layouts
    )


def is_inlined_jit(params: Mapping[str, Any]) -> bool:
    """Whether JAX's own tracing would put a `jit`'s body in its place."""
    inline = params["inline"]
    is_early = inline is True or getattr(inline, "name", None) == "JAX_EARLY"
    return is_early and is_unconstrained_jit(params)


def is_literal(value: Any) -> bool:
    return np.ndim(value) == 0 and not isinstance(value, jax.Array) and core.is_literalable(value)


def snapshot(value: Any) -> Any:
    """A host operand as it is now, with its JAX type. Its owner may yet write to it."""
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return value
    return literals.TypedNdArray(np.array(value), jax.typeof(value))


def abstract_eval(primitive: Any, avals: Sequence[Any], params: Any) -> tuple[list[Any], Any]:
    """The types of an operation's results, and its effects."""
    if primitive.ref_allocating:
        results, effects = primitive.abstract_eval(*avals, **params)
    else:
        results, effects = partial_eval._cached_abstract_eval(primitive, *avals, **params)
    return list(results) if primitive.multiple_results else [results], effects


def device_context() -> tuple[Any, Any]:
    """The mesh of `jax.set_mesh`, or None, and the device of `jax.default_device`."""
    mesh = get_concrete_mesh()
    return (None if mesh.empty else mesh), config.default_device.value


@contextlib.contextmanager
def in_device_context(context: tuple[Any, Any]) -> Iterator[None]:
    mesh, device = context
    is_current = mesh == device_context()[0]
    with contextlib.nullcontext() if is_current else jax.set_mesh(mesh), jax.default_device(device):
        yield


_MESH_FUNCTIONS = (sharding_impls.set_mesh.__init__.__code__, sharding_impls.get_mesh.__code__)
_is_untraced = core.trace_state_clean


def _is_untraced_or_eager() -> bool:
    """`jax.set_mesh` and `get_mesh` refuse to run under any trace, but an eager call may use them.

    This is the one change to JAX. It keeps no state and is never undone, and it answers as JAX does
    on every thread that is not in an eager call of `accelerate`.
    """
    trace = core.trace_ctx.trace
    if isinstance(trace, Interceptor) and trace.is_eager:
        return sys._getframe(1).f_code in _MESH_FUNCTIONS
    return _is_untraced()


class _Level:
    """Stands for an interceptor where JAX keeps a weak reference to a trace.

    Flax and Haiku compare these, and refuse to change an object from another level of tracing. An
    interceptor transforms nothing, so to them it is its parent. `jit`'s cache compares them too,
    and must see a difference, or it would run a sampler unseen.
    """

    def __init__(self, outer: Any) -> None:
        self.outer = getattr(outer, "outer", outer)

    def __eq__(self, other: object) -> bool:
        if sys._getframe(1).f_code is core.OpaqueTraceState.__eq__.__code__:
            return bool(self.outer == getattr(other, "outer", other))
        return self is other

    def __hash__(self) -> int:
        return id(self)


class Interceptor(core.Trace):
    """Is handed every operation while it is the current trace. A subclass defines `intercept`."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self.parent_trace = parent
        self.requires_low = parent.requires_low
        self._weakref = _Level(parent._weakref)  # type: ignore[assignment]
        self.is_eager = isinstance(parent, core.EvalTrace)
        if self.is_eager:
            core.trace_state_clean = _is_untraced_or_eager
        self.is_staged = isinstance(parent, partial_eval.DynamicJaxprTrace | Interceptor)

    def intercept(self, primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        if config.eager_constant_folding.value and not any(
            isinstance(operand, core.Tracer) for operand in operands
        ):
            with core.eval_context():
                return primitive.bind(*operands, **params)
        return self.intercept(primitive, operands, params)

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return value
        return self.process_primitive(jax.lax.copy_p, [value], {})

    def process_call(self, primitive: Any, fun: Any, operands: Any, params: Any, /) -> Any:
        return self._in_a_jit(primitive, operands, subfuns=(fun,), **params)

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, operands: Any, /, **params: Any
    ) -> Any:
        if self.is_eager:
            with core.set_current_trace(self):
                return fun.call_wrapped(*operands)
        return self._in_a_jit(primitive, operands, subfuns=(fun, jvp), **params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, forward: Any, backward: Any, operands: Any, /, **params: Any
    ) -> Any:
        if self.is_eager:
            with core.set_current_trace(self):
                return fun.call_wrapped(*operands)
        return self._in_a_jit(primitive, operands, subfuns=(fun, forward, backward), **params)

    def process_shard_map(self, primitive: Any, fun: Any, operands: Any, /, **params: Any) -> Any:
        return self._in_a_jit(primitive, operands, subfuns=(fun,), **params)

    def _in_a_jit(self, primitive: Any, operands: Sequence[Any], /, **params: Any) -> Any:
        """JAX traces the Python functions among `params`, and hands back one `jit` operation."""
        structures = []

        def call(*operands: Any) -> list[Any]:
            results = primitive.bind(*operands, **params)
            is_flat = isinstance(results, list | tuple)
            structures.append(None if is_flat else results.map(lambda _: None))
            return list(results)

        with core.set_current_trace(self), jax.disable_jit(False):
            results = jax.jit(call)(*operands)
        return results if structures[0] is None else structures[0].update(results)


class Placeholder(core.Tracer):  # type: ignore[type-arg]
    """An interceptor's stand-in for an array."""

    __slots__ = ()

    @property
    def interceptor(self) -> Any:
        return self._trace
