"""`summary`: what this process's devices hold of each leaf, and where that lies in the whole."""

import pickle
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from shardinit import ModelPlan, Summary
from shardinit._summary.combining import combine
from shardinit._summary.reading import WINDOW_ELEMENTS, Block, Held, row_major_strides
from shardinit.jax import _leaves
from shardinit.jax._aliases import Aliases
from shardinit.jax._leaf import Leaf
from shardinit.jax._leaves import Stacked


def summary(
    tree: Any,
    *,
    plan: ModelPlan | None = None,
    stacked: Stacked | None = None,
    aliases: Aliases | None = None,
) -> Summary:
    """The statistics and the digest of a tree's arrays, however they are sharded.

    With several processes, each must call it, and all get the same result. They exchange only
    summaries. Leaves have the names that `materialize` gives them. Keys, NNX's counts of keys, and
    leaves that are no arrays are left out.

    Args:
        tree: Any pytree, or an NNX module.
        plan: If given, each spread is compared with the planned one.
        stacked: As for `materialize`. Each layer is then a tensor, as in the unrolled model.
        aliases: As for `materialize`. A leaf then counts as the tensor that it stands for, so the
            digest can be that of a PyTorch model.

    Raises:
        ValueError: A leaf has no values, or a path or an alias is unused.
        TypeError: A leaf's dtype cannot be read.
        RuntimeError: One of these has happened in another process.

    Examples:
        >>> summary({"norm": {"scale": jax.numpy.ones(4)}})["norm.scale"].mean
        1.0
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise ValueError("the tree is being traced, and has no values: call summary outside jit")
    with jax.set_mesh(None):  # Shards are read on their own devices.
        return combine(_holdings(tree, stacked or {}, aliases), plan, _exchange)


def _exchange(own: Any) -> list[Any]:
    if jax.process_count() == 1:
        return [own]
    from jax.experimental.multihost_utils import process_allgather

    message = pickle.dumps(own)
    longest = int(process_allgather(np.int32(len(message))).max())
    padded = message.ljust(1 << longest.bit_length())  # Each new length is compiled.
    return [pickle.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, "u1"))]


def _holdings(tree: Any, stacked: Stacked, aliases: Aliases | None) -> Iterator[Held]:
    for leaf in _leaves.named_arrays(tree, stacked, aliases):
        shape = leaf.value.shape
        if isinstance(leaf.value, np.ndarray | np.generic):
            whole = list(map(range, shape))
            yield from _layers(leaf, leaf.value, whole, f"process {jax.process_index()}")
            continue
        if not isinstance(leaf.value, jax.Array):
            kind = type(leaf.value).__name__
            raise ValueError(f"{leaf.name!r} is a {kind}, and no array with values")
        if getattr(getattr(leaf.value.sharding, "spec", None), "unreduced", None):
            raise ValueError(f"{leaf.name!r} is an unreduced sum over devices: reshard it first")
        for shard in leaf.value.addressable_shards:
            held = [range(size)[taken] for size, taken in zip(shape, shard.index, strict=True)]
            yield from _layers(leaf, _readable(shard.data), held, f"device {shard.device.id}")


def _readable(data: Any) -> Any:
    """NumPy can view row-major CPU memory. Of any other array JAX would keep the host's copy, so
    NumPy gets only arrays that are soon dropped: a copy, or else each window."""
    order = data.format.layout.major_to_minor
    if data.device.platform == "cpu" and order == tuple(range(data.ndim)):
        return np.asarray(data)
    return np.asarray(data.copy()) if data.size <= WINDOW_ELEMENTS else data


def _layers(leaf: Leaf, data: Any, held: list[range], holder: str) -> Iterator[Held]:
    """`data` has the indices `held` of the leaf."""
    pitches = [0] * len(leaf.layer_axes) + row_major_strides(leaf.drawn_shape)
    strides = [pitches[axis] for axis in leaf.transposition]
    first = sum(indices.start * stride for indices, stride in zip(held, strides, strict=True))
    layers = zip(np.ndindex(*leaf.layer_counts), leaf.own_names, leaf.layer_names, strict=True)
    for numbers, own_name, name in layers:
        taken = [range(len(indices)) for indices in held]
        for axis, number in zip(leaf.layer_axes, numbers, strict=True):
            at = number - held[axis].start
            taken[axis] = range(at, at + (number in held[axis]))
        its_holder = holder if name == own_name else f"{own_name} on {holder}"
        block = Block(data, taken, first, strides)
        yield Held(name, data.dtype.name, leaf.drawn_shape, [block], its_holder)
