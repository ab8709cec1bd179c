"""Where a constructor that we did not see may have initialized a model otherwise than we do.

The evidence is the constructor's code, and autograd's count of the writes to each meta tensor.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn import Module

from shardinit import _rules
from shardinit._warnings import GuessedInitializationWarning, Note
from shardinit.torch import _compat
from shardinit.torch._model import _hugging_face, _slots
from shardinit.torch._model._constructors import may_initialize, package_of
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import Kind


def _was_written_more(entry: TensorEntry) -> bool:
    assert entry.recipe is not None
    if entry.is_real or entry.shard is not None:
        return False
    return _compat.version(entry.tensor) > len(entry.recipe.view.memory.writes)


def _is_doubtful(module: Module, model: Module | None) -> bool:
    kind: Any = type(module)
    if model is None:
        return may_initialize(kind, has_scheme=False) or _hugging_face.is_part_of_a_model(module)
    # A scheme is written for its library's own layers, and not for one such as an adapter.
    if package_of(kind) in ("torch", "transformers"):
        return False
    return package_of(kind) != package_of(type(model)) or may_initialize(kind, has_scheme=True)


def _was_added(entry: TensorEntry) -> bool:
    """Whether plain code has put it in a recorded model, alone or with its module."""
    record = _slots.record_of(entry.slots[0].module)
    return record is None or record.was_added or record.was_seen


def notes(named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]) -> Iterator[Note]:
    guessed = [each for each in entries if each.is_guessed and each.kind is Kind.PARAMETER]
    is_recorded = bool(guessed) and any(map(_slots.record_of, _slots.stateful(named)))
    # Here the evidence is not enough: plain code may have written them, or have skipped a step
    # because they are on meta, and sharding resets the count of writes.
    if is_recorded and (added := [each.name for each in guessed if _was_added(each)]):
        yield Note(
            GuessedInitializationWarning,
            f"{_rules.listed(added, 8)} were added to a recorded model, but were not recorded "
            "themselves. They get the values of reset_parameters, or of a Hugging Face model's "
            "_init_weights, and anything else that was written to them is lost: construct and "
            "initialize them inside deferred(edit, model), or give them a rule",
        )
        guessed = [each for each in guessed if not _was_added(each)]
    if not guessed:
        return
    holders = _slots.with_ancestors(named, {slot.module for each in guessed for slot in each.slots})
    rewritten = {each.slots[0].module for each in guessed if _was_written_more(each)}
    schemes: dict[Module, Module] = {}  # the Hugging Face model round each module
    suspects: dict[Module, str] = {}
    for path, module in named:
        if module not in holders:
            continue
        if _hugging_face.scheme_of(module) is not None:
            schemes[module] = module
        if (model := schemes.get(module)) is not None:
            schemes.update(dict.fromkeys(module.children(), model))
        record = _slots.record_of(module)
        was_seen = record is not None and record.was_seen
        has_lost_its_record = record is None and _slots.RECORD in vars(module)
        if (
            module in rewritten
            or has_lost_its_record
            or (not was_seen and _is_doubtful(module, model))
        ):
            suspects.setdefault(module, f"{path or 'the model'} ({type(module).__name__})")
    if not suspects:
        return
    yield Note(
        GuessedInitializationWarning,
        "code that materialize cannot see may have initialized "
        f"{_rules.listed(suspects.values(), 8)} otherwise than reset_parameters does, and the "
        "weights would then be wrong: build the model with shardinit.torch.deferred(build), or "
        "pass init_fn or rules",
    )
