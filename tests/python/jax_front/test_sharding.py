import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import assert_in_place, mesh_of
from shardinit.jax._primitive import _ffi, _fill_spec, _partitioner

KEY = jax.random.key(5)
SHAPE = (512, 1024)
INIT = sj.initializers.lecun_normal()
SPECS = [P("x"), P(None, "y"), P("x", "y"), P("y", "x"), P(("y", "x")), P(None, ("x", "y")), P()]


def expected(key=KEY, shape=SHAPE):
    dist = si.VarianceScaling(1, "fan_in", "truncated_normal")
    return si.generate(si.Key(jax.random.key_data(key)), dist, shape)


def check(jitted, *arguments, values=None):
    assert_in_place(jitted, *arguments)
    result = jitted(*arguments)
    assert_same_bits(result, expected() if values is None else values)
    return result


@pytest.fixture(params=[True, False], ids=["shardy", "gspmd"])
def _each_partitioner(request):
    jax.config.update("jax_use_shardy_partitioner", request.param)
    yield
    jax.config.update("jax_use_shardy_partitioner", True)


@pytest.mark.usefixtures("_each_partitioner")
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_out_shardings_alone_reach_the_call(spec):
    sharding = NamedSharding(mesh_of(order=[3, 1, 4, 0, 5, 2, 7, 6]), spec)
    check(jax.jit(lambda key: INIT(key, SHAPE), out_shardings=sharding), KEY)


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit, (AxisType.Explicit, AxisType.Auto)], ids=str
)
@pytest.mark.parametrize("spec", SPECS[:3], ids=str)
def test_out_sharding_works_jitted_and_eagerly(spec, kind):
    sharding = NamedSharding(mesh_of(kind=kind), spec)
    with jax.set_mesh(sharding.mesh):
        results = [check(jax.jit(lambda key: INIT(key, SHAPE, out_sharding=spec)), KEY)]
        results.append(INIT(KEY, SHAPE, out_sharding=spec))
    if kind == AxisType.Auto:  # JAX itself needs set_mesh for explicit axes
        results.append(INIT(KEY, SHAPE, out_sharding=sharding))
    for result in results:
        assert result.sharding.is_equivalent_to(sharding, 2)
        assert_same_bits(result, expected())


def test_a_sharding_constraint_reaches_the_call():
    sharding = NamedSharding(mesh_of(), P("y", "x"))
    check(jax.jit(lambda key: jax.lax.with_sharding_constraint(INIT(key, SHAPE), sharding)), KEY)


def test_shards_that_xla_pads_equal_the_whole():
    sharding = NamedSharding(mesh_of(), P("x", "y"))
    init = jax.jit(lambda key: jax.lax.with_sharding_constraint(INIT(key, (5, 7)), sharding) * 2)
    assert_same_bits(init(KEY), expected(shape=(5, 7)) * 2)


@pytest.mark.parametrize("spec", [P(("x", "y")), P(None, ("x", "y")), P("x", "y")], ids=str)
def test_the_full_size_dense_layer_compiles_in_place(spec):
    model = nn.Dense(262144, use_bias=False, kernel_init=INIT)
    init = jax.jit(model.init, out_shardings=NamedSharding(mesh_of(), spec))
    assert_in_place(init, KEY, jax.ShapeDtypeStruct((1, 32768), "float32"))


@pytest.mark.parametrize("size", [2**33, 3 * 2**31, 8 * (2**31 - 1)])
def test_one_dimension_past_int32_compiles_in_place(size):
    sharding = NamedSharding(mesh_of(), P(("x", "y")))
    assert_in_place(jax.jit(lambda key: sj.normal(key, (size,)), out_shardings=sharding), KEY)


def test_a_shard_past_index_2_to_the_32_equals_its_slice():
    shape = (2**20, 2**20)
    draw = _fill_spec.FillSpec.of(si.Normal(), shape, "float32", "philox")
    origin = _partitioner.origins(shape, (64, 16))[5, 3]
    call = jax.ffi.ffi_call(_ffi.FILL_SHARD, jax.ShapeDtypeStruct((4, 64), "float32"))
    shard = call(jax.random.key_data(KEY), origin, **draw.attributes())
    assert_same_bits(
        shard, si.generate(5, si.Normal(), shape, index=np.s_[81920:81924, 196608:196672])
    )


def test_a_full_shard_map_draws_each_device_its_own_array():
    keys = jax.random.split(KEY, 8)
    init = jax.shard_map(
        lambda keys: INIT(keys[0], (64, 1024)),
        mesh=mesh_of((8,)),
        in_specs=P("x"),
        out_specs=P("x"),
    )
    check(jax.jit(init), keys, values=np.concatenate([expected(key, (64, 1024)) for key in keys]))


@pytest.mark.parametrize(("manual", "auto"), ["xy", "yx"])
def test_a_partial_shard_map_shards_over_the_other_axis(manual, auto):
    mesh = mesh_of()
    keys = jax.random.split(KEY, mesh.shape[manual])

    def stage(keys):
        return jax.lax.with_sharding_constraint(INIT(keys[0], SHAPE), P(None, auto))

    with jax.set_mesh(mesh):
        init = jax.shard_map(stage, in_specs=P(manual), out_specs=P(manual), axis_names={manual})
        check(jax.jit(init), keys, values=np.concatenate([expected(key) for key in keys]))


@pytest.mark.usefixtures("_each_partitioner")
@pytest.mark.parametrize("spec", [P("x", "y"), P(None, "x", "y"), P(("x", "y"))], ids=str)
def test_vmap_stacks_layers(spec):
    keys = jax.random.split(KEY, 8)
    init = jax.jit(
        jax.vmap(lambda key: INIT(key, (128, 512))), out_shardings=NamedSharding(mesh_of(), spec)
    )
    check(init, keys, values=np.stack([expected(key, (128, 512)) for key in keys]))


def test_vmap_nests_and_maps_any_axis():
    keys = jax.random.split(KEY, (2, 3))
    stacked = jax.vmap(jax.vmap(lambda key: INIT(key, (4, 6))), in_axes=1, out_axes=2)(keys)
    assert_same_bits(stacked[1, :, 2], expected(keys[1, 2], (4, 6)))


def test_scan_needs_one_layer_of_temporaries():
    keys = jax.random.split(KEY, 4)
    init = jax.jit(
        lambda keys: jax.lax.scan(lambda _, key: (None, INIT(key, SHAPE)), None, keys)[1],
        out_shardings=NamedSharding(mesh_of(), P(None, "x", "y")),
    )
    assert_in_place(init, keys, limit=expected().nbytes // 8 + 64 * 1024)
    assert_same_bits(init(keys), np.stack([expected(key) for key in keys]))


def test_remat_grad_eval_shape_and_disabled_jit_work():
    loss = jax.checkpoint(lambda x: jnp.sum(x * INIT(KEY, SHAPE)))
    assert_same_bits(jax.grad(loss)(jnp.ones(SHAPE)), expected())
    assert jax.eval_shape(lambda: INIT(KEY, (2**20, 2**20), "bfloat16")).dtype == jnp.bfloat16
    with jax.disable_jit():
        assert_same_bits(INIT(KEY, SHAPE), expected())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_an_nnx_layer_is_sharded_by_its_metadata(kind):
    def make():
        init = nnx.with_partitioning(INIT, ("x", "y"))
        return nnx.Linear(*SHAPE, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0)).kernel[...]

    with jax.set_mesh(mesh_of(kind=kind)):
        kernel = check(jax.jit(make), values=expected(nnx.Rngs(0).params()))
    assert kernel.sharding.spec == P("x", "y")
