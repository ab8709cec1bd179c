"""The GPU against the CPU, through JAX, PyTorch and CuPy: what `shardinit check` leaves out.

gpu-check runs the tests with "pytorch" in their names apart from the rest.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import shardinit as si
from bitwise import assert_same_bits
from processes import ROOT, run_code, run_python

INFO = si.info()
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]

needs_gpu = pytest.mark.skipif(INFO["cuda_devices"] == 0, reason="needs a GPU")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def platform(request):
    """The tests run on the CPU too, so that they cannot rot while there is no GPU."""
    return request.param


@pytest.fixture
def jax(platform):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices(platform)[0]):
        yield jax


@pytest.mark.skipif(not INFO["cuda"], reason="needs a build with the CUDA Toolkit")
def test_the_sharded_layer_compiles_in_place_for_eight_gpus():
    """This needs no GPU. ./dev test keeps the plugin apart, as it complains where there is none."""
    apart = os.getenv("SHARDINIT_CUDA_PLUGIN", str(ROOT / "build/cuda-plugin"))
    plugin = [] if INFO["cuda_devices"] else [apart]
    script = Path(__file__).with_name("gpu_compile.py")
    path = os.pathsep.join([*plugin, os.getenv("PYTHONPATH", ".")])
    assert run_python(script, JAX_PLATFORMS="cpu", PYTHONPATH=path) == "checked\n"


def test_info_has_either_devices_or_a_problem():
    assert (INFO["cuda_devices"] == 0) == bool(INFO["cuda_problem"])


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_in_jax_has_numpys_bytes(jax, platform, dtype):
    import shardinit.jax as sj

    sharding = jax.sharding.SingleDeviceSharding(jax.devices(platform)[0])
    tree = {"weight": jax.ShapeDtypeStruct((1001, 333), dtype, sharding=sharding)}
    dist = si.Normal(std=200)  # Wide enough to saturate float8_e4m3fn.
    made = sj.materialize(tree, si.key(1), {"*": dist}, algorithm="philox")["weight"]
    assert_same_bits(made, si.generate(si.key(1).fold_in("weight"), dist, made.shape, dtype))


def test_keys_derived_on_the_device_feed_stacked_fills(jax, platform):
    import shardinit.jax as sj

    def init(key):
        keys = jax.random.split(jax.random.fold_in(key, 7), 5)
        return jax.vmap(lambda key: jax.random.normal(key, (33, 65)))(keys)

    stacked = sj.accelerate(init)(jax.random.key(1))
    assert stacked.device == jax.devices(platform)[0]
    keys = [si.key(1).fold_in(7).fold_in(i) for i in range(5)]
    assert_same_bits(
        stacked,
        np.stack([si.generate(k, si.Normal(), (33, 65), algorithm="threefry") for k in keys]),
    )


def test_a_shard_reads_its_origin_from_the_device(jax):
    from shardinit.jax._primitive import _ffi, _fill_spec

    shape = (2**20, 2**20)
    spec = _fill_spec.FillSpec.of(si.Normal(), shape, "float32", "philox")
    call = jax.ffi.ffi_call(_ffi.FILL_SHARD, jax.ShapeDtypeStruct((4, 64), "float32"))
    shard = call(np.array([0, 5], "u4"), np.array([3, 9], "u4"), **spec.attributes())
    assert_same_bits(shard, si.generate(5, si.Normal(), shape, index=np.s_[36864:36868, 3:67]))


@needs_gpu
@pytest.mark.parametrize("dtype", FLOAT8)
@pytest.mark.parametrize("std", [1e-4, 0.02, 3e4], ids=["subnormal", "usual", "saturating"])
def test_float8_in_pytorch_has_the_cpus_bytes(torch, dtype, std):
    def made(device):
        memory = torch.zeros(1001, 333, dtype=torch.uint8, device=device)
        tensor = memory.view(getattr(torch, dtype))
        si.fill(tensor[:500, 3:], 1, si.Normal(std=std))
        si.fill(tensor[501:].T, 2, si.TruncatedNormal(std=std))
        return memory

    assert_same_bits(made("cuda"), made("cpu"))


@needs_gpu
def test_a_fill_is_ordered_on_pytorchs_stream_on_every_device(torch):
    for device in range(torch.cuda.device_count()):
        tensor = torch.empty(4096, 4096, device=device)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            for _ in range(200):
                tensor.zero_()
            doubled = si.fill(tensor.T, 1, si.Normal()) * 2
        torch.cuda.synchronize(device)
        assert_same_bits(doubled.contiguous(), si.generate(1, si.Normal(), (4096, 4096)) * 2)


@needs_gpu
def test_a_pytorch_model_has_the_cpus_weights(torch):
    import shardinit.torch as st
    import transformer

    on_gpu, on_cpu = (
        st.materialize(transformer.on_meta(), 1, device=d, reset_parameters=True)
        for d in ("cuda", "cpu")
    )
    for name, weight in on_gpu.named_parameters():
        assert weight.is_cuda
        assert_same_bits(weight, on_cpu.get_parameter(name))


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_recorded_pytorch_model_has_the_cpus_weights(torch, dtype):
    import shardinit.torch as st
    from torch_models import Eccentric, assert_same_model

    def rescale(module):
        for weight in module.parameters(recurse=False):
            weight.div_(3).add_(0.1).mul_(0.7)

    def made(device):
        model = st.deferred(Eccentric).to(getattr(torch, dtype))
        return st.materialize(model, 1, device=device, init_fn=rescale)

    on_gpu = made("cuda")
    assert on_gpu.mask.is_cuda
    assert_same_model(on_gpu, made("cpu"))


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", *FLOAT8])
def test_a_recorded_gpt_in_pytorch_has_the_cpus_weights(torch, dtype):
    import shardinit.torch as st
    from torch_models import GPT

    def made(device):
        model = st.deferred(GPT, width=256).to(getattr(torch, dtype))
        return st.materialize(model, 1, device=device)

    on_gpu, on_cpu = made("cuda"), made("cpu")
    assert on_gpu.embed.weight is on_gpu.head.weight
    for name, weight in on_gpu.named_parameters():
        assert weight.is_cuda
        assert_same_bits(weight, on_cpu.get_parameter(name))


@needs_gpu
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_pytorch_graph_captures_the_first_fill_after_info_and_a_fork(allocator):
    code = """
        import os
        import shardinit as si

        assert si.info()["cuda_devices"] > 0
        if os.fork() > 0:
            os._exit(os.wait()[1] != 0)

        import torch
        from bitwise import assert_same_bits

        tensor, graph = torch.zeros(10000, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            si.fill(tensor, 1, si.Normal())
        assert not tensor.any()
        graph.replay()
        assert_same_bits(tensor, si.generate(1, si.Normal(), 10000))
    """
    run_code(code, PYTORCH_CUDA_ALLOC_CONF=allocator)


@needs_gpu
def test_a_fill_is_ordered_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        values = si.fill(cupy.zeros(2**24, "float32"), 1, si.Normal()).get()
    assert_same_bits(values, si.generate(1, si.Normal(), 2**24))


@pytest.mark.parametrize(
    ("interface", "stream"), [({"stream": 77}, 77), ({"stream": None}, 1), ({}, 1)]
)
def test_a_cuda_producer_is_asked_for_its_own_stream(interface, stream):
    from shardinit import _arrays

    class Producer:
        __cuda_array_interface__ = interface

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, stream, **_):
            return f"capsule for {stream}"

    assert _arrays.export(Producer()) == (f"capsule for {stream}", stream)
