"""The values that `materialize` would give a model's tensors, as recipes that outlast the model."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch.nn import Module

from shardinit.torch._checkpoint._buffers import Buffers
from shardinit.torch._compat import _modes, _modules
from shardinit.torch._model import _recordings, _writing
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._job import Job, Request
from shardinit.torch._model._slots import Kind, Slot
from shardinit.torch._record import _initial_values, _session
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape import _detach, _steps, _whole
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import OWN_KEYS
from shardinit.torch._tape._shared import Shared
from shardinit.torch._tape._steps import Copy, Draw, Fill, OtherRanks, Values

Result = TypeVar("Result")


class Unreadable(NamedTuple):
    """Stands for the recipe of a tensor whose values this process cannot have."""

    reason: str


_MAY_BE_TRAINED = Unreadable(
    "was loaded or not recorded, and may have been trained since: call initial_weights before "
    "materialize, or pass only_missing=True to read the model as it is now"
)


class Weight(NamedTuple):
    slots: list[Slot]
    """Their paths are those of the model's state dict."""
    recipe: Recipe | Unreadable


def with_weights(model: Module, request: Request, use: Callable[[list[Weight]], Result]) -> Result:
    """While `use` runs the model is as `init_fn` has left it, and afterwards as it was."""
    job = Job(model, request)

    def work() -> Result:
        job.prepare()
        with torch.inference_mode(False), _modes.without_modes():
            weights = _weights_of(job, request.redraws and request.only_missing is None)
        return use(weights)

    return _session.then_always(work, job.close)


def is_in_state_dict(slot: Slot) -> bool:
    is_unsaved = slot.attribute in _modules.unsaved_buffers(slot.module)
    return slot.kind is Kind.PARAMETER or (slot.kind is Kind.BUFFER and not is_unsaved)


def _weights_of(job: Job, only_initial: bool) -> list[Weight]:
    drawn = {entry: entry.recipe for entry in job.entries if entry.recipe is not None}
    detached = dict(zip(drawn, _detach.detached(list(drawn.values()), job.keys), strict=True))
    may_be_trained = only_initial and any(map(_recordings.was_materialized, job.entries))
    recipes = {
        entry: _MAY_BE_TRAINED
        if may_be_trained and entry.is_kept
        else _recipe_of(entry, detached.get(entry), copies=only_initial)
        for entry in job.entries
    }

    on_storage: dict[torch.UntypedStorage, dict[TensorEntry, Recipe]] = defaultdict(dict)
    for entry, recipe in recipes.items():
        if entry in drawn and entry.shard is None and isinstance(recipe, Recipe):
            on_storage[entry.local.untyped_storage()][entry] = recipe
    for group in on_storage.values():
        if len(group) > 1 and any(entry.rule is not None for entry in group):
            recipes.update(_in_one_memory(group))

    root = job.named[0][0]
    start = len(root) + 1 if root else 0
    return [
        Weight([slot._replace(path=slot.path[start:]) for slot in entry.slots], recipe)
        for entry, recipe in recipes.items()
    ]


def _recipe_of(entry: TensorEntry, recipe: Recipe | None, copies: bool) -> Recipe | Unreadable:
    """With `copies`, the values of a tensor that is kept outlast changes to it."""
    if recipe is not None:
        if entry.was_recorded_as_shard or any(isinstance(s, OtherRanks) for s in recipe.steps):
            return Unreadable("is known only as this rank's shard: build the model unsharded")
        return recipe if recipe.view.dtype == entry.local.dtype else _copy_of(recipe, entry)

    if not is_dense(entry.local):
        return Unreadable(f"is sparse, quantized or a {type(entry.local).__name__}")
    view = _initial_values.new_view(entry.shape, entry.local.dtype)
    if view.layout.count:
        if not entry.is_real:
            return Unreadable("has nothing that initializes it: give it a rule")
        is_unknown_part = entry.shard is not None and not entry.shard.parts
        if is_unknown_part or tuple(entry.local.shape) != entry.shape:
            return Unreadable(
                "has values of its own, of which this rank holds a shard: use the model before it "
                "is sharded, or pass only_missing=False to draw it"
            )
        values = entry.local.detach()
        _steps.append(Values(view, values.to("cpu", copy=True) if copies else values))
    return Recipe(view, _steps.now())


def _copy_of(recipe: Recipe, entry: TensorEntry) -> Recipe:
    """In row-major order, and cast to the dtype that the tensor has now."""
    view = _initial_values.new_view(entry.shape, entry.local.dtype)
    _initial_values.from_recording(view, recipe)
    return Recipe(view, _steps.now())


def _in_one_memory(group: dict[TensorEntry, Recipe]) -> dict[TensorEntry, Recipe]:
    """Tensors that overlap are written in `materialize`'s order, in which rules come last."""
    first = next(iter(group)).local
    count = first.untyped_storage().nbytes() // first.itemsize
    whole = _initial_values.new_view((count,), first.dtype)
    whole.memory.is_reinterpreted = any(entry.local.dtype != first.dtype for entry in group)
    views = {
        entry: whole._replace(dtype=entry.local.dtype, layout=layout_of(entry.local))
        for entry in group
    }
    for entry in sorted(group, key=lambda entry: entry.rule is not None):
        source, distinct = _copy_of(group[entry], entry).view, views[entry].layout.without_repeats()
        source = source._replace(layout=source.layout._replace(shape=distinct.shape))
        _steps.append(Copy(views[entry]._replace(layout=distinct), source))
    return {entry: Recipe(view, _steps.now()) for entry, view in views.items()}


class Reader:
    """Computes parts of detached recipes on the CPU. A step that is computed whole is kept from one
    read to the next that needs it, so a reader serves one thread."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self._shared = Shared(recipes)
        self._live = {step for recipe in recipes for step in recipe.steps}
        self._buffers = Buffers()

    def read(self, name: str, recipe: Recipe, index: Layout) -> torch.Tensor:
        """The values at these row-major indices."""
        return _read(name, recipe, index, self._shared, _empty)

    def in_parts(self, name: str, recipe: Recipe) -> Callable[[Layout], Callable[[], torch.Tensor]]:
        """For going through all of one tensor. The function gives a task for each part, which any
        thread may run. What depends on a whole step is computed before the task is given."""
        if self._has_whole_step(recipe):
            return lambda index: _task_for(self.read(name, recipe, index))
        # Without the reader's `Shared`, the threads share nothing that changes.
        return lambda index: functools.partial(
            _read, name, recipe, index, None, self._buffers.empty
        )

    def _has_whole_step(self, recipe: Recipe) -> bool:
        if len(recipe.origin) == 1 and isinstance(recipe.origin[0], Draw | Fill):
            return False
        schedule = _whole.Schedule(recipe, self._live)
        return bool(schedule.whole) or schedule.as_written is not None


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _read(
    name: str,
    recipe: Recipe,
    index: Layout,
    shared: Shared | None,
    empty: Callable[[tuple[int, ...], torch.dtype], torch.Tensor],
) -> torch.Tensor:
    dtype = recipe.view.dtype
    with _modes.without_modes():
        out = empty(index.shape, dtype)
        pieces = [(out, index)] if index.count else []
        _writing.replay(name, recipe, dtype, pieces, OWN_KEYS, shared, recipe)
    return out


def _task_for(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: values
