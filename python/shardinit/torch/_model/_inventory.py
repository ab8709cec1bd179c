"""A model's tensors, each with its name, its shard and what decides its values."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from shardinit import _rules
from shardinit.torch._compat import _tensors
from shardinit.torch._model import _copies, _recordings
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import Held, Kind
from shardinit.torch._sharding import _megatron_splits, _shards
from shardinit.torch._sharding._megatron_splits import Splits
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape import _steps


def entries_of(
    held: Sequence[Held], names: Names, keeps: Callable[[TensorEntry], bool]
) -> list[TensorEntry]:
    """`keeps` says whether a tensor that has values is to stay as it is."""
    entries, time = [], _steps.now()
    splits = Splits(names.named)
    for tensor, slots in held:
        entry = TensorEntry(slots[0].path, tensor, slots, _shards.local_of(tensor))
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{entry.name!r} is lazy: make its layer and run the model once inside the "
                "function that deferred calls"
            )
        is_real, has_memory = entry.is_real, is_dense(entry.local)
        entry.is_kept = is_real and keeps(entry)
        if not has_memory:
            entry.is_kept |= entry.kind is Kind.ATTRIBUTE or (is_real and entry.kind is Kind.BUFFER)
        if not entry.is_kept:
            _check_writable(entry, has_memory)
        entry.shard = _shard_of(entry, splits)
        if not entry.is_kept:
            _recordings.attach_recipe(entry, time)
            if splits.is_described(tensor):
                _find_whole(entry, time)
            entry.recipe = entry.recorded
        entries.append(entry)
    _name(entries, names, splits)
    return entries


def _find_whole(entry: TensorEntry, time: int) -> None:
    """On the CPU, Megatron draws a whole weight and keeps a slice of it. For a fused weight that is
    not the slice which the rank holds, so the values are taken from the whole."""
    if entry.recorded is None or entry.recorded.view.layout.shape == entry.shape:
        return
    if (cut := _megatron_splits.constructors_cut(entry.tensor, entry.slots[0].module)) is None:
        return
    as_cut = dataclasses.replace(entry, shard=cut)
    if cut.global_shape == entry.shape:
        _recordings.attach_recipe(as_cut, time)
    if as_cut.recorded is not None and as_cut.recorded.view.layout.shape == entry.shape:
        entry.recorded = as_cut.recorded


def _shard_of(entry: TensorEntry, splits: Splits) -> Shard | None:
    try:
        return splits.shard_of(entry.tensor, entry.slots[0].module)
    except (TypeError, ValueError) as error:
        if not entry.is_kept or isinstance(error, TypeError):
            with _rules.naming(entry.name):
                raise
        return Shard(tuple(entry.tensor.shape), tuple(entry.local.shape), ())  # unreadable


def _check_writable(entry: TensorEntry, has_memory: bool) -> None:
    if not has_memory:
        raise TypeError(
            f"{entry.name!r} is sparse, quantized or a {type(entry.local).__name__}, with no "
            "dense memory of its own to fill: convert it after materialize"
        )
    if _tensors.is_flattened_by_fsdp1(entry.tensor):
        raise ValueError(
            f"FSDP1 has flattened {entry.name!r}: materialize a deferred model while it is "
            "wrapped, with param_init_fn=lambda unit: materialize(unit, key, only_missing=True)"
        )


def _name(entries: list[TensorEntry], names: Names, splits: Splits) -> None:
    def own_names() -> list[str]:
        return [
            entry.slots[0].path
            if entry.identity is None
            else names.unaliased(entry.identity.recording, entry.identity.name)
            for entry in entries
        ]

    def clashes(chosen: list[str]) -> list[str]:
        """The names that tensors of different recordings, or of none, would share."""
        sources: dict[str, object] = {}
        repeated = []
        for name, entry in zip(chosen, entries, strict=True):
            source = None if entry.identity is None else entry.identity.recording.namespace
            takes_any_name = entry.is_on_tape and entry.identity is None
            if (
                not (entry.is_kept or takes_any_name)
                and sources.setdefault(name, source) is not source
            ):
                repeated.append(name)
        return repeated

    chosen = own_names()
    if clashes(chosen):
        names.follow_paths()
        chosen = own_names()
        if repeated := clashes(chosen):
            raise ValueError(
                f"tensors of different origins are named {_rules.listed(repeated)}, and would be "
                "equal: put the model together inside one deferred call"
            )

    namesakes: dict[str, list[TensorEntry]] = defaultdict(list)
    for entry, name in zip(entries, chosen, strict=True):
        if not entry.is_kept:
            namesakes[name].append(entry)
    renamed = {
        entry for group in namesakes.values() if len(group) > 1 for entry in _not_owners(group)
    }

    known: dict[str, str] = {}
    for entry, name in zip(entries, chosen, strict=True):
        if entry in renamed:
            name = entry.slots[0].path
            # A number tells it from the tensor that was recorded under this path and has moved.
            if any(entry not in renamed for entry in namesakes.get(name, ())):
                name += ".1"
        if names.is_ambiguous(name) and not entry.is_kept:
            is_placed = _shards.has_mark(entry.tensor) or _tensors.is_dtensor(entry.tensor)
            if not (is_placed or splits.is_fused_experts(entry.tensor)):
                names.check_aliased(name)
        entry.name = known[name] = names.alias(name)
        for slot in entry.slots:
            known[slot.path] = entry.name
    names.check_aliases(known)


def _not_owners(group: list[TensorEntry]) -> list[TensorEntry]:
    """Of tensors that would share a name, those that need a new one, such as a copied layer's.

    The parts of a tie that a cast or sharding has undone go on sharing it.
    """

    def is_in_its_place(entry: TensorEntry) -> bool:
        return entry.identity is not None and entry.slots[0].path.endswith(entry.identity.name)

    def source(entry: TensorEntry) -> object:
        return entry.identity, entry.recorded and _copies.origin_of(entry.recorded)

    owner = next(filter(is_in_its_place, group), group[0])
    return [entry for entry in group if source(entry) != source(owner)]
