"""The names that a call of `deferred` gives its tensors, from which their keys follow."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardinit import Key
from shardinit.torch._tape._steps import Moment, Random

ATTRIBUTE = "_shardinit_identity"
RECORD = "_shardinit"
"""A module's attribute: its `ModuleRecord`, or None after pickling."""


@dataclass
class Edits:
    """The draws that plain code has made under one name, for the sake of a weight."""

    times: list[int] = field(default_factory=list)
    last_materialized: int = -1


@dataclass(eq=False)
class Recording:
    """One call of `deferred`."""

    names: Sequence[str] = ()  # of all its tensors, which a part of the model no longer has
    draws: dict[str, list[Random]] = field(default_factory=dict)  # by the name that keys them
    namespace: object = field(default_factory=object)
    """Shared by the recordings of one model, in which a name means the same place."""
    builds_on: set["Recording"] = field(default_factory=set)
    """The earlier ones whose draws it has taken into account."""
    edits: dict[str, Edits] = field(default_factory=lambda: defaultdict(Edits))
    """By name. Later recordings share them."""
    renaming: Any = None
    """Megatron's `Renaming`, for a part that is later materialized without its parents."""
    last_matches: dict[str, str] = field(default_factory=dict)
    """By a pattern, the name that it was last found to match, so that each part need not search."""
    materialized: set[str] = field(default_factory=set)
    """The names whose tensors have been given values, in the model or in a copy of it."""
    keys_in_use: dict[tuple[Key, str], "Recording"] = field(default_factory=dict)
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
    is_emptied_to_load: bool = False  # by `torch.distributed.checkpoint`
    first_read: float = math.inf
    """When its values were first read for the sake of a weight. See `_edit_keys`."""
    materialized_takeover: int = -1  # the time of a draw that has been written with its key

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
