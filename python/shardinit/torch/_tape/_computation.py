"""Computes a recipe's whole steps and then its parts, and shares that work among recipes."""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator, Sequence

import torch

import shardinit
from shardinit.torch._fill import _devices, _pieces
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._sharding._shards import at, layout_of
from shardinit.torch._tape import _arena, _team, _whole
from shardinit.torch._tape._arithmetic import Tail
from shardinit.torch._tape._block_cache import BlockCache
from shardinit.torch._tape._parts import Draws, Parts, Results
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Moment, Step, View, Write
from shardinit.torch._tape._whole import Schedule

# Threads that compute blocks together hold about this much, and as much again as they write.
_SCRATCH_BYTES, _SCRATCH_BYTES_A_THREAD = 48 * 2**20, 16 * 2**20

# Neighbours both compute the block between their shares.
_BLOCKS_A_THREAD = 2

_HUGE_PAGES_BYTES = 2**22  # the least for which a kernel asks

# Smaller whole steps spend their time in Python, where threads take turns.
_WORTH_A_THREAD_BYTES = 2**20

# The most that the whole steps of several recipes hold together.
_SIDE_BY_SIDE_BYTES = 2**30

# With a few tasks for each thread, those of unequal sizes even out.
_TASKS_A_THREAD = 4


class Computation:
    """One recipe's values. `results` has whole steps that are known, and is kept up to date: it
    gains this recipe's, and loses what neither this recipe nor the following one needs."""

    def __init__(
        self,
        recipe: Recipe,
        following: Recipe | None,
        draws: Draws,
        live: Container[Step],
        results: Results,
        blocks: BlockCache,
    ) -> None:
        self.recipe, self.results, self.draws = recipe, results, draws
        schedule = self.schedule = Schedule(recipe, live, set(results))
        self._kept: set[Step] = set()
        if following is not None and (schedule.whole or results):
            self._kept = Schedule(following, live, {*results, *schedule.whole}).reused
        for step in results.keys() - schedule.reused - self._kept:
            del results[step]
        self._blocks = blocks
        self._parts = Parts(schedule, draws, results, blocks)
        self._as_written: torch.Tensor | None = None

    @property
    def whole_steps(self) -> set[Step]:
        as_written = self.schedule.as_written
        return set(self.schedule.whole if as_written is None else as_written.steps)

    def compute_whole_steps(self) -> None:
        for step, freed in self.schedule.whole.items():
            spent = {old for old in freed if old not in self._kept}
            self.results[step] = self._compute_whole(step, spent)
            for old in spent:
                del self.results[old]
        if self.schedule.as_written is not None:
            values = _arena.compute(self.schedule.as_written, self.draws)
            self._as_written = values.resolve_conj().resolve_neg()

    def write(self, pieces: Sequence[tuple[torch.Tensor, Layout]]) -> bool:
        """After the whole steps. Returns whether a value has become NaN or infinite in float8."""
        self._parts.has_overflowed = False
        for out, index in pieces:
            # Blocks need the CPU. We do not know how any other device than NVIDIA's rounds, or that
            # its tensors have strides.
            if out.is_cpu or (_devices.is_nvidia(out.device) and not self.schedule.in_blocks):
                self._compute(out, index)
            else:
                _pieces.fill(out, index, self._compute)
        return self._parts.has_overflowed

    def results_for_following(self) -> Results:
        return {step: self.results[step] for step in self._kept & self.results.keys()}

    def _compute(self, out: torch.Tensor, index: Layout) -> None:
        view = self.schedule.result.view
        tail: Tail = () if out.dtype == view.dtype else (out.dtype,)
        walk, order = (index, layout_of(out)), row_major(view.layout.shape)
        if self._as_written is not None:
            return self._parts.take(self._as_written, order, walk, out, tail)
        for part in _layouts.translate(walk, order, view.layout):
            self._evaluate(None, self.schedule.result, part, out, tail)

    def _evaluate(
        self, user: Step | None, moment: Moment, walk: Walk, out: torch.Tensor, tail: Tail = ()
    ) -> None:
        """Exact steps use PyTorch's threads. A block has one, so with any blocks each thread
        computes its own share of the walk. The moment is an operand of `user`, or the result."""
        count = walk[0].count
        blocks = int(self.schedule.blocks_behind(user) * count / moment.view.layout.count)
        room = (_SCRATCH_BYTES + count * out.itemsize) // _SCRATCH_BYTES_A_THREAD
        threads = min(torch.get_num_threads(), blocks // _BLOCKS_A_THREAD, room)

        def evaluate_share(share: Walk) -> None:
            parts = self._parts
            if threads > 1:
                blocks = self._blocks.for_another_thread()
                parts = Parts(self.schedule, self.draws, self.results, blocks)
            if self.schedule.in_blocks:
                _ask_for_huge_pages(at(out, share[1]))
            parts.evaluate(moment, share, out, tail)
            if parts.has_overflowed:
                self._parts.has_overflowed = True

        if threads <= 1:
            return evaluate_share(walk)
        shares = _layouts.chunks(_layouts.merged(walk), -(-count // threads))
        _team.run(functools.partial(evaluate_share, share) for share in shares)

    def _compute_whole(self, step: Step, spent: Container[Step]) -> dict[View, torch.Tensor]:
        """Computes all of one step. It may reuse the memory of the `spent` steps' results."""
        if self.schedule.is_divisible[step]:
            (view,) = step.writes
            tensor = _arena.laid_out_as(view.dtype, view.layout)
            self._parts.apply(Write(step, view), (view.layout, layout_of(tensor)), tensor)
            return {view: tensor}

        tensors: dict[View, torch.Tensor] = {}
        for view in _whole.operands_of(step):
            source = self.schedule.sole_source(step, view)
            if _whole.is_opaque(view):
                tensors[view] = _arena.compute(Recipe(view, step.time), self.draws)
            elif source is not None and (source in spent or view not in step.writes):
                tensors[view] = self.results[source][view]
            else:
                tensor = tensors[view] = _arena.laid_out_as(view.dtype, view.layout)
                walk = view.layout.without_repeats(), layout_of(tensor).without_repeats()
                if view.layout.count:
                    self._evaluate(step, Moment(view, step.time), walk, tensor)
        for view in set(step.writes) - tensors.keys():
            tensors[view] = _arena.laid_out_as(view.dtype, view.layout)
        _arena.run(step, tensors.__getitem__, self.draws)
        return {view: tensors[view] for view in step.writes}


def _ask_for_huge_pages(out: torch.Tensor) -> None:
    """Our kernels ask for them, and PyTorch's copies do not. Zeroing new memory with a kernel is
    quicker than the page faults that it saves."""
    if (
        out.nbytes >= _HUGE_PAGES_BYTES
        and out.is_contiguous()
        and not (out.is_conj() or out.is_neg())
    ):
        memory = out.view(-1).view(torch.uint8).view(torch.float8_e5m2)
        shardinit.fill(memory, 0, shardinit.Constant(0))


class Shared:
    """For recipes that have the same keys and are written one after another, mostly in this order.

    Each leaves to the next the results of whole steps and of blocks that both need. A whole step
    has one thread, so while one is computed, the others compute those of the recipes to come.
    """

    def __init__(self, recipes: Iterable[Recipe]) -> None:
        self._recipes = list(dict.fromkeys(recipes))
        self._live = {step for recipe in self._recipes for step in recipe.steps}
        self._results: Results = {}
        self._blocks = BlockCache()
        self._ready: dict[Recipe, Computation] = {}
        self._claimed: set[Step] = set()  # whole steps that some computation has begun
        self._unseen = 0  # the first recipe that has not been considered for another thread
        self._repeated: Recipe | None = None

    def write(
        self,
        recipe: Recipe,
        pieces: Sequence[tuple[torch.Tensor, Layout]],
        draws: Draws,
        following: Recipe | None,
    ) -> bool:
        """As `Computation.write`. A recipe that is read in parts follows itself."""
        computation = self._begin(recipe, following, draws)
        has_overflowed = computation.write(pieces)
        if following is recipe:
            self._repeated, self._ready[recipe] = recipe, computation
            self._results = dict(computation.results)
        else:
            self._results = computation.results_for_following()
            if following is None or computation.schedule.in_blocks.keys().isdisjoint(
                following.steps
            ):
                self._blocks = BlockCache()
        return has_overflowed

    def _begin(self, recipe: Recipe, following: Recipe | None, draws: Draws) -> Computation:
        """The recipe's computation, with its whole steps done."""
        place = self._places[recipe]
        for passed in [other for other in self._ready if self._places[other] < place]:
            del self._ready[passed]  # A checkpoint's writer skips the files of the others.
        if self._repeated is not None and self._repeated is not recipe:
            self._ready.pop(self._repeated, None)
        if (ready := self._ready.pop(recipe, None)) is not None:
            return ready
        own = Computation(recipe, following, draws, self._live, self._results, self._blocks)
        self._blocks.keep_only(own.schedule.in_blocks)

        def compute_ahead(later: Computation) -> None:
            # An error comes again at that recipe's turn, when it can name the right tensor.
            with contextlib.suppress(Exception):
                later.compute_whole_steps()
                self._ready[later.recipe] = later

        tasks = [functools.partial(compute_ahead, later) for later in self._side_by_side_with(own)]
        if tasks:
            _team.run([own.compute_whole_steps, *tasks])
        else:
            own.compute_whole_steps()
        return own

    def _side_by_side_with(self, own: Computation) -> Iterator[Computation]:
        if own.schedule.peak_bytes < _WORTH_A_THREAD_BYTES or torch.get_num_threads() == 1:
            return
        held = sum(computation.schedule.peak_bytes for computation in (own, *self._ready.values()))
        room = _SIDE_BY_SIDE_BYTES - held
        wanted = _TASKS_A_THREAD * torch.get_num_threads() - 1
        self._claimed |= own.whole_steps
        self._unseen = max(self._unseen, self._places[own.recipe] + 1)
        while wanted and self._unseen < len(self._recipes):
            recipe, *rest = self._recipes[self._unseen : self._unseen + 2]
            step = _whole.largest_whole_step(recipe)
            if step is not None and step not in self._claimed:
                following = rest[0] if rest else None
                later = Computation(recipe, following, own.draws, self._live, {}, BlockCache())
                size = later.schedule.peak_bytes
                if size >= _WORTH_A_THREAD_BYTES and self._claimed.isdisjoint(later.whole_steps):
                    if size > room:
                        return
                    self._claimed |= later.whole_steps
                    room, wanted = room - size, wanted - 1
                    yield later
            self._unseen += 1

    @functools.cached_property
    def _places(self) -> dict[Recipe, int]:
        return {recipe: place for place, recipe in enumerate(self._recipes)}
