"""Steps that write or read listed rows, or write through a mask, in a form that a shard can use."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardinit.torch._compat import aten
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._tape import _operators
from shardinit.torch._tape._steps import Call, Invocation, View

# Each listed row is a copy of its own, which takes as long as computing many elements. A list may
# have a few rows, and one more for every so many elements of the tensor.
_FEW_ROWS = 32
_ELEMENTS_A_ROW = 2**12

# Rows that interleave, as a matrix's columns do, are met again in each stretch of this length.
_STRETCH = 2**19

_MOST_INDEX_BYTES = 2**24


class Listing(NamedTuple):
    """A step that copies row by row. A row is what one entry of the indices selects."""

    written: View
    indexed: View  # the step's first argument
    dims: tuple[int, ...]  # those of it that the indices select in
    indices: tuple[View, ...]
    shape: tuple[int, ...]  # of the list
    values: Any  # a view or a number; or None, if the step reads the rows

    @property
    def is_in_place(self) -> bool:
        return self.written == self.indexed

    @property
    def reads(self) -> list[View]:
        operands = (*self.indices, self.values, None if self.is_in_place else self.indexed)
        return [each for each in operands if isinstance(each, View)]


def form_of(step: Call) -> Call | Listing | None:
    name, given = _operators.arguments_of(step)
    if "out" in given or given.get("accumulate") or len(step.writes) != 1:
        return None
    if name in ("index", "index_put"):
        indices, values = list(given["indices"]), given.get("values")
    elif name in ("index_select", "index_fill", "index_copy") and given["self"].layout.shape:
        index, dim = given["index"], given["dim"] % len(given["self"].layout.shape)
        if _is_mask(index) or len(index.layout.shape) != 1:
            return None
        indices, values = [*[None] * dim, index], given.get("value", given.get("source"))
    else:
        return None

    written, indexed = step.writes[0], given["self"]
    if isinstance(values, View) and values.dtype != written.dtype:
        return None
    dims: list[int] = []
    views, dim = [each for each in indices if each is not None], 0
    for index in indices:
        count = len(index.layout.shape) if index is not None and _is_mask(index) else 1
        dims += [] if index is None else range(dim, dim + count)
        dim += count
    if not dims or dim > len(indexed.layout.shape) or not indexed.layout.count:
        return None
    if not any(map(_is_mask, views)):
        shape = np.broadcast_shapes(*[each.layout.shape for each in views])
        return _if_worthwhile(Listing(written, indexed, tuple(dims), tuple(views), shape, values))
    if len(views) > 1 or not isinstance(values, View):
        return None
    return _through_mask(step, Listing(written, indexed, tuple(dims), tuple(views), (1,), values))


def _is_mask(index: View) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _through_mask(step: Call, listing: Listing) -> Call | Listing | None:
    written, indexed, dims, (mask,), _, values = listing
    shape, first, last = indexed.layout.shape, dims[0], dims[-1]
    if mask.dtype != torch.bool or mask.layout.shape != shape[first : last + 1]:
        return None
    position = len(values.layout.shape) - (len(shape) - last)  # of the list, among the values' dims
    if position >= 0 and (count := values.layout.shape[position]) != 1:
        return _if_worthwhile(listing._replace(shape=(count,)))

    # Every selected row gets the same values, so no element needs to know how many came before it.
    if (rows := _rows_of(values.layout, listing)) is None:
        return None
    before, after = rows.strides[:first], rows.strides[first + 1 :]
    spread = Layout(shape, (*before, *[0] * len(dims), *after), rows.offset)
    strides = (*[0] * first, *mask.layout.strides, *[0] * len(after))
    chosen = Layout(shape, strides, mask.layout.offset)
    reads = (mask._replace(layout=chosen), values._replace(layout=spread), indexed)
    call = Call(Invocation(aten.where.self, reads, {}, (written,)), step.writes, reads)
    call.time, call.is_exact = step.time, True
    return call


def _if_worthwhile(listing: Listing) -> Listing | None:
    layout, count = listing.indexed.layout, math.prod(listing.shape)
    row = _without(layout, listing.dims)
    visits = count * (1 + (row.last - row.offset) // _STRETCH)
    if visits > _FEW_ROWS + layout.count // _ELEMENTS_A_ROW:
        return None
    index_bytes = sum(each.layout.count * each.dtype.itemsize for each in listing.indices)
    if max(index_bytes, count * 8) > _MOST_INDEX_BYTES:
        return None
    if isinstance(listing.values, View):
        if (rows := _rows_of(listing.values.layout, listing)) is None:
            return None
        # Where a table of indices names a row twice, the strides decide which values it gets.
        if len(listing.shape) > 1 and any(rows.strides[dim] for dim in _list_dims(listing)):
            return None
    return listing


def _without(layout: Layout, dims: Sequence[int]) -> Layout:
    kept = [dim for dim in range(len(layout.shape)) if dim not in dims]
    sizes, strides = ([each[dim] for dim in kept] for each in layout[:2])
    return Layout(tuple(sizes), tuple(strides), layout.offset)


def _list_dims(listing: Listing) -> range:
    """Among those of all the rows together. As in NumPy, indices that are apart put it first."""
    dims = listing.dims
    start = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    return range(start, start + len(listing.shape))


def _rows_of(layout: Layout, listing: Listing) -> Layout | None:
    """Broadcast to the shape of all the rows together, if it can be."""
    row, start = _without(listing.indexed.layout, listing.dims).shape, _list_dims(listing).start
    shape = (*row[:start], *listing.shape, *row[start:])
    pairs = zip(reversed(layout.shape), reversed(shape), strict=False)
    if len(layout.shape) > len(shape) or any(size not in (1, full) for size, full in pairs):
        return None
    return layout.broadcast(shape)


class Rows:
    """A listing, with the values of its indices."""

    def __init__(self, listing: Listing, indices: Sequence[torch.Tensor]) -> None:
        self._listing = listing
        written, indexed, dims, _, shape, values = listing
        if _is_mask(listing.indices[0]):
            indices = indices[0].nonzero().unbind(1)
            if indices[0].shape != shape:
                raise RuntimeError(f"a mask selects {len(indices[0])} rows for {shape[0]} values")
        numbers = [np.broadcast_to(each.long().numpy(), shape) for each in indices]
        for dim, each in zip(dims, numbers, strict=True):
            size = indexed.layout.shape[dim]
            if (outside := each[(each < -size) | (each >= size)]).size:
                raise IndexError(
                    f"index {outside[0]} is out of bounds for dimension {dim} with size {size}"
                )

        def by_index(layout: Layout) -> tuple[Layout, NDArray[np.int64]]:
            steps = zip(dims, numbers, strict=True)
            offsets = sum(each % layout.shape[dim] * layout.strides[dim] for dim, each in steps)
            return _without(layout, dims), np.ravel(offsets) + layout.offset

        def in_order(layout: Layout) -> tuple[Layout, NDArray[np.int64]]:
            rows, own = _rows_of(layout, listing), _list_dims(listing)
            assert rows is not None
            steps = zip(own, np.indices(shape, sparse=True), strict=True)
            offsets = sum(each * rows.strides[dim] for dim, each in steps)
            return _without(rows, own), np.ravel(offsets) + layout.offset

        self._source: View | None = None
        if values is None:
            self._row, self._starts = in_order(written.layout)
            self._source, self._source_rows = indexed, by_index(indexed.layout)
        else:
            self._row, self._starts = by_index(written.layout)
            if isinstance(values, View):
                self._source, self._source_rows = values, in_order(values.layout)

    def copies(self, near: Layout) -> Iterator[tuple[Layout, Any]]:
        """In order, each part of the written view and the view or the number that it gets. Some
        that lie elsewhere are left out."""
        listing, reach = self._listing, self._row.last - self._row.offset
        if listing.values is not None and not listing.is_in_place:
            yield listing.written.layout, listing.indexed
        is_near = (self._starts <= near.last) & (self._starts + reach >= near.offset)
        for entry in np.flatnonzero(is_near):
            row = self._row._replace(offset=int(self._starts[entry]))
            if self._source is None:
                yield row, listing.values
            else:
                layout, starts = self._source_rows
                yield row, self._source._replace(layout=layout._replace(offset=int(starts[entry])))
