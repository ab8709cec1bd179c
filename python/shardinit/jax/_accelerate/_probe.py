"""Tries each of `accelerate`'s private hooks once, before a user's function depends on it.

A hook that has moved need not raise: a renamed variable in one of JAX's frames would only lose an
array's placement. So each is tried for its effect. Nothing is compiled.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state, set_current_trace, take_current_trace
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shardinit.jax._accelerate import _hooks, _run
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._trace._recorder import Recorder
from shardinit.jax._accelerate._trace._runner import Runner


class MovedHookError(Exception):
    """A hook is there, but no longer does what it did."""


def _expect(holds: object, effect: str) -> None:
    if not holds:
        raise MovedHookError(f"shardinit can no longer {effect}")


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    """A user's aids to debugging are no fault of JAX's."""
    with (
        jax.threefry_partitionable(True),
        jax.disable_jit(False),
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
        jax.transfer_guard("allow"),
    ):
        yield


def is_eager() -> bool:
    with take_current_trace() as trace:
        return _hooks.is_eager(trace)


def check_tracing() -> set[str]:
    """Raises if a function cannot be recorded. Gives the operations that are not recognized."""

    @jax.custom_vjp
    def unchanged(x: jax.Array) -> jax.Array:
        return x

    unchanged.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))

    def function() -> object:
        with take_current_trace() as recorder, set_current_trace(recorder.parent_trace):
            outer_level = get_opaque_trace_state()
        _expect(get_opaque_trace_state() == outer_level, "pass for its caller's level of tracing")
        root = jax.random.key(0, impl="threefry2x32")
        keys, bound = jax.random.split(jax.random.fold_in(root, 1)), jnp.sqrt(np.ones((), "f4"))
        uniform = jax.lax.map(lambda key: jax.random.uniform(key, (2,), "float32", 0, bound), keys)
        with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",))):
            jax.shard_map(lambda: jnp.zeros(()), in_specs=(), out_specs=PartitionSpec())()
        return (
            unchanged(jax.nn.relu(uniform)),
            jax.random.normal(root, (2,), "float32"),
            jax.random.truncated_normal(root, -2, 2, (2,), "float32"),
        )

    with _default_settings():
        is_eager()
        report = _run.report(function, (), {}, Options())
    expected = {"fold_in", "split", "uniform", "normal", "truncated_normal"}
    return expected - {call.operation for call in report.replaced if not call.only_bits}


def check_eager_calls() -> None:
    """Raises if an eager call would fail, or would put an array elsewhere than JAX does."""
    mesh = Mesh(jax.local_devices()[:1], ("x",))
    sharding = NamedSharding(mesh, PartitionSpec())
    with _default_settings():
        _check_donation(sharding)
        with take_current_trace() as parent:
            recorder = Recorder(parent, (), Runner(Options(), refuses=False))
        given = jax.device_put([np.int32(2), np.array([True, False]), np.ones(2, "f4")], sharding)
        size, mask, array = map(recorder.placeholder_for, given)
        with set_current_trace(recorder):
            _check_looks(size, mask, array)
            _check_placement(recorder, array, sharding)
            with jax.set_mesh(mesh):
                _expect(_hooks.device_context().mesh == jax.sharding.get_mesh(), "see set_mesh")


def _check_donation(sharding: NamedSharding) -> None:
    def donate(x: jax.Array) -> object:
        return jax.device_put(jax.jit(jnp.negative, donate_argnums=0)(x), sharding, donate=True)

    call, put = jax.make_jaxpr(donate)(np.ones(2, "f4")).eqns
    _expect(_hooks.needs_its_own_call(call.params), "see the donations of a jit")
    _expect(_hooks.is_donating_put(put.params), "see the donations of device_put")
    words = jax.device_put(np.zeros(2, np.uint32), sharding)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    _expect(_hooks.buffer_of(key) is words, "see the deletion of a key")


def _check_looks(size: jax.Array, mask: jax.Array, array: jax.Array) -> None:
    """JAX raises if it is not given these values."""
    jnp.arange(size)
    array[mask]


def _check_placement(recorder: Recorder, array: jax.Array, sharding: NamedSharding) -> None:
    known = recorder.placement.shardings
    zeros, like = jnp.zeros(2, device=sharding), jnp.zeros_like(array)
    _expect(recorder.owns(zeros) and zeros.variable in known, "see the device of jnp.zeros")
    _expect(recorder.owns(like) and like.model is array, "see the model of jnp.zeros_like")
    put = jax.device_put(jnp.ones(2), sharding)
    _expect(recorder.owns(put) and put.variable in known, "see device_put")
