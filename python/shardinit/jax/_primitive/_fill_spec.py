"""What a compiled program knows of one fill: all but its key."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shardinit import _core
from shardinit._distributions import Distribution, fields_of


class Family(enum.IntEnum):
    """The standard variable that a distribution scales and shifts."""

    BITS = _core.families["bits"]
    CONSTANT = _core.families["constant"]
    UNIFORM = _core.families["uniform"]
    NORMAL = _core.families["normal"]
    TRUNCATED_NORMAL = _core.families["truncated_normal"]


class ResolvedDistribution(NamedTuple):
    """`shift + scale * X`, for the family's standard X on [lower, upper]; as in core/resolve.h."""

    family: int
    lower: float
    upper: float
    scale: float
    shift: float


@dataclass(frozen=True)
class FillSpec:
    """Made only if valid, so that bad input fails while tracing and not on a device."""

    resolved: ResolvedDistribution
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    algorithm: str
    _signs: bytes = field(init=False, repr=False)  # JAX's caches must tell -0.0 from 0.0.

    def __post_init__(self) -> None:
        _core.check_resolved(self.resolved, self.dtype.name, self.algorithm)
        object.__setattr__(self, "_signs", np.signbit(self.resolved).tobytes())

    @staticmethod
    def of(
        dist: Distribution, shape: Sequence[int] | int, dtype: DTypeLike, algorithm: str
    ) -> "FillSpec":
        shape, dtype = tuple(_core.checked_shape(shape)), np.dtype(dtype)
        fields_of(dist)  # Refuses what is no distribution, and so may have no hash.
        return _spec_of(dist, shape, dtype, algorithm)

    @property
    def is_constant(self) -> bool:
        return self.resolved.family == Family.CONSTANT

    @property
    def is_ordinary(self) -> bool:
        """Whether its values stay clear of float32's subnormals, which XLA's steps flush."""
        return all(number == 0 or abs(number) > 2**-30 for number in self.resolved)

    def attributes(self) -> dict[str, object]:
        """The handlers' attributes."""
        return {
            **{name: np.float64(number) for name, number in self.resolved._asdict().items()},
            "family": np.int32(self.resolved.family),
            "shape": np.array(self.shape, np.int64),
            "algorithm": self.algorithm,
        }


# Making a spec takes longer than a small eager fill.
@functools.lru_cache(maxsize=1024)
def _spec_of(
    dist: Distribution, shape: tuple[int, ...], dtype: np.dtype[Any], algorithm: str
) -> FillSpec:
    resolved = _core.resolve(fields_of(dist), shape, dtype.name, algorithm)
    return FillSpec(ResolvedDistribution(*resolved), shape, dtype, algorithm)
