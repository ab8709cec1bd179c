"""Runs steps as the recorded code would have: on real memory, on the CPU, one after another."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch

from shardinit.torch._compat import _casts, _modes, _tensors
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, Walk
from shardinit.torch._sharding._shards import at, part_at
from shardinit.torch._tape import _blocks, _operators, _samplers, _team
from shardinit.torch._tape._blocks import Block
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import (
    Call,
    Copy,
    Draw,
    Fill,
    Foreign,
    Invocation,
    Memory,
    Random,
    Seeded,
    Step,
    Values,
    View,
)

# PyTorch aligns memory so, and a library may choose its code by an operand's place within that.
_ALIGNMENT = 64


class Source(Protocol):
    """Where the values of steps that read nothing come from."""

    def apply(self, step: Step, walk: Walk, out: torch.Tensor) -> None: ...
    def seed(self, step: Random) -> int: ...
    def words(self, step: Random, positions: Layout) -> torch.Tensor: ...


class Arena:
    """Real memory for some steps, each storage kept only until its last use."""

    def __init__(self, steps: Sequence[Step], results: Sequence[View]) -> None:
        self._tensors: dict[Memory, dict[torch.dtype, torch.Tensor]] = {}
        uses: list[tuple[Step | None, View]] = [
            (step, view) for step in steps for view in (*step.reads, *step.writes)
        ]
        uses += [(None, view) for view in results]
        self._sizes = sizes_of(view for _, view in uses)
        last_users = {view.memory: user for user, view in uses}
        self._freed_by: dict[Step | None, list[Memory]] = {}
        for memory, user in last_users.items():
            self._freed_by.setdefault(user, []).append(memory)

    def tensor(self, view: View) -> torch.Tensor:
        typed = self._tensors.setdefault(view.memory, {})
        if (base := typed.get(view.dtype)) is None:
            known = (other.untyped_storage() for other in typed.values())
            storage = next(known) if typed else torch.UntypedStorage(self._sizes[view.memory])
            base = typed[view.dtype] = torch.empty(0, dtype=view.dtype).set_(storage)
        tensor = at(base, view.layout if view.layout.count else view.layout._replace(offset=0))
        tensor = tensor.conj() if view.is_conj else tensor
        return _tensors.negated_view(tensor) if view.is_neg else tensor

    def release(self, step: Step) -> None:
        for memory in self._freed_by.get(step, ()):
            self._tensors.pop(memory, None)

    def peak_bytes(self, steps: Sequence[Step]) -> int:
        """Without what an operator allocates for its own work."""
        held: set[Memory] = set()
        size = peak = 0
        for step in steps:
            for memory in {view.memory for view in (*step.reads, *step.writes)} - held:
                held.add(memory)
                size += self._sizes[memory]
            peak = max(peak, size)
            size -= sum(self._sizes[memory] for memory in self._freed_by.get(step, ()))
        return peak

    def run(self, step: Step, source: Source) -> None:
        run(step, self.tensor, source)
        self.release(step)


def sizes_of(views: Iterable[View]) -> dict[Memory, int]:
    """The bytes that each memory needs for them."""
    sizes: dict[Memory, int] = {}
    for memory, dtype, layout, *_ in set(views):
        end = (layout.last + 1) * dtype.itemsize if layout.count else 0
        sizes[memory] = max(sizes.get(memory, 0), end)
    return sizes


def invoke(
    invocation: Invocation,
    tensor_of: Callable[[View], torch.Tensor],
    generator: torch.Generator | None,
) -> None:
    for view, tensor in _results_of(invocation, tensor_of, generator).items():
        tensor_of(view).copy_(tensor)


def _results_of(
    invocation: Invocation,
    tensor_of: Callable[[View], torch.Tensor],
    generator: torch.Generator | None,
) -> dict[View, torch.Tensor]:
    tensors = _operators.tensors_in(_operators.invoke(invocation, tensor_of, generator))
    pairs = zip(invocation.results, tensors, strict=False)
    return {view: tensor for view, tensor in pairs if view is not None and view.layout.count}


def run(step: Step, tensor_of: Callable[[View], torch.Tensor], source: Source) -> None:
    """All of a step, with the same bits on any number of threads."""
    if (rows := _blocks.all_rows(step)) is not None:
        return _run_in_blocks(step, rows, tensor_of, source)
    if isinstance(step, (Draw, Values)):
        (view,) = step.writes
        return source.apply(step, (view.layout, view.layout), tensor_of(view))
    with _modes.one_thread():
        if isinstance(step, Call):
            invoke(step.invocation, tensor_of, None)
        elif isinstance(step, Foreign):
            invoke(step.invocation, tensor_of, torch.Generator().manual_seed(source.seed(step)))
        elif isinstance(step, Seeded):
            invoke(step.invocation, tensor_of, torch.Generator().set_state(step.state))
        elif isinstance(step, Copy):
            tensor_of(step.writes[0]).copy_(tensor_of(step.reads[0]))
        else:
            assert isinstance(step, Fill)
            tensor_of(step.writes[0]).fill_(step.value)


def _run_in_blocks(
    step: Step, rows: Block, tensor_of: Callable[[View], torch.Tensor], source: Source
) -> None:
    wholes = {view: tensor_of(view) for view in (*step.reads, *step.writes)}

    def run_one(block: Block) -> None:
        tensors = dict(wholes)
        for view, (shape, strides, offset) in block.layouts.items():
            shift = int(wholes[view].storage_offset()) - view.layout.offset
            tensors[view] = wholes[view].as_strided(shape, strides, offset + shift)
        for view, values in run_block(step, block, tensors.__getitem__, source).items():
            tensors[view].copy_(values)

    _team.run(functools.partial(run_one, block) for block in rows.cut())


def run_block(
    step: Step, block: Block, tensor_of: Callable[[View], torch.Tensor], source: Source
) -> dict[View, torch.Tensor]:
    """From its part of each operand, what a block writes. A sampler's has still to be cast."""
    with _modes.one_thread():
        if isinstance(step, Call):
            results = _results_of(step.invocation, tensor_of, None)
            return results | {view: tensor_of(view) for view in step.writes if view not in results}
        sampler = _samplers.sampler_of(step)
        assert isinstance(step, Foreign) and sampler is not None
        (view,) = step.writes
        values = sampler(source.words(step, block.layouts[view]), tensor_of)
        return {view: _casts.to_round_once(values, view.dtype)}


def laid_out_as(
    dtype: torch.dtype, layout: Layout, spare: torch.UntypedStorage | None = None
) -> torch.Tensor:
    """Memory for those positions alone. Their strides and alignment may decide a step's bits. It
    is that of `spare`, if one is given, which grows as needed."""
    moved = layout._replace(offset=layout.offset % (_ALIGNMENT // dtype.itemsize))
    count = moved.last + 1 if layout.count else 0
    with torch.inference_mode(False):  # The next recipe may be written outside that mode.
        if spare is None:
            return part_at(torch.empty(count, dtype=dtype, device="cpu"), moved)
        return at(torch.empty(0, dtype=dtype, device="cpu").set_(spare, 0, (count,), (1,)), moved)


def compute(recipe: Recipe, source: Source) -> torch.Tensor:
    arena = Arena(recipe.steps, [recipe.view])
    if not recipe.is_written and _layouts.is_nested(recipe.view.layout):
        arena.tensor(recipe.view).zero_()
    for step in recipe.steps:
        arena.run(step, source)
    return arena.tensor(recipe.view)
