"""The standard deviation and the bounds that a distribution comes to, for `plan` to show."""

import functools
import math
from typing import NamedTuple

import numpy as np

from shardinit import _core
from shardinit._distributions import Bits, Constant, Distribution, fields_of

# A bound lies at most 10 sigma out on the near side, so what is beyond this adds nothing.
_REACH = 14.0


class Spread(NamedTuple):
    std: float
    low: float
    high: float


def spread_of(dist: Distribution, shape: tuple[int, ...]) -> Spread | None:
    """Before the values are rounded to a dtype. None for `Bits`, which are no quantities."""
    if isinstance(dist, Bits):
        return None
    if isinstance(dist, Constant):
        return Spread(0.0, dist.value, dist.value)
    family, lower, upper, scale, shift = _core.resolve(fields_of(dist), shape, "float32", "philox")
    if scale == 0:
        return Spread(0.0, shift, shift)
    if family == _core.families["uniform"]:
        std = (upper - lower) / math.sqrt(12)
    elif family == _core.families["normal"]:
        std = 1.0
    else:
        std = _std_of_truncated_normal(lower, upper)
    return Spread(scale * std, shift + scale * lower, shift + scale * upper)


@functools.lru_cache(maxsize=64)
def _std_of_truncated_normal(lower: float, upper: float) -> float:
    """By quadrature, because the closed form cancels in a narrow interval and in a far tail."""
    lower, upper = max(lower, -_REACH), min(upper, _REACH)
    nodes, weights = np.polynomial.legendre.leggauss(96)
    half_width = (upper - lower) / 2
    density = weights * np.exp(-0.5 * ((lower + upper) / 2 + half_width * nodes) ** 2)
    mean = np.average(nodes, weights=density)
    return half_width * math.sqrt(np.average((nodes - mean) ** 2, weights=density))
