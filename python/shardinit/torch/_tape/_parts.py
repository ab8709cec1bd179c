"""Computes a part of a view, by following it back from step to step.

A walk's first layout says where to read, and its second where in `out` to write. Casts and steps
with constants are not run where they are met. They are handed down as a tail, so that a draw's
kernel can do them, and a constant goes through them only once.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from shardinit._finish import Finish
from shardinit.torch._fill import _pieces
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, TooManyPartsError, Walk, row_major
from shardinit.torch._sharding._shards import layout_of, part_at
from shardinit.torch._tape import _accelerators, _arena, _arithmetic, _steps, _whole
from shardinit.torch._tape._accelerators import CPU
from shardinit.torch._tape._arithmetic import Tail, Unary
from shardinit.torch._tape._block_cache import BlockCache
from shardinit.torch._tape._block_results import BlockResults
from shardinit.torch._tape._steps import Call, Copy, Draw, Fill, Moment, Step, Values, View, Write
from shardinit.torch._tape._whole import Schedule

Results = dict[Step, dict[View, torch.Tensor]]
"""What steps that were computed whole have written."""

Produce = Callable[[Walk, torch.Tensor], None]

# Each update of a part of a view divides what came before it. With more, they run in place.
_FEW_UPDATES = 4

# A walk that would fall into more parts than this, for its length, is not followed. A part costs
# much, because it may fall apart again at an earlier step.
_FEW_PARTS = 16
_ELEMENTS_A_PART = 2**18

# A view that such walks have crossed this often is computed once and held, if there is room.
_MOST_COVERS = 2
_MOST_HELD_BYTES = 2**30

# An operand that is broadcast costs as much to follow for a few rows as for many. So it is computed
# for all pieces of a result at once, and this many times as much each time that more is needed, up
# to a limit in elements.
_READ_AHEAD, _MOST_AHEAD = 4, 2**17

# The step that is running holds at most this many buffers of a piece's size, beside its operands.
_WORKING_BUFFERS = 4


class Draws(_arena.Source, Protocol):
    def fold(self, step: Draw, tail: Tail) -> tuple[Finish | None, Tail]: ...
    def draw(
        self, step: Draw, walk: Walk, out: torch.Tensor, finish: Finish | None, most: float
    ) -> None: ...


class Parts:
    """It reads `results`, which the caller fills in the order of the schedule's whole steps."""

    def __init__(
        self, schedule: Schedule, draws: Draws, results: Results, blocks: BlockCache
    ) -> None:
        self._schedule, self._draws, self._results = schedule, draws, results
        self._unary: dict[Step, Unary | None] = {}
        self._covered: Counter[Moment] = Counter()
        self._held: dict[Moment, torch.Tensor] = {}
        self._ahead: dict[Moment, tuple[Layout, torch.Tensor]] = {}
        self._blocks = BlockResults(schedule, draws, blocks)
        self._result_count = 0
        self.has_overflowed = False
        """Whether it has written NaN or infinity in float8."""

    def evaluate(self, moment: Moment, walk: Walk, out: torch.Tensor, tail: Tail = ()) -> None:
        """The tail must end in the dtype of `out`."""
        self._result_count = walk[0].count
        self._evaluate(moment, walk, out, tail)

    def _evaluate(self, moment: Moment, walk: Walk, out: torch.Tensor, tail: Tail = ()) -> None:
        positions, layout = walk[0], moment.view.layout
        if positions.without_repeats().shape != positions.shape:
            return self._spread(moment, walk, out, tail)
        if not _layouts.is_dense(layout):
            return self._follow(moment, walk, out, tail, math.inf)
        try:
            most = _FEW_PARTS + (positions.last - positions.offset) / _ELEMENTS_A_PART
            self._follow(moment, walk, out, tail, most)
        except TooManyPartsError:
            self._cover(moment, walk, out, tail)

    def _fill_operand(self, moment: Moment, positions: Layout, out: torch.Tensor) -> None:
        """Into a tensor of their shape, which repeats its elements where they do."""
        self._evaluate(moment, (positions.without_repeats(), layout_of(out).without_repeats()), out)

    def _follow(
        self, moment: Moment, walk: Walk, out: torch.Tensor, tail: Tail, most: float
    ) -> None:
        view, time = moment
        if walk[0] != view.memory.layout:
            walk = _layouts.merged(walk)
        found, is_written = _steps.history(view.memory, time, walk, self._schedule.updates, most)
        while found and (unary := self._update_of_all(found, walk)) is not None:
            tail, time = (unary, *tail), unary.step.time
            while found and found[-1][0].step is unary.step:
                found.pop()

        updates = {call for (step, _), _ in found if (call := self._as_update(step))}
        join_tail = len(updates) <= _FEW_UPDATES and all(map(self._as_unary, updates))
        if updates and join_tail:
            # Each is then the last write to its parts, whose earlier values are followed anew.
            found, is_written = _steps.history(view.memory, time, walk, lambda step: False, most)
        elif updates and (tail or self._device_for(out, view.dtype, updates) != out.device):
            produce = functools.partial(self._follow, Moment(view, time), tail=(), most=most)
            return self._in_pieces(produce, view.dtype, walk, out, tail, updates)

        if not is_written:
            self._fill(0, view.dtype, part_at(out, walk[1]), tail)
        for write, part in found:
            step = write.step
            if not isinstance(step, Call) or step not in updates:
                self.apply(write, part, out, tail, most)
            elif join_tail and (unary := self._as_unary(step)):
                self._follow(Moment(view, step.time), part, out, (unary, *tail), most)
            else:
                self._call(step, part, out, (), most)

    def apply(
        self, write: Write, walk: Walk, out: torch.Tensor, tail: Tail = (), most: float = math.inf
    ) -> None:
        """Does the part of a step that a walk within its written view covers."""
        step, (_, dtype, frame, *_) = write
        if step in self._results:
            return self.take(self._results[step][write.view], frame, walk, out, tail, most)
        if step not in self._schedule.live:
            return self._fill(0, dtype, part_at(out, walk[1]), tail)
        if step in self._schedule.in_blocks:
            for values, block in self._blocks.touching(write, walk[0], self._fill_operand, most):
                self.take(values.to(dtype) if tail else values, block, walk, out, tail, most)
        elif isinstance(step, Draw):
            finish, rest = self._draws.fold(step, tail)
            produce = functools.partial(self._draws.draw, step, finish=finish, most=most)
            drawn = dtype if finish is None else getattr(torch, finish.dtype)
            self._through(produce, drawn, walk, out, rest)
        elif isinstance(step, Fill):
            self._fill(step.value, dtype, part_at(out, walk[1]), tail)
        elif isinstance(step, Values):
            self.take(step.values, frame, walk, out, tail, most)
        elif isinstance(step, Copy):
            self._copy(_whole.source_of(step), write.view, walk, out, tail, most)
        else:
            assert isinstance(step, Call)
            if (unary := self._as_unary(step)) is None:
                return self._call(step, walk, out, tail, most)
            operand = unary.operand._replace(layout=unary.operand.layout.broadcast(frame.shape))
            self._copy(Moment(operand, step.time), write.view, walk, out, (unary, *tail), most)

    def _cover(self, moment: Moment, walk: Walk, out: torch.Tensor, tail: Tail) -> None:
        """For a walk that cuts across the rows of a view's steps, as after reshaping a transpose.
        It is quicker to compute all that lies between its ends, and to pick from that."""
        view, positions = moment.view, walk[0]
        everything = Layout((view.layout.count,), (1,), view.layout.offset)
        self._covered[moment] += positions.last - positions.offset + 1
        held_bytes = sum(held.nbytes for held in self._held.values())
        is_often = self._covered[moment] > _MOST_COVERS * everything.count
        fits = held_bytes + everything.count * view.dtype.itemsize <= _MOST_HELD_BYTES
        if moment not in self._held and is_often and fits:
            self._held[moment] = self._stretch(moment, everything, view.dtype, CPU, ())
        if moment in self._held:
            return self.take(self._held[moment], everything, walk, out, tail)

        between = Layout((positions.last - positions.offset + 1,), (1,), positions.offset)
        for (stretch,) in self._pieces((between,), out.device):
            parts = _layouts.translate(walk, stretch, row_major(stretch.shape))
            values = self._stretch(moment, stretch, out.dtype, out.device, tail) if parts else out
            for picked, destination in parts:
                part_at(out, destination).copy_(part_at(values, picked))

    def _stretch(
        self, moment: Moment, stretch: Layout, dtype: torch.dtype, device: torch.device, tail: Tail
    ) -> torch.Tensor:
        values = torch.empty(stretch.shape, dtype=dtype, device=device)
        self._follow(moment, (stretch, row_major(stretch.shape)), values, tail, math.inf)
        return values

    def _spread(self, moment: Moment, walk: Walk, out: torch.Tensor, tail: Tail) -> None:
        """Each element that the walk repeats is computed once."""
        source, destination = walk
        distinct = source.without_repeats()
        device = CPU if distinct.count == 1 else out.device
        for part, place in self._pieces(
            (distinct, destination._replace(shape=distinct.shape)), device
        ):
            values = torch.empty(part.shape, dtype=out.dtype, device=device)
            self._evaluate(moment, (part, row_major(part.shape)), values, tail)
            sizes = zip(part.shape, source.shape, source.strides, strict=True)
            shape = tuple(size if stride else full for size, full, stride in sizes)
            self._store(part_at(out, place._replace(shape=shape)), values)

    def _copy(
        self, source: Moment, written: View, walk: Walk, out: torch.Tensor, tail: Tail, most: float
    ) -> None:
        tail = tail if source.view.dtype == written.dtype else (written.dtype, *tail)
        for part in _layouts.translate(walk, written.layout, source.view.layout, most):
            self._evaluate(source, part, out, tail)

    def _call(self, step: Call, walk: Walk, out: torch.Tensor, tail: Tail, most: float) -> None:
        """Runs an exact step. An update finds the earlier values in `out`, and has no tail."""
        (written,) = step.writes
        images = [read.layout.broadcast(written.layout.shape) for read in step.reads]
        device = self._device_for(out, written.dtype, (step, *tail))
        for _, place, *operands in _layouts.divide(walk, written.layout, images, most)[0]:
            for *parts, destination in self._pieces(_layouts.merged((*operands, place)), device):
                target = part_at(out, destination)
                tensors = {written: target} if step.updates else {}
                spare = None
                for read, positions in zip(step.reads, parts, strict=True):
                    if read in tensors:
                        continue
                    # Type promotion tells a tensor of no dimensions from one of one element.
                    where = (positions, device) if read.layout.shape else (read.layout, CPU)
                    operand = self._operand(Moment(read, step.time), *where)
                    if spare is None and read.layout.shape and 0 not in positions.strides:
                        spare = read
                    elif spare is None and read.layout.shape:
                        # One operand with the full shape is enough: PyTorch casts each repeat.
                        operand = operand.expand(positions.shape)
                    tensors[read] = operand
                result = _arithmetic.compute(step, tensors, spare)
                if result is not target:
                    self._end(result, target, tail)

    def take(
        self,
        held: torch.Tensor,
        frame: Layout,
        walk: Walk,
        out: torch.Tensor,
        tail: Tail,
        most: float = math.inf,
    ) -> None:
        """Copies from real values, which stand for the positions of `frame`."""

        def produce(part: Walk, out: torch.Tensor) -> None:
            pieces = [part] if held.device == out.device else self._pieces(part, CPU)
            for positions, destination in pieces:
                self._store(part_at(out, destination), part_at(held, positions))

        for part in _layouts.translate(walk, frame, layout_of(held), most):
            self._through(produce, held.dtype, part, out, tail)

    def _fill(self, value: Any, dtype: torch.dtype, out: torch.Tensor, tail: Tail) -> None:
        self._end(torch.empty(1, dtype=dtype, device=CPU).fill_(value), out, tail)

    def _through(
        self, produce: Produce, dtype: torch.dtype, walk: Walk, out: torch.Tensor, tail: Tail
    ) -> None:
        if tail:
            self._in_pieces(produce, dtype, walk, out, tail, ())
        else:
            produce(walk, out)

    def _in_pieces(
        self,
        produce: Produce,
        dtype: torch.dtype,
        walk: Walk,
        out: torch.Tensor,
        tail: Tail,
        steps: Iterable[Call],
    ) -> None:
        """Through a buffer, on a device that can run the tail and the steps that `produce` does."""
        device = self._device_for(out, dtype, (*steps, *tail))
        for positions, destination in self._pieces(_layouts.merged(walk), device):
            values = torch.empty(positions.shape, dtype=dtype, device=device)
            produce((positions, row_major(positions.shape)), values)
            self._end(values, part_at(out, destination), tail)

    def _end(self, values: torch.Tensor, out: torch.Tensor, tail: Tail) -> None:
        ends_in_cast = bool(tail) and isinstance(tail[-1], torch.dtype)
        for stage in tail[:-1] if ends_in_cast else tail:
            values = stage.compute(values) if isinstance(stage, Unary) else values.to(stage)
        self._store(out, values)

    def _store(self, out: torch.Tensor, values: torch.Tensor) -> None:
        """Copies and casts. Values from the host go through a buffer of their own size."""
        if values.is_cpu and values.numel() == 1:
            values = values.to(out.dtype)
            _accelerators.fill(out, values)
        elif values.is_cpu and not out.is_cpu:
            values = values.to(out.dtype)
            _pieces.upload(out, values)
        else:
            values = out.copy_(values)
        # Only the host casts to float8, and the piece is still in its cache.
        if out.dtype.is_floating_point and out.itemsize == 1 and values.is_cpu:
            self.has_overflowed |= not _is_finite_float8(values)

    def _operand(self, moment: Moment, positions: Layout, device: torch.device) -> torch.Tensor:
        """It has each element once. Without repeats it is the caller's to overwrite."""
        distinct = positions.without_repeats()
        is_broadcast = 1 < distinct.count < positions.count
        if is_broadcast and (values := self._read_ahead(moment, positions)) is not None:
            return values
        scratch = torch.empty(distinct.shape, dtype=moment.view.dtype, device=device)
        if distinct.count:
            self._evaluate(moment, (distinct, row_major(distinct.shape)), scratch)
        return scratch

    def _read_ahead(self, moment: Moment, piece: Layout) -> torch.Tensor | None:
        """For a recipe with summaries, which runs on the CPU. None if it does not apply."""
        positions = piece.without_repeats()
        everything, first = moment.view.layout.without_repeats(), positions.offset
        count = positions.last - first + 1
        if not self._schedule.summaries or count > _MOST_AHEAD or not _layouts.is_dense(everything):
            return None
        stretch, values = self._ahead.get(moment, (Layout((0,), (1,)), None))
        if values is None or first < stretch.offset or positions.last > stretch.last:
            for_all = count * self._result_count // max(piece.count, self._piece_size(CPU) // 2)
            ahead = max(for_all, _READ_AHEAD * stretch.count)
            ahead = min(ahead, _MOST_AHEAD, everything.last + 1 - first)
            stretch = Layout((max(count, ahead),), (1,), first)
            values = self._stretch(moment, stretch, moment.view.dtype, CPU, ())
            self._ahead[moment] = stretch, values
        return part_at(values, positions._replace(offset=first - stretch.offset))

    def _as_update(self, step: Step) -> Call | None:
        return step if isinstance(step, Call) and self._schedule.updates(step) else None

    def _as_unary(self, step: Call) -> Unary | None:
        if step not in self._unary:
            self._unary[step] = None
            if (operand := _arithmetic.varying_operand(step)) is not None:
                constants = {
                    read: self._operand(Moment(read, step.time), _one_of(read.layout), CPU)
                    for read in step.reads
                    if read != operand
                }
                self._unary[step] = Unary(step, operand, constants)
        return self._unary[step]

    def _update_of_all(self, found: Sequence[tuple[Write, Walk]], walk: Walk) -> Unary | None:
        """The last step, if it is unary and updates all of the walk."""
        step, count = found[-1][0].step, 0
        if (call := self._as_update(step)) is None:
            return None
        for write, part in reversed(found):
            if write.step is not step:
                break
            count += part[0].count
        return self._as_unary(call) if count == walk[0].count else None

    def _device_for(
        self, out: torch.Tensor, dtype: torch.dtype, stages: Iterable[Call | Unary | torch.dtype]
    ) -> torch.device:
        """Where some steps run, on values that are first of this dtype and end in `out`."""
        for stage in stages:
            if not _arithmetic.can_run(stage, dtype, out.device):
                return CPU
            dtype = stage if isinstance(stage, torch.dtype) else dtype
        return out.device

    def _pieces(self, walk: Walk, device: torch.device) -> Iterable[Walk]:
        return _layouts.chunks(walk, self._piece_size(device))

    def _piece_size(self, device: torch.device) -> int:
        buffers = _WORKING_BUFFERS + math.ceil(self._schedule.buffers)
        return _accelerators.piece_size(device, buffers * self._itemsize)

    @functools.cached_property
    def _itemsize(self) -> int:
        steps = (*self._schedule.is_divisible, *self._schedule.reused)
        return max((view.dtype.itemsize for step in steps for view in step.writes), default=8)


def _one_of(layout: Layout) -> Layout:
    return Layout((1,), (1,), layout.offset) if layout.shape else layout


def _is_finite_float8(values: torch.Tensor) -> bool:
    """NaN and infinity have the greatest bytes of their sign, or else the byte of minus zero."""
    extremes = (*values.view(torch.int8).aminmax(), values.view(torch.uint8).max())
    return all(math.isfinite(byte.view(values.dtype).item()) for byte in extremes)
