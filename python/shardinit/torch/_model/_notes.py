"""What is worth a warning about a request, found before anything is written."""

import math
from collections.abc import Iterator, Sequence

from torch.nn import Module

from shardinit import _rules
from shardinit._warnings import (
    ExistingValuesWarning,
    GuessedInitializationWarning,
    LostWriteWarning,
    Note,
    RandomSourceWarning,
    ShardingWarning,
    UninitializedWarning,
    WholeTensorWarning,
)
from shardinit.torch._model import _checks, _hugging_face, _recordings, _slots
from shardinit.torch._model._entry import TensorEntry, is_dense
from shardinit.torch._model._slots import Kind
from shardinit.torch._sharding import _shards
from shardinit.torch._tape import _whole
from shardinit.torch._tape._steps import Draw, Foreign, Memory

_MOST_WHOLE_BYTES = 2**30


def on_tensors(
    entries: Sequence[TensorEntry], only_missing: bool | None, caveat: str
) -> Iterator[Note]:
    """`caveat` follows advice to give a rule."""
    if only_missing is None:
        yield from _on_real_tensors(entries)

    foreign = {}
    for entry in entries:
        if entry.recipe is not None and not entry.recipe.is_local:
            for step in entry.recipe.steps:
                if isinstance(step, Foreign):
                    foreign[entry.name] = step.invocation.operator
    if foreign:
        operators = ", ".join(dict.fromkeys(map(str, foreign.values())))
        yield Note(
            RandomSourceWarning,
            f"the random fill of {_rules.listed(foreign)} has no kernel in shardinit "
            f"({operators}), so each rank computes all of it with PyTorch's generator, seeded from "
            f"the key. Its numbers may change with PyTorch's release: give it a rule{caveat}",
        )

    yield from _on_whole_tensors(entries, caveat)

    blank = [each for each in entries if _checks.is_blank(each)]
    if names := [each.name for each in blank if each.recipe is None]:
        yield Note(
            UninitializedWarning,
            f"nothing initializes {_rules.listed(names)}, so it stays on meta: build the model "
            "with shardinit.torch.deferred(build), or set it afterwards",
        )
    if names := [each.name for each in blank if each.kind is Kind.BUFFER]:
        yield Note(
            UninitializedWarning,
            f"the constructor leaves {_rules.listed(names)} empty, so it is zero: if that is "
            "meant, give it the rule Constant(0)",
        )
    if names := [each.name for each in entries if _got_last_resort(each)]:
        yield Note(
            GuessedInitializationWarning,
            f"only a catch-all rule initializes the buffer {_rules.listed(names)}, so it is noise: "
            f"build the model with shardinit.torch.deferred(build), or name it in a rule{caveat}",
        )
    if names := [each.name for each in entries if each.may_be_stale and each.rule is None]:
        yield Note(
            GuessedInitializationWarning,
            f"{_rules.listed(names, 5)} get the values that deferred recorded in their places, but "
            "those tensors have been replaced since: if the replacement was an edit, and not a "
            "load, materialize the model while it is on meta",
        )
    if names := [each.name for each in entries if _was_loaded_elsewhere(each)]:
        yield Note(
            LostWriteWarning,
            f"a checkpoint seems to have been loaded into new tensors in the place of "
            f"{_rules.listed(names, 5)}, so the model will have its initial weights, not the "
            "checkpoint's: pass that state dict to load_state_dict with assign=True, or load after "
            "materialize",
        )
    if names := _with_local_fans(entries):
        yield Note(
            ShardingWarning,
            f"the constructor scaled {_rules.listed(names)} by the fans of a shard, which are not "
            "those of the unsplit weight: initialize it in init_fn, which sees the global shape, "
            f"or give it a rule{caveat}",
        )


def _on_whole_tensors(entries: Sequence[TensorEntry], caveat: str) -> Iterator[Note]:
    peaks: dict[str | None, dict[str, int]] = {}
    for entry in entries:
        if entry.recipe is not None and _whole.may_exceed(entry.recipe, _MOST_WHOLE_BYTES):
            peak = _whole.peak_bytes(entry.recipe)
            if peak > _MOST_WHOLE_BYTES:
                peaks.setdefault(_whole.forcing_operator(entry.recipe), {})[entry.name] = peak
    for operator, by_name in peaks.items():
        yield Note(
            WholeTensorWarning,
            f"the step {operator!r} cannot be done on a shard, so each rank computes all of "
            f"{_rules.listed(by_name)} on the CPU, in up to {max(by_name.values()) / 2**30:,.1f} "
            f"GiB. To spare that, leave the step out or give the tensor a rule{caveat}",
        )


def _was_loaded_elsewhere(entry: TensorEntry) -> bool:
    return entry.is_on_tape and entry.identity is not None and entry.identity.emptied is not None


def _got_last_resort(entry: TensorEntry) -> bool:
    steps = entry.recipe.steps if entry.recipe and entry.last_resort else ()
    return any(isinstance(step, Draw) and step.dist is entry.last_resort for step in steps)


def _on_real_tensors(entries: Sequence[TensorEntry]) -> Iterator[Note]:
    stored = [each for each in entries if each.kind is not Kind.ATTRIBUTE]
    was_real = [each for each in stored if not _shards.local_of(each.tensor).is_meta]
    overwritten = [each.name for each in was_real if each.recipe and each.kind is Kind.PARAMETER]
    if overwritten and len(was_real) < len(stored):
        yield Note(
            ExistingValuesWarning,
            f"the model is partly on meta, yet {_rules.listed(overwritten, 5)} already have values "
            "and will be overwritten: pass only_missing=True to keep them, or only_missing=False "
            "if this is meant",
        )

    kept = [each for each in stored if each.is_kept]
    doubtful = kept if len(kept) == len(stored) else list(filter(_recordings.was_emptied, kept))
    if doubtful:
        yield Note(
            ExistingValuesWarning,
            f"{_rules.listed([each.name for each in doubtful], 5)} are not on meta any more, and "
            "are left as they are: after to_empty, or to draw them again, pass only_missing=False; "
            "if they were loaded, pass only_missing=True",
        )
    elif names := [each.name for each in kept if _is_beyond_the_key(each)]:
        yield Note(
            ExistingValuesWarning,
            f"{_rules.listed(names, 5)} were added to a recorded model with real values, which "
            "they keep. Those do not follow the key, and may differ between ranks: construct such "
            "a layer inside deferred(edit, model), or if it was loaded, pass only_missing=True",
        )


def _is_beyond_the_key(entry: TensorEntry) -> bool:
    """As after `model.head = nn.Linear(...)` in plain code, with PyTorch's own generator."""
    if entry.kind is not Kind.PARAMETER or not _recordings.was_added(entry):
        return False
    is_vector = entry.local.dim() <= 1 and is_dense(entry.local)
    is_constant = is_vector and len(set(entry.local.reshape(-1).tolist())) <= 1  # as a norm's are
    return not is_constant


def _fan(shape: tuple[int, ...], mode: str) -> int:
    return shape[1 if mode == "fan_in" else 0] * math.prod(shape[2:])


def _with_local_fans(entries: Sequence[TensorEntry]) -> list[str]:
    shards: dict[Memory, TensorEntry] = {
        each.recipe.view.memory: each
        for each in entries
        if each.recipe is not None and each.shard is not None and each.was_recorded_as_shard
    }

    def is_off(draw: Draw) -> bool:
        if draw.fans is None or (shard := shards.get(draw.fans.memory)) is None:
            return False
        local = tuple(shard.local.shape)
        return any(_fan(local, mode) != _fan(shard.shape, mode) for mode in draw.fans.modes)

    return [
        each.name
        for each in (entries if shards else ())
        if each.recipe and any(isinstance(s, Draw) and is_off(s) for s in each.recipe.steps)
    ]


def on_names(named: Sequence[tuple[str, Module]], prefix: str, has_scheme: bool) -> Iterator[Note]:
    """About a part of a model that may not get the weights that it has in the whole."""
    root = named[0][1]
    record = _slots.record_of(root)
    built_alone = record is not None and not record.path
    if prefix and built_alone and not has_scheme and _hugging_face.is_part_of_a_model(root):
        yield Note(
            GuessedInitializationWarning,
            f"{type(root).__name__} was built alone, without the initialization that its model "
            "gives it: build the whole model with deferred, and keep this part of it",
        )
