"""An eager call keeps each array's mesh and layout, and a draw is written in its layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import random
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import assert_in_place, mesh_of

KEY = random.key(13)
DEVICES = np.array(jax.devices("cpu"))
DENSE = Mesh(DEVICES.reshape(1, 8), ("replica", "data"))
EXPERTS = Mesh(DEVICES.reshape(4, 2), ("expert", "inner"))
ROWS, TILES = NamedSharding(DENSE, P("data")), NamedSharding(EXPERTS, P("expert", "inner"))
COLUMN_MAJOR = Format(Layout((1, 0)), TILES)

# From 0.12 on, XLA's CPU compiler copies a transposed result, whatever its layout.
COPIES = 0 if jax.__version_info__ < (0, 12) else 1


def draw(key, shape=(8, 16)):
    return random.uniform(key, shape)


def assert_placed_as_by_the_plain_call(init):
    for ours, theirs in zip(sj.accelerate(init)(KEY), init(KEY), strict=True):
        assert ours.format == theirs.format
        assert_same_bits(ours, theirs)


def nnx_parameters(key):
    attention = nnx.Param(draw(key), out_sharding=("replica", "data"), mesh=DENSE)
    experts = nnx.Param(draw(key), out_sharding=("expert", "inner"), mesh=EXPERTS)
    return attention[...], experts[...]


def steps_after_a_move(key):
    moved = with_sharding_constraint(-with_sharding_constraint(draw(key), ROWS), TILES)
    return -moved, jnp.zeros_like(-moved), -jax.device_put(moved, ROWS)


def from_a_key_on_another_mesh(key):
    key = jax.device_put(key, NamedSharding(DENSE, P()))
    return [-with_sharding_constraint(draw(key), sharding) for sharding in (TILES, ROWS)]


def from_an_inner_jit(key):
    both = jax.jit(lambda key: (draw(key), -draw(key)), out_shardings=(ROWS, TILES))
    return [-array for array in both(key)]


def under_another_mesh(key):
    with jax.set_mesh(DENSE):
        return with_sharding_constraint(draw(key), P("data")), jax.device_put(draw(key), TILES)


def on_explicit_meshes(key):
    meshes = [mesh_of(shape, AxisType.Explicit) for shape in ((4, 2), (8,))]
    return [-jax.sharding.reshard(draw(key), NamedSharding(mesh, P("x"))) for mesh in meshes]


@pytest.mark.parametrize(
    "init",
    [
        nnx_parameters,
        steps_after_a_move,
        from_a_key_on_another_mesh,
        from_an_inner_jit,
        under_another_mesh,
        on_explicit_meshes,
    ],
)
def test_each_array_keeps_its_own_mesh(init):
    assert_placed_as_by_the_plain_call(init)


def test_each_array_keeps_its_own_mesh_under_an_eager_vmap():
    keys = random.split(KEY, 3)
    made = jax.vmap(sj.accelerate(nnx_parameters))(keys)
    assert [stack.sharding.mesh for stack in made] == [DENSE, EXPERTS]
    jax.tree.map(assert_same_bits, made, jax.vmap(nnx_parameters)(keys))


def test_a_device_put_moves_an_array_to_another_mesh_under_an_eager_vmap():
    def init(key):
        return -jax.device_put(with_sharding_constraint(draw(key), TILES), ROWS)

    keys = random.split(KEY, 8)
    made = jax.vmap(sj.accelerate(init))(keys)
    assert made.sharding == NamedSharding(DENSE, P(None, "data"))
    assert_same_bits(made, jax.vmap(draw)(keys) * -1)


def test_a_second_device_put_keeps_the_layout_only_if_nothing_moves():
    def init(key):
        laid_out = jax.device_put(draw(key), COLUMN_MAJOR)
        return [jax.device_put(laid_out, sharding) for sharding in (TILES, ROWS)]

    assert_placed_as_by_the_plain_call(init)


LAID_OUT = {
    "device_put": lambda array: jax.device_put(array, COLUMN_MAJOR),
    "sharding constraint": lambda array: with_sharding_constraint(array, COLUMN_MAJOR),
    "layout constraint": lambda array: with_layout_constraint(
        jax.device_put(array, TILES), COLUMN_MAJOR.layout
    ),
}


@pytest.mark.parametrize("name", LAID_OUT)
def test_an_eager_call_writes_a_draw_in_the_layout_that_it_asks_for(name, monkeypatch):
    def checked_jit(function, **options):
        def call(*arguments):
            assert_in_place(jit(function, **options), *arguments, limit=1024 + COPIES * 2**17)
            checked.append(function)
            return jit(function, **options)(*arguments)

        return call if "out_shardings" in options else jit(function, **options)

    def init(key):
        return LAID_OUT[name](draw(key, (512, 512 - 16 * list(LAID_OUT).index(name))))

    expected, checked, jit = init(KEY), [], jax.jit
    monkeypatch.setattr(jax, "jit", checked_jit)
    made = sj.accelerate(init)(KEY)
    assert len(checked) == 1 and made.format == expected.format
    assert_same_bits(made, expected)


@pytest.mark.parametrize("order", [(2, 0, 1), (1, 0, 2)])
@pytest.mark.parametrize(
    "draw_transposed",
    [
        sj.accelerate(lambda key: draw(key, (64, 32, 128)).transpose(1, 2, 0)),
        lambda key: sj.uniform(key, (64, 32, 128), algorithm="threefry").transpose(1, 2, 0),
    ],
    ids=["accelerate", "sampler"],
)
def test_a_jit_writes_a_draw_in_its_output_layout(draw_transposed, order):
    jitted = jax.jit(draw_transposed, out_shardings=Format(Layout(order), TILES))
    assert_in_place(jitted, KEY, limit=1024 + COPIES * 2**17)
    expected = si.generate(13, si.Uniform(), (64, 32, 128), algorithm="threefry")
    assert_same_bits(jitted(KEY), expected.transpose(1, 2, 0))
