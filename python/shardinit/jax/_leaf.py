"""What one call of `plan` or `materialize` knows of a leaf."""

import enum
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from shardinit import Distribution, _rules
from shardinit.jax._initializer_rules import InitializerRule

Source = Distribution | InitializerRule
SOURCE_KINDS = (Distribution, InitializerRule)
Rule = _rules.Rule[Source]


class Role(enum.Enum):
    WEIGHT = enum.auto()
    KEY = enum.auto()  # It is drawn as words, whatever the rules say.
    KEY_COUNT = enum.auto()  # NNX's, beside each key
    OPTIMIZER_STATE = enum.auto()
    MODEL_STATE = enum.auto()  # A running statistic, a cache, or the words of an untyped key


@dataclass(eq=False)
class Leaf:
    name: str
    value: Any
    box: Any
    """Flax's wrapper, which may have names for the value's axes; or None."""
    role: Role
    positions: list[int]
    """Among the tree's leaves. A tie has several."""
    is_from_equinox: bool = False
    """Whether it is the weight of one of Equinox's layers, which are `(out, in, *window)`."""
    layer_axes: tuple[int, ...] = ()
    own_names: list[str] = field(default_factory=list)
    """Its name in the unrolled model for each layer, in row-major order."""
    layer_names: list[str] = field(default_factory=list)
    """Those names' aliases, which decide the rules and the keys."""
    alias_axes: tuple[int, ...] = ()
    """A layer is `transpose(tensor, alias_axes)`, for the tensor that is drawn."""
    sources: list[Source] = field(default_factory=list)
    """What gives each layer its values."""

    @property
    def dtype(self) -> Any:
        dtype = self.value.dtype
        return dtype if self.role is Role.KEY else np.dtype(jax.dtypes.canonicalize_dtype(dtype))

    @property
    def layer_counts(self) -> tuple[int, ...]:
        return tuple(self.value.shape[axis] for axis in self.layer_axes)

    @property
    def layer_shape(self) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(self.value.shape) if axis not in self.layer_axes)

    @property
    def drawn_shape(self) -> tuple[int, ...]:
        """That of the tensor which is drawn for each layer."""
        return tuple(
            size for _, size in sorted(zip(self.alias_axes, self.layer_shape, strict=True))
        )

    @property
    def transposition(self) -> list[int]:
        """The one that makes the leaf from its drawn tensors, stacked along leading axes."""
        within_layer = (len(self.layer_axes) + axis for axis in self.alias_axes)
        return [
            self.layer_axes.index(axis) if axis in self.layer_axes else next(within_layer)
            for axis in range(len(self.value.shape))
        ]

    @property
    def is_rng_state(self) -> bool:
        return self.role in (Role.KEY, Role.KEY_COUNT)
