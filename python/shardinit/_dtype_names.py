"""Gives NumPy the names of our narrow dtypes, as in `np.empty(shape, "bfloat16")`.

Importing ml_dtypes does that, but can take half as long as importing PyTorch, whose users seldom
need it. So each name has a placeholder, which imports ml_dtypes when NumPy first asks for it.
"""

import importlib
from typing import Any

import numpy as np


class _Placeholder(type):
    """A class, since code that goes through `np.sctypeDict` expects classes."""

    @property
    def dtype(cls) -> np.dtype[Any]:
        kind: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), cls.__name__)
        return np.dtype(kind)

    __numpy_dtype__ = dtype  # as NumPy calls it from 2.4 on


# ml_dtypes replaces them while NumPy is still using one, so they are kept here.
_PLACEHOLDERS = [
    _Placeholder(name, (), {}) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")
]


def register() -> None:
    for placeholder in _PLACEHOLDERS:
        np.sctypeDict.setdefault(placeholder.__name__, placeholder)  # type: ignore[arg-type]
