"""Computes the fixed blocks that a part of a step touches."""

from collections.abc import Callable, Iterator

import torch

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._tape import _arena, _whole
from shardinit.torch._tape._block_cache import BlockCache, Written
from shardinit.torch._tape._blocks import Block
from shardinit.torch._tape._steps import Call, Moment, Step, View, Write
from shardinit.torch._tape._whole import Schedule

FillOperand = Callable[[Moment, Layout, torch.Tensor], None]

# No vector has more elements, so elements that are further apart never share one.
_VECTOR = 128


class BlockResults:
    def __init__(self, schedule: Schedule, source: _arena.Source, cache: BlockCache) -> None:
        self._schedule, self._source, self._cache = schedule, source, cache
        # Operands' memory is used again. Each small result that stays in the cache would otherwise
        # keep the C library from reusing the large operand that was freed beside it.
        self._spare: list[torch.UntypedStorage] = []

    def touching(
        self, write: Write, positions: Layout, fill_operand: FillOperand, most: float
    ) -> Iterator[tuple[torch.Tensor, Layout]]:
        """The values of each block that has any of these positions, and where in the written view
        they lie. They may have another dtype. `most` is as for `divide`."""
        step, view = write
        rows = self._schedule.in_blocks[step]
        wanted = rows.rows_of(view, positions, most)
        is_flat = len(rows.layouts[view].shape) == 1 and rows.count == rows.numbers.count
        for block in rows.cut(wanted):
            frame = block.layouts[view]
            if not _layouts.divide((positions,), frame, most=most)[0]:
                continue
            written = self._cache.get(step, block)
            if written is None and is_flat and step in self._schedule.summaries:
                written = self._compute(step, block, fill_operand, wanted)
            elif written is None:
                written = self._compute(step, block, fill_operand)
                self._cache.add(step, block, written)
            yield written[view], frame

    def _compute(
        self, step: Step, block: Block, fill_operand: FillOperand, wanted: range | None = None
    ) -> Written:
        """With `wanted`, only those rows are right. Their operands are computed, in whole vectors,
        and ones stand in for the rest, which no operator refuses."""
        needed = block
        if wanted is not None:
            start, stop = wanted.start - block.numbers.offset, wanted.stop - block.numbers.offset
            start, stop = start - start % _VECTOR, stop + -stop % _VECTOR
            needed = block.narrow(0, max(start, 0), min(stop, block.count))
        layouts = block.layouts
        tensors: dict[View, torch.Tensor] = {}

        def tensor_of(view: View) -> torch.Tensor:
            if view not in tensors:
                spare = self._spare.pop() if self._spare and view not in step.writes else None
                tensors[view] = _arena.laid_out_as(
                    view.dtype, layouts.get(view, view.layout), spare
                )
            return tensors[view]

        for view in _whole.operands_of(step):
            tensor, positions = tensor_of(view), needed.layouts.get(view, view.layout)
            if needed.count < block.count and view in layouts and layouts[view].strides != (0,):
                skipped = needed.numbers.offset - block.numbers.offset
                tensor = tensor.fill_(1).narrow(0, skipped, needed.count)
            fill_operand(Moment(view, step.time), positions, tensor)
        written = _arena.run_block(step, block, tensor_of, self._source)
        for sibling in self._siblings(step) if wanted is None else ():
            (operand,) = step.reads
            first = block.numbers.offset
            for its in self._schedule.in_blocks[sibling].cut(range(first, first + 1)):
                if its.layouts[operand] == layouts[operand] and not self._cache.get(sibling, its):
                    results = _arena.run_block(sibling, its, tensor_of, self._source)
                    self._cache.add(sibling, its, results)
        in_use = {tensor.untyped_storage() for tensor in written.values()}
        self._spare += {tensor.untyped_storage() for tensor in tensors.values()} - in_use
        return written

    def _siblings(self, step: Step) -> list[Step]:
        """The other summaries of the same values, as each row's greatest is to its least. They are
        computed while the operand is at hand."""
        summaries = self._schedule.summaries
        if step not in summaries or (values := _only_operand(step)) is None:
            return []
        return [
            other for other in summaries if other is not step and _only_operand(other) == values
        ]


def _only_operand(step: Step) -> tuple[View, Write | None] | None:
    """For a step from one tensor to new ones: that, and the last write to its memory."""
    if not isinstance(step, Call) or len(step.reads) != 1 or step.updates:
        return None
    (view,) = step.reads
    if not view.layout.shape or tuple(step.writes) != step.invocation.results:
        return None
    return view, next(view.memory.writes_before(step.time, view.layout), None)
