"""Reads the variables of JAX's own functions, where JAX hands a rule less than it knows."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from shardinit import _callers


def locals_of(function: Callable[..., object], within: int = 32) -> Mapping[str, Any]:
    """The variables of the nearest call of a function on this thread's stack, if there is one."""
    for frame in itertools.islice(_callers.frames(), within):
        if frame.f_code is function.__code__:
            return frame.f_locals
    return {}
