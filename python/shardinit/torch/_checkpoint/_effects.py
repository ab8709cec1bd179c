"""Refuses a `--set` that would change the config and leave the model as it was.

A file has fields that its makers' code and the engines read, and transformers does not. If one of
them decides a tensor, the config would no longer be true of the checkpoint.
"""

import contextlib
import inspect
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardinit.torch._checkpoint import _families, _fields
from shardinit.torch._checkpoint._fields import Fields
from shardinit.torch._checkpoint._settings import Setting

Outcome = tuple[dict[str, Any], Fields]
"""A config with some settings applied, and what the library makes of it."""

_DECIDES_NO_TENSOR = re.compile(
    r"rope|position|length|seq_?len|context|window|chunk|_token|cache|dropout|_eps|label|loss"
    r"|scoring|_act$|activation|^output_(attentions|hidden|router)|^return_|version|implementation"
)
_CHECKED_ELSEWHERE = re.compile(r"quantization|dtype|architectures|model_type|auto_map|mtp|nextn")
_ATTRIBUTE_OR_TEXT = re.compile(r"""[."'](\w+)\b(?!\()""")


def refuse_ignored(
    model: Any,
    settings: Sequence[Setting],
    outcome: Outcome,
    outcome_of: Callable[[Sequence[Setting]], Outcome],
) -> None:
    """A setting counts if the model's code names its field, or another that follows from it."""
    config, fields = outcome
    reconciled = _families.of(model.config).assumptions(model.config)
    named = _names_in_code(model) | {assumption.field[-1] for assumption in reconciled}
    for path, value in dict(settings).items():
        _check_ties(model, Setting(path, value))
        is_factor = isinstance(_fields.get(config, path), float)
        if is_factor or _may_change(path, fields, named):
            continue
        try:
            other, its_fields = outcome_of([each for each in settings if each.path != path])
        except ValueError:  # The config needs it.
            continue
        pairs = (other, config), (its_fields.values, fields.values)
        changed = [at for pair in pairs for at, _, _ in _fields.differences(*pair)]
        if changed and not any(_may_change(at, fields, named) for at in changed):
            raise ValueError(
                f"--set {'.'.join(path)}={json.dumps(value)} has no effect, because transformers "
                f"builds {type(model).__name__} without that field, and engines may expect other "
                "tensors: leave it out, or if it decides no tensor, change it in the file"
            )


def _may_change(path: Sequence[str], fields: Fields, named: Collection[str]) -> bool:
    from transformers import GenerationConfig

    name, *rest = path
    if _DECIDES_NO_TENSOR.search(name) or _CHECKED_ELSEWHERE.search(name):
        return True
    if rest and name in fields.parts:
        return _may_change(rest, fields.parts[name], named)
    own = fields.aliases.get(name, name)
    spellings = [own, *(alias for alias, target in fields.aliases.items() if target == own)]
    return any(spelling in named for spelling in spellings) or name in vars(GenerationConfig())


def _names_in_code(model: Any) -> set[str]:
    """In any branch, so a dense layer's size counts where every layer has experts."""
    from transformers import PreTrainedConfig

    kinds = {type(module) for module in model.modules()}
    code: set[Any] = {inspect.getmodule(base) for kind in kinds for base in kind.__mro__}
    for config in {type(getattr(module, "config", None)) for module in model.modules()}:
        if issubclass(config, PreTrainedConfig):
            members = (member for base in config.__mro__ for member in vars(base).values())
            code |= {member.fget for member in members if isinstance(member, property)}
    names = set()
    for part in code:
        if not getattr(part, "__name__", "").startswith("torch."):
            with contextlib.suppress(OSError, TypeError):  # A built-in has no source.
                names.update(_ATTRIBUTE_OR_TEXT.findall(inspect.getsource(part)))
    return names


def _check_ties(model: Any, setting: Setting) -> None:
    """Every model reads this field, but some have nothing to tie, or go by another part's."""
    if setting.path[-1] != "tie_word_embeddings":
        return
    if (head := getattr(model.get_output_embeddings(), "weight", None)) is None:
        return
    is_tied = sum(head is each for _, each in model.named_parameters(remove_duplicate=False)) > 1
    if is_tied != bool(setting.value):
        cure = "set it at the top of the config too, or " if len(setting.path) > 1 else ""
        raise ValueError(
            f"--set {setting.name}={json.dumps(setting.value)} has no effect, because transformers "
            f"builds {type(model).__name__} with {'a tied' if is_tied else 'its own'} head all the "
            f"same: {cure}leave it out"
        )
