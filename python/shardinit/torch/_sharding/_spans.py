"""An index of layouts by where they lie."""

import functools
from typing import Generic, TypeVar

from shardinit.torch._sharding._layouts import Layout, is_nested

Item = TypeVar("Item")
Content = TypeVar("Content")
Interval = tuple[int, int]  # the first and the last


@functools.lru_cache(maxsize=4096)
def _width(shape: tuple[int, ...], strides: tuple[int, ...], pitch: int) -> int:
    if not is_nested(Layout(shape, strides)):
        return pitch
    return Layout(shape, tuple([stride % pitch for stride in strides])).last


def _columns(layout: Layout, pitch: int) -> Interval:
    """With memory read as rows of this length: columns that hold all of the layout's positions."""
    first = layout.offset % pitch
    last = first + _width(layout.shape, layout.strides, pitch)
    return (first, last) if first <= last < pitch else (0, pitch - 1)


@functools.lru_cache(maxsize=4096)
def _pitch(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """A layout's longest step, which is the length of a row if it is a block of a matrix."""
    steps = zip(shape, strides, strict=True)
    return max([stride for size, stride in steps if size > 1], default=1) or 1


def are_apart(first: Layout, second: Layout) -> bool:
    """Quick, and true only if they have no position in common."""
    pitch = _pitch(first.shape, first.strides)
    (left, right), (its_left, its_right) = _columns(first, pitch), _columns(second, pitch)
    if right < its_left or its_right < left:
        return True
    return first.last < second.offset or second.last < first.offset


def _bins_near(bins: dict[int, Content], interval: Interval, scale: int) -> list[int]:
    numbers = range((interval[0] >> scale) - 1, (interval[1] >> scale) + 1)
    if len(numbers) < len(bins):
        return [number for number in numbers if number in bins]
    return [number for number in bins if number in numbers]


class Spans(Generic[Item]):
    """Finds the items near a layout without a look at all of them.

    An item is filed by the span of its positions, and then by that of its columns, since the
    columns of a matrix all have nearly the same positions at their ends. Each span is filed by the
    power of two above its length and by its start in that unit, so it reaches at most the next bin.
    """

    def __init__(self) -> None:
        self._groups: dict[
            tuple[int, int, int], dict[int, dict[int, list[tuple[Interval, Interval, Item]]]]
        ] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, layout: Layout, item: Item) -> None:
        pitch = _pitch(layout.shape, layout.strides)
        first, last = span = layout.offset, layout.last
        left, right = columns = _columns(layout, pitch)
        scale, column_scale = (last - first).bit_length(), (right - left).bit_length()
        rows = self._groups.setdefault((pitch, scale, column_scale), {})
        bins = rows.setdefault(first >> scale, {})
        bins.setdefault(left >> column_scale, []).append((span, columns, item))

    def near(self, layout: Layout, remove: bool = False) -> list[Item]:
        """The items that may share a position with this layout."""
        first, last = span = layout.offset, layout.last
        found = []
        for group, rows in list(self._groups.items()):
            pitch, scale, column_scale = group
            left, right = columns = _columns(layout, pitch)
            for row in _bins_near(rows, span, scale):
                bins = rows[row]
                for column in _bins_near(bins, columns, column_scale):
                    others = []
                    for entry in bins[column]:
                        (low, high), (start, end), item = entry
                        if low <= last and high >= first and start <= right and end >= left:
                            found.append(item)
                        else:
                            others.append(entry)
                    if remove and others:
                        bins[column] = others
                    elif remove:
                        del bins[column]
                if not bins:
                    del rows[row]
            if not rows:
                del self._groups[group]
        return found
