"""One of the processes of test_processes.py."""

import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits

rank, world_size, port = map(int, sys.argv[1:])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address,
    world_size,
    rank,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)
sharding = NamedSharding(
    Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y")), PartitionSpec("y", "x")
)
key = si.key(9).fold_in("w")
jitted = jax.jit(lambda: sj.normal(key, (64, 96)), out_shardings=sharding)()
tree = {"w": jax.ShapeDtypeStruct((64, 96), "float32", sharding=sharding)}
by_rule = [sj.materialize(tree, 9, {"w": rule})["w"] for rule in (si.Normal(), jax.random.normal)]
for array in (jitted, *by_rule):
    for shard in array.addressable_shards:
        assert_same_bits(shard.data, si.generate(key, si.Normal(), (64, 96), index=shard.index))
        print("checked")
jax.distributed.shutdown()
