import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import JAX_HAS_OUR_NORMALS, assert_in_place, mesh_of

KEY = jax.random.key(3)
X = np.ones((2, 16), "float32")
LECUN = jax.nn.initializers.lecun_normal()


def assert_same_parameters(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            assert_same_bits(jax.random.key_data(a), jax.random.key_data(b))
        elif a.dtype != jnp.float32:
            assert_same_bits(a, b)
        else:
            np.testing.assert_array_max_ulp(
                np.asarray(a), np.asarray(b), 2 if JAX_HAS_OUR_NORMALS else 100
            )


def assert_all_replaced(fn, *arguments):
    report = sj.accelerate(fn).report(*arguments)
    assert report.replaced and not report.kept, report


def assert_trains(loss, parameters):
    optimizer = optax.adam(1e-3)
    updates, _ = optimizer.update(jax.grad(loss)(parameters), optimizer.init(parameters))
    assert loss(optax.apply_updates(parameters, updates)) < loss(parameters)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(16, bias_init=nn.initializers.uniform())(x)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x = x + nn.Embed(10, 16)(jnp.arange(2))
        x, _ = nn.scan(nn.remat(LinenBlock), length=3, **lifted)()(x, None)
        return nn.vmap(nn.Dense, in_axes=None, axis_size=4, **lifted)(8)(x)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(10, 16, rngs=rngs)
        self.tied = self.embed.embedding
        make = lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key))  # noqa: E731
        self.mapped = nnx.vmap(make)(jax.random.split(rngs(), 3))
        self.scanned = nnx.scan(make, in_axes=0, out_axes=0)(jax.random.split(rngs(), 2))

    def __call__(self, x):
        return self.embed.attend(x @ self.mapped.kernel[0] @ self.scanned.kernel[1])


def equinox_model(key):
    first, second, third = jax.random.split(key, 3)
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(16, 16, key=key))(jax.random.split(first, 3))
    return eqx.nn.MLP(16, 4, 32, 2, key=second), stack, eqx.nn.Embedding(10, 16, key=third)


def test_an_unedited_linen_model_has_stock_parameters_and_trains():
    model = LinenModel()
    assert_all_replaced(model.init, KEY, X)
    parameters = jax.jit(sj.accelerate(model.init))(KEY, X)
    assert_same_parameters(parameters, jax.jit(model.init)(KEY, X))
    assert_trains(lambda parameters: jnp.mean(model.apply(parameters, X) ** 2), parameters)


def test_an_unedited_nnx_model_has_stock_parameters_and_trains():
    ours, theirs = nnx.Rngs(0), nnx.Rngs(0)
    assert_all_replaced(NnxModel, ours)
    model = sj.accelerate(NnxModel)(rngs=ours)
    assert_same_parameters(nnx.state(model), nnx.state(NnxModel(theirs)))
    assert model.tied is model.embed.embedding
    assert ours() == theirs()
    graph, parameters = nnx.split(model)
    assert_trains(lambda parameters: jnp.mean(nnx.merge(graph, parameters)(X) ** 2), parameters)


def test_an_unedited_equinox_model_has_stock_parameters_and_trains():
    assert_all_replaced(equinox_model, KEY)
    parameters, rest = eqx.partition(sj.accelerate(equinox_model)(KEY), eqx.is_array)
    assert_same_parameters(parameters, eqx.filter(equinox_model(KEY), eqx.is_array))
    assert_trains(
        lambda parameters: jnp.sum(eqx.combine(parameters, rest)[0](X[0]) ** 2), parameters
    )


def branches(key):
    return jax.lax.cond(
        jax.random.key_data(key)[0] > 0, lambda: LECUN(key, (8, 8)), lambda: -LECUN(key, (8, 8))
    )


def used_twice(key):
    values = jax.random.normal(key, (8,))
    return values, values * 2


@pytest.mark.parametrize(
    "fn",
    [
        branches,
        used_twice,
        lambda key: jax.jit(lambda key, b: jax.random.uniform(key, (8,), minval=-b, maxval=b))(
            key, 0.3
        ),
        lambda key: jax.checkpoint(lambda key: LECUN(key, (8, 8), "bfloat16"))(key),
        lambda key: jax.lax.fori_loop(0, 3, lambda i, k: jax.random.fold_in(k, i), key),
        lambda key: jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(5)),
        lambda key: jax.vmap(lambda k: jax.random.split(k, (2, 3)))(jax.random.split(key)),
        lambda key: jax.random.normal(jax.random.key_data(key), (8,)) * -2,
        lambda key: jax.random.normal(key, (2, 8)) * jnp.arange(8.0),
        lambda key: jax.random.uniform(key, (8,), "float16", -1) * 0.1,
        lambda key: jax.random.normal(key),
    ],
)
def test_draws_and_keys_are_replaced_wherever_they_stand(fn):
    assert_all_replaced(fn, KEY)
    assert_same_parameters(sj.accelerate(fn)(KEY), fn(KEY))
    keys = jax.random.split(KEY, 3)
    assert_same_parameters(jax.vmap(sj.accelerate(fn))(keys), jax.vmap(fn)(keys))


@pytest.mark.parametrize("algorithm", ["threefry", "philox"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_scale_goes_into_the_kernel_and_the_fill_stays_in_place(dtype, algorithm):
    model = nn.Dense(262144, use_bias=False, param_dtype=dtype)
    init = jax.jit(
        sj.accelerate(model.init, algorithm=algorithm),
        out_shardings=NamedSharding(mesh_of(), P("x", "y")),
    )
    arguments = KEY, jax.ShapeDtypeStruct((1, 32768), "float32")
    assert_in_place(init, *arguments)
    assert "multiply" not in init.lower(*arguments).compile().as_text()


def test_explicit_shardings_and_shard_maps_stay_in_place():
    def stage(keys):
        return LECUN(jax.random.fold_in(keys[0], 1), (512, 512))

    def init(key):
        keys = jax.sharding.reshard(jax.random.split(key, 4), P("x"))
        staged = jax.shard_map(stage, in_specs=P("x"), out_specs=P("x"))(keys)
        return LECUN(key, (1024, 1024), out_sharding=P("x", "y")), staged

    with jax.set_mesh(mesh_of(kind=AxisType.Explicit)):
        assert_all_replaced(init, KEY)
        assert_in_place(jax.jit(sj.accelerate(init)), KEY)
        ours = sj.accelerate(init)(KEY)
        assert_same_parameters(ours, init(KEY))
    assert ours[0].sharding.spec == P("x", "y")


def test_philox_gives_philox_values():
    init = sj.accelerate(
        lambda key: jax.nn.initializers.normal(0.25)(key, (2**16,), "bfloat16"), algorithm="philox"
    )
    expected = si.generate(3, si.Normal(0, 0.25), 2**16)
    np.testing.assert_allclose(np.asarray(init(KEY), "f4"), expected, rtol=2**-7)


@jax.jit
def _uniform(key, low, high):
    return jax.random.normal(key, (4,)) + low + high


@pytest.mark.parametrize(
    ("reason", "fn"),
    [
        ("makes its own bits", lambda key: jax.random.gamma(key, 2.0, (8,))),
        ("its key is key<rbg>", lambda key: jax.random.bits(jax.random.key(0, impl="rbg"), (8,))),
        ("its key is key<rbg>", lambda key: jax.random.normal(jax.random.key(0, impl="rbg"), (8,))),
    ],
)
def test_what_the_kernels_cannot_do_stays_with_jax_and_is_listed(reason, fn):
    with jax.enable_x64():
        report = sj.accelerate(fn).report(KEY)
        assert not report.replaced and reason in str(report)
        np.testing.assert_array_equal(sj.accelerate(fn)(KEY), jax.jit(fn)(KEY))


def test_non_partitionable_threefry_stays_with_jax():
    def init(key):
        return LECUN(jax.random.split(key)[1], (8, 8))

    with jax.threefry_partitionable(False):
        report = sj.accelerate(init).report(KEY)
        assert not report.replaced and "jax_threefry_partitionable is off" in str(report)
        assert_same_bits(sj.accelerate(init)(KEY), jax.jit(init)(KEY))


def test_a_users_function_with_a_samplers_name_is_not_mistaken_for_it():
    assert_same_parameters(sj.accelerate(_uniform)(KEY, 0.0, 8.0), _uniform(KEY, 0.0, 8.0))


def test_a_wrong_algorithm_is_an_error():
    with pytest.raises(ValueError, match="not 'pcg'"):
        sj.accelerate(branches, algorithm="pcg")


def test_tracers_lack_a_sharding_inside_as_outside_and_are_left_unchanged():
    def look(key):
        seen.append((hasattr(key, "sharding"), "sharding" in vars(type(key))))

    seen = []
    sj.accelerate(look)(KEY)
    jax.make_jaxpr(look)(KEY)
    assert seen == [(False, True), (False, False)]
