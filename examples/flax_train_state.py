"""Makes a sharded Flax train state in place, and trains it for two steps."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import shardinit.jax as sj

# Without a GPU, JAX then has eight devices to shard over. With GPUs it uses those.
jax.config.update("jax_num_cpu_devices", 8)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.with_partitioning(nn.initializers.lecun_normal(), ("fsdp", None))
        for _ in range(4):
            x += nn.Dense(1024, kernel_init=init)(nn.gelu(nn.Dense(2048, kernel_init=init)(x)))
        return x


model, optimizer = Model(), optax.adam(1e-4)
batch = jnp.sin(jnp.arange(8 * 1024.0)).reshape(8, 1024)


def create_state(key: jax.Array) -> TrainState:
    params = model.init(key, batch)["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)


@jax.jit
def train_step(state: TrainState) -> tuple[TrainState, jax.Array]:
    def loss_of(params: object) -> jax.Array:
        return jnp.mean(state.apply_fn({"params": params}, batch) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def main() -> None:
    key = jax.random.key(0)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("fsdp",))
    shardings = nn.get_sharding(jax.eval_shape(create_state, key), mesh)

    accelerated = sj.accelerate(create_state)  # This is the only change to a Flax program.
    print(accelerated.report(key))
    state = jax.jit(accelerated, out_shardings=shardings)(key)

    for step in (1, 2):
        state, loss = train_step(state)
        print(f"step {step}: loss {loss:.2f}")


if __name__ == "__main__":
    main()
