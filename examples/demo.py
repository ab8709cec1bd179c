"""Initializes one sharded Flax Dense layer on 8 CPU devices, beside stock JAX."""

import hashlib
import time
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import shardinit as si
import shardinit.jax as sj

SMALL = (4096, 16384)
FULL = (32768, 262144)
INITIALIZERS = {
    "stock JAX": jax.nn.initializers.lecun_normal(),
    "shardinit": sj.initializers.lecun_normal(),
}


def compile_init(name: str, shape: tuple[int, int], mesh_shape: tuple[int, int]) -> Any:
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), mesh_shape), ("rows", "columns"))
    layer = nn.Dense(shape[1], use_bias=False, kernel_init=INITIALIZERS[name])

    def init() -> Any:
        return layer.init(jax.random.key(0), jax.numpy.zeros((1, shape[0])))["params"]["kernel"]

    sharding = jax.NamedSharding(mesh, jax.P("rows", "columns"))
    return jax.jit(init, out_shardings=sharding).lower().compile()


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def memory(compiled: Any) -> str:
    usage = compiled.memory_analysis()
    return f"shard {size(usage.output_size_in_bytes)}, temporaries {size(usage.temp_size_in_bytes)}"


def seconds(compiled: Any) -> float:
    start = time.perf_counter()
    compiled().block_until_ready()
    return time.perf_counter() - start


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    machine = si.info()
    print(f"shardinit {machine['version']} on the {machine['instruction_set']} kernels")
    print(f"Dense {SMALL[0]} x {SMALL[1]} on 8 devices (best of 3 runs; memory for each device)")
    for name in INITIALIZERS:
        compiled = compile_init(name, SMALL, (1, 8))
        print(f"  {name}: {min(seconds(compiled) for _ in range(3)):6.3f} s, {memory(compiled)}")

    print("The same weights on other meshes")
    digests = set()
    for mesh_shape in ((1, 8), (8, 1), (2, 4)):
        digest = hashlib.sha256(
            np.asarray(compile_init("shardinit", SMALL, mesh_shape)())
        ).hexdigest()
        digests.add(digest)
        print(f"  {mesh_shape[0]} x {mesh_shape[1]}: SHA-256 {digest[:16]}")
    assert len(digests) == 1

    print(f"Dense {FULL[0]} x {FULL[1]}, compiled and not run")
    for name in INITIALIZERS:
        print(f"  {name}: {memory(compile_init(name, FULL, (1, 8)))}")


if __name__ == "__main__":
    main()
