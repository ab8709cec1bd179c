"""Two identities that keep XLA from starting a fill before earlier work is done.

`wait_p` gives back a key once every value that went through `done_p` before it has been computed.
XLA schedules across an optimization barrier, so those values become operands of a custom call,
whose result, a zero, is added to the key.

The values are no operands in the jaxpr. If they were, a caller who drops a result would still pay
for it. So the two primitives meet only while what is left of the program is being lowered.
"""

from dataclasses import dataclass, field

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from shardinit.jax._primitive import _define, _ffi, _hooks, _local_program, _partitioner
from shardinit.jax._primitive._hooks import Value


@dataclass
class _Progress:
    """Of the block that is being lowered."""

    done: list[Value] = field(default_factory=list)
    """What the next key must wait for."""
    zero: Value | None = None
    """It is computed after all that was done before those."""


def _progress(ctx: _hooks.Context) -> _Progress:
    place = _Progress, ir.InsertionPoint.current.block
    progress: _Progress = _hooks.notes_on_module(ctx).setdefault(place, _Progress())
    return progress


def _lower_done(ctx: _hooks.Context, value: Value, *, only_on_cpu: bool) -> list[Value]:
    """`only_on_cpu` follows fills that are so too. Elsewhere a wait would break XLA's fusion."""
    if not only_on_cpu or _hooks.is_for_cpu(ctx):
        _progress(ctx).done.append(value)
    return [value]


def _lower_wait(ctx: _hooks.Context, words: Value) -> list[Value]:
    progress = _progress(ctx)
    if progress.done:
        progress.zero = _zero_after(ctx, progress.done)
        progress.done = []
    if progress.zero is None:
        return [words]
    zeros = stablehlo.broadcast_in_dim(words.type, progress.zero, mlir.dense_int_array([]))
    return [stablehlo.add(words, zeros)]


def _zero_after(ctx: _hooks.Context, values: list[Value]) -> Value | None:
    """None where the call would gather the values, or would be one more for an export to allow."""
    devices = _hooks.devices_of(ctx)
    if _hooks.is_exporting(ctx):
        return None
    if devices.is_one or devices.lanes == 1:
        zero = _local_program.zero_after(values)
    elif _partitioner.is_registered and (_hooks.has_shardy() or not devices.lanes):
        (zero,) = _ffi.call(_ffi.WAIT, [_ffi.tensor_type((), np.float32)], values, "")
    else:
        return None
    return stablehlo.convert(_ffi.tensor_type((), np.uint32), zero)


def _same(value: object, **params: object) -> object:
    return value


done_p = _define.define("shardinit_done", _same, _lower_done, _same, cacheable=False)
wait_p = _define.define("shardinit_wait", _same, _lower_wait, _same, cacheable=False)
batching.defvectorized(done_p)
batching.defvectorized(wait_p)
ad.deflinear2(done_p, lambda cotangent, _, **params: [cotangent])
