"""What follows a draw is done in place, and gives the values of the separate steps."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from dtypes import FLOATS, THREEFRY_FLOATS
from jax_front import programs
from jax_front.programs import scanned
from meshes import JAX_HAS_OUR_NORMALS, assert_in_place, mesh_of

KEY = random.key(7)
ALL = ("x", "y")
LECUN = jax.nn.initializers.lecun_normal()


def steps(width):
    """Functions of a key, by name."""

    def square(key):
        return LECUN(key, (width, width))

    def parts(key):
        first, second, third = random.split(key, 3)
        other = random.uniform(second, (width, width), minval=-1)
        return [square(first), other, random.normal(third, (width, width)) * 0.02 + 1]

    def constrained(key):
        return jax.lax.with_sharding_constraint(square(key), NamedSharding(mesh_of(), P(None, "y")))

    return {
        "narrow": lambda key: square(key).astype("bfloat16"),
        "widen": lambda key: LECUN(key, (width, width), "bfloat16").astype("float32"),
        "divide and narrow": lambda key: (random.normal(key, (width, width)) / 64).astype(
            "float16"
        ),
        "clip and narrow": lambda key: jnp.clip(square(key), -0.01, 0.01).astype("bfloat16"),
        "centre, scale and narrow": lambda key: (
            (random.uniform(key, (width, width)) - 0.5) * 0.02
        ).astype("bfloat16"),
        "to float8": lambda key: square(key).astype("float8_e4m3fn"),
        "transpose": lambda key: square(key).T,
        "reshape": lambda key: square(key).reshape(width, 8, width // 8),
        "transpose, merge and narrow": lambda key: square(key).T.reshape(-1).astype("bfloat16"),
        "transpose and regroup": lambda key: square(key).T.reshape(64, -1),
        "stack": lambda key: jnp.stack(parts(key), 1),
        "concatenate": lambda key: jnp.concatenate(parts(key)),
        "pad": lambda key: jnp.concatenate([square(key), jnp.zeros((width, 8))], 1),
        "vmap": lambda key: jax.vmap(square, out_axes=1)(random.split(key, 8)),
        "vmap, last": lambda key: jax.vmap(square, out_axes=2)(random.split(key, 8)),
        "scan": lambda key: scanned(square, random.split(key, 8), 0),
        "scan and remat": lambda key: scanned(jax.checkpoint(square), random.split(key, 8), 1),
        "scan of a stack": lambda key: scanned(
            lambda key: jnp.stack(parts(key), 1), random.split(key, 8), 2
        ),
        "scan of a constraint": lambda key: scanned(constrained, random.split(key, 8), 1),
    }


@pytest.mark.parametrize("name", steps(0))
@pytest.mark.parametrize("side", ["first", "last"])
def test_a_step_after_a_draw_needs_no_temporaries(name, side):
    fn = steps(4096)[name]
    rank = jax.eval_shape(fn, KEY).ndim
    spec = [ALL] if side == "first" else [*[None] * (rank - 1), ALL]
    if "constraint" in name:
        spec = ["x", None, "y"] if side == "first" else [None, "x", "y"]
    assert_in_place(
        jax.jit(sj.accelerate(fn), out_shardings=NamedSharding(mesh_of(), P(*spec))), KEY
    )


def test_flaxs_layers_stay_in_place_on_their_last_axis():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.DenseGeneral((8, 512), use_bias=False)(x).reshape(x.shape), None

    lifted = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
    stack = nn.scan(nn.remat(Block), length=32, **lifted)()
    init = sj.accelerate(lambda key: stack.init(key, jnp.ones((1, 4096)), None))
    sharding = NamedSharding(mesh_of(), P(None, None, None, ALL))
    assert_in_place(jax.jit(init, out_shardings=sharding), KEY)


def test_a_transposed_sampler_stays_in_place_without_accelerate():
    keys = random.split(KEY, 8)
    stack = jax.vmap(lambda key: sj.normal(key, (512, 256)), out_axes=1)
    jitted = jax.jit(stack, out_shardings=NamedSharding(mesh_of(), P("x", "y")))
    assert_in_place(jitted, keys)
    whole = [si.generate(si.Key(words), si.Normal(), (512, 256)) for words in random.key_data(keys)]
    assert_same_bits(jitted(keys), np.stack(whole, 1))


def test_steps_on_an_explicit_mesh_stay_in_place_and_keep_their_types():
    def init(key):
        draws = [LECUN(each, (512, 512), out_sharding=P("x", "y")) for each in random.split(key)]
        return jnp.stack(draws, 1).T.astype("bfloat16")

    with jax.set_mesh(mesh_of(kind=AxisType.Explicit)):
        assert_in_place(jax.jit(sj.accelerate(init)), KEY)
        ours, theirs = sj.accelerate(init)(KEY), init(KEY)
    assert ours.sharding == theirs.sharding
    assert_values(ours, theirs)


@pytest.mark.parametrize("algorithm", ["philox", "threefry"])
@pytest.mark.parametrize("drawn", THREEFRY_FLOATS)
def test_a_cast_rounds_the_drawn_value_even_past_a_bound(drawn, algorithm):
    def draw(key):
        return sj.uniform(key, (50, 41), drawn, 0.1, 0.9, algorithm=algorithm)

    def casts(key):
        return [(draw(key) * 0.3).T, *(draw(key).astype(each) for each in FLOATS)]

    with jax.enable_x64():
        for ours, theirs in zip(sj.accelerate(casts)(KEY), casts(KEY), strict=True):
            assert_same_bits(ours, theirs)


def finishes_in(fn):
    """The names of the steps that are folded into the one fill of `fn`."""
    text = jax.jit(sj.accelerate(fn)).lower(KEY).as_text()
    return re.findall(r"times|plus|clamped|cast", "".join(re.findall(r"finish = ([^,]*)", text)))


def assert_bits_of_xlas_steps(step, dtype, scale=3.0):
    """Gives the folded steps. The transpose makes folding worthwhile."""

    def draw(key):
        return sj.uniform(key, (128, 96), dtype, -scale, scale)

    def init(key):
        return step(draw(key)).T

    assert_same_bits(sj.accelerate(init)(KEY), jax.jit(step)(draw(KEY)).T)
    return finishes_in(init)


def float8(x):
    return x.astype("float8_e4m3fn")


# Each step, and what is folded of it in float32 and in the 16-bit dtypes.
ARITHMETIC = {
    "a quotient is a product with the reciprocal": (lambda x: x / 1.7, "times", "times"),
    "a constant over a draw": (lambda x: 1.7 / x, "", ""),
    "a constant less a draw": (lambda x: 1.7 - x, "times plus", "times plus"),
    "a product and a sum are fused": (lambda x: x * 0.37 + 0.11, "", ""),
    "even across a negation": (lambda x: -(x * 0.37) + 0.11, "", ""),
    "two factors are joined": (lambda x: x * 0.37 / 1.7, "", ""),
    "two addends are joined": (lambda x: x + 0.37 - 1.7, "", ""),
    "a sum and a product are not": (lambda x: (x + 0.11) * 0.37, "plus times", ""),
    "a clip parts two steps": (
        lambda x: jnp.clip(x * 0.37, -0.2, 0.3) + 1.7,
        "times clamped clamped plus",
        "",
    ),
    "a clip and a factor": (
        lambda x: jnp.clip(x, -2, 2) * -0.37,
        "clamped clamped times",
        "clamped clamped times",
    ),
    "one bound": (lambda x: jnp.minimum(0.3, x), "clamped", "clamped"),
    "lax.clamp": (
        lambda x: jax.lax.clamp(np.array(-0.3, x.dtype), x, np.array(2, x.dtype)),
        "clamped",
        "clamped",
    ),
    "a bound of zero": (lambda x: jnp.maximum(x, 0), "", ""),
    "float8": (float8, "cast", "cast"),
    "a factor and float8": (lambda x: float8(x * 0.37), "times cast", ""),
    "a factor and a widening": (lambda x: (x * 0.37).astype("float32"), "times", ""),
}


@pytest.mark.parametrize("dtype", THREEFRY_FLOATS)
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_is_folded_just_where_xla_rounds_each_step(name, dtype):
    step, in_float32, in_16_bits = ARITHMETIC[name]
    folded = assert_bits_of_xlas_steps(step, dtype)
    assert folded == (in_float32 if dtype == "float32" else in_16_bits).split()


def test_a_cast_that_may_overflow_stays_with_xla_which_makes_nans():
    assert np.isnan(jax.jit(float8)(np.float32(470)))
    assert assert_bits_of_xlas_steps(float8, "float32", scale=600) == []
    assert assert_bits_of_xlas_steps(float8, "float32", scale=448) == ["cast"]
    clipped = assert_bits_of_xlas_steps(lambda x: float8(jnp.clip(x, -448, 448)), "float32", 600)
    assert clipped == ["clamped", "clamped", "cast"]


def test_a_product_that_xla_may_flush_stays_with_it():
    assert assert_bits_of_xlas_steps(lambda x: x * 2.0**-99, "float32", scale=2.0**-25) == []


@pytest.mark.parametrize("dtype", THREEFRY_FLOATS)
def test_an_exported_program_does_the_folded_steps_with_the_same_bits(dtype):
    def init(key):
        keys = random.split(key, len(ARITHMETIC))
        draws = [sj.normal(each, (16, 24), dtype) for each in keys]
        return [step(x).T for (step, *_), x in zip(ARITHMETIC.values(), draws, strict=True)]

    allowed = map(
        jax.export.DisabledSafetyCheck.custom_call, ["shardinit_fill", "shardinit_fold_in"]
    )
    accelerated = jax.jit(sj.accelerate(init))
    exported = jax.export.export(accelerated, disabled_checks=list(allowed))(KEY)
    jax.tree.map(assert_same_bits, exported.call(KEY), accelerated(KEY))


@pytest.mark.parametrize("manual", [{"x"}, {"x", "y"}], ids=["partial", "full"])
def test_steps_fold_inside_a_shard_map(manual):
    def stage(keys):
        first, second = (random.uniform(key, (256, 256)) for key in random.split(keys[0]))
        joined = jnp.concatenate([first.T, second], 1).astype("bfloat16")
        return joined if "y" in manual else jax.lax.with_sharding_constraint(joined, P(None, "y"))

    keys = random.split(KEY, 4)
    with jax.set_mesh(mesh_of()):
        init = jax.shard_map(stage, in_specs=P("x"), out_specs=P("x"), axis_names=manual)
        assert_in_place(jax.jit(sj.accelerate(init)), keys)
        assert_same_bits(sj.accelerate(init)(keys), jax.jit(init)(keys))
        assert jax.jit(sj.accelerate(init)).trace(keys).lower(lowering_platforms=("tpu",))


def test_an_exported_program_needs_only_the_plain_calls_and_runs_on_any_mesh():
    def init(key):
        first, second = (random.uniform(each, (8, 16)) for each in random.split(key))
        return jnp.concatenate([first.T, second.T]).astype("bfloat16"), sj.normal(key, (8, 8)).T

    allowed = map(
        jax.export.DisabledSafetyCheck.custom_call, ["shardinit_fill", "shardinit_fold_in"]
    )
    exported = jax.export.export(jax.jit(sj.accelerate(init)), disabled_checks=list(allowed))(KEY)
    sharded = jax.jit(exported.call, out_shardings=NamedSharding(mesh_of(), P("x", "y")))
    jax.tree.map(assert_same_bits, sharded(KEY), init(KEY))


def test_arithmetic_on_words_stays_with_xla():
    def init(key):
        return (sj.bits(key, (4, 6)) + 1).T

    assert_same_bits(sj.accelerate(init)(KEY), init(KEY))


def test_draws_that_share_a_call_keep_their_own_meshes():
    shardings = [NamedSharding(mesh_of(), P("y", "x")), NamedSharding(mesh_of((8,)), P(None, "x"))]

    def init(key):
        return [random.uniform(each, (512, 512)) for each in random.split(key)]

    jitted = jax.jit(sj.accelerate(init), out_shardings=shardings)
    assert_in_place(jitted, KEY)
    jax.tree.map(assert_same_bits, jitted(KEY), init(KEY))


def test_many_draws_share_few_calls_for_xla_to_partition():
    def init(key):
        return [LECUN(each, (8, 8)) for each in random.split(key, 64)]

    jitted = jax.jit(sj.accelerate(init), out_shardings=NamedSharding(mesh_of(), P(ALL)))
    text = jitted.lower(KEY).as_text()
    assert text.count("custom_call") <= 4 and "slice" not in text
    jax.tree.map(assert_values, jitted(KEY), init(KEY))


def assert_values(ours, theirs):
    if JAX_HAS_OUR_NORMALS:
        assert_same_bits(ours, theirs)
    else:
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(*(np.asarray(a, "f4") for a in (ours, theirs)), 2**-6, 1e-4)


def test_an_empty_part_of_a_concatenation_does_not_overwrite_the_draw():
    def init(key):
        return jnp.concatenate([random.uniform(key, (4, 1)), jnp.zeros((4, 0))], 1).reshape(2, 2)

    assert_same_bits(sj.accelerate(init)(KEY), init(KEY))


def test_branches_with_different_constraints_still_compile():
    def draw(key, shape, spec):
        return jax.lax.with_sharding_constraint(
            random.uniform(key, shape), NamedSharding(mesh_of(), spec)
        )

    def init(key):
        branches = lambda: draw(key, (8, 16), P("x")), lambda: draw(key, (16, 8), P("y")).T
        return jax.lax.cond(random.key_data(key)[1] % 2, *branches)

    assert_same_bits(jax.jit(sj.accelerate(init))(KEY), jax.jit(init)(KEY))


def test_a_constraint_stays_before_a_reshape_that_it_cannot_pass():
    def init(key):
        sharding = NamedSharding(mesh_of(), P(ALL))
        return (
            jax.lax.with_sharding_constraint(random.uniform(key, (16,)), sharding).reshape(2, 8).T
        )

    assert_same_bits(sj.accelerate(init)(KEY), init(KEY))


@pytest.mark.parametrize("seed", range(16))
def test_any_composition_of_steps_has_the_values_of_plain_jax(seed):
    ways = [programs.sharded, [programs.eagerly, programs.under_vmap][seed % 2]]
    programs.check(seed, programs.PlainJax(), ways)
