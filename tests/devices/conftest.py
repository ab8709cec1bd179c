import types

import pytest
import torch

from accelerator import IS_REAL, TYPE
from shardinit import _arrays, _core
from shardinit.torch._fill import _devices, _kernels


@pytest.fixture
def gpu(monkeypatch):
    """A device that our kernels serve, and that this process has not met. `fault` spoils a launch.

    For the stand-in they are the CPU's kernels, on the memory behind it.
    """
    state = types.SimpleNamespace(on_device=0, on_cpu=[], fault=lambda out: None)
    launch, export = _kernels.KernelCall.launch, _arrays.export

    def noting(request, out, index):
        launch(request, out, index)
        if out.is_cpu:
            state.on_cpu.append(out.nbytes)
        else:
            state.on_device += 1
            state.fault(out.detach())

    monkeypatch.setattr(_kernels.KernelCall, "launch", noting)
    monkeypatch.setattr(_devices, "_trusted", set())
    monkeypatch.setattr(_devices, "_without_kernels", set())
    if IS_REAL and torch.version.hip:
        pytest.skip("needs an NVIDIA GPU")
    if not IS_REAL:
        monkeypatch.setattr(_devices, "is_nvidia", lambda device: device.type == TYPE)
        monkeypatch.setattr(_core, "why_no_cuda_devices", lambda: "")
        monkeypatch.setattr(_arrays, "export", lambda out: export(getattr(out, "held", out)))
    return state
