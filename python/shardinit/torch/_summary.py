"""`summary`: what this rank holds of each parameter and buffer, and its place in the whole."""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from shardinit import ModelPlan, Summary, _rules
from shardinit._summary.combining import combine
from shardinit._summary.reading import Block, Held, dtype_name
from shardinit.torch._compat import FSDP, _modules, _tensors
from shardinit.torch._model import _megatron, _slots
from shardinit.torch._model._entry import is_dense
from shardinit.torch._sharding import _shards, _wrappers
from shardinit.torch._sharding._megatron_splits import Splits
from shardinit.torch._sharding._shards import Shard


def summary(
    model: Module | Mapping[str, torch.Tensor],
    *,
    plan: ModelPlan | None = None,
    prefix: str = "",
    aliases: Mapping[str, str] | None = None,
    group: Any = None,
) -> Summary:
    """The statistics and the digest of a model, however it is sharded and on whatever devices.

    With a process group, every rank must call it, and all get the same result. They exchange only
    summaries. Tensors that have one name on several ranks are its shards or its replicas.

    Args:
        model: Any module, or a state dict. Its parameters and buffers have their present paths,
            without wrappers. A tied tensor comes once, under its first name.
        plan: If given, each spread is compared with the planned one.
        prefix: This module's path in the whole model, for a pipeline stage.
        aliases: Other names for some tensors, as for `materialize`.
        group: The ranks that together hold the model. By default all.

    Raises:
        ValueError: A tensor has no values, the shards do not make up the whole, or an alias is
            unused.
        TypeError: A tensor is sparse, or its dtype or its split cannot be read.
        RuntimeError: One of these has happened on another rank.

    Examples:
        >>> layer = torch.nn.LayerNorm(4)
        >>> summary(layer)["weight"].mean
        1.0
    """
    if not dist.is_available() or not dist.is_initialized():
        return combine(_named(model, prefix, aliases or {}, "this process"), plan)
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the group: call summary only on those that are")
    holdings = _named(model, prefix, aliases or {}, f"rank {dist.get_rank()}")
    return combine(holdings, plan, functools.partial(_exchange, group))


def _exchange(group: Any, own: Any) -> list[Any]:
    everyones = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, own, group)
    return everyones


def _named(model: Any, prefix: str, aliases: Mapping[str, str], holder: str) -> Iterator[Held]:
    names = set()
    found = _in_state_dict(model, prefix) if isinstance(model, Mapping) else _in(model, prefix)
    for held in found:
        names.add(held.name)
        alias = aliases.get(held.name, held.name)
        its_holder = holder if alias == held.name else f"{held.name} on {holder}"
        yield held._replace(name=alias, holder=its_holder)
    # With several ranks, an alias may be meant for another stage.
    if (unused := aliases.keys() - names) and not (dist.is_available() and dist.is_initialized()):
        raise ValueError(f"unused aliases: {_rules.listed(sorted(unused))}. They name no tensor")


def _in_state_dict(tensors: Mapping[str, Any], prefix: str) -> Iterator[Held]:
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"{name!r} has a value of type {type(tensor).__name__}: give only tensors"
            )
        path = functools.reduce(_slots.child_path, name.split("."), prefix)
        yield from _held(path, tensor, _shard_of(path, _shards.shard_of, tensor))


def _in(model: Module, prefix: str) -> Iterator[Held]:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module or a dict, not {type(model).__name__}")
    named = _slots.modules(model, prefix)
    fsdp = sys.modules.get(FSDP)
    for _, module in named:
        if fsdp is not None and isinstance(module, fsdp.FSDPModule):
            module.reshard()  # After a forward pass it may hold gathered copies in another dtype.
    whole_name, splits = _megatron.renaming_of(named).whole_name, Splits(named)

    paths = {module: path for path, module in reversed(named)}
    flattened = [part for module in paths for part in _modules.flattened_parameters(module)]
    for owner, attribute, shape, offset, local in flattened:
        shard = Shard.flat(shape, tuple(local.shape), offset)
        yield from _held(whole_name(_slots.join(paths[owner], attribute)), local, shard)

    seen = set()
    for store in (_modules.parameters, _modules.buffers):
        for path, module in named:
            for attribute, tensor in store(module).items():
                if tensor is None or id(tensor) in seen:
                    continue
                if flattened and _tensors.is_flattened_by_fsdp1(tensor):
                    continue
                seen.add(id(tensor))
                name = whole_name(_slots.join(path, attribute))
                is_saved = attribute not in _modules.unsaved_buffers(module)
                for held in _held(name, tensor, _shard_of(name, splits.shard_of, tensor, module)):
                    yield held._replace(is_buffer=store is _modules.buffers, is_saved=is_saved)


def _shard_of(name: str, find: Any, tensor: torch.Tensor, *owner: Module) -> Shard | None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name!r} is lazy, and has no values: run the model once first")
    if _tensors.is_flattened_by_fsdp1(tensor):
        raise ValueError(f"FSDP1 has flattened {name!r}: pass the module that it has wrapped round")
    with _rules.naming(name):
        shard: Shard | None = find(tensor, *owner)
    return shard


def _held(name: str, tensor: torch.Tensor, shard: Shard | None) -> Iterator[Held]:
    """A quantized weight, or another opaque wrapper, gives way to its inner tensors."""
    local = _shards.local_of(tensor)
    is_whole = shard is None or shard.local_shape == shard.global_shape
    if _wrappers.is_wrapper(local) and is_whole:
        for attribute, inner in _wrappers.inner_tensors(local).items():
            inner_name = _slots.join(name, attribute)
            yield from _held(inner_name, inner, _shard_of(inner_name, _shards.shard_of, inner))
        return
    if local.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and has no values: materialize it first")
    if not is_dense(local):
        raise TypeError(
            f"{name!r} is sparse, quantized or a split {type(local).__name__}, whose elements "
            "cannot be placed in the whole: pass a dict with a plain form of it, or without it"
        )
    shard = shard or Shard.whole(tuple(local.shape))
    blocks = [
        Block(piece, list(map(range, index.shape)), index.offset, index.strides)
        for piece, index in _shards.pieces(local, shard)
    ]
    yield Held(name, dtype_name(local.dtype), shard.global_shape, blocks)
