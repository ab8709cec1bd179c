"""The distributions: immutable, hashable, and validated when they are made."""

import enum
import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import ml_dtypes

from shardinit import _core

Mode = Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]
Base = Literal["truncated_normal", "normal", "uniform"]
Axes = int | Sequence[int]


class Distribution:
    """The base of the distributions below. It is not meant for further subclasses."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __match_args__: ClassVar[tuple[str, ...]]  # the names of the fields
    _number_of_class: ClassVar[int]
    _fields: tuple[Any, ...]  # as the extension reads them

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls._number_of_class = _core.distribution_numbers[cls.__name__]

    def __post_init__(self) -> None:
        fields = (self._number_of_class, *self._normalize())
        validate(fields)
        object.__setattr__(self, "_fields", fields)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        # -0.0 == 0.0, but they give different bits, and caches go by equality.
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self._fields)

    def _normalize(self) -> list[Any]:
        """Gives the fields their plain types and returns them as the extension reads them."""
        return [self._number(name) for name in self.__match_args__]

    def _number(self, name: str) -> float:
        value = getattr(self, name)
        if type(value) is float:
            return value
        # PyTorch 2.11 cannot compile a look at the attributes of a number that changes.
        if not isinstance(value, (int, float)) and (
            not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0
        ):
            raise TypeError(
                f"{name} must be one real number, not {value!r}; "
                "for an array of them, fill with the default and then scale the result"
            )
        number = float(value)
        object.__setattr__(self, name, number)
        return number


@dataclass(frozen=True, eq=False)
class Bits(Distribution):
    """The generator's raw words, as uint32."""


@dataclass(frozen=True, eq=False)
class Constant(Distribution):
    """Every element is `value`, rounded to float32 and then to the dtype, as all values are.

    A fill refuses a value that its dtype has no room for. An integer or Boolean tensor must hold
    the value exactly.

    Args:
        value: Any number but NaN. A zero keeps its sign.

    Raises:
        ValueError: The value is NaN, or is finite and beyond float32.
    """

    value: float

    def _normalize(self) -> list[Any]:
        given, number = self.value, self._number("value")
        if isinstance(given, numbers.Integral) and int(given) != number:
            object.__setattr__(self, "value", int(given))  # A 64-bit integer has more digits.
        return [number]


@dataclass(frozen=True, eq=False)
class Uniform(Distribution):
    """Uniform on [low, high). Equal bounds give that value.

    Raises:
        ValueError: A bound is not finite in float32, or `low` is above `high`.
    """

    low: float = 0
    high: float = 1


@dataclass(frozen=True, eq=False)
class Normal(Distribution):
    """A normal. With `philox` it reaches 6.3 sigma.

    Args:
        std: The standard deviation. 0 gives the mean.

    Raises:
        ValueError: An argument is not finite in float32, or `std` is negative.
    """

    mean: float = 0
    std: float = 1


@dataclass(frozen=True, eq=False)
class TruncatedNormal(Distribution):
    """A normal cut to [mean + lower * std, mean + upper * std].

    Args:
        mean: The mean before the cut.
        std: The standard deviation before the cut.
        lower: The lower bound in sigmas, as in JAX. It may be infinite.
        upper: The upper bound, likewise.

    Raises:
        ValueError: `mean` or `std` is not finite in float32, `std` is negative, `lower` is not
            below `upper`, or the interval lies more than 10 sigma from the mean.
    """

    mean: float = 0
    std: float = 1
    lower: float = -2
    upper: float = 2


class DefaultAxis(enum.IntEnum):
    """An axis that the caller has left out, and so may not have thought about."""

    IN = -2
    OUT = -1
    __repr__ = int.__repr__


@dataclass(frozen=True, eq=False)
class VarianceScaling(Distribution):
    """Variance `scale / fan`, as `jax.nn.initializers.variance_scaling`.

    Fans come from the global shape. The default axes suit a JAX kernel, `(in, out)`. A PyTorch
    weight, `(out, in)`, needs `in_axis=1, out_axis=0`, and refuses defaults that give other fans.

    Args:
        scale: The variance times the fan.
        mode: Which fan: "fan_in", "fan_out", their mean "fan_avg", or their geometric mean
            "fan_geo_avg".
        distribution: "truncated_normal", cut at 2 sigma; "normal"; or "uniform".
        in_axis: The axis or axes of the inputs.
        out_axis: The axis or axes of the outputs.
        batch_axis: Axes that count for neither fan.

    Raises:
        ValueError: `scale` is negative or not finite in float32, or a name is unknown. An axis that
            the shape lacks is refused by the fill.
        TypeError: `scale` is not one real number, or an axis is not an integer.
    """

    scale: float
    mode: Mode
    distribution: Base
    in_axis: Axes = DefaultAxis.IN
    out_axis: Axes = DefaultAxis.OUT
    batch_axis: Axes = ()

    def _normalize(self) -> list[Any]:
        return [
            self._number("scale"),
            self._choice("mode", _core.scaling_modes),
            self._choice("distribution", _core.scaling_bases),
            *map(self._axes, ("in_axis", "out_axis", "batch_axis")),
        ]

    def _choice(self, name: str, choices: Mapping[str, int]) -> int:
        value = getattr(self, name)
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return choices[value]

    def _axes(self, name: str) -> Axes:
        axes: Axes = getattr(self, name)
        if type(axes) is int:
            return axes
        if isinstance(axes, Sequence):
            axes = tuple(map(operator.index, axes))
        elif isinstance(axes, numbers.Integral) and not isinstance(axes, DefaultAxis):
            axes = int(axes)
        object.__setattr__(self, name, axes)
        return axes


def validate(fields: tuple[Any, ...]) -> None:
    """A Python function, so that `shardinit.torch` can have its compiler pass over the call."""
    _core.validate(fields)


def fields_of(dist: Distribution) -> tuple[Any, ...]:
    """A distribution as the extension reads it."""
    try:
        return dist._fields
    except AttributeError:
        raise TypeError(
            f"dist must be a distribution such as shardinit.Normal(std=0.02), not {dist!r}"
        ) from None


def integer_constant(dist: Constant, dtype: str) -> int:
    """The constant's value in an integer or Boolean dtype, which has NumPy's name.

    Raises:
        ValueError: The value is out of the dtype's range, or has a fraction.
    """
    if dtype == "bool":
        least, greatest = 0, 1
    else:
        limits = ml_dtypes.iinfo(dtype)
        least, greatest = int(limits.min), int(limits.max)
    if not least <= dist.value <= greatest or dist.value != int(dist.value):
        raise ValueError(
            f"{dtype} cannot hold the constant {dist.value!r}: "
            f"give a whole number from {least} to {greatest}"
        )
    return int(dist.value)
