"""A model's tensors, each with its name, its shard and what decides its values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import Module

from shardinit import Constant, Distribution, _rules
from shardinit.torch import _compat
from shardinit.torch._model import _slots
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import Kind, Slot
from shardinit.torch._record import _initial_values, _watch
from shardinit.torch._record._watch import Binding
from shardinit.torch._sharding import _shards
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape._recipe import Recipe


@dataclass(eq=False, slots=True)
class TensorEntry:
    """One tensor, however many modules share it."""

    name: str
    tensor: torch.Tensor
    slots: list[Slot]
    local: torch.Tensor
    """What this rank holds; or, if the model's code gave the tensor other data, those."""
    shard: Shard | None = None
    binding: Binding | None = None
    fault: str | None = None  # why the binding's recipe does not hold
    is_kept: bool = False
    rule: Distribution | None = None
    last_resort: Distribution | None = None  # a catch-all rule, unless its own code writes it
    recipe: Recipe | None = None
    is_guessed: bool = False

    @property
    def kind(self) -> Kind:
        return self.slots[0].kind

    @property
    def is_real(self) -> bool:
        return not self.local.is_meta

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.local.shape) if self.shard is None else self.shard.global_shape

    @property
    def is_decided(self) -> bool:
        """Whether it is beyond the reach of the model's code."""
        return self.is_kept or self.rule is not None

    @property
    def was_recorded_as_shard(self) -> bool:
        return self.recipe is not None and self.recipe.view.layout.shape != self.shape


def entries_of(named: Sequence[tuple[str, Module]], names: Names, keeps: bool) -> list[TensorEntry]:
    """Parameters, buffers and then attributes, in the model's order. With `keeps`, those that have
    values are to stay as they are."""
    entries = []
    for tensor, slots in _slots.tensors(named).values():
        entry = TensorEntry(slots[0].path, tensor, slots, _shards.local_of(tensor))
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{entry.name!r} is lazy: run the model on meta inputs first")
        entry.is_kept = entry.is_real and (
            keeps or (entry.kind is not Kind.PARAMETER and not is_dense(entry.local))
        )
        entry.is_kept |= entry.kind is Kind.ATTRIBUTE and not is_dense(entry.local)
        if not entry.is_kept:
            _check_writable(entry)
        with _rules.naming(entry.name):
            entry.shard = _shard_of(entry)
        if not entry.is_kept:
            _bind(entry)
        entries.append(entry)
    _name(entries, names)
    return entries


def is_dense(tensor: torch.Tensor) -> bool:
    has_own_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return has_own_memory and tensor.layout == torch.strided and not tensor.is_quantized


def _shard_of(entry: TensorEntry) -> Shard | None:
    try:
        return _shards.shard_of(entry.tensor, entry.slots[0].module)
    except ValueError:
        if not entry.is_kept:
            raise
        return Shard(tuple(entry.tensor.shape), tuple(entry.local.shape), ())  # unreadable


def _check_writable(entry: TensorEntry) -> None:
    if not is_dense(entry.local):
        raise TypeError(
            f"{entry.name!r} is sparse, quantized or a {type(entry.local).__name__}, with no "
            "dense memory of its own to fill: convert it after materialize"
        )
    if _compat.is_flattened_by_fsdp1(entry.tensor):
        raise ValueError(
            f"FSDP1 has flattened {entry.name!r}: materialize a deferred model while it is "
            "wrapped, with param_init_fn=lambda unit: materialize(unit, key, only_missing=True)"
        )


def _bind(entry: TensorEntry) -> None:
    """Finds a tensor's recording: on the tensor itself, or else in the modules that hold it."""
    tensor, binding = entry.tensor, _watch.binding_of(entry.tensor)
    is_replaced = False
    if binding is None:
        records = [(_slots.record_of(slot.module), slot.attribute) for slot in entry.slots]
        held = [record.bindings.get(name) for record, name in records if record is not None]
        if not (candidates := list(dict.fromkeys(filter(None, held)))):
            return
        if _compat.is_dtensor(tensor):
            sources = [each for each in candidates if each.was_read or not each.is_watched]
        else:
            is_explained = entry.is_real or entry.shard is not None
            sources = [each for each in candidates if is_explained or not each.is_watched]
        binding, is_replaced = (sources or candidates)[0], len(sources) != 1

    entry.binding = binding
    entry.fault = _initial_values.fault_of(binding, tensor, entry.shape, tuple(entry.local.shape))
    if entry.fault is None and is_replaced:
        entry.fault = _initial_values.changed_since("replaced")
    if entry.fault is None:
        entry.recipe = binding.recipe


def _name(entries: list[TensorEntry], names: Names) -> None:
    def own_names() -> list[str]:
        return [
            each.slots[0].path
            if each.binding is None
            else names.unaliased(each.binding.recording, each.binding.name)
            for each in entries
        ]

    def clashes(chosen: list[str]) -> list[str]:
        """The names that tensors of different recordings, or of none, would share."""
        sources: dict[str, object] = {}
        repeated = []
        for name, entry in zip(chosen, entries, strict=True):
            source = None if entry.binding is None else entry.binding.recording
            if not entry.is_kept and sources.setdefault(name, source) is not source:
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

    first_with: dict[str, Binding | None] = {}
    known: dict[str, str] = {}
    for entry, name in zip(entries, chosen, strict=True):
        # A layer that was copied since has its original's recording, but a name of its own.
        if first_with.setdefault(name, entry.binding) is not entry.binding:
            name = entry.slots[0].path
        entry.name = names.alias(name)
        known |= {slot.path: entry.name for slot in entry.slots} | {name: entry.name}
    names.check_aliases(known)


def apply_rules(
    entries: list[TensorEntry], rules: _rules.Rules, *, must_cover: bool, counts_kept: bool
) -> None:
    """With `counts_kept`, a rule that matches only kept tensors does not count as unused."""
    rules = list(rules.items() if hasattr(rules, "items") else rules)
    exact = {rule[0] for rule in rules if isinstance(rule[0], str)}
    eligible = [
        each
        for each in entries
        if (counts_kept or not each.is_kept)
        and (each.kind is not Kind.ATTRIBUTE or each.name in exact)
    ]
    required = [
        each.name
        for each in eligible
        if must_cover and each.kind is Kind.PARAMETER and not each.is_kept
    ]
    matched = _rules.first_rules(rules, [each.name for each in eligible], required)
    for entry in eligible:
        if entry.is_kept or (rule := matched.get(entry.name)) is None:
            continue
        is_noise = rule.is_catch_all and not isinstance(rule.dist, Constant)
        was_left_empty = entry.recipe is not None and not entry.recipe.steps
        if entry.kind is Kind.PARAMETER or not is_noise or was_left_empty:
            entry.rule = rule.dist
        elif entry.binding is None and not entry.is_real:
            entry.last_resort = rule.dist
