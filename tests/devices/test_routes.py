"""Where our kernels cannot run, or give other values, the CPU's come in bounded pieces."""

import warnings

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
from accelerator import CPU, TYPE, assert_same_values, backend
from bitwise import assert_same_bits
from shardinit import _core
from shardinit._check import with_torch
from shardinit.torch._fill import _devices, _pieces
from shardinit.torch._sharding._layouts import row_major

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def model_on(device, dtype=None):
    def build():
        linears = [nn.Linear(256, 256, bias=False, dtype=dtype) for _ in range(4)]
        return nn.Sequential(*linears, nn.Embedding(300, 100, dtype=dtype))

    return st.materialize(st.deferred(build), 0, device=device)


def test_each_kernel_is_checked_once_on_a_few_elements(gpu):
    model_on(TYPE)
    assert gpu.on_device == 5
    assert len(gpu.on_cpu) == 2 * 3 and max(gpu.on_cpu) <= 8192  # a uniform's, and a normal's
    model_on(TYPE)
    assert len(gpu.on_cpu) == 2 * 3
    model_on(TYPE, torch.bfloat16)
    assert len(gpu.on_cpu) == 4 * 3


def test_other_bounds_and_factors_need_no_new_check_but_other_steps_do(gpu):
    def checks_after(compute):
        model = st.deferred(lambda: nn.ParameterList([compute(n) for n in range(2, 6)]))
        st.materialize(model, 0, device=TYPE)
        return len(gpu.on_cpu) // 3

    assert checks_after(lambda n: torch.empty(100, 100).uniform_(-1 / n, 1 / n)) == 1
    assert checks_after(lambda n: torch.randn(100, 100) * n) == 2
    assert checks_after(lambda n: torch.randn(100, 100) * n + n) == 3


def test_the_check_of_an_installation_does_not_take_the_cpus_values(gpu):
    assert "match" in with_torch.Checker()._check_model(TYPE)
    _devices._trusted.clear()
    gpu.fault = torch.Tensor.neg_
    with warnings.catch_warnings(action="ignore"), pytest.raises(si.KernelMismatchWarning):
        with_torch.Checker()._check_model(TYPE)


def test_a_model_of_small_tensors_waits_once_for_each_kernel(gpu, monkeypatch):
    waits, copy = [], torch.Tensor.copy_

    def noting(out, source, **options):
        waits.extend([source] if out.is_cpu and not source.is_cpu else [])
        return copy(out, source, **options)

    model = st.deferred(lambda: nn.Sequential(*(nn.Linear(n, 3) for n in range(1, 20))))
    monkeypatch.setattr(torch.Tensor, "copy_", noting)
    st.materialize(model, 0, device=TYPE)
    assert len(waits) == 1


def test_a_fault_that_only_a_large_fill_shows_is_caught_after_a_small_one(gpu):
    def build():
        return nn.Sequential(nn.Embedding(2, 2), nn.Embedding(100, 100))

    gpu.fault = lambda out: out.view(-1)[1000:].zero_()
    with pytest.warns(si.KernelMismatchWarning):
        model = st.materialize(st.deferred(build), 0, device=TYPE)
    assert_same_values(model, st.materialize(st.deferred(build), 0))


def test_a_single_fill_is_never_read_back(gpu):
    st.normal_(torch.empty(100, 100, device=TYPE), key=0)
    assert (gpu.on_device, gpu.on_cpu) == (1, [])


FAULTS = {
    "the first element": lambda out: out[0, 0].neg_(),
    "the last element": lambda out: out[-1, -1].neg_(),
    "the last bit of all": lambda out: out.view(torch.int32).bitwise_xor_(1),
    "one in 500": lambda out: out.view(-1)[499::500].zero_(),
    "a later kernel alone": lambda out: out.shape == (300, 100) and out.mul_(2),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_the_weights_are_right(gpu, fault):
    gpu.fault = FAULTS[fault]
    with pytest.warns(si.KernelMismatchWarning, match="`shardinit check`") as caught:
        model = model_on(TYPE)
    assert len(caught) == 1
    assert_same_values(model, model_on(CPU))

    launches = gpu.on_device
    tensor = st.normal_(torch.empty(300, 100, device=TYPE), key=0)
    assert gpu.on_device == launches
    assert_same_bits(tensor, si.generate(0, si.Normal(), (300, 100)))


@pytest.mark.parametrize("when", ["before a launch", "in a launch"])
def test_an_nvidia_gpu_without_kernels_warns_once_with_the_reason(gpu, when, monkeypatch):
    def fail(out):
        raise RuntimeError("no kernel image: set CUDAARCHS")

    if when == "in a launch":
        gpu.fault = fail
    else:
        monkeypatch.setattr(_core, "why_no_cuda_devices", lambda: "no kernel image: set CUDAARCHS")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = model_on(TYPE), model_on(TYPE)
    assert [each.category for each in caught] == [si.NoKernelsWarning]
    assert "set CUDAARCHS" in str(caught[0].message)
    for model in models:
        assert_same_values(model, model_on(CPU))


def test_rocm_is_not_taken_for_nvidia(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    assert _devices.is_nvidia(torch.device("cuda"))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not _devices.is_nvidia(torch.device("cuda"))


@pytest.fixture
def without_kernels(gpu, monkeypatch):
    monkeypatch.setattr(_devices, "is_nvidia", lambda device: False)
    return gpu


@pytest.mark.parametrize("shape", [(5000, 4100), (2, 9_000_001)])
def test_a_large_tensor_comes_in_bounded_pieces(without_kernels, shape):
    tensor = st.uniform_(torch.empty(shape, device=TYPE), key=0)
    assert without_kernels.on_device == 0 and max(without_kernels.on_cpu) <= 8 * 2**20
    assert_same_bits(tensor, si.generate(0, si.Uniform(), shape))


def test_a_freed_storage_is_refused():
    tensor = torch.empty(8)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="shrunk or been freed"):
        _pieces.fill(tensor, row_major((8,)), lambda out, index: out.zero_())


class LateStream:
    """It runs a copy only when the host waits for it, as late as any device may."""

    def __init__(self):
        self.queue, self.done, self.longest = [], 0, 0

    def run_until(self, count):
        self.longest = max(self.longest, len(self.queue) - self.done)
        while self.done < count:
            self.queue[self.done]()
            self.done += 1


@pytest.fixture
def late_stream(without_kernels, monkeypatch):
    stream, empty, copy = LateStream(), torch.empty, torch.Tensor.copy_
    stream.pinned_bytes = 0

    class Event:
        def record(self, on):
            self.count = len(on.queue)

        def synchronize(self):
            stream.run_until(self.count)

    def pinning(*shape, pin_memory=False, **options):
        tensor = empty(*shape, **options)
        stream.pinned_bytes += tensor.nbytes if pin_memory else 0
        return tensor

    def enqueue(out, piece, non_blocking=False):
        if out.is_cpu:
            return copy(out, piece)
        assert non_blocking
        stream.queue.append(lambda: copy(out, piece))

    monkeypatch.setattr(backend, "Event", Event, raising=False)
    monkeypatch.setattr(backend, "current_stream", lambda device: stream, raising=False)
    monkeypatch.setattr(torch, "empty", pinning)
    monkeypatch.setattr(torch.Tensor, "copy_", enqueue)
    monkeypatch.setattr(_pieces, "_pinned_buffers", _pieces.PinnedBuffers())
    return stream


def test_copies_overlap_with_the_draws_and_no_buffer_is_reused_early(late_stream):
    shapes = [(5000, 4100), (7,), (3000, 3000)]
    tensors = [st.uniform_(torch.empty(shape, device=TYPE), key=0) for shape in shapes]
    late_stream.run_until(len(late_stream.queue))
    # Four buffers are in flight, and the small tensor shares one of them.
    assert late_stream.longest == 4 + 1 and late_stream.pinned_bytes == 32 * 2**20
    for tensor in tensors:
        assert_same_bits(tensor, si.generate(0, si.Uniform(), tensor.shape))


def test_an_upload_outlives_its_source_and_small_ones_never_wait(late_stream):
    tensors = [torch.empty(100, 7, device=TYPE) for _ in range(50)]
    values = torch.empty(7, 100).T
    for number, tensor in enumerate(tensors):
        _pieces.upload(tensor, values.fill_(number))
    assert late_stream.done == 0
    late_stream.run_until(len(late_stream.queue))
    for number, tensor in enumerate(tensors):
        assert_same_bits(tensor, torch.full((100, 7), float(number)))


def test_a_graph_may_not_capture_the_pieces(late_stream, monkeypatch):
    monkeypatch.setattr(backend, "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.raises(RuntimeError, match="a graph cannot capture"):
        st.uniform_(torch.empty(4, device=TYPE), key=0)
