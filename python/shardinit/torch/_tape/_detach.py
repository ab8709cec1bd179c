"""Copies recipes off the tape, so that nothing which happens to their model later changes them."""

import copy
import hashlib
from collections.abc import Sequence

import torch

from shardinit.torch._tape import _operators
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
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
    Write,
)


def detached(recipes: Sequence[Recipe], keys: Keys) -> list[Recipe]:
    """The same recipes on memories of their own. Each of their draws has its key and algorithm."""
    memories: dict[Memory, Memory] = {}

    def moved(view: View) -> View:
        if view.memory not in memories:
            memory = memories[view.memory] = Memory(view.memory.dtype, view.memory.layout)
            memory.name, memory.is_reinterpreted = view.memory.name, view.memory.is_reinterpreted
        return view._replace(memory=memories[view.memory])

    copies: dict[Step, Step] = {}
    for original in dict.fromkeys(step for recipe in recipes for step in recipe.steps):
        step = copies[original] = copy.copy(original)
        step.reads, step.writes = tuple(map(moved, step.reads)), tuple(map(moved, step.writes))
        if isinstance(step, Copy):
            step.chain = step.previous = None
        if isinstance(step, Call | Foreign | Seeded):
            step.invocation = Invocation(*_operators.replace(tuple(step.invocation), View, moved))
        if isinstance(step, Random):
            step.key, step.label = keys.of(step), None
        if isinstance(step, Draw):
            step.algorithm, step.fans = step.algorithm or keys.algorithm, None

    views = [moved(recipe.view) for recipe in recipes]
    for memory, own in list(memories.items()):
        for write in memory.writes:
            if write.step in copies:
                own.add(Write(copies[write.step], moved(write.view)))
    return [Recipe(view, recipe.time) for view, recipe in zip(views, recipes, strict=True)]


def digest(recipes: Sequence[Recipe]) -> str:
    """Of all that decides the values of detached recipes. It is the same in every process."""
    hashed = hashlib.sha256()
    memories: dict[Memory, int] = {}
    steps: dict[Step, int] = {}

    def numbered(view: View) -> tuple[object, ...]:
        return memories.setdefault(view.memory, len(memories)), *view[1:]

    def add(*fields: object) -> None:
        hashed.update(repr(_operators.replace(fields, View, numbered)).encode())

    for recipe in recipes:
        for step in recipe.steps:
            if step in steps:
                continue
            steps[step] = len(steps)
            add(type(step).__name__, tuple(step.writes), tuple(step.reads))
            if isinstance(step, Fill):
                add(step.value)
            if isinstance(step, Random):
                add(step.key, step.numbering)
            if isinstance(step, Draw):
                add(step.dist, step.algorithm)
            if isinstance(step, Call | Foreign | Seeded):
                operator, args, kwargs, _ = step.invocation
                add(str(operator), _operators.replace((args, kwargs), torch.Generator, type))
            if isinstance(step, Seeded):
                hashed.update(bytes_of(step.state))
            if isinstance(step, Values):
                hashed.update(bytes_of(step.values))
        add(recipe.view, [steps[step] for step in recipe.steps])
    return hashed.hexdigest()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """In row-major order. A contiguous tensor on the CPU is not copied."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data
