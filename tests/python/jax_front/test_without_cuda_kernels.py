"""A build without the CUDA kernels leaves `threefry` to JAX, and refuses `philox`."""

from processes import run_code


def test_a_program_for_a_gpu_has_jaxs_own_draws_or_an_error():
    code = """
        from shardinit import _core

        _core.cuda_is_built = lambda: False

        import jax, numpy as np, pytest
        import shardinit as si, shardinit.jax as sj

        def init(key):
            first, second = jax.random.split(jax.random.fold_in(key, 3))
            weight = (jax.random.normal(first, (64, 48)) * 0.5).T.astype("bfloat16")
            return weight, jax.random.uniform(second, (4096,))

        def for_a_gpu(function):
            return jax.jit(function).trace(key).lower(lowering_platforms=("cuda",))

        key = jax.random.key(1)
        assert "@shardinit" in jax.jit(sj.accelerate(init)).lower(key).as_text()
        with pytest.warns(si.NoKernelsWarning, match="JAX itself .*SHARDINIT_CUDA=ON"):
            lowered = for_a_gpu(sj.accelerate(init))
        assert "@shardinit" not in lowered.as_text()
        for made, expected in zip(lowered.compile()(key), jax.jit(init)(key), strict=True):
            np.testing.assert_array_equal(made, expected)

        with pytest.raises(RuntimeError, match="SHARDINIT_CUDA=ON"):
            for_a_gpu(sj.accelerate(init, algorithm="philox"))
        print("checked")
    """
    assert run_code(code) == "checked\n"
