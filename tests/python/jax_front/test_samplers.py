import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from dtypes import FLOATS
from shardinit.jax._primitive import _ffi, _fill_spec, _platforms

KEY = jax.random.key(5)
SHAPE = (24, 40)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("sample", "dist"),
    [
        (lambda dtype: sj.uniform(KEY, SHAPE, dtype, -1, 3), si.Uniform(-1, 3)),
        (lambda dtype: sj.normal(KEY, SHAPE, dtype), si.Normal()),
        (
            lambda dtype: sj.truncated_normal(KEY, 1, np.inf, SHAPE, dtype),
            si.TruncatedNormal(0, 1, 1, np.inf),
        ),
        (lambda dtype: sj.initializers.uniform(0.1)(KEY, SHAPE, dtype), si.Uniform(0, 0.1)),
        (lambda dtype: sj.initializers.normal(1e-39, dtype)(KEY, SHAPE), si.Normal(0, 1e-39)),
        (
            lambda dtype: sj.initializers.truncated_normal(0.02)(KEY, SHAPE, dtype),
            si.TruncatedNormal(0, 0.02),
        ),
        (
            lambda dtype: sj.initializers.he_uniform()(KEY, SHAPE, dtype),
            si.VarianceScaling(2, "fan_in", "uniform"),
        ),
    ],
)
def test_values_equal_numpys(sample, dist, dtype):
    with jax.enable_x64(dtype == "float64"):
        assert_same_bits(sample(dtype), si.generate(5, dist, SHAPE, dtype))


def test_every_initializer_of_jax_is_here_with_its_signature():
    for name in (name for name in dir(jax.nn.initializers) if name.islower() and name[0] != "_"):
        ours, theirs = (
            inspect.signature(getattr(m, name)).parameters
            for m in (sj.initializers, jax.nn.initializers)
        )
        defaults = [
            [(p.name, p.default) for p in each.values() if p.name != "algorithm"]
            for each in (ours, theirs)
        ]
        assert defaults[0] == defaults[1], name


def test_default_dtypes_are_jaxs():
    assert sj.normal(KEY).dtype == jnp.float32
    with pytest.warns(UserWarning, match="float64"):
        assert sj.normal(KEY, (), "float64").dtype == jnp.float32
    with jax.enable_x64():
        assert sj.normal(KEY).dtype == jnp.float64


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), 7])
def test_empty_and_scalar_shapes_work(shape):
    assert_same_bits(sj.normal(KEY, shape), si.generate(5, si.Normal(), shape))
    assert jax.vmap(lambda key: sj.normal(key, shape))(jax.random.split(KEY, 0)).size == 0


def test_every_kind_of_key_works():
    for key in (jax.random.PRNGKey(5), np.array([0, 5], "u4"), si.key(5), 5):
        assert_same_bits(sj.normal(key, SHAPE), sj.normal(KEY, SHAPE))
    assert si.key(5).fold_in(2**32 - 1) == si.Key(
        jax.random.key_data(jax.random.fold_in(KEY, 2**32 - 1))
    )


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_an_rbg_key_has_its_last_two_words_folded_in(impl):
    key = jax.random.wrap_key_data(np.array([1, 2, 3, 4], "u4"), impl=impl)
    expected = si.generate(si.Key((1, 2)).fold_in(3).fold_in(4), si.Normal(), SHAPE)
    assert_same_bits(jax.jit(sj.normal, static_argnums=1)(key, SHAPE), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_traced_and_array_scales_work(dtype):
    standard = si.generate(5, si.Normal(), SHAPE)
    columns = np.linspace(1, 2, 40, dtype="f4")
    traced = jax.jit(lambda std: sj.initializers.normal(std)(KEY, SHAPE, dtype))(0.02)
    assert_same_bits(traced, (standard * np.float32(0.02)).astype(dtype))
    assert_same_bits(
        sj.initializers.normal(columns)(KEY, SHAPE, dtype), (standard * columns).astype(dtype)
    )
    scaled = jax.jit(lambda s: sj.initializers.variance_scaling(s, "fan_in", "normal")(KEY, SHAPE))(
        6.0
    )
    np.testing.assert_allclose(scaled, standard / 2, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_traced_uniform_bounds_are_kept(dtype):
    values = jax.jit(lambda low, high: sj.uniform(KEY, (9999,), dtype, low, high))(1.001, 2.0)
    static = sj.uniform(KEY, (9999,), dtype, 1.001, 2.0)
    assert np.float32(1.001) <= float(values.min()) and values.max() < 2
    np.testing.assert_allclose(
        values.astype("f4"), static.astype("f4"), rtol=2 * float(jnp.finfo(dtype).eps)
    )
    slope = jax.grad(lambda high: sj.uniform(KEY, (9999,), maxval=high).mean())(2.0)
    assert slope == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (
            TypeError,
            "use jax.random.truncated_normal",
            lambda: jax.jit(lambda b: sj.truncated_normal(KEY, -b, b))(2.0),
        ),
        (TypeError, "single numbers", lambda: sj.truncated_normal(KEY, np.zeros(3), 2)),
        (TypeError, "complex64 is not supported", lambda: sj.normal(KEY, (2,), "complex64")),
        (TypeError, "int32 is not supported", lambda: sj.uniform(KEY, (2,), "int32")),
        (TypeError, "jax.vmap", lambda: sj.normal(jax.random.split(KEY), (2,))),
        (ValueError, "std must not be negative", lambda: sj.initializers.normal(-1.0)),
        (ValueError, "broadcast to", lambda: sj.uniform(KEY, (2,), maxval=np.ones((3, 2)))),
        (ValueError, "needs a mesh", lambda: sj.normal(KEY, (8,), out_sharding=P("x"))),
        (ValueError, "read-only", lambda: si.fill(jnp.zeros(3), 0, si.Normal())),
        (ImportError, "needs jaxlib 0.10.2", lambda: _platforms.check_jaxlib("0.9.11", "0.10.2")),
    ],
)
def test_what_cannot_work_says_what_to_do(error, words, call):
    with pytest.raises(error, match=words):
        call()


def test_lowering_for_cuda_works_or_says_how_to_get_it():
    traced = jax.jit(sj.normal).trace(KEY)
    if si.info()["cuda"]:
        assert "shardinit_fill" in traced.lower(lowering_platforms=("cuda",)).as_text()
    else:
        with pytest.raises(RuntimeError, match="SHARDINIT_CUDA=ON"):
            traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("unknown distribution family", {"family": np.int32(99)}),
        ("'family' is missing or has the wrong type", {"family": "normal"}),
        ("'scale' is missing", {"scale": None}),
        ("std must be finite", {"scale": np.float64("nan")}),
        ("'philox' or 'threefry'", {"algorithm": "pcg"}),
        ("negative size", {"shape": np.array([-4, 4])}),
        ("exceeds global shape", {"shape": np.array([2, 2])}),
        ("has rank", {"shape": np.array([16])}),
        ("last dimension of 2", {"keys": np.zeros(3, "u4")}),
        ("does not start with", {"keys": np.zeros((9, 2), "u4")}),
        ("origin must have shape", {"origin": np.zeros(1, "u4")}),
        ("dtype", {"keys": np.zeros(2, "f4")}),
        ("not an order of the axes", {"order": np.array([1, 1])}),
        ("do not lie in the result", {"start": np.array([1, 0])}),
        ("have no row 2", {"rows": np.array([2]), "keys": np.zeros((2, 2), "u4")}),
        ("results for rows", {"rows": np.array([0, 1]), "keys": np.zeros((2, 2), "u4")}),
        ("result's dtype", {"dtype": "int8"}),
    ],
)
def test_a_malformed_custom_call_is_an_error_and_not_a_crash(words, change):
    valid = _fill_spec.FillSpec.of(si.Normal(), (4, 4), "float32", "philox").attributes()
    given = {
        "keys": np.zeros(2, "u4"),
        "origin": np.zeros(2, "u4"),
        "dtype": "float32",
        **valid,
        **change,
    }
    given = {name: value for name, value in given.items() if value is not None}
    call = jax.ffi.ffi_call(_ffi.FILL_SHARD, jax.ShapeDtypeStruct((4, 4), given.pop("dtype")))
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        call(given.pop("keys"), given.pop("origin"), **given).block_until_ready()


def test_a_malformed_key_derivation_is_an_error():
    call = jax.ffi.ffi_call(_ffi.FOLD_IN, jax.ShapeDtypeStruct((9, 2), "uint32"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="must have one shape"):
        call(np.zeros((3, 2), "u4"), np.zeros(3, "u4")).block_until_ready()


@pytest.mark.parametrize("name", ["normal", "he_uniform", "lecun_normal"])
def test_complex_initializers_have_jaxs_distributions(name):
    arguments = (KEY, (200, 300), "complex64")
    theirs = getattr(jax.nn.initializers, name)()(*arguments)
    same, other = (
        getattr(sj.initializers, name)(algorithm=each)(*arguments)
        for each in ("threefry", "philox")
    )
    assert same.dtype == other.dtype == theirs.dtype
    np.testing.assert_allclose(same, theirs, rtol=1e-4, atol=1e-4 * float(theirs.std()))
    assert float(other.std()) == pytest.approx(float(theirs.std()), rel=0.02)
    with pytest.raises(TypeError, match="as in JAX"):
        sj.initializers.uniform()(*arguments)


def test_a_repeated_request_tells_the_zeros_apart():
    for value in (0.0, -0.0, 0.0):
        spec = _fill_spec.FillSpec.of(si.Constant(value), (2,), "float32", "philox")
        assert np.signbit(spec.resolved.shift) == np.signbit(value)


def test_an_algorithm_that_is_no_string_is_named():
    with pytest.raises(TypeError, match=r"algorithm must be .* not \['x'\]"):
        sj.normal(0, (2,), algorithm=["x"])
