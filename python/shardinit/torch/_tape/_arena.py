"""Runs steps as the recorded code would have: on real memory, on the CPU, one after another."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from shardinit.torch._compat import _aten, _modes, _tensors
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Walk
from shardinit.torch._tape import _operators
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import (
    Call,
    Copy,
    Fill,
    Foreign,
    Invocation,
    Memory,
    Random,
    Seeded,
    Step,
    View,
)


class Source(Protocol):
    """Where the values of steps that read nothing come from."""

    def apply(self, step: Step, walk: Walk, out: torch.Tensor) -> None: ...
    def seed(self, step: Random) -> int: ...


class Arena:
    """Real memory for some steps, each storage kept only until its last use."""

    def __init__(self, steps: Sequence[Step], results: Sequence[View]) -> None:
        self._sizes: dict[Memory, int] = {}
        self._storages: dict[Memory, torch.UntypedStorage] = {}
        last_users: dict[Memory, Step | None] = {}
        uses: list[tuple[Step | None, View]] = [
            (step, view) for step in steps for view in (*step.reads, *step.writes)
        ]
        for user, view in [*uses, *[(None, view) for view in results]]:
            end = (view.layout.last + 1) * view.dtype.itemsize if view.layout.count else 0
            self._sizes[view.memory] = max(self._sizes.get(view.memory, 0), end)
            last_users[view.memory] = user
        self._freed_by: dict[Step | None, list[Memory]] = {}
        for memory, user in last_users.items():
            self._freed_by.setdefault(user, []).append(memory)

    def tensor(self, view: View) -> torch.Tensor:
        if view.memory not in self._storages:
            self._storages[view.memory] = torch.UntypedStorage(self._sizes[view.memory])
        shape, strides, offset = view.layout
        tensor = torch.empty(0, dtype=view.dtype)
        tensor.set_(self._storages[view.memory], offset if view.layout.count else 0, shape, strides)
        tensor = tensor.conj() if view.is_conj else tensor
        return _tensors.negated_view(tensor) if view.is_neg else tensor

    def release(self, step: Step) -> None:
        for memory in self._freed_by.get(step, ()):
            self._storages.pop(memory, None)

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


def invoke(
    invocation: Invocation,
    tensor_of: Callable[[View], torch.Tensor],
    generator: torch.Generator | None,
) -> None:
    returned = _operators.invoke(invocation, tensor_of, generator)
    tensors = [leaf for leaf in _aten.tree_leaves(returned) if isinstance(leaf, torch.Tensor)]
    for view, tensor in zip(invocation.results, tensors, strict=False):
        if view is not None and view.layout.count:
            tensor_of(view).copy_(tensor)


def run(step: Step, tensor_of: Callable[[View], torch.Tensor], source: Source) -> None:
    if isinstance(step, Call):
        invoke(step.invocation, tensor_of, None)
    elif isinstance(step, Foreign):
        invoke(step.invocation, tensor_of, torch.Generator().manual_seed(source.seed(step)))
    elif isinstance(step, Seeded):
        invoke(step.invocation, tensor_of, torch.Generator().set_state(step.state))
    elif isinstance(step, Copy):
        tensor_of(step.writes[0]).copy_(tensor_of(step.reads[0]))
    elif isinstance(step, Fill):
        tensor_of(step.writes[0]).fill_(step.value)
    else:
        (view,) = step.writes
        source.apply(step, (view.layout, view.layout), tensor_of(view))


def compute(recipe: Recipe, source: Source) -> torch.Tensor:
    arena = Arena(recipe.steps, [recipe.view])
    if not recipe.is_written and _layouts.is_nested(recipe.view.layout):
        arena.tensor(recipe.view).zero_()
    with _modes.one_thread():
        for step in recipe.steps:
            arena.run(step, source)
    return arena.tensor(recipe.view)
