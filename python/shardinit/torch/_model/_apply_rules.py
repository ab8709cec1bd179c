"""Gives a model's tensors their rules, and refuses rules that would spoil it."""

from collections.abc import Sequence

from shardinit import Constant, Distribution, _rules
from shardinit._rules import Rule
from shardinit.torch._fill import _kernels
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._names import Names
from shardinit.torch._model._slots import Kind


def apply_rules(
    entries: Sequence[TensorEntry], rules: _rules.Rules, names: Names, counts_kept: bool
) -> None:
    """With `counts_kept`, a rule that matches only kept tensors does not count as unused."""
    ordered = _rules.ordered_rules(rules)
    exact = {rule.pattern for rule in ordered if isinstance(rule.pattern, str)}
    eligible = [
        entry
        for entry in entries
        if (counts_kept or not entry.is_kept)
        and (entry.kind is not Kind.ATTRIBUTE or entry.name in exact)
    ]

    def is_for_another_stage(pattern: str) -> bool:
        here = {name for entry in entries for name in (entry.name, *(s.path for s in entry.slots))}
        return names.is_for_another_stage(pattern, here)

    matched = _rules.first_rules(ordered, map(_name_of, eligible), (), is_for_another_stage)
    for entry in eligible:
        rule = matched.get(_name_of(entry))
        if rule is not None and not entry.is_kept and _reaches(rule, entry):
            entry.rule = rule.dist
            with _rules.naming(entry.name):
                _kernels.check_fans(rule.dist, entry.shape)


def _name_of(entry: TensorEntry) -> str:
    """A rule for an opaque wrapper must reach its inner tensors, to be refused there."""
    wrapping = entry.slots[0].wrapping
    return entry.name if wrapping is None else wrapping.path


def _reaches(rule: Rule[Distribution], entry: TensorEntry) -> bool:
    """Noise in a mask or in running statistics spoils a model, so a random rule fills a buffer only
    if it names that, or if the constructor has left it empty."""
    is_left_empty = entry.recorded is not None and not entry.recorded.steps
    is_harmless = entry.kind is Kind.PARAMETER or isinstance(rule.dist, Constant) or is_left_empty
    if is_harmless or rule.names_tensor:
        return True
    if not rule.is_catch_all and not (entry.recorded and entry.recorded.random):
        raise ValueError(
            f"the rule {rule.pattern!r} would turn the buffer {entry.name!r} into noise: end the "
            "pattern with the kind of tensor that it is for, as in '*.weight'"
        )
    return not rule.is_catch_all
