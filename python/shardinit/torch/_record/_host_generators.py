"""Tells whether code has used NumPy's or Python's global generator."""

import ctypes
import pickle
import random

import numpy as np

_MT19937_BYTES = 4 * 625  # its words, and its position among them


class HostGenerators:
    def __init__(self) -> None:
        # NumPy makes normals in pairs, and hands out the second without advancing its generator.
        self._has_spare_normal = bool(np.random.get_state(legacy=False)["has_gauss"])
        self._numpy, self._python = self._numpy_state(), random.getstate()

    def used(self) -> str | None:
        """Whose has been used since this object was made."""
        if self._numpy_state() != self._numpy:
            return "NumPy's"
        return "Python's" if random.getstate() != self._python else None

    def _numpy_state(self) -> bytes:
        """Asking for it takes as long as recording a step, so the usual one is read in place."""
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is np.random.MT19937 and not self._has_spare_normal:
            return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
        return pickle.dumps(np.random.get_state(legacy=False))
