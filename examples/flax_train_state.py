"""Makes a sharded Flax train state in place, and trains it for two steps.

With a folder it saves the state there, and a later run resumes from that.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState

import shardinit.jax as sj

# Without a GPU, JAX then has eight devices to shard over. With GPUs it uses those.
jax.config.update("jax_num_cpu_devices", 8)

AXIS_RULES = (("embed", "fsdp"), ("mlp", "tensor"))


def dense(features: int, axes: tuple[str, str]) -> nn.Dense:
    init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), axes)
    return nn.Dense(features, kernel_init=init)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(4):
            x += dense(512, ("mlp", "embed"))(nn.gelu(dense(1024, ("embed", "mlp"))(x)))
        return x


model, optimizer = Model(), optax.adam(1e-4)
batch = jnp.sin(jnp.arange(8 * 512.0)).reshape(8, 512)


def create_state(key: jax.Array) -> TrainState:
    params = model.init(key, batch)["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)


@jax.jit
def train_step(state: TrainState) -> tuple[TrainState, jax.Array]:
    def loss_of(params: object) -> jax.Array:
        return jnp.mean(state.apply_fn({"params": params}, batch) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def start(key: jax.Array, shardings: TrainState) -> TrainState:
    accelerated = sj.accelerate(create_state)  # This is the only change to a Flax program.
    print(accelerated.report(key))
    return jax.jit(accelerated, out_shardings=shardings)(key)


def resume(path: Path, key: jax.Array, shardings: TrainState) -> TrainState:
    target = jax.jit(create_state, out_shardings=shardings).eval_shape(key)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=lambda path: Path(path).absolute())
    parser.add_argument("--tensor", type=int, default=1, help="the size of the tensor axis")
    options = parser.parse_args()

    key = jax.random.key(0)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, options.tensor)), ("fsdp", "tensor"))
    names = nn.get_partition_spec(jax.eval_shape(create_state, key))
    shardings = nn.logical_to_mesh_sharding(names, mesh, AXIS_RULES)

    saved = options.folder and options.folder / "state"
    state = resume(saved, key, shardings) if saved and saved.exists() else start(key, shardings)
    initial = sj.summary(state.params) if state.step == 0 else None
    for _ in range(2):
        state, loss = train_step(state)
        print(f"step {state.step}: loss {loss:.2f}")
    if saved:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(saved, state, force=True)
    if initial:
        print(f"digest of the initial weights: {initial.digest}")


if __name__ == "__main__":
    main()
