"""Eager calls under `accelerate`, against stock JAX. Each figure is from a new process.

python bench/jax_eager.py

Compiling is included, on both sides.
"""

import resource
import subprocess
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import timing

import shardinit.jax as sj


def quantized(key: jax.Array) -> object:
    def layer(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        scale = jnp.abs(weight).max(0) / 127
        return jnp.round(weight / scale).astype("int8"), scale

    return [layer(jax.random.normal(each, (2048, 2048))) for each in jax.random.split(key, 48)]


def float8(key: jax.Array) -> object:
    keys = jax.random.split(key, 48)
    return [jax.random.normal(each, (2048, 2048)).astype("float8_e4m3fn") for each in keys]


def noise(key: jax.Array) -> object:
    perturb = jax.jit(lambda w, key: w + 0.01 * jax.random.normal(key, w.shape), donate_argnums=0)
    weights = [jnp.ones((1024, 1024)) for _ in range(48)]
    return list(map(perturb, weights, jax.random.split(key, 48)))


def looks(key: jax.Array) -> object:
    weights = []
    for i in range(100):
        weights.append(jax.random.normal(jax.random.fold_in(key, i), (64, 64)))
        assert jnp.isfinite(weights[-1]).all()
    return weights


MODELS = {each.__name__: each for each in (quantized, float8, noise, looks)}


def measure(build: Callable[[jax.Array], object]) -> tuple[float, float]:
    """CPU seconds, and the growth of the peak resident memory in MiB."""

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    key = jax.random.key(0)
    before, start = peak(), time.process_time()
    jax.block_until_ready(build(key))
    return time.process_time() - start, peak() - before


def compare(models: list[str], rounds: int = 3) -> timing.Samples:
    samples: timing.Samples = {}
    for model in models * rounds:
        for name in ("jax", "sj"):
            figures = subprocess.check_output([sys.executable, __file__, model, name]).split()
            for unit, figure in zip(("seconds", "MiB"), figures, strict=True):
                samples.setdefault(f"{name}/{model}/{unit}", []).append(float(figure))
    return samples


if __name__ == "__main__":
    if len(sys.argv) == 1:
        timing.emit(compare(list(MODELS)))
    else:
        model, name = MODELS[sys.argv[1]], sys.argv[2]
        print(*measure(sj.accelerate(model) if name == "sj" else model))
