"""Computes a recipe's whole steps and then its parts."""

import functools
from collections.abc import Container, Sequence

import torch

from shardinit.torch._fill import _devices, _pieces
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk, row_major
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape import _arena, _team, _whole
from shardinit.torch._tape._arithmetic import Tail
from shardinit.torch._tape._block_cache import BlockCache
from shardinit.torch._tape._parts import Draws, Parts, Results
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Moment, Step, View, Write
from shardinit.torch._tape._whole import Schedule

# Threads that compute blocks together hold about this much, and as much again as they write.
_SCRATCH_BYTES, _SCRATCH_BYTES_A_THREAD = 48 * 2**20, 24 * 2**20

# Neighbours both compute the block between their shares.
_BLOCKS_A_THREAD = 2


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
        known = {*results, *schedule.whole}
        if following is not None and known and not known.isdisjoint(following.steps):
            self._kept = Schedule(following, live, known).reused
        for step in results.keys() - schedule.reused - self._kept:
            del results[step]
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
        """Exact steps use PyTorch's threads. A block has one, so with many blocks each thread
        computes its own share of the walk. The moment is an operand of `user`, or the result."""
        count = walk[0].count
        blocks = int(self.schedule.blocks_behind(user) * count / moment.view.layout.count)
        room = (_SCRATCH_BYTES + count * out.itemsize) // _SCRATCH_BYTES_A_THREAD
        threads = min(torch.get_num_threads(), blocks // _BLOCKS_A_THREAD, room)
        if threads <= 1:
            return self._parts.evaluate(moment, walk, out, tail)

        def evaluate_share(share: Walk) -> None:
            parts = Parts(self.schedule, self.draws, self.results, BlockCache())
            parts.evaluate(moment, share, out, tail)
            if parts.has_overflowed:
                self._parts.has_overflowed = True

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
