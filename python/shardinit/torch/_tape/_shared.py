"""Shares work among the recipes of one model: results that several need, and the threads."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch

from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._tape import _team, _whole
from shardinit.torch._tape._block_cache import BlockCache
from shardinit.torch._tape._computation import Computation
from shardinit.torch._tape._parts import Draws, Results
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Step

# Whole steps that hold less, for each so many of them, spend their time in Python, where threads
# take turns.
_WORTH_A_THREAD_BYTES, _WORTH_A_THREAD_STEPS = 2**20, 64

# The most that the whole steps of several recipes hold together.
_SIDE_BY_SIDE_BYTES = 2**30

# With a few tasks for each thread, those of unequal sizes even out.
_TASKS_A_THREAD = 4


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
        if not _is_worth_a_thread(own) or torch.get_num_threads() == 1:
            return
        held = sum(computation.schedule.peak_bytes for computation in (own, *self._ready.values()))
        room = _SIDE_BY_SIDE_BYTES - held
        wanted = _TASKS_A_THREAD * torch.get_num_threads() - 1
        self._claimed |= own.whole_steps
        self._unseen = max(self._unseen, self._places[own.recipe] + 1)
        while wanted and self._unseen < len(self._recipes):
            recipe, *rest = self._recipes[self._unseen : self._unseen + 2]
            step = _whole.largest_inexact_step(recipe)
            is_new = step is not None and step not in self._claimed
            if is_new and _whole.may_exceed(recipe, _WORTH_A_THREAD_BYTES - 1):
                following = rest[0] if rest else None
                later = Computation(recipe, following, own.draws, self._live, {}, BlockCache())
                size = later.schedule.peak_bytes
                if _is_worth_a_thread(later) and self._claimed.isdisjoint(later.whole_steps):
                    if size > room:
                        return
                    self._claimed |= later.whole_steps
                    room, wanted = room - size, wanted - 1
                    yield later
            self._unseen += 1

    @functools.cached_property
    def _places(self) -> dict[Recipe, int]:
        return {recipe: place for place, recipe in enumerate(self._recipes)}


def _is_worth_a_thread(computation: Computation) -> bool:
    groups = max(1, len(computation.whole_steps) / _WORTH_A_THREAD_STEPS)
    return computation.schedule.peak_bytes >= groups * _WORTH_A_THREAD_BYTES
