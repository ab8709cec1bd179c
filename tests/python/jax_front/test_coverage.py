"""Which draws `accelerate` takes, with which values, and what it says of the others."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import assert_in_place, mesh_of

KEY = random.key(2)
SHAPE = (16, 24)


def below(key, bound):
    return random.uniform(key, SHAPE, maxval=bound)


def in_a_scan(key):
    bound = 1 / jnp.sqrt(16.0)
    return jax.lax.scan(lambda _, key: (None, below(key, bound)), None, key[None])[1][0]


def in_a_loop(key):
    bound = jnp.sqrt(0.0625)
    return jax.lax.while_loop(lambda x: x.max() < 0, lambda _: below(key, bound), -jnp.ones(SHAPE))


@pytest.mark.parametrize(
    "fn",
    [
        lambda key: below(key, jnp.full(SHAPE, 0.25)),
        lambda key: below(key, -jnp.broadcast_to(-0.5, SHAPE) / 2),
        lambda key: below(key, np.full(SHAPE, 0.25, "f4")),
        lambda key: below(key, jnp.prod(jnp.array([4, 4])) ** -0.5),
        lambda key: below(key, jnp.where(True, jnp.abs(-0.25), 1)),
        lambda key: jax.lax.cond(True, below, below, key, jnp.float32(0.25)),
        in_a_scan,
        in_a_loop,
    ],
)
def test_constant_bounds_are_recognized_and_keep_jaxs_numbers_unless_strict(fn):
    lenient = sj.accelerate(fn, algorithm="philox")
    report = lenient.report(KEY)
    assert not report.kept and {call.algorithm for call in report.replaced} == {"threefry"}
    assert_same_bits(lenient(KEY), below(KEY, 0.25))
    strict = sj.accelerate(fn, algorithm="philox", strict=True)
    assert_same_bits(strict(KEY), sj.uniform(KEY, SHAPE, maxval=0.25))


@pytest.mark.parametrize(
    "constant",
    [
        lambda: jnp.float32(300).astype("uint8"),
        lambda: jnp.float32(3e9).astype("int32"),
        lambda: jnp.float32(5e9).astype("uint32"),
        lambda: jnp.float32(np.nan).astype("int32") + 1,
        lambda: jnp.float32(9).astype("int4"),
        lambda: jax.lax.div(jnp.uint32(7), jnp.uint32(0)),
        lambda: jnp.float32(1e-20) * jnp.float32(1e-20) * jnp.float32(1e38) + 1,
    ],
)
def test_a_constant_is_what_jax_computes_and_not_what_numpy_does(constant):
    def init(key):
        factor, number = constant().astype("float32"), constant().astype("uint32")
        return (below(key, 1.0) * factor).T, below(key, factor), random.fold_in(key, number)

    *ours, our_key = sj.accelerate(init, strict=True)(KEY)
    *theirs, their_key = init(KEY)
    jax.tree.map(assert_same_bits, ours, theirs)
    assert our_key == their_key


def test_a_look_at_a_constant_changes_no_draw():
    def init(key, look):
        bound = look(jnp.sqrt(jnp.asarray(0.1)))
        return below(key, look(jnp.full(SHAPE, bound))), random.normal(key, SHAPE) * bound

    accelerated = sj.accelerate(init, algorithm="philox", strict=True)
    looked = accelerated(KEY, lambda x: (np.asarray(x), x)[1])
    jax.tree.map(assert_same_bits, looked, jax.jit(lambda key: accelerated(key, lambda x: x))(KEY))


def test_an_argument_and_a_carry_are_not_taken_for_constants():
    def growing(key):
        step = lambda bound, _: (bound * 2, below(key, bound))  # noqa: E731
        return jax.lax.scan(step, 1.0, length=2)[1]

    assert_same_bits(sj.accelerate(growing)(KEY), growing(KEY))
    bound = jnp.float32(0.25)
    assert_same_bits(sj.accelerate(below, algorithm="philox")(KEY, bound), below(KEY, bound))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "philox4x32", "threefry2x32"])
def test_strict_philox_takes_every_kind_of_key(impl):
    def layers(normal, key):
        keys = random.split(key, 3)
        return normal(key, SHAPE), jax.vmap(lambda key: normal(key, SHAPE), out_axes=1)(keys)

    with jax.threefry_partitionable(False):
        key = random.key(2, impl=impl)
        ours = sj.accelerate(layers, algorithm="philox", strict=True)(random.normal, key)
        jax.tree.map(assert_same_bits, ours, layers(sj.normal, key))
        assert_same_bits(sj.accelerate(random.uniform)(key, SHAPE), random.uniform(key, SHAPE))


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (lambda: jax.threefry_partitionable(False), "jax_threefry_partitionable is off"),
        (lambda: jax.default_prng_impl("rbg"), "its key is key<rbg>"),
    ],
)
def test_philox_refuses_a_draw_that_a_setting_would_leave_with_jax(setting, words, transform):
    def init():
        return random.normal(random.key(2), SHAPE)

    def unused():
        return jnp.ones(init().shape)

    with setting():
        with pytest.raises(ValueError, match=f"(?s)no philox values.*{words}.*any_key=True"):
            transform(sj.accelerate(init, algorithm="philox"))()
        assert transform(sj.accelerate(unused, algorithm="philox"))().all()
        cured = transform(sj.accelerate(init, algorithm="philox", any_key=True))()
        assert_same_bits(cured, sj.normal(random.key(2), SHAPE))


def test_any_key_replaces_what_strict_does_and_leaves_the_rest_to_jax():
    def init(key):
        return random.normal(key, SHAPE), jax.nn.initializers.orthogonal()(key, (4, 4))

    key = random.key(2, impl="unsafe_rbg")
    weight, rotation = sj.accelerate(init, algorithm="philox", any_key=True)(key)
    assert_same_bits(weight, sj.normal(key, SHAPE))
    np.testing.assert_allclose(rotation, init(key)[1], atol=1e-6)
    with pytest.raises(ValueError, match='pass algorithm="philox" with it'):
        sj.accelerate(init, any_key=True)


def test_a_huge_layer_without_partitionable_threefry_warns_or_is_made_in_place():
    model, x = nn.Dense(262144), jax.ShapeDtypeStruct((1, 32768), "float32")
    with jax.threefry_partitionable(False):
        lenient = sj.accelerate(model.init)
        with pytest.warns(UserWarning) as caught:
            jax.eval_shape(lenient, KEY, x)
            jax.eval_shape(lambda *given: lenient(*given), KEY, x)
        (message,) = (str(each.message) for each in caught)
        for part in ("[32768, 262144]", "34,359,738,368 bytes", "is off", "any_key=True"):
            assert part in message

        strict = sj.accelerate(model.init, algorithm="philox", strict=True)
        sharding = NamedSharding(mesh_of(), P(("x", "y")))
        assert_in_place(jax.jit(strict, out_shardings=sharding), KEY, x)


@pytest.mark.parametrize(
    ("words", "fn"),
    [
        ("gamma float32", lambda key: random.gamma(key, 2.0, (8,))),
        ("rng_uniform", lambda key: jax.lax.rng_uniform(0.0, 1.0, (8,))),
        ("use a threefry2x32 key", lambda key: random.bernoulli(random.key(0, impl="rbg"))),
        ('algorithm="philox"', lambda key: random.normal(random.key(0, impl="rbg"), (8,))),
    ],
)
def test_strict_refuses_a_draw_that_would_stay_with_jax(words, fn):
    with pytest.raises(ValueError, match=words):
        sj.accelerate(fn, strict=True)(KEY)


def test_a_draw_that_nothing_uses_is_no_cause_for_a_word():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            noise = random.gamma(self.make_rng("params"), 2.0, x.shape)
            return nn.Dropout(0.5, deterministic=False)(nn.Dense(4)(x + noise))

    x = np.ones((2**20, 4), "f4")
    with warnings.catch_warnings(action="error"):
        for strict in (False, True):
            assert sj.accelerate(Model().init, strict=strict)(KEY, x)["params"]


def test_the_report_and_the_warning_count_every_iteration_of_a_scan():
    def stacks(sampler):
        layers = jax.jit(lambda keys: jax.lax.map(lambda key: sampler(key, (64, 64)), keys))
        return lambda key: [jax.lax.map(layers, random.split(key, (4, 32))) for _ in range(2)]

    calls = sj.accelerate(stacks(random.normal)).report(KEY).replaced
    assert sum(each.nbytes for each in calls if each.operation == "normal") == 2 * 128 * 64 * 64 * 4
    gammas = stacks(lambda key, shape: random.gamma(key, 2.0, shape))
    with pytest.warns(UserWarning, match="2 x gamma .*2,097,152 bytes in 128 iterations"):
        jax.eval_shape(sj.accelerate(gammas), KEY)


def test_a_report_shows_bytes_and_takes_abstract_arguments():
    key, x = jax.eval_shape(lambda: KEY), jax.ShapeDtypeStruct((1, 2**20), "float32")
    report = sj.accelerate(nn.Dense(2**20).init).report(key, x)
    assert max(call.nbytes for call in report.replaced) == 2**42
    assert "4,398,046,511,104 bytes" in str(report)
    like = sj.accelerate(lambda key, leaf: jax.device_put(random.normal(key), leaf.sharding))
    assert like.report(KEY, x).replaced
