"""Refuses to keep values that the caller may not mean to keep, unless `only_missing` is given."""

from collections.abc import Sequence

from shardinit import _rules
from shardinit.torch._model import _recordings
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._slots import Kind


def refuse_doubtful(entries: Sequence[TensorEntry], is_recorded: bool) -> None:
    stored = [entry for entry in entries if entry.kind is not Kind.ATTRIBUTE]
    kept = [entry for entry in stored if entry.is_kept]
    is_all_real = all(entry.is_kept for entry in entries)
    if names := [entry.name for entry in kept if is_all_real or _recordings.was_emptied(entry)]:
        raise ValueError(
            f"{_rules.listed(names, 5)} are not on meta, and may have been loaded or trained: pass "
            "only_missing=False to give them initial values, as after to_empty, or "
            "only_missing=True to keep what they have"
        )
    added = (entry for entry in kept if is_recorded and not entry.may_be_unkeyed)
    if names := [entry.name for entry in added if _is_beyond_the_key(entry)]:
        raise ValueError(
            f"{_rules.listed(names, 5)} were added to a recorded model with real values, which do "
            "not follow the key and may differ between ranks: construct such a layer inside "
            "deferred(edit, model), or if it was loaded, pass only_missing=True"
        )


def _is_beyond_the_key(entry: TensorEntry) -> bool:
    """As after `model.head = nn.Linear(...)` in plain code, with PyTorch's own generator."""
    if entry.kind is not Kind.PARAMETER or not _recordings.was_added(entry):
        return False
    is_vector = entry.local.dim() <= 1 and is_dense(entry.local)
    is_constant = is_vector and len(set(entry.local.reshape(-1).tolist())) <= 1  # as a norm's are
    return not is_constant
