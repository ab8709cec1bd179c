"""Compiles the full-size layer for eight H100s that are not there. Needs JAX's CUDA plugin.

XLA records calls in command buffers, which are CUDA graphs, only for a driver that it knows.
"""

import re
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import shardinit.jax as sj
from meshes import assert_in_place

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  driver_version: "13.0.0"  runtime_version: "13.0.0"  dnn_version: "9.12.0"
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 85899345920
}
"""

devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x8").devices
mesh = jax.sharding.Mesh(np.reshape(devices, (4, 2)), ("x", "y"))
key = jax.ShapeDtypeStruct((2,), "uint32", sharding=jax.NamedSharding(mesh, jax.P()))
for init in (sj.initializers.lecun_normal(), sj.accelerate(jax.nn.initializers.lecun_normal())):
    folded = sj.accelerate(lambda key, init=init: init(jax.random.fold_in(key, 1), (32768, 262144)))
    for spec in (jax.P(("x", "y")), jax.P(None, ("x", "y")), jax.P("x", "y")):
        assert_in_place(jax.jit(folded, out_shardings=jax.NamedSharding(mesh, spec)), key)


def layers(key):
    first, second = (jax.random.normal(each, (4096, 4096)) for each in jax.random.split(key))
    return jax.numpy.concatenate([first.T, second]).astype("bfloat16"), jax.random.uniform(
        key, (4096, 8)
    )


assert_in_place(
    jax.jit(sj.accelerate(layers), out_shardings=jax.NamedSharding(mesh, jax.P("x", "y"))), key
)


def masks(key):
    """XLA fuses JAX's bits with the sum. A fill, or a wait between draws, would need buffers."""
    return sum(jax.random.bernoulli(own, 0.3, (4096, 4096)) for own in jax.random.split(key, 3))


rows = jax.NamedSharding(mesh, jax.P("x"))
fused = jax.jit(sj.accelerate(masks, strict=True), out_shardings=rows).lower(key).compile()
assert fused.memory_analysis().temp_size_in_bytes < 64 * 1024

with tempfile.TemporaryDirectory() as folder:
    options = {"xla_dump_to": folder, "xla_gpu_graph_min_graph_size": 1}
    sharded = jax.NamedSharding(mesh, jax.P("x", "y"))
    compiled = jax.jit(sj.accelerate(layers), out_shardings=sharded).lower(key).compile(options)
    (dump,) = Path(folder).glob("*thunk_sequence_after*.txt")
    steps = dump.read_text()
# The steps of a command buffer are indented under it.
recorded = re.findall(r"^\s+\d+: kCustomCall", steps, re.MULTILINE)
calls = compiled.as_text().count('custom_call_target="shardinit_')
assert "kCommandBuffer" in steps and len(recorded) == calls > 0, steps
print("checked")
