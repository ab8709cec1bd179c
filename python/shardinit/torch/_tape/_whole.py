"""Decides which steps of a recipe are computed whole, on the CPU, and what memory that takes.

A step is, if it is not exact and has no fixed blocks, or if following each part of it back to the
draws would cost far more. The steps before and after it are still computed only where needed.
"""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._tape import (
    _arena,
    _block_cache,
    _blocks,
    _operators,
    _recipe,
    _steps,
)
from shardinit.torch._tape._blocks import Block
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import (
    Call,
    Copy,
    Draw,
    Fill,
    Foreign,
    Moment,
    Seeded,
    Step,
    View,
    Write,
)

# Following a part back computes an operand again for each use, a piece at a time. These limit the
# operands that wait for one another, the pieces, and the elements, against those of the whole.
_MOST_DEPTH = 64
_FEW_PIECES = 64
_MOST_PIECES_A_STEP = 4
_MOST_REPEATS = 16

# Computing this many elements takes about as long as following one piece.
_ELEMENTS_A_PIECE = 2**14

# Few pieces have fewer elements, so a smaller view counts as only a part of a piece's buffer.
_SMALL_PIECE = 2**15

# Whole steps have copies of their operands, where the recorded code may have used less memory.
_MOST_EXTRA_MEMORY = 1.25

# A recipe that is costly to follow and needs no more than this is quickest as it was written.
_SMALL_BYTES = 2**24


class _Source(NamedTuple):
    write: Write
    count: int  # type: ignore[assignment]  # of the elements that an operand takes from it


class _Cost(NamedTuple):
    depth: int = 0
    pieces: float = 1
    elements: float = 0
    buffers: float = 0


class _InseparableError(Exception):
    """The recipe has to run as it was written, in memory laid out as the code's was."""


class Schedule:
    """How a recipe is computed.

    Args:
        recipe: The recipe.
        live: The steps that anything needs, by default the recipe's. A step in place may cover
            elements that nothing needs, whose draws have no key.
        known: Steps whose whole results are at hand.
    """

    def __init__(
        self, recipe: Recipe, live: Container[Step] | None = None, known: Container[Step] = ()
    ) -> None:
        self.result = _recipe.before_copies(Moment(recipe.view, recipe.time))
        self.live, self._known = set(recipe.steps) if live is None else live, known
        self.is_divisible: dict[Step, bool] = {}
        """Whether a part of each step can be computed alone."""
        self.whole: dict[Step, list[Step]] = {}
        """In order, the steps computed whole, each with those whose results it uses last."""
        self.in_blocks: dict[Step, Block] = {}
        """The steps of which a rank computes the blocks that it needs, each with all its rows."""
        self.summaries: set[Step] = set()
        """Those of them with many other elements behind each of theirs, such as a row's scale."""
        self.reused: set[Step] = set()
        """The known steps that it needs."""
        self.as_written: Recipe | None = None
        """Set if, instead, all of this recipe runs whole."""
        self.buffers = 0.0
        """The most buffers of a piece's size that steps hold while they wait for operands."""
        self.peak_bytes = 0
        self._costs: dict[Step, _Cost] = {}
        self._sources: dict[Step | None, dict[Moment, list[_Source]]] = {}
        try:
            self._plan(recipe)
            is_separable = True
        except _InseparableError:
            is_separable = False
        if self.whole or not is_separable:
            original = recipe if self.result.time == recipe.time else Recipe(*self.result)
            peak_bytes = _bytes_as_written(original)
            is_costly = any(self.is_divisible[step] for step in self.whole)
            is_quicker = is_costly and peak_bytes <= _SMALL_BYTES
            if not is_separable or is_quicker or self.peak_bytes > _MOST_EXTRA_MEMORY * peak_bytes:
                self.as_written, self.peak_bytes = original, peak_bytes
                self.whole, self.in_blocks, self.reused = {}, {}, set()

    def updates(self, step: Step) -> bool:
        """Whether a part of it is computed where the earlier values lie."""
        if step in self._known or step not in self.live:
            return False
        if step not in self.is_divisible:
            self.is_divisible[step] = _is_divisible(step)
        return self.is_divisible[step] and step.updates

    def sole_source(self, step: Step, view: View) -> Step | None:
        """The step whose whole result is this operand of a whole step, just as it is."""
        sources = self._sources[step].get(Moment(view, step.time), [])
        if len(sources) != 1 or sources[0].write.view != view:
            return None
        source = sources[0].write.step
        is_whole = source in self.whole or source in self.reused
        return source if is_whole and sources[0].count == view.layout.count else None

    def blocks_behind(self, user: Step | None) -> float:
        """About how many blocks of one step lie behind a whole step, or with None, the result.
        A summary's do not count: most of their work is the exact steps that make their operands."""
        counts = [rows.count for step, rows in self.in_blocks.items() if step not in self.summaries]
        if not (largest := max(counts, default=0)):
            return 0
        return min(largest, self._cost(user, 0).elements) / _blocks.BLOCK

    def _plan(self, recipe: Recipe) -> None:
        if is_opaque(self.result.view):
            raise _InseparableError
        inexact = [step for step in recipe.origin if not _is_divisible(step)]
        if len(inexact) > _MOST_DEPTH and _bytes_as_written(recipe) <= _SMALL_BYTES:
            raise _InseparableError  # It runs in less time than its planning would take.
        steps = self._trace()
        whole = self._choose(steps)
        # Among exact steps alone, one that overlaps itself reads the values from before it.
        is_inexact = whole or self.in_blocks or self.reused
        if is_inexact and any(step.overlaps_itself for step in steps):
            raise _InseparableError
        if whole:
            self._free_after_last_use(steps, whole)
            self.peak_bytes = self._measure()

    def _trace(self) -> list[Step]:
        pending: list[Step | None] = [None]
        while pending:
            if (step := pending.pop()) in self._sources:
                continue
            operands = [self.result] if step is None else self._operands(step)
            found = self._sources[step] = {
                operand: self._sources_of(operand) for operand in operands
            }
            pending += [source.write.step for sources in found.values() for source in sources]
        return sorted(filter(None, self._sources), key=lambda step: step.time)

    def _operands(self, step: Step) -> list[Moment]:
        """The operands whose own steps are traced."""
        if step in self._known:
            self.reused.add(step)
            return []
        if self.is_divisible[step] and isinstance(step, Copy):
            return [source_of(step)]
        if self.is_divisible[step]:
            return [Moment(view, step.time) for view in step.reads]
        if any(map(is_opaque, step.writes)) or "as_strided" in _name_of(step):
            raise _InseparableError
        return [Moment(view, step.time) for view in operands_of(step) if not is_opaque(view)]

    def _sources_of(self, operand: Moment) -> list[_Source]:
        view, time = operand
        found, _ = _steps.history(view.memory, time, _recipe.everything_in(view), self.updates)
        found = [(write, part) for write, part in found if write.step in self.live]
        if not all(_layouts.is_nested(write.view.layout) for write, _ in found):
            raise _InseparableError
        return [_Source(write, part[0].count) for write, part in found]

    def _choose(self, steps: list[Step]) -> set[Step]:
        whole: set[Step] = set()
        across = self._read_across(steps)
        elements_so_far = 0
        for number, step in enumerate(steps):
            count = sum(view.layout.count for view in step.writes)
            elements_so_far += count
            cost = self._cost(step, count)
            most_pieces = _FEW_PIECES + _MOST_PIECES_A_STEP * number + count / _ELEMENTS_A_PIECE
            is_costly = (
                cost.depth >= _MOST_DEPTH
                or cost.pieces > most_pieces
                or cost.elements > _MOST_REPEATS * elements_so_far
            )
            if is_costly and self.updates(step):
                raise _InseparableError
            self.buffers = max(self.buffers, cost.buffers)
            if step not in self.reused and (
                is_costly or step in across or not self._divide(step, cost)
            ):
                whole.add(step)
            self._costs[step] = _Cost(elements=count) if step in whole else cost
        return whole

    def _read_across(self, steps: list[Step]) -> set[Step]:
        """The large inexact steps that are read across their blocks, directly or through exact
        steps. They are computed whole."""
        inexact = (
            step for step in steps if step not in self.reused and not self.is_divisible[step]
        )
        large = {step for step in inexact if _bytes_of(step.writes) > _block_cache.MOST_BYTES}
        across: set[Step] = set()
        for user in [None, *reversed(steps)] if large else ():
            is_exact = user is not None and user not in self.reused and self.is_divisible[user]
            for (read, _), sources in self._sources[user].items():
                is_across = (is_exact and user in across) or (
                    bool(sources)
                    and any(_blocks.is_read_across(read.layout, o) for o in _orders(user, read))
                )
                across.update(write.step for write, _ in sources if is_across)
        return across & large

    def _divide(self, step: Step, cost: _Cost) -> bool:
        """Whether the step is computed in parts: any, if it is exact, or else fixed blocks, which
        this notes. A small step with little behind it is quicker whole."""
        if self.is_divisible[step]:
            return True
        count = sum(view.layout.count for view in step.writes)
        is_summary = cost.elements > max(_blocks.BLOCK, _MOST_REPEATS * count)
        if not (is_summary or _size_in_elements(step) > _blocks.BLOCK):
            return False
        if (rows := _compact_rows(step)) is None:
            return False
        self.in_blocks[step] = rows
        if is_summary:
            self.summaries.add(step)
        return True

    def _cost(self, step: Step | None, count: int) -> _Cost:
        depth, pieces, elements, buffers = 0, 1.0, float(count), 0.0
        for sources in self._sources[step].values():
            for write, taken in sources:
                cost, share = self._costs[write.step], taken / write.view.layout.count
                depth, buffers = max(depth, cost.depth), max(buffers, cost.buffers)
                pieces += max(1, cost.pieces * share)
                elements += cost.elements * share
        for view in () if step is None else (*step.reads, *step.writes):
            buffers += min(1, view.layout.without_repeats().count / _SMALL_PIECE)
        return _Cost(depth + 1, pieces, elements, buffers)

    def _free_after_last_use(self, steps: list[Step], whole: set[Step]) -> None:
        last_uses: dict[Step, float] = {}

        def use(user: Step | None, until: float) -> None:
            for sources in self._sources[user].values():
                for (step, _), _ in sources:
                    last_uses[step] = max(last_uses.get(step, 0), until)

        use(None, math.inf)
        for number, step in reversed(list(enumerate(steps))):
            use(step, number if step in whole else last_uses[step])
        self.whole = {step: [] for step in steps if step in whole}
        for step in (*self.whole, *self.reused):
            if last_uses[step] < math.inf:
                self.whole[steps[int(last_uses[step])]].append(step)

    def _measure(self) -> int:
        held = peak = 0
        for step, freed in self.whole.items():
            needed = _bytes_of(step.writes)
            for view in operands_of(step) if not self.is_divisible[step] else ():
                source = self.sole_source(step, view)
                if is_opaque(view):
                    needed += _bytes_as_written(Recipe(view, step.time))
                elif view in step.writes and source in freed:
                    needed -= _bytes_of([view])
                elif view not in step.writes and source is None:
                    needed += _bytes_of([view])
            peak = max(peak, held + needed)
            held += _bytes_of(step.writes) - sum(_bytes_of(spent.writes) for spent in freed)
        return peak


def source_of(copy: Copy) -> Moment:
    return _recipe.before_copies(Moment(copy.reads[0], copy.time))


def operands_of(step: Step) -> list[View]:
    return list(dict.fromkeys([*step.reads, *step.writes] if step.updates else step.reads))


def is_opaque(view: View) -> bool:
    """Whether its elements cannot be computed apart from the rest of its memory. An update in place
    would meet some elements of an overlapping view twice."""
    return view.memory.is_reinterpreted or not _layouts.is_nested(view.layout.without_repeats())


def _is_divisible(step: Step) -> bool:
    if isinstance(step, (Foreign, Seeded)) or any(v.memory.is_reinterpreted for v in step.reads):
        return False
    return not isinstance(step, Call) or step.is_exact


def _orders(user: Step | None, read: View) -> list[Layout]:
    """Layouts whose memory is in the order in which a step, or the result's writer, may read."""
    by_rows = _layouts.row_major(read.layout.shape)
    if user is None:
        return [by_rows, read.layout]
    if isinstance(user, Call) and _operators.row_dimensions(user):
        return [by_rows]
    return [user.writes[0].layout] if _is_divisible(user) or _compact_rows(user) else []


def _compact_rows(step: Step) -> Block | None:
    rows = None if any(map(is_opaque, step.reads)) else _blocks.all_rows(step)
    return rows if rows is not None and rows.is_compact else None


def _size_in_elements(step: Step) -> int:
    return max(view.layout.count for view in (*step.reads, *step.writes))


def _bytes_of(views: Iterable[View]) -> int:
    """The bytes that the views span, each from its first element to its last."""
    layouts = [(view.layout, view.dtype.itemsize) for view in views if view.layout.count]
    return sum((layout.last - layout.offset + 1) * itemsize for layout, itemsize in layouts)


def _bytes_as_written(recipe: Recipe) -> int:
    return _arena.Arena(recipe.steps, [recipe.view]).peak_bytes(recipe.steps)


def _name_of(step: Step) -> str:
    if isinstance(step, (Call, Foreign, Seeded)):
        return _operators.describe(step.invocation.operator).name
    return "copy_"


def largest_inexact_step(recipe: Recipe) -> Step | None:
    """The largest step that is not exact, and so may be computed whole, if there is one."""
    calls = [step for step in recipe.origin if isinstance(step, (Call, Foreign, Seeded))]
    return max((step for step in calls if not _is_divisible(step)), key=_size_of, default=None)


def _size_of(step: Step) -> int:
    return _bytes_of({*step.reads, *step.writes})


def peak_bytes(recipe: Recipe) -> int:
    """The most that the steps computed whole hold at one time, or 0 if there are none. What an
    operator allocates for its own work is not in it."""
    return Schedule(recipe).peak_bytes


def may_exceed(recipe: Recipe, nbytes: int) -> bool:
    """Quick, and false only if `peak_bytes` is at most that. Whole steps never hold much more than
    all of the memory that the code used."""
    if recipe.is_one_fill:
        return is_opaque(recipe.view)
    views = [view for step in recipe.origin for view in (*step.reads, *step.writes)]
    if len(recipe.origin) == 1 and isinstance(recipe.origin[0], (Draw, Fill)):
        return is_opaque(recipe.view) or any(map(is_opaque, views))
    return 2 * sum(_arena.sizes_of([recipe.view, *views]).values()) > nbytes


def forcing_operator(recipe: Recipe) -> str:
    """For a recipe that is computed whole: the name of the likeliest cause, such as "tanh"."""
    uncut = [step for step in recipe.origin if not (_is_divisible(step) or _compact_rows(step))]
    return _name_of(max(uncut or recipe.origin, key=_size_of))
