"""The keys of plain code's draws. These rules are frozen: see docs/values.md.

A draw that replaces all of a tensor takes over that tensor's key, unless the old values live on in
a weight: the two would then be equal. So a read counts only once its result enters a model. One
that never does, such as a look on one rank, changes no key.
"""

import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardinit.torch._compat import _modes
from shardinit.torch._record._identities import Identity
from shardinit.torch._record._published import recorded_view
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Attachment, Draw, Memory, Random, Replacement


class Source(NamedTuple):
    """An operand of plain code's. It has an identity if using it counts as reading that tensor."""

    memory: Memory
    identity: Identity | None = None
    time: int = 0


@dataclass
class Provenance(Attachment):
    identity: Identity | None = None  # the tensor whose name keys plain code's draws into it
    backs_named_tensor: bool = False  # It is that very tensor's memory, or a shard of it.
    has_entered_model: bool = False
    sources: list[Source] = field(default_factory=list)  # those that do not count yet

    @property
    def is_in_model(self) -> bool:
        return self.backs_named_tensor or self.has_entered_model


def label(step: Random, identity: Identity) -> None:
    """Outside `deferred` there is no final pass, so the draw gets its label now."""
    step.label = identity.label_for_edit()
    if isinstance(step, Draw):
        if (
            Provenance.of(step.writes[0].memory).backs_named_tensor
            and identity.first_read > step.time
        ):
            step.replaces = Replacement(identity, step.label.edit)
        step.number_by_itself()


def note_sources(result: Memory, sources: Sequence[Source]) -> None:
    provenance = Provenance.of(result)
    provenance.sources += sources
    if provenance.is_in_model:
        enter_model([result])


def note_new_weight(tensor: torch.Tensor) -> None:
    """It counts from now on, even if a pipeline stage drops it."""
    with _modes.without_function_hooks():
        if (view := recorded_view(tensor)) is not None:
            enter_model([view.memory])


def note_copied_parameter(made: torch.Tensor, memo: dict[int, Any]) -> None:
    """A copy of a layer is made for a model. One of all of a model may be only for measuring it."""
    view = recorded_view(made)
    if view is None or (identity := Provenance.of(view.memory).identity) is None:
        return
    model = identity.recording.model and identity.recording.model()
    if id(model) in memo:
        identity.recording.copies.append((weakref.ref(memo[id(model)]), view.memory))
    else:
        enter_model([view.memory])


def enter_model(memories: Iterable[Memory]) -> None:
    """Counts the reads that these memories were computed from."""
    reached = list(dict.fromkeys(memories))
    seen, sources = set(reached), []
    for memory in reached:
        for source in Provenance.of(memory).sources:
            sources.append(source)
            if source.memory not in seen:
                seen.add(source.memory)
                reached.append(source.memory)
    for _, identity, time in sources:
        if identity is not None and time < identity.materialized_draw:
            raise ValueError(
                f"this needs the values that {identity.name!r} had before it was drawn again, but "
                "it has been materialized with their key, and the two would be equal: materialize "
                "both in one call, or make the draw inside deferred(edit, model)"
            )
        if identity is not None:
            identity.first_read = min(identity.first_read, time)
    for memory in reached:
        Provenance.of(memory).has_entered_model, Provenance.of(memory).sources = True, []


def settle(recipes: Sequence[Recipe]) -> None:
    """For a model's tensors: gives a key of its own to each draw that must not take one over."""
    enter_model(view.memory for recipe in recipes for step in recipe.steps for view in step.writes)
    replacing = list(_replacing(recipes))
    for recording in {replaces.identity.recording for _, replaces in replacing}:
        if copies := recording.copies:
            gc.collect()
            enter_model(memory for model, memory in copies if model() is not None)
            copies.clear()
    for step, (identity, edit) in replacing:
        if step.label is not None and identity.first_read < step.time:
            step.label, step.replaces = step.label._replace(edit=edit), None


def note_materialized(recipes: Sequence[Recipe]) -> None:
    for step, (identity, _) in _replacing(recipes):
        identity.materialized_draw = step.time


def _replacing(recipes: Sequence[Recipe]) -> Iterable[tuple[Draw, Replacement]]:
    """The draws that take over a key."""
    for recipe in recipes:
        for step in recipe.origin:
            if isinstance(step, Draw) and step.replaces and step.label and not step.label.edit:
                yield step, step.replaces
