"""A memory's bytes, exported to code that the recording cannot follow, such as NumPy's."""

import weakref

import numpy as np
import torch

from shardinit.torch._compat import _modes
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._tape._steps import Memory, View


class Mirror:
    def __init__(self, memory: Memory, nbytes: int) -> None:
        count = nbytes // memory.dtype.itemsize
        self.view = View(memory, memory.dtype, Layout((count,), (1,)))
        # All ones are NaN, so that what the code leaves of a blank tensor does not pass for 0.
        self._bytes = np.full(count * memory.dtype.itemsize, 0xFF, np.uint8)
        self._on_tape = self._bytes.copy()
        self._exports: list[weakref.ref[object]] = []

    @property
    def is_in_use(self) -> bool:
        return any(export() is not None for export in self._exports)

    def export(self) -> torch.UntypedStorage:
        array = self._bytes.view()
        self._exports.append(weakref.ref(array))
        return torch.from_numpy(array).untyped_storage()

    def show(self, values: torch.Tensor) -> None:
        """Takes the values that the tape has now."""
        with _modes.without_modes():
            self._bytes[:] = self._on_tape[:] = values.view(torch.uint8).numpy()

    def changed_values(self) -> torch.Tensor | None:
        """All the values, if code has changed any since the tape last had them."""
        if np.array_equal(self._bytes, self._on_tape):
            return None
        self._on_tape[:] = self._bytes
        with _modes.without_modes():
            return torch.from_numpy(self._bytes.copy()).view(self.view.dtype)
