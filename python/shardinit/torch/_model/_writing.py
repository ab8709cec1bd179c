"""Gives the tensors of a model their values."""

import contextlib
import itertools
from collections.abc import Sequence

import torch

from shardinit.torch._fill import _kernels
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._sharding import _shards
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._tape import _replay, _unshard, _whole
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._shared import Shared
from shardinit.torch._tape._steps import Call


class Writer:
    """Writes tensors in the order of `entries`. Those that come from one step which is computed
    whole follow one another, so that it is computed once and is not kept for long. Plain draws wait
    in a batch, so call `finish` at the end."""

    def __init__(self, entries: Sequence[TensorEntry], keys: Keys) -> None:
        groups: dict[object, list[TensorEntry]] = {}
        for entry in entries:
            recipe = entry.recipe
            step = None if not recipe or recipe.is_one_fill else _whole.largest_inexact_step(recipe)
            groups.setdefault(step or entry, []).append(entry)
        self.entries = [entry for group in groups.values() for entry in group]
        self._keys, self._batch = keys, _kernels.Batch()
        self._batched = _replay.Replay(keys, self._batch)
        # A tensor that was recorded as a shard numbers its draws otherwise, so it shares nothing.
        self._recipes = {
            entry: entry.recipe
            for entry in self.entries
            if entry.recipe is not None and not entry.was_recorded_as_shard
        }
        self._following = dict(
            zip(self._recipes, itertools.islice(self._recipes.values(), 1, None), strict=False)
        )
        self._shared = Shared(self._recipes.values())

    def write(self, entry: TensorEntry, fresh: torch.Tensor | None, is_alone: bool) -> None:
        """`fresh` is its new memory, if any, and `is_alone` says that no other tensor shares it."""
        recipe, keys = entry.recipe, self._keys
        if recipe is None:
            return
        if fresh is not None and is_alone and self._add_to_batch(entry, recipe, fresh):
            return
        shared = self._shared if entry in self._recipes else None
        local = entry.local.detach() if fresh is None else fresh
        if entry.shard is None or shared is None:
            pieces = _distinct(local)
            if entry.shard is not None:
                global_draws = _unshard.global_draws(recipe, entry.shape)
                keys = keys._replace(shard=entry.shard, global_draws=global_draws)
        elif fresh is None:
            pieces = _shards.outputs(entry.tensor, entry.shard)
        else:
            pieces = _shards.pieces(fresh, entry.shard)
        request = entry.name, recipe, local.dtype, pieces, keys, shared, self._following.get(entry)
        if fresh is not None:
            can_wait = is_alone and shared is not None and fresh.is_cpu
            return replay(*request, self._batch if can_wait else None)
        with torch.inference_mode() if local.is_inference() else contextlib.nullcontext():
            replay(*request)
        torch.autograd.graph.increment_version(entry.tensor)

    def _add_to_batch(self, entry: TensorEntry, recipe: Recipe, fresh: torch.Tensor) -> bool:
        """The short way for an unsharded tensor that is one draw. Says whether it applies."""
        _, dtype, (shape, _, _), _, _ = recipe.view
        return (
            recipe.is_one_fill
            and bool(recipe.random)
            and entry.shard is None
            and fresh.is_cpu
            and fresh.is_contiguous()
            and (fresh.dtype, fresh.shape) == (dtype, shape)
            and self._batched.write_directly(recipe.steps[0], (), fresh, row_major(shape))
        )

    def finish(self) -> None:
        self._batch.run()


def replay(
    name: str,
    recipe: Recipe,
    dtype: torch.dtype,
    pieces: list[tuple[torch.Tensor, Layout]],
    keys: Keys,
    shared: Shared | None,
    following: Recipe | None,
    batch: _kernels.Batch | None = None,
) -> None:
    """Computes pieces of a tensor of this dtype, and names it in any error or overflow."""
    try:
        has_overflowed = _replay.write(recipe, pieces, keys, shared, following, batch)
    except Exception as error:
        runs_models_code = any(isinstance(step, Call) for step in recipe.steps)
        cure = " by the model's own code, which a rule would replace" if runs_models_code else ""
        error.add_note(f"while computing {name!r}{cure}")
        raise
    # That a cast to float8 has overflowed is known only now.
    if has_overflowed and any(step.writes[0].dtype != dtype for step in recipe.steps):
        raise ValueError(
            f"PyTorch's cast of {name!r} to {_kernels.dtype_name(dtype)} gives NaN or infinity: "
            "keep it in a wider dtype, or give it a rule, whose values saturate"
        )


def _distinct(local: torch.Tensor) -> list[tuple[torch.Tensor, Layout]]:
    """An expanded tensor's elements are written once."""
    order = row_major(tuple(local.shape))
    if 0 in order.shape:
        return []
    if 0 not in local.stride():
        return [(local, order)]
    positions = _shards.layout_of(local).without_repeats()
    return [(_shards.at(local, positions), order._replace(shape=positions.shape))]
