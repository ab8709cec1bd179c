"""The tape: memories, views of them, and the steps that write them.

A step's time orders it among all others. Each memory lists the steps that write it, so the tape is
never searched.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch

from shardinit import Algorithm, Distribution, Key
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk
from shardinit.torch._sharding._spans import Spans, are_apart
from shardinit.torch._tape._faults import Doubt, Fault

now: Callable[[], int] = itertools.count().__next__
"""A time later than every step so far, and earlier than every step to come."""

# A memory with more writes than this is indexed by position.
_FEW_WRITES = 8


# Real values up to this size are cheap to keep, and to compute where nobody may need them.
SMALL_BYTES = 2**20


class Memory:
    """One storage: what is known of it, and none of its bytes."""

    __slots__ = (
        "_index", "attachments", "continues", "dtype", "ignored_writes", "is_reinterpreted",
        "last_read", "layout", "name", "writes",
    )  # fmt: skip

    def __init__(self, dtype: torch.dtype, layout: Layout) -> None:
        self.dtype, self.layout = dtype, layout  # of the tensor that it was made for
        self.writes: list[Write] = []
        self.name: str | None = None  # for messages
        self.continues: Memory | None = None  # where its tensor was before a cast, say
        self.ignored_writes: list[Write] | None = None
        """While this is a list, something else decides the values, and writes go here."""
        self.is_reinterpreted = False  # Some view reads its bytes as other numbers.
        self.last_read = -1
        self.attachments: dict[type, Any] = {}
        self._index: Spans[Write] | None = None

    @property
    def lineage(self) -> list["Memory"]:
        """This memory, and each that it continues."""
        found = [self]
        while (earlier := found[-1].continues) is not None:
            found.append(earlier)
        return found

    def add(self, write: "Write") -> None:
        self.writes.append(write)
        if self._index is not None:
            self._index.add(write.view.layout, write)

    def keep_first(self, count: int) -> None:
        del self.writes[count:]
        self._index = None

    def writes_before(self, time: int, near: Layout) -> Iterator["Write"]:
        """The latest first. Some that lie elsewhere are left out."""
        writes = self.writes
        end = bisect.bisect_left(writes, time, key=_time_of)
        if end <= _FEW_WRITES or self.is_reinterpreted:
            yield from reversed(writes[:end])
            return
        # Code mostly reads what it has just written, and then the index is not asked.
        yield (latest := writes[end - 1])
        if self._index is None:
            index: Spans[Write] = Spans()  # Another thread must not find it half made.
            for write in writes:
                index.add(write.view.layout, write)
            self._index = index
        earlier = [w for w in self._index.near(near) if w.step.time < time and w is not latest]
        yield from sorted(earlier, key=_time_of, reverse=True)


class Attachment:
    """The base of what another module keeps about a memory, for as long as the memory lives."""

    __slots__ = ()

    @classmethod
    def of(cls, memory: Memory) -> Self:
        attached: Self = memory.attachments.get(cls) or memory.attachments.setdefault(cls, cls())
        return attached


class View(NamedTuple):
    """A tensor, as it was when a step used it."""

    memory: Memory
    dtype: torch.dtype
    layout: Layout
    is_conj: bool = False
    is_neg: bool = False

    @property
    def footprint(self) -> Layout:
        """Its positions, in a unit that all views of the memory share."""
        if not self.memory.is_reinterpreted:
            return self.layout
        shape, strides, offset = self.layout
        size = self.dtype.itemsize
        return Layout((*shape, size), (*[stride * size for stride in strides], 1), offset * size)


class Moment(NamedTuple):
    """A tensor's values at one time."""

    view: View
    time: int


class Step:
    """One operation. `updates` says that it changes each element where it lies, from its value."""

    __slots__ = ("doubt", "reads", "time", "writes")
    updates = False

    def __init__(self, writes: Sequence[View], reads: Sequence[View] = ()) -> None:
        self.time, self.writes, self.reads = now(), writes, reads
        self.doubt: Doubt | None = None

    @property
    def overlaps_itself(self) -> bool:
        """Whether it reads what it writes elsewhere, so that the order of elements matters."""
        return any(
            read.memory is written.memory
            and read != written
            and _layouts.overlap(read.footprint.without_repeats(), written.footprint)
            for written in self.writes
            for read in self.reads
        )


class Write(NamedTuple):
    step: Step
    view: View


_time_of: Callable[[Write], int] = operator.attrgetter("step.time")


def append(step: Step) -> None:
    for view in step.reads:
        view.memory.last_read = max(view.memory.last_read, step.time)
    for view in step.writes:
        if (ignored := view.memory.ignored_writes) is not None:
            ignored.append(Write(step, view))
        else:
            view.memory.add(Write(step, view))


class Fill(Step):
    __slots__ = ("value",)

    def __init__(self, view: View, value: Any) -> None:
        super().__init__((view,))
        self.value = value


class Copy(Step):
    """With a cast and a broadcast, where the views call for them."""

    __slots__ = ("chain", "previous")

    def __init__(self, view: View, source: View) -> None:
        spread = source.layout.broadcast(view.layout.shape)
        super().__init__((view,), (source._replace(layout=spread),))
        self.chain: Chain | None = None  # once `_recipe` has worked it out
        self.previous: Copy | None = None  # in that chain


class Chain(NamedTuple):
    """The copies that lead to a copy, each of which reads just what the one before it wrote."""

    start: Moment  # what the first of them reads
    uncast_start: Moment | None  # the same, among those after the last cast


class Carry(Copy):
    """A copy after which the tensor is still the same one: through a cast, or into a later
    recording. A draw into the new memory replaces one into the old."""

    __slots__ = ()

    def __init__(self, view: View, source: View) -> None:
        super().__init__(view, source)
        if view.memory is not source.memory and view.layout == source.layout:
            view.memory.continues = source.memory


class Values(Step):
    """Real values, which nobody may change afterwards."""

    __slots__ = ("__weakref__", "is_loaded", "is_released", "values")

    def __init__(self, view: View, values: torch.Tensor) -> None:
        super().__init__((view,))
        self.values, self.is_released = values, False
        self.is_loaded = False  # They are a copy of a real tensor's.

    def release(self) -> None:
        self.values, self.is_released = torch.empty(0, device="meta"), True

    @property
    def nbytes(self) -> int:
        return self.values.numel() * self.values.itemsize


class OtherRanks(Fill):
    """All of a sharded tensor, before this rank's part is written over it. Replay takes the rest
    for zeros, once `_needs` has shown that no result depends on it."""

    __slots__ = ()

    def __init__(self, view: View) -> None:
        super().__init__(view, 0)


class Unknown(Step):
    """Values that we cannot have. It is an error if they are ever needed."""

    __slots__ = ("fault",)

    def __init__(self, view: View, fault: Fault) -> None:
        super().__init__((view,))
        self.fault = fault


class Label(NamedTuple):
    """What selects a draw's key. The name is as `recording` had it, or final if that is None."""

    recording: Any
    name: str
    repeat: int
    edit: int = 0  # Counts plain code's draws under this name, from 1, and then replaces `repeat`.


class Edit(NamedTuple):
    """Says that plain code made a draw."""

    identity: Any  # the `Identity` of the tensor whose name keys it
    count_in_place: int | None  # of its elements, if it is a draw of ours into that tensor itself


class Random(Step):
    """A step that needs a key. It has its own `key`, or gets a label when the recording ends."""

    __slots__ = ("edit", "is_settled", "is_shared", "key", "label", "numbering")

    def __init__(self, writes: Sequence[View], reads: Sequence[View] = ()) -> None:
        super().__init__(writes, reads)
        self.key: Key | None = None
        self.label: Label | None = None
        self.numbering: Numbering | None = None  # It gets one with its key or its label.
        self.edit: Edit | None = None
        self.is_shared = False  # It reaches a tensor other than the one that names it.
        self.is_settled = False  # The code has looked at its values, which can then not move.


class Numbering(NamedTuple):
    """The positions of `frame` have the row-major indices `index` in an array of `shape`."""

    frame: Layout
    index: Layout  # type: ignore[assignment]
    shape: tuple[int, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(frame: Layout) -> "Numbering":
        return Numbering(frame, _layouts.row_major(frame.shape), frame.shape)


class Fans(NamedTuple):
    """Whose shape set a draw's scale, and which of its fans."""

    memory: Memory
    shape: tuple[int, ...]
    modes: tuple[str, ...]


class Draw(Random):
    """A fill by our kernels."""

    __slots__ = ("algorithm", "dist", "fans")

    def __init__(self, view: View, dist: Distribution) -> None:
        super().__init__((view,))
        self.dist = dist
        self.algorithm: Algorithm | None = None  # By default, that of the whole replay.
        self.fans: Fans | None = None


class Invocation(NamedTuple):
    """An operator and its arguments, in which views stand for tensors."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]  # for each tensor that it returns, unless that is an argument


class Call(Step):
    """Any other operator. An exact one gives each element from the same element of its operands,
    with bits that depend on nothing else."""

    __slots__ = ("invocation", "is_exact", "updates")

    def __init__(
        self,
        invocation: Invocation,
        writes: Sequence[View],
        reads: Sequence[View],
        *,
        updates: bool = False,
        is_exact: bool = False,
    ) -> None:
        super().__init__(writes, reads)
        self.invocation, self.updates, self.is_exact = invocation, updates, is_exact


class Foreign(Random):
    """A random operator that we have no kernel for. `_samplers` makes some from our words."""

    __slots__ = ("invocation",)

    def __init__(
        self, invocation: Invocation, writes: Sequence[View], reads: Sequence[View]
    ) -> None:
        super().__init__(writes, reads)
        self.invocation = invocation


class Seeded(Step):
    """A random operator that was given a generator, whose state then decides its values."""

    __slots__ = ("invocation", "state")

    def __init__(
        self,
        invocation: Invocation,
        writes: Sequence[View],
        reads: Sequence[View],
        state: torch.Tensor,
    ) -> None:
        super().__init__(writes, reads)
        self.invocation, self.state = invocation, state


def history(
    memory: Memory,
    time: int,
    walk: Walk,
    updates: Callable[[Step], bool] = operator.attrgetter("updates"),
    most: float = math.inf,
) -> tuple[list[tuple[Write, Walk]], bool]:
    """The writes that decide some positions at a time, and whether they decide them all.

    The earliest comes first, and each has the part of the walk that it decides: what a later write
    covers is not in it. A step that `updates` covers nothing. `most` is as for `divide`.
    """
    if 0 in walk[0].shape:
        return [], True
    found: list[tuple[Write, Walk]] = []
    undecided: Spans[Walk] | None = None  # None while that is the whole walk
    for write in memory.writes_before(time, walk[0]):
        frame = write.view.footprint
        if 0 in frame.shape:
            continue
        if undecided is None:
            if frame != walk[0] and are_apart(walk[0], frame):
                continue
            if frame == walk[0] or _layouts.holds(frame, walk[0]):
                found.append((write, walk))
                if updates(write.step):
                    continue
                return found[::-1], True
            undecided = Spans()
            undecided.add(walk[0], walk)
        frame = frame.without_repeats()
        if not _layouts.is_nested(frame):
            # Where such a write lands is not worked out: it may decide all, and covers nothing.
            found += [(write, part) for part in undecided.near(frame)]
            continue
        for part in undecided.near(frame, remove=not updates(write.step)):
            inside, outside = _layouts.divide(part, frame, most=most)
            found += [(write, piece) for piece in inside]
            for rest in () if updates(write.step) else outside:
                undecided.add(rest[0], rest)
        if not undecided:
            return found[::-1], True
    return found[::-1], False


def was_written(view: View, start: int) -> bool:
    """Whether a step after that time decides any of the view."""
    writes = view.memory.writes
    if not writes or writes[-1].step.time < start:
        return False
    found, _ = history(view.memory, now(), (view.footprint.without_repeats(),))
    return any(write.step.time > start for write, _ in found)


def steps_behind(memories: Iterable[Memory]) -> Iterator[Step]:
    """Every write to these memories, overwritten or not, and to those that such writes read."""
    seen = set(memories)
    pending = list(seen)
    while pending:
        for step, _ in pending.pop().writes:
            yield step
            sources = {view.memory for view in step.reads} - seen
            seen |= sources
            pending += sources
