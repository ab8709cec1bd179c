"""Steps with constants that follow a draw, done by the draw's own kernel.

A front end starts a `Finish` from the drawn dtype, adds the steps that it finds, one by one, and
stops at the first that gives None. It then asks `is_safe_for`, and passes the finish to
`fill_block`. Whatever did not fit, or is not safe, it does as separate steps.

The result has the bits of the separate steps. Each computes in float32, exactly rounded, and
rounds to nearest even in the dtype that the values have at that point. No two are fused. A
constant is rounded to float32 and no further, so a caller whose framework rounds it to the
tensor's dtype must do that first.

core/finish.cc decides what fits. At present that is, in this order:

- For a draw of float32 or float64, perhaps a cast to float32, bfloat16 or float16.
- In float32, up to three steps, of which the first or the second may be a division. A division
  counts as the second step even where it comes first, and one by a negative number counts as the
  third too; one by a power of two is only a product. In a 16-bit dtype, up to two steps of any
  kind, though a rare divisor does not fit.
- Clamps, anywhere among those steps. A bound must not be zero, or become zero by a later step.
- A cast to any float dtype. One from a 16-bit dtype to the other must have no steps before it.

A factor, a divisor, and an addend other than zero must lie between 2**-100 and 2**100 in size.
Nothing follows a draw of float8.

Examples:
    >>> finish = Finish("float32").times(0.5).divided_by(3).plus(1).clamped(-2, 2).cast("bfloat16")
    >>> finish.drawn, finish.dtype
    ('float32', 'bfloat16')
    >>> finish.times(2) is None
    True
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from shardinit import _core
from shardinit._distributions import Distribution, fields_of


class Step(NamedTuple):
    """A call of one of `Finish`'s methods."""

    name: Literal["times", "divided_by", "plus", "clamped", "cast"]
    operands: tuple[str, ...]
    """A cast's dtype, or the bits of each constant in hexadecimal, which tell -0.0 from 0.0."""

    @property
    def is_negation(self) -> bool:
        return self.name == "times" and self.constants == [-1]

    @property
    def constants(self) -> list[np.float32]:
        return [np.uint32(int(bits, 16)).view(np.float32) for bits in self.operands]


@dataclass(frozen=True)
class Finish:
    """`Finish(drawn)` has no steps. Each method gives a longer one, or None if none fits."""

    drawn: str
    """NumPy's name for the dtype of the draw."""
    steps: tuple[Step, ...] = ()

    def times(self, factor: float) -> "Finish | None":
        return self._then(Step("times", _bits(factor)))

    def divided_by(self, divisor: float) -> "Finish | None":
        """The correctly rounded quotient, which is not always the product with `1 / divisor`."""
        return self._then(Step("divided_by", _bits(divisor)))

    def plus(self, addend: float) -> "Finish | None":
        """`x - c` is `plus(-c)`, and `c - x` is `times(-1)` and then `plus(c)`."""
        return self._then(Step("plus", _bits(addend)))

    def clamped(self, low: float, high: float) -> "Finish | None":
        """An infinity stands for no bound."""
        return self._then(Step("clamped", _bits(low, high)))

    def cast(self, dtype: str) -> "Finish | None":
        if dtype == self.dtype:
            return self
        return self._then(Step("cast", (dtype,))) if dtype in _core.float_dtypes else None

    @property
    def dtype(self) -> str:
        """The dtype after the last step, which the output must have."""
        casts = [step.operands[0] for step in self.steps if step.name == "cast"]
        return casts[-1] if casts else self.drawn

    @functools.cached_property
    def text(self) -> str:
        """As `_core.fill` and the XLA handlers take it."""
        words = [word for step in self.steps for word in (step.name, *step.operands)]
        return " ".join([self.drawn, *words])

    def is_safe_for(self, dist: Distribution, global_shape: Sequence[int], algorithm: str) -> bool:
        """Whether the kernels give the separate steps' bits for every value of this draw.

        They do not where a value could be infinite, could overflow in a step or a cast, or could
        enter or leave a step with a size other than zero that is outside [2**-100, 2**100]. Nor
        can `threefry` have steps after a cast. A fill with such a finish raises ValueError.

        Raises:
            ValueError: The draw itself is invalid.
        """
        resolved = _core.resolve(fields_of(dist), global_shape, self.drawn, algorithm)
        return self.is_safe_for_resolved(resolved, algorithm)

    def is_safe_for_resolved(
        self, resolved: tuple[int, float, float, float, float], algorithm: str
    ) -> bool:
        """`is_safe_for`, given what `_core.resolve` makes of the distribution and the shape."""
        return _core.finish_is_safe(resolved, self.text, algorithm)

    def _then(self, step: Step) -> "Finish | None":
        longer = Finish(self.drawn, (*self.steps, step))
        return (
            longer if self.drawn in _core.float_dtypes and _core.finish_fits(longer.text) else None
        )


def _bits(*constants: float) -> tuple[str, ...]:
    with np.errstate(over="ignore", under="ignore"):
        return tuple(f"{np.float32(each).view(np.uint32):08x}" for each in constants)
