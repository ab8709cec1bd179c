"""Refuses a rule whose fans may be taken along the wrong axes.

Fans count an axis that is not named as a convolution's window. A shape does not tell a window from
scanned layers or split heads, so the rule must say which it is. The default axes are Flax's
`(in, out)`, so it must also name those of a tensor that has its outputs first.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardinit import VarianceScaling, _rules
from shardinit._distributions import Axes, DefaultAxis
from shardinit._spread import spread_of
from shardinit.jax._initializer_rules import InitializerRule
from shardinit.jax._leaf import Leaf, Rule, Source

_SPELLINGS = (
    "For scanned layers pass stacked=, as in stacked={'layers': 0}, and name one layer's axes. "
    "Give each kind of kernel a rule of its own, with in_axis=0, out_axis=(1, 2) for (in, heads, "
    "depth); in_axis=(0, 1), out_axis=2 for (heads, depth, out); batch_axis=0 for (experts, in, "
    "out); or in_axis=2, out_axis=3 for a convolution's (height, width, in, out). orthogonal takes "
    "column_axis=0 for (in, heads, depth), and the number of the last axis for (..., out). Count "
    "from 0, since an initializer cannot tell -2 and -1 from its defaults"
)
_FAN_AXES_OF_ALIASES = (
    "in_axis=1, out_axis=0 for PyTorch's (out, in) and (out, in, *window); in_axis=2, "
    "out_axis=(0, 1) for (heads, depth, in); or in_axis=(1, 2), out_axis=0 for (out, heads, "
    "depth), and for the fan-in of a 1-D transposed convolution"
)
_OUTPUTS_FIRST = (
    "Give Equinox's weights, which are (out, in, *window), and embeddings, whose fan-in is their "
    "width, a rule with in_axis=1, out_axis=0, or orthogonal with column_axis=0. For stacked "
    "layers pass stacked= too, as in stacked={'layers': 0}"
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

    @property
    def times_named(self) -> dict[int, int]:
        """For each axis. One of size 1 changes no fan, and is left out."""
        names, shape = self.ins + self.outs + self.batch, self.leaf.drawn_shape
        return {axis: names.count(axis) for axis, size in enumerate(shape) if size > 1}

    @property
    def window(self) -> list[int]:
        return [axis for axis, times in self.times_named.items() if times == 0]

    @property
    def kernel_axes(self) -> list[int]:
        return [axis for axis in range(len(self.leaf.drawn_shape)) if axis not in self.batch]

    @property
    def flax_order(self) -> tuple[int, ...]:
        """The tensor's axes in the order of a Flax kernel, which has its inputs first."""
        axes = self.leaf.alias_axes
        if self.leaf.is_from_equinox or _is_embedding(self.leaf):
            return axes[2:] + axes[:2][::-1]
        return axes

    @property
    def is_transposed(self) -> bool:
        return list(self.flax_order) != sorted(self.flax_order)

    @property
    def kind(self) -> tuple[int, ...]:
        """Its order of axes, where `(out, in, *window)` counts as `(out, in)`."""
        return (1, 0) if self.flax_order[-2:] == (1, 0) else self.flax_order


def _is_embedding(leaf: Leaf) -> bool:
    """Flax's or Haiku's `(vocabulary, width)`, of which Flax takes the width as the fan-in."""
    is_table = leaf.name.rpartition(".")[2] in ("embedding", "embeddings")
    return is_table and len(leaf.layer_shape) == 2


def _has_permuted_alias(leaf: Leaf) -> bool:
    return list(leaf.alias_axes) != sorted(leaf.alias_axes)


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
                _check_initializer(source, leaf)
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


def _check_initializer(source: Source, leaf: Leaf) -> None:
    """It may work out fans in code of its own, and would then take the alias's for the leaf's."""
    drawn, own = leaf.drawn_shape, leaf.layer_shape
    if not isinstance(source, InitializerRule):
        return
    if source.numbers(drawn, leaf.dtype) != source.numbers(own, leaf.dtype):
        raise ValueError(
            "its initializer depends on the order of the axes, and may take the wrong fans of "
            f"its alias, whose shape is {drawn} and not {own}: use a distribution, such as "
            f"VarianceScaling with {_FAN_AXES_OF_ALIASES}. Or give an alias without axes, and "
            "transpose in the initializer"
        )


def _scalings(source: Source, leaf: Leaf) -> list[VarianceScaling]:
    if isinstance(source, InitializerRule):
        return source.scalings(leaf.drawn_shape, leaf.dtype)
    return [source] if isinstance(source, VarianceScaling) else []


def _check_leaf(dist: VarianceScaling, reading: _Reading) -> None:
    shape = reading.leaf.drawn_shape
    if twice := [axis for axis, times in reading.times_named.items() if times > 1]:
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
    whose = "its alias's" if _has_permuted_alias(reading.leaf) else "its"
    raise ValueError(
        f"its rule may take the wrong fans of {whose} shape {shape}: {fault}. {_cure([reading])}"
    )


def _cure(readings: Sequence[_Reading]) -> str:
    if any(_has_permuted_alias(reading.leaf) for reading in readings):
        return (
            f"Use a VarianceScaling with the alias's axes, which are {_FAN_AXES_OF_ALIASES}. Or "
            "use a distribution that takes no fans"
        )
    return _OUTPUTS_FIRST if any(reading.is_transposed for reading in readings) else _SPELLINGS


def _has_default_axis(dist: VarianceScaling) -> bool:
    return DefaultAxis in (type(dist.in_axis), type(dist.out_axis))


def _names_a_convolution(dist: VarianceScaling, reading: _Reading) -> bool:
    """Whether the caller has named the axes of `(*window, in, out)` or `(out, in, *window)`."""
    if _has_default_axis(dist):
        return False
    axes = reading.kernel_axes
    if (reading.ins, reading.outs) == (axes[1:2], axes[:1]):
        return True
    # The first form is Flax's, which a transposed tensor does not have.
    return (reading.ins, reading.outs) == (axes[-2:-1], axes[-1:]) and not reading.is_transposed


def _swaps_fans(dist: VarianceScaling, reading: _Reading) -> bool:
    if _is_embedding(reading.leaf) and not _has_default_axis(dist):
        return False  # Either axis may be meant as its inputs.
    place, shape = reading.flax_order.index, reading.leaf.drawn_shape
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
    # They have other numbers or orders of axes.
    by_kind = {reading.kind: reading.leaf for reading in readings}
    is_one_sided = dist.mode in ("fan_in", "fan_out")
    for reading in readings:
        if reading.window or (is_one_sided and reading.is_transposed):
            for kind, other in by_kind.items():
                if kind != reading.kind:
                    return reading.leaf, other
    # They are (in, heads, depth) and (heads, depth, out).
    by_shape = {
        tuple(reading.leaf.drawn_shape[axis] for axis in reading.kernel_axes): reading
        for reading in readings
        if len(reading.ins + reading.outs) > 2
    }
    for shape, reading in by_shape.items():
        inputs_lead = reading.kernel_axes[0] in reading.ins
        split = len(reading.ins if inputs_lead else reading.outs)
        if (reverse := shape[split:] + shape[:split]) != shape and reverse in by_shape:
            return reading.leaf, by_shape[reverse].leaf
    return None
