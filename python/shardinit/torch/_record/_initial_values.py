"""The first step of a tensor that is there before a session begins."""

import torch

from shardinit import Distribution, Key
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import row_major
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape import _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Carry, Copy, Draw, Memory, Numbering, OtherRanks, View


def from_recording(view: View, recipe: Recipe) -> None:
    """For a new memory, which goes on from where the recipe ends."""
    step = Carry(view, recipe.view)
    step.time = recipe.time
    _steps.append(step)


def from_shard(whole: View, local: View, shard: Shard) -> None:
    """For a global tensor of which only this rank's part is known."""
    _steps.append(OtherRanks(whole))
    for own, part in shard_parts(whole, local, shard):
        _steps.append(Copy(part, own))


def shard_parts(whole: View, local: View, shard: Shard) -> list[tuple[View, View]]:
    """Each part of a shard, beside the same elements of a row-major global tensor."""
    order = row_major(local.layout.shape)
    return [
        (local._replace(layout=positions), whole._replace(layout=indices))
        for part in shard.parts
        for positions, indices in _layouts.translate(part, order, local.layout)
    ]


def from_rule(view: View, key: Key, dist: Distribution) -> None:
    distinct = view.layout.without_repeats()
    step = Draw(view._replace(layout=distinct), dist)
    step.key, step.numbering = key, Numbering.of(distinct)
    _steps.append(step)


def new_view(shape: tuple[int, ...], dtype: torch.dtype) -> View:
    layout = row_major(shape)
    return View(Memory(dtype, layout), dtype, layout)
