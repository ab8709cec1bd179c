"""What the census needs to know of a model, whichever library it comes from."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_zoo.comparison import compare_values

DEVICES = 8


def mesh_of(axis_type=AxisType.Auto, **axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), (axis_type,) * len(axes))


def split_longest_axes(abstract_weights):
    """Shardings as FSDP would choose them: along the longest axis that the devices divide."""
    mesh = mesh_of(fsdp=DEVICES)

    def sharding_of(weight):
        divisible = [axis for axis, size in enumerate(weight.shape) if size % DEVICES == 0]
        longest = max(divisible, key=lambda axis: weight.shape[axis], default=None)
        names = ["fsdp" if axis == longest else None for axis in range(weight.ndim)]
        return NamedSharding(mesh, PartitionSpec(*names))

    return jax.tree.map(sharding_of, abstract_weights)


@dataclass(frozen=True)
class Model:
    """One architecture at one size.

    Attributes:
        init: The library's own initialization, from a key. This is what `accelerate` wraps.
        weights: Takes a pytree of arrays out of what `init` returns.
        eager: Whether the library's users call `init` outside `jax.jit`.
        shardings: Gives the shardings of the weights, from their shapes.
        context: Makes the context that the library builds in, such as its mesh.
        options: Keyword arguments for `accelerate`.
        compare: Compares a weight of plain JAX with the one made through `accelerate`.
    """

    init: Callable
    weights: Callable = lambda built: built
    eager: bool = False
    shardings: Callable = split_longest_axes
    context: Callable = contextlib.nullcontext
    options: dict = field(default_factory=dict)
    compare: Callable = compare_values
