"""The check through NumPy."""

from typing import Any

import numpy as np

from shardinit._check.library import CPU, ZEROING, Contenders, InPlaceLibrary


class Checker(InPlaceLibrary):
    version = np.__version__

    def devices(self) -> dict[str, str]:
        return {CPU: ""}

    def zeros(self, device: str, shape: tuple[int, ...], dtype: str) -> Any:
        return np.zeros(shape, dtype)

    def bytes_of(self, array: Any) -> bytes:
        return np.asarray(array).tobytes()

    def contenders(self, device: str, elements: int) -> Contenders:
        array, generator = np.empty(elements, np.float32), np.random.default_rng(0)
        return {
            # Filling bytes is a memset, which filling floats is not.
            ZEROING: lambda: array.view(np.uint8).fill(0),
            **self.our_contenders(array),
            ("numpy.random", "uniform"): lambda: generator.random(dtype=np.float32, out=array),
            ("numpy.random", "normal"): lambda: generator.standard_normal(
                dtype=np.float32, out=array
            ),
        }

    def wait(self, device: str, result: object) -> None:
        """NumPy has finished when it returns."""
