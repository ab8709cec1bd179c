"""Cuts a step that goes element by element, or row by row, into fixed blocks.

PyTorch's vector and scalar code may round apart, so such a step's bits depend on how it is cut.
Here the global shapes alone decide that, and not the shard or the number of threads. A rank
computes the blocks that touch its shard. Each block is one call of the operator on one thread, with
the strides and the alignment that it has in the whole tensor.
"""

from collections.abc import Iterator
from typing import NamedTuple

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._tape import _operators, _samplers
from shardinit.torch._tape._steps import Call, Step, View

# In elements: enough to be worth following back to the draws, and few enough to stay in a cache.
BLOCK = 2**19

# A block that is spread over more elements than this many blocks have saves too little memory.
_MOST_SPREAD = 4


class Block(NamedTuple):
    """Some rows of a step. For a step that goes element by element, each element is a row."""

    views: tuple[View, ...]  # the step's, without those of no dimensions
    rows: Walk
    """Where the rows begin in each view, and then their numbers."""
    row_layouts: tuple[Layout, ...]  # of one row, in each view

    @property
    def layouts(self) -> dict[View, Layout]:
        """The block's positions in each view."""
        return {
            view: Layout(starts.shape + row.shape, starts.strides + row.strides, starts.offset)
            for view, starts, row in zip(self.views, self.rows, self.row_layouts, strict=False)
        }

    @property
    def numbers(self) -> Layout:
        return self.rows[-1]

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of the elements in its largest view."""
        return self.numbers.count * max(row.count for row in self.row_layouts)

    @property
    def is_compact(self) -> bool:
        """Whether the blocks of this step take little memory."""
        layouts = next(self.cut()).layouts.values()
        return all(layout.last - layout.offset < _MOST_SPREAD * BLOCK for layout in layouts)

    def narrow(self, dim: int, start: int, stop: int) -> "Block":
        return self._replace(rows=tuple([rows.narrow(dim, start, stop) for rows in self.rows]))

    def cut(self, wanted: range | None = None) -> Iterator["Block"]:
        """Into the fixed blocks, without those that have none of the `wanted` row numbers."""
        shape, strides, first = self.numbers
        if self.count <= BLOCK or self.numbers.count == 1:
            yield self
            return
        dim = next(dim for dim, size in enumerate(shape) if size > 1)
        height, start, stop = max(1, BLOCK // (self.count // shape[dim])), 0, shape[dim]
        if wanted is not None:
            start = max(0, (wanted.start - first) // strides[dim] // height * height)
            stop = min(stop, (wanted.stop - 1 - first) // strides[dim] + 1)
        for top in range(start, stop, height):
            yield from self.narrow(dim, top, min(top + height, shape[dim])).cut(wanted)

    def rows_of(self, view: View, positions: Layout, most: float) -> range:
        """The row numbers between the ends of these positions. `most` is as for `divide`."""
        frame, numbers = self.layouts[view], self.numbers
        within_a_row = (0,) * (len(frame.shape) - len(numbers.shape))
        image = Layout(frame.shape, numbers.strides + within_a_row, numbers.offset)
        found = [part for (part,) in _layouts.translate((positions,), frame, image, most)]
        return range(
            min((part.offset for part in found), default=0),
            max((part.last + 1 for part in found), default=0),
        )


def all_rows(step: Step) -> Block | None:
    """All of a step, if it can be cut into blocks."""
    is_sampled = _samplers.sampler_of(step) is not None
    if not (is_sampled or isinstance(step, Call)):
        return None
    result = step.writes[0]
    views = tuple(dict.fromkeys([*step.reads, *step.writes]))
    if step.overlaps_itself or not all(map(_has_plain_elements, views)):
        return None
    if not all(_layouts.is_nested(view.layout) for view in step.writes):
        return None
    if isinstance(step, Call) and not _operators.describe(step.invocation.operator).is_pointwise:
        return _by_rows(step, views)
    if not is_sampled and not result.layout.shape:
        return None

    # Type promotion tells a tensor of no dimensions from any other, so those stay as they are.
    views = tuple(view for view in views if view.layout.shape or view == result)
    shape = result.layout.shape
    spread = [view.layout.broadcast(shape) for view in views]
    *rows, _ = _layouts.merged((*spread, result.layout))
    return Block(views, (*rows, row_major(rows[0].shape)), (Layout((), ()),) * len(views))


def is_read_across(read: Layout, order: Layout) -> bool:
    """Whether a reader that follows the memory of `order` meets many blocks for a few elements of
    each, as through a transpose. It would then compute every block for each of its pieces."""
    positions = read.broadcast(order.shape).without_repeats()
    walk = _layouts.merged((positions, order._replace(shape=positions.shape)))
    piece = next(_layouts.chunks(walk, BLOCK))[0]
    return piece.last - piece.offset > max(2 * BLOCK, _MOST_SPREAD * piece.count)


def _by_rows(step: Call, views: tuple[View, ...]) -> Block | None:
    count = min(_operators.row_dimensions(step), default=0)
    shape = step.reads[0].layout.shape[:count] if count else ()
    if not shape or any(view.layout.shape[:count] != shape for view in views):
        return None
    layouts = [view.layout for view in views]
    starts = [Layout(shape, layout.strides[:count], layout.offset) for layout in layouts]
    rows = [Layout(layout.shape[count:], layout.strides[count:]) for layout in layouts]
    return Block(views, (*starts, row_major(shape)), tuple(rows))


def _has_plain_elements(view: View) -> bool:
    return view.layout.count > 0 and not view.is_conj and not view.is_neg
