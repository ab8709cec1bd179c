"""As much of CuPy as `shardinit check` uses, on the memory of the stand-in's GPUs."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

__version__ = "stand-in"

DLPACK_CUDA = 2
stand_in = ctypes.CDLL("libcuda.so.1")  # The extension has loaded it.
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def ask(function):
    answer = ctypes.c_int()
    if function(ctypes.byref(answer)) != 0:
        raise CUDARuntimeError
    return answer.value


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, ordinal):
        self.ordinal = ordinal

    def use(self):
        stand_in.cudaSetDevice(self.ordinal)

    def synchronize(self):
        stand_in.cudaDeviceSynchronize()


class Array:
    """The stand-in's device memory is the host's, so NumPy can describe it."""

    def __init__(self, memory, device):
        self.memory, self.device, self.fill = memory, device, memory.fill

    def __getitem__(self, index):
        return Array(self.memory[index], self.device)

    @property
    def T(self):
        return Array(self.memory.T, self.device)

    def get(self, order):
        return self.memory.copy(order)

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device

    def __dlpack__(self, **_):
        capsule = self.memory.__dlpack__()
        # In a DLTensor, the device follows the data pointer.
        device = (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)
        device[:] = self.__dlpack_device__()
        return capsule


def zeros(shape, dtype):
    size, address = math.prod(shape) * np.dtype(dtype).itemsize, ctypes.c_void_p()
    stand_in.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size))
    memory = np.frombuffer((ctypes.c_byte * size).from_address(address.value), dtype)
    return Array(memory.reshape(shape), ask(stand_in.cudaGetDevice))


random = np.random.default_rng(0)
cuda = SimpleNamespace(
    Device=Device,
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: ask(stand_in.cudaGetDeviceCount),
        getDeviceProperties=lambda ordinal: {"name": b"a stand-in"},
    ),
)
