"""`aliases=`: the tensor that a leaf stands for, which may have another name and order of axes."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from shardinit import _rules
from shardinit.jax._leaf import SOURCE_KINDS, Leaf, Rule

_Given = str | tuple[str, Sequence[int]]
Aliases = Mapping[str, _Given] | Callable[[str], _Given]


class _Alias(NamedTuple):
    """The leaf is `transpose(tensor, axes)`, for the tensor of this name."""

    name: str
    axes: tuple[int, ...]


def check_type(aliases: object) -> None:
    if not isinstance(aliases, Mapping) and not callable(aliases):
        raise TypeError(
            f"aliases must be a mapping or a function from names to aliases, not {aliases!r}"
        )


def apply(leaf: Leaf, aliases: Aliases) -> None:
    rank = len(leaf.layer_shape)
    found = [_alias_of(name, rank, aliases) for name in leaf.own_names]
    orders = sorted({alias.axes for alias in found}) or [tuple(range(rank))]
    if len(orders) > 1:
        raise ValueError(
            f"aliases gives its layers the axes {orders[0]} and {orders[1]}: give all the same"
        )
    leaf.layer_names, leaf.alias_axes = [alias.name for alias in found], orders[0]


def _alias_of(name: str, rank: int, aliases: Aliases) -> _Alias:
    given = aliases.get(name, name) if isinstance(aliases, Mapping) else aliases(name)
    match given:
        case str():
            return _Alias(given, tuple(range(rank)))
        case (str() as other_name, axes):
            return _Alias(other_name, _permutation(axes, rank))
    raise TypeError(
        f"aliases gives it {given!r}: give a name, which may be its own, or a name and axes, as in "
        "('weight', (1, 0))"
    )


def _permutation(given: Sequence[int], rank: int) -> tuple[int, ...]:
    try:
        numbers = list(map(operator.index, given))
    except TypeError:
        raise TypeError(
            f"its alias has the axes {given!r}: give a tuple of integers, such as (1, 0)"
        ) from None
    axes = tuple(axis + rank if axis < 0 else axis for axis in numbers)
    if sorted(axes) != list(range(rank)):
        raise ValueError(
            f"its alias has the axes {given!r}, and it has {rank} beside any that count layers: "
            "list each of them once, or give a name alone"
        )
    return axes


def check_all_used(aliases: Aliases, names: Collection[str]) -> None:
    if isinstance(aliases, Mapping) and (unused := [name for name in aliases if name not in names]):
        raise ValueError(
            f"unused aliases: {_rules.listed(unused)}. They name no array: write each name in "
            f"full, and a stacked layer's with its number, as in {_rules.listed(names, 3)}"
        )


def check_shared_names(leaves: Sequence[Leaf], drawn: Sequence[Leaf], may_tie: bool) -> None:
    """Leaves of one name are equal. A mapping of aliases may ask for that, one leaf at a time. A
    function that does it has more likely dropped a part of the names, such as the layer."""
    is_drawn, first_with = set(drawn), {}
    for leaf in leaves:
        for own_name, name in zip(leaf.own_names, leaf.layer_names, strict=True):
            if name not in first_with:
                first_with[name] = own_name, leaf
                continue
            first_name, first = first_with[name]
            shared = f"aliases gives both {first_name!r} and {own_name!r} the name {name!r}"
            if not may_tie:
                raise ValueError(
                    f"{shared}, so they would be equal: give each its own name, or to tie them, "
                    "pass the aliases as a dict"
                )
            if (first in is_drawn) != (leaf in is_drawn):
                raise ValueError(
                    f"{shared}, but one keeps its values, and the other would not get them: copy "
                    "those yourself, or give each its own name"
                )
            if leaf in is_drawn and first.drawn_shape != leaf.drawn_shape:
                raise ValueError(
                    f"{shared}, with the shapes {first.drawn_shape} and {leaf.drawn_shape}: give "
                    "one the axes that make them equal, or give each its own name"
                )


def check_rules_of_own_names(
    rules: Sequence[Rule], matched: Mapping[str, Rule], drawn: Sequence[Leaf]
) -> None:
    """A rule that was written for a leaf's own name must not lose it to a later one unnoticed.

    An alias renames a leaf, and so does `stacked=`, which puts each layer's number in the name.
    """
    own_names = {name for leaf in drawn for name in leaf.own_names}
    renamed = [
        (written, name)
        for leaf in drawn
        for own_name, name in zip(leaf.own_names, leaf.layer_names, strict=True)
        if name == own_name or name not in own_names  # A tie is meant to get the other's rule.
        for written in (own_name, leaf.name)
        if written != name
    ]
    meant = _rules.first_rules(rules, dict(renamed), (), lambda pattern: True, SOURCE_KINDS)
    position = {rule.pattern: i for i, rule in reversed(list(enumerate(rules)))}
    for written, name in renamed:
        taken = matched[name]
        rule = meant.get(written, taken)
        if position[rule.pattern] < position[taken.pattern] and rule.dist != taken.dist:
            raise ValueError(
                f"the rule {rule.pattern!r} matches {written!r}, but rules go by aliases and by "
                f"stacked layers' numbered names, and {name!r} would get the later rule "
                f"{taken.pattern!r}: put a rule for that name before {rule.pattern!r}"
            )
