"""All that is wrong with a request, or worth a warning, found before anything is written."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch.nn import Module

from shardinit import Algorithm, _rules
from shardinit.torch import _compat, _hugging_face
from shardinit.torch._fill import _kernels
from shardinit.torch._model import _slots
from shardinit.torch._model._inventory import TensorEntry
from shardinit.torch._model._slots import Kind
from shardinit.torch._sharding import _shards, _stacks
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Draw, Foreign, Memory


def _is_blank(entry: TensorEntry) -> bool:
    if entry.recipe is not None:
        return not entry.recipe.is_written
    if entry.is_kept or math.prod(entry.shape) == 0:
        return False
    return entry.kind is Kind.PARAMETER or not entry.is_real


def _may_be_blank(entry: TensorEntry) -> bool:
    """A constructor may leave a cache empty, and a model may never use an attribute."""
    return entry.kind is Kind.ATTRIBUTE or (entry.kind is Kind.BUFFER and bool(entry.binding))


def caveat(named: Sequence[tuple[str, Module]], is_recorded: bool, has_init_fn: bool) -> str:
    """What it takes for a rule or an init_fn to be a cure."""
    if is_recorded or has_init_fn:
        return ""
    words = (
        ". Unless the model comes from deferred, rules need init_fn or must match every parameter"
    )
    if any(_hugging_face.scheme_of(module) for _, module in named):
        words += ", and init_fn must call the model's own _init_weights, whose place it takes"
    return words


def with_caveat(message: str, caveat: str) -> str:
    return message + caveat if "a rule" in message else message


def refuse(entries: Sequence[TensorEntry], algorithm: Algorithm, caveat: str) -> None:
    """Raises alike on every rank."""
    try:
        _refuse(entries, algorithm)
    except ValueError as error:
        error.args = (with_caveat(str(error), caveat),)
        raise


def _refuse(entries: Sequence[TensorEntry], algorithm: Algorithm) -> None:
    faults = [
        (each.name, fault)
        for each in entries
        if (fault := each.fault or (each.recipe and each.recipe.unknown))
    ]
    if faults:
        others = [name for name, _ in faults[1:]]
        also = f" (and see {_rules.listed(others)})" if others else ""
        raise ValueError(f"{faults[0][0]!r} {faults[0][1]}{also}")

    if blank := [each for each in entries if _is_blank(each) and not _may_be_blank(each)]:
        cure = "initialize it in the function that deferred calls"
        if not all(each.binding for each in blank):
            cure = (
                "build the model with shardinit.torch.deferred(build) if its constructor does, "
                "give the module a reset_parameters method"
            )
        raise ValueError(
            f"nothing initializes all of {_rules.listed([each.name for each in blank])}: {cure}, "
            "or cover it with init_fn or a rule"
        )

    for entry in entries:
        if entry.recipe is None:
            continue
        if entry.recipe.blanks:
            source = entry.recipe.blanks[0].name
            raise ValueError(
                f"the model's code reads {repr(source) if source else 'an empty tensor'} before "
                f"anything initializes it, to compute {entry.name!r}: mend that, or give it a rule"
            )
        for step in entry.recipe.steps:
            if isinstance(step, Draw):
                _check_draw(entry, step, algorithm)


def _check_draw(entry: TensorEntry, draw: Draw, algorithm: Algorithm) -> None:
    assert draw.numbering is not None
    shape = draw.numbering.shape
    try:
        _kernels.check(draw.dist, shape, draw.writes[0].dtype, draw.algorithm or algorithm)
    except (TypeError, ValueError):
        with _rules.naming(entry.name):
            raise
    if not entry.was_recorded_as_shard or shape == entry.shape:
        return
    if draw.is_settled or shape != tuple(entry.local.shape):
        raise ValueError(
            f"{entry.name!r} is a shard of {entry.shape}, and its draw of shape {shape} would be "
            "the same on every rank: draw the whole tensor or the whole shard, without looking at "
            "the values, or give it a rule"
        )


def warnings(entries: Sequence[TensorEntry], only_missing: bool | None) -> Iterator[str]:
    if only_missing is None:
        yield from _about_real_tensors(entries)

    foreign = {}
    for entry in entries:
        if entry.recipe is not None and not entry.recipe.is_local:
            for step in entry.recipe.steps:
                if isinstance(step, Foreign):
                    foreign[entry.name] = step.invocation.operator
    if foreign:
        operators = ", ".join(dict.fromkeys(map(str, foreign.values())))
        yield (
            f"the random fill of {_rules.listed(foreign)} could not be redirected ({operators}), "
            "so each rank computes all of it with PyTorch's generator, seeded from the key. Its "
            "numbers may change with PyTorch's release: give it a rule"
        )

    blank = [each for each in entries if _is_blank(each)]
    if names := [each.name for each in blank if each.recipe is None]:
        yield (
            f"nothing initializes {_rules.listed(names)}, so it stays on meta: build the model "
            "with shardinit.torch.deferred(build), or set it afterwards"
        )
    if names := [each.name for each in blank if each.kind is Kind.BUFFER]:
        yield (
            f"the constructor leaves {_rules.listed(names)} empty, so it is zero: if that is "
            "meant, give it the rule Constant(0)"
        )
    if names := [each.name for each in entries if _got_last_resort(each)]:
        yield (
            f"only a catch-all rule initializes the buffer {_rules.listed(names)}, so it is noise: "
            "build the model with shardinit.torch.deferred(build), or name it in a rule"
        )
    if names := _with_local_fans(entries):
        yield (
            f"the constructor scaled {_rules.listed(names)} by the fans of a shard, which are not "
            "those of the unsplit weight: initialize it in init_fn, which sees the global shape, "
            "or give it a rule"
        )


def has_overflowed(recipe: Recipe, dtype: torch.dtype, written: Sequence[torch.Tensor]) -> bool:
    """Whether a cast to float8 has left NaN or infinity. This alone is known only afterwards."""
    if not dtype.is_floating_point or dtype.itemsize > 1:
        return False
    if all(step.writes[0].dtype == dtype for step in recipe.steps):
        return False
    # Such values have the greatest bytes of their sign: as int8 if positive, and else as uint8.
    return not all(
        math.isfinite(tensor.view(integers).max().view(dtype).item())
        for tensor in written
        for integers in (torch.int8, torch.uint8)
    )


def _got_last_resort(entry: TensorEntry) -> bool:
    steps = entry.recipe.steps if entry.recipe and entry.last_resort else ()
    return any(isinstance(step, Draw) and step.dist is entry.last_resort for step in steps)


def _about_real_tensors(entries: Sequence[TensorEntry]) -> Iterator[str]:
    stored = [each for each in entries if each.kind is not Kind.ATTRIBUTE]
    was_real = [each for each in stored if not _shards.local_of(each.tensor).is_meta]
    overwritten = [each.name for each in was_real if each.recipe and each.kind is Kind.PARAMETER]
    if overwritten and len(was_real) < len(stored):
        yield (
            f"the model is partly on meta, yet {_rules.listed(overwritten, 5)} already have values "
            "and will be overwritten: pass only_missing=True to keep them, or only_missing=False "
            "if this is meant"
        )

    def was_emptied(entry: TensorEntry) -> bool:
        slot = entry.slots[0]
        record = _slots.record_of(slot.module)
        binding = record and record.bindings.get(slot.attribute)
        return bool(binding and binding.was_emptied and not _compat.version(entry.tensor))

    kept = [each for each in stored if each.is_kept]
    doubtful = kept if len(kept) == len(stored) else list(filter(was_emptied, kept))
    if doubtful:
        yield (
            f"{_rules.listed([each.name for each in doubtful], 5)} are not on meta any more, and "
            "are left as they are: after to_empty, or to draw them again, pass only_missing=False; "
            "if they were loaded, pass only_missing=True"
        )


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


def naming_warnings(
    named: Sequence[tuple[str, Module]], prefix: str, has_aliases: bool, has_scheme: bool
) -> Iterator[str]:
    """About a part of a model that may not get the weights that it has in the whole."""
    root = named[0][1]
    record = _slots.record_of(root)
    built_alone = record is not None and not record.path
    if prefix and built_alone and not has_scheme and _hugging_face.is_part_of_a_model(root):
        yield (
            f"{type(root).__name__} was built alone, without the initialization that its model "
            "gives it: build the whole model with deferred, and keep this part of it"
        )
    local = [path for path, module in named if _stacks.is_numbered_locally(path, module)]
    if local and not has_aliases and not prefix:
        yield (
            f"Megatron gives {_rules.listed(local, 3)} names that other ranks use for other "
            "layers or experts, so their weights would be equal: pass aliases with the global names"
        )
