"""The check through CuPy."""

from typing import Any

import cupy

from shardinit._check import golden
from shardinit._check.library import ZEROING, Contenders, InPlaceLibrary, gpu

_DTYPES = ("float16", "float32", "float64", "uint32")  # Those that every CuPy has.


def _on(device: str) -> Any:
    return cupy.cuda.Device(int(device.removeprefix("cuda:")))


class Checker(InPlaceLibrary):
    version = cupy.__version__
    rows = tuple(row for row in golden.ROWS if row.dtype in _DTYPES)

    def devices(self) -> dict[str, str]:
        runtime = cupy.cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError:  # This is how CuPy says that there is no driver or GPU.
            return {}
        return {gpu(i): runtime.getDeviceProperties(i)["name"].decode() for i in range(count)}

    def zeros(self, device: str, shape: tuple[int, ...], dtype: str) -> Any:
        _on(device).use()
        return cupy.zeros(shape, dtype)

    def bytes_of(self, array: Any) -> bytes:
        return bytes(array.get(order="A").tobytes())

    def contenders(self, device: str, elements: int) -> Contenders:
        array = self.zeros(device, (elements,), "float32")
        return {
            ZEROING: lambda: array.fill(0),
            **self.our_contenders(array),
            ("cupy.random", "uniform"): lambda: cupy.random.random(elements, "float32"),
            ("cupy.random", "normal"): lambda: cupy.random.standard_normal(elements, "float32"),
        }

    def wait(self, device: str, result: object) -> None:
        _on(device).synchronize()
