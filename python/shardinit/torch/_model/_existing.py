"""Refuses a call that may keep, or lose, other values than the caller means."""

from collections.abc import Sequence

from shardinit import _rules
from shardinit.torch._model import _recordings
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._slots import Kind
from shardinit.torch._tape import _steps


def refuse_doubtful(entries: Sequence[TensorEntry], is_recorded: bool) -> None:
    """For a call that leaves `only_missing` out."""
    kept = [entry for entry in entries if entry.is_kept and entry.kind is not Kind.ATTRIBUTE]
    is_all_real = all(entry.is_kept for entry in entries)
    if names := [entry.name for entry in kept if is_all_real or _recordings.was_emptied(entry)]:
        raise ValueError(
            f"{_rules.listed(names, 5)} are not on meta, and may have been loaded or trained: pass "
            "only_missing=False to give them initial values, or True to keep what they have"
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


def refuse_lost_checkpoint(entries: Sequence[TensorEntry]) -> None:
    """`torch.distributed.checkpoint.load` makes new tensors for those on meta, and fills them."""
    names = [
        entry.name
        for entry in entries
        if entry.is_on_tape
        and entry.identity is not None
        and (emptied := entry.identity.emptied) is not None
        and not _steps.was_written(emptied.view, emptied.time)
    ]
    if names:
        raise ValueError(
            f"a checkpoint seems to have been loaded into new tensors in the place of "
            f"{_rules.listed(names, 5)}, which are still deferred: load after materialize, or pass "
            "that state dict to load_state_dict. If there was none, pass only_missing=False"
        )
