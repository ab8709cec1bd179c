"""The primitive's uses of JAX's private interfaces.

None of them decides a value. Where one has moved, a warning says what is lost, and draws go on.
"""

import functools
import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.extend.mlir import ir
from jax.interpreters import mlir
from numpy.typing import NDArray

from shardinit._warnings import JaxVersionWarning, warn
from shardinit.jax import _frames, _jaxprs

if TYPE_CHECKING:
    from jaxlib import xla_client

    Context: TypeAlias = mlir.LoweringRuleContext
    Value: TypeAlias = ir.Value[Any]
    HloShape: TypeAlias = xla_client.Shape
    HloSharding: TypeAlias = xla_client.HloSharding
else:  # An annotation must not fail where a name has moved.
    Context = Value = HloShape = HloSharding = object

Callback = Callable[..., object]


def _warn_of_move(hook: str, loss: str) -> None:
    warn(
        JaxVersionWarning,
        f"JAX {jax.__version__} has no usable {hook}, so {loss}. The values are the same. "
        "To cure it, use a newer shardinit or an older JAX.",
    )


def register_partitioners(callbacks: Mapping[str, tuple[Callback, Callback]]) -> bool:
    """Registers with the CPU back end and with every plugin. Warns if that cannot be done."""
    try:
        from jax._src import xla_bridge
        from jaxlib import xla_client

        tiled_sharding(np.arange(4).reshape(2, 2))  # A callback has no way to fail gently.
        for call_name, (partition, infer) in callbacks.items():
            register = functools.partial(
                xla_client.register_custom_call_partitioner,
                name=call_name,
                prop_user_sharding=lambda user_sharding, shape, config: user_sharding,
                partition=partition,
                infer_sharding_from_operands=infer,
            )
            register()
            # A GPU plugin has its own copy of XLA, and of XLA's registry.
            xla_bridge.register_plugin_callbacks(register)
    except (ImportError, AttributeError, TypeError) as error:
        _warn_of_move(
            f"hook for custom-call partitioners ({error})",
            "shardinit fills shard by shard only where a call is given out_sharding; elsewhere "
            "each device builds the whole array first",
        )
        return False
    return True


def refusal_of_handler(handler: object) -> str:
    """Registers an FFI handler under a spare name, at once, and gives XLA's error if it has one."""
    try:
        from jaxlib._jax import register_custom_call_target

        register_custom_call_target("shardinit_trial", handler, "cpu", 1)
    except (ImportError, TypeError):
        _warn_of_move("register_custom_call_target", "it is not asked whether it takes our FFI")
    except RuntimeError as error:
        return str(error)
    return ""


def tiled_sharding(devices: NDArray[np.int64] | None) -> HloSharding:
    """The sharding that tiles like `devices`, whose last axis holds replicas."""
    from jaxlib import xla_client

    if devices is None or devices.size == devices.shape[-1]:
        return xla_client.HloSharding.replicate()
    return xla_client.HloSharding.subgroup_with_device_ordering(
        np.ascontiguousarray(devices), [xla_client.OpSharding.Type.REPLICATED]
    )


def pin_sharding(ctx: Context, value: Value, aval: ShapedArray) -> Value:
    """Tells XLA the sharding that a value's type has on an explicit mesh."""
    try:
        from jax._src.interpreters.mlir import lower_with_sharding_in_types
    except ImportError:
        _warn_of_move(
            "lower_with_sharding_in_types",
            "a draw on an explicit mesh may be made in another sharding than its type has",
        )
        return value
    pinned: Value = lower_with_sharding_in_types(ctx, value, aval)
    return pinned


def is_exporting(ctx: Context) -> bool:
    try:
        return ctx.module_context.lowering_parameters.for_export
    except AttributeError:
        _warn_of_move("LoweringParameters.for_export", "jax.export may refuse a draw")
        return False


def is_for_cpu(ctx: Context) -> bool:
    try:
        return tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",)
    except AttributeError:
        _warn_of_move("ModuleContext.platforms", "accelerate leaves random bits with JAX")
        return False


class Devices(NamedTuple):
    """The devices that a program is lowered for."""

    is_one: bool = False
    lanes: int = 0
    """In a shard_map, among how many devices XLA still partitions. 0 outside one."""


def devices_of(ctx: Context) -> Devices:
    try:
        context: Any = ctx.module_context.axis_context
        if not hasattr(context, "mesh"):
            return Devices(is_one=context.num_devices == 1)
        if not context.manual_axes:
            return Devices()
        sizes = context.mesh.shape.items()
        return Devices(lanes=math.prod(n for axis, n in sizes if axis not in context.manual_axes))
    except AttributeError:
        _warn_of_move("axis_context", "a draw may fail to compile on one device or in a shard_map")
        return Devices()


def has_shardy() -> bool:
    """The setting goes when the older partitioner does."""
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def notes_on_module(ctx: Context) -> dict[Hashable, Any]:
    """A dictionary that lowering rules share for as long as one module is being lowered."""
    try:
        return ctx.module_context.cached_primitive_lowerings
    except AttributeError:
        _warn_of_move(
            "cached_primitive_lowerings",
            "the draws that need temporary buffers may hold them all at once",
        )
        return {}


def _orders_of_results(count: int) -> list[_jaxprs.Order | None]:
    """The layouts that `out_shardings` gives the last results of the function being lowered."""
    function = ir.InsertionPoint.current.block.owner
    orders: list[_jaxprs.Order | None] = [None] * count
    if "res_attrs" not in function.attributes:
        return orders
    for attributes in ir.ArrayAttr(function.attributes["res_attrs"]):
        minor_to_major = re.search(r'mhlo\.layout_mode = "{([\d,]+)', str(attributes))
        orders.append(minor_to_major and tuple(map(int, minor_to_major[1].split(",")))[::-1])
    return orders[-count:]


def fates_of_results(ctx: Context) -> list[_jaxprs.Fate]:
    """In a lowering rule: what becomes of each result.

    JAX tells a rule nothing of its equation, so this looks in the frame that lowers it. The answer
    may decide a layout or a schedule, but never a value.
    """
    unknown = [_jaxprs.Fate()] * len(ctx.avals_out)
    if is_exporting(ctx):
        return unknown
    lowerer = getattr(mlir, "jaxpr_subcomp", None)
    names = _frames.locals_of(lowerer) if lowerer else {}
    body, equation = names.get("jaxpr"), names.get("eqn")
    if not isinstance(body, Jaxpr) or not isinstance(equation, _jaxprs.Equation):
        _warn_of_move(
            "jaxpr_subcomp, with the variables jaxpr and eqn",
            "a transposed draw needs a temporary buffer, and many draws compile more slowly",
        )
        return unknown
    if equation.primitive is not ctx.primitive:
        return unknown
    notes, place = notes_on_module(ctx), (body, ir.InsertionPoint.current.block)
    if place not in notes:
        notes[place] = _jaxprs.fates(body, _orders_of_results(len(body.outvars)))
    return [notes[place].get(result, _jaxprs.Fate()) for result in equation.outvars]
