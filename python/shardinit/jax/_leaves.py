"""The leaves of a tree that `materialize` draws: their names, ties, layers and distributions."""

import enum
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from shardinit import Bits, Constant, Distribution, _rules
from shardinit._warnings import ExistingValuesWarning, OptimizerStateWarning, warn
from shardinit.jax import _trees

Stacked = Mapping[str, int]


class Role(enum.Enum):
    WEIGHT = enum.auto()
    KEY = enum.auto()  # It is drawn as words, whatever the rules say.
    KEY_COUNT = enum.auto()  # NNX's, beside each key
    OPTIMIZER_STATE = enum.auto()


@dataclass(eq=False)
class Leaf:
    name: str
    value: Any
    role: Role
    positions: list[int]
    """Among the tree's leaves. A tie has several."""
    layer_axes: tuple[int, ...] = ()
    layer_names: list[str] = field(default_factory=list)
    """Its name in the unrolled model for each layer, in row-major order."""
    distributions: list[Distribution] = field(default_factory=list)
    """Those of its layers."""

    @property
    def layer_counts(self) -> tuple[int, ...]:
        return tuple(self.value.shape[axis] for axis in self.layer_axes)

    @property
    def layer_shape(self) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(self.value.shape) if axis not in self.layer_axes)


def to_draw(
    tree: Any, rules: _rules.Rules, only_missing: bool | None, stacked: Stacked
) -> list[Leaf]:
    """Raises and warns of all that is wrong with the request."""
    leaves = _leaves_of(tree)
    _check_paths(stacked, leaves)
    drawn = [each for each in leaves if not only_missing or _is_abstract(each.value)]
    for leaf in drawn:
        if not _is_like_an_array(leaf.value):
            raise TypeError(
                f"leaf {leaf.name!r} must be a jax.ShapeDtypeStruct, not {leaf.value!r}: "
                "pass only_missing=True to keep it as it is"
            )
    real = [each.name for each in drawn if not _is_abstract(each.value)]
    if only_missing is None and 0 < len(real) < len(drawn):
        warn(
            ExistingValuesWarning,
            f"materialize replaces the values of {_rules.listed(real)}, in a tree that also has "
            "abstract leaves: pass only_missing=True to keep them, or only_missing=False if this "
            "is meant",
        )

    for leaf in leaves:
        has_layers = _is_like_an_array(leaf.value) and leaf.role not in (Role.KEY, Role.KEY_COUNT)
        with _rules.naming(leaf.name):
            _unroll(leaf, stacked if has_layers else {})
    names = [name for leaf in leaves for name in leaf.layer_names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"several leaves are named {_rules.listed(repeated)}, and would be equal: rename one, "
            "since a leaf's key comes from its dotted path"
        )
    needs_rule = [each for each in drawn if each.role not in (Role.KEY, Role.KEY_COUNT)]
    matched = _rules.match(rules, names, [name for each in needs_rule for name in each.layer_names])
    for leaf in drawn:
        leaf.distributions = [_distribution(leaf, matched.get(name)) for name in leaf.layer_names]
    _warn_of_random_optimizer_state(drawn)
    return drawn


def _distribution(leaf: Leaf, rule: Distribution | None) -> Distribution:
    if leaf.role is Role.KEY:
        return Bits()
    if rule is None or (leaf.role is Role.KEY_COUNT and not isinstance(rule, Constant | Bits)):
        return Constant(0)
    return rule


def _warn_of_random_optimizer_state(leaves: Sequence[Leaf]) -> None:
    names = [
        leaf.name
        for leaf in leaves
        if leaf.role is Role.OPTIMIZER_STATE
        and not all(isinstance(each, Constant) for each in leaf.distributions)
    ]
    if names:
        warn(
            OptimizerStateWarning,
            f"a random rule reaches the optimizer's state, {_rules.listed(names, 5)}: materialize "
            "the parameters alone and pass them to the optimizer's init, or put a rule before it "
            "that gives this state its proper first values, which for Adam are Constant(0)",
        )


def _leaves_of(tree: Any) -> list[Leaf]:
    """An NNX Variable that the tree holds in several places is one leaf, under its first name."""
    leaves: dict[int, Leaf] = {}
    ties: dict[int, Leaf] = {}
    for position, (name, node, is_optimizers) in enumerate(_named_nodes(tree, (), False)):
        if id(node) in ties:
            ties[id(node)].positions.append(position)
            continue
        (value,) = jax.tree.leaves(node)
        leaves[position] = Leaf(name, value, _role(node, value, is_optimizers), [position])
        if _trees.is_variable(node):
            ties[id(node)] = leaves[position]
    return list(leaves.values())


def _named_nodes(
    tree: Any, above: tuple[Any, ...], is_optimizers: bool
) -> Iterator[tuple[str, Any, bool]]:
    """Each leaf or its box, with its name, and whether it lies in an Optax state."""

    def stops_at(node: Any) -> bool:
        return _trees.is_box(node) or (not is_optimizers and _trees.is_optax_state(node))

    for path, node in jax.tree.flatten_with_path(tree, is_leaf=stops_at)[0]:
        if not is_optimizers and _trees.is_optax_state(node):
            yield from _named_nodes(node, (*above, *path), True)
        else:
            name = jax.tree_util.keystr((*above, *path), simple=True, separator=".")
            yield name, node, is_optimizers


def _role(node: Any, value: Any, is_optimizers: bool) -> Role:
    if _is_like_an_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return Role.KEY
    if _trees.is_variable(node, "RngCount"):
        return Role.KEY_COUNT
    is_optimizers = is_optimizers or _trees.is_variable(node, "OptState")
    return Role.OPTIMIZER_STATE if is_optimizers else Role.WEIGHT


def _is_like_an_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_abstract(value: Any) -> bool:
    has_values = isinstance(value, jax.Array) or hasattr(value, "__array__")
    return _is_like_an_array(value) and not has_values


def _is_under(name: str, path: str) -> bool:
    return name == path or name.startswith(f"{path}.")


def _check_paths(stacked: Stacked, leaves: Sequence[Leaf]) -> None:
    if not isinstance(stacked, Mapping) or not all(isinstance(each, str) for each in stacked):
        raise TypeError(f"stacked must map paths to axes, as {{'layers': 0}} does, not {stacked!r}")
    for path in stacked:
        if not any(_is_under(leaf.name, path) for leaf in leaves):
            raise ValueError(
                f"stacked has the path {path!r}, but no leaf's name begins with it: write it from "
                f"the tree's root, as in {_rules.listed([each.name for each in leaves], 3)}"
            )


def _unroll(leaf: Leaf, stacked: Stacked) -> None:
    """A layer's number goes after the path that is stacked. Such paths may lie in each other."""
    paths = sorted((path for path in stacked if _is_under(leaf.name, path)), key=len)
    for path in paths:
        axis, shape = operator.index(stacked[path]), tuple(leaf.value.shape)
        if not -len(shape) <= axis < len(shape) or axis % len(shape) in leaf.layer_axes:
            raise ValueError(f"its shape {shape} has no axis {axis} for the layers of {path!r}")
        leaf.layer_axes += (axis % len(shape),)
    ends = [0, *map(len, paths), len(leaf.name)]
    first, *parts = (leaf.name[start:stop] for start, stop in itertools.pairwise(ends))
    leaf.layer_names = [
        first + "".join(f".{number}{part}" for number, part in zip(numbers, parts, strict=True))
        for numbers in np.ndindex(*leaf.layer_counts)
    ]


def with_values(tree: Any, values: Mapping[Leaf, Any]) -> Any:
    """The tree with these leaves replaced. A tie stays one Variable."""
    nodes, structure = jax.tree.flatten(tree, is_leaf=_trees.is_box)
    for leaf, value in values.items():
        node = jax.tree.unflatten(jax.tree.structure(nodes[leaf.positions[0]]), [value])
        for position in leaf.positions:
            nodes[position] = node
    return jax.tree.unflatten(structure, nodes)
