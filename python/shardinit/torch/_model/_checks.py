"""All that is wrong with a request, found before anything is written."""

import math
from collections import defaultdict
from collections.abc import Sequence

from torch.nn import Module

from shardinit import Algorithm, _rules
from shardinit._warnings import WholeTensorWarning, warn
from shardinit.torch._compat import _modules, _tensors
from shardinit.torch._fill import _kernels
from shardinit.torch._model import _hugging_face, _slots
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import Kind, Wrapping
from shardinit.torch._record._published import recorded_view
from shardinit.torch._sharding import _wrappers
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape import _needs, _samplers, _unshard, _whole
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Draw
from shardinit.torch._tape._unshard import Sharding

_MOST_WHOLE_BYTES = 2**30


def refuse(entries: Sequence[TensorEntry], algorithm: Algorithm) -> None:
    """Raises alike on every rank."""
    objections: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        if (text := _objection_to(entry)) is not None:
            objections[text].append(entry.name)
    for text, (first, *others) in objections.items():
        also = f" (the same holds for {_rules.listed(others)})" if others else ""
        raise ValueError(f"{first!r} {text}{also}")

    if blank := list(filter(_is_blank, entries)):
        cure = (
            "initialize it in the function that deferred calls, or with init_fn or a rule, which "
            "for an empty cache may be Constant(0)"
        )
        if not all(entry.recorded for entry in blank):
            cure = (
                "it was not recorded, so make it inside shardinit.torch.deferred(build); or pass "
                "reset_parameters=True, if that method, with a Hugging Face model's _init_weights, "
                "is all of its initialization; or cover it with init_fn or a rule. Tensors that "
                "have values are kept, unless only_missing=False"
            )
        names = _rules.listed([entry.name for entry in blank])
        raise ValueError(f"nothing initializes all of {names}: {cure}")

    for entry in entries:
        for slot in entry.slots:
            if slot.wrapping is not None:
                _check_wrapped(entry, slot.wrapping)
        if entry.recipe is not None:
            _check_recipe(entry, entry.recipe, algorithm)
        if entry.rule is not None and entry.kind is Kind.ATTRIBUTE:
            _check_not_derived(entry)
    _check_fans(entries)


def _objection_to(entry: TensorEntry) -> str | None:
    """Words to follow its name."""
    if entry.recipe is None:
        return None
    if (fault := entry.recipe.fault) is not None:
        return fault.value
    for draw in entry.recipe.random:
        if draw.key is None and draw.label is None:
            return Fault.OTHER_THREAD.value  # It took a draw from a recording that never named it.
    for step in entry.recipe.steps:
        if step.doubt is not None and not step.doubt.is_unkeyed:
            return step.doubt.text
        if step.doubt is not None and not entry.may_be_unkeyed:
            return f"{step.doubt.text}, give it a rule, or accept it by naming it in unkeyed="
    if not entry.is_real and _tensors.has_multi_grad_hook(entry.tensor):
        return "has a hook from register_multi_grad_hook, which would never run: add it afterwards"
    return None


def _is_blank(entry: TensorEntry) -> bool:
    if entry.recipe is not None:  # An attribute that was left empty may be scratch memory.
        return not entry.recipe.is_written and entry.kind is not Kind.ATTRIBUTE
    if entry.is_kept or math.prod(entry.shape) == 0:
        return False
    return entry.kind is Kind.PARAMETER or not entry.is_real


def refuse_part_built_alone(root: Module, entries: Sequence[TensorEntry]) -> None:
    """For a call with a prefix, which asks for the weights that a part has in the whole model."""
    record = _slots.record_of(root)
    is_alone = record is not None and not record.path and _hugging_face.is_part_of_a_model(root)
    if is_alone and any(e.recipe is e.recorded and e.recipe and e.recipe.random for e in entries):
        raise ValueError(
            f"{type(root).__name__} was built alone, without the initialization that its model "
            "gives it: build the whole model with deferred, and keep this part of it"
        )


def _check_recipe(entry: TensorEntry, recipe: Recipe, algorithm: Algorithm) -> None:
    if recipe.blanks:
        source = recipe.blanks[0].name
        raise ValueError(
            f"the model's code reads {repr(source) if source else 'an empty tensor'} before "
            f"anything initializes it, to compute {entry.name!r}: mend that, or give it a rule"
        )
    is_shard_alone = entry.was_recorded_as_shard
    if len(recipe.steps) > 1:
        whole = Shard.whole(recipe.view.layout.shape)
        parts = (whole if is_shard_alone else entry.shard or whole).parts
        _needs.refuse_other_ranks(repr(entry.name), recipe, [part.index for part in parts])
    global_draws = _unshard.global_draws(recipe, entry.shape) if is_shard_alone else ()
    for draw in filter(_samplers.uses_our_words, recipe.random):
        assert draw.numbering is not None
        shape = draw.numbering.shape
        try:
            if isinstance(draw, Draw):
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
                "give it a rule"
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
    cuts = [cut for memory in memories for cut in Sharding.of(memory).cuts.items()]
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
    if _modules.recomputes_before_forward(slot.module, slot.attribute):
        sources = [name for name, _ in slot.module.named_parameters(recurse=False)]
        raise ValueError(
            f"a rule for {entry.name!r} would have no effect, because a hook computes it again "
            "before each forward pass, as weight_norm's does: initialize the layer before it is "
            f"wrapped, or give rules to its parameters, {_rules.listed(sources)}"
        )


def _fan(shape: tuple[int, ...], mode: str) -> int:
    return shape[1 if mode == "fan_in" else 0] * math.prod(shape[2:])


def _check_fans(entries: Sequence[TensorEntry]) -> None:
    marked = (entry for entry in entries if entry.shard and not _tensors.is_dtensor(entry.tensor))
    views = ((recorded_view(entry.local), entry.shape) for entry in marked)
    shapes = {view.memory: shape for view, shape in views if view}

    def is_off(step: object) -> bool:
        if not isinstance(step, Draw) or not step.fans or step.fans.memory not in shapes:
            return False
        memory, used, modes = step.fans
        return any(_fan(used, mode) != _fan(shapes[memory], mode) for mode in modes)

    suspects = entries if shapes else ()
    if names := [e.name for e in suspects if e.recipe and any(map(is_off, e.recipe.origin))]:
        raise ValueError(
            f"the model's code scaled {_rules.listed(names)} by the fans of a shard, which are not "
            "those of the unsplit weight: initialize it in init_fn, which sees the global shape, "
            "or give it a rule"
        )


def warn_of_whole_tensors(entries: Sequence[TensorEntry]) -> None:
    peaks: dict[str, dict[str, int]] = {}
    for entry in entries:
        if entry.recipe is not None and _whole.may_exceed(entry.recipe, _MOST_WHOLE_BYTES):
            peak = _whole.peak_bytes(entry.recipe)
            if peak > _MOST_WHOLE_BYTES:
                peaks.setdefault(_whole.forcing_operator(entry.recipe), {})[entry.name] = peak
    for operator, by_name in peaks.items():
        warn(
            WholeTensorWarning,
            f"the step {operator!r} cannot be done on a shard, so each rank computes all of "
            f"{_rules.listed(by_name)} on the CPU, in up to {max(by_name.values()) / 2**30:,.1f} "
            "GiB. To spare that, leave the step out or give the tensor a rule",
        )
