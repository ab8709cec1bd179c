"""`accelerate`'s uses of JAX's private interfaces. `_probe.py` tries each before it is used."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jax._src import api, array, config, core, literals, sharding_impls
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax._src.mesh import get_concrete_mesh
from jax.extend.core import Effects, Primitive
from jax.extend.linear_util import WrappedFun
from jax.sharding import Mesh, Sharding

from shardinit.jax import _frames, _jaxprs
from shardinit.jax._jaxprs import Equation, Params

Trace: TypeAlias = core.Trace
Operand: TypeAlias = Any
"""Whatever a primitive takes: an array, a tracer, a number, a reference or a token."""

# The probe does not reach every use of these, so a missing one must fail the import.
_trace_context, _eval_context = core.trace_ctx, core.eval_context


def needs_a_value() -> bool:
    """Whether JAX, in asking a tracer for its value, would raise without one: for a size, say, or
    for a Boolean index. Mostly it asks in passing."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in ("to_concrete_value", "is_concrete"):
        frame = frame.f_back
    is_index = frame.f_globals.get("__name__") == "jax._src.numpy.indexing"
    return is_index or frame.f_code is core.concrete_or_error.__code__


def placement_of_full() -> tuple[Sharding | None, object]:
    """While `jnp.zeros` or its like broadcasts: the sharding that it was given, and the tracer that
    it is to resemble. JAX honours both only outside a trace."""
    if not (names := _frames.locals_of(lax.full, within=12)):
        return None, None
    sharding, caller = names.get("sharding"), _frames.locals_of(lax.full_like, within=13)
    model = caller.get("x") if caller.get("shape") is None else None
    return (sharding if getattr(sharding, "_is_concrete", False) else None), model


def is_unconstrained_jit(params: Params) -> bool:
    """Whether a `jit` equation says nothing of shardings or layouts, and so only calls its body."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return all(isinstance(each, sharding_impls.UnspecifiedValue) for each in shardings) and not any(
        layouts
    )


def is_inlined_jit(params: Params) -> bool:
    """Whether JAX's own tracing would put a `jit`'s body in its place."""
    inline = params["inline"]
    is_early = inline is True or getattr(inline, "name", None) == "JAX_EARLY"
    return is_early and is_unconstrained_jit(params)


def needs_its_own_call(params: Params) -> bool:
    """Whether a `jit` has options that count only where it is the outermost one."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    results = params["jaxpr"].out_avals
    on_device = jax.memory.Space.Device
    return (
        any((*params["donated_invars"], *params["in_layouts"], *params["out_layouts"]))
        or bool(params["compiler_options_kvs"])
        or any(getattr(each, "memory_kind", None) not in (None, "device") for each in shardings)
        or any(getattr(each, "memory_space", on_device) != on_device for each in results)
    )


def closes_over_a_reference(params: Params) -> bool:
    """JAX does not count what a `jit` does to such a reference among its effects."""
    return any(isinstance(each, jax.Ref) for each in params["jaxpr"].consts)


def is_donating_put(params: Params) -> bool:
    return any(each.name == "DONATE_INPUT" for each in params["copy_semantics"])


def is_from_jax_random(equation: Equation) -> bool:
    """Whether this is a call of one of the jitted functions inside `jax.random`."""
    if equation.primitive.name != "jit":
        return False
    source = _jaxprs.body_of(equation.params["jaxpr"]).debug_info.func_src_info
    return "/jax/_src/random" in source.replace("\\", "/")


def scan_constants(params: Params) -> int:
    """How many operands a scan's body closes over. Later JAX releases describe them by a tree."""
    return int(params["num_consts"]) if "num_consts" in params else len(params["ft_in"].unpack()[0])


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def is_eager(trace: Trace) -> bool:
    return isinstance(trace, core.EvalTrace)


def is_literal(value: Operand) -> bool:
    return np.ndim(value) == 0 and not isinstance(value, jax.Array) and core.is_literalable(value)


def with_type(value: np.ndarray, aval: core.ShapedArray) -> np.ndarray:
    """A host array that keeps its dtype whatever `jax_enable_x64` is, and stays weak if it was."""
    return literals.TypedNdArray(value, core.ShapedArray(aval.shape, aval.dtype, aval.weak_type))


def buffer_of(value: Operand) -> object:
    """The array whose deletion deletes this one."""
    is_key = isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype)
    return value._base_array if is_key and not isinstance(value, core.Tracer) else value


def abstract_eval(
    primitive: Primitive, avals: Sequence[core.AbstractValue], params: Params
) -> tuple[list[core.AbstractValue], Effects]:
    """The types of an operation's results, and its effects."""
    if primitive.ref_allocating:
        results, effects = primitive.abstract_eval(*avals, **params)
    else:
        results, effects = partial_eval._cached_abstract_eval(primitive, *avals, **params)
    return list(results) if primitive.multiple_results else [results], effects


class DeviceContext(NamedTuple):
    mesh: Mesh | None
    """That of `jax.set_mesh`."""
    device: object
    """That of `jax.default_device`."""


def device_context() -> DeviceContext:
    mesh = get_concrete_mesh()
    return DeviceContext(None if mesh.empty else mesh, config.default_device.value)


@contextlib.contextmanager
def in_device_context(context: DeviceContext) -> Iterator[None]:
    mesh, device = context
    is_current = mesh == device_context().mesh
    with contextlib.nullcontext() if is_current else jax.set_mesh(mesh), jax.default_device(device):
        yield


# An eager call makes three changes to JAX. They keep no state and are never undone, and they act as
# JAX does on every thread that is not in such a call.
_MESH_FUNCTIONS = (sharding_impls.set_mesh.__init__.__code__, sharding_impls.get_mesh.__code__)
_is_untraced = core.trace_state_clean
_delete = array.ArrayImpl.delete
_device_get = api._device_get


def _is_untraced_or_eager() -> bool:
    """`jax.set_mesh` and `get_mesh` refuse any trace, but an eager call may use them."""
    trace = _trace_context.trace
    if isinstance(trace, Interceptor) and trace.is_eager:
        return sys._getframe(1).f_code in _MESH_FUNCTIONS
    return _is_untraced()


def _delete_when_read(self: Operand) -> None:
    """An operation that is still waiting may need the array."""
    trace = _trace_context.trace
    while isinstance(trace, Interceptor):
        trace.release(self)
        trace = trace.parent_trace
    _delete(self)


def _device_get_when_made(value: Operand) -> Operand:
    """`jax.device_get` would give a tracer back as it is."""
    is_waiting = isinstance(value, Placeholder) and value.interceptor.is_eager
    return _device_get(value.array if is_waiting else value)


class _Level:
    """Stands for an interceptor where JAX keeps a weak reference to a trace.

    Flax and Haiku compare these, and refuse to change an object from another level of tracing. An
    interceptor transforms nothing, so to them it is its parent. `jit`'s cache compares them too,
    and must see a difference, or it would run a sampler unseen.
    """

    def __init__(self, outer: object) -> None:
        self.outer = getattr(outer, "outer", outer)

    def __eq__(self, other: object) -> bool:
        if sys._getframe(1).f_code is core.OpaqueTraceState.__eq__.__code__:
            return bool(self.outer == getattr(other, "outer", other))
        return self is other

    def __hash__(self) -> int:
        return id(self)


class Interceptor(core.Trace):
    """Is handed every operation while it is the current trace."""

    def __init__(self, parent: Trace) -> None:
        super().__init__()
        self.parent_trace = parent
        self.requires_low = parent.requires_low
        self._weakref = _Level(parent._weakref)  # type: ignore[assignment]
        self.is_eager = is_eager(parent)
        if self.is_eager:
            core.trace_state_clean = _is_untraced_or_eager
            array.ArrayImpl.delete = _delete_when_read  # type: ignore[method-assign]
            api._device_get = _device_get_when_made
        self.is_staged = isinstance(parent, partial_eval.DynamicJaxprTrace | Interceptor)

    def intercept(self, primitive: Primitive, operands: Sequence[Operand], params: Params) -> Any:
        raise NotImplementedError

    def release(self, array: Operand) -> None:
        """Runs what reads this array, which is about to be deleted or donated."""
        raise NotImplementedError

    def process_primitive(
        self, primitive: Primitive, operands: Sequence[Operand], params: Params, /
    ) -> Any:
        if config.eager_constant_folding.value and not any(
            isinstance(operand, core.Tracer) for operand in operands
        ):
            with _eval_context():
                return primitive.bind(*operands, **params)
        return self.intercept(primitive, operands, params)

    def cur_qdd(self, value: Operand) -> Any:
        """The changing part of a mutable value's type."""
        return self.parent_trace.cur_qdd(value)  # type: ignore[attr-defined]

    def stage_value(self, value: Operand) -> Operand:
        if isinstance(value, jax.Array):
            return value
        return self.process_primitive(jax.lax.copy_p, [value], {})

    def process_call(
        self, primitive: Primitive, fun: WrappedFun, operands: Sequence[Operand], params: Params, /
    ) -> Any:
        return self._in_a_jit(primitive, operands, subfuns=(fun,), **params)

    def process_custom_jvp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        jvp: WrappedFun,
        operands: Sequence[Operand],
        /,
        **params: object,
    ) -> Any:
        if self.is_eager:
            with core.set_current_trace(self):
                return fun.call_wrapped(*operands)
        return self._in_a_jit(primitive, operands, subfuns=(fun, jvp), **params)

    def process_custom_vjp_call(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        forward: WrappedFun,
        backward: WrappedFun,
        operands: Sequence[Operand],
        /,
        **params: object,
    ) -> Any:
        if self.is_eager:
            with core.set_current_trace(self):
                return fun.call_wrapped(*operands)
        return self._in_a_jit(primitive, operands, subfuns=(fun, forward, backward), **params)

    def process_shard_map(
        self,
        primitive: Primitive,
        fun: WrappedFun,
        operands: Sequence[Operand],
        /,
        **params: object,
    ) -> Any:
        return self._in_a_jit(primitive, operands, subfuns=(fun,), **params)

    def _in_a_jit(
        self, primitive: Primitive, operands: Sequence[Operand], /, **params: object
    ) -> Any:
        """JAX traces the Python functions among `params`, and hands back one `jit` operation."""
        structures = []

        def call(*operands: Operand) -> list[Operand]:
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
    def interceptor(self) -> Interceptor:
        return cast(Interceptor, self._trace)

    @property
    def array(self) -> Operand:
        raise NotImplementedError
