"""Refuses a rule whose fans may be taken along the wrong axes.

Fans count an axis that is not named as a convolution's window. A shape does not tell a window from
scanned layers or split heads, so the rule must say which it is.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardinit import VarianceScaling, _rules
from shardinit._distributions import Axes, DefaultAxis
from shardinit._spread import spread_of
from shardinit.jax._initializer_rules import FAN_AXES_OF_ALIASES, InitializerRule
from shardinit.jax._leaf import Leaf, Rule, Source

_SPELLINGS = (
    "For scanned layers pass stacked=, as in stacked={'layers': 0}, and name one layer's axes. "
    "Give each kind of kernel a rule of its own, with in_axis=0, out_axis=(1, 2) for (in, heads, "
    "depth); in_axis=(0, 1), out_axis=2 for (heads, depth, out); batch_axis=0 for (experts, in, "
    "out); or in_axis=2, out_axis=3 for a convolution's (height, width, in, out). orthogonal takes "
    "column_axis=0 for (in, heads, depth), and the number of the last axis for (..., out)"
)


class _Reading(NamedTuple):
    """How a rule takes the axes of a leaf's tensor. They are counted from 0."""

    leaf: Leaf
    ins: list[int]
    outs: list[int]
    batch: list[int]

    @classmethod
    def of(cls, dist: VarianceScaling, leaf: Leaf) -> "_Reading":
        rank = len(leaf.drawn_shape)

        def listed(axes: Axes) -> list[int]:
            return [axis % rank for axis in (axes if isinstance(axes, Sequence) else [axes])]

        ins, outs = listed(dist.in_axis), listed(dist.out_axis)
        # A matrix's fan-in follows from out_axis alone, as Flax's Embed has it, and vice versa.
        if rank == 2 and ins == outs:
            if dist.mode == "fan_in" and dist.in_axis is DefaultAxis.IN:
                ins = [1]
            elif dist.mode == "fan_out" and dist.out_axis is DefaultAxis.OUT:
                outs = [0]
        return cls(leaf, ins, outs, listed(dist.batch_axis))

    def named(self, times: int) -> list[int]:
        """The axes that the rule names so often. One of size 1 changes no fan, and is left out."""
        names = self.ins + self.outs + self.batch
        shape = self.leaf.drawn_shape
        return [axis for axis, size in enumerate(shape) if size > 1 and names.count(axis) == times]

    @property
    def window(self) -> list[int]:
        return self.named(0)

    @property
    def kernel_axes(self) -> list[int]:
        return [axis for axis in range(len(self.leaf.drawn_shape)) if axis not in self.batch]

    @property
    def is_transposed(self) -> bool:
        return list(self.leaf.alias_axes) != sorted(self.leaf.alias_axes)


def check(matched: Mapping[str, Rule], drawn: Sequence[Leaf]) -> None:
    readings: dict[tuple[str, VarianceScaling], list[_Reading]] = defaultdict(list)
    named: set[str] = set()
    for leaf in sorted(drawn, key=lambda leaf: leaf.alias_axes):
        if leaf.is_rng_state:
            continue
        is_tie = named.issuperset(leaf.layer_names)  # It has the rule of an earlier leaf's tensor.
        named.update(leaf.layer_names)
        for pattern, source in dict.fromkeys(matched[name] for name in leaf.layer_names):
            with _rules.naming(leaf.name):
                for dist in _scalings(source, leaf):
                    spread_of(dist, leaf.drawn_shape)  # It raises if the shape lacks an axis.
                    reading = _Reading.of(dist, leaf)
                    _check_leaf(dist, reading)
                    readings[pattern, dist] += [] if is_tie else [reading]
    for (pattern, dist), group in readings.items():
        if pair := _different_kinds(dist, group):
            first, second = (f"{leaf.name!r} of shape {leaf.layer_shape}" for leaf in pair)
            raise ValueError(
                f"the rule {pattern!r} takes the fans of both {first} and {second} along the same "
                "axes, which may not mean the same in both: give each kind of leaf a rule of its "
                f"own. {_cure(group)}"
            )


def _scalings(source: Source, leaf: Leaf) -> list[VarianceScaling]:
    if isinstance(source, InitializerRule):
        return source.check(leaf.drawn_shape, leaf.alias_axes, leaf.dtype)
    return [source] if isinstance(source, VarianceScaling) else []


def _check_leaf(dist: VarianceScaling, reading: _Reading) -> None:
    shape = reading.leaf.drawn_shape
    if twice := reading.named(2) + reading.named(3):
        fault = (
            f"in_axis={dist.in_axis!r}, out_axis={dist.out_axis!r} and "
            f"batch_axis={dist.batch_axis!r} name axis {twice[0]} more than once"
        )
    elif reading.window and not _names_a_convolution(dist, reading):
        fault = f"axis {reading.window[0]} is not named, and would count as a convolution's window"
    elif reading.is_transposed and _swaps_fans(dist, reading):
        fault = "the leaf's outputs would count as its inputs"
    else:
        return
    whose = "its alias's" if reading.is_transposed else "its"
    raise ValueError(
        f"its rule may take the wrong fans of {whose} shape {shape}: {fault}. {_cure([reading])}"
    )


def _cure(readings: Sequence[_Reading]) -> str:
    if any(reading.is_transposed for reading in readings):
        return (
            f"Use a VarianceScaling with the alias's axes, which are {FAN_AXES_OF_ALIASES}; or "
            "a distribution that takes no fans"
        )
    return _SPELLINGS


def _names_a_convolution(dist: VarianceScaling, reading: _Reading) -> bool:
    """Whether the caller has named the axes of `(*window, in, out)` or `(out, in, *window)`."""
    if DefaultAxis in (type(dist.in_axis), type(dist.out_axis)):
        return False
    axes = reading.kernel_axes
    if (reading.ins, reading.outs) == (axes[1:2], axes[:1]):
        return True
    # A transposed leaf has the first form itself, so its alias does not.
    return (reading.ins, reading.outs) == (axes[-2:-1], axes[-1:]) and not reading.is_transposed


def _swaps_fans(dist: VarianceScaling, reading: _Reading) -> bool:
    """A leaf that is transposed from its twin's tensor has its inputs before its outputs."""
    place, shape = reading.leaf.alias_axes.index, reading.leaf.drawn_shape
    if min(map(place, reading.ins), default=0) <= min(map(place, reading.outs), default=len(shape)):
        return False
    if reading.window:  # It is a transposed convolution, unless it can be (in, heads, depth).
        return len(reading.kernel_axes) == 3
    swapped = dataclasses.replace(dist, in_axis=reading.outs, out_axis=reading.ins)
    return spread_of(dist, shape) != spread_of(swapped, shape)


def _different_kinds(
    dist: VarianceScaling, readings: Sequence[_Reading]
) -> tuple[Leaf, Leaf] | None:
    """Two leaves that one choice of axes is unlikely to suit."""
    # They have other numbers of axes, or only one is transposed.
    by_order = {reading.leaf.alias_axes: reading.leaf for reading in readings}
    is_one_sided = dist.mode in ("fan_in", "fan_out")
    for reading in readings:
        if reading.window or (is_one_sided and reading.is_transposed):
            for order, other in by_order.items():
                if order != reading.leaf.alias_axes:
                    return reading.leaf, other
    # They are (in, heads, depth) and (heads, depth, out).
    by_shape = {
        tuple(reading.leaf.drawn_shape[axis] for axis in reading.kernel_axes): reading
        for reading in readings
        if len(reading.ins + reading.outs) > 2
    }
    for shape, reading in by_shape.items():
        split = len(min(reading.ins, reading.outs))  # the number of axes of whichever comes first
        if (reverse := shape[split:] + shape[:split]) != shape and reverse in by_shape:
            return reading.leaf, by_shape[reverse].leaf
    return None
