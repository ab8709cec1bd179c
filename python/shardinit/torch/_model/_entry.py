"""What one call of `plan` or `materialize` knows of a tensor."""

from dataclasses import dataclass

import torch

from shardinit import Distribution
from shardinit.torch._model._slots import Kind, Slot
from shardinit.torch._record._identities import Identity
from shardinit.torch._record._places import UNNAMED, Place
from shardinit.torch._record._subclass import has_own_memory
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._tape._recipe import Recipe


@dataclass(eq=False, slots=True)
class TensorEntry:
    """One tensor, however many modules share it."""

    name: str
    tensor: torch.Tensor
    slots: list[Slot]
    local: torch.Tensor
    """What this rank holds; or, if the model's code gave the tensor other data, those."""
    shard: Shard | None = None
    identity: Identity | None = None
    recorded: Recipe | None = None
    """Its values before this call's rules and `init_fn`."""
    is_on_tape: bool = False  # `recorded` is the history of this very tensor.
    is_kept: bool = False
    may_be_unkeyed: bool = False  # The call has said that its values need not follow the key.
    rule: Distribution | None = None
    recipe: Recipe | None = None
    """The values that it is to get."""
    place: Place = UNNAMED
    """Where it is, or is to be allocated."""

    @property
    def device(self) -> torch.device:
        return self.place.reported

    @property
    def kind(self) -> Kind:
        return self.slots[0].kind

    @property
    def is_real(self) -> bool:
        return not self.local.is_meta

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.local.shape) if self.shard is None else self.shard.global_shape

    @property
    def is_decided(self) -> bool:
        """Whether it is beyond the reach of the model's code."""
        return self.is_kept or self.rule is not None

    @property
    def was_recorded_as_shard(self) -> bool:
        if self.recipe is None or self.shard is None:
            return False
        return self.recipe.view.layout.shape != self.shard.global_shape


def is_dense(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_quantized
    return is_strided and has_own_memory(type(tensor))
