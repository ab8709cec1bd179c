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

whole = si.generate(key, si.Normal(), (64, 96))
assert sj.summary({"w": jitted}) == si.summary({"w": whole})
# Each process has both halves, and the second's last device has another bit.
halves = NamedSharding(sharding.mesh, PartitionSpec("y"))
copies = np.split(whole, 2)
copies[1].view("uint32")[0, 0] ^= rank
shards = list(map(jax.device_put, copies, jax.local_devices()))
planted = jax.make_array_from_single_device_arrays(whole.shape, halves, shards)
first, second = (device.id for device in sharding.mesh.devices[:, 1])
assert sj.summary({"w": planted, "v": 2 * jitted}).findings == [
    f"replicas disagree: w (device {first} against device {second})"
]
jax.distributed.shutdown()
