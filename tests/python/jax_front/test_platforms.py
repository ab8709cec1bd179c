"""What happens where XLA cannot use our kernels. tests/ptx has the GPUs that cannot run them."""

from processes import run_code


def test_a_build_without_cuda_leaves_threefry_to_jax_and_refuses_philox():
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


def test_a_jaxlib_that_refuses_our_ffi_version_fails_the_import_and_spares_jax():
    """Our handlers are made to report a version that XLA does not take."""
    code = """
        import ctypes, jax, pytest
        from shardinit import _core

        Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ours = Handler(address_of(_core.cpu_handlers()["fold_in"]["execute"], None))

        @Handler
        def with_another_version(frame):
            error = ours(frame)
            # From the call frame to its extension, and from that to the handler's metadata.
            extension = ctypes.c_void_p.from_address(frame + 8).value
            metadata = ctypes.c_void_p.from_address(extension + 24).value
            ctypes.c_int.from_address(metadata + 24).value = -1
            return error

        stages = {"execute": jax.ffi.pycapsule(with_another_version)}
        _core.cpu_handlers = lambda: {"fold_in": stages}
        with pytest.raises(ImportError, match="no longer takes the FFI.*newer shardinit.*-1"):
            import shardinit.jax
        print(jax.numpy.ones(2).sum())
    """
    assert run_code(code) == "2.0\n"
