"""All that is wrong with a request, found before anything is written."""

import math
from collections.abc import Sequence

import torch
from torch.nn import Module

from shardinit import Algorithm, _rules
from shardinit.torch import _compat
from shardinit.torch._fill import _kernels
from shardinit.torch._model import _hugging_face
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import Kind, Wrapping
from shardinit.torch._sharding import _wrappers
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape import _needs, _unshard
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Draw


def is_blank(entry: TensorEntry) -> bool:
    if entry.recipe is not None:
        return not entry.recipe.is_written
    if entry.is_kept or math.prod(entry.shape) == 0:
        return False
    return entry.kind is Kind.PARAMETER or not entry.is_real


def _may_be_blank(entry: TensorEntry) -> bool:
    """A constructor may leave a cache empty, and a model may never use an attribute."""
    return entry.kind is Kind.ATTRIBUTE or (entry.kind is Kind.BUFFER and bool(entry.recorded))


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


def refuse(entries: Sequence[TensorEntry], algorithm: Algorithm, caveat: str) -> None:
    """Raises alike on every rank. `caveat` follows advice to give a rule."""
    faults = [
        (each.name, fault) for each in entries if each.recipe and (fault := each.recipe.fault)
    ]
    if faults:
        others = [name for name, _ in faults[1:]]
        also = f" (and see {_rules.listed(others)})" if others else ""
        raise ValueError(f"{faults[0][0]!r} {faults[0][1].value}{also}{caveat}")

    if blank := [each for each in entries if is_blank(each) and not _may_be_blank(each)]:
        cure = "initialize it in the function that deferred calls"
        if not all(each.recorded for each in blank):
            cure = (
                "build the model with shardinit.torch.deferred(build) if its constructor does, "
                "give the module a reset_parameters method"
            )
        raise ValueError(
            f"nothing initializes all of {_rules.listed([each.name for each in blank])}: {cure}, "
            f"or cover it with init_fn or a rule{caveat}"
        )

    for entry in entries:
        for slot in entry.slots:
            if slot.wrapping is not None:
                _check_wrapped(entry, slot.wrapping)
        if entry.recipe is not None:
            _check_recipe(entry, entry.recipe, algorithm, caveat)
        if entry.rule is not None and entry.kind is Kind.ATTRIBUTE:
            _check_not_derived(entry)


def _check_recipe(entry: TensorEntry, recipe: Recipe, algorithm: Algorithm, caveat: str) -> None:
    if recipe.blanks:
        source = recipe.blanks[0].name
        raise ValueError(
            f"the model's code reads {repr(source) if source else 'an empty tensor'} before "
            f"anything initializes it, to compute {entry.name!r}: mend that, or give it a "
            f"rule{caveat}"
        )
    is_shard_alone = entry.was_recorded_as_shard
    if len(recipe.steps) > 1:
        whole = Shard.whole(recipe.view.layout.shape)
        parts = (whole if is_shard_alone else entry.shard or whole).parts
        _needs.refuse_other_ranks(repr(entry.name), recipe, [part.index for part in parts])
    global_draws = _unshard.global_draws(recipe, entry.shape) if is_shard_alone else ()
    for draw in recipe.origin:
        if not isinstance(draw, Draw):
            continue
        assert draw.numbering is not None
        shape = draw.numbering.shape
        try:
            _kernels.check(draw.dist, shape, draw.writes[0].dtype, draw.algorithm or algorithm)
        except (TypeError, ValueError):
            with _rules.naming(entry.name):
                raise
        if not is_shard_alone or shape == entry.shape or draw in global_draws:
            continue
        if draw.is_settled or shape != tuple(entry.local.shape):
            raise ValueError(
                f"{entry.name!r} is a shard of {entry.shape}, and its draw of shape {shape} would "
                "be the same on every rank: draw the whole tensor or the whole shard, without "
                "looking at the values; combine it with other sharded tensors before sharding; or "
                f"give it a rule{caveat}"
            )


def _check_wrapped(entry: TensorEntry, wrapping: Wrapping) -> None:
    """For an inner tensor of an opaque wrapper, whose relation to the weight we do not know."""
    wrapper = _wrappers.unwrap(wrapping.tensor)
    what = f"{wrapping.path!r} is a {type(wrapper).__name__}"
    if entry.rule is not None:
        raise TypeError(
            f"{what}, whose values are computed from several tensors or otherwise encoded, so a "
            "rule cannot fill it: leave it out of the rules, and initialize it before it is "
            "converted, inside the function that deferred calls"
        )
    if entry.recipe is None or wrapper.shape == wrapping.tensor.shape:
        return
    memories = {view.memory for step in entry.recipe.steps for view in step.writes}
    cuts = [each for memory in memories for each in (memory.cuts or {}).items()]
    last_cut = max((time for whole, time in cuts if whole.count > entry.local.numel()), default=-1)
    for step in entry.recipe.random:
        is_whole = step.writes[0].memory.layout.count >= wrapping.tensor.numel()
        if step.time > last_cut and not is_whole:
            raise ValueError(
                f"{what}, and a draw into its shard would be the same on every rank: initialize "
                "it before it is sharded"
            )


def _check_not_derived(entry: TensorEntry) -> None:
    slot = entry.slots[0]
    if _compat.recomputes_before_forward(slot.module, slot.attribute):
        sources = [name for name, _ in slot.module.named_parameters(recurse=False)]
        raise ValueError(
            f"a rule for {entry.name!r} would have no effect, because a hook computes it again "
            "before each forward pass, as weight_norm's does: initialize the layer before it is "
            f"wrapped, or give rules to its parameters, {_rules.listed(sources)}"
        )


def is_cast_to_float8(recipe: Recipe, dtype: torch.dtype) -> bool:
    """Whether NaN or infinity in its values is an overflow. That alone is known only afterwards."""
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    return is_float8 and any(step.writes[0].dtype != dtype for step in recipe.steps)
