"""The primitive's uses of JAX's private interfaces."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax._src.interpreters import mlir

from shardinit._warnings import JaxVersionWarning
from shardinit.jax import _frames, _jaxprs

Callback = Callable[..., Any]


def register_partitioners(callbacks: Mapping[str, tuple[Callback, Callback]]) -> bool:
    """Registers with the CPU back end and with every plugin. Warns if that cannot be done."""
    try:
        from jax._src import xla_bridge
        from jaxlib import xla_client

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
        warnings.warn(
            f"this JAX has no usable hook for custom-call partitioners ({error}). shardinit will "
            "fill shard by shard only where a call is given out_sharding; elsewhere each device "
            "builds the whole array first. The values are the same.",
            JaxVersionWarning,
            stacklevel=2,
        )
        return False
    return True


def tiled_sharding(devices: np.ndarray[Any, Any] | None) -> Any:
    """The HloSharding that tiles like `devices`, whose last axis holds replicas."""
    from jaxlib import xla_client

    if devices is None or devices.size == devices.shape[-1]:
        return xla_client.HloSharding.replicate()
    return xla_client.HloSharding.subgroup_with_device_ordering(
        np.ascontiguousarray(devices), [xla_client.OpSharding.Type.REPLICATED]
    )


def pin_sharding(ctx: Any, value: Any, aval: Any) -> Any:
    """Tells XLA the sharding that a value's type has on an explicit mesh."""
    return mlir.lower_with_sharding_in_types(ctx, value, aval)


def is_exporting(ctx: Any) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


_fates: weakref.WeakKeyDictionary[Any, dict[Any, _jaxprs.Fate]] = weakref.WeakKeyDictionary()


def fates_of_results(ctx: Any) -> list[_jaxprs.Fate]:
    """In a lowering rule: what becomes of each result.

    JAX tells a rule nothing of its equation, so this looks in the frame that lowers it. The answer
    may decide a layout or a schedule, but never a value.
    """
    names = _frames.locals_of(mlir.jaxpr_subcomp)
    body, equation = names.get("jaxpr"), names.get("eqn")
    if is_exporting(ctx) or not body or not equation or equation.primitive is not ctx.primitive:
        return [_jaxprs.Fate()] * len(ctx.avals_out)
    if body not in _fates:
        _fates[body] = _jaxprs.fates(body)
    return [_fates[body].get(result, _jaxprs.Fate()) for result in equation.outvars]
