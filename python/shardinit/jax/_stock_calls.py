"""Finds out which of the stock initializers a rule calls, and with what.

A rule may wrap such an initializer in any way, and a jaxpr shows only the numbers that came of it.
So Python's trace function, which is this thread's own, notes the calls while the rule runs.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import jax
import numpy as np

from shardinit import VarianceScaling
from shardinit._distributions import Axes, DefaultAxis, Mode
from shardinit.jax import initializers


@dataclass
class StockCalls:
    shape: tuple[int, ...]
    scalings: list[VarianceScaling] = field(default_factory=list)
    """The mode and the axes of each call that took fans of `shape`. A rule that makes another shape
    of it, such as a matrix's, has said itself what the axes mean."""
    constants: list[tuple[Any, Any]] = field(default_factory=list)
    """The value and the dtype of each call of a `constant` initializer."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        families: dict[Any, Callable[[Mapping[str, Any]], None]] = {
            jax.nn.initializers.lecun_normal(): self._read_variance_scaling,
            jax.nn.initializers.orthogonal(): self._read_orthogonal,
            jax.nn.initializers.constant(0): self._read_constant,
            initializers.normal(): self._read_ours,
        }
        # All initializers of a family share one code object, whose own hash is slow.
        readers = {id(member.__code__): read for member, read in families.items()}

        def on_call(frame: FrameType, event: str, argument: object) -> None:
            if read := readers.get(id(frame.f_code)):
                read(frame.f_locals)

        previous = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _read_variance_scaling(self, call: Mapping[str, Any]) -> None:
        self._note(call, call["mode"], call["in_axis"], call["out_axis"], call["batch_axis"])

    def _read_orthogonal(self, call: Mapping[str, Any]) -> None:
        column, rank = call["column_axis"], len(self.shape)
        rows = [axis for axis in range(rank) if column not in (axis, axis - rank)]
        self._note(call, "fan_avg", -2 if column == -1 else rows, column, ())

    def _read_constant(self, call: Mapping[str, Any]) -> None:
        self.constants.append((call["value"], call["dtype"]))

    def _read_ours(self, call: Mapping[str, Any]) -> None:
        if isinstance(dist := call["dist"], VarianceScaling):
            self._note(call, dist.mode, dist.in_axis, dist.out_axis, dist.batch_axis)

    def _note(
        self, call: Mapping[str, Any], mode: Mode, in_axis: Axes, out_axis: Axes, batch_axis: Axes
    ) -> None:
        """JAX's defaults are plain numbers, so -2 and -1 count as left out."""
        if np.array_equal(call["shape"], self.shape):
            ins: Axes = DefaultAxis.IN if in_axis == -2 else in_axis
            outs: Axes = DefaultAxis.OUT if out_axis == -1 else out_axis
            self.scalings.append(VarianceScaling(1, mode, "normal", ins, outs, batch_axis))
