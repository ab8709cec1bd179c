"""Takes the arrays out of a tree that may hold other things too: Flax NNX objects, functions."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

# Linen and Haiku keep state in plain dicts: linen in a collection with one of these names (the last
# has float8's scales), and Haiku in a batch norm's two moving averages.
_MODEL_STATE = re.compile(r"(^|\.)(batch_stats|cache|_overwrite_with_gradient)\.|/(mean|var)_ema\.")


def _nnx() -> Any:
    """Flax NNX if the user has imported it, and so may be passing its objects."""
    return sys.modules.get("flax.nnx")


def _is_nnx_object(node: Any) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(node, nnx.Pytree | nnx.Variable)


class Packed:
    """A tree as its JAX arrays and the means to put it together again around others.

    NNX objects go through `nnx.split`, because flattening them as pytrees would untie the
    variables that they share.
    """

    def __init__(self, tree: Any, kinds: Any = jax.Array) -> None:
        nodes, self._outer = jax.tree.flatten(tree, is_leaf=_is_nnx_object)
        self._is_object = [_is_nnx_object(node) for node in nodes]
        self.objects = [node for node in nodes if _is_nnx_object(node)]
        self._graph: Any
        self._graph, state = _nnx().split(self.objects) if self.objects else (None, None)
        plain = [node for node in nodes if not _is_nnx_object(node)]
        leaves, self._inner = jax.tree.flatten((plain, state))
        self.arrays = [leaf for leaf in leaves if isinstance(leaf, kinds)]
        self._rest = [None if isinstance(leaf, kinds) else leaf for leaf in leaves]

    def _parts(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(
            self._inner, [next(given) if leaf is None else leaf for leaf in self._rest]
        )

    def unpack(self, arrays: Sequence[Any]) -> Any:
        plain, state = self._parts(arrays)
        others, objects = (
            iter(plain),
            iter(_nnx().merge(self._graph, state) if self.objects else ()),
        )
        return jax.tree.unflatten(
            self._outer, [next(objects if flag else others) for flag in self._is_object]
        )


def is_box(node: Any) -> bool:
    """Whether this is Flax's wrapper round one parameter, which is no part of its name."""
    meta, nnx = sys.modules.get("flax.core.meta"), _nnx()
    boxes = (*([meta.AxisMetadata] if meta else []), *([nnx.Variable] if nnx else []))
    return isinstance(node, boxes) and len(jax.tree.leaves(node)) == 1


def is_variable(node: Any, kind: str = "Variable") -> bool:
    """Whether this is an NNX Variable, of the class with that name."""
    nnx = _nnx()
    return nnx is not None and isinstance(node, getattr(nnx, kind))


def nnx_metadata(box: Any) -> Mapping[str, Any] | None:
    """That of an NNX Variable, or of the box that stands for one in a linen model."""
    if is_variable(box):
        return dict(box.get_metadata())
    nnx = _nnx()
    return box.metadata if nnx is not None and isinstance(box, nnx.bridge.NNXMeta) else None


def boxes_from_axes_collections(tree: Any) -> dict[str, Any]:
    """Linen's `param_with_axes` keeps the axis names of `params.w` in `params_axes.w_axes`. This
    gives a box with those names, under the name of each such leaf."""
    partitioning = sys.modules.get("flax.linen.partitioning")
    if partitioning is None:
        return {}
    box, kind = sys.modules["flax.linen"].LogicallyPartitioned, partitioning.AxisMetadata
    boxes = {}
    for path, node in jax.tree.flatten_with_path(tree, lambda node: isinstance(node, kind))[0]:
        if isinstance(node, kind):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            boxes[name.removesuffix("_axes").replace("_axes.", ".", 1)] = box(None, node.names)
    return boxes


def equinox_layers(tree: Any) -> set[str]:
    """The names of those of Equinox's own layers in the tree that have weights with fans."""
    nn = sys.modules.get("equinox.nn")
    if nn is None:
        return set()
    kinds = (nn.Linear, nn.Conv, nn.ConvTranspose, nn.Embedding, nn.GRUCell, nn.LSTMCell)
    return {
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, node in jax.tree.flatten_with_path(tree, lambda node: isinstance(node, kinds))[0]
        if isinstance(node, kinds)
    }


def holds_optimizer_state(node: Any) -> bool:
    kind = type(node)
    is_from_optax = kind.__module__.partition(".")[0] == "optax"
    return (is_from_optax and kind.__name__.endswith("State")) or is_variable(node, "OptState")


def holds_model_state(node: Any) -> bool:
    """Whether this is NNX's or Equinox's container for running statistics or caches."""
    equinox = sys.modules.get("equinox.nn")
    if equinox is not None and isinstance(node, equinox.State | equinox.StateIndex):
        return True
    return is_variable(node, "BatchStat") or is_variable(node, "Cache")


def names_model_state(name: str) -> bool:
    return _MODEL_STATE.search(name) is not None
