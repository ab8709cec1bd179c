"""The names that a call of `deferred` gives its tensors, from which their keys follow."""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardinit import Key
from shardinit.torch._tape._steps import Label, Memory, Moment, Random

ATTRIBUTE = "_shardinit_identity"


@dataclass(eq=False)
class Recording:
    """One call of `deferred`."""

    model: weakref.ref[torch.nn.Module] | None = None
    copies: list[tuple[weakref.ref[torch.nn.Module], Memory]] = field(default_factory=list)
    """Each deep copy of all of that model, once for each of its parameters."""
    names: Sequence[str] = ()  # of all its tensors, which a part of the model no longer has
    draws: dict[str, list[Random]] = field(default_factory=dict)  # by the name that keys them
    namespace: object = field(default_factory=object)
    """Shared by the recordings of one model, in which a name means the same place."""
    builds_on: set["Recording"] = field(default_factory=set)
    """The earlier ones whose draws it has taken into account."""
    edits: Counter[str] = field(default_factory=Counter)
    """How many draws plain code has made under each name. Later recordings share the count."""
    materialized: set[str] = field(default_factory=set)
    """The names whose tensors have been given values, in the model or in a copy of it."""
    taken: dict[tuple[Key, str], "Recording"] = field(default_factory=dict)
    """The key and the name that each real tensor of its model was drawn with, and its recording."""


@dataclass(eq=False, slots=True)
class Identity:
    """The name that a recording gave a tensor. It passes to the tensor's casts, aliases and shards,
    and holds for those of them that have its global shape."""

    recording: Recording
    name: str
    shape: tuple[int, ...]
    emptied: Moment | None = None
    """What it held when real, empty memory was made in its place, as by `to_empty`."""
    first_read: float = math.inf
    """When its values were first read for the sake of a weight. See `_edit_keys`."""
    materialized_draw: int = -1  # the time of a draw that took over its key, once that is written

    def label_for_edit(self) -> Label:
        self.recording.edits[self.name] += 1
        return Label(self.recording, self.name, 0, self.recording.edits[self.name])

    @property
    def draws(self) -> Sequence[Random]:
        return self.recording.draws.get(self.name, ())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Identity":
        return Identity(self.recording, self.name, self.shape)


def identity_of(tensor: torch.Tensor) -> Identity | None:
    identity: Identity | None = vars(tensor).get(ATTRIBUTE)
    return identity


def set_identity(tensor: torch.Tensor, identity: Identity) -> None:
    vars(tensor)[ATTRIBUTE] = identity
