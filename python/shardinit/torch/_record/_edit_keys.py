"""The keys of plain code's draws. These rules are frozen: see docs/values.md.

Such draws are numbered under the name of the tensor that they come from. One that replaces all of
that tensor takes over its key, unless the old values live on in a weight: the two would be equal.
A read or a draw counts only once its result enters a model. So one that never does, such as a
forward pass on one rank, changes no key.
"""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardinit.torch._compat import _modes
from shardinit.torch._record._identities import Identity
from shardinit.torch._record._published import recorded_view
from shardinit.torch._sharding import _wrappers
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Attachment, Draw, Edit, Label, Memory, Numbering, Random


class Source(NamedTuple):
    """An operand of plain code's. With an identity, it is a read of that tensor, or a draw."""

    memory: Memory
    identity: Identity | None = None
    time: int = 0
    is_draw: bool = False


@dataclass(slots=True)
class Provenance(Attachment):
    identity: Identity | None = None  # the tensor whose name keys plain code's draws into it
    backs_named_tensor: bool = False  # It is that very tensor's memory, or a shard of it.
    is_in_model: bool = False
    sources: list[Source] = field(default_factory=list)  # those that do not count yet


def note_draw(step: Random, identity: Identity) -> None:
    """Its label stands in until `settle` gives it the final one."""
    (memory, _, layout, *_) = step.writes[0]
    step.label = Label(identity.recording, identity.name, 0, edit=1)
    is_in_place = isinstance(step, Draw) and Provenance.of(memory).backs_named_tensor
    step.edit = Edit(identity, layout.count if is_in_place else None)
    step.numbering = Numbering.of(layout)
    for view in step.writes:
        note_sources(view.memory, [Source(memory, identity, step.time, is_draw=True)])


def note_sources(result: Memory, sources: Sequence[Source]) -> None:
    Provenance.of(result).sources += sources
    if Provenance.of(result).is_in_model:
        enter_model([result])


def note_weights(tensors: Iterable[torch.Tensor]) -> None:
    """What lies behind them counts at once, so a stage that drops them has the whole's keys."""
    with _modes.without_function_hooks():
        leaves = [leaf for tensor in tensors for leaf in _wrappers.leaves(tensor) if leaf.is_meta]
        enter_model(view.memory for view in map(recorded_view, leaves) if view)


def enter_model(memories: Iterable[Memory]) -> None:
    """Counts the reads and the draws that these memories come from."""
    reached = [memory for memory in dict.fromkeys(memories) if not _has_entered(memory)]
    seen = set(reached)
    for memory in reached:
        for source in Provenance.of(memory).sources:
            if source.identity is not None:
                _count(source.identity, source.time, source.is_draw)
            if source.memory not in seen:
                seen.add(source.memory)
                reached.append(source.memory)
    for provenance in map(Provenance.of, reached):
        provenance.is_in_model, provenance.sources = True, []


def _has_entered(memory: Memory) -> bool:
    provenance = memory.attachments.get(Provenance)
    return provenance is not None and provenance.is_in_model and not provenance.sources


def _count(identity: Identity, time: int, is_draw: bool) -> None:
    edits = identity.recording.edits[identity.name]
    if is_draw and time in edits.times:
        return
    if time < (edits.last_materialized if is_draw else identity.materialized_takeover):
        raise ValueError(
            f"this comes from {identity.name!r} as it was before it was drawn again, and that draw "
            "has been materialized with a key that the two would share: materialize this first"
        )
    if is_draw:
        bisect.insort(edits.times, time)
    else:
        identity.first_read = min(identity.first_read, time)


def settle(recipes: Sequence[Recipe]) -> None:
    """For the tensors of a model: gives plain code's draws their labels."""
    steps = [step for recipe in recipes for step in recipe.steps]
    enter_model([view.memory for step in steps for view in step.writes])
    for step in [step for recipe in recipes for step in recipe.random]:
        if step.edit is not None:
            identity, count = step.edit
            # A DTensor's identity has the global shape, and a marked shard's has its own.
            counts = () if count is None else (count, step.writes[0].layout.count)
            takes_over = math.prod(identity.shape) in counts and identity.first_read > step.time
            number = bisect.bisect(identity.recording.edits[identity.name].times, step.time)
            step.label = Label(identity.recording, identity.name, 0, 0 if takes_over else number)


def note_materialized(recipes: Sequence[Recipe]) -> None:
    for step in (step for recipe in recipes for step in recipe.random):
        if step.edit is not None and step.label is not None:
            identity = step.edit.identity
            edits = identity.recording.edits[identity.name]
            if step.label.edit:
                edits.last_materialized = max(edits.last_materialized, step.time)
            else:
                identity.materialized_takeover = step.time
