"""Rules that are functions `f(key, shape, dtype)`."""

import dataclasses
import random
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout
from jax.nn import initializers
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import assert_in_place, mesh_of
from shardinit.jax import _leaves, _materialize, _shardings

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def leaf(shape, dtype="float32", spec=None, kind=AxisType.Auto):
    sharding = None if spec is None else NamedSharding(mesh_of(kind=kind), spec)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def named_key(name):
    return jax.random.wrap_key_data(np.array(si.key(0).fold_in(name).words, np.uint32))


def integers(key, shape, dtype):
    return jax.random.randint(key, shape, -127, 128, dtype)


def mask(key, shape, dtype):
    return jax.random.bernoulli(key, 0.3, shape)


def from_the_host(key, shape, dtype):
    return jax.pure_callback(lambda: np.random.rand(*shape).astype(dtype), leaf(shape, dtype))


def from_an_rbg_key(key, shape, dtype):
    words = jnp.tile(jax.random.key_data(key), 2)
    return jax.random.normal(jax.random.wrap_key_data(words, impl="rbg"), shape, dtype)


def positions(key, shape, dtype):
    return jnp.arange(np.prod(shape)).reshape(shape)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("initializer", "dtype"),
    [(integers, "int8"), (mask, "bool"), (positions, "int32"), (initializers.ones, "complex64")],
)
def test_a_leaf_has_the_initializers_values_for_its_named_key(initializer, dtype, kind):
    tree = {"w": leaf((16, 8), dtype, P("x", "y"), kind)}
    with jax.set_mesh(mesh_of(kind=kind)):
        made = sj.materialize(tree, 0, {"w": initializer})["w"]
    assert made.sharding == tree["w"].sharding
    assert_same_bits(made, jnp.asarray(initializer(named_key("w"), (16, 8), dtype)))


def test_the_algorithm_decides_between_our_values_and_jaxs():
    tree, lecun = {"w": leaf((16, 8), spec=P("x"))}, initializers.lecun_normal()
    ours = sj.accelerate(lecun, algorithm="philox")(named_key("w"), (16, 8), "float32")
    assert_same_bits(sj.materialize(tree, 0, {"w": lecun})["w"], ours)
    jaxs = sj.materialize(tree, 0, {"w": lecun}, algorithm="threefry")["w"]
    np.testing.assert_allclose(jaxs, lecun(named_key("w"), (16, 8)), rtol=1e-5)


def test_our_initializers_equal_their_distributions():
    tree = {"w": leaf((16, 8), "bfloat16")}
    assert_same_bits(
        sj.materialize(tree, 0, {"w": sj.initializers.he_uniform()})["w"],
        sj.materialize(tree, 0, {"w": si.VarianceScaling(2, "fan_in", "uniform")})["w"],
    )


def test_no_setting_changes_the_values():
    tree = {"w": leaf((16, 8), "int8", P("x"))}
    with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"), jax.disable_jit():
        made = sj.materialize(tree, 0, {"w": integers})["w"]
    assert made.sharding == tree["w"].sharding
    assert_same_bits(made, integers(named_key("w"), (16, 8), "int8"))


@pytest.mark.parametrize(
    ("rest", "dist", "dtype"),
    [
        (initializers.lecun_normal(), si.Uniform(), "float32"),
        (integers, si.Constant(3), "int8"),
        (si.Bits(), si.Constant(3), "uint32"),
    ],
)
def test_scanned_layers_equal_unrolled_ones_under_mixed_rules(rest, dist, dtype):
    rules = {"layers.0.w": si.Constant(1), "layers.3.w": dist, "*": rest}
    scanned = {"layers": {"w": leaf((16, 4, 8), dtype, P("x", "y"))}}
    made = sj.materialize(scanned, 0, rules, stacked={"layers": 1})["layers"]["w"]
    unrolled = sj.materialize({"layers": [{"w": leaf((16, 8), dtype)}] * 4}, 0, rules)["layers"]
    assert_same_bits(made, np.stack([layer["w"] for layer in unrolled], 1))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_stacked_and_transposed_leaf_is_written_in_place(kind):
    tree = {"layers": leaf((4, 1024, 2048), spec=P(None, "x", "y"), kind=kind)}
    rules = {"layers.0": si.Constant(0), "*": initializers.normal(0.02)}
    (stack,) = _leaves.to_draw(tree, rules, None, {"layers": 0}, lambda name: (name, (1, 0)))
    with jax.set_mesh(mesh_of(kind=kind)):
        recipe = _materialize._recipe(stack, "philox")
        keys = _materialize._key_words(stack, recipe, si.key(0))
        with _shardings.placed_by_outputs():
            assert_in_place(recipe.values.program(recipe.format), keys)


def test_a_memory_kind_and_a_layout_are_kept():
    host = NamedSharding(mesh_of(), P("x"), memory_kind="pinned_host")
    columns = Format(Layout((1, 0)), NamedSharding(mesh_of(), P("x", "y")))
    tree = [jax.ShapeDtypeStruct((16, 8), "int8", sharding=place) for place in (host, columns)]
    made = sj.materialize(tree, 0, {"*": integers})
    assert made[0].sharding == host and made[1].format.layout.major_to_minor == (1, 0)
    assert_same_bits(made[1], integers(named_key("1"), (16, 8), "int8"))


def test_equal_layers_share_their_traces_but_a_later_call_sees_what_has_changed():
    @dataclasses.dataclass(repr=False)
    class Filler:  # It has no hash, and every one prints alike.
        value: float
        calls: int = 0

        def __call__(self, key, shape, dtype):
            self.calls += 1
            return jnp.full(shape, self.value, dtype)

        def __repr__(self):
            return "Filler"

    first, rest = Filler(1), Filler(2)
    made = sj.materialize([leaf((2,))] * 30, 0, {"*": rest})
    assert rest.calls == 3 and made[29][0] == 2
    rest.value = 5
    stack = sj.materialize({"w": leaf((3, 2))}, 0, {"w.0": first, "*": rest}, stacked={"w": 0})
    assert stack["w"][:, 0].tolist() == [1, 5, 5]


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        (initializers.lecun_normal, TypeError, r"'w'.*call it to make the initializer"),
        (si.Normal, TypeError, "a rule maps a glob pattern to a distribution"),
        (lambda key, shape: 0, TypeError, "'w'.*takes 2 positional arguments"),
        (nn.with_partitioning(initializers.ones, ("x",)), TypeError, "returns a Partitioned"),
        (lambda key, shape, _: jnp.ones(shape[1:]), ValueError, r"returns float32\[8\], when"),
        (mask, ValueError, r"returns bool\[4, 8\], when asked for float32"),
        (lambda key, shape, _: np.random.rand(*shape), ValueError, "do not follow the key"),
        (lambda key, shape, _: jnp.full(shape, random.random()), ValueError, "do not follow"),
        (lambda _, shape, __: jax.random.normal(named_key("w"), shape), ValueError, "another key"),
        (from_the_host, ValueError, "from a callback"),
        (from_an_rbg_key, ValueError, "'w': there are no philox values"),
        (
            lambda key, shape, _: key.fill_(0),
            AttributeError,
            r"called as f\(key, \(4, 8\), float32",
        ),
    ],
)
def test_a_function_that_does_not_give_the_leaf_from_its_key_is_refused(rule, error, words):
    tree, rules = {"w": leaf((4, 8))}, {"w": rule}
    for call in (lambda: sj.plan(tree, rules), lambda: sj.materialize(tree, 0, rules)):
        with pytest.raises(error, match=words):
            call()


def test_accelerate_refuses_a_draw_before_any_leaf_is_made(monkeypatch):
    monkeypatch.setattr(jax, "block_until_ready", lambda made: pytest.fail("a leaf was made"))
    with pytest.raises(ValueError, match="'b': there are no philox values"):
        sj.materialize(
            {"a": leaf((4,)), "b": leaf((4,))}, 0, {"a": initializers.ones, "b": from_an_rbg_key}
        )


def test_float8_takes_the_initializers_that_compute_in_float32():
    tree = {"w": leaf((4096, 8), "float8_e4m3fn")}
    for stock in (initializers.lecun_uniform(), initializers.normal(0.02)):
        with pytest.raises(ValueError, match="computes in float8"):
            sj.plan(tree, {"w": stock})
    made = sj.materialize(tree, 0, {"w": sj.initializers.lecun_normal()})["w"]
    assert np.asarray(made).astype("f4").std() == pytest.approx(1 / 64, rel=0.03)


def test_a_distribution_for_integers_is_refused_with_an_initializer_as_the_cure():
    with pytest.raises(TypeError, match=r"gives no int8 values.*randint"):
        sj.plan({"w": leaf((4,), "int8")}, {"w": si.Uniform(-8, 8)})


def test_an_initializer_may_not_reach_state_by_accident():
    params = {"w": leaf((4, 8))}
    rules = {"*": initializers.normal()}
    with pytest.raises(ValueError, match="optimizer's state"):
        sj.plan(jax.eval_shape(optax.adam(1e-3).init, params), rules)
    with pytest.raises(ValueError, match="running statistics"):
        sj.plan({"batch_stats": params}, rules)


def test_the_plan_names_the_initializer():
    plan = sj.plan({"w": leaf((4, 8), "int8")}, {"w": integers})
    assert (plan[0].initializer, plan[0].distribution, plan[0].std) == (integers, None, None)
    assert str(plan).splitlines()[1].split()[-2:] == ["integers", "32"]


def seeded(key, shape, dtype):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("shape", [(2,), (4, 8)])
@pytest.mark.parametrize(
    "rule",
    [
        seeded,
        jax.jit(seeded, static_argnums=(1, 2)),
        lambda key, shape, dtype: jnp.asarray(seeded(key, shape, dtype)) * 0.02,
        lambda key, shape, dtype: np.sign(seeded(key, shape, dtype)),
    ],
)
def test_a_generator_that_the_function_seeds_itself_is_refused(rule, shape):
    with pytest.raises(ValueError, match=r"'w'.*ignores its key.*constant\(table\)"):
        sj.plan({"w": leaf(shape)}, {"w": rule})


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (initializers.zeros, "int8"),
        (initializers.ones, "bool"),
        (initializers.constant(-3.0), "int8"),
        (initializers.constant(2**31 - 1), "int32"),
        (initializers.constant(0.1), "bfloat16"),
        (initializers.constant(-np.inf), "float16"),
        (initializers.constant(seeded(None, (4, 8), "f4")), "float32"),
        (lambda *given: initializers.constant(seeded(*given))(*given), "float32"),
        (lambda key, shape, dtype: np.ones(shape, dtype), "float32"),
        (jax.jit(initializers.constant(seeded(None, 8, "f4")), static_argnums=(1, 2)), "float32"),
        (lambda key, shape, dtype: jnp.tril(jnp.ones(shape, dtype), -1), "bool"),
        (lambda key, shape, dtype: jnp.eye(*shape, dtype=dtype).at[0, 2].set(3), "int8"),
        (lambda key, shape, dtype: jnp.full(shape, jnp.iinfo(dtype).max, dtype), "int8"),
        (lambda key, shape, dtype: jnp.log(jnp.arange(1, 17, 0.5)).reshape(shape), "float32"),
    ],
)
def test_constants_and_computed_or_declared_tables_need_no_key(rule, dtype):
    sj.plan({"w": leaf((4, 8), dtype)}, {"w": rule})  # JAX may now have its trace.
    made = sj.materialize({"w": leaf((4, 8), dtype)}, 0, {"w": rule})["w"]
    assert_same_bits(made, jnp.asarray(rule(named_key("w"), (4, 8), np.dtype(dtype))))


def test_checking_a_large_constant_takes_little_more_memory_than_it_has():
    tracemalloc.start()
    try:
        sj.plan({"w": leaf((4096, 4096), "int8")}, {"w": lambda _, *given: np.ones(*given)})
        assert tracemalloc.get_traced_memory()[1] < 4 * 4096**2
    finally:
        tracemalloc.stop()


def test_a_constant_initializer_that_would_become_zero_is_refused():
    with pytest.raises(ValueError, match=r"'w'.*would become 0"):
        sj.plan({"w": leaf((4, 8), "float16")}, {"w": initializers.constant(1e-9)})


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    "rule_for",
    [
        initializers.constant,
        lambda value: initializers.constant(np.array([1, value])),
        lambda value: initializers.constant(jnp.array(value)),
        lambda value: initializers.constant(jnp.array([1, value])),
        lambda value: lambda *given: initializers.constant(value)(*given),
    ],
)
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.5, "int8"),
        (300, "int8"),
        (300.0, "int8"),
        (-1, "uint8"),
        (9, "int4"),
        (2, "bool"),
        (1e6, "float16"),
        (1e3, "float8_e4m3fn"),
    ],
)
def test_a_constant_that_the_dtype_cannot_hold_is_refused(rule_for, value, dtype):
    with pytest.raises(ValueError, match=f"'w': {dtype} cannot hold"):
        sj.plan({"w": leaf((4, 2), dtype)}, {"w": rule_for(value)})
