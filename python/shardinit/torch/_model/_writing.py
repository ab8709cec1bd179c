"""Gives one tensor of a model its values."""

import contextlib

import torch

from shardinit._warnings import CastOverflowWarning, warn
from shardinit.torch._fill import _kernels
from shardinit.torch._model import _checks
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._sharding import _shards
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._tape import _replay, _unshard
from shardinit.torch._tape._replay import Keys


def write(entry: TensorEntry, fresh: torch.Tensor | None, keys: Keys) -> None:
    if entry.recipe is None:
        return
    local = entry.local.detach() if fresh is None else fresh
    if entry.shard is None or entry.was_recorded_as_shard:
        pieces = _distinct(local)
        if entry.shard is not None:
            global_draws = _unshard.global_draws(entry.recipe, entry.shape)
            keys = keys._replace(shard=entry.shard, global_draws=global_draws)
    elif fresh is None:
        pieces = _shards.outputs(entry.tensor, entry.shard)
    else:
        pieces = _shards.pieces(fresh, entry.shard)
    try:
        with torch.inference_mode() if local.is_inference() else contextlib.nullcontext():
            _replay.write(entry.recipe, pieces, keys)
    except Exception as error:
        error.add_note(f"while computing {entry.name!r}, which a rule would spare")
        raise
    if _checks.has_overflowed(entry.recipe, local.dtype, [piece for piece, _ in pieces]):
        warn(
            CastOverflowWarning,
            f"PyTorch's cast of {entry.name!r} to {_kernels.dtype_name(local.dtype)} has given NaN "
            "or infinity: keep it in a wider dtype, or give it a rule, whose values saturate",
        )
    if fresh is None:
        torch.autograd.graph.increment_version(entry.tensor)


def _distinct(local: torch.Tensor) -> list[tuple[torch.Tensor, Layout]]:
    """An expanded tensor's elements are written once."""
    order = row_major(tuple(local.shape))
    if 0 in order.shape:
        return []
    if 0 not in local.stride():
        return [(local, order)]
    positions = _shards.layout_of(local).without_repeats()
    return [(_shards.at(local, positions), order._replace(shape=positions.shape))]
