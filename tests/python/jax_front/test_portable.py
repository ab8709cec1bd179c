"""What is lowered for platforms without kernels, run on the CPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import stats

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from dtypes import FLOATS
from meshes import COLLECTIVE, mesh_of
from shardinit.jax._primitive import _portable
from shardinit.jax._primitive._fill_spec import FillSpec

KEY = jax.random.key(4)
SHAPE = (24, 50)


def compiled_for(platform, fn, *arguments, **options):
    """The other platform's program, which has only operations that the CPU has too."""
    lowered = jax.jit(fn, **options).trace(*arguments).lower(lowering_platforms=(platform,))
    assert "@shardinit" not in lowered.as_text()
    return lowered.compile()


@pytest.mark.parametrize(("platform", "algorithm"), [("tpu", "philox"), ("rocm", "threefry")])
def test_the_words_are_exact(platform, algorithm):
    def bits(key):
        return sj.bits(key, SHAPE, algorithm=algorithm)

    if platform == "rocm":
        assert (
            "@shardinit"
            not in jax.jit(bits).trace(KEY).lower(lowering_platforms=("rocm",)).as_text()
        )
    words = compiled_for("tpu", bits, KEY)(KEY)
    assert_same_bits(words, si.generate(4, si.Bits(), SHAPE, algorithm=algorithm))


def test_the_words_are_exact_past_index_2_to_the_32():
    shape, corner = (2**15 + 1, 3**11, 7), np.s_[-3:, -5:]
    words = jax.jit(
        lambda key: _portable.philox_words(key, *(x[corner] for x in _portable._index(shape)))
    )
    assert_same_bits(words(KEY), si.generate(4, si.Bits(), shape, index=corner))


@pytest.mark.parametrize(
    ("lower", "upper"), [(-np.inf, np.inf), (-2, 2), (0, 0.01), (3, np.inf), (-10, -9.5), (9.9, 12)]
)
def test_normals_have_the_documented_accuracy(lower, upper):
    ends = np.unique(np.geomspace(1, 2**31, 2000).astype("u4")) - 1
    words = np.concatenate([ends, ~ends, si.generate(0, si.Bits(), 50_000)])
    draw = FillSpec.of(si.TruncatedNormal(0, 1, lower, upper), (), "float32", "philox")
    values = jax.jit(_portable.philox_values, static_argnums=1)(words, draw)
    exact = stats.truncnorm.ppf((words + 0.5) / 2**32, lower, upper)
    assert np.max(np.abs(values - exact) / np.maximum(1, np.abs(exact))) <= 4e-6
    assert lower <= values.min() and values.max() <= upper


@pytest.mark.parametrize("dtype", [name for name in FLOATS if name != "float64"])
@pytest.mark.parametrize("dist", [si.Uniform(-0.3, 0.7), si.Uniform(2, 2), si.Normal(5, 0.02)])
def test_values_are_the_kernels_but_for_rounding(dist, dtype):
    words = si.generate(4, si.Bits(), 50_000)
    values = _portable.philox_values(jnp.asarray(words), FillSpec.of(dist, (), dtype, "philox"))
    kernels = si.generate(4, dist, 50_000, dtype)
    tolerance = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(*(np.asarray(x, "f8") for x in (values, kernels)), tolerance, 2**-22)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_draw_needs_no_collective_and_no_whole_array(kind):
    def init(key):
        return sj.initializers.lecun_normal()(key, (4096, 4096), out_sharding=P("x", "y"))

    with jax.set_mesh(mesh_of(kind=kind)):
        compiled = compiled_for("tpu", init, KEY)
    assert not COLLECTIVE.search(compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 4


def test_accelerate_keeps_jaxs_own_draws_through_every_folded_step():
    def init(key):
        first, second, third = jax.random.split(key, 3)
        layers = jax.vmap(lambda key: jax.random.uniform(key, (8, 6)), out_axes=1)
        parts = [layers(jax.random.split(first, 2)).reshape(8, 12), jnp.ones((8, 2))]
        parts.append((jax.random.normal(second, (4, 8)) + 1).T)
        return jnp.concatenate(parts, 1), nn.Dense(8).init(third, jnp.ones(8))

    ours = compiled_for(
        "tpu", sj.accelerate(init), KEY, out_shardings=NamedSharding(mesh_of(), P("x"))
    )
    for a, b in zip(*map(jax.tree.leaves, (ours(KEY), jax.jit(init)(KEY))), strict=True):
        assert_same_bits(a, b)
