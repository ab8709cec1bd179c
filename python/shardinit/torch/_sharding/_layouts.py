"""Strided sets of positions, and where two of them meet.

All of sharded replay rests on one question: which elements of this view lie in that one, and where
in it? `divide` answers it for any strides, with no array of indices.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """Element `i` of `shape` is at position `offset + dot(i, strides)`. No stride is negative."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def last(self) -> int:
        """The greatest position, if there is any."""
        shape, strides, offset = self
        if len(shape) == 1:  # These two are nearly all, and this is asked very often.
            return offset + (shape[0] - 1) * strides[0]
        if len(shape) == 2:
            return offset + (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1]
        return offset + sum(map(operator.mul, shape, strides)) - sum(strides)

    def narrow(self, dim: int, start: int, stop: int) -> "Layout":
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        return Layout(shape, self.strides, self.offset + start * self.strides[dim])

    def fold(self, dim: int, inner: int) -> "Layout":
        """With one dimension as two, the second of size `inner`."""
        size, stride = self.shape[dim], self.strides[dim]
        shape = (*self.shape[:dim], size // inner, inner, *self.shape[dim + 1 :])
        strides = (*self.strides[:dim], stride * inner, stride, *self.strides[dim + 1 :])
        return Layout(shape, strides, self.offset)

    def broadcast(self, shape: tuple[int, ...]) -> "Layout":
        if shape == self.shape:
            return self
        kept = [
            0 if size == 1 else stride
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return Layout(shape, (*[0] * (len(shape) - len(kept)), *kept), self.offset)

    def without_repeats(self) -> "Layout":
        """With each broadcast dimension cut down to one element."""
        if 0 not in self.strides:
            return self
        steps = zip(self.shape, self.strides, strict=True)
        return self._replace(
            shape=tuple(size if stride else min(size, 1) for size, stride in steps)
        )


Walk = tuple[Layout, ...]
"""Layouts of one shape, stepped through together: the same elements in several places."""


def _row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, _row_major_strides(shape))


def block(shape: tuple[int, ...], ranges: Sequence[range]) -> Layout:
    """The row-major indices of the block that takes a range in each dimension."""
    pitches = _row_major_strides(shape)  # torch.compile traces this, and warns of any cache.
    return Layout(
        tuple(map(len, ranges)),
        tuple(taken.step * pitch for taken, pitch in zip(ranges, pitches, strict=True)),
        sum(taken.start * pitch for taken, pitch in zip(ranges, pitches, strict=True)),
    )


@functools.lru_cache(maxsize=4096)
def _nests(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1:
            if stride <= reach:
                return False
            reach += (size - 1) * stride
    return True


def is_nested(layout: Layout) -> bool:
    """Whether each dimension steps over all the finer ones, as after slicing and transposing."""
    return _nests(layout.shape, layout.strides)


def is_dense(layout: Layout) -> bool:
    """Whether it has each position between its ends, once."""
    return layout.last - layout.offset + 1 == layout.count and is_nested(layout)


def holds(frame: Layout, layout: Layout) -> bool:
    """Quick, and true only if the frame has all of the layout's positions."""
    return frame.offset <= layout.offset and layout.last <= frame.last and is_dense(frame)


def cut(walk: Walk, dim: int, at: int) -> list[Walk]:
    size = walk[0].shape[dim]
    return [
        tuple([layout.narrow(dim, start, stop) for layout in walk])
        for start, stop in ((0, at), (at, size))
    ]


def chunks(walk: Walk, most: int) -> Iterator[Walk]:
    """The walk in parts of at most so many elements."""
    shape, count = walk[0].shape, walk[0].count
    if count <= most:
        yield walk
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    rows = max(1, most // (count // shape[dim]))
    for start in range(0, shape[dim], rows):
        stop = min(start + rows, shape[dim])
        yield from chunks(tuple(layout.narrow(dim, start, stop) for layout in walk), most)


@functools.lru_cache(maxsize=1024)
def merged(walk: Walk) -> Walk:
    """The same elements in the fewest dimensions, but at least one, in the last layout's order."""
    shape = walk[0].shape
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for _, dim in sorted((walk[-1].strides[d], d) for d, size in enumerate(shape) if size != 1):
        step = tuple([layout.strides[dim] for layout in walk])
        if sizes and step == tuple([sizes[0] * finer for finer in steps[0]]):
            sizes[0] *= shape[dim]
        else:
            sizes.insert(0, shape[dim])
            steps.insert(0, step)
    if not sizes:
        return tuple([Layout((1,), (1,), layout.offset) for layout in walk])
    return tuple(
        [
            Layout(tuple(sizes), strides, layout.offset)
            for layout, strides in zip(walk, zip(*steps, strict=True), strict=True)
        ]
    )


class TooManyPartsError(Exception):
    """A division has passed the limit that its caller set."""


class _Level(NamedTuple):
    """One dimension of a frame, and a step along it in each image."""

    size: int
    stride: int
    steps: tuple[int, ...]


def _levels(frame: Layout, images: Sequence[Layout]) -> list[_Level]:
    """From the coarsest to the finest, merged where that changes no position."""
    levels = [_Level(1, 1, (0,) * len(images))]  # Between the finest dimension's steps lie gaps.
    for stride, dim in sorted((frame.strides[d], d) for d, n in enumerate(frame.shape) if n > 1):
        level = _Level(frame.shape[dim], stride, tuple([image.strides[dim] for image in images]))
        finer = levels[-1]
        if finer.size == 1 and stride == 1:
            levels[-1] = level
        elif (stride, level.steps) == (
            finer.size * finer.stride,
            tuple([finer.size * step for step in finer.steps]),
        ):
            levels[-1] = finer._replace(size=finer.size * level.size)
        else:
            levels.append(level)
    return levels[::-1]


def _cut_near(walk: Walk, positions: Layout, boundary: int) -> list[Walk]:
    """Two parts, of which one if possible has all its `positions` on one side of the boundary."""
    stride, dim = max((positions.strides[d], d) for d, n in enumerate(positions.shape) if n > 1)
    size = positions.shape[dim]
    last_of_first = positions.last - (size - 1) * stride
    for position in (last_of_first, positions.offset):
        below = -((position - boundary) // stride)
        if 0 < below < size:
            return cut(walk, dim, below)
    return cut(walk, dim, size // 2)


def _untangle(walk: Walk, remainders: Layout, modulus: int) -> list[Walk]:
    """Parts that come nearer to having remainders that never reach the modulus."""
    for dim, (size, stride) in enumerate(zip(remainders.shape, remainders.strides, strict=True)):
        period = modulus // math.gcd(stride, modulus)
        if stride and size > period:
            if size % period:
                return cut(walk, dim, size - size % period)
            return [tuple([layout.fold(dim, period) for layout in walk])]
    return _cut_near(walk, remainders, modulus)


def divide(
    walk: Walk, frame: Layout, images: Sequence[Layout] = (), most: float = math.inf
) -> tuple[list[Walk], list[Walk]]:
    """The parts of a walk whose first layout is inside `frame`, and the parts outside it.

    The frame must be nested. Each image has the frame's shape, and adds a layout to the parts
    inside: where the image has the elements that they meet in the frame. Once it has more than
    `most` parts, it gives up with `TooManyPartsError`.
    """
    positions = walk[0]
    if 0 in positions.shape:
        return [], []
    if positions == frame:
        return [(*walk, *images)], []
    if 0 in frame.shape:
        return [], [walk]
    if not images and holds(frame, positions):
        return [walk], []
    try:
        inside, outside = _divide_in_few(walk, frame, tuple(images), min(most, _FEW_PARTS))
    except TooManyPartsError:
        if most <= _FEW_PARTS:
            raise
        return _divide(walk, frame, images, most)
    return inside.copy(), outside.copy()


def _divide(
    walk: Walk, frame: Layout, images: Sequence[Layout], most: float
) -> tuple[list[Walk], list[Walk]]:
    positions = walk[0]
    levels, given = _levels(frame, images), len(walk)
    zeros = (0,) * len(positions.shape)
    # A position is read as a number whose digits are the frame's coordinates. The last layout of
    # each part has the digits that are still to be read.
    start = (
        *walk,
        *[Layout(positions.shape, zeros, image.offset) for image in images],
        Layout(positions.shape, positions.strides, positions.offset - frame.offset),
    )
    inside: list[Walk] = []
    outside: list[Walk] = []
    pending = [(0, start)]
    while pending:
        if len(inside) + len(outside) > most:
            raise TooManyPartsError
        depth, part = pending.pop()
        if depth == len(levels):
            inside.append(part[:-1])
            continue
        size, stride, steps = levels[depth]
        rest, limit = part[-1], size * stride
        last = rest.last
        if last < 0 or rest.offset >= limit:
            outside.append(part[:given])
            continue
        if rest.offset < 0 or last >= limit:
            boundary = 0 if rest.offset < 0 else limit
            pending += [(depth, piece) for piece in _cut_near(part, rest, boundary)]
            continue
        remainders = Layout(
            rest.shape, tuple([pitch % stride for pitch in rest.strides]), rest.offset % stride
        )
        if remainders.last >= stride:
            pending += [(depth, piece) for piece in _untangle(part, remainders, stride)]
            continue
        moved = [
            Layout(
                rest.shape,
                tuple(
                    [a + b // stride * step for a, b in zip(at.strides, rest.strides, strict=True)]
                ),
                at.offset + rest.offset // stride * step,
            )
            for at, step in zip(part[given:-1], steps, strict=True)
        ]
        pending.append((depth + 1, (*part[:given], *moved, remainders)))
    return inside, outside


# A model repeats its layers, and so these divisions. Only the small ones are worth their memory.
_FEW_PARTS = 8
_divide_in_few = functools.lru_cache(maxsize=1024)(_divide)


def translate(walk: Walk, frame: Layout, image: Layout, most: float = math.inf) -> list[Walk]:
    """The parts inside `frame`, with their first layout moved from there to `image`."""
    if frame.strides == image.strides and frame == row_major(frame.shape):
        positions = walk[0]
        if positions.offset >= 0 and positions.last < frame.count:
            moved = Layout(positions.shape, positions.strides, positions.offset + image.offset)
            return [(moved, *walk[1:])]
    return [(part[-1], *part[1:-1]) for part in divide(walk, frame, [image], most)[0]]


def overlap(layout: Layout, frame: Layout) -> bool:
    if is_nested(frame):
        return bool(divide((layout,), frame)[0])
    return layout.offset <= frame.last and frame.offset <= layout.last


def within(layout: Layout, frame: Layout) -> bool:
    return is_nested(frame) and not divide((layout,), frame)[1]
