"""`summary`: what this rank holds of each parameter and buffer, and its place in the whole."""

import functools
import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from shardinit import ModelPlan, Summary, _rules
from shardinit._summary.combining import combine
from shardinit._summary.reading import Block, Held
from shardinit.torch._compat import FSDP, _aten, _modules, _tensors
from shardinit.torch._fill._kernels import dtype_name
from shardinit.torch._model import _megatron, _slots
from shardinit.torch._model._entry import is_dense
from shardinit.torch._sharding import _shards, _wrappers, _zero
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
    summaries. Tensors that have one name on several ranks are its shards or its replicas. An FSDP2
    module that holds gathered weights is resharded.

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
        TypeError: A tensor is sparse, its dtype or its split cannot be read, or it is saved without
            being a parameter or a buffer.
        RuntimeError: One of these has happened on another rank.

    Examples:
        >>> layer = torch.nn.LayerNorm(4)
        >>> summary(layer)["weight"].mean
        1.0
    """
    aliases = aliases or {}
    if not dist.is_available() or not dist.is_initialized():
        report = combine(_named(model, prefix, aliases, "this process"), plan)
    elif dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the group: call summary only on those that are")
    else:
        holdings = _named(model, prefix, aliases, f"rank {dist.get_rank()}")
        report = combine(holdings, plan, functools.partial(_exchange, group))
    if unused := [name for name, alias in aliases.items() if alias not in report]:
        raise ValueError(f"unused aliases: {_rules.listed(unused)}. They name no tensor")
    return report


def _exchange(group: Any, own: Any) -> list[Any]:
    everyones = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, own, group)
    return everyones


def _named(model: Any, prefix: str, aliases: Mapping[str, str], holder: str) -> Iterator[Held]:
    found = _in_state_dict(model, prefix) if isinstance(model, Mapping) else _in(model, prefix)
    for held in found:
        alias = aliases.get(held.name, held.name)
        its_holder = holder if alias == held.name else f"{held.name} on {holder}"
        yield held._replace(name=alias, holder=its_holder)


def _in_state_dict(tensors: Mapping[str, Any], prefix: str = "") -> Iterator[Held]:
    seen: set[Hashable] = set()
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"{name!r} has a value of type {type(tensor).__name__}: give only tensors"
            )
        path = functools.reduce(_slots.child_path, f"{prefix}.{name}".split("."), "")
        shard = _shard_of(path, _shards.shard_of, tensor)
        if shard is None and tensor.shape == (0,) and _zero.is_zero_loaded():
            raise ValueError(f"{name!r} is empty, as in a state dict of ZeRO-3: pass the module")
        yield from _held(path, tensor, shard, seen)


def _without_data_parallel(model: Module) -> Module:
    for _, module in _slots.modules(model, only_wrappers=True):
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            return _without_data_parallel(module.module)
    return model


def _in(model: Module, prefix: str) -> Iterator[Held]:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module or a dict, not {type(model).__name__}")
    named = _slots.modules(_without_data_parallel(model), prefix)
    fsdp = sys.modules.get(FSDP)
    for path, module in named:
        _check_all_is_readable(path, module)
        if fsdp is not None and isinstance(module, fsdp.FSDPModule):
            module.reshard()  # After a forward pass it may hold gathered copies in another dtype.
    whole_name, splits = _megatron.renaming_of(named).whole_name, Splits(named)

    seen: set[Hashable] = set()
    paths = {module: path for path, module in reversed(named)}
    flattened = [part for module in paths for part in _modules.flattened_parameters(module)]
    for owner, attribute, shape, offset, local in flattened:
        flat = Shard.flat(shape, tuple(local.shape), offset)
        yield from _held(whole_name(_slots.join(paths[owner], attribute)), local, flat, seen)

    tensors = [
        (path, module, attribute, tensor, store is _modules.buffers)
        for store in (_modules.parameters, _modules.buffers)
        for path, module in named
        for attribute, tensor in store(module).items()
        if tensor is not None and not (flattened and _tensors.is_flattened_by_fsdp1(tensor))
    ]
    # A tensor that is saved under any of its names belongs in the digest, so those come first.
    for is_saved in (True, False):
        for path, module, attribute, tensor, is_buffer in tensors:
            if is_saved != (attribute in _modules.unsaved_buffers(module)):
                name = whole_name(_slots.join(path, attribute))
                shard = _shard_of(name, splits.shard_of, tensor, module)
                for held in _held(name, tensor, shard, seen):
                    yield held._replace(is_buffer=is_buffer, is_saved=is_saved)


def _check_all_is_readable(path: str, module: Module) -> None:
    """Bytes pass: Transformer Engine pickles its scaling state into them."""
    for attribute, value in _modules.saved_beside_tensors(module).items():
        leaves = _aten.tree_leaves(value)
        if any(isinstance(leaf, torch.Tensor) and leaf.dtype != torch.uint8 for leaf in leaves):
            raise TypeError(
                f"{_slots.join(path, attribute)!r} is saved, but is no parameter or buffer: pass "
                "a dict with a plain form of it, or without it"
            )


def _shard_of(name: str, find: Any, tensor: torch.Tensor, *owner: Module) -> Shard | None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name!r} is lazy, and has no values: run the model once first")
    if _tensors.is_flattened_by_fsdp1(tensor):
        raise ValueError(f"FSDP1 has flattened {name!r}: pass the module that it has wrapped round")
    with _rules.naming(name):
        shard: Shard | None = find(tensor, *owner)
    return shard


def _held(
    name: str, tensor: torch.Tensor, shard: Shard | None, seen: set[Hashable]
) -> Iterator[Held]:
    """A quantized weight, or another opaque wrapper, gives way to its inner tensors. A tensor
    whose memory is in `seen` is tied to an earlier one, and is left out."""
    local = _shards.local_of(tensor)
    is_whole = shard is None or shard.local_shape == shard.global_shape
    if _wrappers.is_wrapper(local) and is_whole:
        for attribute, inner in _wrappers.inner_tensors(local).items():
            inner_name = _slots.join(name, attribute)
            inner_shard = _shard_of(inner_name, _shards.shard_of, inner)
            yield from _held(inner_name, inner, inner_shard, seen)
        return
    if local.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and has no values: materialize it first")
    if not is_dense(local):
        raise TypeError(
            f"{name!r} is sparse, quantized or a split {type(local).__name__}, whose elements "
            "cannot be placed in the whole: pass a dict with a plain form of it, or without it"
        )
    shard = shard or Shard.whole(tuple(local.shape))
    reading = local.dtype, local.is_conj(), local.is_neg(), _shards.layout_of(local), shard
    if (memory := (local.untyped_storage(), reading)) in seen:
        return
    seen.add(memory)
    blocks = [
        Block(piece, list(map(range, index.shape)), index.offset, index.strides)
        for piece, index in _shards.pieces(local, shard)
    ]
    yield Held(name, dtype_name(local.dtype), shard.global_shape, blocks)
