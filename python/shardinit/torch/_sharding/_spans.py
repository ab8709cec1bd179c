"""An index of layouts by the stretch of positions that they span."""

from typing import Generic, TypeVar

from shardinit.torch._sharding._layouts import Layout

Item = TypeVar("Item")


class Spans(Generic[Item]):
    """Finds the items near a layout without a look at all of them.

    An item is filed by the power of two above its length, and by its start in that unit, so it
    reaches at most into the next bin.
    """

    def __init__(self) -> None:
        self._bins: dict[int, dict[int, list[tuple[int, int, Item]]]] = {}

    def __bool__(self) -> bool:
        return any(self._bins.values())

    def add(self, layout: Layout, item: Item) -> None:
        first, last = layout.offset, layout.last
        scale = (last - first).bit_length()
        self._bins.setdefault(scale, {}).setdefault(first >> scale, []).append((first, last, item))

    def near(self, layout: Layout, remove: bool = False) -> list[Item]:
        """The items whose spans overlap this one's."""
        first, last = layout.offset, layout.last
        found = []
        for scale, bins in self._bins.items():
            numbers = range((first >> scale) - 1, (last >> scale) + 1)
            fewer = numbers if len(numbers) < len(bins) else list(bins)
            for number in [number for number in fewer if number in bins]:
                entries = bins[number]
                found += [item for low, high, item in entries if low <= last and high >= first]
                if remove:
                    entries[:] = [entry for entry in entries if entry[0] > last or entry[1] < first]
                    if not entries:
                        del bins[number]
        return found
