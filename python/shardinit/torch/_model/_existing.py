"""Refuses a call that may keep, or lose, other values than the caller means."""

from collections.abc import Sequence

from shardinit import _rules
from shardinit.torch._compat import _tensors
from shardinit.torch._model import _slots
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._slots import Kind, slot_record_of
from shardinit.torch._record._published import before_emptying
from shardinit.torch._tape import _steps


def refuse_doubtful(entries: Sequence[TensorEntry], is_recorded: bool) -> None:
    """For a call that leaves `only_missing` out."""
    kept = [entry for entry in entries if entry.is_kept and entry.kind is not Kind.ATTRIBUTE]
    is_all_real = all(entry.is_kept for entry in entries)
    if names := [entry.name for entry in kept if is_all_real or _was_emptied(entry)]:
        raise ValueError(
            f"{_rules.listed(names, 5)} are not on meta, and may have been loaded or trained: pass "
            "only_missing=False to give them initial values, or True to keep what they have"
        )
    added = (entry for entry in kept if is_recorded and not entry.may_be_unkeyed)
    if names := [entry.name for entry in added if _is_unkeyed_addition(entry)]:
        raise ValueError(
            f"{_rules.listed(names, 5)} were added to a recorded model with real values, which do "
            "not follow the key and may differ between ranks: construct such a layer inside "
            "deferred(edit, model), or if it was loaded, pass only_missing=True"
        )


def _was_emptied(entry: TensorEntry) -> bool:
    """Whether `to_empty` has made it of a recorded tensor. Code may have written any part since."""
    if (record := slot_record_of(entry.slots)) is None or record.identity.emptied is None:
        return is_dense(entry.local) and before_emptying(entry.local) is not None
    return not (record.identity.is_emptied_to_load and _tensors.version(entry.tensor))


def _was_added(entry: TensorEntry) -> bool:
    """Whether it is neither in the place of a recorded tensor, nor was there before them."""
    if (slot_record := slot_record_of(entry.slots)) is not None:
        return not slot_record.is_materialized and slot_record.identity.shape != entry.shape
    records = ((_slots.record_of(slot.module), slot.attribute) for slot in entry.slots)
    return not any(record and attribute in record.passed_in for record, attribute in records)


def _is_unkeyed_addition(entry: TensorEntry) -> bool:
    """As after `model.head = nn.Linear(...)` in plain code, with PyTorch's own generator."""
    if entry.kind is not Kind.PARAMETER or not _was_added(entry):
        return False
    if entry.local.dim() > 1 or not is_dense(entry.local):
        return True
    values = set(entry.local.reshape(-1).tolist())  # A norm's vectors are constant.
    return len(values) > 1 or (entry.local.numel() == 1 and not values <= {0, 1})


def refuse_replacing_loaded(entries: Sequence[TensorEntry]) -> None:
    """A cast, a copy or `load_state_dict` puts real values on the tape, in a tensor on meta."""

    def is_lost(entry: TensorEntry) -> bool:
        if entry.recorded is None or entry.recipe is None or entry.recipe is entry.recorded:
            return False
        values = (step for step in entry.recorded.origin if isinstance(step, _steps.Values))
        loaded = {s for s in values if s.is_loaded and s.values.dim() == len(entry.shape)}
        return bool(loaded) and loaded.isdisjoint(entry.recipe.steps)

    if names := [entry.name for entry in entries if is_lost(entry)]:
        raise ValueError(
            f"the rules or init_fn would replace the loaded values of {_rules.listed(names, 5)}: "
            "leave those tensors out, or pass only_missing=False"
        )


def refuse_lost_checkpoint(entries: Sequence[TensorEntry]) -> None:
    """`torch.distributed.checkpoint.load` makes new tensors for those on meta, and fills them."""
    names = [
        entry.name
        for entry in entries
        if entry.is_on_tape
        and entry.identity is not None
        and entry.identity.is_emptied_to_load
        and (emptied := entry.identity.emptied) is not None
        and not _steps.was_written(emptied.view, emptied.time)
    ]
    if names:
        raise ValueError(
            f"a checkpoint has been loaded into new tensors in the place of "
            f"{_rules.listed(names, 5)}, which are still deferred: load after materialize, or pass "
            "that state dict to load_state_dict"
        )
