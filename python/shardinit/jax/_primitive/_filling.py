"""An array that is made of draws, and where in it each element of each draw lies.

XLA fuses nothing into a custom call. So a transpose, reshape, concatenation or cast of a draw is
made a part of the call's description, and the kernel writes each value where it ends up.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.sharding import NamedSharding

from shardinit._finish import Finish
from shardinit.jax._primitive._fill_spec import FillSpec

MOST_AXES = 16

_Operand = TypeVar("_Operand")

# In float32, XLA makes one step of these: it joins the constants, or fuses a multiply-add.
_MERGED = frozenset({("times", "times"), ("plus", "plus"), ("times", "plus")})


class Span(NamedTuple):
    """A piece along one axis of the array."""

    start: int
    extent: int
    stride: int
    """The step in the row-major index of the draw or, if `of_keys`, of its array of keys."""
    of_keys: bool = False


class Piece(NamedTuple):
    """A block that holds one draw for each of an array of keys, after the steps of `finish`."""

    spec: FillSpec
    spans: tuple[Span, ...]
    finish: Finish
    child: int | None = None
    """A number to fold into each key first."""
    only_on_cpu: bool = False
    """For bits that JAX's operations go on to read. Elsewhere XLA fuses JAX's own bits into those
    operations, where a fill would cost a buffer."""
    takes_first_word: bool = False
    """For such bits: each Threefry block's first word, in place of the XOR of its two."""

    @property
    def key_axes(self) -> list[int]:
        return [axis for axis, span in enumerate(self.spans) if span.of_keys]

    def source_axes(self, *, of_keys: bool) -> list[int]:
        """The array's axes that run through the keys, or through the draw, in its own order."""
        axes = [axis for axis, span in enumerate(self.spans) if span.of_keys == of_keys]
        return sorted(axes, key=lambda axis: -self.spans[axis].stride)

    def extents(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.spans[axis].extent for axis in axes)


class Filling(NamedTuple):
    """Pieces that cover an array, each ending in its dtype. A method gives None where it cannot."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: tuple[Piece, ...]
    sharding: NamedSharding | None = None
    """The result's type on an explicit mesh. By default it is sharded as the keys are."""

    @classmethod
    def of(cls, spec: FillSpec, batch: Sequence[int] = ()) -> "Filling":
        """`draw` for each key of an array of shape `batch`."""
        spans = (*_dense(batch, of_keys=True), *_dense(spec.shape))
        return cls(
            (*batch, *spec.shape), spec.dtype, (Piece(spec, spans, Finish(spec.dtype.name)),)
        )

    @property
    def keyed(self) -> list[Piece]:
        """The pieces that take keys, in the order of their operands."""
        return [piece for piece in self.pieces if not piece.spec.is_constant]

    @property
    def only_on_cpu(self) -> bool:
        return any(piece.only_on_cpu for piece in self.pieces)

    @property
    def is_plain(self) -> bool:
        """Whether this is one draw as it comes, after the axes of its keys."""
        piece, *others = self.pieces
        if others or piece.spec.is_constant or piece.child is not None:
            return False
        if piece.finish.steps:
            return False
        order = piece.key_axes + piece.source_axes(of_keys=False)
        return order == sorted(order)

    def batched(self, size: int) -> "Filling":
        """With a new first axis, which every array of keys has too."""

        def span(piece: Piece) -> Span:
            of_keys = not piece.spec.is_constant
            inner = piece.extents(piece.source_axes(of_keys=of_keys))
            return Span(0, size, math.prod(inner), of_keys)

        pieces = tuple(each._replace(spans=(span(each), *each.spans)) for each in self.pieces)
        return Filling((size, *self.shape), self.dtype, pieces)

    def transposed(self, order: Sequence[int]) -> "Filling":
        pieces = tuple(
            piece._replace(spans=tuple(piece.spans[axis] for axis in order))
            for piece in self.pieces
        )
        return Filling(tuple(self.shape[axis] for axis in order), self.dtype, pieces)

    def reshaped(self, shape: Sequence[int]) -> "Filling | None":
        if len(shape) > MOST_AXES:
            return None
        pieces = []
        for piece in self.pieces:
            spans = [Span(0, 1, 0)] * len(shape)
            for old, new in axis_groups(self.shape, shape):
                regrouped = _regroup(
                    [piece.spans[axis] for axis in old],
                    [self.shape[axis] for axis in old],
                    [shape[axis] for axis in new],
                )
                if regrouped is None:
                    return None
                for axis, span in zip(new, regrouped, strict=True):
                    spans[axis] = span
            pieces.append(piece._replace(spans=tuple(spans)))
        return Filling(tuple(shape), self.dtype, tuple(pieces))

    def cast(self, dtype: np.dtype[Any]) -> "Filling | None":
        if dtype == self.dtype:
            return self
        filling = self._then("cast", lambda finish: finish.cast(dtype.name))
        return filling and filling._replace(dtype=dtype)

    def negated(self) -> "Filling | None":
        return self._then("negated", lambda finish: finish.times(-1))

    def times(self, factor: float) -> "Filling | None":
        return self if factor == 1 else self._then("times", lambda finish: finish.times(factor))

    def plus(self, addend: float) -> "Filling | None":
        """XLA drops a sum with either zero, which would change the sign of -0.0."""
        return self if addend == 0 else self._then("plus", lambda finish: finish.plus(addend))

    def clamped(self, low: float, high: float) -> "Filling | None":
        return self._then("clamped", lambda finish: finish.clamped(low, high))

    def may_merge_with(self, step: str) -> bool:
        """Whether XLA may skip the last rounding so far, if the method of this name comes next.

        The kernels round every step, so they would then give other bits than XLA does.
        """
        if step in ("negated", "clamped"):
            return False
        for piece in self.pieces:
            earlier = [each.name for each in piece.finish.steps if not each.is_negation]
            if self.dtype.itemsize < 4:  # XLA may keep float32 from one step to the next.
                if any(name != "clamped" for name in earlier):
                    return True
            elif earlier and (earlier[-1], step) in _MERGED:
                return True
        return False

    def _then(self, step: str, extend: Callable[[Finish], Finish | None]) -> "Filling | None":
        if self.may_merge_with(step):
            return None
        pieces = []
        for piece in self.pieces:
            spec, finish = piece.spec, extend(piece.finish)
            if finish is None or not spec.is_ordinary:
                return None
            if not finish.is_safe_for_resolved(spec.resolved, spec.algorithm):
                return None
            pieces.append(piece._replace(finish=finish))
        return self._replace(pieces=tuple(pieces))


def concatenated(parts: Sequence[Filling], axis: int) -> Filling:
    pieces, offset = [], 0
    for part in parts:
        for piece in part.pieces:
            spans = list(piece.spans)
            spans[axis] = spans[axis]._replace(start=spans[axis].start + offset)
            pieces.append(piece._replace(spans=tuple(spans)))
        offset += part.shape[axis]
    shape = (*parts[0].shape[:axis], offset, *parts[0].shape[axis + 1 :])
    return Filling(shape, parts[0].dtype, tuple(pieces))


def share_keys(fillings: Sequence[Filling], keys: Sequence[_Operand]) -> list[list[_Operand]]:
    """Each filling's part of one flat list of operands."""
    remaining = iter(keys)
    return [list(itertools.islice(remaining, len(filling.keyed))) for filling in fillings]


def axis_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into each other, without axes of size 1."""
    olds, news = ((axis for axis, size in enumerate(each) if size > 1) for each in (old, new))
    for first in olds:
        before, after = [first], [next(news)]
        while surplus := math.prod(old[i] for i in before) - math.prod(new[i] for i in after):
            if surplus > 0:
                after.append(next(news))
            else:
                before.append(next(olds))
        yield before, after


def common_refinement(old: Sequence[int], new: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that splitting axes makes of both, if there is one."""
    sizes = (itertools.accumulate(each, operator.mul, initial=1) for each in (old, new))
    steps = list(itertools.pairwise(sorted(set(itertools.chain(*sizes)))))
    return None if any(b % a for a, b in steps) else tuple(b // a for a, b in steps)


def _dense(shape: Sequence[int], *, of_keys: bool = False) -> list[Span]:
    return [Span(0, size, math.prod(shape[i + 1 :]), of_keys) for i, size in enumerate(shape)]


def _regroup(spans: list[Span], old: list[int], new: list[int]) -> list[Span] | None:
    """Spans over axes of sizes `old` as spans over `new`.

    They must be one range of the axes' elements, run evenly through the source, and be a block of
    the new axes as well.
    """
    count = math.prod(span.extent for span in spans)
    first = int(np.ravel_multi_index([span.start for span in spans], old))
    last = int(np.ravel_multi_index([span.start + span.extent - 1 for span in spans], old))
    moving = [span for span in spans if span.extent > 1] or [Span(0, 1, 0)]
    is_even = all(
        (outer.stride, outer.of_keys) == (inner.stride * inner.extent, inner.of_keys)
        for outer, inner in itertools.pairwise(moving)
    )
    starts, ends = np.unravel_index(first, new), np.unravel_index(last, new)
    extents = [max(0, int(end - start) + 1) for start, end in zip(starts, ends, strict=True)]
    if not is_even or not last - first + 1 == count == math.prod(extents):
        return None
    return [
        Span(int(start), span.extent, span.stride * moving[-1].stride, moving[-1].of_keys)
        for start, span in zip(starts, _dense(extents), strict=True)
    ]
