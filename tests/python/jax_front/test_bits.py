"""Of a draw that no kernel makes whole, `accelerate` replaces the bits, and keeps JAX's values."""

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
from jax_front.programs import POISSON_IS_A_PRIMITIVE
from meshes import COLLECTIVE, assert_in_place, mesh_of
from processes import run_code

KEY = random.key(11)
SHAPE = (16, 24)
SHARDING = NamedSharding(mesh_of(), P("x", "y"))


def integers(key, shape=SHAPE, **options):
    return random.randint(key, shape, -127, 128, "int8", **options)


DRAWS = {
    "8 bits": lambda key: random.bits(key, SHAPE, "uint8"),
    "16 bits": lambda key: random.bits(key, SHAPE, "uint16"),
    "32 bits": lambda key: random.bits(key, SHAPE[::-1], "uint32").T,
    "64 bits": lambda key: random.bits(key, SHAPE, "uint64"),
    "integers": integers,
    "bernoulli": lambda key: random.bernoulli(key, np.float32(0.3), SHAPE),
    "varying bounds": lambda key: random.uniform(key, SHAPE, "float32", jnp.arange(24.0), 30),
    "float64": lambda key: random.uniform(key, SHAPE, "float64"),
    "orthogonal": lambda key: jax.nn.initializers.orthogonal()(key, SHAPE, "float32"),
    "poisson": lambda key: random.poisson(key, 3.0, SHAPE),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_the_kernels_bits_and_jaxs_values_even_with_philox(name):
    with jax.enable_x64():
        accelerated = sj.accelerate(DRAWS[name], algorithm="philox")
        report = accelerated.report(KEY)
        if name == "poisson" and POISSON_IS_A_PRIMITIVE:
            assert [call.operation for call in report.kept] == ["poisson"]
            return
        assert [call.only_bits for call in report.replaced] == [True] and not report.kept
        lowered = jax.jit(accelerated, out_shardings=SHARDING).lower(KEY)
        assert "@shardinit_fill" in lowered.as_text() and "threefry2x32" not in lowered.as_text()
        stock = jax.jit(DRAWS[name], out_shardings=SHARDING)
        assert_same_bits(lowered.compile()(KEY), stock(KEY))


@pytest.mark.parametrize("instruction_set", sorted({"scalar", si.info()["instruction_set"]}))
def test_64_bits_are_jaxs_in_long_and_in_short_runs(instruction_set):
    code = """
        import jax, numpy as np, shardinit.jax as sj

        jax.config.update("jax_enable_x64", True)
        rows = lambda key: jax.random.bits(key, (3, 1001))
        both = lambda key: (rows(key), jax.random.bits(key, (1001, 3)).T)
        key = jax.random.key(1)
        long_runs, short_runs = sj.accelerate(both, strict=True)(key)
        expected = np.asarray(rows(key))
        print(np.array_equal(long_runs, expected))
        print(np.array_equal(short_runs, expected.reshape(1001, 3).T))
    """
    assert run_code(code, SHARDINIT_ISA=instruction_set, XLA_FLAGS="") == "True\nTrue\n"


def test_bits_follow_a_shard_map_and_an_explicit_mesh():
    def init(key):
        keys = jax.sharding.reshard(random.split(key, 4), P("x"))
        stage = jax.shard_map(lambda own: random.bits(own[0], SHAPE), out_specs=P("x"))
        return stage(keys), integers(key, out_sharding=P("x", "y"))

    with jax.enable_x64(), jax.set_mesh(mesh_of(kind=AxisType.Explicit)):
        ours, theirs = sj.accelerate(init, strict=True)(KEY), jax.jit(init)(KEY)
    jax.tree.map(assert_same_bits, ours, theirs)
    assert ours[1].sharding.spec == P("x", "y")


def test_a_varying_bound_can_be_differentiated():
    def total(bound, key):
        return random.uniform(key, SHAPE, maxval=bound).max()

    slope = jax.grad(sj.accelerate(total, strict=True))(2.0, KEY)
    assert slope == random.uniform(KEY, SHAPE).max()


def test_32_bits_are_written_in_place():
    bits = sj.accelerate(lambda key: random.bits(key, (4096, 4096)))
    assert_in_place(jax.jit(bits, out_shardings=SHARDING), KEY)


@pytest.mark.parametrize("name", ["8 bits", "32 bits", "bernoulli", "integers"])
def test_a_draw_needs_no_more_temporaries_than_jaxs(name):
    ours, stock = (
        jax.jit(draw).lower(KEY).compile().memory_analysis().temp_size_in_bytes
        for draw in (sj.accelerate(DRAWS[name], strict=True), DRAWS[name])
    )
    assert ours <= stock


@pytest.mark.parametrize(
    ("layer", "words"),
    [(integers, 2), (random.exponential, 1), (lambda *given: random.bits(*given).astype("i4"), 1)],
)
def test_many_layers_hold_the_bits_of_one(layer, words):
    init = sj.accelerate(lambda key: [layer(own, (512, 512)) for own in random.split(key, 8)])
    program = jax.jit(init, out_shardings=SHARDING).lower(KEY).compile()
    assert program.memory_analysis().temp_size_in_bytes < (words + 0.1) * 512 * 512 * 4 / 8


@pytest.mark.skipif(POISSON_IS_A_PRIMITIVE, reason="this JAX does not show the loop")
def test_a_loop_that_poisson_does_not_need_costs_no_memory():
    counts = sj.accelerate(lambda key: random.poisson(key, 3.0, (512, 512)))
    program = jax.jit(counts, out_shardings=SHARDING).lower(KEY).compile()
    assert program.memory_analysis().temp_size_in_bytes < 512 * 512 * 4


def test_sharded_keys_are_not_gathered():
    keys = jax.device_put(random.split(KEY, 4), NamedSharding(mesh_of(), P("x")))
    stack = jax.jit(sj.accelerate(jax.vmap(integers)), out_shardings=SHARDING)
    assert not COLLECTIVE.search(stack.lower(keys).compile().as_text())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_bits_stay_with_jax_where_xla_fuses_them_and_the_report_says_so(platform):
    def init(key):
        return integers(key), random.bits(key, SHAPE, "uint64")

    with jax.enable_x64():
        accelerated = sj.accelerate(init, strict=True)
        lowered = jax.jit(accelerated).trace(KEY).lower(lowering_platforms=(platform,))
        assert "@shardinit_fill" not in lowered.as_text()
        assert "left with JAX on a GPU, which needs no buffer: 2" in str(accelerated.report(KEY))


def test_an_exported_program_has_jaxs_bits_and_needs_no_call_of_ours():
    def init(key):
        return random.bernoulli(key, 0.3, SHAPE), random.bits(key, SHAPE, "uint64")

    with jax.enable_x64():
        exported = jax.export.export(jax.jit(sj.accelerate(init)))(KEY)
        jax.tree.map(assert_same_bits, exported.call(KEY), init(KEY))


def test_philox_leaves_the_bits_of_another_kind_of_key_with_jax():
    key = random.key(11, impl="rbg")
    accelerated = sj.accelerate(integers, algorithm="philox")
    assert "its key is key<rbg>" in str(accelerated.report(key))
    assert_same_bits(accelerated(key), integers(key))
