"""Compiling many sharded draws, against as many arrays of zeros."""

import time
from typing import Any

import jax
import timing

import shardinit.jax as sj

SHAPE = (1024, 1024)
COUNTS = (560, 5600)


def many_draws(rounds: int = 3) -> timing.Samples:
    """CPU seconds in XLA alone ("compile"), and with tracing and lowering ("total")."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ("x",)), jax.P("x"))
    samples: timing.Samples = {}

    def measure(name: str, init: Any, wrap: Any, count: int) -> None:
        def model(key: jax.Array) -> list[jax.Array]:
            return [init(each, SHAPE) for each in jax.random.split(key, count)]

        jax.clear_caches()
        key, start = jax.random.key(0), time.process_time()
        lowered = jax.jit(wrap(model), out_shardings=sharding).lower(key)
        middle = time.process_time()
        lowered.compile()
        end = time.process_time()
        samples.setdefault(f"{name}/{count}/compile", []).append(end - middle)
        samples.setdefault(f"{name}/{count}/total", []).append(end - start)

    for _ in range(rounds):
        for count in COUNTS:
            measure("jax_zeros", jax.nn.initializers.zeros, lambda fn: fn, count)
            measure("sj_threefry", jax.nn.initializers.lecun_normal(), sj.accelerate, count)
    return samples


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    timing.emit(many_draws())
