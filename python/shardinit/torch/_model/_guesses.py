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


def _replacements(named: Sequence[tuple[str, Module]], holders: set[Module]) -> Iterator[str]:
    """The paths of modules that were not recorded, in the place of ones that were. Code that swaps
    a module often hands its weights on only if they are not on meta."""
    for path, module in named:
        if module in holders and (record := _slots.record_of(module)) is not None:
            for name, child in _compat.children(module).items():
                if child in holders and name in record.children and not _slots.record_of(child):
                    yield _slots.child_path(path, name)


def notes(named: Sequence[tuple[str, Module]], entries: Sequence[TensorEntry]) -> Iterator[Note]:
    guessed = [each for each in entries if each.is_guessed and each.kind is Kind.PARAMETER]
    if not guessed:
        return
    holders = _slots.with_ancestors(named, {slot.module for each in guessed for slot in each.slots})
    if replaced := list(_replacements(named, holders)):
        yield Note(
            GuessedInitializationWarning,
            f"{_rules.listed(replaced, 8)} took the place of recorded modules, with weights that "
            "were not recorded. They get the values of reset_parameters, or of a Hugging Face "
            "model's _init_weights: if they should come from the old module or another scheme, as "
            "an adapter's do, make the swap inside deferred(swap, model)",
        )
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
