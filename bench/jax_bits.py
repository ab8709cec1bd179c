"""Draws of which `accelerate` replaces only the bits, against stock JAX. Both are jitted.

python bench/jax_bits.py
"""

import functools
from collections.abc import Callable

import jax
import timing

import shardinit.jax as sj

SHAPE = (4096, 4096)

DRAWS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "bits": lambda key: jax.random.bits(key, SHAPE),
    "bernoulli": lambda key: jax.random.bernoulli(key, 0.3, SHAPE),
    "randint": lambda key: jax.random.randint(key, SHAPE, -127, 128),
    "randint_int8": lambda key: jax.random.randint(key, SHAPE, -127, 128, "int8"),
}


def run(program: jax.stages.Compiled, key: jax.Array) -> None:
    program(key).block_until_ready()


def compare(rounds: int = 9) -> timing.Samples:
    """Seconds a call into fresh memory, and the bytes of XLA's temporaries for each element."""
    key, cases = jax.random.key(0), {}
    temporaries: timing.Samples = {}
    for name, draw in DRAWS.items():
        for library, function in {"jax": draw, "sj": sj.accelerate(draw, strict=True)}.items():
            program = jax.jit(function).lower(key).compile()
            cases[f"{library}/{name}"] = functools.partial(run, program, key)
            memory = program.memory_analysis()
            assert memory is not None
            per_element = memory.temp_size_in_bytes / (SHAPE[0] * SHAPE[1])
            temporaries[f"{library}/{name}/temporaries"] = [per_element]
    return timing.interleave(cases, rounds) | temporaries


if __name__ == "__main__":
    timing.emit(compare())
