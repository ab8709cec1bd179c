"""Finds out which of the stock initializers a rule hands its leaf's shape to, and with what axes.

A rule may wrap such an initializer in any way, and a trace shows only the scale that came of it. So
the rule gets a shape that notices who reads it. A rule that makes another shape of it, such as a
matrix's, has said itself what the axes mean.
"""

from collections.abc import Iterator
from typing import Any

import jax
from jax.nn import initializers

from shardinit import VarianceScaling
from shardinit._distributions import Axes, DefaultAxis, Mode
from shardinit.jax import _frames

# Every initializer of a family has the code of these.
_VARIANCE_SCALING = initializers.lecun_normal()
_ORTHOGONAL = initializers.orthogonal()
_CONSTANT = initializers.constant(0)


class WatchedShape(tuple[int, ...]):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.scalings: list[VarianceScaling] = []
        """The mode and the axes of each initializer that took fans from it."""
        self.reached_constant = False

    def __iter__(self) -> Iterator[int]:
        if call := self._call_of(_VARIANCE_SCALING):
            self.note_fans(call["mode"], call["in_axis"], call["out_axis"], call["batch_axis"])
        elif call := self._call_of(_ORTHOGONAL):
            column = call["column_axis"]
            rows = [axis for axis in range(len(self)) if column not in (axis, axis - len(self))]
            self.note_fans("fan_avg", -2 if column == -1 else rows, column, ())
        elif self._call_of(_CONSTANT):
            self.reached_constant = True
        return super().__iter__()

    def _call_of(self, initializer: Any) -> Any:
        variables = _frames.locals_of(initializer)
        return variables if variables.get("shape") is self else None

    def note_fans(self, mode: Mode, in_axis: Axes, out_axis: Axes, batch_axis: Axes) -> None:
        """JAX's defaults are plain numbers, so -2 and -1 count as left out."""
        ins: Axes = DefaultAxis.IN if in_axis == -2 else in_axis
        outs: Axes = DefaultAxis.OUT if out_axis == -1 else out_axis
        self.scalings.append(VarianceScaling(1, mode, "normal", ins, outs, batch_axis))


# To `jax.tree` it is a tuple like any other.
jax.tree_util.register_pytree_node(
    WatchedShape, lambda shape: (shape[:], None), lambda _, sizes: WatchedShape(tuple(sizes))
)
