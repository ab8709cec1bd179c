"""Refuses a `--rule` that would not reach the saved tensors that it seems to name.

Rules go by the model's own names, and the command shows only the saved ones. Where the two differ,
as they do for experts, such a rule would leave some of its tensors as they were.
"""

import fnmatch
import re
from collections.abc import Sequence

from torch.nn import Module

from shardinit import Distribution, _rules
from shardinit.torch._checkpoint._contents import SavedTensor
from shardinit.torch._compat import _modules

Rules = Sequence[tuple[str, Distribution]]


def refuse_unused(rules: Rules, model: Module) -> None:
    names = [name for name, _ in model.named_parameters()]
    for name, _ in model.named_buffers():
        path, _, attribute = name.rpartition(".")
        if attribute not in _modules.unsaved_buffers(model.get_submodule(path)):
            names.append(name)
    taken: set[str] = set()
    for pattern, _ in rules:
        if not (matched := fnmatch.filter(names, pattern)):
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in names)
            raise ValueError(
                f"--rule {pattern!r} matches no saved tensor. Use the model's own names, which are "
                f"{_rules.listed(kinds, 60)}"
            )
        if taken.issuperset(matched) and pattern.strip("*"):
            raise ValueError(
                f"--rule {pattern!r} matches only tensors that an earlier --rule takes, and the "
                "first one wins: put it earlier, or leave it out"
            )
        taken.update(matched)


def refuse_missed(rules: Rules, tensors: Sequence[SavedTensor]) -> None:
    patterns = [re.compile(fnmatch.translate(pattern)) for pattern, _ in rules]
    for tensor in tensors:
        first = next((n for n, pattern in enumerate(patterns) if pattern.match(tensor.name)), None)
        if first is None:
            continue
        # An earlier rule may take the tensor, and a later one may draw it as this one would.
        for name in tensor.sources:
            taken = next((n for n, pattern in enumerate(patterns) if pattern.match(name)), None)
            if taken is None or (taken > first and rules[taken][1] != rules[first][1]):
                raise ValueError(
                    f"--rule {rules[first][0]!r} matches the saved tensor {tensor.name!r}, but "
                    f"rules go by the model's own names, and that is part of {name!r}: write a "
                    "pattern that matches both names, or neither"
                )
