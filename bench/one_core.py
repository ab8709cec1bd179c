"""shardinit, NumPy, randompack, PyTorch and JAX on one core, at 2^24 elements.

run.py pins this process to that core, so that the frameworks size their thread pools for it.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import randompack
import timing
import torch
from works import DISTRIBUTIONS, sampler

import shardinit as si
import shardinit.jax as sj

COUNT = 2**24


def into_touched_memory(
    sample: Callable[..., Any], key: Any, held: list[Any]
) -> Callable[[], None]:
    """JAX at its best: each call writes into the buffer that the last one made."""
    jitted = jax.jit(lambda _, key: sample(key), donate_argnums=0, keep_unused=True)

    def call() -> None:
        held[0] = jitted(held[0], key).block_until_ready()

    return call


def large() -> timing.Samples:
    out = np.ones(COUNT, "float32")
    tensor, generator = torch.from_numpy(out), np.random.default_rng(0)
    cases: dict[str, Callable[[], object]] = {
        "numpy/uniform": lambda: generator.random(dtype="float32", out=out),
        "numpy/normal": lambda: generator.standard_normal(dtype="float32", out=out),
        "torch/uniform": tensor.uniform_,
        "torch/normal": tensor.normal_,
        "torch/truncated": lambda: torch.nn.init.trunc_normal_(tensor),
    }
    if importlib.util.find_spec("torch.func._random"):
        from torch.func import _random as stateless

        cases["torch_philox/uniform"] = functools.partial(
            stateless.uniform_, stateless.key(0), tensor
        )
        cases["torch_philox/normal"] = functools.partial(
            stateless.normal_, stateless.key(0), tensor
        )
    for engine in ("sfc64simd", "x256++simd"):
        packed = randompack.Rng(engine)
        cases[f"randompack_{engine}/uniform"] = functools.partial(packed.unif, out=out)
        cases[f"randompack_{engine}/normal"] = functools.partial(packed.normal, out=out)
    held = [jax.numpy.ones(COUNT)]
    for work, dist in DISTRIBUTIONS.items():
        cases[f"si_philox/{work}"] = functools.partial(si.fill, out, 0, dist)
        for algorithm in ("philox", "threefry"):
            sample = sampler(sj, work, COUNT, algorithm=algorithm)
            cases[f"sj_{algorithm}/{work}"] = into_touched_memory(sample, jax.random.key(0), held)
        for impl in ("threefry2x32", "philox4x32", "rbg"):
            key = jax.random.key(0, impl=impl)
            cases[f"jax_{impl}/{work}"] = into_touched_memory(
                sampler(jax.random, work, COUNT), key, held
            )
    return timing.rates(cases, COUNT, rounds=3)


if __name__ == "__main__":
    timing.emit(large())
