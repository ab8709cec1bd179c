"""Rules: glob patterns that give each named tensor its distribution."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar

from shardinit._distributions import Distribution

Value = TypeVar("Value")

RulesOf = Mapping[str, Value] | Iterable[tuple[str, Value]]
Rules = RulesOf[Distribution]


class Rule(NamedTuple, Generic[Value]):
    pattern: str
    dist: Value
    """A distribution or, in JAX, an initializer."""

    @property
    def is_catch_all(self) -> bool:
        return set(self.pattern) == {"*"}

    @property
    def names_tensor(self) -> bool:
        """Whether the pattern says what kind of tensor it is for, as "*.bias" does."""
        return not self.pattern.endswith("*")


def ordered_rules(rules: RulesOf[Value]) -> list[Rule[Value]]:
    return [Rule(*rule) for rule in (rules.items() if isinstance(rules, Mapping) else rules)]


def first_rules(
    rules: RulesOf[Value],
    names: Iterable[str],
    required: Collection[str] = (),
    is_for_another_stage: Callable[[str], bool] = lambda pattern: False,
    kinds: tuple[type, ...] = (Distribution,),
) -> dict[str, Rule[Value]]:
    """The first matching rule, for each name that has one.

    Raises:
        TypeError: A pattern is no string, or its value is not of one of the `kinds`.
        ValueError: A `required` name has no rule, or a rule decides no name. That is allowed only
            for a catch-all, and for a pattern that `is_for_another_stage` of a pipeline.
    """
    ordered = ordered_rules(rules)
    # A model may have a rule for each tensor, so plain names are looked up and not tried in turn.
    exact: dict[str, int] = {}
    globs: list[tuple[int, re.Pattern[str]]] = []
    for position, (pattern, dist) in enumerate(ordered):
        if not isinstance(pattern, str) or not isinstance(dist, kinds):
            wanted = "a distribution" if len(kinds) == 1 else "a distribution or an initializer"
            raise TypeError(f"a rule maps a glob pattern to {wanted}, not {pattern!r} to {dist!r}")
        if any(sign in pattern for sign in "*?["):
            globs.append((position, re.compile(fnmatch.translate(pattern))))
        else:
            exact.setdefault(pattern, position)

    matched: dict[str, Rule[Value]] = {}
    unused = dict.fromkeys(rule.pattern for rule in ordered if not rule.is_catch_all)
    for name in names:
        limit = exact.get(name, len(ordered))
        first = next((at for at, glob in globs if at < limit and glob.match(name)), limit)
        if first < len(ordered):
            matched[name] = ordered[first]
            unused.pop(ordered[first].pattern, None)
    if unmatched := [name for name in required if name not in matched]:
        raise ValueError(f"no rule matches {listed(unmatched)}: add a pattern, or a last rule '*'")
    if misspelt := [pattern for pattern in unused if not is_for_another_stage(pattern)]:
        raise ValueError(
            f"unused rules: {listed(misspelt)}. Each matches no tensor, or only tensors that an "
            "earlier rule took, or that have values and are kept unless only_missing=False. Use "
            "the names that plan prints, where a tied tensor has only its first name. Under JAX's "
            "stacked=, the layer's number follows the stacked path, as in 'layers.*.kernel'"
        )
    return matched


def listed(names: Collection[str], most: int = 20) -> str:
    """Names for a message."""
    shown = ", ".join(map(repr, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts a tensor's name on the errors of its validation."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"parameter {name!r}: {error}",)
        raise
