"""The device that these tests run on: a real GPU where there is one, and else a stand-in.

Without a GPU, CUDA's start-up is stubbed, so that a model may ask for it while it is recorded.
"""

import pytest
import torch

from bitwise import assert_same_bits
from torch_oracle import tensors

IS_REAL = torch.cuda.is_available()

if IS_REAL:
    TYPE, backend = "cuda", torch.cuda
else:
    from remote_device import backend

    TYPE = "remote"
    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: 0
    torch._C._ensureCUDADeviceGuardSet()

CPU, FIRST, SECOND = torch.device("cpu"), torch.device(TYPE, 0), torch.device(TYPE, 1)

needs_two = pytest.mark.skipif(backend.device_count() < 2, reason="needs a second GPU")
needs_gpu = pytest.mark.skipif(not IS_REAL, reason="needs a GPU")


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def devices_of(model):
    return {name: local(tensor).device for name, tensor in tensors(model).items()}


def assert_same_values(model, expected):
    model, expected = tensors(model), tensors(expected)
    assert model.keys() == expected.keys()
    for name, tensor in model.items():
        assert_same_bits(*(local(each).cpu().contiguous() for each in (tensor, expected[name])))
