"""What only float8 needs. The tests that go through `dtypes.FLOATS` cover the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from dtypes import FLOAT8, rounded_to
from meshes import mesh_of

pytestmark = pytest.mark.parametrize("dtype", FLOAT8)
KEY, SHAPE = jax.random.key(8), (64, 48)


def largest(dtype):
    return float(jnp.finfo(dtype).max)


def test_a_sharded_draw_is_written_in_place(dtype):
    def init(key):
        return sj.initializers.normal(0.02)(key, (1024, 2048), dtype)

    fill = jax.jit(init, out_shardings=NamedSharding(mesh_of(), P("x", "y"))).lower(KEY).compile()
    assert fill.memory_analysis().temp_size_in_bytes < 4096
    assert_same_bits(fill(KEY), si.generate(8, si.Normal(0, 0.02), (1024, 2048)).astype(dtype))


def test_every_route_saturates_as_the_kernels_do(dtype):
    std = 2.0 ** np.floor(np.log2(largest(dtype)))
    expected = rounded_to(dtype, si.generate(8, si.Normal(0, std), SHAPE))
    assert (abs(expected.astype("f4")) == largest(dtype)).mean() > 0.05

    def init(key, std=std):
        return sj.initializers.normal(std)(key, SHAPE, dtype)

    assert_same_bits(init(KEY), expected)
    assert_same_bits(jax.jit(init)(KEY, std), expected)
    portable = jax.jit(init).trace(KEY).lower(lowering_platforms=("tpu",))
    assert "@shardinit" not in portable.as_text()
    assert_same_bits(portable.compile()(KEY), expected)


@pytest.mark.parametrize(("low", "high"), [(0.26, 1), (-1e6, 1e6)])
def test_traced_bounds_hold(dtype, low, high):
    values = jax.jit(lambda *bounds: sj.uniform(KEY, SHAPE, dtype, *bounds))(low, high)
    assert_same_bits(values, si.generate(8, si.Uniform(low, high), SHAPE, dtype))


def test_threefry_names_the_algorithm_that_works(dtype):
    with pytest.raises(ValueError, match="use algorithm 'philox'"):
        sj.normal(KEY, SHAPE, dtype, algorithm="threefry")


def test_accelerate_replaces_a_whole_draw_only_under_strict_philox(dtype):
    def init(key):
        return jax.random.normal(key, SHAPE, dtype)

    assert_same_bits(sj.accelerate(init, algorithm="philox")(KEY), init(KEY))
    keeping_jaxs_values = sj.accelerate(init, strict=True)
    assert [call.only_bits for call in keeping_jaxs_values.report(KEY).replaced] == [True]
    assert_same_bits(keeping_jaxs_values(KEY), init(KEY))
    ours = sj.accelerate(init, algorithm="philox", strict=True)(KEY)
    assert_same_bits(ours, si.generate(8, si.Normal(), SHAPE, dtype))


def test_accelerate_leaves_a_cast_that_overflows_to_jax(dtype):
    def init(key):
        return jax.random.uniform(key, SHAPE, "float32", 0, 2 * largest(dtype)).astype(dtype)

    assert not np.isfinite(np.asarray(init(KEY), "f4")).all()
    assert_same_bits(sj.accelerate(init)(KEY), init(KEY))
