"""The leaves of a tree that `materialize` draws: their names, ties, layers and rules."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from shardinit import Bits, Constant, Distribution, _rules
from shardinit.jax import _aliases, _fans, _trees
from shardinit.jax._aliases import Aliases
from shardinit.jax._initializer_rules import Function, InitializerRule
from shardinit.jax._leaf import SOURCE_KINDS, Leaf, Role, Rule, Source

Stacked = Mapping[str, int]
Rules = _rules.RulesOf[Distribution | Function]


def to_draw(
    tree: Any,
    rules: Rules,
    only_missing: bool | None,
    stacked: Stacked,
    aliases: Aliases | None,
) -> list[Leaf]:
    """The leaves to write, each with its sources. Raises if the request is at fault."""
    leaves = _leaves_of(tree)
    _check_paths(stacked, leaves)
    drawn = _selected(leaves, only_missing)
    _name(leaves, stacked, {} if aliases is None else aliases)
    _aliases.check_shared_names(leaves, drawn, may_tie=isinstance(aliases, Mapping))
    ordered = [Rule(pattern, _source(value)) for pattern, value in _rules.ordered_rules(rules)]
    names = [name for leaf in leaves for name in leaf.layer_names]
    required = [name for leaf in drawn if not leaf.is_rng_state for name in leaf.layer_names]
    matched = _rules.first_rules(ordered, names, required, kinds=SOURCE_KINDS)
    _aliases.check_rules_of_own_names(ordered, matched, drawn)
    if only_missing is None:
        _check_rules_of_kept_leaves(matched, drawn)
    _check_optimizer_state(matched, drawn)
    _check_model_state(matched, drawn)
    for leaf in drawn:
        leaf.sources = [_source_of(leaf, matched.get(name)) for name in leaf.layer_names]
        _check_initializers(leaf)
    _fans.check(matched, drawn)
    return drawn


def named_arrays(tree: Any, stacked: Stacked, aliases: Aliases | None) -> list[Leaf]:
    """The leaves that have a shape and are not the state of a generator, with their names."""
    leaves = _leaves_of(tree)
    _check_paths(stacked, leaves)
    _name(leaves, stacked, {} if aliases is None else aliases)
    return [leaf for leaf in leaves if _is_like_an_array(leaf.value) and not leaf.is_rng_state]


def _source(value: Any) -> Any:
    """A class, such as `Normal` without its parentheses, is callable but is no initializer."""
    return InitializerRule(value) if callable(value) and not isinstance(value, type) else value


def _name(leaves: Sequence[Leaf], stacked: Stacked, aliases: Aliases) -> None:
    """Gives each layer of each leaf its own name and its alias."""
    _aliases.check_type(aliases)
    may_have_alias: dict[str, None] = {}
    for leaf in leaves:
        is_array = _is_like_an_array(leaf.value)
        if leaf.is_rng_state or not is_array:
            leaf.own_names = leaf.layer_names = [leaf.name]
            leaf.alias_axes = tuple(range(len(leaf.value.shape) if is_array else 0))
            continue
        with _rules.naming(leaf.name):
            _unroll(leaf, stacked)
            _aliases.apply(leaf, aliases)
        may_have_alias.update(dict.fromkeys(leaf.own_names))
    _aliases.check_all_used(aliases, may_have_alias)
    own_names = Counter(name for leaf in leaves for name in leaf.own_names)
    if repeated := [name for name, count in own_names.items() if count > 1]:
        raise ValueError(
            f"several leaves are named {_rules.listed(repeated)}, and would be equal: rename one, "
            "since a leaf's key comes from its dotted path"
        )


def _selected(leaves: list[Leaf], only_missing: bool | None) -> list[Leaf]:
    """The abstract leaves, or with `only_missing=False` all of them."""
    if only_missing is None or only_missing:
        abstract = [leaf for leaf in leaves if _is_abstract(leaf.value)]
        if only_missing is None and leaves and not abstract:
            raise ValueError(
                "the tree has no abstract leaf, so there is nothing to write: "
                f"{_rules.listed([leaf.name for leaf in leaves], 5)} have values. Pass the "
                "jax.eval_shape of the tree, or only_missing=False to replace the values, or "
                "only_missing=True to keep them"
            )
        return abstract
    for leaf in leaves:
        if not _is_like_an_array(leaf.value):
            raise TypeError(
                f"only_missing=False replaces every leaf, but {leaf.name!r} is {leaf.value!r}, "
                "which has no shape and dtype: take it out of the tree, or make the leaves to "
                "replace jax.ShapeDtypeStructs and leave only_missing out"
            )
    return leaves


def _source_of(leaf: Leaf, rule: Rule | None) -> Source:
    if leaf.role is Role.KEY:
        return Bits()
    if rule is None or (leaf.role is Role.KEY_COUNT and not isinstance(rule.dist, Constant | Bits)):
        return Constant(0)
    return rule.dist


def _check_initializers(leaf: Leaf) -> None:
    with _rules.naming(leaf.name):
        for source in leaf.sources:
            if isinstance(source, InitializerRule):
                source.check(leaf.drawn_shape, leaf.dtype)


def _rules_of(role: Role, matched: Mapping[str, Rule], drawn: Sequence[Leaf]) -> dict[str, Rule]:
    return {name: matched[name] for leaf in drawn if leaf.role is role for name in leaf.layer_names}


def _reach(rules: Mapping[str, Rule]) -> str:
    """For a message: one of these rules, a catch-all last, and the leaves that it decides."""
    pattern = min(rules.values(), key=lambda rule: rule.is_catch_all).pattern
    names = [name for name, rule in rules.items() if rule.pattern == pattern]
    return f"the rule {pattern!r} matches {_rules.listed(names, 5)}"


def _check_rules_of_kept_leaves(matched: Mapping[str, Rule], drawn: Sequence[Leaf]) -> None:
    """A rule that matches only kept leaves asks for values that they will not get."""
    used = {matched[name].pattern for leaf in drawn for name in leaf.layer_names if name in matched}
    if idle := {
        name: rule
        for name, rule in matched.items()
        if rule.pattern not in used and not rule.is_catch_all
    }:
        raise ValueError(
            f"{_reach(idle)}, and so only leaves that keep their values: make those "
            "jax.ShapeDtypeStructs to draw them, or pass only_missing=True to keep them, or "
            "only_missing=False to replace every leaf"
        )


def _check_optimizer_state(matched: Mapping[str, Rule], drawn: Sequence[Leaf]) -> None:
    """An optimizer's moments are named after the weights, so the weights' rules match them too.

    A random second moment makes Adam's first step NaN, and `{"*.scale": Constant(1)}` skews it.
    Not all state starts at zero: Adagrad's sums do not, nor does an injected learning rate.
    """
    for_weights = {rule.pattern for rule in _rules_of(Role.WEIGHT, matched, drawn).values()}
    if spoiled := {
        name: rule
        for name, rule in _rules_of(Role.OPTIMIZER_STATE, matched, drawn).items()
        if not isinstance(rule.dist, Constant)
        or rule.is_catch_all
        or ("hyperparams" in name.split(".") and not rule.names_tensor)
        or (rule.pattern in for_weights and rule.dist != Constant(0))
    }:
        raise ValueError(
            f"{_reach(spoiled)}, and would spoil the optimizer's state: materialize the "
            "parameters alone and pass them to the optimizer's init, or put a rule before it that "
            "gives this state its first values, which for Adam are Constant(0). An injected "
            "hyperparameter needs a rule that ends in its name"
        )


def _check_model_state(matched: Mapping[str, Rule], drawn: Sequence[Leaf]) -> None:
    """A variance must not be 0 or random. Some state is random by design, so a rule may name it."""
    if spoiled := {
        name: rule
        for name, rule in _rules_of(Role.MODEL_STATE, matched, drawn).items()
        if rule.is_catch_all or not (rule.names_tensor or isinstance(rule.dist, Constant))
    }:
        raise ValueError(
            f"{_reach(spoiled)}, and running statistics, caches and untyped keys are no weights: "
            "put rules with these names before it, with Constant(0) for a mean or a cache, "
            "Constant(1) for a variance, and Bits() for a key"
        )


def _leaves_of(tree: Any) -> list[Leaf]:
    """An NNX Variable that the tree holds in several places is one leaf, under its first name."""
    leaves: dict[int, Leaf] = {}
    ties: dict[int, Leaf] = {}
    outside_boxes = _trees.boxes_from_axes_collections(tree)
    equinox_layers = _trees.equinox_layers(tree)
    for position, (name, node, role) in enumerate(_named_nodes(tree, (), Role.WEIGHT)):
        if id(node) in ties:
            ties[id(node)].positions.append(position)
            continue
        (value,) = jax.tree.leaves(node)
        box = outside_boxes.get(name) if node is value else node
        leaves[position] = Leaf(name, value, box, _role(node, value, role), [position])
        layer, _, attribute = name.rpartition(".")
        leaves[position].is_from_equinox = layer in equinox_layers and "weight" in attribute
        if _trees.is_variable(node):
            ties[id(node)] = leaves[position]
    return list(leaves.values())


def _named_nodes(tree: Any, above: tuple[Any, ...], role: Role) -> Iterator[tuple[str, Any, Role]]:
    """Each leaf or its box, with its name, and the role that its place in the tree gives it."""

    def role_within(node: Any) -> Role:
        """The outermost container that has a role decides."""
        if role is Role.WEIGHT and _trees.holds_optimizer_state(node):
            return Role.OPTIMIZER_STATE
        if role is Role.WEIGHT and _trees.holds_model_state(node):
            return Role.MODEL_STATE
        return role

    def stops_at(node: Any) -> bool:
        return _trees.is_box(node) or role_within(node) is not role

    for path, node in jax.tree.flatten_with_path(tree, is_leaf=stops_at)[0]:
        if role_within(node) is not role:
            yield from _named_nodes(node, (*above, *path), role_within(node))
        else:
            name = jax.tree_util.keystr((*above, *path), simple=True, separator=".")
            is_state = role is Role.WEIGHT and _trees.names_model_state(name)
            yield name, node, Role.MODEL_STATE if is_state else role


def _role(node: Any, value: Any, by_place: Role) -> Role:
    if _is_like_an_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return Role.KEY
    if _is_like_an_array(value) and (tuple(value.shape), value.dtype) == ((2,), np.uint32):
        return Role.MODEL_STATE if by_place is Role.WEIGHT else by_place  # as `PRNGKey` gives
    return Role.KEY_COUNT if _trees.is_variable(node, "RngCount") else by_place


def _is_like_an_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_abstract(value: Any) -> bool:
    has_values = isinstance(value, jax.Array | jax.Ref) or hasattr(value, "__array__")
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
    names = tuple(getattr(leaf.box, "names", ()))
    if paths and "layers" in names and names.index("layers") not in leaf.layer_axes:
        raise ValueError(
            f"its axis names {names} have the layers on axis {names.index('layers')}, and stacked= "
            f"on axis {leaf.layer_axes[0]}: give stacked= the axis of the scan"
        )
    ends = [0, *map(len, paths), len(leaf.name)]
    first, *parts = (leaf.name[start:stop] for start, stop in itertools.pairwise(ends))
    leaf.own_names = [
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
